"""What every fit shares: it is frozen, may have its rows, and meets new data by its design."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar

import numpy as np

from fastreg.core.document import Document
from fastreg.core.inputs import reopen_source
from fastreg.core.training import Data, Options, Sample, Training
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design
from fastreg.data.device import on_callers_stream
from fastreg.data.frames import Frame, is_frame
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.data.streams import Batch, Stream
from fastreg.formula.expressions import columns_in
from fastreg.formula.subset import base_design
from fastreg.lazy import lazy

T = TypeVar("T")


def without_rows(fit: Any) -> Any:
    make, arguments = fit.__reduce__()
    return make(*arguments)


def on_chunk(fit: Any, rows: Rows) -> Any:
    """Return the fit as though one chunk's rows were all of its own."""
    local = without_rows(fit)
    local.__dict__["_training"] = Training(rows.data, fit._design, rows)
    return local


def per_row(compute: Callable[[Any], T]) -> lazy[T]:
    """Like `lazy`, for a vector of the training rows."""

    @wraps(compute)
    def get(fit: Any) -> Any:
        if fit._training is None:
            return compute(fit)
        if (rows := fit._training.rows).stream is None:
            with on_callers_stream(rows.device):
                return compute(fit)
        rows.stream.require_rereading(name := compute.__name__)
        bare = without_rows(fit)
        return rows.lazily(lambda chunk: getattr(on_chunk(bare, chunk), name), np.zeros(0))

    return lazy(get)


def predict_chunks(
    fit: Any,
    method: str,
    stream: Stream,
    vectors: dict[str, Any],
    extra: Collection[str] = (),
    /,
    **options: Any,
) -> Any:
    """Apply a fit's method to each chunk of new data, with that chunk's share of the `vectors`.

    `extra` are columns that the method reads besides the design's.
    """
    if "offset" in vectors:
        vectors = {**vectors, "offset": fit._options.recall("offset", vectors["offset"])}
    if stream.summary is not None:
        stream.refuse(f"{method}()")
    keys = {label: stream.attach(label, value) for label, value in vectors.items()}
    task = partial(_predict, without_rows(fit), method, keys, options)
    design = base_design(fit._design)
    example = stream.sample if getattr(design, "functions", None) else stream.head
    like = example.attempt(task)[0][:0]
    named = (key for key in keys.values() if isinstance(key, str))
    return stream.lazily(task, {*_columns_read(design, example), *named, *extra}, like)


def _predict(
    fit: Any, method: str, keys: dict[str, Any], options: dict[str, Any], batch: Batch
) -> tuple[Any, None]:
    vectors = {label: batch.argument(label, key) for label, key in keys.items()}
    result = getattr(fit, method)(batch.table, **vectors, **options)
    if hasattr(result, "index") and not hasattr(batch.table, "index"):
        result.index += batch.first_row or 0
    return result, None


def _columns_read(design: Any, example: Batch) -> list[str]:
    if not isinstance(design, ArrayDesign):
        variables = *design.formula.variables, *design.formula.offsets
        return [name for variable in variables for name in columns_in(variable.node)]
    if design.named or not is_frame(example.table):
        return list(design.terms)
    return list(Frame(example.table).names)


class Saveable:
    """A subclass needs a line in the table of models/saving/kinds.py."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this result as JSON, without its rows, for `fastreg.load` in this or any later
        release. If that fails, a file that was already there is left as it was.
        """
        from fastreg.core.files import save

        save(self, path)


class Fit(Saveable):
    """Subclasses provide the four attributes below; `_training` is None without the rows."""

    _design: Design
    _options: Options
    _sample: Sample
    _training: Training | None

    @property
    def _shift(self) -> Floats | None:
        """The point about which the fit's passes take the columns, unless that is zero."""
        return None

    @property
    def _tuning_groups(self) -> Any:
        """The `groups=` of the folds that chose this fit, which validation must keep whole too."""
        return None

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A fit is immutable, so {name} cannot be set.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A fit is immutable, so {name} cannot be deleted.")

    def __copy__(self) -> Fit:
        return self

    def __deepcopy__(self, memo: Any) -> Fit:
        return self

    def _brief(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._brief())

    def _repr_html_(self) -> str:
        return self._brief()._repr_html_()

    @lazy
    def formula(self) -> str:
        """The model as text, for reading."""
        return str(self._design)

    @property
    def intercept(self) -> bool:
        """Whether the model has an intercept."""
        return self._design.intercept

    @property
    def names(self) -> tuple[str, ...]:
        """Column names, the intercept first."""
        return self._design.names

    @property
    def terms(self) -> tuple[str, ...]:
        """Term labels, without the intercept."""
        return self._design.terms

    @property
    def n_dropped(self) -> int:
        """The number of rows left out for missing values."""
        return self._sample.n_dropped

    def _rows_for(self, purpose: str) -> Training:
        if self._training is None:
            raise ValueError(
                f"This fit was saved without its rows, which {purpose} needs. "
                "Restore them with fit.with_data(...)."
            )
        self._training.rows.check_readable()
        return self._training

    def _new_data(self, new: Any, offset: Any, weights: Any = None) -> Data:
        options = self._options
        offset = options.recall("offset", offset)
        return Data(self._design.read(new), weights, offset, "drop", options.threads).about(
            self._shift
        )

    def _training_data(self, data: Any, y: Any, weights: Any, offset: Any) -> Data:
        options, source = self._options, reopen_source(self._design, data, y)
        weights, offset = options.recall("weights", weights), options.recall("offset", offset)
        return Data(source, weights, offset, options.missing, options.threads).about(self._shift)


class Printed:
    """An immutable result that shows its summary in a terminal and in a notebook."""

    def __copy__(self) -> Printed:
        return self

    def __deepcopy__(self, memo: object) -> Printed:
        return self

    def summary(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
