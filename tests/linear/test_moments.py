import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse

import fastreg as fr


def summed(X, y, weights=None, n_chunks=7):
    parts = np.array_split(np.arange(len(y)), n_chunks)
    return sum(
        fr.Moments.of(X[p], y[p], weights=None if weights is None else weights[p]) for p in parts
    )


@pytest.fixture
def problem(rng):
    X = rng.standard_normal((500, 4)) + rng.standard_normal((500, 1))
    return X, X @ [1, 0, -2, 0.3] + rng.standard_normal(500)


@pytest.mark.parametrize("intercept", [True, False])
def test_least_squares(problem, rng, intercept):
    weights = rng.uniform(0, 2, 500).round()
    found = fr.lm(summed(*problem, weights), intercept=intercept)
    expected = fr.lm(*problem, weights=weights, intercept=intercept)
    assert_frame_equal(found.tidy(), expected.tidy(), rtol=1e-9)
    assert str(found.summary()) == str(pickle.loads(pickle.dumps(expected)).summary())
    assert_allclose(found.predict(problem[0]), expected.fitted)
    assert_allclose(found.with_data(*problem, weights=weights).residuals, expected.residuals)
    assert_frame_equal(fr.step(found).tidy(), fr.step(expected).tidy(), rtol=1e-9)


def test_paths_subsets_and_vif(problem):
    total = summed(*problem)
    for path in fr.lasso, fr.ridge, fr.elastic_net:
        found, expected = path(total), path(*problem)
        assert_allclose(found.coefs, expected.coefs, 1e-7, 1e-12)
        assert_allclose(found.select("bic").coef, expected.select("bic").coef, 1e-7)
        assert_allclose(found.at(0.123).coef, expected.at(0.123).coef, 1e-7)
    found, expected = fr.subsets(total), fr.subsets(*problem)
    assert_frame_equal(found.table, expected.table)
    assert_frame_equal(found.select(2).tidy(), expected.select(2).tidy())
    assert_frame_equal(fr.vif(total), fr.vif(problem[0]))


def test_weights_count_in_the_vif(problem, rng):
    weights = rng.uniform(0.1, 9, 500)
    assert_frame_equal(fr.vif(summed(*problem, weights)), fr.lm(*problem, weights=weights).vif())


@given(st.permutations(range(6)), st.sampled_from([0.0, 1e3, 1e9]))
def test_any_order_and_very_different_means(order, gap):
    rng = np.random.default_rng(1)
    sizes = [1, 0, 40, 3, 200, 17]
    chunks = [
        rng.standard_normal((n, 3)) + np.array([k * gap, 1.7e9, 0]) for k, n in enumerate(sizes)
    ]
    X = np.vstack(chunks)
    y = X[:, 2] + X[:, 0] / (gap + 1) + rng.standard_normal(len(X))
    parts = list(map(fr.Moments.of, chunks, np.split(y, np.cumsum(sizes)[:-1])))
    found, expected = fr.lm(sum(parts[k] for k in order)), fr.lm(X, y)
    assert_allclose(found.coef, expected.coef, 1e-10)
    assert_allclose(found.stderr, expected.stderr, 1e-10)


def test_a_long_trend_added_row_by_row_keeps_its_digits(rng):
    x = np.append(1e7, rng.standard_normal(3000) + 1e7 + 1e4)
    y = rng.standard_normal(len(x))
    total = summed(x[:, None], y, n_chunks=len(x))
    assert_allclose(fr.lm(total).stderr, fr.lm(x, y).stderr, 1e-12)
    assert_allclose(total.means, [x.mean(), y.mean()])


def test_frames_are_matched_by_name(table):
    first = fr.Moments.of(table[["x", "z", "y"]][:20], "y")
    second = pickle.loads(pickle.dumps(fr.Moments.of(table[["z", "x"]][20:], table.y[20:])))
    assert repr(first + second) == "Moments of 60 rows: y ~ x + z"
    assert_frame_equal(fr.lm(first + second).tidy(), fr.lm("y ~ x + z", table).tidy())
    with pytest.raises(ValueError, match="only one of these has w, z"):
        first + fr.Moments.of(table[["x", "w"]], table.y)


