"""Long columns are read in other ways than short ones, which must give the same values."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastreg.data.parts import take
from fastreg.data.storage import as_column

N_ROWS = 50_000


@pytest.mark.parametrize("n_copies", [1, 3_000, N_ROWS])
@pytest.mark.parametrize("step", [1, -2])
def test_equal_labels_are_one_level_whichever_objects_hold_them(rng, n_copies, step):
    levels = ["east", "north", "west"]
    copies = [" ".join([label, ""]) for label in levels for _ in range(n_copies)]  # new objects
    pool = np.array([*copies, None, np.nan, pd.NA, ""], object)
    picks = rng.integers(0, len(pool), N_ROWS)
    factor = as_column(pool[picks][::step], "g").factor()
    assert factor.levels == tuple(levels)
    assert_array_equal(factor.codes, np.where(picks < len(copies), picks // n_copies, -1)[::step])


HOLDERS = {
    "pandas": lambda values, gaps: pd.Series(pd.array(values)).mask(gaps),
    "arrow": lambda values, gaps: pa.array(values, mask=gaps),
    "polars": lambda values, gaps: pl.Series(pa.array(values, mask=gaps)),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u1", "bool"])
def test_nulls_are_nan_in_any_range_of_a_slice(rng, holder, dtype):
    values, gaps = rng.integers(0, 200, N_ROWS).astype(dtype), rng.random(N_ROWS) < 0.3
    numbers = as_column(HOLDERS[holder](values, gaps)[3:], "x").numbers()
    expected = np.where(gaps, np.nan, values)[3:]
    for start, stop in (0, N_ROWS), (5, 6), (13, 20_002), (N_ROWS - 9, N_ROWS + 9), (7, 7):
        assert_array_equal(take(numbers, start, stop), expected[start:stop])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", ">i4", "i8", "u8"])
@pytest.mark.parametrize("step", [1, 2, 2**40])
@pytest.mark.parametrize("from_top", [False, True])
def test_integers_are_levels_at_either_end_of_their_type(rng, dtype, step, from_top):
    limits = np.iinfo(dtype)
    pool = range(limits.min, limits.max + 1, step)
    pool = list(pool[-20_000:] if from_top else pool[:20_000])
    values = np.array(pool, dtype)[rng.integers(0, len(pool), N_ROWS)]
    factor, (levels, codes) = (
        as_column(values, "g").factor(),
        np.unique(values, return_inverse=True),
    )
    assert factor.levels == tuple(levels.tolist())
    assert_array_equal(factor.codes, codes)
