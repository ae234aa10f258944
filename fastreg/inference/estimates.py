"""Coefficients with standard errors, tests, intervals and predictions, from a solution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np

from fastreg.absorbed.result import AbsorbingFit
from fastreg.annotations import TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Table
from fastreg.core.fit import SingleFit, per_row
from fastreg.core.records import table
from fastreg.core.training import Data, with_offset
from fastreg.core.within import Absorbed
from fastreg.data.design import Design
from fastreg.data.device import on_callers_stream, on_host
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.exceptions import RankWarning, listed, warn
from fastreg.inference.covariance import Covariance
from fastreg.inference.hac import newey_west
from fastreg.inference.parameters import Aliases, Means, Parameters, TTests
from fastreg.inference.sandwich import Dependence, RowScores, cluster_variables, white
from fastreg.inference.schema import InferentialState
from fastreg.inference.summary import quartile_section
from fastreg.inference.testable import TestableFit
from fastreg.kernels.ols.orthogonalise import SUSPECT_VIF
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.passes.predict_small import FewRows
from fastreg.passes.rowwise import evaluate

if TYPE_CHECKING:
    import pandas as pd


# Every kind of covariance that `robust` offers.
ESTIMATORS: dict[str, Callable[[RowScores, Dependence], Covariance]] = {
    **{kind: partial(white, kind) for kind in ("HC0", "HC1", "HC2", "HC3")},
    "HAC": newey_west,
}
RobustKind = Literal["HC0", "HC1", "HC2", "HC3", "HAC"]


def by_name(design: Design, solution: Solution, by_position: Floats) -> Floats:
    """Line values up with the design's names, with NaN for an aliased column."""
    return np.where(solution.kept, by_position, np.nan)[not design.intercept :]


def warn_of_inflation(columns: str) -> None:
    warn(
        f"The VIF of {columns} is above {SUSPECT_VIF:.0e}. If one column is made from the others "
        "and then rounded, as a mean beside its parts or a float32 sum, their coefficients fit "
        "only that rounding: drop it. If they are powers or products, centre them or use poly()."
    )


def warn_of_dependence(
    design: Design, solution: Solution, nobs: int, *, absorbs: bool = False
) -> None:
    """Name the columns that are aliased, and those that nearly are."""
    if solution.inflated:
        warn_of_inflation(
            listed(design.names[j - (not design.intercept)] for j in solution.inflated)
        )
    aliased = np.flatnonzero(~solution.kept[not design.intercept :])
    if len(aliased):
        cause = "constant, empty or a combination of earlier columns"
        cause += " and the absorbed effects" * absorbs
        if len(solution.effects) == nobs:
            cause += f", as there are only {nobs:,} rows"
        names = listed([design.names[j] for j in aliased])
        warn(f"No coefficient for {names}: each is {cause}.", RankWarning)


def warn_of_strays(distances: Floats, aliased: Sequence[str]) -> None:
    """`distances` are those of new rows along a solution's `alias_direction`."""
    if n_strays := int(np.count_nonzero(abs(distances) > 1)):
        warn(
            f"{n_strays:,} of the new rows do not repeat the dependence that left "
            f"{listed(aliased)} without a coefficient, so the data says nothing about them. Their "
            "predictions take those coefficients as zero.",
            RankWarning,
        )


def _find_aliases(fit: EstimatedFit[Any]) -> Aliases:
    return Aliases.of(fit._solution, fit._gram(), fit._absorbed)


S = TypeVar("S", bound=InferentialState)


