"""Least squares with several responses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from fastreg.absorbed.demeaning import Demeaner, effects_on
from fastreg.absorbed.levels import with_levels
from fastreg.absorbed.result import AbsorbingFit
from fastreg.annotations import Missing, Solver, TableLike, Unseen, VectorLike
from fastreg.arguments import is_whole
from fastreg.core.document import Document, Table, number, p_value
from fastreg.core.fit import Criteria, saved_as
from fastreg.core.inputs import Capabilities, Inputs, open_source, response_width, settle_options
from fastreg.core.records import TestResult, table
from fastreg.core.training import Data, Sample, Training, check_moments, checked_moments
from fastreg.core.within import Absorbed, rounding_left
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Columns, Design, Source
from fastreg.data.limits import check_summary_size
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.data.streams import as_stream
from fastreg.inference.covariance import f_tail
from fastreg.inference.parameters import TTests
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.lazy import freeze, lazy
from fastreg.linalg.least_squares import log_likelihood
from fastreg.linear.response_panels import (
    Cross,
    Panel,
    ResponseEffects,
    Responses,
    Solutions,
    cross_products,
    for_panels,
    has_several_columns,
    moments_of,
    solve_responses,
    summarise_responses,
)
from fastreg.linear.result import LinearFit
from fastreg.linear.schema import MULTI_RESPONSE, LinearState, MultiResponseState
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluate
from fastreg.passes.screen import NotFiniteError

if TYPE_CHECKING:
    import pandas as pd

_SAME = 1e-10  # of two products, relative to the lengths in them


def open_responses(inputs: Inputs) -> tuple[Source, Missing]:
    """Like `open_source`, but the source is a `Responses` if there are several."""
    X, y = inputs.X, inputs.y
    if (stream := as_stream(inputs.table)) is not None:
        source, missing = open_source(inputs)
        if response_width(source) > 1:
            MultiResponseFit._supports.check(stream)
        return source, missing
    if isinstance(X, str) or not has_several_columns(y):
        source, missing = open_source(inputs)
        return _with_responses(source) if response_width(source) > 1 else source, missing
    missing = settle_options(inputs)
    return Responses.of_table(
        ArraySource(X, None, inputs.has_intercept, exclude=inputs.id_columns), y
    ), missing


def _with_responses(source: Any) -> Responses:
    names, columns = zip(*source.split_response(), strict=True)
    return Responses(source, names, list(columns))


def _design_for(design: Any, index: int, name: str) -> Design:
    if isinstance(design, ArrayDesign):
        return replace(design, response=name)
    return design.for_response(index)


def summarised(
    responses: Responses, design: Design, rows: Rows, error: Floats | None = None
) -> tuple[list[Panel], tuple[Moments, Cross]]:
    """Make the first pass, and refuse responses of a size that one alone would be refused for."""
    moments, panels = replace(checked_moments(design, rows), error=error), responses.panels(rows)
    cross = summarise_responses(panels, moments, design.intercept)
    sum_sq = cross.products[:, -1]
    varies = cross.products.any(axis=1) | (cross.shift != 0) & (abs(cross.shift) < 1e-140)
    for index in {int(sum_sq.argmax()), int(np.where(varies, sum_sq, np.inf).argmin())}:
        own = _design_for(design, index, responses.names[index])
        check_moments(own, moments_of(index, moments, cross))
    return panels, (moments, cross)


def _summarised_within(
    coded: Training,
) -> tuple[Training, ResponseEffects, list[Panel], tuple[Moments, Cross]]:
    """Take the effects out of the predictors, and out of the responses a panel at a time."""
    data, rows, responses = coded.data, coded.rows, cast(Responses, coded.data.source)
    assert data.preparation.factors is not None
    check_summary_size(coded.design.terms, coded.design.term_widths)
    demeaner = Demeaner(rows, data.preparation.factors)
    absorbed, error = effects_on(rows, demeaner)
    absorbed.shift[-1] = absorbed.table[:, len(error) - 1] = 0.0  # each response has its own
    bare = Rows(
        Columns(rows.n_rows, [], rows.response, rows.offset, rows.keep, rows.codes),
        1,
        rows.weights,
        rows.threads,
    )
    found = [effects_on(panel.rows, demeaner)[0] for panel in responses.panels(bare)]
    effects = ResponseEffects(
        np.concatenate([own.shift[1:] for own in found]),
        np.hstack([own.table[:, 1 : len(own.shift)] for own in found]),
        np.concatenate([own.sum_sq[1:] for own in found]),
    )
    data = data.prepared(data.preparation._replace(absorbed=absorbed))
    data.source = responses = responses.less(effects)
    training = coded.rebound(data)
    return training, effects, *summarised(responses, training.design, training.rows, error)


def fit_responses(data: Data, solver: Solver) -> MultiResponseFit:
    responses: Any = data.source
    if data.formula is not None and data.formula.n_instrumented:
        raise ValueError("Instruments take one response; fit each by itself.")
    effects = None
    if data.absorbs:
        training, effects, panels, summary = with_levels(data, (), _summarised_within)
        responses = training.data.source
    else:
        training, (panels, summary) = data.first_pass(lambda *bound: summarised(responses, *bound))
    design, rows, (moments, cross) = training.design, training.rows, summary
    solution, solutions = solve_responses(
        responses, rows, panels, summary, design.intercept, solver
    )
    shared = LinearState(
        design,
        data.options,
        Sample.of(rows),
        solver,
        moments,
        solution,
        absorbed=training.data.preparation.absorbed,
    )
    fit = MultiResponseFit(
        MultiResponseState.of(shared, responses.names, cross, solutions, effects), training
    )
    responses.checked_panels = panels
    fit._shared._warn()
    return fit


@saved_as("multi_response", MULTI_RESPONSE)
class MultiResponseFit(TTests, Criteria[Floats], AbsorbingFit[MultiResponseState]):
    """Least-squares fits of several responses to the same predictors, made by `lm`.

    Results have a last axis for the responses. `fit[index]` or `fit[name]` is one's `LinearFit`.
    """

    _supports = Capabilities("A fit of several responses", streams=False, devices=True)

    @property
    def _solutions(self) -> Solutions:
        return self._state.solutions

    @property
    def _absorbed(self) -> Absorbed | None:
        return self._state.absorbed

    @lazy
    def effects(self) -> dict[str, pd.DataFrame]:
        """Each absorbed factor's effects, by level and response."""
        own = self._response_effects("effects")
        found = self._effects_of(own.table, own.shift, self._solutions.coef.T)
        return {name: table.set_axis(self.responses, axis=1) for name, table in found.items()}

    def _response_effects(self, member: str) -> ResponseEffects:
        self._require_absorbed(member)
        assert self._state.response_effects is not None
        return self._state.response_effects

    def _absorbed_for(self, index: int) -> Absorbed | None:
        if (shared := self._absorbed) is None:
            return None
        own, result = self._response_effects(""), shared.part(range(len(shared.shift)))
        result.table[:, len(shared.shift) - 1] = own.table[:, index]
        result.shift[-1], result.sum_sq[-1] = own.shift[index], own.sum_sq[index]
        return result

    @property
    def _panels(self) -> list[Panel]:
        responses: Any = self._rows_for("residuals").data.source
        return responses.checked_panels

    @lazy
    def _shared(self) -> LinearFit:
        return LinearFit(self._state.shared)

    @property
    def _shift(self) -> Floats:
        return self._shared._shift

    @property
    def responses(self) -> tuple[str, ...]:
        """The responses' names."""
        return self._state.responses

    def __len__(self) -> int:
        return len(self.responses)

    def __iter__(self) -> Iterator[LinearFit]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, response: int | str) -> LinearFit:
        """Return one response's fit, on the rows that all of them used."""
        state, index = self._state, self._index_of(response)
        moments = moments_of(index, state.moments, state.cross)
        own = replace(
            state.shared,
            design=_design_for(self._design, index, self.responses[index]),
            moments=moments,
            absorbed=self._absorbed_for(index),
            solution=state.solutions.of(index, state.solution, moments.shift),
        )
        return LinearFit._lazily(lambda: own, lambda: self._training_of(index, own))

    @lazy
    def _places(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.responses)}

    def _index_of(self, response: Any) -> int:
        if isinstance(response, str):
            if response not in self._places:
                close = get_close_matches(response, self.responses[:10_000], 1) or self.responses
                raise KeyError(f"There is no response {response!r}; one is named {close[0]!r}.")
            return self._places[response]
        if not is_whole(response):
            raise TypeError(f"Choose a response by its position or its name, not {response!r}.")
        if not -len(self) <= int(response) < len(self):
            raise IndexError(f"There is no response {response}; the fit has {len(self):,}.")
        return int(response) % len(self)

    def _training_of(self, index: int, own: LinearState) -> Training | None:
        if (training := self._training) is None:
            return None
        training.rows.check_readable()
        responses: Any = training.data.source
        if isinstance(own.design, ArrayDesign):
            source = responses.source.with_response(responses.column(index), own.design)
        else:
            source = own.design.read(responses.frame, training=True)
        preparation = training.data.preparation._replace(absorbed=own.absorbed)
        data = training.data.with_source(source).prepared(preparation)
        rows = data.bind(training.rows.keep)[1]
        is_same = False
        with suppress(NotFiniteError):
            is_same = own.moments.matches(moments_about(rows, own.moments.shift))
        if not is_same:  # the hash, which costs a whole panel, has the last word
            check_unchanged(self._panels[index // self._panels[0].width].rows)
        return Training(data, own.design, rows)

    @property
    def nobs(self) -> int:
        """The number of rows used: complete in every response, and of positive weight."""
        return self._shared.nobs

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self._shared.rank

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self._shared.df_resid

    def _by_name(self, by_position: Floats) -> Floats:
        kept = self._state.solution.kept
        return np.where(kept[:, None], by_position, np.nan)[not self.intercept :]

    @lazy
    def coef(self) -> Floats:
        """A row for each of `names`, and a column for each response."""
        return self._by_name(self._solutions.coef.T)

    @lazy
    def stderr(self) -> Floats:
        """The standard errors, aligned with `coef`."""
        lengths = np.sqrt((self._shared._loadings() ** 2).sum(axis=0))
        return self._by_name(np.outer(lengths, self.sigma))

    @property
    def _t_df(self) -> int:
        return self.df_resid

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return the coefficients with their errors, tests and intervals, by response and name."""
        import pandas as pd

        columns = self._tidy_columns(level, exponentiate)
        index = pd.MultiIndex.from_product([self.responses, self.names], names=["response", "name"])
        return table({name: values.T.ravel() for name, values in columns.items()}).set_axis(index)

    @lazy
    def deviance(self) -> Floats:
        """The weighted residual sums of squares."""
        return self._solutions.rss * bool(self.df_resid)

    @lazy
    def sigma(self) -> Floats:
        """The residual standard error."""
        return np.sqrt(self.deviance / (self.df_resid or np.nan))

    @lazy
    def _sums_of_squares(self) -> Floats:
        """The explained and the total ones; NaN where a response varies only by rounding."""
        cross, weight = self._state.cross, self._state.moments.total_weight
        explained = (self._solutions.effects[:, self.intercept :] ** 2).sum(axis=1)
        total = explained + self.deviance
        means = cross.shift + cross.products[:, 0] / weight
        is_constant = np.sqrt(total) <= EPSILON * abs(means) * math.sqrt(weight) / 2
        if (own := self._state.response_effects) is not None:
            is_constant |= np.sqrt(total) <= rounding_left(own.shift, own.sum_sq, weight)
        return np.where(is_constant, np.nan, [explained, total])

    @property
    def _total_sum_sq(self) -> Floats:
        if (own := self._state.response_effects) is None:
            return self._sums_of_squares[1]
        noise = rounding_left(own.shift, own.sum_sq, self._state.moments.total_weight)
        return np.where(np.sqrt(own.sum_sq) > noise, own.sum_sq, np.nan)

    @lazy
    def r2(self) -> Floats:
        """The share of variation explained."""
        if self._absorbs:
            return 1 - self.deviance / self._total_sum_sq
        return self._sums_of_squares[0] / self._sums_of_squares[1]

    @lazy
    def within_r2(self) -> Floats:
        """The share explained of the variation that the absorbed effects leave."""
        self._require_absorbed("within_r2")
        return self._sums_of_squares[0] / self._sums_of_squares[1]

    @lazy
    def adj_r2(self) -> Floats:
        """R², adjusted for the degrees of freedom."""
        return 1 - self.sigma**2 * (self.nobs - self._has_constant) / self._total_sum_sq

    @lazy
    def loglik(self) -> Floats:
        """Each response's own; like `aic` and `bic`, it ignores their correlation."""
        return log_likelihood(self.deviance, self._state.moments)

    @lazy
    def f_test(self) -> TestResult:
        """Each response's test of all coefficients but the intercept."""
        df = self.rank - self.intercept, self.df_resid
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = self._sums_of_squares[0] / (df[0] or np.nan) / self.sigma**2
        pvalue = f_tail(statistic, *df)
        freeze(statistic)
        freeze(pvalue)
        return TestResult(statistic, pvalue, df)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        offset = self._shared._linear_predictor(rows, new)  # which also checks new rows
        directions = -self._solutions.residual_directions
        directions[:, 0] += self._state.cross.shift
        directions[:, -1] = 0.0
        result = evaluate(rows, self._state.solution.shift, directions)
        if rows.offset is not None:
            result += offset
        if (own := self._state.response_effects) is not None:
            result += own.in_rows(rows.codes, slice(None), 0, rows.n_rows).T
        return result.T

    @lazy
    def fitted(self) -> Floats:
        """A row for each input row, NaN where it was dropped."""
        return self._predict_rows(self._rows_for("fitted").rows)

    @lazy
    def residuals(self) -> Floats:
        """The unweighted residuals of each input row, NaN where it was dropped."""
        result = np.empty((len(self), self._rows_for("residuals").rows.n_rows))

        def fill(panel: Panel) -> None:
            leading = self._solutions.residual_directions[panel.chosen, :-1]
            directions = np.hstack([leading, np.eye(panel.width)])
            result[panel.chosen] = evaluate(panel.rows, self._shift_of(panel), directions)

        for_panels(self._panels, fill)
        return result.T

    def _shift_of(self, panel: Panel) -> Floats:
        state = self._state
        return np.append(state.moments.shift[:-1], state.cross.shift[panel.chosen])

    def summary(self) -> Document:
        """Return the coefficients, and how well each response is fitted."""
        test: Any = self.f_test
        measures = self.sigma, self.r2, self.adj_r2, test.statistic, test.pvalue
        return responses_summary(
            self._brief(),
            self.responses,
            measures,
            test.df,
            self._dropped_lines() + self._effect_lines(),
        )

    def _brief(self) -> Document:
        heading = f"Least squares, {len(self):,} responses: {self.formula}"
        return responses_brief(heading, self._shown.names, self.responses, self.coef)

    def _criterion(self, price: float) -> Floats:
        return price * (self._shared._n_parameters + 1) - 2 * self.loglik

    def predict(
        self,
        new: TableLike,
        *,
        offset: VectorLike | None = None,
        absorb: TableLike | None = None,
        unseen: Unseen = "raise",
    ) -> Floats:
        """Return a row for each row of `new`, and a column for each response."""
        vectors = {"offset": offset, "absorb": absorb}
        return self._on_new("predict", new, vectors, self._predict_rows, unseen=unseen)

    def _training_data(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        if isinstance(self._design, ArrayDesign) and y is not None:
            responses = Responses.of_table(self._design.read(data), y)
        else:
            responses = _with_responses(self._design.read(data, y, training=True))
        if len(responses.names) != len(self):
            raise ValueError(f"y has {len(responses.names):,} columns; the fit has {len(self):,}.")
        options, responses = self._options, responses.less(self._state.response_effects)
        return Data(responses, weights, offset, options.missing, options.threads).about(self._shift)

    def _matches(self, training: Training) -> bool:
        responses: Any = training.data.source
        known, cross = self._state.moments, self._state.cross
        moments = moments_about(training.rows, known.shift)
        panels = responses.checked_panels = responses.panels(training.rows)
        parts = for_panels(panels, lambda panel: cross_products(panel, self._shift_of(panel)))
        lengths = np.sqrt(cross.products[:, -1:])
        scales = lengths * np.sqrt(known.products.diagonal())
        scales[:, -1:] = lengths**2
        gaps = abs(np.vstack(parts) - cross.products)
        return known.matches(moments) and bool((gaps <= _SAME * scales).all())

    def _refit(self, training: Training) -> NoReturn:
        raise TypeError("This fit has several responses; validate one, such as fit[0].")


_MOST_COLUMNS, _MOST_ROWS = 6, 40


def _more(count: int, most: int, what: str) -> list[str]:
    return [f"... and {count - most:,} more {what}"] * (count > most)


def responses_brief(
    heading: str, names: Sequence[str], responses: Sequence[str], coef: Floats
) -> Document:
    """Return the first coefficients of the first responses."""
    shown = zip(names, coef[:_MOST_ROWS, :_MOST_COLUMNS].tolist(), strict=False)
    rows = [(name, *(number(value, 5) for value in line)) for name, line in shown]
    more = _more(len(names), _MOST_ROWS, "rows") + _more(len(responses), _MOST_COLUMNS, "responses")
    return Document([[heading], [Table(("", *responses[:_MOST_COLUMNS]), rows), *more]])


def responses_summary(
    brief: Document,
    responses: Sequence[str],
    measures: Sequence[Floats],
    df: tuple[int, int],
    lines: Sequence[str],
) -> Document:
    """`measures` are sigma, R², adjusted R², F and its p-value."""
    columns = (values[:_MOST_ROWS].tolist() for values in measures)
    rows = [
        (name, *map(number, values), p_value(p))
        for name, *values, p in zip(responses, *columns, strict=False)
    ]
    header = ("", "Residual SE", "R-squared", "Adjusted", "F value", "Pr(>F)")
    footer = [
        f"Degrees of freedom: {df[0]} and {df[1]}",
        *lines,
        f"One response's whole table: fit[{responses[0]!r}].summary()",
    ]
    measured: list[str | Table] = [
        Table(header, rows),
        *_more(len(responses), _MOST_ROWS, "responses"),
    ]
    return Document([*brief.sections, measured, footer])
