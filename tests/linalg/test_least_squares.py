"""How often the solver returns to the rows, and what it finds there."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg.linalg import least_squares
from fastreg.linalg.cholesky import factorise


@pytest.fixture
def passes(monkeypatch):
    """Record each return to the rows: the number of columns changed, or 0 for a refinement."""
    seen = []
    products, gradient = least_squares.changed_products, least_squares.exact_gradient

    def changed_products(rows, shift, change):
        seen.append(len(change.positions))
        return products(rows, shift, change)

    monkeypatch.setattr(least_squares, "changed_products", changed_products)
    monkeypatch.setattr(least_squares, "exact_gradient", lambda *a: seen.append(0) or gradient(*a))
    return seen


def sample(n=100_000, width=6):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, width))
    return X, X.sum(axis=1), rng.normal(size=n)


def test_an_easy_problem_takes_one_pass(passes):
    X, signal, noise = sample()
    assert_allclose(fr.lm(X + 1e6, signal + noise).coef[1:], 1, atol=0.02)
    assert passes == []


def test_a_nearly_perfect_fit_is_only_refined(passes):
    X, signal, noise = sample()
    assert_allclose(fr.lm(X, signal + 1e-9 * noise).sigma, 1e-9 * fr.lm(X, noise).sigma, 1e-7)
    assert set(passes) == {0}


def test_an_alias_beside_a_large_factor_changes_one_column(passes):
    X, signal, noise = sample()
    codes = np.arange(len(X)) % 300
    data = {"y": signal + noise, "x": X[:, 0], "g": codes, "of_group": np.sin(codes)}
    with pytest.warns(fr.RankWarning, match="of_group"):
        fit = fr.lm("y ~ x + factor(g) + of_group", data)
    assert fit.rank == 301
    assert passes[0] < 10
    assert len(passes) == 1


def test_a_small_array_gives_the_same_answer_by_either_way():
    X, signal, noise = sample(90)
    weights = abs(noise[::-1])
    quick = fr.lm(X, signal + noise, weights=weights)
    general = fr.lm(X, signal + noise, weights=weights, offset=np.zeros(90))
    for member in "coef", "stderr", "loglik", "residuals", "r2":
        assert_allclose(getattr(quick, member), getattr(general, member), 1e-13, 1e-14)


@pytest.mark.parametrize("size", [1, 5, 161, 700])
def test_factorisation_in_panels_passes_over_aliases(size):
    Z = np.random.default_rng(size).normal(size=(2 * size, size))
    copies = np.arange(3, size, 50)
    Z[:, copies] = Z[:, copies - 1] - Z[:, copies - 3]
    lower, basis, _ = factorise(Z.T @ Z, np.zeros(size), np.zeros(size, bool))
    assert np.array_equal(np.flatnonzero(lower.diagonal() == 0), copies)
    remainders = Z @ basis.T
    assert_allclose(remainders.T @ remainders, np.diag(lower.diagonal() ** 2), atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_rank_is_settled_near_the_tolerance(seed):
    """Whichever way a borderline column goes, the fit is that of the columns that were kept."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 8)) + 10.0 ** rng.integers(0, 9)
    for j in 2, 4, 5:
        X[:, j] = X[:, :j] @ rng.normal(size=j) + 10 ** rng.uniform(-15, -5) * rng.normal(size=200)
    y = rng.normal(size=200)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fr.RankWarning)
        fit = fr.lm(X, y)
    kept = ~np.isnan(fit.coef[1:])
    again = fr.lm(X[:, kept], y)
    assert_allclose(fit.deviance, again.deviance, 1e-6)
    assert_allclose(fit.stderr[1:][kept], again.stderr[1:], 1e-6)


@pytest.mark.parametrize(("n_before", "n_after"), [(0, 1), (1, 1), (7, 90)])
def test_a_factor_of_many_levels_is_eliminated_like_any_columns(n_before, n_after):
    rng, n_levels = np.random.default_rng(0), 300
    dummies = np.eye(n_levels)[rng.integers(n_levels, size=3000)]
    dummies[:, 40] = 0.0
    before, after = rng.normal(1, 1, (3000, n_before)), rng.normal(1, 1, (3000, n_after))
    Z = np.hstack([before, dummies, after])
    lower, basis, _ = factorise(Z.T @ Z, np.zeros(Z.shape[1]), np.zeros(Z.shape[1], bool))
    kept = np.flatnonzero(lower.diagonal())
    assert np.array_equal(kept, np.flatnonzero(Z.any(axis=0)))
    expected = np.linalg.cholesky(Z[:, kept].T @ Z[:, kept])
    assert_allclose(np.tril(lower)[np.ix_(kept, kept)], expected, atol=1e-10)
    remainders = Z @ basis.T
    assert_allclose(remainders.T @ remainders, np.diag(lower.diagonal() ** 2), atol=1e-9)
