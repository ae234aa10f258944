"""A parsed formula, as plain hashable records."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from fastreg.formula.expressions import BINDING, Call, Name, Node, as_written, columns_in
from fastreg.lazy import lazy

_KEEP_LABELS = "factor", "as.factor", "C", "relevel", "I"


@dataclass(frozen=True)
class Variable:
    """A column or a transform. It is identified by its tree, and labelled as it was written."""

    node: Node
    label: str = field(compare=False)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[Node, str]]:
        return Variable, (self.node, self.label)  # the hash of text differs between processes

    @lazy
    def _hash(self) -> int:
        return hash(self.node)

    @lazy
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return tuple(columns_in(self.node))

    @lazy
    def labelled_column(self) -> str | None:
        """The column whose values it takes as they are, if only as the labels of a factor."""
        node = self.node
        while isinstance(node, Call) and node.function in _KEEP_LABELS and node.children:
            node = dict(node.keywords).get("x", node.children[0])
        return node.name if isinstance(node, Name) else None

    @property
    def is_offset(self) -> bool:
        return isinstance(self.node, Call) and self.node.function == "offset"

    def __str__(self) -> str:
        """The variable as it must be written inside a larger formula."""
        if isinstance(self.node, Name):
            return as_written(self.node.name)
        is_operator = isinstance(self.node, Call) and self.node.function in (*BINDING, "!")
        return f"({self.label})" if is_operator else self.label


@dataclass(frozen=True, eq=False)
class Term:
    """A product of variables. Their order sets the order of its columns, but not its identity."""

    variables: tuple[Variable, ...]

    @lazy
    def members(self) -> frozenset[Variable]:
        """One term is marginal to another if its members are a subset of the other's."""
        return frozenset(self.variables)

    @property
    def label(self) -> str:
        return ":".join(variable.label for variable in self.variables)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.members == other.members

    def __hash__(self) -> int:
        return hash(self.members)

    def __str__(self) -> str:
        return ":".join(map(str, self.variables))


@dataclass(frozen=True)
class Formula:
    """A model's response and terms, with any dot expanded."""

    response: Variable
    terms: tuple[Term, ...]
    intercept: bool = True
    offsets: tuple[Variable, ...] = ()
    subtracted: tuple[Variable, ...] = ()  # in no term, but their missing rows are still dropped
    text: str = field(default="", compare=False)  # as the user wrote it, if they did
    absorbed: tuple[Term, ...] = ()  # factors that get no columns; they replace the intercept
    n_instruments: int = 0  # `terms` ends with these, and then with the instrumented ones
    n_instrumented: int = 0
    all_levels: bool = False  # no level is a baseline, which a penalty would treat differently

    @property
    def parts(self) -> tuple[tuple[Term, ...], tuple[Term, ...], tuple[Term, ...]]:
        """The exogenous terms, the instruments, and the instrumented terms."""
        last = len(self.terms) - self.n_instrumented
        first = last - self.n_instruments
        return self.terms[:first], self.terms[first:last], self.terms[last:]

    @property
    def id_variables(self) -> tuple[Variable, ...]:
        """The variables of the absorbed factors."""
        return tuple(dict.fromkeys(each for term in self.absorbed for each in term.variables))

    @lazy
    def variables(self) -> tuple[Variable, ...]:
        """The variables of the terms, in order of first appearance."""
        return tuple(dict.fromkeys(variable for term in self.terms for variable in term.variables))

    def stage(self, terms: Iterable[Term]) -> Formula:
        """Return the formula that has these terms as they are, and no instruments."""
        return replace(self, terms=tuple(terms), n_instruments=0, n_instrumented=0, text="")

    def with_terms(self, terms: Iterable[Term]) -> Formula:
        """Return the formula that has these terms instead, in R's order."""
        place: dict[Variable, int] = {}
        ordered = []
        for term in sorted(dict.fromkeys(terms), key=lambda term: len(term.variables)):
            for variable in term.variables:
                place.setdefault(variable, len(place))
            ordered.append(Term(tuple(sorted(term.variables, key=place.__getitem__))))
        return replace(self, terms=tuple(ordered), subtracted=(), text="")

    def __str__(self) -> str:
        if self.text:
            return self.text
        exogenous, instruments, instrumented = self.parts
        right = _sum((*exogenous, *self.offsets))
        if not (self.intercept or self.absorbed):
            right = f"{right} - 1" if right else "0"
        right = (right or "1") + f" | {_sum(self.absorbed)}" * bool(self.absorbed)
        right += f" | {_sum(instrumented)} ~ {_sum(instruments)}" * bool(instrumented)
        left = self.response if isinstance(self.response.node, Name) else self.response.label
        return f"{left} ~ {right}"


def _sum(terms: Iterable[object]) -> str:
    return " + ".join(map(str, terms))
