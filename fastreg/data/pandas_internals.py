"""All use of pandas' private attributes, where a public call would be most of a small fit's cost.

If a release lacks them, each function returns None or False, and its caller goes the public way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastreg.data.parts import Array, Mask

if TYPE_CHECKING:
    import pandas as pd


def column_getter(table: pd.DataFrame) -> Callable[[int], Any] | None:
    """Return the function that gives a column's NumPy or extension array by its place.

    The array is the frame's own, so it must not be written to.
    """
    return getattr(table, "_get_column_array", None)


def is_one_block(table: pd.DataFrame) -> bool:
    """Say whether a frame is stored as one matrix, so that `to_numpy` copies nothing."""
    return getattr(getattr(table, "_mgr", None), "nblocks", 0) == 1


def values_and_gaps(array: pd.api.extensions.ExtensionArray) -> tuple[Array, Mask] | None:
    """Return views of a nullable array's values and of its marks for NA."""
    if hasattr(array, "_data") and hasattr(array, "_mask"):
        return array._data, array._mask
    return None
