"""Nearly dependent and wildly scaled columns, against exact arithmetic."""

import pickle
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg.penalised import gaussian_paths

exact = np.vectorize(Fraction, otypes=[object])


@pytest.fixture(params=["summary", "columns"])
def route(request, monkeypatch):
    monkeypatch.setattr(gaussian_paths, "suits_summary", lambda *_: request.param == "summary")


@pytest.fixture
def years(rng):
    x = rng.uniform(size=40)
    return (1950 + 70 * x)[:, None] ** np.arange(1, 6), np.sin(6 * x) + 0.1 * rng.normal(size=40)


def solve_exactly(matrix, right):
    lines = np.c_[matrix, right]
    for i in range(len(lines)):
        pivot = lines[i] / lines[i, i]
        lines -= np.outer(lines[:, i], pivot)
        lines[i] = pivot
    return lines[:, len(lines) :]


def centred_products(X, y):
    columns = exact(np.c_[X, y])
    columns -= columns.sum(axis=0) / len(y)
    products = columns.T @ columns / len(y)
    return products[:-1, :-1], products[-1, :-1]


def exact_ridge(X, y, lam):
    """Return the slopes and the degrees of freedom, without standardising."""
    gram, scores = centred_products(X, y)
    solved = solve_exactly(gram + exact(lam * np.eye(len(gram))), np.c_[scores, gram])
    return solved[:, 0], float(solved[:, 1:].trace())


def held_out_error(X, y, lam, labels):
    errors = []
    for test in labels == np.unique(labels)[:, None]:
        rest = exact(y) - exact(X) @ exact_ridge(X[~test], y[~test], lam)[0]
        errors += list(rest[test] - rest[~test].mean())
    return float(np.mean(np.square(errors)))


@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
def test_raw_powers_of_years_are_solved(route, years, l1_ratio):
    lambdas = [1e-2, 1e-5, 1e-8, 0]
    path = fr.elastic_net(*years, l1_ratio=l1_ratio, lambdas=lambdas, standardize=False)
    gram, scores = centred_products(*years)
    for lam, slopes in zip(lambdas, path.coefs[:, 1:], strict=True):
        kept, signs = slopes != 0, np.sign(slopes[slopes != 0])
        matrix = (gram + exact(lam * (1 - l1_ratio) * np.eye(5)))[kept][:, kept]
        solved = solve_exactly(matrix, scores[kept] - exact(lam * l1_ratio * signs))[:, 0]
        assert_allclose(slopes[kept], solved.astype(float), 1e-4)
        assert (abs(scores - gram[:, kept] @ solved)[~kept] <= lam * l1_ratio).all()


@pytest.mark.parametrize("method", [fr.lasso, fr.ridge, partial(fr.bridge, power=1.5)])
def test_every_fold_keeps_a_small_difference_of_columns(route, rng, method):
    X, difference, labels = rng.normal(size=(40, 3)), rng.normal(size=40), np.arange(40) % 4
    X[:, 1] = X[:, 0] + 1e-7 * difference
    y = X[:, 2] + difference + 0.1 * rng.normal(size=40)
    path = method(X, y, lambdas=0, cv=labels)
    assert_allclose(path.coefs[0], fr.lm(X, y).coef, 1e-6)
    assert_allclose(path.cv["mean"], held_out_error(X, y, 0, labels), 1e-6)


def test_leave_one_out_and_a_pickle_keep_the_digits(years):
    X, y = (values[:16] for values in years)
    path = fr.ridge(X, y, lambdas=1e-2, standardize=False, cv="loo")
    assert_allclose(path.cv["mean"], held_out_error(X, y, 1e-2, np.arange(16)), 1e-5)
    fit, (slopes, df) = pickle.loads(pickle.dumps(path)).at(1e-3), exact_ridge(X, y, 1e-3)
    assert_allclose(fit.coef[1:], slopes.astype(float), 1e-5)
    assert_allclose(fit.df, df, 1e-5)


def test_a_pickle_that_would_need_its_rows_warns(years):
    path = pickle.loads(pickle.dumps(fr.ridge(*years)))
    with pytest.warns(fr.ConvergenceWarning, match="at λ = 0"):
        path.at(0)


def test_a_huge_column_does_not_hide_the_others(rng):
    X = rng.normal(size=(60, 400))
    y = X[:, 0] + X[:, 300] + 0.1 * rng.normal(size=60)
    free = fr.lasso(X, y, lambdas=0.05, standardize=False, penalty_factor=np.arange(400) > 0)
    X[:, 0] *= 1e15
    found = fr.lasso(X, y, lambdas=0.05 * 400 / 399, standardize=False)
    assert_allclose(found.coefs[0, 2:], free.coefs[0, 2:], atol=1e-7)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_standard_errors_follow_the_units(arrays, unit):
    X, y = arrays
    assert_allclose(fr.lasso(X, y * unit, cv=3).cv / unit**2, fr.lasso(X, y, cv=3).cv.to_numpy())


def test_a_repeated_column_adds_no_freedom(arrays):
    X, y = arrays
    assert_allclose(fr.lasso(np.c_[X, X], y).bic, fr.lasso(X, y).bic)


def test_a_ridge_without_an_intercept_starts_at_glmnets_lambda(route, arrays):
    X, y = arrays[0] + 5, arrays[1]
    largest = 1000 * abs(y @ X / X.std(axis=0)).max() / len(y)
    assert_allclose(fr.ridge(X, y, intercept=False).lambdas[0], largest)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("width", [20, 300])
def test_duplicated_columns_count_once(rng, family, width):
    X = rng.normal(size=(80, width))
    y = X[:, :5].sum(axis=1) + 2 * rng.normal(size=80)
    y = y > 0 if family == "binomial" else y
    plain = fr.lasso(X, y, family=family)
    doubled = partial(fr.lasso, np.c_[X, X[:, :15]], y, family=family, lambdas=plain.lambdas)
    for path in doubled(), pickle.loads(pickle.dumps(doubled())):
        assert_allclose(path.df, plain.df)
        assert_allclose(path.bic, plain.bic, rtol=1e-5)


@pytest.mark.parametrize("solve", [fr.lasso, fr.ridge])
def test_columns_aliased_but_for_rounding_are_aliased_as_in_lm(rng, solve):
    X = rng.normal(size=(500, 4))
    X, y = np.c_[X, X[:, 0] + X[:, 1]], X[:, 0] + rng.normal(size=500)
    with pytest.warns(fr.RankWarning):
        plain = fr.lm(X, y)
    path = solve(X, y, lambdas=[1e-9, 1e-12, 1e-15, 0])
    assert abs(path.coefs).max() < 3
    assert_allclose(path.df, 4, atol=1e-6)
    assert_allclose(path.deviance, plain.deviance, rtol=1e-7)
    assert abs(pickle.loads(pickle.dumps(path)).at(1e-14).coef).max() < 3
