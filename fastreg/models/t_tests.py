"""Tests and intervals from coefficients and their standard errors, whatever their shape."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.arguments import check_level
from fastreg.data.parts import Floats
from fastreg.lazy import lazy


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
