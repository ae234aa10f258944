"""A design's predictors as a tree sees them: a factor is one feature, not a set of dummies."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg.data.design import Design
from fastreg.data.levels import Level
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.rows.chunk import BLOCK_ROWS, Scratch
from fastreg.kernels.trees import routing
from fastreg.kernels.trees.routing import SLOT, Layout, Routes, Terms, copy_features
from fastreg.lazy import lazy
from fastreg.passes.driver import Cost, fill_rows, map_rows, row_time


@dataclass(frozen=True, eq=False)
class Features:
    """Each feature is a number or a factor. The design has an intercept and no interactions."""

    names: tuple[str, ...]
    levels: tuple[tuple[Level, ...], ...]  # empty for a number
    ordered: frozenset[int] = frozenset()  # the factors that are only ever cut in their own order

    @classmethod
    def of(cls, design: Design) -> Features:
        names: list[str] = []
        levels: list[tuple[Level, ...]] = []
        ordered = []
        columns, position = design.names, 1
        axes: Any = getattr(design, "axes", None)
        for place, (term, width) in enumerate(zip(design.terms, design.term_widths, strict=True)):
            own = axes and axes[place][0].levels
            if own and axes[place][0].variable in getattr(design, "ordered", ()):
                ordered.append(len(names))
            names += [term] if own or not axes else columns[position : position + width]
            levels += [own] if own else [()] * width
            position += width
        return cls(tuple(names), tuple(levels), frozenset(ordered))

    def __len__(self) -> int:
        return len(self.names)

    @lazy
    def n_levels(self) -> Integers:
        return np.array([len(own) for own in self.levels], np.int64)

    @property
    def is_factor(self) -> Mask:
        return self.n_levels > 0

    @property
    def is_ordered(self) -> Mask:
        return np.isin(np.arange(len(self)), list(self.ordered))

    @lazy
    def widths(self) -> Integers:
        """How many of the design's columns each feature has."""
        return np.maximum(self.n_levels - 1, 1)

    @lazy
    def positions(self) -> Integers:
        """The place of each feature's first column in the design."""
        return np.cumsum(self.widths) - self.widths + 1


_ALL = np.zeros(0, np.int64)
_STEP_TIME = 1.0  # nanoseconds for a row to go down one level


def _layout(rows: Rows, features: Features, fills: Floats) -> Layout:
    positions = features.positions
    slots = rows.slots[positions]
    is_made = slots >= rows.n_dense
    n_slots = rows.n_dense + int(is_made.sum())
    slots[is_made] = np.arange(rows.n_dense, n_slots)
    owners = np.repeat(np.arange(len(features)), features.widths)
    own = rows.slots[1 : len(owners) + 1]
    entry_slots, entry_scales = np.zeros(rows.n_slots, np.int64), np.zeros(rows.n_slots)
    entry_slots[own] = slots[owners]
    entry_scales[own] = np.arange(len(owners)) + 2 - positions[owners]
    return Layout(slots, entry_slots, entry_scales, n_slots, fills, np.zeros(rows.n_slots))


def read_features(rows: Rows, features: Features, fills: Floats, out: Floats) -> bool:
    """Copy each feature into a vector of `out`, and say whether all the values are finite.

    `fills` replace each feature's missing values, unless it is empty.
    """
    layout, are_finite = _layout(rows, features, fills), list[bool]()

    def work(piece: Piece, scratch: Scratch) -> tuple[int, bool]:
        return copy_features(piece.chunk, layout, scratch, _ALL, out, piece.chunk.start)

    cost = Cost(row_time(rows, 0) + len(features))
    map_rows(rows, cost, work, are_finite.append, n_dense=layout.n_slots)
    return all(are_finite)


def pick_values(
    rows: Rows, features: Features, fills: Floats, wanted_rows: Integers, wanted_features: Integers
) -> Floats:
    """Return the value of each wanted feature in its wanted row."""
    layout, result = _layout(rows, features, fills), np.empty(len(wanted_rows))
    order = np.argsort(wanted_rows)
    ordered = wanted_rows[order]

    def fill(piece: Piece, scratch: Scratch) -> int:
        part = slice(*np.searchsorted(ordered, [piece.chunk.start, piece.chunk.stop]))
        picked, places = np.unique(ordered[part], return_inverse=True)
        if len(picked):
            values = np.empty((len(features), len(picked)))
            copy_features(piece.chunk, layout, scratch, picked, values, 0)
            result[order[part]] = values[wanted_features[order[part]], places]
        return 0

    if len(wanted_rows):
        share = min(len(wanted_rows) / rows.n_rows, 1.0)
        cost = Cost(0.2 + rows.made_per_row + 20 * share * len(features))
        unchecked = copy.copy(rows)  # a few rows give no checksum
        unchecked.checksum = None
        fill_rows(unchecked, cost, fill, n_dense=layout.n_slots)
    return result


def follow(
    rows: Rows,
    features: Features,
    fills: Floats,
    routes: Routes,
    terms: Terms,
    equations: Floats,
    depth: float,
) -> Floats:
    """Evaluate the equation of each row's leaf; NaN for a row that is left out or not finite.

    The routes and terms know features by number. `depth` is that of a typical row.
    """
    layout, result = _layout(rows, features, fills), np.empty(rows.n_rows)
    routes = routes._replace(splits=routes.splits.copy())
    routes.splits[:, SLOT] = layout.slots[routes.splits[:, SLOT]]
    terms = terms._replace(features=layout.slots[terms.features])

    def fill(piece: Piece, scratch: Scratch) -> int:
        space = scratch, np.empty((2, BLOCK_ROWS), np.int64)
        return routing.predict(piece.chunk, layout, routes, terms, equations, *space, result)

    cost = Cost(row_time(rows, 0) + _STEP_TIME * (depth + len(terms.features)))
    fill_rows(rows, cost, fill, n_dense=layout.n_slots)
    if rows.keep is not None:
        result[~rows.keep] = np.nan
    return result
