"""A formula's variables, read from one frame."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastreg.data.events import EventFrame
from fastreg.data.factors import Factor, make_factor, row_ranges
from fastreg.data.frames import Frame
from fastreg.data.parts import Array, Computed, Floats, Mask, Values, take
from fastreg.data.storage import CATEGORY, NUMBER, TEXT
from fastreg.data.text import check_column_text
from fastreg.exceptions import warn
from fastreg.formula.arithmetic import Numeric, truth_codes
from fastreg.formula.evaluator import Evaluator
from fastreg.formula.expressions import Name
from fastreg.formula.terms import Variable


class Variables:
    """Each variable as numbers or as a factor. `checking` refuses text that is no factor."""

    def __init__(self, frame: Frame, evaluator: Evaluator, *, checking: bool) -> None:
        self._frame, self._evaluator, self._checking = frame, evaluator, checking
        self.numbers: dict[Variable, Values] = {}
        self.widths: dict[Variable, int] = {}  # of the numbers that are matrices
        self.factors: dict[Variable, Factor] = {}
        self.booleans: set[Variable] = set()  # the factors that are true or false
        self.labelled_numbers: dict[str, Values] = {}  # with any response and offsets
        self.undefined: dict[str, int] = {}  # a row where a transform made a NaN, by label
        self._reported: set[str] = set()

    def add_predictor(self, variable: Variable) -> None:
        node = variable.node
        kind = self._evaluator.kind(node.name) if isinstance(node, Name) else None
        if kind == NUMBER:
            self.numbers[variable] = self._labelled(variable, self._frame.numbers(node.name))  # type: ignore[union-attr]
            return
        value = self._evaluator.evaluate(variable)
        if isinstance(value, Factor):
            if kind == TEXT and self._checking:
                check_column_text(value, variable.label, str(variable))
            self.factors[variable] = value
        elif value.logical:
            watched = Numeric(self._watched(variable.label, value).compute, value.inputs)
            codes = truth_codes(watched if value.inputs else value, self._frame.n_rows)
            self.factors[variable] = make_factor(codes, (False, True))
            self.booleans.add(variable)
        else:
            self.numbers[variable], width = self.read_numbers(variable)
            if width is not None:
                self.widths[variable] = width

    def read_numbers(self, variable: Variable) -> tuple[Values, int | None]:
        """Return a variable that must be numeric, and its width if it is a matrix.

        Only a response can be a factor here, which an `EventFrame` turns into 0 and 1.
        """
        frame, node = self._frame, variable.node
        marker = frame if isinstance(frame, EventFrame) else None
        numbers: Values
        if isinstance(node, Name):
            kind = self._evaluator.kind(node.name)
            if marker is not None and {kind, frame.column(node.name).kind} & {TEXT, CATEGORY}:
                numbers, width = marker.mark(frame.factor(node.name), variable.label), None
            else:
                numbers, width = frame.numbers(node.name), None
        elif not isinstance(value := self._evaluator.evaluate(variable), Factor):
            numbers, width = self._watched(variable.label, value), value.width
        elif marker is not None:
            numbers, width = marker.mark(value, variable.label), None
        else:
            raise TypeError(
                f"{variable.label} is a factor, where numbers are needed. "
                'To compare it with a level, write g == "level".'
            )
        return self._labelled(variable, numbers), width

    def _labelled(self, variable: Variable, numbers: Values) -> Values:
        label = variable.label
        while self.labelled_numbers.setdefault(label, numbers) is not numbers:
            label += " "  # a column may be named like a transform
        return numbers

    def read_offset(self, offsets: Sequence[Variable]) -> Values | None:
        """Return the sum of the offsets."""
        addends = [self.read_numbers(offset)[0] for offset in offsets]
        if len(addends) < 2:
            return addends[0] if addends else None

        def compute(start: int, stop: int) -> Floats:
            with np.errstate(all="ignore"):
                return np.asarray(sum(take(addend, start, stop) for addend in addends))

        return Computed(compute)

    def warn_of_undefined(self) -> None:
        """Warn, once for each, of the transforms that have so far turned a number into NaN."""
        for label, row in sorted(self.undefined.items()):
            if label not in self._reported:
                self._reported.add(label)
                warn_of_undefined(label, f"row {row}")

    def _watched(self, label: str, numeric: Numeric) -> Computed:
        """Compute a transform, noting where it makes a NaN of its own."""
        undefined = self.undefined  # holding self would make a cycle, which keeps the data alive

        def compute(start: int, stop: int) -> Floats:
            block = numeric.rows(start, stop)
            if (gaps := np.isnan(block)).any():
                made = _by_row(gaps)
                for stored in numeric.inputs:
                    made &= ~_by_row(np.isnan(take(stored, start, stop)))
                if made.any():
                    row = start + int(made.argmax())
                    undefined[label] = min(row, undefined.get(label, row))
            return block

        return Computed(compute)


def warn_of_undefined(label: str, place: str) -> None:
    warn(
        f"{label} is undefined (NaN) in rows that have values, such as {place}. "
        "Those rows are left out."
    )


def _by_row(flags: Array) -> Mask:
    return flags if flags.ndim == 1 else np.asarray(flags.any(axis=1))


def missing_rows(values: Values, n_rows: int) -> Mask:
    """Mark the rows that hold a NaN."""
    missing = np.empty(n_rows, bool)
    for start, stop in row_ranges(n_rows):
        missing[start:stop] = _by_row(np.isnan(take(values, start, stop)))
    return missing
