"""The largest model of a search, on fixed rows, and the smaller models within it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastreg.core.fit import Fit
from fastreg.core.inputs import reopen_source
from fastreg.core.refitting import within
from fastreg.core.training import Training, checked_moments
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design, Source
from fastreg.data.moments import Moments
from fastreg.data.parts import Integers, Mask
from fastreg.formula.expressions import Name, as_written, columns_in
from fastreg.formula.parser import parse_change
from fastreg.formula.source import FormulaDesign
from fastreg.formula.subset import (
    SubsetDesign,
    SubsetSource,
    base_design,
    base_source,
    column_names,
)
from fastreg.formula.terms import Formula, Term, Variable
from fastreg.lazy import lazy


def _plain(names: Sequence[str]) -> tuple[Term, ...]:
    return tuple(Term((Variable(Name(name), name),)) for name in names)


def read_terms(
    name: str, terms: str | Sequence[str], design: Any, training: Training
) -> list[Term]:
    """Read a right side, or a list of terms, for a fit with this `design` to this data.

    A dot stands for the fit's terms. Alone, or if there are none, it stands for every column.
    """
    if training.design.formula is not None:
        columns = training.data.source.frame.names
    else:
        columns = column_names(base_design(design))
    formula = design.formula
    if formula is None:
        response = Variable(Name(design.response), design.response)
        formula = Formula(response, _plain(design.terms), design.intercept)
    if not isinstance(terms, str):
        terms = " + ".join(as_written(term) if term in columns else term for term in terms) or "1"
    text = terms.strip().removeprefix("~").strip()
    if text == "." or not formula.terms:
        options = training.data.options
        used = {options.weights, options.offset}
        others = formula.response, *formula.offsets, *formula.id_variables
        used.update(*(columns_in(other.node) for other in others))
        formula = replace(formula, terms=_plain([name for name in columns if name not in used]))
    read = parse_change(
        text if "~" in text and text not in columns else f"~ {text}", formula, columns
    )
    if (
        read.absorbed != formula.absorbed
        or read.n_instrumented
        or read.response != formula.response
        or not set(read.offsets) <= set(formula.offsets)
    ):
        raise ValueError(
            f"{name} may list only terms; change the response or offset with update()."
        )
    for variable in (*read.variables, *read.subtracted):
        for column in columns_in(variable.node):
            if column not in columns and (frame := training.data.source.frame) is not None:
                frame.column(column)  # raises, with a suggestion
    return list(read.terms)


Terms = str | Sequence[str]  # a formula's right side, or labels


@dataclass(frozen=True, eq=False)
class Scope:
    """Every model in a scope has the same rows. Its terms are known by their places."""

    fit: Any  # any fit of the kind that is wanted, whose settings the models share
    whole: Training
    known_moments: Moments | None = None  # of `training`
    fold: Mask | None = None  # the rows to train on, if not all

    @classmethod
    def restored(cls, fit: Fit[Any], design: Design) -> Scope:
        """Return the scope from which `fit` was chosen."""
        training = fit._rows_for("validation")
        source = base_source(training.data.source)
        base = base_design(design)
        if not isinstance(base, ArrayDesign):  # any (X, y) behind the formula is a table already
            source = reopen_source(replace(base, array_design=None), source.frame)
        if isinstance(design, SubsetDesign):
            source = SubsetSource(source, design)
        return cls(fit, training.with_source(source, training.rows.keep))

    def in_fold(self, train: Mask, moments: Moments | None = None) -> Scope:
        """Return the scope on fewer rows, with their summary if that is known."""
        fold = train if self.fold is None else train & self.fold
        return replace(self, fold=fold, known_moments=moments)

    @property
    def design(self) -> Design:
        return self.whole.design

    @lazy
    def training(self) -> Training:
        return self.whole if self.fold is None else within(self.whole, self.fold)

    @lazy
    def moments(self) -> Moments:
        return self.known_moments or checked_moments(self.design, self.training.rows)

    @property
    def _formula(self) -> Any:
        return self.design.formula

    @lazy
    def _margins(self) -> Integers:
        """A vector of terms, and a vector of the interactions that contain them."""
        members = [term.members for term in self._formula.terms] if self._formula else []
        pairs = [
            (inner, outer)
            for outer, whole in enumerate(members)
            if len(whole) > 1
            for inner, part in enumerate(members)
            if part < whole
        ]
        return np.array(pairs, np.int64).reshape(-1, 2).T

    def movable(self, present: Mask) -> Mask:
        """Mark the terms that no present one contains, and those whose margins are all present."""
        inner, outer = self._margins
        result = np.ones(len(present), bool)
        result[inner[present[inner] & present[outer]]] = False
        result[outer[~present[inner] & ~present[outer]]] = False
        return result

    def keeps_coding(self, present: Mask) -> bool:
        """Say whether each term has the same columns in every model that `present` can lead to.

        A factor in a term loses its baseline or not according to the other terms.
        """
        design: Any = self.design
        if self._formula is None:
            return True
        members = [term.members for term in self._formula.terms]
        factors = [
            (place, factor)
            for place, own in enumerate(members)
            for factor in own
            if factor in design.levels
        ]
        if not design.intercept and len({place for place, _ in factors}) > 1:
            return False
        places = {own: place for place, own in enumerate(members)}
        for place, factor in factors:
            rest = members[place] - {factor}
            if rest in places:
                if present[place] and not present[places[rest]]:
                    return False
            elif rest and sum(rest <= own for own in members) > 1:
                return False
        return True

    def marked(self, name: str, terms: Terms) -> Mask:
        """Mark the terms that the argument `name` gives."""
        labels = self.design.terms
        own = self._formula.terms if self._formula else labels
        wanted = wanted_terms(name, terms, self.fit, self.whole)
        if not self._formula:
            wanted = [getattr(term, "label", term) for term in wanted]
        if unknown := [getattr(term, "label", term) for term in wanted if term not in own]:
            raise ValueError(
                f"{name} has {unknown[0]!r}, which is not a term of the fit or of scope."
            )
        return among(own, wanted)

    def with_terms(self, chosen: Mask) -> Training:
        """Return the model that has these terms, on all the rows."""
        source, design = self.whole.data.source, self.design
        if self._formula is None:
            return self._bound(self._subset(source, np.flatnonzero(chosen) + 1))
        assert isinstance(design, FormulaDesign)
        terms = tuple(compress(design.formula.terms, chosen))  # with their columns in this order
        formula = replace(design.formula, terms=terms, subtracted=(), text="")
        if self.whole.rows.keep is not None:  # so that with_data() drops the same rows
            earlier = getattr(self.fit._design.formula, "subtracted", ())
            gone = dict.fromkeys((*earlier, *design.formula.variables)).keys() - formula.variables
            formula = replace(formula, subtracted=tuple(sorted(gone, key=str)))
        return self._bound(base_source(source).with_formula(formula, design.functions))

    def with_columns(self, positions: Integers) -> Training:
        """Return the model that has these columns, as a formula if one can say it."""
        widths = self.design.term_widths
        owners = np.repeat(np.arange(len(widths)), widths)[positions - 1]
        narrowed = self.with_terms(np.bincount(owners, minlength=len(widths)) > 0)
        everything, offered = _identities(self.design), _identities(narrowed.design)
        is_wanted = among(offered, [everything[position - 1] for position in positions])
        if is_wanted.sum() < len(positions):  # on their own, these terms are coded differently
            return self._bound(self._subset(self.whole.data.source, positions))
        if is_wanted.all():
            return narrowed
        places = np.flatnonzero(is_wanted) + 1
        return self._bound(self._subset(narrowed.data.source, places, narrowed.design))

    def positions_of(self, design: Design) -> list[int]:
        """Find the [1, predictors, response] of a model that has some of the same columns."""
        place = {column: position for position, column in enumerate(_identities(self.design), 1)}
        return [0, *(place[column] for column in _identities(design)), len(place) + 1]

    def _subset(self, source: Source, positions: Integers, design: Design | None = None) -> Source:
        design = design or self.design
        if isinstance(design, SubsetDesign):
            positions = np.array(design.positions, np.int64)[positions - 1]
            design = design.base
        drops_rows = self.whole.rows.keep is not None
        return SubsetSource(
            base_source(source), SubsetDesign(design, tuple(positions.tolist()), drops_rows)
        )

    def _bound(self, source: Source) -> Training:
        return self.whole.with_source(source, self.whole.rows.keep)


def _identities(design: Any) -> list[Any]:
    """Identify each predictor by what it holds. Its name can depend on the other columns."""
    if isinstance(design, SubsetDesign):
        everything = _identities(design.base)
        return [everything[position - 1] for position in design.positions]
    if isinstance(design, ArrayDesign):
        return list(design.terms)
    codings = [tuple(axis.contrasts for axis in axes) for axes in design.axes]
    terms = zip(design.formula.terms, codings, design.term_widths, strict=True)
    return [(term, coding, k) for term, coding, width in terms for k in range(width)]


def among(items: Sequence[Any], wanted: Sequence[Any]) -> Mask:
    chosen = set(wanted)
    return np.array([item in chosen for item in items], bool)


def wanted_terms(name: str, terms: Terms, fit: Fit[Any], training: Training) -> list[Any]:
    """Return a formula's terms, or the names of an array's columns where that is all they are."""
    design: Any = training.design
    if not isinstance(terms, str):
        if not isinstance(terms, list | tuple) or not all(isinstance(term, str) for term in terms):
            raise TypeError(
                f"{name} must be text such as 'a + b', or a list of terms, not {terms!r}."
            )
        if design.formula is None:
            return list(terms)

    return read_terms(name, terms, fit._design, training)


class Step(NamedTuple):
    action: str
    term: str
    df: int
    deviance: float
    df_resid: int
    value: float  # of the criterion


class Repeatable(Protocol):
    """A search that validation can repeat on other rows. It holds no rows."""

    @property
    def design(self) -> Design:
        """The largest model."""

    def needs_only_summary(self, scope: Scope) -> bool: ...

    def repeat(self, scope: Scope) -> Fit[Any]:
        """Return the fit that the search chooses from the scope's rows."""


@dataclass(frozen=True)
class Selection:
    """How a fit's terms were chosen."""

    description: str
    search: Repeatable | None  # None if it began from another's result, or was updated since
    criterion: str = ""
    steps: Sequence[Step] = ()
