"""The lasso and the elastic net, and their cross-validated forms."""

from __future__ import annotations

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn import linear_model

from fastreg.penalised.plain.elastic import Net, choose_net, fit_net
from fastreg.sklearn.base import Adapter, fitting
from fastreg.sklearn.inputs import folds_of, read_alphas, read_y, routed


class _AtAlpha(Adapter):
    _honoured: ClassVar = {"alpha", "l1_ratio", "positive"}

    @fitting
    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Any:
        """Fit one response, or one for each column of y. The input is always checked."""
        with self._reading(X, y, sample_weight) as given:
            y, net = (
                read_y(self, given.X, y, several=True),
                Net(self.l1_ratio, self.positive, self.tol),
            )
            fits = [fit_net(given, each, self.alpha, net) for each in y.reshape(len(y), -1).T]
            coefs, gaps = np.array([fit[0] for fit in fits]), np.array([fit[1] for fit in fits])
            self._keep(given, coefs, y, is_flat=len(fits) == 1)
            gaps = gaps.astype(self.coef_.dtype)
            self.dual_gap_ = gaps[0] if len(fits) == 1 else gaps
            self.n_iter_ = 1 if len(fits) == 1 else [1] * len(fits)
        return self


class ElasticNet(_AtAlpha, linear_model.ElasticNet):
    """scikit-learn's `ElasticNet`: ‖y − Xb‖²/2n + alpha (l1_ratio ‖b‖₁ + (1 − l1_ratio) ‖b‖²/2)."""


class Lasso(_AtAlpha, linear_model.Lasso):
    """scikit-learn's `Lasso`: it minimises ‖y − Xb‖²/2n + alpha ‖b‖₁."""


class _OnFolds(Adapter):
    _honoured: ClassVar = {"alphas", "cv", "eps", "l1_ratio", "positive"}

    @fitting
    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Any:
        """Choose the penalty and fit. `params` are routed to the splitter."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=False)
            ratios = read_alphas(getattr(self, "l1_ratio", 1.0), "l1_ratio")
            if ratios.max() > 1:
                raise ValueError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio!r}.")
            nets = [Net(ratio, self.positive, self.tol) for ratio in ratios]
            is_count = isinstance(self.alphas, Integral)
            alphas = (
                (self.alphas, self.eps)
                if is_count
                else -np.sort(-read_alphas(self.alphas, "alphas"))
            )
            folds = folds_of(self.cv, given.X, y, routed(self, given.weights, params, "splitter"))
            chosen = choose_net(given, y, nets, alphas, folds)
            self._keep(given, chosen.coef[None], y, is_flat=True)
            self.alpha_, self.n_iter_ = chosen.alpha, 1
            self.dual_gap_ = self.coef_.dtype.type(chosen.gap)
            self.alphas_ = chosen.alphas if is_count and len(nets) > 1 else chosen.alphas[0]
            self.mse_path_ = np.squeeze(chosen.errors)
            if hasattr(self, "l1_ratio"):
                self.l1_ratio_ = chosen.net.l1_ratio
        return self


class ElasticNetCV(_OnFolds, linear_model.ElasticNetCV):
    """scikit-learn's `ElasticNetCV`: alpha and l1_ratio are chosen on folds."""


class LassoCV(_OnFolds, linear_model.LassoCV):
    """scikit-learn's `LassoCV`: alpha is chosen on folds."""