class EstimatedFit(TTests, AbsorbingFit[S], TestableFit[S], SingleFit[S]):
    """A fit with a `Solution` and a `Covariance`, from which errors, tests and predictions follow.

    A model provides the members here that are not implemented.
    """

    @property
    def _absorbed(self) -> Absorbed | None:
        return self._state.absorbed

    @property
    def _solution(self) -> Solution:
        raise NotImplementedError

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, and of positive weight."""
        raise NotImplementedError

    @property
    def _covariance(self) -> Covariance:
        raise NotImplementedError

    @lazy
    def coef(self) -> Floats:
        return by_name(self._design, self._solution, self._solution.coef)

    @property
    def _aliased(self) -> list[str]:
        return [self.names[j] for j in np.flatnonzero(np.isnan(self.coef))]

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self.nobs - self._n_parameters

    @property
    def _n_parameters(self) -> int:
        return self.rank + self._df_absorbed

    def _warn(self) -> None:
        """Give all the warnings that `_refit` held back."""
        warn_of_dependence(self._design, self._solution, self.nobs, absorbs=self._absorbs)
        self._warn_of_trouble()

    @property
    def _shift(self) -> Floats:
        return self._solution.shift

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

    def _gram(self) -> Floats:
        """Return the weighted cross-products of the shifted columns."""
        raise NotImplementedError

    @lazy
    def _parameters(self) -> Parameters:
        first, solution = int(not self.intercept), self._solution
        return Parameters(
            self._design,
            self.names,
            self.coef,
            self._loadings()[:, first:],
            solution.effects,
            self._covariance,
            np.arange(len(solution.kept))[None] - first,
            partial(_find_aliases, type(self)(self._state)),
            self._means,
        )

    @property
    def _means(self) -> Means | None:
        return None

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

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return the coefficients with their errors, tests and intervals, by name.

        With `exponentiate`, the estimates and limits are ratios, such as of odds or rates.
        """
        return table(self._tidy_columns(level, exponentiate), self.names)

    @lazy
    def _directions(self) -> Floats:
        """What makes the predictor from a shifted row, and then any test of the aliases."""
        solution = self._solution
        direction = -solution.residual_direction
        direction[0] += solution.shift[-1]
        direction[-1] = 0.0
        return np.array([direction, solution.alias_direction][: 1 + solution.alias_direction.any()])

    @lazy
    def _few(self) -> FewRows | None:
        if self._absorbs:
            return None
        model = np.vstack([self._solution.shift, self._directions])
        return FewRows(self._design, self._options.offset, model)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        return self._linear_predictor(rows, new)

    def _linear_predictor(self, rows: Rows, new: Data | None = None) -> Floats:
        """Return the predictor with its offset. `new` is the data if the fit has not seen it."""
        directions = self._directions[: 1 if new is None else 2]
        result, *strays = evaluate(rows, self._solution.shift, directions)
        result = with_offset(result, rows, new)
        if strays:
            warn_of_strays(strays[0], self._aliased)
        return result

    def _mean_variances(self, rows: Rows) -> Floats:
        """Return the variance of each row's linear predictor."""
        covariance, absorbed = self._covariance, self._absorbed
        result = covariance.row_variances(self._solution, rows)
        if absorbed is not None:
            result += covariance.scale * absorbed.leverage(rows)
        return result

    def _check_interval(self, unseen: Unseen) -> None:
        check_choice("unseen", unseen, ("raise", "nan"))
        if self._absorbed and (self._absorbed.factors.n_solved > 1 or self._state.robust):
            raise ValueError(
                "An interval must include the uncertainty of the absorbed effects, which is known "
                "only for one factor with ordinary errors. Fit the other factors as terms."
            )

    def _noise(self, rows: Rows, data: Data) -> Floats | float:
        """Return the variance of each new observation about its mean."""
        raise NotImplementedError

    def _interval(
        self, new: TableLike, vectors: dict[str, Any], kind: str, level: float, unseen: Unseen
    ) -> pd.DataFrame:
        """Do the work of `predict_interval`, where the predictor is the mean."""
        self._check_interval(unseen)

        def compute(rows: Rows, data: Data) -> pd.DataFrame:
            critical = self._critical_value(level)
            centre = self._linear_predictor(rows, data)
            variance = self._mean_variances(rows)
            if kind == "prediction":
                variance += self._noise(rows, data)
            margin = np.sqrt(variance, out=variance)
            margin *= critical
            return self._interval_table(data, centre, centre - margin, centre + margin)

        return self._on_new(
            "predict_interval", new, vectors, compute, kind=kind, level=level, unseen=unseen
        )

    @per_row
    def residuals(self) -> Floats:
        """The unweighted residual of each input row, NaN where the row was dropped."""
        solution, rows = self._solution, self._rows_for("residuals").rows
        return evaluate(rows, solution.shift, solution.residual_direction[None])[0]

    def _scores(self) -> tuple[Floats, Floats]:
        """Return each row's weight and residual in the solution, both zero if it was dropped."""
        raise NotImplementedError

    def robust(
        self,
        kind: RobustKind | None = None,
        cluster: TableLike | None = None,
        *,
        time: VectorLike | None = None,
        unit: VectorLike | None = None,
        lags: int | None = None,
    ) -> Self:
        """Return the same fit with errors that allow unequal variances, and related rows.

        Args:
            kind: By default "HC3", but "HC1" with absorbed effects, instruments, several cluster
                variables, `rlm` or `rq`. "HAC" is Newey and West's, for errors related over time.
            cluster: A column's name or a vector, or a list of several to cluster in each way.
            time: For "HAC", each row's number or date. By default the rows are in order.
            unit: For "HAC" on a panel, relates only the rows of one unit.
            lags: For "HAC", how many steps of time apart rows may be related.
        """
        return type(self)(
            self._robust_state(kind, Dependence(cluster, time, unit, lags)), self._training
        )

    def _robust_state(self, kind: str | None, dependence: Dependence) -> S:
        return replace(self._state, robust=self._robust_covariance(kind, dependence))

    def _with_bread(self, covariance: Covariance) -> Covariance:
        """Finish a sandwich. In least squares the bread is the identity."""
        return covariance

    def _robust_covariance(self, kind: str | None, dependence: Dependence) -> Covariance:
        training = self._rows_for("robust()")
        fit = self if training.rows.stream is None else self._without_rows()

        def vectors(rows: Rows) -> tuple[Floats, Floats]:
            return (fit if rows.batch is None else fit._on_chunk(rows))._scores()

        scores = RowScores(
            training.rows, self._solution, vectors, training.data.source.frame, self._absorbed
        )
        if kind is None:
            is_plain = not self._absorbs and len(cluster_variables(scores, dependence.cluster)) < 2
            kind = "HC3" if is_plain else "HC1"
        check_choice("kind", kind, ESTIMATORS)

        def estimator(own: RowScores, kind: str = kind) -> Covariance:
            return ESTIMATORS[kind](own, dependence)

        covariance = self._with_bread(estimator(scores))
        if self._absorbs and kind not in ("HC2", "HC3"):  # for margins
            covariance = replace(covariance, again=estimator)
        variances = by_name(self._design, self._solution, covariance.variances(self._loadings()))
        undefined = np.flatnonzero(np.isnan(variances) & ~np.isnan(self.coef))
        if len(undefined) and np.isfinite(covariance.scale):
            unit = "row" if dependence.cluster is None else "cluster"
            warn(
                f"{kind} errors are undefined for {listed([self.names[j] for j in undefined])}: "
                f"they rest on a single {unit}, whose leverage is 1, or on {unit}s whose "
                "residuals are next to nothing beside the others."
            )
        return covariance

    def _quartile_section(self, title: str, used: Callable[[Rows], Floats]) -> list[str | Table]:
        """Sum up the residuals that `used` gives, which it must copy, if the rows are at hand."""
        if not (self._has_rows_in_memory and self.df_resid):
            return []
        with on_callers_stream((rows := self._rows_for("summary()").rows).device):
            return quartile_section(title, used(rows))
