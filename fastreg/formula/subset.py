"""Some of another design's columns, read from the same data without copying it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastreg.annotations import Functions
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Columns, Design, Source
from fastreg.data.frames import Frame, as_table, is_frame
from fastreg.data.parts import Coded, Computed, Integers, Mask, Part, Sparse, Values, take
from fastreg.formula.expressions import Name
from fastreg.formula.source import FormulaSource
from fastreg.formula.terms import Formula, Term, Variable
from fastreg.lazy import lazy


@dataclass(frozen=True, eq=False)
class SubsetDesign:
    """Each chosen column is a term of its own."""

    base: Design
    positions: tuple[int, ...]  # among the base's [1, predictors], rising
    drops_rows: bool = False  # perhaps for a gap in a column that was not chosen

    formula: ClassVar[None] = None

    @property
    def intercept(self) -> bool:
        return self.base.intercept

    @lazy
    def terms(self) -> tuple[str, ...]:
        names = column_names(self.base)
        return tuple(names[position - 1] for position in self.positions)

    @property
    def names(self) -> tuple[str, ...]:
        return self._alone.names

    @property
    def term_widths(self) -> tuple[int, ...]:
        return (1,) * len(self.positions)

    @property
    def response(self) -> str:
        return self.base.response

    @lazy
    def _alone(self) -> ArrayDesign:
        named = getattr(self.base, "named", True)
        return ArrayDesign(self.terms, self.intercept, named, self.response)

    def __str__(self) -> str:
        return str(self._alone)

    def read(self, data: Any, y: Any = None, *, training: bool = False) -> Source:
        """New rows of an X may have all its columns, or only the chosen ones."""
        if isinstance(self.base, ArrayDesign) and not training and self._can_read_alone(data):
            return self._alone.read(data)
        return SubsetSource(self.base.read(data, y, training=training), self, screens=training)

    def _can_read_alone(self, data: Any) -> bool:
        if is_frame(data := as_table(data)):
            frame = Frame(data)
            return self._alone.named or all(term in frame for term in self.terms)
        shape, width = np.shape(data), len(self.positions)
        is_column = len(shape) == 1 and width == 1 and shape[0] != len(self.base.terms)
        return is_column or shape[-1:] == (width,)


def base_design(design: Design) -> Any:
    """Return the design of an X or of a formula: this one, or the one that it is a subset of."""
    return design.base if isinstance(design, SubsetDesign) else design


def column_names(design: Design) -> tuple[str, ...]:
    """Name the predictors' columns."""
    return design.terms if isinstance(design, ArrayDesign) else design.names[design.intercept :]


class SubsetSource:
    """If it `screens`, the base's incomplete rows are looked for before any pass is made."""

    def __init__(self, base: Source, design: SubsetDesign, *, screens: bool = False) -> None:
        self.base, self.design, self._screens = base, design, screens and design.drops_rows
        self.frame, self.stream = base.frame, getattr(base, "stream", None)

    @property
    def n_rows(self) -> int:
        return self.base.n_rows

    @property
    def numbers(self) -> Mapping[str, Values]:
        return self.base.numbers

    def bind(self, keep: Mask | None) -> tuple[SubsetDesign, Columns]:
        if keep is None and self._screens:
            keep = np.ones(self.n_rows, bool)
        base_design, columns = self.base.bind(keep)
        moved = np.full(sum(base_design.term_widths) + 2, -1)  # the last keeps a baseline's -1
        moved[list(self.design.positions)] = np.arange(1, len(self.design.positions) + 1)
        return self.design, columns._replace(parts=moved_parts(columns.parts, moved))

    def update(self, change: str, functions: Functions | None = None) -> Source:
        """Return the source for a changed formula, in which a dot stands for the chosen columns."""
        if self.stream is not None and isinstance(self.design.base, ArrayDesign):
            self.stream.refuse("Updating a fit to (X, y)")
        if not isinstance(self.base, ArraySource):
            raise ValueError(
                "This fit has only some of the columns of a factor, polynomial or interaction, "
                "which a formula cannot say. Write out the formula that you want, and fit that."
            )
        response, *terms = (
            Variable(Name(name), name) for name in (self.design.response, *self.design.terms)
        )
        formula = Formula(response, tuple(Term((term,)) for term in terms), self.design.intercept)
        missing = "drop" if self.design.drops_rows else "raise"
        return FormulaSource(formula, self.base.as_table(), missing=missing).update(
            change, functions
        )


def base_source(source: Source) -> Any:
    """Like `base_design`, for a source."""
    return source.base if isinstance(source, SubsetSource) else source


def moved_parts(parts: Sequence[Part], moved: Integers) -> list[Part]:
    """Give each column the position that `moved` has for it, or drop it if that is -1."""
    return [new for part in parts for new in _chosen(part, moved[part.positions])]


def _chosen(part: Part, positions: Integers) -> Iterator[Part]:
    """Give what is left of a part whose columns move to `positions`, or go if that is -1."""
    places = np.flatnonzero(positions >= 0)
    if not len(places):
        return
    if isinstance(part, Coded) or len(places) == len(positions):
        yield part._replace(positions=positions)
    elif isinstance(part, Sparse):
        yield Sparse(part.matrix[:, places], positions[places])
    elif isinstance(values := part.values, Computed):
        chosen = Computed(lambda *rows: take(values, *rows)[:, places])
        yield part._replace(values=chosen, positions=positions[places])
    else:
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            yield part._replace(values=values[:, run[0] : run[-1] + 1], positions=positions[run])
