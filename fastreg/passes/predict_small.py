"""The shortest way to predictions, for a few rows of plain data."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design
from fastreg.data.frames import as_table, is_frame
from fastreg.data.parts import Floats
from fastreg.data.rows import NO_FLOATS
from fastreg.data.small_tables import MOST_ROWS, PlanReader, TablePlan, plan_columns
from fastreg.formula.compiled import compile_plan
from fastreg.formula.subset import SubsetDesign
from fastreg.kernels.predict_few import (
    POSITION,
    VARIABLE,
    predict_leaves,
    predict_matrix,
    predict_products,
)
from fastreg.kernels.trees.routing import Routes, Terms
from fastreg.lazy import lazy

_MOST_VALUES = 2**18  # in a matrix; beyond this, packing and threads pay
_MOST_COPIED = 32  # columns of a long frame; the general way reads more as one view
_FLOAT64 = np.dtype(np.float64)


def _reader_of(design: Design, offset: str | bool, most_values: int) -> PlanReader | None:
    """Return a reader of small tables, if one can serve. `offset` may name a column."""
    if isinstance(design, ArrayDesign):
        plan: Any = plan_columns(design.terms)
        most_values *= len(design.terms) <= _MOST_COPIED
    else:
        plan = compile_plan(design)  # type: ignore[arg-type]
    if plan is None or (offset and plan.offset is not None):
        return None
    if isinstance(offset, str):
        plan = plan._replace(sources=[*plan.sources, offset], offset=len(plan.sources))
    return PlanReader(plan, most_values)


def _plain_floats(values: Any) -> Floats | None:
    """Return a small array or a list as float64, if it holds only real numbers."""
    if type(values) is list and len(values) <= MOST_ROWS:
        try:
            values = np.array(values)
        except ValueError:
            return None
    if type(values) is np.ndarray and values.dtype.kind in "biuf" and values.size <= _MOST_VALUES:
        return values.astype(np.float64)
    return None


class Few:
    """Gives what the general pass would, to the last bit, or else None.

    None also stands for every error, warning and missing value, which are left to that pass.
    """

    _most_values = 2**16  # for a kernel that takes one row at a time

    def __init__(self, design: Design, offset: str | bool) -> None:
        """`offset` is the fit's option."""
        self._design, self._offset = design, offset
        self._width = len(design.terms) if isinstance(design, ArrayDesign) else -1
        self._most_rows = max(self._most_values // max(self._width, 1), 1)

    def _fill_from_matrix(self, X: Floats, offset: Floats, result: Floats) -> bool:
        raise NotImplementedError

    def _fill_from_vectors(
        self, vectors: Floats, plan: TablePlan, offset: Floats, result: Floats
    ) -> bool:
        raise NotImplementedError

    @lazy
    def _reader(self) -> PlanReader | None:
        return _reader_of(self._design, self._offset, self._most_values)

    def predict(self, new: Any, offset: Any) -> Floats | None:
        if type(new) is not np.ndarray or new.dtype is not _FLOAT64:
            if type(new) is list and len(new) <= self._most_rows:
                new = as_table(new)
            if type(new) is dict or is_frame(new):
                return self._from_table(new, offset)
            if (new := _plain_floats(new)) is None:
                return None
        if new.ndim != 2:
            if new.ndim != 1:
                return None
            new = new[:, None] if self._width <= 1 else new[None]
        n_rows, width = new.shape
        if width != self._width or n_rows > self._most_rows:
            return None
        if offset is None and not self._offset:
            offset = NO_FLOATS
        elif (offset := _plain_floats(offset)) is None or offset.shape != (n_rows,):
            return None
        result = np.empty(n_rows)
        return result if self._fill_from_matrix(new, offset, result) else None

    def _from_table(self, new: Any, offset: Any) -> Floats | None:
        reader = self._reader
        if reader is None or (vectors := reader.read(new)) is None:
            return None
        plan, result = reader.plan, np.empty(vectors.shape[1])
        if offset is None and self._offset is not True:
            offset = NO_FLOATS if plan.offset is None else vectors[plan.offset]
        else:
            offset = _plain_floats(offset)
            if offset is None or offset.shape != result.shape or plan.offset is not None:
                return None
        return result if self._fill_from_vectors(vectors, plan, offset, result) else None


class FewRows(Few):
    """For a linear predictor."""

    _most_values = _MOST_VALUES

    def __init__(self, design: Design, offset: str | bool, model: Floats) -> None:
        """`model` is by position, as in kernels/few.py."""
        while isinstance(design, SubsetDesign):
            chosen, places, design = model, [0, *design.positions], design.base
            model = np.zeros((len(chosen), 1 + sum(design.term_widths)))
            model[:, places] = chosen[:, : len(places)]
        super().__init__(design, offset)
        self._model = model

    def _fill_from_matrix(self, X: Floats, offset: Floats, result: Floats) -> bool:
        return predict_matrix(X, self._model, offset, result)

    def _fill_from_vectors(
        self, vectors: Floats, plan: TablePlan, offset: Floats, result: Floats
    ) -> bool:
        if self._reader is not None and self._reader.is_matrix:
            return predict_matrix(vectors[: len(plan.operands)].T, self._model, offset, result)
        return predict_products(vectors, plan.operands, self._model, offset, result)


class FewLeaves(Few):
    """For a tree."""

    def __init__(
        self, design: Design, offset: str | bool, routes: Routes, terms: Terms, equations: Floats
    ) -> None:
        super().__init__(design, offset)
        arrays = *routes, *terms, equations  # read-only, if joblib has mapped them
        self._tree: tuple[Any, ...] = tuple(np.require(each, requirements="W") for each in arrays)
        self._columns = np.arange(self._width)

    def _fill_from_matrix(self, X: Floats, offset: Floats, result: Floats) -> bool:
        arguments: Any = X.T, self._columns, *self._tree, offset, result
        return predict_leaves(*arguments)

    def _fill_from_vectors(
        self, vectors: Floats, plan: TablePlan, offset: Floats, result: Floats
    ) -> bool:
        places = plan.operands[:, VARIABLE].take(plan.operands[:, POSITION].argsort())
        arguments: Any = vectors, places, *self._tree, offset, result
        return predict_leaves(*arguments)
