"""From a tree's arguments to its rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fastreg.arguments import check_choice
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design, Source
from fastreg.data.levels import Level
from fastreg.data.parts import Mask
from fastreg.data.rows import Rows
from fastreg.models.labels import open_numbered, response_column, response_factor
from fastreg.models.opening import Inputs, open_source, require_memory
from fastreg.models.training import Data, Training
from fastreg.models.trees.labels import Classes, class_numbers, is_labels
from fastreg.passes.screen import complete_rows

T = TypeVar("T")


@dataclass(frozen=True)
class Reading:
    """What a tree needs besides its design, to read data as it did when it was fitted."""

    classes: Classes = ()
    imputes: bool = False
    modes: Mapping[Any, Level] = field(default_factory=dict)  # what fills each factor's gaps

    def source(self, design: Design, data: Any, y: Any = None, *, training: bool) -> Source:
        require_memory("A tree", data, y)
        if isinstance(design, ArrayDesign):
            if self.classes and y is not None:
                y = _read_classes(data, y, True, self.classes)[1]
            return design.read(data, y, training=training)
        if y is not None:
            raise TypeError(f"This fit reads {design.response} from the data; pass only the data.")
        from fastreg.models.trees.formulas import reopen

        return reopen(design, data, self.classes, self.modes, training)  # type: ignore[arg-type]

    def data(
        self, source: Source, weights: Any, offset: Any, missing: str, threads: int | None
    ) -> Data:
        require_memory("A tree", weights, offset)
        return (_ImputedData if self.imputes else Data)(source, weights, offset, missing, threads)

    def learnt_from(self, training: Training) -> tuple[Reading, Training]:
        """Fill the factors' gaps again, in all rows, from only those that `training` keeps."""
        if not self.modes:
            return self, training
        from fastreg.models.trees.formulas import FilledSource

        design: Any = training.design
        old, keep = training.data, training.rows.keep
        source = FilledSource(
            design.formula, old.source.frame, functions=design.functions, design=design
        )
        reading = replace(self, modes=source.fill(None, keep))
        options = old.options
        data = self.data(source, **old.arguments, missing=options.missing, threads=options.threads)
        return reading, Training(data, *data.bind(keep))


class _ImputedData(Data):
    """Data whose rows are complete if they have a response, a weight and an offset."""

    def screen(self) -> Mask | None:
        super().screen()  # infinity still raises
        rows = self.bind()[1]
        vectors = {"y": rows.response, "weights": rows.weights, "offset": rows.offset}
        given = {name: values for name, values in vectors.items() if values is not None}
        return complete_rows(given, rows.n_rows, "drop", rows.threads)

    def first_pass(self, run: Callable[[Design, Rows], T]) -> tuple[Training, T]:
        self.screen()  # or infinity would reach the means
        return super().first_pass(run)


def _read_classes(
    X: Any, y: Any, classify: bool | None, known: Classes | None = None
) -> tuple[Classes, Any]:
    """Return the classes and each row's number among them, or no classes and y as it is."""
    column, name = response_column(X, y), y if isinstance(y, str) else "y"
    if column is None or not is_labels(column, classify, name):
        return (), y
    return class_numbers(response_factor(X, y, column), known, name)


def open_data(inputs: Inputs, classify: bool | None) -> tuple[Source, str, Reading]:
    """Like `open_source`. `classify` insists on classes if True, and allows them if None."""
    X, y, data, intercept, missing, functions = inputs
    require_memory("A tree", X, y, data)
    if missing is not None:
        check_choice("missing", missing, ("drop", "raise", "impute"))
    if intercept is not True:
        raise ValueError("intercept must be True: every leaf of a tree has a constant.")
    if imputes := missing == "impute":
        inputs = inputs._replace(missing="drop")
    if isinstance(X, str) and (y is None or data is None):
        from fastreg.models.trees.formulas import open_formula

        missing = inputs.missing or "drop"
        filled, classes = open_formula(X, inputs.table, functions, missing, classify)
        return filled, missing, Reading(classes, imputes, filled.fill(None) if imputes else {})
    classes, numbers = _read_classes(X, y, classify) if y is not None and data is None else ((), y)
    source, missing = open_numbered(inputs, numbers) if classes else open_source(inputs)
    return source, missing, Reading(classes, imputes)
