"""scikit-learn's linear estimators, solved by fastreg, and a model tree."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fastreg.sklearn needs scikit-learn. Install fastreg with its extra 'sklearn'."
    ) from error

from fastreg.sklearn.elastic import ElasticNet, ElasticNetCV, Lasso, LassoCV
from fastreg.sklearn.generalised import LogisticRegression, PoissonRegressor
from fastreg.sklearn.least_squares import LinearRegression, Ridge, RidgeCV
from fastreg.sklearn.trees import ModelTreeRegressor

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "ModelTreeRegressor",
    "PoissonRegressor",
    "Ridge",
    "RidgeCV",
]
