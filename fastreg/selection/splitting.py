"""Setting rows aside for testing."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from fastreg.annotations import VectorLike
from fastreg.arguments import check_whole, explains_keywords, is_whole
from fastreg.data.folds import read_labels
from fastreg.data.frames import Frame, is_frame, rows_of
from fastreg.data.parts import Integers, Mask
from fastreg.data.storage import is_instance
from fastreg.data.streams import refuse_streams


@explains_keywords
def train_test_split(
    *data: Any,
    test_size: float = 0.25,
    seed: int = 0,
    stratify: VectorLike | None = None,
    groups: VectorLike | None = None,
    shuffle: bool = True,
) -> tuple[Any, ...]:
    """Return the training rows and the test rows of each argument, in its own container and order.

    Args:
        data: A frame, or arrays such as X and y with the same rows, matched by position.
        test_size: A share of the rows, which is rounded up, or a number of them.
        seed: Fixes the choice.
        stratify: Labels, or their column's name, whose shares the two parts should keep.
        groups: Labels, or their column's name, of rows that stay together. `test_size` then
            counts groups.
        shuffle: If False, the last rows are the test, as for a time series.
    """
    if not data:
        raise TypeError("train_test_split takes a frame, or arrays such as X and y.")
    n_rows, *others = map(count_rows, data)
    if others.count(n_rows) != len(others):
        raise ValueError(
            f"The arguments must have the same number of rows, not {[n_rows, *others]}."
        )
    check_whole("seed", seed, 0)
    if (stratify is not None) + (groups is not None) + (not shuffle) > 1:
        raise ValueError("Use only one of stratify=, groups= and shuffle=False.")
    frame, rng = Frame(data[0]) if is_frame(data[0]) else None, np.random.default_rng(seed)
    if groups is not None:
        codes = _labels(groups, "groups", n_rows, frame)
        n_groups = int(codes.max(initial=-1)) + 1
        is_test = (rng.permutation(n_groups) < _test_count(test_size, n_groups, "groups"))[codes]
    elif stratify is not None:
        strata = _labels(stratify, "stratify", n_rows, frame)
        is_test = _stratified(strata, _test_count(test_size, n_rows, "rows"), rng)
    else:
        ranks = rng.permutation(n_rows) if shuffle else np.arange(n_rows)[::-1]
        is_test = ranks < _test_count(test_size, n_rows, "rows")
    parts = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    return tuple(rows_of(each, rows) for each in data for rows in parts)


def count_rows(data: Any) -> int:
    if is_frame(data):
        return Frame(data).n_rows
    if not is_instance(data, "dask.array", "Array") or math.isnan(data.shape[0]):
        refuse_streams("train_test_split", data)
    if getattr(data, "shape", ()):
        return int(data.shape[0])
    if isinstance(data, str | bytes) or not hasattr(data, "__len__"):
        raise TypeError(
            f"train_test_split takes frames and arrays, not {type(data).__name__}. "
            "Pass options by name, as in test_size=0.2."
        )
    return len(data)


def _labels(value: Any, name: str, n_rows: int, frame: Frame | None) -> Integers:
    return read_labels(value, name, n_rows, frame)[0].astype(np.int64)


def _test_count(test_size: Any, total: int, units: str) -> int:
    count = 0
    if is_whole(test_size):
        count = int(test_size)
    elif isinstance(test_size, Real) and 0 < float(test_size) < 1:
        count = math.ceil(round(float(test_size) * total, 6))
    if not 0 < count < total:
        raise ValueError(
            f"test_size must be a share between 0 and 1, or a whole number, that leaves some of "
            f"the {total:,} {units} in each part, not {test_size!r}."
        )
    return count


def _stratified(strata: Integers, count: int, rng: np.random.Generator) -> Mask:
    """Take evenly spaced rows from a shuffle that is sorted by stratum."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    is_test = np.zeros(len(strata), bool)
    is_test[order[(np.arange(count) * len(strata) + rng.integers(len(strata))) // count]] = True
    return is_test
