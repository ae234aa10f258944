"""A fit whose means would leave their range is the constrained optimum."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize, nnls
from scipy.special import expit

import fastreg as fr

MODELS = [
    ("binomial", "log"),
    ("binomial", "identity"),
    ("poisson", "identity"),
    ("poisson", "sqrt"),
    ("gaussian", "sqrt"),
]


def steep_data(family, n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, 3))
    eta = X @ [3.0, -2.0, 1.0]
    if family == "binomial":
        return X, 1.0 * (rng.random(n_rows) < expit(eta))
    if family == "poisson":
        return X, rng.poisson(np.exp(eta / 1.5 - 1))
    return X, np.maximum(eta, 0) ** 2 + rng.normal(0, 0.3, n_rows)


def fit_on_boundary(*arguments, **options):
    with pytest.warns(fr.ConvergenceWarning, match="on the boundary"):
        return fr.glm(*arguments, **options)


def assert_optimal(fit, design):
    """The score must be a sum of outward pushes from the rows that rest on an edge."""
    used = fit.working_weights > 0
    design, means = design[used], fit.fitted[used]
    score = (fit.working_weights * fit.working_residuals)[used] @ design
    outward = np.vstack([-design[means < 1e-9], design[abs(means - 1) < 1e-9]])
    assert nnls(outward.T, score)[1] < 1e-6 * len(design)


@pytest.mark.parametrize("n_rows", [60, 5000])
@pytest.mark.parametrize(("family", "link"), MODELS)
def test_no_valid_direction_improves_the_fit(family, link, n_rows):
    X, y = steep_data(family, n_rows, n_rows)
    fit = fit_on_boundary(X, y, family=family, link=link)
    assert_optimal(fit, np.column_stack([np.ones(n_rows), X]))
    assert fit.residuals @ fit.residuals == pytest.approx(fit.deviance)
    assert pickle.loads(pickle.dumps(fit)).on_boundary
    assert "on the boundary" in str(fit.summary())


def test_log_binomial_matches_a_constrained_optimiser():
    X, y = steep_data("binomial", 80, 1)
    design = np.column_stack([np.ones(80), X])

    def deviance(coef):
        eta = design @ coef
        return -2 * np.where(y > 0, eta, np.log(-np.expm1(np.minimum(eta, -1e-12)))).sum()

    valid = {"type": "ineq", "fun": lambda coef: -design @ coef}
    best = minimize(deviance, [-1.0, 0, 0, 0], method="SLSQP", constraints=valid, tol=1e-12)
    fit = fit_on_boundary(X, y, family="binomial", link="log")
    assert fit.deviance <= best.fun + 1e-8
    assert_allclose(fit.coef, best.x, atol=1e-3)


def test_factors_weights_offsets_gaps_and_aliases():
    X, y = steep_data("poisson", 300, 2)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": y, "x": 1e6 + X[:, 0], "g": rng.choice(list("abcdef"), 300)})
    table = table.assign(w=rng.integers(0, 4, 300), known=rng.random(300) / 10, twin=table["x"])
    table.loc[::17, "x"] = np.nan
    options = {"family": "poisson", "link": "identity", "weights": "w"}
    with pytest.warns(fr.RankWarning):
        fit = fit_on_boundary("y ~ x + twin + g + offset(known)", table, **options)
    assert_optimal(fit, np.column_stack([X[:, 0], pd.get_dummies(table["g"]).to_numpy(float)]))
    before = fit_on_boundary("y ~ x + offset(known)", table, **options)
    assert fit.anova()["resid_deviance"].iloc[0] == pytest.approx(before.deviance)


def test_a_group_of_zeros_rests_on_the_edge_without_an_intercept():
    table = {"y": [0, 0, 0, 2, 4, 3], "g": list("aaabbb")}
    fit = fit_on_boundary("y ~ 0 + g", table, family="poisson", link="identity")
    assert_allclose(fit.coef, [0, 3], atol=1e-9)


def test_separation_is_still_named_at_the_boundary():
    table = {"y": [1, 1, 1, 0, 1, 0, 0, 0], "g": list("aaabbccc")}
    with pytest.warns(fr.SeparationWarning):
        fit = fr.glm("y ~ g", table, family="binomial", link="log")
    assert_allclose(fit.fitted, [1, 1, 1, 0.5, 0.5, 0, 0, 0], atol=1e-8)
