"""Settings that concern the solver, and the warnings that a fit may give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, exceptions, linear_model

import fastreg as fr
import fastreg.sklearn as ours
from fastreg.passes import threads

HAS_ALPHA = "alpha" in linear_model.LogisticRegression().get_params()
UNPENALISED = {"alpha": 0} if HAS_ALPHA else {"C": np.inf}
IRIS = datasets.load_iris(return_X_y=True)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("Lasso", {"alpha": 1e-3, "warm_start": True}),
        ("ElasticNet", {"alpha": 1e-3, "selection": "random", "random_state": 1}),
        ("LassoCV", {"alphas": 3}),
        ("ElasticNetCV", {"alphas": 3}),
        ("Ridge", {"solver": "sag", "random_state": 1}),
        ("LogisticRegression", {"warm_start": True}),
        ("PoissonRegressor", {"warm_start": True}),
    ],
)
def test_a_small_max_iter_stops_where_scikit_learn_does(name, params):
    found, expected = (getattr(m, name)(max_iter=2, **params) for m in (ours, linear_model))
    for _ in range(2):
        for estimator in found, expected:
            with pytest.warns(exceptions.ConvergenceWarning):
                estimator.fit(*IRIS)
        assert_array_equal(found.coef_, expected.coef_)
        assert_array_equal(found.n_iter_, expected.n_iter_)
        assert_allclose(found.predict(IRIS[0]), expected.predict(IRIS[0]))
    optimum = getattr(ours, name)(**params).fit(*IRIS)
    assert not np.allclose(found.coef_, optimum.coef_)
    assert_array_equal(found.set_params(max_iter=5000).fit(*IRIS).coef_, optimum.coef_)


def test_a_gram_matrix_is_checked():
    X, y = np.random.default_rng(0).normal(size=(150, 4)), IRIS[1]
    given = ours.Lasso(0.01, fit_intercept=False, precompute=X.T @ X, tol=1e-9).fit(X, y)
    assert_allclose(given.coef_, ours.Lasso(0.01, fit_intercept=False).fit(X, y).coef_, atol=1e-6)
    with pytest.raises(ValueError, match="Gram"):
        given.fit(2 * X, y)


@pytest.mark.parametrize("category", [fr.ConvergenceWarning, exceptions.ConvergenceWarning])
def test_either_filter_matches_a_fit_that_stops_short(category, monkeypatch):
    monkeypatch.setattr("fastreg.penalised.quasi_newton._MOST_STEPS", 2)
    with pytest.warns(category) as caught:
        ours.LogisticRegression().fit(*IRIS)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("n_jobs", "expected"), [(1, 1), (3, 3), (-1, 4), (-3, 2), (-9, 1)])
def test_n_jobs_bounds_the_threads_that_fit_and_predict(n_jobs, expected, monkeypatch):
    counts, job = [1], threads._Job
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    monkeypatch.setattr(threads, "_Job", lambda *given: counts.append(given[3]) or job(*given))
    X = np.random.default_rng(0).random((200_000, 20))
    ours.LinearRegression(n_jobs=n_jobs).fit(X, X[:, 0]).predict(X)
    assert max(counts) == expected


@pytest.mark.parametrize("weights", [-1.0, np.zeros(150), np.ones(3), np.full(150, np.nan)])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        ours.Ridge().fit(*IRIS, sample_weight=weights)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_one_class_apart_from_the_others(store):
    with pytest.warns(fr.SeparationWarning):
        ours.LogisticRegression(**UNPENALISED).fit(store(IRIS[0]), IRIS[1])


@pytest.mark.parametrize("shape", [(300, 3), (40_000, 10), (2000, 100)])
def test_a_level_at_which_a_class_never_occurs(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = (X[:, :3] + rng.gumbel(size=(len(X), 3))).argmax(axis=1)
    estimator = ours.LogisticRegression(**UNPENALISED).fit(X, y)
    X[:, -1] = np.isin(np.arange(len(X)), np.flatnonzero(y != 1)[:5])
    with pytest.warns(fr.SeparationWarning):
        estimator.fit(X, y)


def test_wide_data_is_separated_unless_no_count_is_zero():
    rng = np.random.default_rng(0)
    X, counts = rng.normal(size=(40, 90)), rng.poisson(1, 40)
    poisson = ours.PoissonRegressor(alpha=0).fit(X, counts + 1)
    with pytest.warns(fr.SeparationWarning):
        poisson.fit(X, counts)
    with pytest.warns(fr.SeparationWarning):
        ours.LogisticRegression(**UNPENALISED).fit(X, counts > 0)


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": None, "C": 4},
        {"penalty": "l2", "l1_ratio": 0.5},
        {"penalty": "l1", "l1_ratio": 0.5},
    ],
)
def test_a_parameter_that_is_ignored_is_pointed_out(options, arrays):
    from fastreg.sklearn import LogisticRegression

    if "penalty" not in LogisticRegression().get_params():
        pytest.skip("this scikit-learn has no such parameter")
    with pytest.warns(UserWarning, match="l1_ratio"):
        LogisticRegression(**options).fit(arrays[0], np.arange(60) % 2)


@pytest.mark.skipif("multi_class" in linear_model.LogisticRegression().get_params(), reason="1.7")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scoring", ["neg_log_loss", "neg_brier_score", "f1_macro"])
def test_a_fold_that_lacks_a_class_is_scored_as_scikit_learn_does(scoring, rng):
    X, y = rng.normal(size=(60, 2)), np.array([*"ab" * 27, *"cccccc"])
    folds = [(np.arange(20, 60), np.arange(20)), (np.arange(57), np.arange(40, 60))]
    options = {"cv": folds, "scoring": scoring, "Cs": [0.1, 1], "tol": 1e-10}
    found, expected = (
        module.LogisticRegressionCV(**options, use_legacy_attributes=False).fit(X, y).scores_
        for module in (ours, linear_model)
    )
    assert_allclose(found, expected, rtol=1e-5)
