"""Fits by group and by window in a file."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.data.parts import Array
from fastreg.kernels.sweep import N_STATISTICS, NOBS, RANK, Fits
from fastreg.models.many.fit import ManyFits
from fastreg.models.many.grouped import GroupedFit, GroupedState
from fastreg.models.many.rolling import RollingFit, RollingState
from fastreg.models.saving.records import Field, Json, floats, label
from fastreg.models.saving.shared import read_setting, write_setting


def _write_fits(fit: ManyFits) -> Json:
    lines = {name: floats(values) for name, values in fit._fits._asdict().items()}
    return write_setting(fit._design, fit._options, fit._sample) | lines


def _read_fits(fit: Field) -> tuple[Any, ...]:
    design, options, sample = read_setting(fit)
    statistics, width = fit["statistics"].floats(-1, N_STATISTICS), len(design.names)
    nobs, rank = statistics[:, NOBS], statistics[:, RANK]
    are_counts = (nobs >= 0) & (nobs <= sample.n_rows) & (rank >= -1) & (rank <= width)
    fit["statistics"].require(width and len(nobs) and are_counts.all(), "those of one or more fits")
    coef, stderr = (fit[name].floats(len(nobs), width) for name in ("coef", "stderr"))
    return design, options, sample, Fits(coef, stderr, statistics)


def write_grouped(fit: GroupedFit) -> Json:
    keys = [list(map(label, values.tolist())) for values in fit._state.keys]
    return _write_fits(fit) | {"by": list(fit._state.by), "keys": keys}


def _read_keys(field: Field, count: int) -> Array:
    keys = [item.label() for item in field.items(count)]
    kinds = set(map(type, keys))
    is_plain = kinds in ({bool}, {float}) or (kinds == {int} and max(map(abs, keys)) < 2**63)  # type: ignore[arg-type]
    return np.array(keys, None if is_plain else object)


def read_grouped(fit: Field) -> GroupedFit:
    shared, by = _read_fits(fit), fit["by"].texts()
    keys = tuple(_read_keys(field, len(shared[-1].coef)) for field in fit["keys"])
    fit["keys"].require(keys and len(by) in (0, len(keys)), "a list for each variable")
    return GroupedFit(GroupedState(*shared, by=by, keys=keys))  # type: ignore[misc]


def write_rolling(fit: RollingFit) -> Json:
    return _write_fits(fit) | {"window": fit.window, "min_periods": fit._state.min_periods}


def read_rolling(fit: Field) -> RollingFit:
    counts = (fit[name].whole(1) if fit[name] else None for name in ("window", "min_periods"))
    return RollingFit(RollingState(*_read_fits(fit), *counts))
