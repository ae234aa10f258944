"""Small inputs take one compiled call. The general solvers must give the same answers."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg.generalised import irls_single_call
from fastreg.kernels.paths import path_single_call
from fastreg.linear import single_call
from fastreg.penalised import glm_row_path as path_solver


@pytest.fixture
def data():
    rng, n = np.random.default_rng(0), 300
    x, z = rng.standard_normal((2, n))
    frame = pd.DataFrame({"x": x, "z": z + 5, "k": rng.integers(1, 9, n), "w": rng.random(n) + 0.1})
    return frame.assign(
        y=x - z + rng.standard_normal(n),
        event=1 * (rng.random(n) < 1 / (1 + np.exp(z - x))),
        count=rng.poisson(np.exp(x / 2)),
        gappy=np.where(np.arange(n) % 17, rng.random(n), np.nan),
        g=rng.choice(list("abcd"), n),
    )


def both_ways(monkeypatch, module, limit, fit):
    """Fit by the one-call kernel and without it, and prove that each way was the one taken."""
    kernels, names, succeeded = {
        single_call: (
            single_call.ols_single_call,
            ("solve_small", "solve_dense"),
            lambda out: np.all(out),
        ),
        irls_single_call: (irls_single_call, ("solve_small_glm",), bool),
        path_solver: (path_single_call, ("follow_path",), lambda out: out[0] > 0),
    }[module]
    outcomes = []

    def watched(kernel, *arguments):
        outcomes.append(succeeded(result := kernel(*arguments)))
        return result

    for name in names:
        monkeypatch.setattr(kernels, name, partial(watched, getattr(kernels, name)))
    quick = fit()
    assert any(outcomes), "the one-call solver gave no answer"
    outcomes.clear()
    monkeypatch.setattr(module, limit, 0)
    general = fit()
    assert not outcomes, "the one-call solver ran when it was switched off"
    return quick, general


RIGHT_SIDES = ["x + z", "0 + x + k", "x * gappy + log(k)", "poly(x, 2) + offset(z / 9)"]


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("right", RIGHT_SIDES)
def test_least_squares(monkeypatch, data, right, weights):
    quick, general = both_ways(
        monkeypatch, single_call, "_ONE_CALL", lambda: fr.lm(f"y ~ {right}", data, weights=weights)
    )
    for name in "coef", "stderr", "r2", "aic", "residuals", "nobs", "n_dropped":
        assert_allclose(getattr(quick, name), getattr(general, name), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [("event", "binomial", None), ("event", "binomial", "probit"), ("count", "quasipoisson", None)],
)
@pytest.mark.parametrize("right", RIGHT_SIDES)
def test_glm(monkeypatch, data, right, response, family, link):
    quick, general = both_ways(
        monkeypatch,
        irls_single_call,
        "_MOST_ROWS",
        lambda: fr.glm(f"{response} ~ {right}", data, family=family, link=link, weights="k"),
    )
    for name in "coef", "stderr", "deviance", "null_deviance", "residuals", "nobs", "dispersion":
        assert_allclose(getattr(quick, name), getattr(general, name), rtol=1e-7)


@pytest.mark.parametrize("form", [np.array, np.float32, pd.DataFrame])
@pytest.mark.parametrize("intercept", [True, False])
def test_arrays(monkeypatch, data, form, intercept):
    X, y = form(data[["x", "z"]]), data["count"].to_numpy()
    for module, limit, fit in [
        (single_call, "_ONE_CALL", partial(fr.lm, X, y, intercept=intercept)),
        (
            irls_single_call,
            "_MOST_ROWS",
            partial(fr.glm, X, y, intercept=intercept, family="poisson"),
        ),
    ]:
        quick, general = both_ways(monkeypatch, module, limit, fit)
        for name in "coef", "stderr", "aic", "residuals":
            assert_allclose(getattr(quick, name), getattr(general, name), rtol=1e-7)


@pytest.mark.parametrize("right", ["x", "x + gappy"])
@pytest.mark.parametrize("family", [None, "poisson"])
def test_changed_rows_are_noticed(data, right, family):
    columns = {name: data[name].to_numpy(copy=True) for name in ("count", "x", "gappy")}
    formula = f"count ~ {right}"
    fit = fr.glm(formula, columns, family=family) if family else fr.lm(formula, columns)
    columns["x"][1] += 1
    with pytest.raises(ValueError, match="has changed"):
        _ = fit.residuals


@pytest.mark.parametrize(("response", "family"), [("event", "binomial"), ("count", "poisson")])
@pytest.mark.parametrize(
    ("right", "options"),
    [
        ("x + z + k", {"l1_ratio": 1.0, "cv": 3}),
        ("0 + x + z", {"l1_ratio": 0.0, "weights": "w"}),
        ("g + x + gappy + offset(z / 9)", {"penalty_factor": [1, 1, 1, 2, 0, np.inf]}),
        ("g * x", {"positive": True, "standardize": False}),
    ],
)
def test_path(monkeypatch, data, response, family, right, options):
    quick, general = both_ways(
        monkeypatch,
        path_solver,
        "_LONGEST_PASS",
        lambda: fr.elastic_net(f"{response} ~ {right}", data, family=family, tol=1e-9, **options),
    )
    assert_allclose(quick.lambdas, general.lambdas, rtol=1e-9)
    assert_allclose(quick.coefs, general.coefs, atol=1e-7)
    assert_allclose(quick.aic, general.aic, rtol=1e-7)


@pytest.mark.parametrize("most_solved", [0, 40])
def test_a_path_is_finished_where_the_kernel_gives_up(monkeypatch, data, most_solved):
    fit = partial(fr.lasso, "event ~ x + z", data, family="binomial", tol=1e-9)
    whole, follow = fit(), path_single_call.follow_path

    def give_up(chunk, loss, penalty, lambdas, slack, start, room, answers):
        n_solved, checksum = follow(chunk, loss, penalty, lambdas, slack, start, room, answers)
        answers.coefs[most_solved:] = np.nan
        return min(n_solved, most_solved), checksum

    monkeypatch.setattr(path_single_call, "follow_path", give_up)
    assert_allclose(fit().coefs, whole.coefs, atol=1e-7)


def test_nearly_collinear_columns_may_be_changed_after_the_fit(data):
    X, y = np.c_[data.x, data.x + 1e-6 * data.z], data.y.to_numpy()
    expected, fit = fr.lm(X, y).stderr, fr.lm(X, y)
    X[0] += 1
    assert fit.stderr.tolist() == expected.tolist()
    with pytest.raises(ValueError, match="has changed"):
        _ = fit.residuals


@pytest.mark.parametrize("gap", [0, 1e-15])
def test_aliases_are_left_to_the_general_way(data, gap):
    X = np.c_[data.x, data.x + gap * data.z]
    with pytest.warns(fr.RankWarning):
        assert np.isnan(fr.lm(X, data.y.to_numpy()).coef[2])
