"""Coefficients with standard errors, tests, intervals and predictions, from a solution."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.data.design import Design
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.exceptions import RankWarning, warn
from fastreg.lazy import lazy
from fastreg.models.diagnosable import Diagnosable
from fastreg.models.fit import Fit
from fastreg.models.steppable import Steppable
from fastreg.models.training import Data, check_choice
from fastreg.passes.rowwise import evaluate
from fastreg.solvers.covariance import Covariance
from fastreg.solvers.sandwich import KINDS, sandwich
from fastreg.solvers.solution import Solution

if TYPE_CHECKING:
    import pandas as pd

_MOST_NAMED = 20


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def table(columns: dict[str, Any], index: Sequence[str] | None = None) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(columns, index=None if index is None else list(index))


def f_tail(statistic: Any, df: Any, df_resid: Any) -> Any:
    from scipy.special import fdtrc

    return fdtrc(df, df_resid, statistic)


def by_name(design: Design, solution: Solution, by_position: Floats) -> Floats:
    """Line values up with the design's names, with NaN for an aliased column."""
    return np.where(solution.kept, by_position, np.nan)[not design.intercept :]


def warn_of_aliases(design: Design, solution: Solution, nobs: int) -> None:
    aliased = np.flatnonzero(~solution.kept[not design.intercept :])
    if len(aliased):
        cause = "constant, empty or a combination of earlier columns"
        if len(solution.effects) == nobs:
            cause += f", as there are only {nobs:,} rows"
        names = listed([design.names[j] for j in aliased])
        warn(f"No coefficient for {names}: each is {cause}.", RankWarning)


class InferentialFit(Diagnosable, Steppable, Fit):
    """Subclasses provide `coef`, `_solution` and `_covariance`."""

    coef: Floats
    _solution: Solution
    _covariance: Covariance

    @property
    def rank(self) -> int:
        """The number of columns that have a coefficient."""
        return len(self._solution.effects)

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

    @lazy
    def statistic(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.stderr

    @lazy
    def pvalue(self) -> Floats:
        from scipy.special import stdtr

        return 2 * stdtr(self._covariance.df, -abs(self.statistic))

    def _critical_value(self, level: float) -> float:
        from scipy.special import stdtrit

        if not isinstance(level, Real) or not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
        return -float(stdtrit(self._covariance.df, (1 - level) / 2))

    def conf_int(self, level: float = 0.95) -> Floats:
        """Return the lower and upper limit for each coefficient."""
        margin = self._critical_value(level) * self.stderr
        return np.column_stack([self.coef - margin, self.coef + margin])

    def tidy(self, level: float = 0.95) -> pd.DataFrame:
        """Return the coefficients with their errors, tests and intervals, by name."""
        lower, upper = self.conf_int(level).T
        tests = {"stderr": self.stderr, "statistic": self.statistic, "pvalue": self.pvalue}
        return table({"estimate": self.coef, **tests, "lower": lower, "upper": upper}, self.names)

    def _linear_predictor(self, rows: Rows, new: Data | None = None) -> Floats:
        """Return the predictor with its offset. `new` is the data if the fit has not seen it."""
        solution = self._solution
        direction = -solution.residual_direction
        direction[0] += solution.shift[-1]
        direction[-1] = 0.0
        checks_aliases = new is not None and solution.alias_direction.any()
        directions = [direction, solution.alias_direction][: 1 + checks_aliases]
        result, *strays = evaluate(rows, solution.shift, np.array(directions))
        with np.errstate(invalid="ignore", over="ignore"):
            if rows.offset is not None:
                result += take(rows.offset, 0, rows.n_rows)
            if new is not None and not np.isfinite(result.sum()):
                new.screen()
        if strays and (n_strays := np.count_nonzero(abs(strays[0]) > 1)):
            names = listed([self.names[j] for j in np.flatnonzero(np.isnan(self.coef))])
            warn(
                f"{n_strays:,} of the new rows do not repeat the dependence that left {names} "
                "without a coefficient, so the data says nothing about them. Their predictions "
                "take those coefficients as zero.",
                RankWarning,
            )
        return result

    def _robust_covariance(self, kind: str, cluster: Any, residuals: Floats) -> Covariance:
        check_choice("kind", kind, KINDS)
        training = self._rows_for("robust()")
        weights = training.weights()
        clusters = None if cluster is None else training.clusters(cluster, weights > 0)
        residuals = np.where(weights > 0, residuals, 0.0)
        covariance = sandwich(training.rows, self._solution, weights, residuals, kind, clusters)
        if covariance.undefined is not None:
            variances = by_name(
                self._design, self._solution, covariance.variances(self._loadings())
            )
            undefined = np.flatnonzero(np.isnan(variances) & ~np.isnan(self.coef))
            warn(
                f"{kind} errors are undefined for {listed([self.names[j] for j in undefined])}: "
                f"they rest on a single {'row' if cluster is None else 'cluster'}, whose leverage "
                'is 1. kind="HC1" does not use leverage.'
            )
        return covariance
