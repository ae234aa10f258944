"""Logistic regression, at one penalty or at the best on folds."""

from __future__ import annotations

import copy
import inspect
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.multiclass import type_of_target

from fastreg.data.parts import Array, Floats
from fastreg.exceptions import warn
from fastreg.sklearn.base import Classifier, best_classes, fitting
from fastreg.sklearn.elastic import Net
from fastreg.sklearn.generalised import fit_classes, fit_path
from fastreg.sklearn.inputs import read_alphas, read_classes, result_dtype, routed
from fastreg.sklearn.predictors import Predictors

_UNSET = "deprecated"  # scikit-learn's default for a parameter on its way out
_HAS_RATIOS = "multi_class" not in linear_model.LogisticRegression().get_params()  # from 1.8


class _Logistic(Classifier):
    _honoured: ClassVar = {"class_weight", "intercept_scaling", "multi_class", "penalty"}
    solver: str
    tol: float

    def _needs_namesake(self, y: Any) -> bool:
        """scikit-learn 1.7 may also fit each class against the rest."""
        if getattr(self, "multi_class", _UNSET) != _UNSET:
            return True
        is_by_class = (
            not _HAS_RATIOS and self.solver == "liblinear" and type_of_target(y) == "multiclass"
        )
        return is_by_class or super()._needs_namesake(y)

    def _open(self, given: Predictors, y: Any) -> tuple[Predictors, Array]:
        """Set `classes_`, and return the columns and weights of the fit, with each row's class."""
        classes, codes = read_classes(self, given.X, y)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]}; at least two are needed.")
        if self.solver == "liblinear" and len(classes) > 2:
            raise ValueError(
                "The 'liblinear' solver does not support multiclass classification. Use "
                "another, for the multinomial model, or a OneVsRestClassifier."
            )
        self.classes_, given = classes, self._weighted(given, classes, codes, by_weight=True)
        if not self._penalised_constant:
            return given, codes
        column = np.full((given.n_rows, 1), self._penalised_constant)
        X = (
            sparse.hstack([column, given.X], "csr")
            if given.is_sparse
            else np.hstack([column, given.matrix()])
        )
        return Predictors(X, given.weights, False, given.threads), codes

    @property
    def _penalised_constant(self) -> float:
        """The value of the column that liblinear has in place of an intercept, or 0."""
        scaling = getattr(self, "intercept_scaling", 1.0)
        return (1.0 if scaling == _UNSET else scaling) * (
            self.fit_intercept and self.solver == "liblinear"
        )

    def _as_given(self, coefs: Floats) -> Floats:
        if not self._penalised_constant:
            return coefs
        return np.concatenate([coefs[..., 1:2] * self._penalised_constant, coefs[..., 2:]], axis=-1)

    def _solve(
        self, given: Predictors, codes: Array, alpha: float, l1_ratio: float
    ) -> tuple[Floats, int]:
        lam, net = alpha / given.total_weight, Net(l1_ratio, False, self.tol)
        coefs, n_steps, *_ = fit_classes(given, codes, len(self.classes_), lam, net)
        return self._as_given(coefs), n_steps

    def _set(self, coefs: Floats, dtype: Any) -> None:
        self.coef_, self.intercept_ = coefs[:, 1:].astype(dtype), coefs[:, 0].astype(dtype)

    def set_callbacks(self, *callbacks: Any) -> Self:
        """Refuse any callback."""
        if callbacks:
            raise ValueError("fastreg cannot honour callbacks; use scikit-learn's own estimator.")
        return self


