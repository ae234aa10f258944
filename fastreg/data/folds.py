"""Every form of `cv=`, as cells of rows and the cells that each fold trains and is tested on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fastreg.arguments import check_whole, is_whole
from fastreg.data.frames import Frame, read_factor
from fastreg.data.parts import Array, Integers, Mask
from fastreg.data.stream_ids import StreamIds
from fastreg.data.streams import Batch, Stream
from fastreg.kernels.rows.fold_gram import fill_folds

_UNUSED, _TRAIN, _TEST = range(3)
_MOST_REPEATS = 20_000
_MOST_NEW_CELLS = 3  # that a fold may add to a partition; a time-ordered one with a gap adds 3


class Fold(NamedTuple):
    """Cells of one partition."""

    test: Integers
    train: Integers | None = None  # None means all the other cells


@dataclass(frozen=True, eq=False)
class Partition:
    """Rows divided into cells, so that one pass with a summary for each cell serves many folds.

    A row's cell is its code, or else `fold_of(row, n_cells, seed)`, or else its position.
    """

    n_cells: int
    codes: Array | None = None
    seed: int | None = None
    listed: Sequence[Fold] | None = None  # None holds out each cell in turn
    labels: tuple[StreamIds, Integers] | None = None  # a stream's column, and each level's cell
    first_row: int = 0  # of a chunk, among all rows

    def __len__(self) -> int:
        return self.n_cells if self.listed is None else len(self.listed)

    def __iter__(self) -> Iterator[Fold]:
        if self.listed is None:
            return (Fold(np.array([cell])) for cell in range(self.n_cells))
        return iter(self.listed)

    def on(self, batch: Batch | None) -> Partition:
        """Return the partition of a stream's chunk, or this one for rows that are all in memory."""
        if batch is None:
            return self
        if self.labels is not None:
            ids, cells = self.labels
            _check_labelled(codes := ids.codes(batch), repr(ids.name))
            return replace(self, codes=cells[codes], labels=None)
        first = batch.first_row
        assert first is not None
        own = None if self.codes is None else self.codes[first : first + batch.n_rows]
        return replace(self, codes=own, first_row=first)

    def cells(self, start: int, stop: int) -> Integers:
        """Return the cells of rows `start` to `stop`."""
        if self.codes is not None:
            return self.codes[start:stop].astype(np.int64)
        if self.labels is not None:
            raise ValueError("These folds belong to the stream that they came from. Fit again.")
        cells = np.arange(self.first_row + start, self.first_row + stop, dtype=np.int64)
        if self.seed is not None:
            fill_folds(self.first_row + start, self.n_cells, self.seed, cells)
        return cells

    def roles(self, fold: Fold) -> tuple[Mask, Mask]:
        """Mark the cells that a fold trains on, and those that it is tested on."""
        train, test = np.zeros((2, self.n_cells), bool)
        test[fold.test] = True
        train[~test if fold.train is None else fold.train] = True
        return train, test


class Split(NamedTuple):
    """One fold's training rows and held-out rows, marked among all input rows."""

    number: int
    train: Mask
    test: Mask


@dataclass(frozen=True, eq=False)
class Folds:
    """The folds of all the partitions, in order. Repeated folds need a partition for each round."""

    n_rows: int
    partitions: Sequence[Partition]
    labels: Sequence[Any]  # one for each fold
    is_loo: bool = False
    groups: Array | str | None = None  # kept whole: each row's code, or a stream's column

    def __len__(self) -> int:
        return len(self.labels)

    def are_small(self, n_rows: int) -> bool:
        """Say whether the first partition has fewer than so many rows for each fold."""
        return self.n_rows < n_rows * len(self.partitions[0])

    def within(self, occupied: Callable[[Partition], Mask]) -> Folds:
        """Return the folds that can still train and test when only `occupied` cells have rows."""
        if self.is_loo:
            return self
        partitions = []
        for partition in self.partitions:
            occurs = occupied(partition)
            usable = [f for f in partition if all(occurs[r].any() for r in partition.roles(f))]
            partitions += [replace(partition, listed=usable)] if usable else []
        return Folds(self.n_rows, partitions, range(sum(map(len, partitions))), groups=self.groups)

    def without_rows(self) -> Folds | None:
        """Return folds that may be saved with a fit, or None if they have a value for each row."""
        are_seeded = all(each.codes is None and each.labels is None for each in self.partitions)
        return self if are_seeded else None

    def masks(self) -> Iterator[tuple[Mask, Mask]]:
        """Mark each fold's training rows and held-out rows, among all input rows."""
        for partition in self.partitions:
            cells = partition.cells(0, self.n_rows)
            for fold in partition:
                train, test = partition.roles(fold)
                yield train[cells], test[cells]

    def splits(self, used: Mask) -> Iterator[Split]:
        """Give the folds that hold out some of the `used` rows, on those rows alone."""
        for number, (train, test) in enumerate(self.masks()):
            if (test := test & used).any():
                self.check_training(number, int(np.count_nonzero(train := train & used)))
                yield Split(number, train, test)

    def check_training(self, number: int, nobs: int) -> None:
        if not nobs:
            raise ValueError(
                f"cv leaves fold {self.labels[number]!r} nothing to train on: its other rows are "
                "incomplete or have zero weight. Use other folds."
            )


