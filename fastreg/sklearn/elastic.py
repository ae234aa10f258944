"""The lasso and the elastic net, and their cross-validated forms."""

from __future__ import annotations

from inspect import signature
from numbers import Integral
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn import linear_model

from fastreg.arguments import check_whole
from fastreg.core.training import check_moments
from fastreg.data.folds import Folds
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, warn
from fastreg.kernels.paths.coordinate import EXACT_TOL
from fastreg.passes.blas import matmul
from fastreg.passes.fold_moments import summarise_folds
from fastreg.penalised.column_path import ColumnPath
from fastreg.penalised.column_problem import ColumnData
from fastreg.penalised.gaussian_columns import GaussianProblem
from fastreg.penalised.gaussian_paths import count_cells, suits_summary
from fastreg.penalised.gram_path import SummaryProblem, fold_losses
from fastreg.penalised.losses import SQUARED
from fastreg.penalised.options import check_number
from fastreg.penalised.path_model import trace_with_folds
from fastreg.penalised.penalty import Settings
from fastreg.penalised.tuning import FoldLoss, Judge
from fastreg.progress import Progress
from fastreg.sklearn.base import Adapter, fitting, with_both_warnings
from fastreg.sklearn.inputs import (
    explaining_gaps,
    folds_of,
    read_alphas,
    read_X,
    read_y,
    result_dtype,
    routed,
)
from fastreg.sklearn.predictors import Predictors

USUAL_TOL = 1e-4  # scikit-learn's, which our own defaults exceed
_TIGHTEST_TOL = 1e-10
_LEAST_ALPHA = float(np.finfo(float).resolution)
_WIDEST_FOR_ONE = 300  # columns; on more, a single penalty does not repay the Gram matrix

_Problem = SummaryProblem | GaussianProblem


class Net(NamedTuple):
    """A penalty, apart from its strength."""

    l1_ratio: float
    positive: bool
    tol: float

    @property
    def path_tol(self) -> float | None:
        return None if self.tol >= USUAL_TOL else min(max(self.tol, _TIGHTEST_TOL), EXACT_TOL)

    def settings(self, width: int, lambdas: Floats) -> Settings:
        shape, tol = (float(self.l1_ratio), 1.0, np.ones(width)), self.path_tol
        return Settings(*shape, False, bool(self.positive), tol, lambdas, len(lambdas), None)


class NetFitter:
    """One response and any folds, read once, into a summary or by column."""

    def __init__(
        self, given: Predictors, y: Array, folds: Folds | None = None, n_alphas: int = 1
    ) -> None:
        self._given, self._rows, self._folds = given, given.rows(y), folds
        rows, width = self._rows, given.width
        is_repaid = (
            folds is not None or n_alphas > 1 or width <= max(_WIDEST_FOR_ONE, given.n_rows / 50)
        )
        self._columns = None
        if not (is_repaid and suits_summary(rows, width, count_cells(folds))):
            self._columns = ColumnData(rows, given.intercept)
        elif folds is None:
            self._moments = given.summarise(rows)[0]
        else:
            self._summaries = summarise_folds(rows, folds, given.intercept)
            self._moments = check_moments(given.design, self._summaries.total)

    def _problem(self, net: Net, alphas: Floats) -> _Problem:
        settings = net.settings(self._given.width, alphas)
        if self._columns is not None:
            return GaussianProblem(self._columns, settings)
        return SummaryProblem(self._moments, settings, self._given.intercept, lambda: self._rows)

    def trace(self, net: Net, alphas: Floats) -> tuple[Floats, Floats]:
        """Return the coefficients and their duality gap, at each of these falling alphas."""
        problem = self._problem(net, alphas)
        if isinstance(problem, SummaryProblem):
            standardised, violations = problem.solve(alphas, lambda _: None)
            coefs = problem.original(standardised)
        else:
            _, coefs, _, violations, _ = ColumnPath(problem).trace()
        _warn_of_violations(alphas, violations)
        pairs = zip(coefs, alphas, strict=True)
        return coefs, np.array([_duality_gap(problem, own[1:], alpha, net) for own, alpha in pairs])

    def fit(self, net: Net, alpha: float) -> tuple[Floats, float]:
        (coef,), (gap,) = self.trace(net, np.array([alpha], float))
        return coef, gap

    def null_scores(self, net: Net) -> Floats:
        return self._problem(net, np.ones(1)).residual_scores(np.zeros(self._given.width))[0]

    def held_out_errors(self, net: Net, alphas: Floats) -> Floats:
        """Return the mean squared errors, by alpha and fold."""
        rows, folds, settings = self._rows, self._folds, net.settings(self._given.width, alphas)
        assert folds is not None
        losses: list[FoldLoss]
        if self._columns is not None:
            path = ColumnPath(GaussianProblem(self._columns, settings))
            _, losses = trace_with_folds(path, rows, folds, Judge(SQUARED, "deviance", False))
        else:
            with Progress("Path", len(folds)) as progress:
                intercept = self._given.intercept
                losses = fold_losses(rows, self._summaries, settings, intercept, progress)
        if len(losses) < len(folds):
            raise ValueError("cv has a fold whose held-out rows all have zero weight; use others.")
        errors, _, violations = zip(*losses, strict=True)
        _warn_of_violations(alphas, np.max(violations, axis=0))
        return np.column_stack(errors)


