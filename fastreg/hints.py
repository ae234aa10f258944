"""What to write here in place of a name from R, statsmodels or scikit-learn."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Any, NoReturn, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def _by_foreign_name(groups: Mapping[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    return {name: ours for names, ours in groups.items() for name in names.split()}


# Each foreign name has the one of ours that must exist for the advice to hold, and the advice.
_MEMBERS = _by_foreign_name(
    {
        "params coefficients": ("coef", "coef, in the order of names, or the table tidy()"),
        "coef_ intercept_": ("coef", "coef, which has the intercept first"),
        "bse": ("stderr", "stderr"),
        "tvalues": ("statistic", "statistic"),
        "pvalues": ("pvalue", "pvalue"),
        "resid": ("residuals", "residuals"),
        "fittedvalues fitted_values": ("fitted", "fitted"),
        "rsquared r_squared": ("r2", "r2"),
        "rsquared_adj": ("adj_r2", "adj_r2"),
        "llf logLik": ("loglik", "loglik"),
        "ssr": ("sigma", "deviance"),
        "fvalue f_pvalue": ("f_test", "f_test"),
        "cov_params vcov": ("cov", "cov"),
        "confint": ("conf_int", "conf_int()"),
        "get_prediction": ("predict_interval", "predict_interval(new)"),
        "get_influence": ("influence", "influence()"),
        "get_robustcov_results": ("robust", "robust()"),
        "predict_proba": ("linear_predictor", "predict(new), which gives probabilities"),
        "feature_importances_": ("importance", "importance"),
        "feature_names_in_": ("names", "names"),
        "alpha_": ("lam", "lam"),
        "alphas_": ("lambdas", "lambdas"),
        "score": ("predict", "fastreg.metrics on predict(new), or fastreg.cross_validate"),
        "fit": ("predict", "it as it is, since it is already fitted"),
    }
)
_KEYWORDS = _by_foreign_name(
    {
        "formula": ("data", "Pass the formula first, without a name."),
        "subset": ("data", "Select the rows first, as in data[data['x'] > 0]."),
        "family": ("solver", "Use glm() for a family."),
        "exposure": ("link", "Add offset(log(exposure)) to the formula, or pass offset=."),
        "sample_weight var_weights": ("weights", "Use weights=."),
        "fit_intercept": ("intercept", "Use intercept=."),
        "na_action": ("missing", "Use missing=."),
        "n_jobs": ("threads", "Use threads=."),
        "random_state": ("seed", "Use seed=."),
        "nfolds foldid n_splits": ("cv", "Use cv=."),
        "k": ("p_enter", "Use criterion='aic' or 'bic'."),
        "trace": ("p_enter", "The result's steps is a table of the search."),
        "nvmax": ("max_size", "Use max_size=."),
        "minbucket min_samples_leaf": ("min_leaf", "Use min_leaf=."),
        "lam lambda_ alphas": ("lambdas", "Use lambdas=, or the path's at(lam) for one fit."),
        "alpha": (
            "lambdas",
            "glmnet's alpha is elastic_net's l1_ratio=. For scikit-learn's, pass "
            "standardize=False and call at(alpha) on the path; a ridge takes alpha / rows.",
        ),
    }
)
_FUNCTIONS = {
    name: ours
    for names, ours in {
        "OLS ols WLS wls": "lm(formula, data) or lm(X, y)",
        "GLM Logit logit binomial poisson gaussian Gamma families": "glm(..., family='binomial'), "
        "with the family's name as text",
        "glmnet cv_glmnet": "lasso, ridge or elastic_net, with cv= to cross-validate",
        "regsubsets": "subsets",
        "stepAIC": "step",
        "rpart": "tree",
        "cross_val_score": "cross_validate",
        "add_constant": "X as it is, since lm(X, y) adds the intercept",
        "summary predict plot coef residuals fitted": "the fit's member of that name",
        "LinearRegression LogisticRegression Ridge RidgeCV Lasso LassoCV ElasticNet": "the class "
        "of that name in fastreg.sklearn",
    }.items()
    for name in names.split()
}


def no_function(name: str) -> AttributeError:
    advice = f". Use {_FUNCTIONS[name]}." if name in _FUNCTIONS else ""
    return AttributeError(f"module 'fastreg' has no attribute {name!r}{advice}")


class _ForeignMember:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        needed, ours = _MEMBERS[self._name]
        advice = f". Use {ours}." if needed in dir(instance) else ""
        raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}{advice}")


class Hinting:
    """Answers a foreign member's name with ours. A `__getattr__` would slow every lookup."""

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if not self._is_foreign(name)]

    def _is_foreign(self, name: str) -> bool:
        return isinstance(inspect.getattr_static(self, name, None), _ForeignMember)


for _name in _MEMBERS:
    setattr(Hinting, _name, _ForeignMember(_name))


def no_argument(function: str, name: str, known: Collection[str]) -> TypeError:
    needed, advice = _KEYWORDS.get(name, ("", ""))
    if needed not in known:
        close = get_close_matches(name, known, 1, 0.8)
        advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
    return TypeError(f"{function}() has no argument {name!r}. {advice}")


def explains_keywords(function: F) -> F:
    """Make an unknown keyword's error say what to write instead."""

    @functools.wraps(function)
    def explaining(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except TypeError:
            known = inspect.signature(function).parameters
            if unknown := keywords.keys() - known.keys():
                raise no_argument(function.__name__, min(unknown), known) from None
            raise

    return cast(F, explaining)
