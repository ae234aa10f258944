"""A large ridge takes conjugate gradients, and must end where the other solvers do."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit

import fastreg as fr
from fastreg.core.family import family_named
from fastreg.penalised import gaussian_paths, glm_paths, newton_cg, ridge_path, stripes
from fastreg.penalised.losses import FamilyLoss

MEANS = {"gaussian": lambda eta: eta, "binomial": expit, "poisson": np.exp}
FAMILIES = pytest.mark.parametrize("family", MEANS)
OTHERS = {"gamma": {"link": "log"}, "tweedie": {"power": 1.5}, "multinomial": {}}


def sample(rng, family, n, p, density):
    X = (rng.normal(size=(n, p)) * np.geomspace(0.1, 10, p) + 1) * (rng.random((n, p)) < density)
    X[:, 5] = 0.0
    eta = X[:, :20] @ rng.normal(size=20) / 8
    draws = {
        "gaussian": lambda: 1e3 + 30 * (eta + rng.normal(size=n)),
        "binomial": lambda: rng.random(n) < expit(eta),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "gamma": lambda: rng.gamma(3, np.exp(eta)),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(eta))),
        "multinomial": lambda: np.digitize(eta + rng.normal(size=n), [-0.5, 0.5]),
    }
    return X if density == 1 else sparse.csr_array(X), draws[family]()


@pytest.fixture
def solved(monkeypatch):
    """Collect the paths that are given to conjugate gradients."""
    found, begin = [], newton_cg.RidgeData
    monkeypatch.setattr(ridge_path, "RidgeData", lambda *given: found.append(1) or begin(*given))
    return found


def send_small_data_there(patch):
    patch.setattr(gaussian_paths, "_suits_products", lambda *_: True)
    patch.setattr(glm_paths, "_suits_products", lambda *_: True)
    patch.setattr(stripes, "_MOST_ROWS", 64)


@pytest.mark.parametrize("family", [*MEANS, *OTHERS])
@pytest.mark.parametrize(("n", "p", "density"), [(300, 40, 0.1), (60, 90, 1), (80, 120, 0.1)])
@pytest.mark.parametrize("case", ["plain", "raw", "no intercept", "vectors", "factors", "gaps"])
def test_it_agrees_with_the_path(family, n, p, density, case, rng, solved, monkeypatch):
    X, y = sample(rng, family, n, p, density)
    options = {"family": family, "lambdas": [3.0, 0.05], "cv": 3, "tol": 1e-8} | {
        "plain": {},
        "raw": {"standardize": False},
        "no intercept": {"intercept": False},
        "vectors": {"weights": rng.integers(0, 4, n), "offset": rng.normal(size=n) / 2},
        "factors": {
            "penalty_factor": np.r_[
                np.inf, rng.uniform(0.1, 5, p - 2), n > 60 or family == "multinomial"
            ]
        },
        "gaps": {"missing": "drop"},
    }[case]
    options |= OTHERS.get(family, {})
    if family == "multinomial":
        options.pop("offset", None)
    if case == "gaps":
        y = np.where(np.arange(n) % 11, y, np.nan)
    expected = fr.ridge(X, y, **options)
    send_small_data_there(monkeypatch)
    found = fr.ridge(X, y, **options)
    assert solved
    assert_allclose(found.coefs, expected.coefs, 1e-6, 1e-7)
    assert_array_equal(found.coefs == 0, expected.coefs == 0)
    assert_allclose(found.deviance, expected.deviance, 1e-7)
    assert_allclose(found.cv, expected.cv, 1e-6)


@FAMILIES
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array, sparse.csc_array])
def test_columns_far_from_zero(family, hold, rng, monkeypatch):
    X, y = sample(rng, family, 60, 90, 1)
    expected = fr.ridge(X, y, family=family, lambdas=0.1, tol=1e-8)
    send_small_data_there(monkeypatch)
    shift = 1e7 * (np.arange(90) % 2)
    found = fr.ridge(hold(X + shift), y + 1e9 * (family == "gaussian"), family=family, lambdas=0.1)
    assert_allclose(found.coefs[:, 1:], expected.coefs[:, 1:], 1e-4, 1e-6)
    assert_allclose(
        found.predict(X + shift) - 1e9 * (family == "gaussian"), expected.predict(X), 1e-5
    )


@pytest.fixture
def visits(rng):
    user, x = rng.integers(0, 60, 700), rng.normal(size=700)
    eta = rng.normal(size=60)[user] + x
    return pd.DataFrame({
        "user": [f"u{k}" for k in user], "site": rng.choice(list("abc"), 700), "flag": user % 7 > 2,
        "x": np.where(np.arange(700) % 50, x, np.nan), "z": 2000 + x + rng.normal(size=700) / 30,
        "w": rng.integers(0, 3, 700), "gaussian": eta + rng.normal(size=700),
        "binomial": rng.random(700) < expit(eta),
        "multinomial": np.digitize(eta + rng.normal(size=700), [-1, 1]),
    })  # fmt: skip


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("cv", [None, 3, 14])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_whole_path_on_factors(family, cv, is_streamed, visits, solved, monkeypatch):
    formula = f"{family} ~ user + x * site + z + flag"
    options = {"family": family, "weights": "w", "cv": cv, "penalty_factor": {"flag": 0}}
    options |= {"n_lambdas": 4 if cv == 14 else 26, "lambda_min_ratio": 1e-3}
    options |= {"score": "auc" if family == "binomial" else "mae"} if cv == 3 else {}
    options |= {"n_lambdas": 3} if is_streamed and cv else {}
    expected = fr.ridge(formula, visits, tol=1e-9, **options)
    send_small_data_there(monkeypatch)
    monkeypatch.setattr(stripes, "_MOST_ROWS", 256)
    data = (lambda: iter([visits[:300], visits[300:]])) if is_streamed else visits
    found = fr.ridge(formula, data, **options)
    assert solved
    assert (found.nobs, found.n_dropped) == (expected.nobs, 14)
    assert_allclose(found.lambdas, expected.lambdas, 1e-7)
    assert_allclose(found.coefs[:, 1:], expected.coefs[:, 1:], atol=2e-5)
    assert_allclose(found.predict(visits), expected.predict(visits), atol=2e-5)
    assert_allclose(
        [*found.deviance, found.null_deviance], [*expected.deviance, expected.null_deviance], 1e-5
    )
    if cv:
        assert_allclose(found.cv, expected.cv, 1e-4)
    else:
        again = pickle.loads(pickle.dumps(found)).with_data(data)
        assert_allclose(again.at(0.7).coef[1:], expected.at(0.7).coef[1:], atol=2e-5)


def test_a_stream_may_have_more_levels_than_a_summary(rng):
    frame = pd.DataFrame({"id": rng.permutation(90_000) % 45_000, "y": rng.normal(size=90_000)})
    chunks = lambda: iter([frame[:50_000], frame[50_000:]])  # noqa: E731
    fit = fr.ridge("y ~ factor(id)", chunks, lambdas=2 / 90_000, standardize=False)
    means = frame.groupby("id").y.mean()  # each level's two rows weigh as much as the penalty
    assert_allclose(fit.coefs[0], [means.mean(), *(means - means.mean()) / 2], atol=1e-8)
    assert np.isnan(fit.df).all()
    with pytest.raises(TypeError, match="45,000 columns, other than a ridge"):
        fr.lasso("y ~ factor(id)", chunks)


@FAMILIES
@pytest.mark.parametrize("tol", [1e-2, None, 1e-8])
def test_large_sparse_data_meets_its_kkt_conditions(family, tol, rng, solved):
    X, y = sample(rng, family, 1600, 2100, 0.01)
    options = {"family": family, "lambdas": 0.01, "standardize": False, "tol": tol}
    coef = fr.ridge(X, y, **options).coefs[0]
    residuals = y - MEANS[family](coef[0] + X @ coef[1:])
    violations = X.T @ (residuals - residuals.mean()) / len(y) - 0.01 * coef[1:]
    assert solved
    assert abs(violations).max() < (tol or 1e-5) * 0.01 * y.std()
    assert abs(residuals.mean()) < (tol or 1e-5) * y.std()
    assert_array_equal(fr.ridge(X, y, threads=1, **options).coefs[0], coef)


def test_it_warns_where_it_stops_short(rng, monkeypatch):
    X, y = sample(rng, "binomial", 80, 120, 0.1)
    send_small_data_there(monkeypatch)
    monkeypatch.setattr(newton_cg, "_MOST_STEPS", 1)
    with pytest.warns(fr.ConvergenceWarning):
        fr.ridge(X, y, family="binomial", lambdas=0.01)


@pytest.mark.parametrize("n", [3, 50, 5001])
def test_the_logistic_loss_is_exact_far_into_its_tails(n, rng):
    eta, y = rng.normal(size=(1, n)) * np.geomspace(1, 1e5, n), rng.integers(0, 2, n) * 1.0
    family = family_named("binomial")
    residuals, _, deviances = FamilyLoss(family).terms(eta, y)
    assert_allclose(deviances, 2 * np.logaddexp(0, eta * (1 - 2 * y)), 1e-13, 1e-15)
    assert_allclose(residuals, np.where(y, expit(-eta), -expit(eta)), 1e-13, 1e-190)
