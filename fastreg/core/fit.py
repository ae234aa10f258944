"""What every fit shares: new data, its own rows, pickling and saving.

A fit is a frozen `State`, which holds no rows, and perhaps a `Training`, which refers to them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Self, TypeVar, cast

import numpy as np

from fastreg.annotations import Functions, TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.codecs import Codec
from fastreg.core.document import Document
from fastreg.core.files import KINDS, Saveable
from fastreg.core.inputs import Capabilities, reopen_source
from fastreg.core.records import Shown
from fastreg.core.refitting import Scoring
from fastreg.core.training import Data, Options, Sample, Training, innermost, updated_on
from fastreg.core.within import Absorbed
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design
from fastreg.data.device import on_callers_stream
from fastreg.data.frames import Frame, is_frame
from fastreg.data.limits import memory_size
from fastreg.data.parts import Array, Floats, as_matrix, take
from fastreg.data.rows import Rows
from fastreg.data.streams import Batch, Stream, as_stream
from fastreg.exceptions import OTHER_ROWS
from fastreg.formula.source import FormulaDesign
from fastreg.formula.subset import base_design
from fastreg.lazy import lazy
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.driver import over_chunks
from fastreg.passes.predict_small import Few
from fastreg.passes.stream_rows import StreamRows

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
_SAME = 1e-7  # of two fits' predictions, relative to the largest


@dataclass(frozen=True, eq=False)
class State:
    """All that a fit knows apart from its rows. Each model adds its own members."""

    design: Design
    options: Options
    sample: Sample


S = TypeVar("S", bound=State)


def per_row(compute: Callable[[Any], T]) -> lazy[T]:
    """Like `lazy`, for a vector of the training rows. A stream's is computed a chunk at a time."""

    @wraps(compute)
    def get(fit: Fit[Any]) -> Any:
        if fit._training is None:
            return compute(fit)
        if (rows := fit._training.rows).stream is None:
            with on_callers_stream(rows.device):
                return compute(fit)
        rows.stream.require_rereading(name := compute.__name__)
        bare = fit._without_rows()
        return cast(StreamRows, rows).lazily(
            lambda chunk: getattr(bare._on_chunk(chunk), name), fit._no_rows
        )

    return lazy(get)


