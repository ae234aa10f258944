"""A large ridge at a few λ takes the quasi-Newton method, and must end where the path does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit

import fastreg as fr
from fastreg.core.family import family_named
from fastreg.penalised import (
    column_path,
    gaussian_columns,
    gaussian_paths,
    glm_columns,
    glm_paths,
    quasi_newton,
)
from fastreg.penalised.losses import CanonicalLoss

MEANS = {"gaussian": lambda eta: eta, "binomial": expit, "poisson": np.exp}
FAMILIES = pytest.mark.parametrize("family", MEANS)


def sample(rng, family, n, p, density):
    X = (rng.normal(size=(n, p)) * np.geomspace(0.1, 10, p) + 1) * (rng.random((n, p)) < density)
    X[:, 5] = 0.0
    eta = X[:, :20] @ rng.normal(size=20) / 8
    draws = {
        "gaussian": lambda: 1e3 + 30 * (eta + rng.normal(size=n)),
        "binomial": lambda: rng.random(n) < expit(eta),
        "poisson": lambda: rng.poisson(np.exp(eta)),
    }
    return X if density == 1 else sparse.csr_array(X), draws[family]()


@pytest.fixture
def answers(monkeypatch):
    """Collect whether the quasi-Newton method solved each path that it was given."""
    found, solve = [], column_path._by_quasi_newton

    def watched(*given):
        found.append((solved := solve(*given)) is not None)
        return solved

    monkeypatch.setattr(column_path, "_by_quasi_newton", watched)
    return found


def send_small_data_there(patch):
    patch.setattr(column_path, "_SMALLEST_QUASI_NEWTON", 0)
    patch.setattr(gaussian_columns, "LARGEST_DECOMPOSED", 0)
    patch.setattr(glm_columns, "LARGEST_DECOMPOSED", 0)
    patch.setattr(gaussian_paths, "suits_summary", lambda *_: False)
    patch.setattr(glm_paths, "_suits_rows", lambda *_: False)


@FAMILIES
@pytest.mark.parametrize(("n", "p", "density"), [(300, 40, 0.1), (60, 90, 1), (80, 120, 0.1)])
@pytest.mark.parametrize("case", ["plain", "raw", "no intercept", "vectors", "factors", "gaps"])
def test_it_agrees_with_the_path(family, n, p, density, case, rng, answers, monkeypatch):
    X, y = sample(rng, family, n, p, density)
    options = {"family": family, "lambdas": [3.0, 0.05], "cv": 3, "tol": 1e-8} | {
        "plain": {},
        "raw": {"standardize": False},
        "no intercept": {"intercept": False},
        "vectors": {"weights": rng.integers(0, 4, n), "offset": rng.normal(size=n) / 2},
        "factors": {"penalty_factor": np.r_[np.inf, rng.uniform(0.1, 5, p - 2), density < 1]},
        "gaps": {"missing": "drop"},
    }[case]
    if case == "gaps":
        y = np.where(np.arange(n) % 11, y, np.nan)
    expected = fr.ridge(X, y, **options)
    send_small_data_there(monkeypatch)
    found = fr.ridge(X, y, **options)
    assert answers == [True] * 4
    assert_allclose(found.coefs, expected.coefs, 1e-6, 1e-7)
    assert_array_equal(found.coefs == 0, expected.coefs == 0)
    assert_allclose(found.deviance, expected.deviance, 1e-7)
    assert_allclose(found.cv, expected.cv, 1e-6)


@FAMILIES
def test_columns_far_from_zero(family, rng, answers, monkeypatch):
    X, y = sample(rng, family, 60, 90, 1)
    expected = fr.ridge(X, y, family=family, lambdas=0.1)
    send_small_data_there(monkeypatch)
    found = fr.ridge(X + 1e7, y, family=family, lambdas=0.1)
    assert answers == [True]
    assert_allclose(found.predict(X + 1e7), expected.predict(X), 1e-5)


@FAMILIES
@pytest.mark.parametrize("tol", [1e-2, None, 1e-8])
def test_large_sparse_data_meets_its_kkt_conditions(family, tol, rng, answers):
    X, y = sample(rng, family, 1600, 2100, 0.01)
    options = {"family": family, "lambdas": 0.01, "standardize": False, "tol": tol}
    coef = fr.ridge(X, y, **options).coefs[0]
    residuals = y - MEANS[family](coef[0] + X @ coef[1:])
    violations = X.T @ (residuals - residuals.mean()) / len(y) - 0.01 * coef[1:]
    assert answers == [True]
    assert abs(violations).max() < (tol or 1e-5) * 0.01 * y.std()
    assert abs(residuals.mean()) < (tol or 1e-5) * y.std()
    assert_array_equal(fr.ridge(X, y, threads=1, **options).coefs[0], coef)


def test_the_path_takes_over_where_it_stops_short(rng, answers, monkeypatch):
    X, y = sample(rng, "binomial", 80, 120, 0.1)
    expected = fr.ridge(X, y, family="binomial", lambdas=0.01)
    monkeypatch.setattr(column_path, "_SMALLEST_QUASI_NEWTON", 0)
    monkeypatch.setattr(quasi_newton, "_MOST_STEPS", 1)
    assert_array_equal(fr.ridge(X, y, family="binomial", lambdas=0.01).coefs, expected.coefs)
    assert answers == [False]


@pytest.mark.parametrize("n", [3, 50, 5001])
def test_the_logistic_loss_is_exact_far_into_its_tails(n, rng):
    eta, y = rng.normal(size=(1, n)) * np.geomspace(1, 1e5, n), rng.integers(0, 2, n) * 1.0
    family = family_named("binomial")
    residuals, _, deviances = CanonicalLoss(family, family.binary).terms(eta, y)
    assert_allclose(deviances, 2 * np.logaddexp(0, eta * (1 - 2 * y)), 1e-13, 1e-15)
    assert_allclose(residuals, np.where(y, expit(-eta), -expit(eta)), 1e-13, 1e-190)
