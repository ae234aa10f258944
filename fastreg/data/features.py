"""A design's predictors as a tree sees them: a factor is one feature, not a set of dummies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg.data.design import Design
from fastreg.data.levels import Level
from fastreg.data.parts import Integers, Mask
from fastreg.lazy import lazy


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
