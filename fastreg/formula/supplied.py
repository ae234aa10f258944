"""Calls of the functions that a user supplies in `functions=`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg.data.levels import plain_level
from fastreg.data.parts import Array, take
from fastreg.data.storage import BOOLEAN, CATEGORY, NUMBER, TEXT, as_column
from fastreg.formula.arithmetic import Value, stored

_PROBE_ROWS = 7


class SuppliedCall:
    """A function evaluated on whole columns. Arguments that are not arrays are constants."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._function, self._arguments, self._keywords = function, arguments, keywords
        self._result = self._on_rows(slice(None))

    def value(self, subject: str, n_rows: int) -> Value:
        """Check the result, and return it as numbers or a factor."""
        result, shape = self._result, np.shape(self._result)
        if len(shape) not in (1, 2) or shape[0] != n_rows or 0 in shape[1:]:
            raise ValueError(
                f"{subject} returned shape {shape}; it must give a value, or a row of numbers, "
                f"for each of the {n_rows:,} rows."
            )
        if len(shape) == 2 and np.asarray(result).dtype.kind in "biuf":
            return replace(stored(np.array(result, np.float64), subject), width=shape[1])
        column = as_column(result, subject)
        if column.kind in (TEXT, CATEGORY):
            return column.factor()
        if column.kind not in (NUMBER, BOOLEAN):
            raise TypeError(f"{subject} returned {column.kind}; it must give numbers or labels.")
        numbers = np.array(take(column.numbers(), 0, n_rows))
        return stored(numbers, subject, logical=column.kind == BOOLEAN)

    def is_row_wise(self) -> bool:
        """Test whether a few rows, taken alone and backwards, get the values they got before."""
        return self._repeats_on(self._probes(len(self._result)))

    def looks_ahead(self) -> bool:
        """Test whether the first rows get other values without the later ones."""
        n_rows = len(self._result)
        return not self._repeats_on([slice(n_rows // 2), slice(n_rows - 1)])

    def _repeats_on(self, probes: Sequence[slice | Array]) -> bool:
        whole = np.asarray(self._result)
        for rows in probes:
            try:
                again = np.asarray(self._on_rows(rows))
            except Exception:  # whatever it is, the function needs the other rows
                return False
            if not _same(again, whole[rows]):
                return False
        return True

    def _probes(self, n_rows: int) -> list[Array]:
        spaced = np.linspace(0, n_rows - 1, min(n_rows, 2 * _PROBE_ROWS)).astype(np.intp)[::-1]
        probes = [spaced[::2], spaced[1::2], spaced[:2]] if n_rows > 3 else [spaced[:2]]
        for column in *self._arguments, *self._keywords.values():
            if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == float:
                # Clipping at quantiles shows only in extreme rows, and filling only in gaps.
                gaps = np.isnan(column)
                low = np.where(gaps, np.inf, column).argmin()
                high = np.where(gaps, -np.inf, column).argmax()
                probes += [np.array([low, gaps.argmax()]), np.array([high, gaps.argmax()])]
        return probes

    def _on_rows(self, rows: slice | Array) -> Any:
        def select(argument: Any) -> Any:
            # A copy, since the function may write to it.
            return argument[rows].copy() if isinstance(argument, np.ndarray) else argument

        keywords = {name: select(argument) for name, argument in self._keywords.items()}
        return self._function(*map(select, self._arguments), **keywords)


def _same(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.kind == second.dtype.kind == "f":
        tolerance = 100 * float(np.finfo(first.dtype).eps)
        largest = np.abs(second[np.isfinite(second)]).max(initial=0)
        return bool(np.allclose(first, second, 0, tolerance * largest, equal_nan=True))
    return list(map(plain_level, first.ravel())) == list(map(plain_level, second.ravel()))