def read_folds(
    cv: Any,
    n_rows: int,
    frame: Frame | None = None,
    *,
    seed: int = 0,
    repeats: int = 1,
    groups: Any = None,
    response: Array | None = None,
) -> Folds:
    """Read `cv=`: a count, "loo", labels or their column's name, a splitter, or its index pairs.

    `repeats` goes with a count. `groups` goes with a count or a splitter, and keeps each group's
    rows together. `response` is for splitters that stratify.
    """
    check_whole("seed", seed, 0)
    check_whole("repeats", repeats, 1)
    codes = None if groups is None else read_labels(groups, "groups", n_rows, frame)[0]
    if is_whole(cv):
        return _shuffled(int(cv), n_rows, int(seed), int(repeats), codes)
    if repeats > 1:
        raise ValueError("repeats= goes with a number of shuffled folds, such as cv=10.")
    if isinstance(cv, type):
        raise TypeError(f"cv must be a splitter, not its class; pass cv={cv.__name__}(...).")
    if hasattr(cv, "split") and not isinstance(cv, str | bytes):
        folds = _from_pairs(cv.split(np.empty((n_rows, 0)), response, codes), n_rows)
        return replace(folds, groups=codes)
    if groups is not None:
        raise ValueError("groups= goes with a number of folds or a splitter, such as cv=10.")
    if isinstance(cv, Folds) and cv.n_rows == n_rows:
        return cv
    if isinstance(cv, str) and cv == "loo":
        return Folds(n_rows, [Partition(n_rows)], range(n_rows), is_loo=True)
    is_column = isinstance(cv, str) and frame is not None and cv in frame
    if not is_column and (isinstance(cv, str | bytes) or not isinstance(cv, Iterable)):
        raise (ValueError if isinstance(cv, str) else TypeError)(
            'cv must be a number of folds, "loo", a fold label for each row (or the name of a '
            f"column of them), or a scikit-learn splitter, not {cv!r}."
        )
    if isinstance(cv, Iterator):
        cv = list(cv)
    if isinstance(cv, list | tuple) and cv and isinstance(cv[0], list | tuple):
        return _from_pairs(cv, n_rows)
    codes, labels = read_labels(cv, "cv", n_rows, frame)
    if len(labels) < 2:
        raise ValueError("cv gives every row the same label; there must be at least two folds.")
    return Folds(n_rows, [Partition(len(labels), codes)], labels)


def read_stream_folds(
    cv: Any, stream: Stream, *, seed: int = 0, repeats: int = 1, groups: Any = None
) -> Folds:
    """Like `read_folds`. Only a column of labels or an uncounted vector costs a pass.

    Until the rows have been counted, `n_rows` is as large as can be.
    """
    if stream.summary is not None:
        stream.refuse("cv=")
    options: dict[str, Any] = {"seed": seed, "repeats": repeats}
    is_count = isinstance(cv, Integral)
    if isinstance(groups, str) and not is_count:
        raise ValueError("On a stream, a column of groups= goes with a number of folds, as cv=10.")
    name = groups if isinstance(groups, str) else cv
    if isinstance(name, str) and (name is groups or name != "loo"):
        ids = StreamIds(stream, "groups" if name is groups else "cv", name)
        stream.pinned.add(name)
        count = len(ids.levels)  # each level stands for all of its rows
        if name is groups:
            folds = read_folds(cv, count, groups=np.arange(count), **options)
        else:
            folds = read_folds(np.array(ids.levels, object), count, groups=groups, **options)
        partitions = [
            Partition(own.n_cells, labels=(ids, own.cells(0, count))) for own in folds.partitions
        ]
        kept_whole = None if groups is None else name
        return Folds(stream.count_rows(), partitions, folds.labels, groups=kept_whole)
    y = signature(cv.split).parameters.get("y") if hasattr(cv, "get_n_splits") else None
    if y is not None and y.default is y.empty:
        stream.refuse(f"{type(cv).__name__}, which looks at the response,")
    stream.needs_positions = True
    if is_count and groups is None:
        return read_folds(cv, stream.known_rows or sys.maxsize, **options)
    if stream.known_rows is None:
        stream.require_rereading("Counting the rows for these folds")
    return read_folds(cv, stream.count_rows(), groups=groups, **options)


