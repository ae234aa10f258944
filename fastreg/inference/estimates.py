"""Coefficients with standard errors, tests, intervals and predictions, from a solution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.arguments import check_choice, check_level
from fastreg.core.fit import Fit, on_chunk, without_rows
from fastreg.core.records import index_of
from fastreg.core.training import Data, Training, updated_on, with_offset
from fastreg.data.design import Design, Functions
from fastreg.data.device import on_callers_stream, on_host
from fastreg.data.frames import read_factor
from fastreg.data.parts import Array, Floats
from fastreg.data.rows import Rows
from fastreg.diagnostics.checks import run_checks
from fastreg.diagnostics.checks.finding import CheckReport
from fastreg.diagnostics.collinearity import Correlations, inflation, term_numbers
from fastreg.diagnostics.describing import total_weight, view_of
from fastreg.diagnostics.figures.panels import four_panels
from fastreg.diagnostics.fit_view import FitView
from fastreg.diagnostics.measures import Influence
from fastreg.exceptions import RankWarning, listed, warn
from fastreg.inference.covariance import Covariance, Hypotheses
from fastreg.inference.sandwich import (
    KINDS,
    clustered_in_stream,
    clustered_sandwich,
    number_clusters,
    sandwich,
)
from fastreg.inference.stepping import Steppable
from fastreg.kernels.ols.orthogonalise import SUSPECT_VIF
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.predict_small import FewRows
from fastreg.passes.rowwise import evaluate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class TTests:
    """Subclasses provide `coef`, `stderr`, and `_t_df`, which broadcasts against them.

    Attributes:
        coef: The estimates, aligned with `names`; NaN for an aliased column.
        stderr: The standard errors, aligned with `coef`.
    """

    @lazy
    def statistic(self: Any) -> Floats:
        """Each coefficient over its standard error."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.stderr

    @lazy
    def pvalue(self: Any) -> Floats:
        """The two-sided p-value of each coefficient."""
        from scipy.special import stdtr

        return 2 * stdtr(self._t_df, -abs(self.statistic))

    def _critical_value(self: Any, level: float) -> Any:
        from scipy.special import stdtrit

        check_level(level)
        dfs, places = np.unique(self._t_df, return_inverse=True)  # few differ, and each is slow
        return -stdtrit(dfs, (1 - level) / 2)[places.reshape(np.shape(self._t_df))]

    def conf_int(self: Any, level: float = 0.95) -> Floats:
        """Return the lower and upper limit for each coefficient, along a last axis."""
        margin = self._critical_value(level) * self.stderr
        return np.stack([self.coef - margin, self.coef + margin], axis=-1)

    def _tidy_columns(self: Any, level: float) -> dict[str, Floats]:
        lower, upper = np.moveaxis(self.conf_int(level), -1, 0)
        tests = {"stderr": self.stderr, "statistic": self.statistic, "pvalue": self.pvalue}
        return {"estimate": self.coef, **tests, "lower": lower, "upper": upper}


class Diagnosable(Fit):
    """Influence, collinearity, checks and figures."""

    _solution: Solution

    def _view_for(self, purpose: str, *, streams: bool = False) -> FitView:
        if (rows := self._rows_for(purpose).rows).stream is None or not streams:
            rows.require_host(purpose)
        return view_of(self, purpose)

    @lazy
    def _influence(self) -> Influence:
        return Influence(view_of(self, "influence()"))

    def influence(self) -> Influence:
        """Return each row's leverage, Cook's distance and other deletion measures."""
        return self._influence

    def vif(self) -> pd.DataFrame:
        """Return each term's variance inflation factor, generalised if it has several columns.

        `se_factor`, the VIF to the power 1/(2 df), is comparable among terms. No rows are needed.
        """
        solution = self._solution
        return inflation(self._design, solution, Correlations(solution), total_weight(self)).table()

    def check(self, *, order_by: Any = None) -> CheckReport:
        """Judge every assumption, by the size of a departure as well as by its p-value.

        `order_by`, a vector or a column's name, is the order in which to test independence.
        """
        view = self._view_for("check()", streams=True)
        return CheckReport(self.formula, run_checks(view, order_by))

    def plot(self) -> Figure:
        """Draw R's four diagnostic panels. Many rows are drawn as a density."""
        return four_panels(self._view_for("plot()", streams=True))


def table(columns: dict[str, Any], index: Sequence[str] | None = None) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(columns, index=None if index is None else index_of(index))


def f_tail(statistic: Any, df: Any, df_resid: Any) -> Any:
    """Return the upper tail of F. With infinite `df_resid`, F is χ² over its `df`."""
    from scipy.special import chdtrc, fdtrc

    return chdtrc(df, df * statistic) if df_resid == np.inf else fdtrc(df, df_resid, statistic)


def from_state_field(name: str) -> Any:
    """Return a property that reads a member of the fit's `_state`."""
    return property(attrgetter(f"_state.{name}"))


