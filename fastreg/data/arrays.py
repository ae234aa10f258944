"""Models given as (X, y): an array, a sparse matrix or a frame of numbers, and a response."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.device import device_view, is_on_device, unsupported
from fastreg.data.frames import Frame, as_table, is_frame, read_numbers
from fastreg.data.limits import check_width
from fastreg.data.parts import Array, Computed, Dense, Mask, Part, Sparse, Values, densified, take
from fastreg.data.storage import is_instance
from fastreg.data.streams import refuse_streams
from fastreg.lazy import lazy

_DENSE_FROM = 0.15  # the share of non-zeros above which vector code beats skipping the zeros


@lru_cache(maxsize=4)
def numbered(prefix: str, count: int) -> tuple[str, ...]:
    """Name columns by position. For a wide array, that can take as long as a fit."""
    return tuple(f"{prefix}{j}" for j in range(count))


@dataclass(frozen=True)
class ArrayDesign:
    """One term for each column of X."""

    terms: tuple[str, ...]
    intercept: bool
    named: bool  # by a frame, rather than x0, x1, ...
    response: str = "y"

    formula: ClassVar[None] = None

    @classmethod
    def unnamed(cls, width: int, intercept: bool) -> ArrayDesign:
        return cls(numbered("x", width), intercept, named=False)

    @property
    def names(self) -> tuple[str, ...]:
        if not self.intercept:
            return self.terms
        return ("Intercept", *(f"`{term}`" if term == "Intercept" else term for term in self.terms))

    @property
    def term_widths(self) -> tuple[int, ...]:
        return (1,) * len(self.terms)

    def __str__(self) -> str:
        shown = self.terms if len(self.terms) <= 8 else (*self.terms[:3], "...", self.terms[-1])
        terms = " + ".join(shown if self.intercept else ("0", *shown))
        return f"{self.response} ~ {terms or 1}"

    def read(self, data: Any, y: Any = None, *, training: bool = False) -> Any:
        if training and y is None:
            raise TypeError("This model was fitted to (X, y); pass both.")
        return ArraySource(data, y, self.intercept, self)


class ArraySource:
    """X and y where they lie. New data for prediction has a design already, and no y."""

    _whole: Array | None = None  # a frame's columns, if they are stored as one matrix

    def __init__(
        self,
        X: Any,
        y: Any,
        intercept: bool,
        design: ArrayDesign | None = None,
        exclude: Collection[str] = (),
    ) -> None:
        """`exclude` names columns of a frame that are no predictors."""
        if (is_instance(X, "pandas", "Series") or is_instance(X, "polars", "Series")) and (
            design is None or len(design.terms) == 1
        ):
            name = X.name if design is None else design.terms[0]
            X = {"x0" if name in (None, "") else name: X}
        elif is_instance(X, "pandas", "Series"):  # one row of a frame
            X = X.to_dict()
        X = as_table(X)
        self._is_sparse = _is_sparse(X)
        self.frame = Frame(X) if is_frame(X) and not self._is_sparse else None
        self._parts: list[Part] = []
        if self.frame is None:
            self._read_matrix(X, intercept, design)
        else:
            self._read_frame(self.frame, y, intercept, design, exclude)
        self.response = None
        if y is not None:
            self.response = read_numbers(y, "y", self.n_rows, self.frame)

    @lazy
    def numbers(self) -> dict[str, Values]:
        numbers = self._label_predictors()
        return numbers if self.response is None else numbers | {"y": self.response}

    def stored(self) -> list[Values]:
        """List the caller's arrays. A frame that is one matrix need not be read by column."""
        if self._whole is None:
            return list(self.numbers.values())
        return [self._whole] if self.response is None else [self._whole, self.response]

    def _read_frame(
        self,
        frame: Frame,
        y: Any,
        intercept: bool,
        design: ArrayDesign | None,
        exclude: Collection[str],
    ) -> None:
        response = y if isinstance(y, str) else getattr(y, "name", None)
        others = (*exclude, y) if isinstance(y, str) else exclude
        names = tuple(name for name in frame.names if name not in others)
        if design is None:
            check_width(len(names), "X")
            label = response if isinstance(response, str) and response else "y"
            design = ArrayDesign(names, intercept, named=True, response=label)
        elif design.named or all(term in frame for term in design.terms):
            names = design.terms
        self._set_design(design, frame.n_rows, len(names))
        self._label_predictors: Callable[[], dict[str, Values]] = lambda: {
            f"Column {name!r}": frame.numbers(name) for name in names
        }
        if (matrix := frame.matrix(names)) is not None:
            self._whole = matrix
            self._parts.append(Dense(matrix, np.arange(1, len(names) + 1)))
            return
        for position, name in enumerate(names, 1):
            try:
                self._parts.append(Dense(frame.numbers(name), np.array([position])))
            except TypeError as error:
                raise TypeError(f"{error} A formula can use it as a factor.") from None

    def _read_matrix(self, X: Any, intercept: bool, design: ArrayDesign | None) -> None:
        is_sparse = self._is_sparse
        if is_on_device(X):
            X = device_view(X, "X")
        elif not is_sparse:
            refuse_streams("This", X)
            X = _as_array(X)
        if X.dtype.kind not in "biuf":
            raise TypeError(
                f"X must hold real numbers, not {X.dtype}. Convert it, or use a formula."
            )
        if X.ndim == 1:
            is_one_row = design is not None and X.shape[0] == len(design.terms) > 1
            X = X.reshape((1, -1) if is_one_row else (-1, 1))
        self.X = X
        if X.ndim != 2:
            raise ValueError(f"X must have rows and columns, but its shape is {X.shape}.")
        width = X.shape[1]
        check_width(width, "X")
        self._set_design(design or ArrayDesign.unnamed(width, intercept), X.shape[0], width)
        positions = np.arange(1, width + 1)
        values: Values = X
        if is_sparse:
            entries = Sparse(_canonical(X), positions)
            values = densified(entries).values
        elif isinstance(X, np.ma.MaskedArray):
            values = Computed(
                lambda start, stop: np.ma.filled(X[start:stop].astype(float), np.nan), [X]
            )
        self._label_predictors = lambda: {"X": values}
        if is_sparse and entries.matrix.nnz < _DENSE_FROM * self.n_rows * width:
            self._parts.append(entries)
        elif width:
            self._parts.append(Dense(values, positions))

    def _set_design(self, design: ArrayDesign, n_rows: int, width: int) -> None:
        if width != len(design.terms):
            raise ValueError(
                f"The new data has {width} columns but the model was fitted to "
                f"{len(design.terms)}; pass the same columns, in the same order."
            )
        self.design, self.n_rows = design, n_rows

    def bind(self, keep: Mask | None) -> tuple[ArrayDesign, Columns]:
        return self.design, Columns(self.n_rows, self._parts, self.response, keep=keep)

    def as_arrays(self) -> tuple[Array, Array] | None:
        """Return X and y, if each is stored as one array."""
        X = self._parts[0][0] if len(self._parts) == 1 else None
        y = self.response
        return (X, y) if type(X) is np.ndarray and type(y) is np.ndarray else None

    def with_response(self, response: Values, design: ArrayDesign) -> ArraySource:
        """Return the same X with a response that has been read, and the design that names it."""
        source = copy.copy(self)
        source.response, source.design = response, design
        source.__dict__.pop("numbers", None)
        return source

    def as_table(self) -> Frame:
        """Return the response and then the predictors as a table, for a formula."""
        if is_on_device(self.numbers.get("X")):
            raise unsupported("A formula")
        if self._is_sparse:
            raise TypeError("A formula would make sparse X dense; fit a slice of its columns.")
        if self.design.response in self.design.terms:
            raise ValueError(f"Both y and a column of X are named {self.design.response!r}.")
        whole = [take(values, 0, self.n_rows) for values in self.numbers.values()]
        # A formula would take booleans for factors.
        whole = [values.view(np.uint8) if values.dtype == bool else values for values in whole]
        table = {} if self.response is None else {self.design.response: whole.pop()}
        predictors = whole if self.frame is not None else whole[0].T
        frame = Frame(table | dict(zip(self.design.terms, predictors, strict=True)))
        frame.array_design, frame.ids = self.design, {} if self.frame is None else self.frame.ids
        return frame


def _is_sparse(X: Any) -> bool:
    return is_instance(X, "scipy.sparse", "sparray", "spmatrix")


def _canonical(X: Any) -> Any:
    """Return CSR or CSC with sorted, distinct entries in contiguous arrays: X itself, if it is."""
    matrix = X if X.format == "csc" else X.tocsr()
    arrays = matrix.data, matrix.indices, matrix.indptr
    if not (all(each.flags.c_contiguous for each in arrays) and matrix.has_canonical_format):
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _as_array(X: Any) -> Array:
    try:
        array = X if isinstance(X, np.ma.MaskedArray) else np.asarray(X)
        if array.dtype == object and array.ndim:
            return array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"X must be a table of numbers with rows of one length: {error}") from None
    if array.ndim == 0 and array.dtype == object:
        raise TypeError(f"X must be an array, a frame or a sparse matrix, not {type(X).__name__}.")
    return np.atleast_1d(array)