class Printed:
    """An immutable result that shows itself in a terminal and in a notebook."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _brief(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._brief())

    def _repr_html_(self) -> str:
        return self._brief()._repr_html_()


class Fit(Printed, Saveable, Generic[S]):
    """A model provides `_supports`, `_predict_rows`, `_refit` and `_brief`, and is `saved_as`.

    The other members that start with an underscore have defaults, which a model may replace.
    """

    _supports: ClassVar[Capabilities]
    _get_state: Callable[[], S]
    _get_training: Callable[[], Training | None]

    def __init__(self, state: S, training: Training | None = None) -> None:
        self.__dict__.update(_state=state, _training=training)

    @classmethod
    def _lazily(
        cls,
        get_state: Callable[[], S],
        get_training: Callable[[], Training | None],
        **known: Floats,
    ) -> Self:
        """Make a fit of which only some members are `known`, where the rest would be its cost."""
        fit = object.__new__(cls)
        for array in known.values():
            array.setflags(write=False)
        fit.__dict__.update(known, _get_state=get_state, _get_training=get_training)
        return fit

    @lazy
    def _state(self) -> S:
        return self._get_state()

    @lazy
    def _training(self) -> Training | None:
        return self._get_training()

    @property
    def _design(self) -> Design:
        return self._state.design

    @property
    def _options(self) -> Options:
        return self._state.options

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A fit is immutable, so {name} cannot be set.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A fit is immutable, so {name} cannot be deleted.")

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
        """The number of rows left out: for missing values, or as fitted by an absorbed effect."""
        return self._state.sample.n_dropped

    @property
    def _shown(self) -> Shown:
        return Shown.of(self._design)

    @property
    def _absorbed(self) -> Absorbed | None:
        return None

    def model_matrix(self, new: TableLike | None = None) -> pd.DataFrame:
        """Return the columns of the fit's own rows or of new ones, with `names` as their labels.

        An incomplete row is all NaN. Absorbed factors have no columns.
        """
        import pandas as pd

        if new is None:
            training = self._rows_for("model_matrix()")
            training.rows.require("model_matrix()")
            check_unchanged(training.rows)
            source, keep = training.data.source, training.rows.keep
            if self._design is not self._state.design:
                source = self._design.read(source.frame)
        else:
            source = self._design.read(new)
            keep = Data(source, None, None, "drop", None).screen()
        columns, size = source.bind(keep)[1], 1 + sum(self._design.term_widths)
        if (needed := 8 * columns.n_rows * size) > memory_size() / 2:
            raise ValueError(
                f"The model matrix would need {needed / 1e9:,.1f} GB; pass fewer rows."
            )
        matrix = as_matrix(columns.parts, columns.n_rows, size)
        matrix[:, 0] = 1.0
        if columns.keep is not None:
            matrix[~columns.keep] = np.nan
        index, first = getattr(source.frame, "index", None), size - len(self.names)
        return pd.DataFrame(matrix[:, first:], index, [*self.names], copy=False)

    # Pickling and saving

    def _portable_state(self) -> S:
        """Return the state as it is to outlive the rows."""
        return self._state

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._portable_state(),)

    def _without_rows(self) -> Self:
        return type(self)(self._portable_state())

    # New data

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        """Predict the mean response, offset included. `new` is the data if it has not been seen."""
        raise NotImplementedError

    @property
    def _shift(self) -> Floats | None:
        """The point about which the fit's passes take the columns, unless that is zero."""
        return None

    def _new_data(self, new: TableLike, offset: Any = None, weights: Any = None) -> Data:
        source, options = self._design.read(new), self._options
        data = Data(source, weights, options.recall("offset", offset), "drop", options.threads)
        return data.about(self._shift)

    @property
    def _unseen_choices(self) -> tuple[Unseen, ...]:
        return "raise", "nan"

    @property
    def _id_columns(self) -> Collection[str]:
        """Those that `absorb=` named."""
        return ()

    def _recalled(self, absorb: Any) -> Any:
        """Return `absorb=` for other data."""
        return None

    def _meet(self, data: Data, unseen: Unseen, absorb: Any) -> Data:
        """Settle what new rows' levels mean to this fit."""
        innermost(data.source).unseen = unseen
        return data

    def _on_new(
        self,
        method: str,
        new: TableLike,
        vectors: dict[str, Any],
        compute: Callable[[Rows, Data], T],
        extra: Collection[str] = (),
        **options: object,
    ) -> T:
        """Run the public `method` on new data: by `compute`, or again on each chunk of a stream.

        `vectors` are its arguments that have a value for each row, `options` are the others, and
        `extra` are columns that it reads besides the design's.
        """
        if (unseen := cast(Unseen, options.get("unseen", "raise"))) != "raise":
            check_choice("unseen", unseen, self._unseen_choices)
        if (stream := as_stream(new)) is not None:
            return _on_chunks(self, method, stream, vectors, {*extra, *self._id_columns}, options)
        self._supports.check(new, *vectors.values())
        data = self._new_data(new, vectors.get("offset"), vectors.get("weights"))
        data = self._meet(data, unseen, vectors.get("absorb"))
        with on_callers_stream((rows := data.bind()[1]).device):
            return compute(rows, data)

    def _columns_in(self, example: Batch) -> set[str]:
        """Name the columns of a stream that a prediction reads."""
        offset = self._options.offset
        named = [offset] if isinstance(offset, str) else []
        return {*_columns_read(base_design(self._design), example), *self._id_columns, *named}

    # The fit's own rows

    def _rows_for(self, purpose: str) -> Training:
        if self._training is None:
            raise ValueError(
                f"This fit was saved without its rows, which {purpose} needs. "
                "Restore them with fit.with_data(...)."
            )
        self._training.rows.check_readable()
        return self._training

    @property
    def _no_rows(self) -> Floats:
        """What a result for each row looks like without any."""
        return np.zeros(0)

    def _updated_data(self, change: str, data: Any, functions: Functions | None) -> Data:
        if data is not None:
            return updated_on(
                self._state.design, self._options, change, data, functions, self._recalled(None)
            )
        training = self._rows_for("update()")
        check_unchanged(training.rows)
        return training.updated(change, functions)

    def _on_chunk(self, rows: Rows) -> Self:
        """Return the fit as though one chunk's rows were all of its own."""
        return type(self)(self._state, Training(rows.data, self._design, rows))

    def with_data(
        self,
        data: TableLike,
        y: VectorLike | None = None,
        *,
        weights: VectorLike | None = None,
        offset: VectorLike | None = None,
    ) -> Self:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any weights or offset that were given as vectors.
        """
        return self._restored(self._reopened(data, y, weights, offset))

    def _reopened(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        self._supports.check(data, y, weights, offset)
        vectors = self._options.recall("weights", weights), self._options.recall("offset", offset)
        return self._training_data(data, y, *vectors)

    def _training_data(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        options, source = self._options, reopen_source(self._state.design, data, y)
        return Data(source, weights, offset, options.missing, options.threads).about(self._shift)

    def _restored(self, given: Data) -> Self:
        training, is_same = given.first_pass(lambda *bound: self._matches(Training(given, *bound)))
        if not is_same:
            raise ValueError(OTHER_ROWS)
        return type(self)(replace(self._state, sample=self._sample_of(training.rows)), training)

    def _sample_of(self, rows: Rows) -> Sample:
        sample = self._state.sample
        return sample.restored(rows) if sample.checksum else Sample.of(rows)

    def _matches(self, training: Training) -> bool:
        """Say whether these rows give this fit. As a first pass, it may raise NotFiniteError."""
        rows = training.rows

        def gap(chunk: Rows) -> Floats:
            own, other = bare._predict_rows(chunk), again._predict_rows(chunk)
            return np.array(
                [np.nanmax(abs(own - other), initial=0.0), np.nanmax(abs(own), initial=0.0)]
            )

        bare, again = self._without_rows(), self._refit(training)._without_rows()
        difference, largest = over_chunks(rows, gap, lambda *both: np.max(both, axis=0))
        return rows.n_rows == self._state.sample.n_rows and bool(difference <= _SAME * largest)

    # Validation

    def _refit(self, training: Training) -> Self:
        """Fit the same model to these rows, choosing any penalty again."""
        raise TypeError(
            f"Validation takes a fit such as lm or glm makes, not {type(self).__name__}."
        )

    @property
    def _refits_from_source(self) -> bool:
        """Whether `_refit` must bind the data again, since the rows depend on the fit."""
        return self._absorbs

    def _scoring(self, rows: Rows) -> Scoring:
        assert rows.response is not None
        return Scoring(rows.response, rows.weights)

    @property
    def _tuning_groups(self) -> Array | str | None:
        """The `groups=` of the folds that chose this fit, which validation must keep whole too."""
        return None

    @property
    def _aliased(self) -> list[str]:
        """The columns that have no coefficient."""
        return []

    def _warn_of_trouble(self) -> None:
        """Give any warning that `_refit` held back, other than of aliased columns."""


class SingleFit(Fit[S]):
    """A fit that predicts one number for each row."""

    @lazy
    def _few(self) -> Few | None:
        """A short way to the same predictions for a few rows, if the model has one."""
        return None

    def predict(
        self, new: TableLike, *, offset: VectorLike | None = None, unseen: Unseen = "raise"
    ) -> Floats:
        """Predict each row of `new`, on the scale of the formula's left side.

        A row with a missing value gets NaN. So does one with a level that the fit has not seen, if
        `unseen` is "nan". `offset` is needed if the fit's was a vector.
        """
        if (result := self._predict_few(new, offset, unseen)) is not None:
            return result
        return self._on_new("predict", new, {"offset": offset}, self._predict_rows, unseen=unseen)

    def _predict_few(self, new: TableLike, offset: Any, unseen: Unseen) -> Floats | None:
        is_valid = unseen == "raise" or unseen in self._unseen_choices
        return self._few.predict(new, offset) if is_valid and self._few is not None else None

    @per_row
    def fitted(self) -> Floats:
        """The fitted value of each input row, NaN where the row was dropped."""
        return self._predict_rows(self._rows_for("fitted").rows)

    @per_row
    def residuals(self) -> Floats:
        """Each input row's response less its fitted value, unweighted; NaN if it was dropped."""
        rows = self._rows_for("residuals").rows
        assert rows.response is not None
        if rows.read_again is not None:  # the response is a copy, which no pass would check
            check_unchanged(rows)
        return take(rows.response, 0, rows.n_rows) - self._predict_rows(rows)


