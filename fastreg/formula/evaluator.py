"""Interpret a formula's expressions on a frame. Only the functions in its tables can run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fastreg.annotations import Functions
from fastreg.data.factors import Factor, make_factor
from fastreg.data.frames import Frame
from fastreg.data.levels import EXACT_UP_TO, Level, in_order, places_among, plain_level
from fastreg.data.parts import Array, Computed, FloatType
from fastreg.data.storage import BOOLEAN, CATEGORY, DATE, TEXT, as_column, has_rounded_labels
from fastreg.data.times import in_days
from fastreg.formula import arithmetic
from fastreg.formula.arithmetic import ROW_FUNCTIONS, Numeric, Value, combine, if_else
from fastreg.formula.expressions import COMPARISONS, Call, Literal, Name, Node
from fastreg.formula.orthogonal import Blocks
from fastreg.formula.supplied import SuppliedCall
from fastreg.formula.terms import Variable
from fastreg.formula.transforms import TRANSFORMS, State, Transform

_LONGEST_SEQUENCE = 10_000


@dataclass
class Learnt:
    """What the training rows taught the expressions."""

    kinds: dict[str, str] = field(default_factory=dict)  # by column
    numbers: dict[Call, State] = field(default_factory=dict)  # by call of a transform
    row_wise: dict[str, bool] = field(default_factory=dict)  # by supplied function
    looks_ahead: set[str] = field(default_factory=set)  # those of them that read later rows


class Evaluator:
    """Gives expressions their values, filling `learnt` if `learning` and else relying on it."""

    def __init__(
        self, frame: Frame, functions: Functions, learnt: Learnt, *, learning: bool
    ) -> None:
        self._frame, self._functions = frame, functions
        self._learnt, self._learning = learnt, learning
        self._n_rows = frame.n_rows
        self._values: dict[Node, Value] = {}
        self._label = ""  # of the variable in hand, for messages

    def evaluate(self, variable: Variable) -> Value:
        self._label = variable.label
        return self._value(variable.node)

    def assume(self, factors: Mapping[Node, Factor]) -> None:
        """Give these calls other values."""
        for node, factor in factors.items():
            is_logical = all(type(level) is bool for level in factor.levels)
            numbers: Any = factor.levels
            self._values[node] = self._by_level(factor, numbers, np.nan) if is_logical else factor

    def labels(self, variable: Variable) -> Factor:
        """Evaluate a variable of any kind as a factor."""
        self._label = variable.label
        return self._factor(variable.node)

    def kind(self, name: str) -> str:
        """Return the kind that a column had in training, having checked that it still fits."""
        found = self._frame.column(name).kind
        if self._learning:
            self._learnt.kinds.setdefault(name, found)
        expected = self._learnt.kinds.get(name, found)
        if expected in (TEXT, BOOLEAN) and found not in (expected, CATEGORY):
            levels = self._frame.factor(name).levels
            if levels and not (expected == BOOLEAN and set(levels) <= {0, 1}):
                raise TypeError(
                    f"Column {name!r} held {expected} when the model was fitted, but now holds "
                    f"{found} such as {levels[0]!r}. Convert it to {expected}."
                )
        return expected

    def _value(self, node: Node) -> Value:
        if isinstance(node, Literal):
            if isinstance(node.value, str):
                return arithmetic.level_constant(plain_level(node.value) or "", self._n_rows)
            return arithmetic.constant(node.value, logical=isinstance(node.value, bool))
        if node not in self._values:
            self._values[node] = self._column(node) if isinstance(node, Name) else self._call(node)
        return self._values[node]

    def _column(self, column: Name) -> Value:
        name, kind = column.name, self.kind(column.name)
        if kind in (TEXT, CATEGORY):
            return self._frame.factor(name)
        return arithmetic.stored(
            self._frame.numbers(name), f"Column {name!r}", logical=kind == BOOLEAN
        )

    def _call(self, call: Call) -> Value:
        name = call.function
        if name in self._functions:
            return self._supplied(call)
        if name in _SPECIAL:
            return _SPECIAL[name](self, call)
        if name in TRANSFORMS:
            return self._transform(call)
        if name in ROW_FUNCTIONS:
            return self._row_function(call)
        bare = name.rpartition(".")[2]
        hint = f"Write {bare}()" if bare in ROW_FUNCTIONS else "Use a built-in function"
        if name == "Q":  # patsy's way to quote
            hint = "Put the column's name in backticks"
        raise self._error(f"{name}() is unknown. {hint}, or pass functions={{{name!r}: ...}}.")

    # Arguments

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"In the formula's {self._label}: {problem}")

    def _bind(self, call: Call, parameters: Sequence[str], n_optional: int = 0) -> dict[str, Node]:
        """Match arguments to parameters as R does: keywords first, then the rest in order."""
        bound = dict(call.keywords)
        free = [name for name in parameters if name not in bound]
        bound.update(zip(free, call.arguments, strict=False))
        required = parameters[: len(parameters) - n_optional]
        if len(call.arguments) > len(free) or not set(required) <= set(bound) <= set(parameters):
            raise self._error(f"the arguments of {call.function}() are: {', '.join(parameters)}.")
        return {name: bound[name] for name in parameters if name in bound}

    def _operands(self, call: Call) -> tuple[Node, ...]:
        if call.keywords or not call.arguments:
            raise self._error(f"{call.function}() takes one or more arguments, without names.")
        return call.arguments

    def _vector(self, node: Node) -> Numeric:
        value = self._value(node)
        if isinstance(value, Factor):
            if isinstance(node, Name):
                self._frame.numbers(node.name)  # its error names the column and quotes it
            raise self._error("labels are used where numbers are needed.")
        if value.width is not None:
            raise self._error("several columns are used where one is needed.")
        return value

    def _constant(self, node: Node, name: str) -> Level:
        if isinstance(node, Literal) and isinstance(node.value, str):
            return plain_level(node.value) or ""
        if isinstance(node, Literal) and type(node.value) is int:
            return node.value
        if isinstance(node, Call) and node.function == "-" and len(node.children) == 1:
            return -self._number({name: node.children[0]}, name, 0)
        value = self._value(node)
        level = None
        if isinstance(value, Numeric) and not value.inputs and value.width is None:
            number = float(value.rows(0, 1)[0])
            level = bool(number) if value.logical else plain_level(number)
        if level is None:
            raise self._error(f"{name} must be a constant.")
        return level

    def _number(self, arguments: Mapping[str, Node], name: str, default: float) -> float:
        """Read an optional number, or a boolean, which stays one."""
        option = self._constant(arguments[name], name) if name in arguments else default
        if isinstance(option, str):
            raise self._error(f"{name} cannot be text; remove the quotes from {option!r}.")
        return option if isinstance(option, int) else float(option)

    def _constants(self, node: Node, name: str) -> list[Level]:
        if isinstance(node, Call) and node.function == "c":
            return [each for item in self._operands(node) for each in self._constants(item, name)]
        if not (isinstance(node, Call) and node.function == "seq"):
            return [self._constant(node, name)]
        arguments = self._bind(node, ["from", "to", "by"], 1)
        first, last, step = (self._number(arguments, each, 1) for each in ("from", "to", "by"))
        if not (step and 0 <= (count := (last - first) / step + 1e-10) < _LONGEST_SEQUENCE):
            raise self._error(f"seq() must reach its end within {_LONGEST_SEQUENCE:,} steps.")
        return [plain_level(first + k * step) or 0 for k in range(int(count) + 1)]

    def _factor(self, node: Node) -> Factor:
        if isinstance(node, Name):
            self.kind(node.name)
            return self._frame.factor(node.name)
        if isinstance(node, Call) and node.function == "I" and "I" not in self._functions:
            return self._factor(self._bind(node, ["x"])["x"])
        value = self._value(node)
        if isinstance(value, Factor):
            return value
        numeric = self._vector(node)
        if numeric.logical:
            return make_factor(arithmetic.truth_codes(numeric, self._n_rows), (False, True))
        return as_column(arithmetic.whole_column(numeric, self._n_rows), self._label).factor()

    def _is_factor(self, node: Node) -> bool:
        return isinstance(self._value(node), Factor)

    # Transforms

    def _transform(self, call: Call) -> Value:
        kind, states = TRANSFORMS[call.function], self._learnt.numbers
        transform = kind(CallArguments(self, call, kind.options))
        if not transform.learns:
            return transform.apply({})
        if call not in states:
            if not self._learning:
                raise self._error(f"what {call.function}() learnt is missing.")
            subject = f"An argument of {self._label}"
            blocks = partial(arithmetic.present_rows, transform.x, self._n_rows, subject)
            states[call] = self._learn(call, transform, blocks)
        return transform.apply(states[call])

    def _learn(self, call: Call, transform: Transform[Any], blocks: Blocks) -> State:
        return transform.learn(blocks)

    # Functions of numbers

    def _row_function(self, call: Call) -> Numeric:
        function = ROW_FUNCTIONS[call.function]
        if function.parameters is None:
            nodes = self._operands(call)
        else:
            nodes = tuple(self._bind(call, function.parameters, function.n_optional).values())
        return combine(function.apply, *map(self._vector, nodes), logical=function.logical)

    def _identity(self, call: Call) -> Value:
        return self._value(self._bind(call, ["x"])["x"])

    def _as_numeric(self, call: Call) -> Numeric:
        days = self._days(self._bind(call, ["x"])["x"])
        return self._row_function(call) if days is None else days

    def _days(self, node: Node) -> Numeric | None:
        """Return a column of dates or durations, or the difference of two, in days."""
        if isinstance(node, Call) and node.function == "-" and len(node.children) == 2:
            later, earlier = map(self._days, node.children)
            return later and earlier and combine(np.subtract, later, earlier)
        if not isinstance(node, Name) or self.kind(node.name) != DATE:
            return None
        subject = f"Column {node.name!r}"
        return arithmetic.stored(
            in_days(self._frame.column(node.name), subject), subject, logical=False
        )

    def _connective(self, call: Call) -> Numeric:
        sides = map(self._value, call.arguments)
        if not all(isinstance(side, Numeric) and side.logical for side in sides):
            raise self._error(
                f"{call.function!r} joins comparisons or booleans, as in (x > 0) {call.function} "
                "flag. Random effects are not supported; absorb the group, as in y ~ x | group."
            )
        return self._row_function(call)

    def _cbind(self, call: Call) -> Numeric:
        nodes = call.children
        columns = [self._vector(node) for node in nodes]
        inputs = tuple(stored for column in columns for stored in column.inputs)
        if not inputs:
            raise self._error("cbind() needs columns of the data.")
        return Numeric(
            lambda start, stop: np.array([column.rows(start, stop) for column in columns]).T,
            inputs,
            width=len(columns),
        )

    # Functions of labels

    def _as_factor(self, call: Call) -> Factor:
        if len(call.arguments) + len(call.keywords) > 1:
            raise self._error(
                f"the arguments of {call.function}() are: x. "
                "To choose the baseline, write relevel(factor(x), ref = ...)."
            )
        factor = self._factor(self._bind(call, ["x"])["x"])
        if np.inf in factor.levels or -np.inf in factor.levels:
            raise self._error("a value is infinite. Remove its row, or replace it with NaN.")
        return factor

    def _relevel(self, call: Call) -> Factor:
        arguments = self._bind(call, ["x", "ref"])
        factor, baseline = self._factor(arguments["x"]), self._constant(arguments["ref"], "ref")
        return self._with_baseline(factor, baseline) if self._learning else factor

    def _with_baseline(self, factor: Factor, baseline: Level) -> Factor:
        order = baseline_first(factor.levels, baseline, self._label)
        table = np.append(np.argsort(order), -1).astype(factor.codes.dtype)
        return Factor(table[factor.codes], tuple(factor.levels[code] for code in order))

    def _by_level(self, factor: Factor, numbers: Sequence[float], if_missing: float) -> Numeric:
        table = np.array([*numbers, if_missing], np.float64)
        looked_up = Computed(lambda start, stop: table.take(factor.codes[start:stop]))
        return Numeric(looked_up.compute, (looked_up,), logical=True)

    def _comparison(self, call: Call) -> Numeric:
        """Compare two sides as the labels that they would be."""
        nodes, test = call.arguments, ROW_FUNCTIONS[call.function].apply
        if len(nodes) == 2 and call.function in ("==", "!=") and any(map(self._is_factor, nodes)):
            left, right = map(self._factor, nodes)
            ranks = [range(len(left.levels)), places_among(left.levels, right.levels)]
        elif len(nodes) == 2 and (ids := self._large_ids(nodes)):
            left, right = ids
            rank = {level: k for k, level in enumerate(in_order({*left.levels, *right.levels}))}
            ranks = [[rank[level] for level in factor.levels] for factor in ids]
        else:
            sides = [self._vector(node) for node in self._operands(call)]
            for j in (0, 1) if len(sides) == 2 else ():
                if sides[j].inputs and not sides[1 - j].inputs:
                    constant = float(sides[1 - j].rows(0, 1)[0])
                    sides[j] = arithmetic.as_label_near(
                        sides[j], constant, self._float_type(nodes[j])
                    )
            return combine(test, *sides, logical=True)
        looked_up = map(self._by_level, (left, right), ranks, (np.nan, np.nan))
        return combine(test, *looked_up, logical=True)

    def _float_type(self, node: Node) -> FloatType:
        return self._frame.column(node.name).float_type if isinstance(node, Name) else None

    def _large_ids(self, nodes: Sequence[Node]) -> list[Factor] | None:
        """Return columns and constants as factors, if float64 could confuse some of them."""
        sides = list(map(self._vector, nodes))
        if any(
            side.inputs and not isinstance(node, Name)
            for node, side in zip(nodes, sides, strict=True)
        ):
            return None
        constants = [side.rows(0, 1)[0] for side in sides if not side.inputs]
        if not all(EXACT_UP_TO <= abs(constant) < np.inf for constant in constants):
            return None
        columns = [self._frame.column(node.name) for node in nodes if isinstance(node, Name)]
        if not (constants or any(map(has_rounded_labels, columns))):
            return None
        return [
            self._factor(node)
            if side.inputs
            else arithmetic.level_constant(self._constant(node, "each side"), self._n_rows)
            for node, side in zip(nodes, sides, strict=True)
        ]

    def _membership(self, call: Call) -> Numeric:
        arguments = self._bind(call, ["x", "table"])
        wanted = self._constants(arguments["table"], "the right side of %in%")
        factor = self._factor(arguments["x"])
        places = places_among(wanted, factor.levels)
        return self._by_level(factor, [place >= 0 for place in places], False)

    def _is_na(self, call: Call) -> Numeric:
        node = self._bind(call, ["x"])["x"]
        if isinstance(value := self._value(node), Factor):
            return self._by_level(value, [False] * len(value.levels), True)
        return combine(lambda x: np.isnan(x) * 1.0, self._vector(node), logical=True)

    def _ifelse(self, call: Call) -> Value:
        test_node, *branches = self._bind(call, ["test", "yes", "no"]).values()
        test = self._vector(test_node)
        if any(map(self._is_factor, branches)):
            codes = arithmetic.truth_codes(test, self._n_rows)
            return arithmetic.choose(codes, *map(self._factor, branches))
        yes, no = map(self._vector, branches)
        return combine(if_else, test, yes, no, logical=yes.logical and no.logical)

    # The user's own functions

    def _supplied(self, call: Call) -> Value:
        name = call.function
        evaluated = SuppliedCall(
            self._functions[name],
            [self._plain(node) for node in call.arguments],
            {keyword: self._plain(node) for keyword, node in call.keywords},
        )
        value = evaluated.value(f"{name}() in {self._label}", self._n_rows)
        if self._learning:
            row_wise = self._learnt.row_wise
            row_wise[name] = row_wise.get(name, True) and evaluated.is_row_wise()
            if not row_wise[name] and evaluated.looks_ahead():
                self._learnt.looks_ahead.add(name)
        return value

    def _plain(self, node: Node) -> Level | list[Level] | Array:
        """Return an argument as a Python constant, a list of them or a NumPy array."""
        if isinstance(node, Call) and node.function == "c":
            return self._constants(node, "each item of c()")
        if isinstance(node, Literal) and isinstance(node.value, str):
            return node.value
        value = self._value(node)
        if isinstance(value, Factor):
            return np.array([*value.levels, None], object)[value.codes]
        if value.inputs:
            return arithmetic.whole_column(value, self._n_rows)
        return self._constant(node, "the argument")


class CallArguments:
    """The `Arguments` of a transform, evaluated as it asks for them."""

    def __init__(self, evaluator: Evaluator, call: Call, options: Sequence[str]) -> None:
        self._evaluator, self.call, self.label = evaluator, call, evaluator._label
        self.learning, self.n_rows = evaluator._learning, evaluator._n_rows
        self.nodes = evaluator._bind(call, ("x", *options), len(options))
        self.x = evaluator._vector(self.nodes["x"])
        self.float_type = evaluator._float_type(self.nodes["x"])

    def number(self, name: str, default: float) -> float:
        return self._evaluator._number(self.nodes, name, default)

    def constants(self, name: str) -> list[Level]:
        return self._evaluator._constants(self.nodes[name], name) if name in self.nodes else []

    def error(self, problem: str) -> ValueError:
        return self._evaluator._error(problem)


def baseline_first(levels: Sequence[Level], baseline: Level, label: str) -> list[int]:
    """Return the places of the levels, with the baseline's moved to the front."""
    (first,) = places_among(levels, [baseline])
    if first < 0:
        raise ValueError(
            f"In the formula's {label}: ref={baseline!r} is not among the levels {levels[:10]}."
        )
    return [first, *range(first), *range(first + 1, len(levels))]


_SPECIAL: dict[str, Callable[[Evaluator, Call], Value]] = {
    "I": Evaluator._identity,
    "as.numeric": Evaluator._as_numeric,
    "cbind": Evaluator._cbind,
    "relevel": Evaluator._relevel,
    "%in%": Evaluator._membership,
    "is.na": Evaluator._is_na,
    "ifelse": Evaluator._ifelse,
    **dict.fromkeys(("&", "|"), Evaluator._connective),
    **dict.fromkeys(COMPARISONS, Evaluator._comparison),
    **dict.fromkeys(("factor", "as.factor", "C"), Evaluator._as_factor),
}
