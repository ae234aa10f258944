"""Laws that every least-squares fit obeys, on generated problems."""

from typing import NamedTuple

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastreg as fr
from reference.naive import NaiveFit, assert_same_fit


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    rng: np.random.Generator


@st.composite
def problems(draw):
    p = draw(st.integers(1, 40))
    n = 2 * p + draw(st.integers(10, 300))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    X = np.asarray(rng.normal(1, 2, (n, p)), order=draw(st.sampled_from("CF")))
    y = X @ rng.standard_normal(p) + rng.standard_normal(n)
    return Problem(X, y, rng.uniform(0.1, 4, n), rng)


solvers = st.sampled_from(["auto", "normal", "qr"])


@given(problems(), solvers, st.booleans(), st.booleans())
def test_agrees_with_the_pseudoinverse(problem, solver, intercept, weighted):
    X, y, weights, _ = problem
    options = {"weights": weights if weighted else None, "intercept": intercept}
    fit, naive = fr.lm(X, y, solver=solver, **options), NaiveFit(X, y, **options)
    assert_same_fit(fit, naive)
    assert_allclose(fit.cov, naive.cov, atol=1e-9 * naive.cov.max())
    assert_allclose(fit.fitted, naive.fitted, atol=1e-9)
    assert_allclose(fit.residuals, naive.residuals, atol=1e-9)


@given(problems(), st.sampled_from(["HC0", "HC1", "HC2", "HC3"]), st.booleans(), st.booleans())
def test_robust_errors_follow_their_definition(problem, kind, weighted, clustered):
    X, y, weights, rng = problem
    weights = weights if weighted else None
    cluster = rng.permutation(len(y)) % 9 if clustered else None
    expected = NaiveFit(X, y, weights).robust_cov(kind, cluster)
    robust = fr.lm(X, y, weights=weights).robust(kind, cluster=cluster)
    assert_allclose(robust.cov, expected, atol=1e-8 * expected.max())


@given(problems())
def test_clustered_hc3_is_the_jackknife(problem):
    X, y, weights, rng = problem
    cluster = rng.permutation(len(y)) % 6
    fit = fr.lm(X, y, weights=weights)
    moves = [NaiveFit(X, y, weights * (cluster != out)).coef - fit.coef for out in range(6)]
    assert_allclose(fit.robust("HC3", cluster=cluster).stderr, np.linalg.norm(moves, axis=0), 1e-8)


@given(problems())
def test_the_order_of_rows_is_irrelevant(problem):
    X, y, weights, rng = problem
    order = rng.permutation(len(y))
    assert_same_fit(fr.lm(X[order], y[order], weights=weights[order]), fr.lm(X, y, weights=weights))


@given(problems(), solvers)
def test_units_are_irrelevant(problem, solver):
    X, y, _, rng = problem
    units = 10.0 ** rng.integers(-30, 30, X.shape[1] + 1)
    scaled = fr.lm(X * units[1:], y * units[0], solver=solver)
    assert_allclose(scaled.statistic, fr.lm(X, y).statistic, rtol=1e-8, atol=1e-9)


@given(problems())
def test_whole_weights_repeat_rows(problem):
    X, y, _, rng = problem
    counts = rng.integers(1, 4, len(y))
    repeated = fr.lm(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(fr.lm(X, y, weights=counts).coef, repeated.coef, atol=1e-10)


@given(problems(), solvers)
def test_an_offset_is_subtracted_from_the_response(problem, solver):
    X, y, weights, rng = problem
    offset = rng.standard_normal(len(y))
    fit = fr.lm(X, y, weights=weights, offset=offset, solver=solver)
    naive = NaiveFit(X, y - offset, weights)
    assert_same_fit(fit, naive)
    assert_allclose(fit.fitted, naive.fitted + offset, atol=1e-9)


@given(problems(), solvers)
def test_dropping_incomplete_rows_equals_deleting_them(problem, solver):
    X, y, weights, rng = problem
    holes = rng.choice(len(y), 3, replace=False)
    X[holes[0], -1] = y[holes[1]] = weights[holes[2]] = np.nan
    keep = ~np.isin(np.arange(len(y)), holes)
    fit = fr.lm(X, y, weights=weights, missing="drop", solver=solver)
    assert_same_fit(fit, NaiveFit(X[keep], y[keep], weights[keep]))
    assert fit.n_dropped == 3
    assert (np.isfinite(fit.residuals) == keep).all()
    assert (np.isfinite(fit.fitted) == keep).all()


@given(problems())
def test_sequential_sums_of_squares_are_drops_in_deviance(problem):
    X, y, weights, _ = problem
    deviances = [NaiveFit(X[:, :j], y, weights).deviance for j in range(X.shape[1] + 1)]
    table = fr.lm(X, y, weights=weights).anova()
    assert_allclose(table["sum_sq"], -np.diff([*deviances, 0]), atol=1e-10 * deviances[0])