def read_labels(
    value: Any, name: str, n_rows: int, frame: Frame | None
) -> tuple[Array, Sequence[Any]]:
    """Return the code of each row's label, which none may lack, and the labels."""
    factor = read_factor(value, name, n_rows, frame)
    _check_labelled(factor.codes, name)
    return factor.codes, factor.levels


def _check_labelled(codes: Array, name: str) -> None:
    if (missing := codes < 0).any():
        raise ValueError(f"{name} has no label in row {missing.argmax()}; give one for every row.")


def _shuffled(n_folds: int, n_rows: int, seed: int, repeats: int, groups: Array | None) -> Folds:
    n_units = n_rows if groups is None else int(groups.max(initial=0)) + 1
    if not 2 <= n_folds <= n_units:
        raise ValueError(
            f"cv must be from 2 folds to the number of {'rows' if groups is None else 'groups'}, "
            f"{n_units:,}, not {n_folds}."
        )
    if repeats > 1 and repeats * (1 if groups is None else n_folds) > _MOST_REPEATS:
        raise ValueError(
            f"repeats={repeats:,} asks for {repeats * n_folds:,} fits, and the limit is "
            f"{_MOST_REPEATS:,}. Use fewer repeats."
        )
    seeds = np.random.SeedSequence(seed).generate_state(repeats).tolist()
    partitions = [Partition(n_folds, seed=each) for each in seeds]
    if groups is not None:
        partitions = [Partition(n_folds, each.cells(0, n_units)[groups]) for each in partitions]
    return Folds(n_rows, partitions, range(n_folds * repeats), groups=groups)


def _row_roles(pair: Any, n_rows: int) -> Array:
    if len(pair) != 2:
        raise ValueError("cv must give a pair for each fold: its training rows and its test rows.")
    roles = np.full(n_rows, _UNUSED, np.int8)
    parts = [np.asarray(part) for part in pair]
    for role, rows in zip((_TRAIN, _TEST), parts, strict=True):
        if not rows.size or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n_rows:
            raise ValueError(
                f"cv must give each fold some training rows and some test rows, as positions from "
                f"0 to {n_rows - 1}."
            )
        roles[rows] = role
    if np.count_nonzero(roles) < parts[0].size + parts[1].size:
        raise ValueError("cv lists a row twice in one fold; train and test on distinct rows.")
    return roles


def _from_pairs(pairs: Iterable[Any], n_rows: int) -> Folds:
    """Refine one partition by each fold in turn, and start another when folds cut across it."""
    partitions: list[Partition] = []
    codes, n_cells = np.zeros(n_rows, np.int64), 1
    history: list[tuple[Integers, Integers]] = []  # for each fold, each cell's parent and role

    def close() -> None:
        folds, cells = [], np.arange(n_cells)
        for parents, roles in reversed(history):
            train, test = (np.flatnonzero(roles[cells] == role) for role in (_TRAIN, _TEST))
            folds.append(Fold(test, None if len(train) + len(test) == n_cells else train))
            cells = parents[cells]
        small = codes.astype(np.min_scalar_type(n_cells))
        partitions.append(Partition(n_cells, small, listed=folds[::-1]))
        history.clear()

    for pair in pairs:
        roles = _row_roles(pair, n_rows)
        keys = 3 * codes + roles
        if np.count_nonzero(occurs := np.bincount(keys) > 0) > n_cells + _MOST_NEW_CELLS:
            close()
            keys = roles
            occurs = np.bincount(keys) > 0
        codes, n_cells = (np.cumsum(occurs) - 1)[keys], int(occurs.sum())
        history.append(np.divmod(np.flatnonzero(occurs), 3))
    if not history:
        raise ValueError("cv gave no folds. If it is a generator, it may have been used already.")
    close()
    return Folds(n_rows, partitions, range(sum(map(len, partitions))))