class Criteria(Generic[T]):
    """Information criteria: one number, or one for each response or λ."""

    def _criterion(self, price: float) -> T:
        """Return −2 log-likelihood, plus `price` for each parameter."""
        raise NotImplementedError

    @lazy
    def aic(self) -> T:
        """Akaike's criterion."""
        return self._criterion(2.0)

    @lazy
    def bic(self: Any) -> T:
        """Schwarz's Bayesian criterion."""
        return self._criterion(math.log(self.nobs))


F = TypeVar("F", bound=Fit[Any])


def saved_as(kind: str, schema: Codec) -> Callable[[type[F]], type[F]]:
    """Let a class of fits be saved and loaded. `schema` is the table of its state's fields."""

    def register(cls: type[F]) -> type[F]:
        KINDS[kind] = cls, schema.via(cls._portable_state, lambda state, _: cls(state))
        return cls

    return register


def _on_chunks(
    fit: Fit[Any],
    method: str,
    stream: Stream,
    vectors: dict[str, Any],
    extra: Collection[str],
    options: dict[str, object],
) -> Any:
    if "offset" in vectors:
        vectors = {**vectors, "offset": fit._options.recall("offset", vectors["offset"])}
    if stream.summary is not None:
        stream.refuse(f"{method}()")
    keys = {label: stream.attach(label, value) for label, value in vectors.items()}
    task = partial(_on_batch, fit._without_rows(), method, keys, options)
    design = base_design(fit._design)
    example = stream.sample if getattr(design, "functions", None) else stream.head
    like = example.attempt(task)[0][:0]
    named = (key for key in keys.values() if isinstance(key, str))
    return stream.lazily(task, {*_columns_read(design, example), *named, *extra}, like)


def _on_batch(
    fit: Fit[Any], method: str, keys: dict[str, Any], options: dict[str, object], batch: Batch
) -> tuple[Any, None]:
    vectors = {label: batch.argument(label, key) for label, key in keys.items()}
    result = getattr(fit, method)(batch.table, **vectors, **options)
    if hasattr(result, "index") and not hasattr(batch.table, "index"):
        result.index += batch.first_row or 0
    return result, None


def _columns_read(design: ArrayDesign | FormulaDesign, example: Batch) -> list[str]:
    if not isinstance(design, ArrayDesign):
        variables = *design.formula.variables, *design.formula.offsets, *design.formula.id_variables
        return [name for variable in variables for name in variable.columns]
    if design.named or not is_frame(example.table):
        return list(design.terms)
    return list(Frame(example.table).names)