def by_name(design: Design, solution: Solution, by_position: Floats) -> Floats:
    """Line values up with the design's names, with NaN for an aliased column."""
    return np.where(solution.kept, by_position, np.nan)[not design.intercept :]


def warn_of_inflation(columns: str) -> None:
    warn(
        f"The VIF of {columns} is above {SUSPECT_VIF:.0e}. If one column is made from the others "
        "and then rounded, as a mean beside its parts or a float32 sum, their coefficients fit "
        "only that rounding: drop it. If they are powers or products, centre them or use poly()."
    )


def warn_of_dependence(design: Design, solution: Solution, nobs: int) -> None:
    """Name the columns that are aliased, and those that nearly are."""
    if solution.inflated:
        warn_of_inflation(
            listed(design.names[j - (not design.intercept)] for j in solution.inflated)
        )
    aliased = np.flatnonzero(~solution.kept[not design.intercept :])
    if len(aliased):
        cause = "constant, empty or a combination of earlier columns"
        if len(solution.effects) == nobs:
            cause += f", as there are only {nobs:,} rows"
        names = listed([design.names[j] for j in aliased])
        warn(f"No coefficient for {names}: each is {cause}.", RankWarning)


class InferentialFit(TTests, Diagnosable, Steppable, Fit):
    """Subclasses provide `_solution` and `_covariance`, from a `_state` made on first use."""

    coef: Floats
    _solution: Solution
    _covariance: Covariance
    _get_state: Callable[[], Any]
    _get_training: Callable[[], Training | None]
    _design, _options = from_state_field("design"), from_state_field("options")
    _sample, _selection = from_state_field("sample"), from_state_field("selection")

    def __init__(
        self,
        coef: Floats,
        get_state: Callable[[], Any],
        get_training: Callable[[], Training | None],
        stderr: Floats | None = None,
    ) -> None:
        coef.setflags(write=False)
        self.__dict__.update(coef=coef, _get_state=get_state, _get_training=get_training)
        if stderr is not None:
            stderr.setflags(write=False)
            self.__dict__["stderr"] = stderr

    @lazy
    def _state(self) -> Any:
        return self._get_state()

    @lazy
    def _training(self) -> Training | None:
        return self._get_training()

    @property
    def _shift(self) -> Floats:
        return self._solution.shift

    @property
    def _tuning_groups(self) -> Any:
        folds = self._selection and getattr(self._selection.search, "folds", None)
        return folds and folds.groups

    @property
    def rank(self) -> int:
        """The number of columns that have a coefficient."""
        return len(self._solution.effects)

    @property
    def _has_rows_in_memory(self) -> bool:
        return self._training is not None and self._training.rows.stream is None

    def _weights(self) -> Floats:
        """Return the weight that each row has in the solution, zero if it was dropped."""
        return self._rows_for("a result for each row").weights()

    def _term_spans(self) -> list[tuple[str, slice]]:
        """Return each term that has a coefficient, with its place among the effects."""
        ends = np.cumsum(self._solution.kept)[np.cumsum([0, *self._design.term_widths])].tolist()
        return [
            (term, slice(start, stop))
            for term, start, stop in zip(self.terms, ends, ends[1:], strict=False)
            if stop > start
        ]

    def _gram(self) -> Floats:
        """Return the weighted cross-products of the shifted columns."""
        raise NotImplementedError

    def _wald_by_term(self, terms: Sequence[str]) -> tuple[Array, Floats, Floats]:
        """Test each term given all that do not contain it (type 2). Return df, F and p-values."""
        design, covariance = self._design, self._covariance
        hypotheses, owners = Hypotheses(self._solution, self._gram), term_numbers(design)
        formula, places = getattr(design, "formula", None), {t: j for j, t in enumerate(self.terms)}
        members = [term.members for term in formula.terms] if formula else []
        df, ratio = np.zeros(len(terms), np.int64), np.zeros(len(terms))
        for line, place in enumerate(map(places.__getitem__, terms)):
            containing = [j for j, other in enumerate(members) if members[place] < other]
            axes, n_given = hypotheses.type_two(owners == place, np.isin(owners, containing))
            df[line] = axes.shape[1] - n_given
            ratio[line] = covariance.wald(self._solution.effects, axes, n_given)
        return df, ratio, f_tail(ratio, df, covariance.df)

    def _test_of_fall(self, fall: Floats, df: Array) -> tuple[Floats, Floats]:
        """Test falls in deviance against this fit's dispersion: by F, or χ² if that is known."""
        scale, df_resid = self._covariance.scale, self._covariance.df
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.maximum(fall / np.where(df, df, np.nan), 0.0) / scale
        return ratio * abs(df) if df_resid == np.inf else ratio, f_tail(ratio, abs(df), df_resid)

    def _updated_data(self, change: str, data: Any, functions: Functions | None) -> Data:
        if data is not None:
            return updated_on(self._design, self._options, change, data, functions)
        training = self._rows_for("update()")
        check_unchanged(training.rows)
        return training.updated(change, functions)

    @staticmethod
    def _interval_table(new: Data, centre: Floats, lower: Floats, upper: Floats) -> pd.DataFrame:
        import pandas as pd

        columns = {"fit": on_host(centre), "lower": on_host(lower), "upper": on_host(upper)}
        return pd.DataFrame(columns, getattr(new.source.frame, "index", None), copy=False)

    def _loadings(self) -> Floats:
        """Return each coefficient, by position, as a column that combines the effects."""
        return self._solution.unshifted(self._solution.whitening)

    @lazy
    def stderr(self) -> Floats:
        variances = self._covariance.variances(self._loadings())
        return by_name(self._design, self._solution, np.sqrt(variances))

    @lazy
    def cov(self) -> Floats:
        """The covariance matrix of the coefficients."""
        first, aliased = int(not self.intercept), np.isnan(self.coef)
        result = self._covariance.matrix(self._loadings()[:, first:])
        result[aliased] = result[:, aliased] = np.nan
        return result

    @property
    def _t_df(self) -> float:
        return self._covariance.df

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """Return the coefficients with their errors, tests and intervals, by name."""
        return table(self._tidy_columns(level), self.names)

    @lazy
    def _directions(self) -> Floats:
        """What makes the predictor from a shifted row, and then any test of the aliases."""
        solution = self._solution
        direction = -solution.residual_direction
        direction[0] += solution.shift[-1]
        direction[-1] = 0.0
        return np.array([direction, solution.alias_direction][: 1 + solution.alias_direction.any()])

    @lazy
    def _few(self) -> FewRows:
        model = np.vstack([self._solution.shift, self._directions])
        return FewRows(self._design, self._options.offset, model)

    def _predict_new(self, new: Any, offset: Any) -> Floats:
        data = self._new_data(new, offset)
        return self._linear_predictor(data.bind()[1], data)

    def _linear_predictor(self, rows: Rows, new: Data | None = None) -> Floats:
        """Return the predictor with its offset. `new` is the data if the fit has not seen it."""
        directions = self._directions[: 1 if new is None else 2]
        result, *strays = evaluate(rows, self._solution.shift, directions)
        result = with_offset(result, rows, new)
        with on_callers_stream(rows.device):
            n_strays = int(np.count_nonzero(abs(strays[0]) > 1)) if strays else 0
        if n_strays:
            names = listed([self.names[j] for j in np.flatnonzero(np.isnan(self.coef))])
            warn(
                f"{n_strays:,} of the new rows do not repeat the dependence that left {names} "
                "without a coefficient, so the data says nothing about them. Their predictions "
                "take those coefficients as zero.",
                RankWarning,
            )
        return result

    def _scores(self) -> tuple[Floats, Floats]:
        """Return each row's weight and residual in the solution, both zero if it was dropped."""
        weights = self._weights()
        return weights, np.where(weights > 0, self._working_residuals(), 0.0)

    def _working_residuals(self) -> Floats:
        raise NotImplementedError

    def _robust_covariance(self, kind: str, cluster: Any) -> Covariance:
        check_choice("kind", kind, KINDS)
        training = self._rows_for("robust()")
        rows, solution = training.rows, self._solution
        if rows.stream is not None:
            rows.stream.require_rereading("robust()")
            bare = without_rows(self)
            arguments = rows, solution, lambda chunk: on_chunk(bare, chunk)._scores(), kind
            is_plain = cluster is None
            covariance = (
                sandwich(*arguments) if is_plain else clustered_in_stream(*arguments, cluster)
            )
        elif cluster is None:
            with on_callers_stream(rows.device):
                covariance = sandwich(rows, solution, lambda _: self._scores(), kind)
        else:
            rows.require_host("Clustering")
            (weights, residuals), source = self._scores(), training.data.source
            factor = read_factor(cluster, "cluster", source.n_rows, source.frame)
            clusters = number_clusters(factor, weights > 0)[1]
            covariance = clustered_sandwich(rows, solution, weights, residuals, kind, clusters)
            cluster = cluster if isinstance(cluster, str) else factor.codes
        variances = by_name(self._design, self._solution, covariance.variances(self._loadings()))
        undefined = np.flatnonzero(np.isnan(variances) & ~np.isnan(self.coef))
        if len(undefined) and np.isfinite(covariance.scale):
            unit = "row" if cluster is None else "cluster"
            warn(
                f"{kind} errors are undefined for {listed([self.names[j] for j in undefined])}: "
                f"they rest on a single {unit}, whose leverage is 1, or on {unit}s whose "
                "residuals are next to nothing beside the others."
            )
        return replace(covariance, cluster=cluster)
