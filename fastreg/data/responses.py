"""Several responses on the same predictors, served a panel of columns at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastreg.data.arrays import numbered
from fastreg.data.design import Columns, Design, Source
from fastreg.data.device import is_on_device, unsupported
from fastreg.data.frames import Frame, is_frame, read_numbers
from fastreg.data.limits import check_width
from fastreg.data.parts import Array, Computed, Dense, Floats, Mask, Values, take
from fastreg.data.rows import Rows
from fastreg.data.storage import is_instance

_PANEL = 256  # responses; a block of their rows stays in the second-level cache


def has_several_columns(y: Any) -> bool:
    if isinstance(y, Mapping):
        return len(y) > 1
    if isinstance(y, list | tuple):
        return bool(y) and isinstance(y[0], list | tuple | np.ndarray) and np.size(y[0]) > 1
    shape: Any = getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


class Responses:
    """A source of predictors, and responses that are one matrix or a list of columns.

    It binds to rows whose own response is zero, for the work that all the responses share.
    """

    def __init__(self, source: Source, names: Sequence[str], columns: Array | list[Values]) -> None:
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"Several responses are named {repeated!r}; rename or drop one.")
        self.source, self.names, self._columns = source, tuple(names), columns
        self.n_rows, self.frame = source.n_rows, source.frame

    @classmethod
    def of_table(cls, source: Source, Y: Any) -> Responses:
        """Read a matrix or a frame, with a row for each of the source's."""
        if is_on_device(Y):
            raise unsupported("Fitting several responses")
        names: Sequence[str]
        if is_frame(Y):
            frame = Frame(Y)
            names, n_rows, columns = frame.names, frame.n_rows, _frame_columns(Y, frame, source)
        else:
            columns = _matrix(Y)
            check_width(columns.shape[1], "y")
            names, n_rows = numbered("y", columns.shape[1]), len(columns)
        if n_rows != source.n_rows:
            raise ValueError(
                f"y has {n_rows:,} rows but X has {source.n_rows:,}; pass a row of responses for "
                "each row."
            )
        return cls(source, names, columns)

    @property
    def numbers(self) -> Mapping[str, Values]:
        if not isinstance(self._columns, list):
            return {**self.source.numbers, "y": self.select(slice(None))[0]}
        known = {id(values) for values in self.source.numbers.values()}
        pairs = zip(self.names, self._columns, strict=True)
        own = {f"Response {name!r}": values for name, values in pairs if id(values) not in known}
        return {**self.source.numbers, **own}

    def bind(self, keep: Mask | None) -> tuple[Design, Columns]:
        design, columns = self.source.bind(keep)
        if any(is_on_device(part[0]) for part in columns.parts):
            raise unsupported("Fitting several responses")
        return design, columns._replace(response=np.broadcast_to(0.0, self.n_rows))

    def select(self, chosen: slice | Array) -> list[Values]:
        """Return some responses: as one matrix, or a column each."""
        columns = self._columns
        if isinstance(columns, list):
            return columns[chosen] if isinstance(chosen, slice) else [columns[j] for j in chosen]
        if isinstance(chosen, slice) and not isinstance(columns, np.ma.MaskedArray):
            return [columns[:, chosen]]
        return [Computed(lambda start, stop: _filled(columns[start:stop, chosen]), [columns])]

    def column(self, index: int) -> Values:
        columns = self._columns
        if isinstance(columns, list):
            return columns[index]
        return read_numbers(columns[:, index], "y", self.n_rows, None)

    def panels(self, rows: Rows, chosen: Mask | None = None) -> list[Panel]:
        """Divide the responses, or the chosen ones, among panels that go with the shared rows."""
        numbers = np.arange(len(self.names)) if chosen is None else np.flatnonzero(chosen)
        n_panels = -(-len(numbers) // _PANEL)
        width = -(-len(numbers) // (8 * n_panels)) * 8  # whole cache lines
        return [Panel(self, rows, numbers[j : j + width]) for j in range(0, len(numbers), width)]


class Panel:
    """Rows whose columns are [1, predictors, some responses less the offset]."""

    def __init__(self, responses: Responses, shared: Rows, numbers: Array) -> None:
        first, last = int(numbers[0]), int(numbers[-1])
        self.chosen = slice(first, last + 1) if last - first < len(numbers) else numbers
        self.width, self.first = len(numbers), len(shared.slots) - 1
        values = responses.select(self.chosen)
        if shared.offset is not None:
            values = [_less(each, shared.offset) for each in values]
        positions = np.arange(self.first, self.first + self.width).reshape(len(values), -1)
        parts = [*shared.parts, *map(Dense, values, positions)]
        columns = Columns(shared.n_rows, parts, keep=shared.keep)
        self.rows = Rows(columns, self.first + self.width, shared.weights, shared.threads)


def _filled(block: Array) -> Array:
    return np.ma.filled(block.astype(float), np.nan) if np.ma.isMaskedArray(block) else block


def _less(values: Values, offset: Values) -> Computed:
    def compute(start: int, stop: int) -> Floats:
        with np.errstate(invalid="ignore"):
            lines = take(values, start, stop).T
            return np.subtract(lines, take(offset, start, stop), dtype=float).T

    return Computed(compute)


def _frame_columns(Y: Any, frame: Frame, source: Source) -> Any:
    index = getattr(source.frame, "index", None)
    if index is not None and frame.index is not None and not index.equals(frame.index):
        labelled = zip(frame.names, (column for _, column in Y.items()), strict=True)
        return [read_numbers(y, f"y ({name!r})", len(index), source.frame) for name, y in labelled]
    matrix = frame.matrix(frame.names)
    return [frame.numbers(name) for name in frame.names] if matrix is None else matrix


def _matrix(Y: Any) -> Array:
    if is_instance(Y, "scipy.sparse", "sparray", "spmatrix"):
        raise TypeError("y is sparse; pass the responses as a dense array, with y.toarray().")
    try:
        matrix = Y if isinstance(Y, np.ma.MaskedArray) else np.asarray(Y)
        matrix = matrix.astype(float) if matrix.dtype == object else matrix
    except (TypeError, ValueError) as error:
        raise TypeError(f"y must be a table of numbers with rows of one length: {error}") from None
    if matrix.dtype.kind not in "biuf" or matrix.ndim != 2:
        raise TypeError(
            f"y must be rows and columns of real numbers, not {matrix.dtype} of shape "
            f"{matrix.shape}."
        )
    return matrix
