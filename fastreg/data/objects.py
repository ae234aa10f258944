"""Factors from columns of Python objects, whose rows mostly share a few of them."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from fastreg.data.factors import Factor, looked_up, make_factor
from fastreg.data.parts import Array
from fastreg.kernels.labels import MOST_OBJECTS, TABLE_SIZE, number_objects

_FEWEST_ROWS = 20_000  # fewer would not pay for loading the kernel


def factor_of_objects(objects: Array) -> Factor:
    """Read each distinct object once. Telling them apart by address is far quicker."""
    if len(objects) < _FEWEST_ROWS:
        return _by_value(objects)
    interface = {**objects.__array_interface__, "typestr": np.dtype(np.int64).str, "descr": None}
    addresses = np.asarray(SimpleNamespace(__array_interface__=interface))
    known, firsts = np.empty((2, MOST_OBJECTS), np.int64)
    numbers = np.empty(len(objects), np.int16)
    count = number_objects(addresses, np.full(TABLE_SIZE, -1, np.int16), known, firsts, numbers)
    if count < 0:
        return _by_value(objects)
    distinct = _by_value(objects[firsts[:count]])
    return Factor(looked_up(distinct.codes, numbers), distinct.levels)


def _by_value(objects: Array) -> Factor:
    import pandas as pd

    codes, labels = pd.factorize(objects)
    return make_factor(codes, labels.tolist())
