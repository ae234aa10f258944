"""Starts, profile limits and predictions where a link can take a mean out of its range."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fastreg as fr

pytestmark = pytest.mark.filterwarnings("ignore::fastreg.FitWarning")


@pytest.mark.parametrize("seed", range(12, 24))
def test_profile_limits_solve_their_equation_in_lopsided_data(seed):
    rng = np.random.default_rng(seed)
    x = np.append(rng.uniform(0, 2, 8), rng.uniform(20, 50) + rng.uniform(0, 3, 2))
    y = np.append(np.zeros(8), rng.integers(1, 4, 2))
    fit = fr.glm(x, y, family="poisson")

    def deviance(free, j, value):
        eta = value + free * x if j == 0 else free + value * x
        return 2 * (np.exp(eta.clip(max=200)) - y * eta - y + y * np.log(np.maximum(y, 1))).sum()

    for j, limits in enumerate(fit.conf_int(method="profile")):
        for limit in limits:
            near = min(np.linspace(-2000, 50, 8201), key=lambda free: deviance(free, j, limit))
            best = optimize.minimize_scalar(
                deviance, (near - 0.25, near, near + 0.25), args=(j, limit), tol=1e-12
            ).fun
            assert best - fit.deviance == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-5)


@pytest.mark.parametrize("intercept", [-0.1, 0.1, 0.45])  # negative, positive, and across the pole
@pytest.mark.parametrize("seed", range(5))
def test_the_inverse_link_finds_the_curve_whatever_its_sign(intercept, seed):
    x, slope = np.arange(9.0), 0.1 if intercept == 0.1 else -0.1
    y = 1 / (intercept + slope * x) + np.random.default_rng(seed).normal(0, 0.1, 9)
    fit = fr.glm(x, y, link="inverse")
    assert fit.converged
    assert_allclose(fit.coef, [intercept, slope], rtol=0.1)


@pytest.mark.parametrize("link", ["inverse", "log", "sqrt"])
def test_no_fit_is_worse_than_the_null_model(link, rng):
    for _ in range(15):
        fit = fr.glm(rng.normal(size=(8, 2)), (y := rng.standard_t(2, 8)) - y.mean() + 1, link=link)
        assert not fit.deviance > fit.null_deviance * (1 + 1e-8)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("poisson", "identity"),
        ("poisson", "sqrt"),
        ("gamma", "inverse"),
        ("gamma", "identity"),
        ("binomial", "log"),
        ("binomial", "identity"),
    ],
)
@pytest.mark.parametrize("right", ["x + g", "0 + x + g"])
def test_a_valid_start_is_found_beside_any_offset(family, link, right, rng):
    for _ in range(5):
        x = rng.normal(size=40)
        table = pd.DataFrame(
            {"x": x, "g": list("ab") * 20, "e": 9 * x - 4, "y": rng.uniform(0.2, 0.8, 40)}
        )
        options = {"family": family, "link": link}
        plain = fr.glm(f"y ~ {right}", table, **options)
        assert_allclose(
            fr.glm(f"y ~ {right} + offset(e)", table, **options).fitted, plain.fitted, 1e-5
        )


def test_the_null_model_finds_one_too():
    x = np.arange(1.0, 9)
    table = {"x": x, "y": [2, 3, 7, 6, 11, 10, 15, 17], "e": -x / 4}
    for data in table, lambda: (pd.DataFrame(table)[k : k + 3] for k in (0, 3, 6)):
        fit = fr.glm("y ~ x + offset(e)", data, family="gamma")
        assert fit.null_deviance == pytest.approx(44.5313079)  # R's


def test_no_start_is_an_error_only_if_none_exists():
    with pytest.raises(ValueError, match="No starting coefficients"):
        fr.glm([-1.0, 1, 2], [1, 2, 3], family="poisson", link="identity", intercept=False)


def test_a_mean_outside_the_range_is_nan():
    x = np.arange(1.0, 9)
    for family, link, y, far in [
        ("gamma", "inverse", [2, 3, 7, 6, 11, 10, 15, 17], 40),
        ("poisson", "identity", [2, 3, 7, 6, 11, 10, 15, 17], -40),
        ("binomial", "log", x / 10, 40),
    ]:
        fit = fr.glm(x, y, family=family, link=link)
        for predict in fit.predict, lambda new, fit=fit: fit.predict_interval(new).to_numpy():
            with pytest.warns(fr.FitWarning, match="1 of the rows"):
                found = predict([4.0, far])
            assert np.isfinite(found[0]).all()
            assert np.isnan(found[1]).all()
        assert np.isfinite(fit.predict([far], "link")).all()
    assert fit.predict_interval([8.0]).upper[0] == 1