def _duality_gap(problem: _Problem, slopes: Floats, alpha: float, net: Net) -> float:
    """Bound how far the objective is above its least, by the residuals scaled to be feasible."""
    l1, l2, positive = alpha * net.l1_ratio, alpha * (1 - net.l1_ratio), net.positive
    scores, mean_sq = problem.residual_scores(slopes)
    scores -= l2 * slopes
    if not l1:
        left = np.where(positive & (slopes == 0), scores.clip(0.0), scores)
        return float(matmul(left, left) / (2 * l2 or 1.0))
    largest = float((scores if positive else abs(scores)).max())
    scale = l1 / max(largest, l1)
    squares = mean_sq + l2 * matmul(slopes, slopes)
    gap = squares * (1 - scale) ** 2 / 2 + l1 * abs(slopes).sum() - scale * matmul(slopes, scores)
    return max(float(gap), 0.0)


def _warn_of_violations(alphas: Floats, violations: Floats) -> None:
    if not (reached := violations <= 1).all():
        warn(
            f"The fit missed its tolerance at alpha={alphas[reached.argmin()]:.4g}. Use a larger "
            "alpha, or remove columns that are nearly dependent.",
            ConvergenceWarning,
        )


def _grid(scores: Floats, net: Net, count: int, ratio: float) -> Floats:
    if not net.l1_ratio:
        raise ValueError("No grid starts where l1_ratio=0 leaves every slope zero; pass alphas=.")
    largest = (scores if net.positive else abs(scores)).max() / net.l1_ratio
    if largest <= _LEAST_ALPHA:
        return np.full(count, _LEAST_ALPHA)
    return -np.sort(-np.geomspace(largest, largest * ratio, count))


def _read_grid(alphas: Any, n_alphas: Any) -> tuple[Floats | None, int]:
    """Return any given alphas, falling, and their number. Text marks a parameter that is unset."""
    if alphas is None or isinstance(alphas, str):
        alphas = n_alphas if isinstance(n_alphas, Integral) else 100
    if isinstance(alphas, Integral):
        return None, check_whole("alphas", alphas, 1)
    return (falling := -np.sort(-read_alphas(alphas, "alphas"))), len(falling)


