"""What the adapters share. Each also derives from its namesake, whose parameters it inherits."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from numbers import Integral
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from sklearn import exceptions, get_config
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import validate_parameter_constraints
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted

from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, diverting_warnings, warn
from fastreg.passes.blas import matmul
from fastreg.passes.screen import NotFiniteError
from fastreg.sklearn.inputs import explaining_gaps, read_weights, read_X, result_dtype, threads_of
from fastreg.sklearn.predictors import Predictors

Method = TypeVar("Method", bound=Callable[..., Any])

# These choose how the optimum is reached, and not which it is.
_OF_METHOD = {"copy_X", "dual", "gcv_mode", "max_iter", "precompute", "random_state"}
_OF_METHOD |= {"selection", "solver", "solver_options", "warm_start"}
_COMMON = {"fit_intercept", "n_jobs", "tol", "verbose"}
_FEW_VALUES = 2**17  # for which threads do not pay
_RIDGE_MAX_ITER = 1000  # the least that its default of None stands for


class AdapterConvergenceWarning(ConvergenceWarning, exceptions.ConvergenceWarning):
    """Filters for fastreg's warning, and for scikit-learn's, both match this."""


@contextmanager
def with_both_warnings() -> Iterator[None]:
    with diverting_warnings() as caught:
        yield
    for each in caught:
        is_short = isinstance(each, ConvergenceWarning)
        warn(str(each), AdapterConvergenceWarning if is_short else type(each))


def fitting(fit: Method) -> Method:
    """Check the parameters, and leave to the namesake a model that only its own solver defines."""

    @wraps(fit)
    def checked(self: Any, *data: Any, **options: Any) -> Any:
        self._check_parameters()
        if self._needs_namesake(data[1] if len(data) > 1 else options.get("y")):
            vars(self).pop("solver_", None)
            return super(Adapter, self).fit(*data, **options)
        with with_both_warnings():
            fit(self, *data, **options)
        return self

    return cast(Method, checked)


class Adapter:
    _honoured: ClassVar[set[str]]  # its own parameters, beside the common ones
    _unknown: ClassVar[set[str]]  # those that a newer scikit-learn has added
    _defaults: ClassVar[dict[str, Any]]
    coef_: Any
    intercept_: Any
    fit_intercept: bool

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}.") and issubclass(cls, BaseEstimator):
            _, *parameters = signature(cls.__init__).parameters.values()
            cls._defaults = {each.name: each.default for each in parameters}
            cls._unknown = cls._defaults.keys() - _OF_METHOD - _COMMON - cls._honoured

    def _check_parameters(self: Any) -> None:
        """Only those that were set are checked: on small data, checking all outlasts the fit."""
        values = ((name, getattr(self, name), usual) for name, usual in self._defaults.items())
        changed = {name: value for name, value, usual in values if value is not usual}
        if not get_config()["skip_parameter_validation"]:
            validate_parameter_constraints(
                self._parameter_constraints, changed, type(self).__name__
            )
        for name in self._unknown & changed.keys():
            if not np.array_equal(changed[name], usual := self._defaults[name]):
                raise ValueError(f"fastreg cannot honour {name}=; leave it as {usual!r}.")

    def _needs_namesake(self, y: Any) -> bool:
        """Say whether the fit is to stop early, or to trust a Gram matrix that the user gave."""
        if not isinstance(getattr(self, "precompute", False), bool | np.bool_ | str):
            return True
        limit = getattr(self, "max_iter", None)
        return isinstance(limit, Integral) and limit < (
            self._defaults["max_iter"] or _RIDGE_MAX_ITER
        )

    @property
    def _threads(self) -> int | None:
        return threads_of(getattr(self, "n_jobs", None))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.array_api_support, tags.input_tags.sparse = False, True
        return tags

    @contextmanager
    def _reading(self: Any, X: Any, y: Any, sample_weight: Any) -> Iterator[Predictors]:
        """Check X and the weights, and explain any gap in X that the work meets."""
        started, X = time.perf_counter(), read_X(self, X, y, reset=True)
        weights = read_weights(X, sample_weight)
        with explaining_gaps(self, X):
            yield Predictors(X, weights, self.fit_intercept, self._threads)
        if getattr(self, "verbose", 0):
            seconds = time.perf_counter() - started
            print(f"{type(self).__name__}: fitted X of shape {X.shape} in {seconds:.3g} s")

    def _keep(self, given: Predictors, coefs: Floats, y: Array, *, is_flat: bool) -> None:
        """Set `coef_`, as one vector if `is_flat`, and `intercept_` in the shape of a row of y."""
        dtype = result_dtype(given.X)
        slopes, constants = coefs[:, 1:].astype(dtype), coefs[:, 0].astype(dtype)
        self.coef_ = slopes[0] if is_flat else slopes
        self.intercept_ = (
            (constants[0] if y.ndim == 1 else constants) if self.fit_intercept else 0.0
        )

    def _linear(self, X: Any) -> Array:
        """Return X times the coefficients, plus the intercept."""
        if not hasattr(self, "coef_"):
            check_is_fitted(self, "coef_")
        X, slopes = read_X(self, X, reset=False), self.coef_
        if not isinstance(slopes, np.ndarray):  # after sparsify()
            slopes = slopes.toarray()
        with explaining_gaps(self, X):
            is_sparse = hasattr(X, "nnz")
            if is_sparse or (isinstance(X, np.ndarray) and X.size < _FEW_VALUES):
                if not np.isfinite(X.data if is_sparse else X).all():
                    raise NotFiniteError
                return (X @ slopes.T if is_sparse else matmul(X, slopes.T)) + self.intercept_
            matrix = np.atleast_2d(slopes)
            coefs = np.column_stack([np.broadcast_to(self.intercept_, len(matrix)), matrix])
            result = Predictors(X, None, True, self._threads).combine(coefs)
        result = result[:, 0] if slopes.ndim == 1 else result
        return result.astype(np.result_type(result_dtype(X), slopes), copy=False)

    def predict(self, X: Any) -> Array:
        """Predict each row of X."""
        return self._linear(X)


class Classifier(Adapter):
    classes_: Array
    class_weight: Any

    def _weighted(
        self, given: Predictors, classes: Array, codes: Array, *, by_weight: bool
    ) -> Predictors:
        """Add the class weights. "balanced" counts rows, or else goes `by_weight`."""
        if self.class_weight is None:
            return given
        totals = np.bincount(codes, given.weights if by_weight else None)
        with np.errstate(divide="ignore"):
            by_class = compute_class_weight(
                self.class_weight, classes=classes, y=classes, sample_weight=totals
            )
        weights = given.all_weights * np.where(totals > 0, by_class, 0.0)[codes]
        if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
            raise ValueError("class_weight must be finite, not negative, and not all zero.")
        return Predictors(given.X, weights, given.intercept, given.threads)

    def decision_function(self, X: Any) -> Array:
        """Return the score of the second class, or one for each of three or more."""
        scores = self._linear(X)
        return scores[:, 0] if scores.shape[1:] == (1,) else scores

    def predict(self, X: Any) -> Array:
        """Return the class of each row that has the highest score."""
        places = best_classes(self.decision_function(X))  # which says if there is no fit yet
        return self.classes_[places]


def best_classes(scores: Array) -> Array:
    return (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