def test_missing_rows_sparse_chunks_and_streams(problem):
    X, y = problem
    X[100:200], X[:100, 0] = X[100:200] * (X[100:200] > 2), np.nan
    with pytest.raises(ValueError, match="missing value"):
        fr.Moments.of(X, y)
    total = fr.Moments.of(X[:100], y[:100], missing="drop")
    total += fr.Moments.of(sparse.csr_array(X[100:200]), y[100:200])
    total += fr.Moments.of(X[200:], y[200:])
    found, expected = fr.lm(total), fr.lm(X, y, missing="drop")
    assert (found.nobs, found.n_dropped) == (400, 100)
    assert_allclose(found.coef, expected.coef)
    streamed = fr.Moments.of(lambda: [{"x": X[200:, 1], "y": y[200:]}] * 2, "y")
    assert_allclose(fr.lm(streamed).coef, fr.lm(X[200:, 1], y[200:]).coef)


def test_a_constant_column_is_aliased_without_the_rows(problem):
    X, y = problem
    X[:, 1] = 0.1
    with pytest.warns(fr.RankWarning, match="x1"):
        assert np.isnan(fr.lm(summed(X, y)).coef).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize(
    "fit", [fr.lm, fr.subsets, fr.vif, lambda total: fr.ridge(total, lambdas=0)]
)
def test_lost_digits_raise(problem, rng, fit):
    X, y = problem
    X[:, 3] = X[:, 0] + 1e-7 * rng.standard_normal(500)
    with pytest.raises(ValueError, match="lost too many digits"):
        fit(summed(X, y))


def test_the_columns_to_blame_are_named(problem):
    X, y = problem
    X = np.column_stack([X, X[:, 1], np.eye(3)[np.arange(500) % 3], np.full(500, 0.1)])
    blame = r"x4 depends exactly or nearly on \(x1\), x7 depends exactly or nearly on \(x5, x6\)\."
    with pytest.raises(ValueError, match=blame):
        fr.lm(summed(X, y))


def test_a_good_fit_does_not_raise(problem):
    X, noise = problem
    y = X.sum(axis=1) + noise / 100
    assert_frame_equal(fr.lm(summed(X, y)).tidy(), fr.lm(X, y).tidy(), rtol=1e-7)


def test_a_nearly_perfect_fit_raises(problem):
    X, y = problem
    with pytest.raises(ValueError, match=r"lost too many digits.*nearly perfect"):
        fr.lm(summed(X, X[:, 0] + 1e-8 * y))


@pytest.mark.parametrize(
    "work",
    [
        lambda total: fr.lm(total).residuals,
        lambda total: fr.lm(total).robust(),
        lambda total: fr.lm(total).check(),
        lambda total: fr.lm(total).influence(),
        lambda total: fr.lm(total, solver="qr"),
        lambda total: fr.cross_validate(fr.lm(total)),
        lambda total: fr.lasso(total, cv=5),
        lambda total: fr.subsets(total, cv=5),
        lambda total: fr.glm(total),
        lambda total: fr.tree(total),
        lambda total: fr.lm("x0 ~ x1", total),
    ],
)
def test_what_needs_the_rows_says_so(problem, work):
    with pytest.raises(ValueError, match="needs the rows, which Moments do not hold"):
        work(summed(*problem))


def test_bad_arguments(problem, table):
    with pytest.raises(TypeError, match="Give the formula a stream"):
        fr.Moments.of("y ~ x", table)
    with pytest.raises(TypeError, match="take no weights"):
        fr.lm(summed(*problem), weights=np.ones(500))
    with pytest.raises(ValueError, match="no rows"):
        fr.lm(fr.Moments.of(problem[0][:0], problem[1][:0]))
