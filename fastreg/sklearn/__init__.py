"""All of `sklearn.linear_model`, solved by fastreg where it has the model, and a model tree."""

try:
    from sklearn import linear_model as _theirs
except ImportError as error:
    raise ImportError(
        "fastreg.sklearn needs scikit-learn. Install fastreg with its extra 'sklearn'."
    ) from error

from sklearn.linear_model import *  # noqa: F403

from fastreg.sklearn.elastic import ElasticNet, ElasticNetCV, Lasso, LassoCV, enet_path, lasso_path
from fastreg.sklearn.generalised import (
    GammaRegressor,
    PoissonRegressor,
    QuantileRegressor,
    TweedieRegressor,
)
from fastreg.sklearn.least_squares import LinearRegression
from fastreg.sklearn.logistic import LogisticRegression, LogisticRegressionCV
from fastreg.sklearn.ridge import Ridge, RidgeClassifier, RidgeClassifierCV, RidgeCV
from fastreg.sklearn.trees import ModelTreeRegressor

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "ModelTreeRegressor",
    "PoissonRegressor",
    "QuantileRegressor",
    "Ridge",
    "RidgeCV",
    "RidgeClassifier",
    "RidgeClassifierCV",
    "TweedieRegressor",
    "enet_path",
    "lasso_path",
]
__all__ += sorted({*_theirs.__all__} - {*__all__})
