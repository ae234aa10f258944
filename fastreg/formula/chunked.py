"""A formula on a stream: its levels and bases are learnt from all the chunks, in one pass.

A basis of a basis, such as poly(scale(x), 2), takes another, and quantiles one or two more.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from fastreg.annotations import Functions
from fastreg.data.events import EventFrame, check_labels
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame
from fastreg.data.levels import Level
from fastreg.data.limits import MAX_COLUMNS, MAX_SUMMARY_COLUMNS
from fastreg.data.parts import Mask
from fastreg.data.storage import CATEGORY, TEXT
from fastreg.data.stream_sources import Labels, Reader, StreamSource
from fastreg.data.streams.stream import Batch, StreamFrame
from fastreg.data.text import check_text, has_plain_numbers
from fastreg.formula import layout
from fastreg.formula.arithmetic import Value
from fastreg.formula.evaluator import Evaluator, Learnt, baseline_first
from fastreg.formula.expressions import Call, Name, Node, columns_in, walk
from fastreg.formula.orthogonal import Blocks
from fastreg.formula.source import FormulaDesign, FormulaSource, Reformulable, check_two_levels
from fastreg.formula.terms import Formula, Variable
from fastreg.formula.transforms import TRANSFORMS, Mergeable, State, Transform
from fastreg.formula.variables import warn_of_undefined
from fastreg.lazy import lazy

K = TypeVar("K")
V = TypeVar("V")


class _NotLearntError(Exception):
    """A call's numbers are not known yet; this chunk has given its share of them."""


@dataclass(frozen=True)
class _Sums:
    """Names a transform's sums. Its bare node names its labels, if it gives a factor."""

    call: Node