def _path_like(namesake: Any) -> Any:
    """Leave to the namesake several targets, given products, and a path that is to stop early."""
    parameters = signature(namesake)

    def path(*arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        (bound := parameters.bind(*arguments, **keywords)).apply_defaults()
        given, more = SimpleNamespace(**bound.arguments), bound.arguments["params"]
        is_plain = np.ndim(given.y) == 1 and given.Xy is None and np.ndim(given.precompute) == 0
        is_plain &= more.keys() <= {"max_iter", "random_state", "selection", "tol"}
        if not is_plain or more.get("max_iter", 1000) < 1000:
            return namesake(*arguments, **keywords)
        ratio = check_number("l1_ratio", getattr(given, "l1_ratio", 1.0), 0, 1, closed=True)
        net = Net(ratio, given.positive, more.get("tol", USUAL_TOL))
        alphas, count = _read_grid(given.alphas, getattr(given, "n_alphas", None))
        X = read_X(reader := Lasso(), given.X, given.y, reset=True)
        with explaining_gaps(None, X), with_both_warnings():
            y = read_y(reader, X, given.y, several=False)
            fitter = NetFitter(Predictors(X, None, False), y, n_alphas=count)
            if alphas is None:
                alphas = _grid(
                    fitter.null_scores(net), net, count, check_number("eps", given.eps, 0, np.inf)
                )
            coefs, gaps = fitter.trace(net, alphas)
        dtype = result_dtype(X)
        found = alphas, coefs[:, 1:].T.astype(dtype), gaps.astype(dtype), [1] * count
        return found[: 3 + bool(given.return_n_iter)]

    vars(path).update(__signature__=parameters)
    path.__name__ = path.__qualname__ = namesake.__name__
    path.__doc__ = f"scikit-learn's `{namesake.__name__}`: alphas, coefficients and duality gaps."
    return path


lasso_path, enet_path = _path_like(linear_model.lasso_path), _path_like(linear_model.enet_path)


class _AtAlpha(Adapter):
    _honoured: ClassVar = {"alpha", "l1_ratio", "positive"}

    @fitting
    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Any:
        """Fit one response, or one for each column of y. The input is always checked."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=True)
            net = Net(self.l1_ratio, self.positive, self.tol)
            fits = [NetFitter(given, each).fit(net, self.alpha) for each in y.reshape(len(y), -1).T]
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
    _honoured: ClassVar = {"alphas", "n_alphas", "cv", "eps", "l1_ratio", "positive"}

    @fitting
    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Any:
        """Choose the penalty and fit. `params` are routed to the splitter."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=False)
            ratios = read_alphas(getattr(self, "l1_ratio", 1.0), "l1_ratio")
            if ratios.max() > 1:
                raise ValueError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio!r}.")
            nets = [Net(ratio, self.positive, self.tol) for ratio in ratios]
            alphas, count = _read_grid(self.alphas, getattr(self, "n_alphas", None))
            folds = folds_of(self.cv, given.X, y, routed(self, given.weights, params, "splitter"))
            fitter = NetFitter(given, y, folds)
            if alphas is None:
                scores = fitter.null_scores(nets[0])
                grids = np.array([_grid(scores, net, count, self.eps) for net in nets])
            else:
                grids = np.tile(alphas, (len(nets), 1))
            errors = np.array(list(map(fitter.held_out_errors, nets, grids)))
            best = np.unravel_index(errors.mean(axis=2).argmin(), grids.shape)
            self.alpha_, self.n_iter_ = float(grids[best]), 1
            coef, gap = fitter.fit(nets[best[0]], self.alpha_)
            self._keep(given, coef[None], y, is_flat=True)
            self.dual_gap_ = self.coef_.dtype.type(gap)
            self.alphas_ = grids if alphas is None and len(nets) > 1 else grids[0]
            self.mse_path_ = np.squeeze(errors)
            if hasattr(self, "l1_ratio"):
                self.l1_ratio_ = nets[best[0]].l1_ratio
        return self


class ElasticNetCV(_OnFolds, linear_model.ElasticNetCV):
    """scikit-learn's `ElasticNetCV`: alpha and l1_ratio are chosen on folds."""


class LassoCV(_OnFolds, linear_model.LassoCV):
    """scikit-learn's `LassoCV`: alpha is chosen on folds."""
