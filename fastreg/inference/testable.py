"""What can be asked of any fit that has a covariance: hypotheses, tests of terms, and margins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

from numpy.typing import ArrayLike

from fastreg.annotations import TableLike, VectorLike
from fastreg.arguments import check_choice, check_level
from fastreg.core.fit import Fit
from fastreg.core.records import TestResult, table
from fastreg.core.training import Data
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.inference import hypotheses
from fastreg.inference.covariance import judge_falls
from fastreg.inference.margins import Margins, Population
from fastreg.inference.parameters import Parameters
from fastreg.inference.schema import InferentialState
from fastreg.inference.term_tests import Refit, by_wald, judge_terms

if TYPE_CHECKING:
    import pandas as pd

S = TypeVar("S", bound=InferentialState)


class TestableFit(Fit[S]):
    """A model provides `_parameters`, and the next two members unless it tests only by Wald."""

    __test__ = False  # for pytest

    @property
    def _parameters(self) -> Parameters:
        raise NotImplementedError

    def _sequential_table(self) -> pd.DataFrame:
        raise NotImplementedError

    def _restricted_refit(self) -> Refit:
        raise NotImplementedError

    @property
    def _tests_by_wald(self) -> bool:
        return self._state.robust is not None

    def _as_given(self, rows: Rows, data: Data) -> Rows:
        """Return some of the fit's own rows with the columns that a prediction would read."""
        return rows

    def _effect_variances(self, sums: Floats) -> Floats:
        """Return the covariance of some combinations of the absorbed effects, given β."""
        raise NotImplementedError

    def _robust_effect_variances(self, sums: Floats, combinations: Floats) -> Floats:
        """Return what they add to a sandwich, for functions that also have these gradients in β."""
        raise NotImplementedError

    def _table_of_terms(self, kind: int) -> pd.DataFrame:
        parameters, refit = (
            self._parameters,
            None if self._tests_by_wald else self._restricted_refit(),
        )
        tests = judge_terms(parameters, kind, range(len(self.terms)), refit)
        if refit is None:
            return table({"df": tests.df, **by_wald(parameters, tests)}, self.terms)
        statistic, pvalue = judge_falls(parameters.covariance, tests.fall, tests.df)
        columns = {"df": tests.df, "deviance": tests.fall, "statistic": statistic, "pvalue": pvalue}
        return table(columns, self.terms)

    def anova(self, type: Literal[1, 2, 3] | None = None) -> pd.DataFrame:
        """Test each term, by the sum of squares or the deviance that it removes.

        Args:
            type: 1, the default, tests a term given those before it. 2 tests it given all that do
                not contain it, and 3 given all others, under sum-to-zero contrasts. A robust or
                instrumented fit has Wald's tests, by default of type 2.
        """
        kind = 1 + self._tests_by_wald if type is None else type
        if isinstance(kind, bool) or kind not in (1, 2, 3):
            raise ValueError(f"type must be 1, 2 or 3, not {type!r}.")
        if kind == 1 and self._tests_by_wald:
            raise ValueError("This fit's tests are Wald's, which are of type 2 or 3.")
        return self._sequential_table() if kind == 1 else self._table_of_terms(kind)

    def wald(self, *hypothesis: str | ArrayLike, value: ArrayLike | None = None) -> TestResult:
        """Test hypotheses together, by F where the fit's own tests are t, and otherwise by χ².

        Args:
            hypothesis: Linear equations in the coefficients, such as "2*a + b = 1"; a term, whose
                coefficients are all zero; a variable, which stands for all its terms if it is not
                one itself; or a matrix with a column for each row of `tidy()`.
            value: What a matrix times the coefficients equals, by default zero.
        """
        absorbed = self._absorbed.factors.names if self._absorbed else ()
        return hypotheses.wald(self._parameters, hypothesis, value, absorbed)

    def contrast(
        self, *combination: str | ArrayLike, level: float = 0.95, exponentiate: bool = False
    ) -> pd.DataFrame:
        """Estimate linear combinations of the coefficients, such as "a - b", or a matrix's rows."""
        return hypotheses.contrast(self._parameters, combination, level, exponentiate)

    def marginal_effects(
        self,
        variables: str | Sequence[str] | None = None,
        data: TableLike | None = None,
        by: VectorLike | None = None,
        *,
        level: float = 0.95,
        weights: VectorLike | None = None,
        offset: VectorLike | None = None,
        absorb: TableLike | None = None,
    ) -> pd.DataFrame:
        """Return each number's average slope, and each level's average difference from the first.

        They are on the scale of the response, through every term that reads the variable.

        Args:
            variables: Columns of the data; by default all that the terms read.
            data: Rows to average over, in place of the fit's own with its weights.
            by: A column's name or a vector, to average within each of its groups.
            weights, offset, absorb: Those of the rows of `data`.
        """
        check_level(level)
        return Margins(Population(self, data, by, weights, offset, absorb)).effects(
            variables, level
        )

    def marginal_means(
        self,
        factor: str,
        over: Literal["rows", "grid"] = "rows",
        pairwise: bool = False,
        *,
        at: ArrayLike | None = None,
        data: TableLike | None = None,
        by: VectorLike | None = None,
        level: float = 0.95,
        exponentiate: bool = False,
        weights: VectorLike | None = None,
        offset: VectorLike | None = None,
        absorb: TableLike | None = None,
    ) -> pd.DataFrame:
        """Return the average prediction, were every row at each level of a factor.

        Args:
            over: "rows" averages the response's mean over the rows. "grid" averages the linear
                predictor over other factors' levels, equally, with numbers at their means.
            pairwise: Gives each later mean less each earlier one, with Tukey's tests and limits.
            at: Some of the levels, or the values of a numeric variable.
            by: Groups of rows, as for `marginal_effects`. On a grid, a factor to set to each level.
            exponentiate: Makes pairs into ratios: of the means, or on a logit's grid of the odds.
                Means of a logarithm are turned back too.
            data, weights, offset, absorb: As for `marginal_effects`.
        """
        check_choice("over", over, ("rows", "grid"))
        check_level(level)
        margins = Margins(Population(self, data, by, weights, offset, absorb))
        return margins.means(factor, at, over == "grid", pairwise, level, exponentiate)
