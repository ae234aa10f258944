"""The M5 model tree."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from fastreg.data.parts import Floats
from fastreg.passes.screen import NotFiniteError
from fastreg.sklearn.inputs import explaining_gaps, read_X, read_y, threads_of
from fastreg.trees.api import model_tree
from fastreg.trees.result import ModelTreeFit


class ModelTreeRegressor(RegressorMixin, BaseEstimator):
    """A tree with a linear model in each leaf. The parameters are those of `fastreg.model_tree`.

    Attributes:
        model_: The fit, with its `summary()` and `plot()`. It holds no training rows.
        feature_importances_: Each column's share of the importance.
    """

    def __init__(
        self,
        *,
        prune: bool = True,
        smooth: bool = True,
        min_leaf: int = 4,
        max_depth: int | None = None,
        criterion: str = "balanced",
        extrapolation: float = 0.5,
        n_jobs: int | None = None,
    ) -> None:
        self.prune = prune
        self.smooth = smooth
        self.min_leaf = min_leaf
        self.max_depth = max_depth
        self.criterion = criterion
        self.extrapolation = extrapolation
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _named(self, X: Any) -> Any:
        """Give the columns of an array the names that they came with, for the tree's reports."""
        if isinstance(X, np.ndarray) and hasattr(self, "feature_names_in_"):
            return dict(zip(self.feature_names_in_, X.T, strict=True))
        return X

    def fit(self, X: Any, y: Any) -> Self:
        """Grow the tree. There is no `sample_weight`, as M5 counts rows rather than weights."""
        X = read_X(self, X, y, reset=True)
        y, options = read_y(self, X, y, several=False).astype(float, copy=False), self.get_params()
        threads = threads_of(options.pop("n_jobs"))
        with explaining_gaps(self, X):
            fit = model_tree(self._named(X), y, threads=threads, **options)
        self.model_ = ModelTreeFit(fit._state)
        return self

    @property
    def feature_importances_(self) -> Floats:
        check_is_fitted(self)
        return self.model_.importance.to_numpy()

    def predict(self, X: Any) -> Floats:
        """Predict each row of X."""
        check_is_fitted(self)
        X = read_X(self, X, reset=False)
        with explaining_gaps(self, X):
            if np.isnan(result := self.model_.predict(X)).any():
                raise NotFiniteError
        return result