class _Student(Evaluator):
    """Gathers one chunk's share of what is still to be learnt, by node."""

    def __init__(
        self,
        batch: Batch,
        functions: Functions,
        learnt: Learnt,
        most_levels: int = MAX_COLUMNS,
        earlier: Mapping[Call, Any] | None = None,
    ) -> None:
        """`earlier` has the sums of the transforms that asked for another pass."""
        self._most_levels, self._earlier = most_levels, earlier or {}
        own = Learnt(dict(learnt.kinds), learnt.numbers)
        super().__init__(Frame(batch.table), functions, own, learning=True)
        self.learnt = own
        self.shares: dict[Node | _Sums, Mergeable] = {}
        self.waiting: dict[Call, Transform[Any]] = {}  # for the sum of every chunk's share
        self.values: dict[Variable, Value] = {}  # of those that wait for nothing
        self.baselines: dict[int, Level] = {}  # by the identity of a relevelled factor

    def study(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self._label = variable.label
            if all([*map(self._is_known, self._outermost(variable.node))]):
                value = self.values[variable] = self.evaluate(variable)
                if isinstance(value, Factor):
                    subject = repr(variable.label)
                    self.shares[variable.node] = Labels.of(value, subject, self._most_levels)
        for name, is_row_wise in self.learnt.row_wise.items():
            if not is_row_wise:
                raise ValueError(
                    f"{name}() gives a row a value that depends on the other rows, so each chunk "
                    "would be transformed differently. Use scale(), poly(), mean() or sd(), which "
                    "learn from all of them."
                )

    def _outermost(self, node: Node) -> Iterator[Call]:
        """Yield the calls that may learn, without looking inside them."""
        if not isinstance(node, Call):
            return
        if node.function in TRANSFORMS and node.function not in self._functions:
            yield node
            return
        for child in node.children:
            yield from self._outermost(child)

    def _is_known(self, call: Call) -> bool:
        inner = [each for child in call.children for each in self._outermost(child)]
        if not all([*map(self._is_known, inner)]) or call in self.waiting:
            return False
        try:
            self._value(call)
        except _NotLearntError:
            return False
        return True

    def _learn(self, call: Call, transform: Transform[Any], blocks: Blocks) -> State:
        self.shares[_Sums(call)] = transform.summarise(blocks, self._earlier.get(call))
        self.waiting[call] = transform
        raise _NotLearntError

    def _with_baseline(self, factor: Factor, baseline: Level) -> Factor:
        factor = replace(factor)
        self.baselines[id(factor)] = baseline
        return factor


def _shares(
    variables: Sequence[Variable],
    functions: Functions,
    learnt: Learnt,
    most_levels: int,
    earlier: Mapping[Call, Any],
    batch: Batch,
) -> dict[Node | _Sums, Mergeable]:
    student = _Student(batch, functions, learnt, most_levels, earlier)
    student.study(variables)
    return student.shares


def _merged(first: Mapping[K, V], second: Mapping[K, V], add: Callable[[V, V], V]) -> dict[K, V]:
    return {**second, **{k: add(v, second[k]) if k in second else v for k, v in first.items()}}


@dataclass(frozen=True)
class _Observed:
    """The levels in the complete rows, and the first place where each transform is undefined."""

    levels: Mapping[Variable, frozenset[Level]] = field(default_factory=dict)
    undefined: Mapping[str, str] = field(default_factory=dict)

    def __add__(self, other: _Observed) -> _Observed:
        undefined = {**other.undefined, **self.undefined}
        return _Observed(_merged(self.levels, other.levels, frozenset.union), undefined)


def _observe(source: FormulaSource, keep: Mask | None, batch: Batch) -> _Observed:
    levels = {variable: frozenset(found) for variable, found in source.levels_in(keep).items()}
    return _Observed(
        levels, {k: f"row {row} of {batch.name}" for k, row in source.undefined.items()}
    )


class StreamFormulaSource(Reformulable, StreamSource):
    """It learns a design, unless `FormulaDesign.read` gives it one."""

    frame: StreamFrame

    def __init__(
        self,
        formula: str | Formula,
        frame: StreamFrame,
        *,
        functions: Functions | None = None,
        missing: str = "drop",
        design: FormulaDesign | None = None,
        takes_parts: bool = False,
    ) -> None:
        super().__init__(formula, frame, functions, missing, takes_parts=takes_parts)
        self.stream, self._design = frame.stream, design
        self.observe = _observe if design is None else None
        formula = self.formula
        self._variables = formula.response, *formula.variables, *formula.offsets
        response = formula.response.node
        self.response_width = 1
        if isinstance(response, Call) and response.function == "cbind":
            self.response_width = len(response.children)

    @property
    def columns(self) -> frozenset[str]:
        variables = *self._variables, *self.formula.subtracted, *self.formula.id_variables
        return frozenset(name for variable in variables for name in columns_in(variable.node))

    @property
    def example(self) -> Batch:
        """Only real rows show what a supplied function returns."""
        calls_any = any(self._key(variable.node)[1:] for variable in self._variables)
        return self.stream.sample if calls_any else self.stream.head

    def _key(self, topic: Node | _Sums) -> tuple[Hashable, ...]:
        """Identify a lesson. A later formula may give a function's name to another."""
        node = topic.call if isinstance(topic, _Sums) else topic
        names = (each.function for each in walk(node) if isinstance(each, Call))
        return topic, *(self._functions[name] for name in names if name in self._functions)

    @lazy
    def _taught(self) -> _Student:
        """A student of the example, once the stream has taught all that is needed."""
        lessons, design = self.stream.lessons, self._design
        used = {name for variable in self._variables for name in columns_in(variable.node)}
        learnt = Learnt(self.stream.kinds(used)) if design is None else design.learnt
        variables = self._variables[: 1 if design else None]
        earlier: dict[Call, Any] = {}
        while True:
            student = _Student(example := self.example, self._functions, learnt)
            example.attempt(lambda _: student.study(variables))  # noqa: B023
            if not self.frame.most_labels:
                student.shares.pop(self.formula.response.node, None)  # its labels are not needed
            learnt = replace(student.learnt, numbers=dict(learnt.numbers))
            if wanted := [v for v in variables if self._has_lesson(v, student)]:
                self._teach(wanted, learnt, dict(earlier))
            if not student.waiting:
                return student
            for call, transform in student.waiting.items():
                key = self._key(_Sums(call))
                if (state := transform.learn_from_sums(lessons[key])) is None:
                    earlier[call] = lessons.pop(key)
                else:
                    learnt.numbers[call] = state

    def _has_lesson(self, variable: Variable, student: _Student) -> bool:
        """Say whether the rows must be read for a variable, if only to try its functions."""
        topics = (topic for node in walk(variable.node) for topic in (node, _Sums(node)))
        keys = [self._key(topic) for topic in topics if topic in student.shares]
        if variable in student.values and len(key := self._key(variable.node)) > 1:
            keys.append(key)
        return any(key not in self.stream.lessons for key in keys)

    def _teach(
        self, variables: Sequence[Variable], learnt: Learnt, earlier: Mapping[Call, Any]
    ) -> None:
        self.stream.require_rereading(f"Learning {variables[0].label} from all the chunks")
        most = MAX_COLUMNS if self.formula.all_levels else MAX_SUMMARY_COLUMNS  # as a ridge takes
        shares = self.stream.reduce(
            partial(_shares, variables, self._functions, learnt, most, earlier),
            partial(_merged, add=operator.add),
            [name for variable in variables for name in columns_in(variable.node)],
        )
        for variable in variables:
            if not any(_Sums(node) in shares for node in walk(variable.node)):
                self.stream.lessons.setdefault(self._key(variable.node), None)
        self.stream.lessons.update({self._key(topic): share for topic, share in shares.items()})

    def _levels(self, variable: Variable) -> tuple[Level, ...]:
        """Return a factor's levels in all rows, complete or not."""
        student, node = self._taught, variable.node
        labels: Labels = self.stream.lessons[self._key(node)]
        levels = labels.levels
        if isinstance(node, Name) and student.learnt.kinds[node.name] == TEXT:
            check_text(levels, labels.n_rows, variable.label, str(variable))
        baseline = student.baselines.get(id(student.values[variable]))
        if baseline is None:
            return levels
        return tuple(levels[k] for k in baseline_first(levels, baseline, variable.label))

    @lazy
    def response_levels(self) -> tuple[Level, ...]:
        response = self.formula.response
        if not (self.frame.most_labels and isinstance(self._taught.values[response], Factor)):
            return ()
        check_labels(levels := self._levels(response), repr(response.label), self.frame.most_labels)
        return levels

    @property
    def is_response_ordered(self) -> bool:
        return getattr(self._taught.values[self.formula.response], "ordered", False)

    def design_for(self, observed: _Observed | None) -> FormulaDesign:
        if self._design is not None:
            return self._design
        student, in_complete_rows = self._taught, (observed or _Observed()).levels
        levels, dropped, widths = {}, {}, {}
        for variable in self.formula.variables:
            value = student.values[variable]
            if isinstance(value, Factor):
                found = self._levels(variable)
                complete = in_complete_rows.get(variable, frozenset(found))
                levels[variable] = tuple(level for level in found if level in complete)
                check_two_levels(variable, levels[variable])
                dropped[variable] = tuple(sorted(set(found) - complete))
            elif value.logical:
                levels[variable], dropped[variable] = (False, True), ()
            elif value.width is not None:
                widths[variable] = value.width
        axes, learnt = layout.lay_out(self.formula, levels, widths), student.learnt
        used = {name: self._functions[name] for name in learnt.row_wise}
        mixed = (
            variable.node.name
            for variable, found in levels.items()
            if isinstance(variable.node, Name)
            and learnt.kinds[variable.node.name] == TEXT
            and has_plain_numbers(found)
        )
        learnt = replace(learnt, kinds=learnt.kinds | dict.fromkeys(mixed, CATEGORY))
        return FormulaDesign(self.formula, learnt, levels, dropped, axes, used, self._missing, None)

    def reader(self, design: Any) -> Reader:
        return partial(_read, design, self.response_levels)

    def review(self, design: Any, observed: _Observed) -> bool:
        if self.design_for(observed).levels != design.levels:
            return False
        for label, place in sorted(observed.undefined.items()) if self._missing == "drop" else ():
            warn_of_undefined(label, place)
        return True


def _read(design: FormulaDesign, levels: tuple[Level, ...], batch: Batch) -> FormulaSource:
    return design.read(EventFrame(batch.table, levels) if levels else batch.table, training=True)