class LogisticRegression(_Logistic, linear_model.LogisticRegression):
    """scikit-learn's `LogisticRegression`: penalised by default; binary or multinomial."""

    _honoured: ClassVar = _Logistic._honoured | {"C", "alpha", "l1_ratio"}

    def _penalty(self) -> tuple[float, float]:
        """Return the strength, beside the summed loss, and the share that is L1."""
        alpha, penalty = getattr(self, "alpha", 1.0), getattr(self, "penalty", _UNSET)
        if (inverse := getattr(self, "C", _UNSET)) != _UNSET:
            if alpha != 1.0:
                raise ValueError("alpha and C both set the penalty; pass only one of them.")
            alpha = 1 / float(inverse)
        if penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("penalty='elasticnet' needs an l1_ratio from 0 to 1.")
        ratio = {"l1": 1.0, "l2": 0.0}.get(penalty, self.l1_ratio or 0.0)
        if penalty is None and alpha != 1.0:
            warn("Setting penalty=None will ignore the C and l1_ratio parameters.")
        if self.l1_ratio and (penalty is None or ratio != self.l1_ratio):
            warn(
                "Inconsistent values: the l1_ratio parameter is only used when penalty is "
                f"'elasticnet', but penalty={penalty!r}."
            )
        return 0.0 if penalty is None else alpha, ratio

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classes in y, which may be numbers or text."""
        with self._reading(X, y, sample_weight) as given:
            coefs, n_steps = self._solve(*self._open(given, y), *self._penalty())
            self._set(coefs, result_dtype(given.X))
            self.n_iter_, self.solver_ = np.array([n_steps], np.int32), "fastreg"
        return self


class LogisticRegressionCV(_Logistic, linear_model.LogisticRegressionCV):
    """scikit-learn's `LogisticRegressionCV`: C and l1_ratio are chosen on folds."""

    _honoured: ClassVar = _Logistic._honoured | {"Cs", "cv", "l1_ratios", "refit", "scoring"}
    _honoured |= {"use_legacy_attributes"}

    def _ratios(self) -> tuple[Floats, bool]:
        """Return the shares of the penalty that are L1, and whether they have an axis."""
        penalty = getattr(self, "penalty", _UNSET)
        are_given = not (self.l1_ratios is None or isinstance(self.l1_ratios, str))
        if penalty == "elasticnet" and not are_given:
            raise ValueError("penalty='elasticnet' needs l1_ratios from 0 to 1.")
        if are_given and penalty in ("l1", "l2"):
            warn(f"l1_ratios parameter is only used when penalty is 'elasticnet', not {penalty!r}.")
        if penalty in ("l1", "l2") or not are_given:
            return np.array([float(penalty == "l1")]), False
        if (ratios := read_alphas(self.l1_ratios, "l1_ratios")).max() > 1:
            raise ValueError(f"l1_ratios must be from 0 to 1, not {self.l1_ratios!r}.")
        return ratios, True

    def _path(self, given: Predictors, codes: Array, l1_ratio: float) -> Floats:
        """Return the coefficients by C and class."""
        alphas, places = np.unique(1 / self.Cs_, return_inverse=True)
        if not np.bincount(codes, given.weights).all():  # which no path allows
            return np.array([self._solve(given, codes, 1 / C, l1_ratio)[0] for C in self.Cs_])
        family = {"family": "binomial" if len(self.classes_) == 2 else "multinomial"}
        lambdas, net = alphas[::-1] / given.total_weight, Net(l1_ratio, False, self.tol)
        return self._as_given(fit_path(given, codes, family, lambdas, net)[::-1][places])

    def _scores(self, paths: Floats, X: Any, codes: Array, metadata: dict[str, Any]) -> list[float]:
        scores, model = [], LogisticRegression()
        model.classes_ = self.classes_
        X = X if sparse.issparse(X) else np.asarray(X)
        for coefs in paths:
            model._set(coefs, float)
            if self.scoring in (None, "warn", "accuracy") and metadata.keys() <= {"sample_weight"}:
                is_right = best_classes(model.decision_function(X)) == codes
                scores.append(float(np.average(is_right, weights=metadata.get("sample_weight"))))
            else:
                scores.append(self._scorer()(model, X, self.classes_[codes], **metadata))
        return scores

    def _scorer(self) -> Any:
        """From scikit-learn 1.8 a metric is told of all the classes, since a fold may lack some."""
        scorer = get_scorer("accuracy" if self.scoring in (None, "warn") else self.scoring)
        if _HAS_RATIOS and hasattr(scorer, "_score_func"):
            known = inspect.signature(scorer._score_func).parameters
            told = {"labels": self.classes_} if "labels" in known else {}
            if told and "pos_label" in known and len(self.classes_) == 2:
                told["pos_label"] = self.classes_[1]
            scorer = copy.copy(scorer)
            scorer._kwargs = told | scorer._kwargs
        return scorer

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty and fit. `params` are routed to the splitter and the scorer."""
        with self._reading(X, y, sample_weight) as plain:
            (given, codes), (ratios, has_axis) = self._open(plain, y), self._ratios()
            is_count = isinstance(self.Cs, Integral)
            self.Cs_ = (
                np.logspace(-4, 4, self.Cs)
                if is_count
                else read_alphas(self.Cs, "Cs", allows_zero=False)
            )
            to_splitter, to_scorer = (
                routed(self, plain.weights, params, to) for to in ("splitter", "scorer")
            )
            by_fold, scored, rows = [], [], np.arange(len(codes))
            for train, test in check_cv(self.cv, codes, classifier=True).split(
                plain.X, codes, **to_splitter
            ):
                weights = given.all_weights * np.bincount(rows[train], minlength=len(rows))
                fold = Predictors(given.X, weights, given.intercept, given.threads)
                by_fold.append([self._path(fold, codes, ratio) for ratio in ratios])
                metadata = {
                    k: _safe_indexing(v, test) if np.shape(v)[:1] == rows.shape else v
                    for k, v in to_scorer.items()
                }
                held_out = _safe_indexing(plain.X, test), codes[test], metadata
                scored.append([self._scores(path, *held_out) for path in by_fold[-1]])
            paths, scores = np.array(by_fold), np.array(scored)  # by fold, ratio and C
            each = np.array(
                [_best(own) for own in ([scores.sum(axis=0)] if self.refit else scores)]
            )
            ratio, C = float(ratios[each[:, 0]].mean()), float(self.Cs_[each[:, 1]].mean())
            coefs = (
                self._solve(given, codes, 1 / C, ratio)[0]
                if self.refit
                else paths[range(len(paths)), *each.T].mean(axis=0)
            )
            self._set(coefs, result_dtype(plain.X))
            self._describe(
                np.roll(paths, -1, axis=-1)[..., : plain.width + plain.intercept],
                scores,
                C,
                ratio,
                ratios,
                has_axis,
            )
        return self

    def _describe(
        self: Any,
        paths: Floats,
        scores: Floats,
        C: float,
        ratio: float,
        ratios: Floats,
        has_axis: bool,
    ) -> None:
        """Set the attributes of the search, in the form that scikit-learn's settings ask for."""
        is_unset = not has_axis and (
            not _HAS_RATIOS or self.l1_ratios is None or self.l1_ratios == "warn"
        )
        self.l1_ratios_ = np.array([None]) if is_unset else ratios
        self.C_, self.l1_ratio_, self.coefs_paths_, self.scores_ = C, ratio, paths, scores
        self.n_iter_ = np.ones(scores.shape, np.int32)
        if getattr(self, "use_legacy_attributes", True) not in (True, "warn"):
            return
        labels = self.classes_[-paths.shape[3] :]
        paths, scores = (own.swapaxes(1, 2) if has_axis else own[:, 0] for own in (paths, scores))
        self.C_, self.n_iter_ = np.full(len(labels), C), np.ones((1, *scores.shape), np.int32)
        self.l1_ratio_ = np.full(
            len(labels), None if is_unset and (self.refit or not _HAS_RATIOS) else ratio
        )
        self.coefs_paths_ = {label: paths[..., k, :] for k, label in enumerate(labels)}
        self.scores_ = dict.fromkeys(labels, scores)


def _best(scores: Floats) -> tuple[Any, ...]:
    """Return the places of the best ratio and C. Ties go as they do in scikit-learn."""
    if _HAS_RATIOS:
        return np.unravel_index(scores.T.argmax(), scores.T.shape)[::-1]
    return np.unravel_index(scores.argmax(), scores.shape)
