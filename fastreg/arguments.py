"""Checks of common arguments, and what to write for a name from R, statsmodels or scikit-learn."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import numpy as np

from fastreg.exceptions import warn


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_missing(missing: str) -> None:
    check_choice("missing", missing, ("drop", "raise"))


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_whole(name: str, value: Any, least: int) -> int:
    if not is_whole(value) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


def check_level(level: float) -> None:
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    if level <= 0.1:
        warn(
            f"level={level:g} asks for {100 * level:g}% intervals. It is the coverage, and not "
            f"statsmodels' alpha; for {100 * (1 - level):g}%, pass {1 - level:g}."
        )


F = TypeVar("F", bound=Callable[..., Any])


def _by_foreign_name(groups: Mapping[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    return {name: ours for names, ours in groups.items() for name in names.split()}


# Each foreign name has the one of ours that must exist for the advice to hold, and the advice.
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
        "q quantile": ("tau", "Use tau=."),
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
        "RLM lmrob HuberRegressor": "rlm",
        "QuantReg quantreg QuantileRegressor": "rq",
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
