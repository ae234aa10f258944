"""What a penalised path and the fit at one λ of it share."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastreg.arguments import check_choice
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.data.streams import as_stream, refuse_streams
from fastreg.exceptions import OTHER_ROWS
from fastreg.lazy import lazy
from fastreg.models.fit import Fit
from fastreg.models.generalised.family import Family
from fastreg.models.generalised.labels import reopen_outcome
from fastreg.models.penalised.family import PathModel
from fastreg.models.penalised.gaussian import SummaryModel
from fastreg.models.per_row import predict_chunks
from fastreg.models.training import Data, Options, Sample, Training, with_offset
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.columns import combine_few
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluate
from fastreg.passes.screen import NotFiniteError
from fastreg.solvers.paths.penalty import Settings
from fastreg.solvers.paths.results import Curve, Trace

_SAME_DEVIANCE = 1e-7  # as a share of the null deviance
_QUICK_DF = 1e10  # multiplications that pickling may spend on degrees of freedom


@dataclass(frozen=True)
class PathState:
    """All that a path knows, apart from its rows and folds."""

    design: Design
    options: Options
    sample: Sample
    settings: Settings
    model: PathModel
    trace: Trace
    curve: Curve | None
    df: Floats | None = None  # filled in when the rows that it needs are left behind


class PenalisedResult(Fit):
    """Solutions at one or more λ."""

    _state: PathState
    _folds: Folds | None

    def __init__(
        self, state: PathState, training: Training | None = None, folds: Folds | None = None
    ) -> None:
        for array in state.trace:
            array.setflags(write=False)
        self.__dict__.update(_state=state, _training=training, _folds=folds)
        self.__dict__.update(_design=state.design, _options=state.options, _sample=state.sample)

    def _saved_folds(self) -> Folds | None:
        return self._folds and self._folds.without_rows()

    def _saved_state(self) -> PathState:
        """Take along the degrees of freedom, if they are at hand or the rows soon give them."""
        state = self._state
        if state.df is not None or not state.model.needs_rows:
            return state
        sizes = state.trace.n_slopes[-1:] if state.settings.is_ridge else state.trace.n_slopes
        is_quick = (np.minimum(sizes, self.nobs) ** 2 * sizes).sum() <= _QUICK_DF
        if "_df" in self.__dict__ or state.settings.counts_df or is_quick:
            with suppress(ValueError):  # the rows are gone or changed; with_data() makes up for it
                return replace(state, df=self._df)
        return state

    @property
    def family(self) -> str:
        """The family's name."""
        return self._state.model.family

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, and of positive weight."""
        return self._state.model.nobs

    @property
    def null_deviance(self) -> float:
        """The deviance with no predictors."""
        return self._state.model.null_deviance

    @property
    def _title(self) -> str:
        settings = self._state.settings
        name = {0.0: "Ridge", 1.0: "Lasso"}.get(settings.l1_ratio)
        if settings.power != 1:
            name = f"Bridge (power {settings.power:g})"
        name = name or f"Elastic net (l1_ratio {settings.l1_ratio:g})"
        return name if self.family == "gaussian" else f"{name}, {self.family}"

    @lazy
    def _df(self) -> Floats:
        state = self._state
        if state.df is not None:
            return state.df
        return state.model.df(self._rows_to_solve("counting the degrees of freedom"), state.trace)

    def _rows_to_solve(self, purpose: str) -> Rows | None:
        """Return any rows. Solvers that take them by column do not check them, so that is done."""
        if not self._state.model.needs_rows:
            return None if self._training is None else self._training.rows
        check_unchanged(rows := self._rows_for(purpose).rows)
        return rows

    def _criterion(self, price: float) -> Floats:
        state = self._state
        return state.model.criterion(state.trace.deviance, self._df + self.intercept, price)

    def _predict(
        self, rows: Rows, scale: str, new: Data | None = None, lines: slice = slice(None)
    ) -> Floats:
        """Return a line of predictions for each λ."""
        check_choice("scale", scale, ("response", "link"))
        coefs = self._state.trace.coefs[lines]
        if new is None or (result := combine_few(rows, coefs)) is None:
            directions = np.pad(coefs, ((0, 0), (0, 1)))  # none of the response
            result = evaluate(rows, np.zeros(directions.shape[1]), directions)
        result = with_offset(result, rows, new)
        with np.errstate(invalid="ignore", over="ignore"):
            return result if scale == "link" else self._state.model.mean(result)

    def _arranged(self, lines: Floats) -> Floats:
        """Put a line of predictions for each λ in the shape that `predict` returns."""
        raise NotImplementedError

    def _predict_new(self, new: Any, offset: Any, scale: str) -> Floats:
        if (stream := as_stream(new)) is not None:
            return predict_chunks(self, "predict", stream, {"offset": offset}, scale=scale)
        data = self._new_data(new, offset)
        return self._arranged(self._predict(data.bind()[1], scale, data))

    def with_data(
        self, data: Any, y: Any = None, *, weights: Any = None, offset: Any = None
    ) -> Self:
        """Return the same result with its training rows restored, after checking them.

        Pass the data, or X and y, and any weights or offset that were given as vectors.
        """
        if self.family == "gaussian":
            given = self._training_data(data, y, weights, offset)
        else:
            refuse_streams(f"A {self.family} path", data)
            given = reopen_outcome(self, Family.named(self.family), data, y, weights, offset)
        state, model = self._state, self._state.model
        if isinstance(model, SummaryModel):
            known, given = model.moments, given.about(model.moments.shift)
            training, is_same = given.first_pass(
                lambda _, rows: known.matches(moments_about(rows, known.shift))
            )
        else:
            training, is_same = given.first_pass(lambda _, rows: self._has_same_deviance(rows))
        if not is_same:
            raise ValueError(OTHER_ROWS)
        if model.needs_rows:
            state = replace(state, sample=state.sample.restored(training.rows))
        restored = object.__new__(type(self))
        restored.__dict__.update(
            self.__dict__, _state=state, _sample=state.sample, _training=training
        )
        for name in "fitted", "residuals":  # the rows may be in another order
            restored.__dict__.pop(name, None)
        return restored

    def _has_same_deviance(self, rows: Rows) -> bool:
        """Score the last solution, which has the most columns, on these rows."""
        trace, scoring = self._state.trace, self._state.model.scoring(rows)
        y, weights = scoring.vectors(rows.n_rows)
        mean = self._predict(rows, "response", lines=slice(-1, None))[0]
        kept = slice(None) if rows.keep is None else rows.keep
        if not np.isfinite(mean[kept] + y[kept] + weights[kept]).all():
            raise NotFiniteError
        y, weights, mean = (vector[rows.used()] for vector in (y, weights, mean))
        deviances = scoring.unit_deviance(y, mean) if scoring.unit_deviance else (y - mean) ** 2
        miss = abs((weights * deviances).sum() - trace.deviance[-1])
        return len(y) == self.nobs and bool(miss <= _SAME_DEVIANCE * self.null_deviance)
