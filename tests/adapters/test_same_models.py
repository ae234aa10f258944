"""Changing only the import gives the same model: scikit-learn itself is the reference."""

import warnings

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, linear_model
from sklearn.model_selection import (
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)

import fastreg as fr
import fastreg.sklearn as ours

SHAPES = {"tall": (90, 6), "wide": (25, 60), "very wide": (30, 420)}
STRENGTH = "alpha" if "alpha" in linear_model.LogisticRegression().get_params() else "C"


IS_OLD = sklearn.__version__.startswith("1.7.")


def mixed(params):
    """Before 1.8, an l1_ratio also needed a penalty."""
    if not IS_OLD or "l1_ratio" not in params:
        return params
    penalty = {0: "l2", 1: "l1"}.get(params["l1_ratio"], "elasticnet")
    return params | {"penalty": penalty} | ({} if penalty == "elasticnet" else {"l1_ratio": None})


def sample(shape="tall", targets=None, density=1.0):
    n, p = SHAPES.get(shape, shape)
    rng = np.random.default_rng(n + p)
    X = (rng.normal(size=(n, p)) * np.linspace(0.5, 3, p) + 1) * (rng.random((n, p)) < density)
    Y = X[:, :4] @ rng.normal(size=(4, targets or 1)) + rng.normal(size=(n, targets or 1)) + 2
    return X, Y if targets else Y[:, 0], rng.uniform(0.2, 3, n)


def compare(name, X, y, weights=None, atol=1e-8, theirs=None, **params):
    """`theirs` are settings that make scikit-learn converge."""
    found = getattr(ours, name)(**params).fit(X, y, sample_weight=weights)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = getattr(linear_model, name)(**params | (theirs or {}))
        expected.fit(X, y, sample_weight=weights)
    for member, value in vars(expected).items():
        if not member.endswith("_") or member == "solver_" or value is None:
            continue
        assert np.shape(getattr(found, member)) == np.shape(value), member
        if isinstance(value, dict):
            assert [*getattr(found, member)] == [*value]
            assert_allclose(
                [*getattr(found, member).values()], [*value.values()], atol, atol, err_msg=member
            )
        elif np.asarray(value).dtype == object or member == "classes_":
            assert_array_equal(getattr(found, member), value, strict=True)
        elif member != "n_iter_":
            margin = max(atol, 1e-3 * (member == "dual_gap_"))
            assert_allclose(getattr(found, member), value, atol, margin, err_msg=member)
    for method in "predict_proba", "decision_function", "predict":
        if hasattr(expected, method):
            values = getattr(expected, method)(X)
            assert getattr(found, method)(X).dtype == values.dtype or IS_OLD
            if values.dtype.kind == "f":
                assert_allclose(getattr(found, method)(X), values, 30 * atol, 30 * atol)
    assert found.score(X, y) == pytest.approx(expected.score(X, y), abs=10 * atol)
    return found


EVERY_SETTING = pytest.mark.parametrize(
    ("shape", "intercept", "weighted"),
    [(shape, *flags) for shape in SHAPES for flags in [(True, False), (True, True), (False, True)]],
)
TIGHT = {"tol": 1e-13, "max_iter": 100_000}


@EVERY_SETTING
@pytest.mark.parametrize("targets", [None, 1, 3])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "RidgeCV", "Lasso", "ElasticNet"])
def test_regressors(name, shape, intercept, weighted, targets):
    X, y, weights = sample(shape, targets)
    options = (
        {"theirs": TIGHT, "alpha": 0.2, "atol": 1e-5} if name in ("Lasso", "ElasticNet") else {}
    )
    compare(name, X, y, weights if weighted else None, fit_intercept=intercept, **options)


@pytest.mark.parametrize("shape", ["tall", "wide", (1500, 450)])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "RidgeCV", "Lasso"])
def test_sparse_and_zero_weights(name, shape):
    X, y, weights = sample(shape, density=0.1)
    weights[::9] = 0
    options = {"LinearRegression": {"tol": 1e-13}, "RidgeCV": {}, "Ridge": TIGHT}
    options["Lasso"] = TIGHT | {"alpha": 0.05}
    compare(name, sparse.csr_array(X), y, weights, 1e-6, **options[name])


@pytest.mark.parametrize("shape", ["tall", "wide"])
@pytest.mark.parametrize(("name", "params"), [("LinearRegression", {}), ("Ridge", {"alpha": 1e-9})])
def test_dependent_columns_and_rows_get_the_shortest_solution(name, params, shape):
    X, y, weights = sample(shape, 2)
    X = np.c_[X, X[:, 0] - 2 * X[:, 1], np.full(len(X), 3.0), np.eye(3)[np.arange(len(X)) % 3]]
    X[3] = X[6]
    if name == "Ridge":
        shortest = linear_model.LinearRegression().fit(X, y, weights).coef_
        assert_allclose(ours.Ridge(**params).fit(X, y, weights).coef_, shortest, atol=1e-4)
    else:
        compare(name, X, y, weights)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "RidgeCV", "Lasso"])
def test_nothing_varies(name):
    X, y, _ = sample()
    compare(name, np.ones_like(X), y)


@pytest.mark.skipif(IS_OLD, reason="its tol is only for sparse X")
def test_tol_cuts_off_singular_values_and_says_so():
    X, y, _ = sample()
    X[:, 0] *= 1e9
    with pytest.warns(fr.RankWarning, match="tol=0"):
        compare("LinearRegression", X, y, atol=1e-6)
    assert_allclose(ours.LinearRegression(tol=0).fit(X, y).coef_, fr.lm(X, y).coef[1:])


def test_ridge_keeps_its_digits_on_powers():
    X, y = np.linspace(2, 5, 200)[:, None] ** np.arange(1, 8), np.sin(np.arange(200) / 30)
    compare("Ridge", X, y, atol=1e-7, theirs={"solver": "svd"}, alpha=1e-6)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "ElasticNet"])
def test_positive(name):
    X, y, weights = sample(targets=2)
    theirs = {} if name == "LinearRegression" else TIGHT
    assert compare(name, X, y, weights, 1e-5, theirs, positive=True).coef_.min() == 0


@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_an_alpha_for_each_target(shape):
    X, y, _ = sample(shape, 3)
    compare("Ridge", X, y, alpha=np.array([0.1, 40, 0.1]))
    with pytest.raises(ValueError, match="3 targets"):
        ours.Ridge(alpha=np.array([1, 2])).fit(X, y)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "PoissonRegressor"])
def test_float32(name):
    X, y, _ = sample()
    assert compare(name, X.astype("f4"), abs(y).astype("f4"), atol=3e-3).coef_.dtype == "f4"


@pytest.mark.parametrize("shape", ["tall", "wide"])
@pytest.mark.parametrize("targets", [None, 3])
@pytest.mark.parametrize(
    "params",
    [
        {"store_cv_results": True},
        {"store_cv_results": True, "scoring": "neg_mean_absolute_error"},
        {"alpha_per_target": True},
        {"cv": 4},
        {"cv": ShuffleSplit(3, random_state=0), "scoring": "neg_root_mean_squared_error"},
        {"cv": 3, "scoring": "neg_mean_absolute_error"},
    ],
)
def test_ridge_cv(params, shape, targets):
    X, y, weights = sample(shape, targets)
    compare("RidgeCV", X, y, weights, alphas=[30, 1e-3, 2, 1e7, 0.3], **params)


def test_ridge_cv_scores_each_target():
    compare("RidgeCV", *sample(targets=3), alpha_per_target=True, scoring="r2")


@EVERY_SETTING
def test_elastic_net_cv(shape, intercept, weighted):
    X, y, weights = sample(shape)
    params = {"l1_ratio": [0.3, 0.9], "alphas": 8, "eps": 0.02, "fit_intercept": intercept}
    compare("ElasticNetCV", X, y, weights if weighted else None, 1e-5, TIGHT, **params)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"positive": True},
        {"alphas": [0.01, 1, 0.1]},
        {"cv": KFold(4, shuffle=True, random_state=1)},
        {"cv": TimeSeriesSplit(3)},
        {"cv": LeaveOneOut(), "alphas": 3},
    ],
)
@pytest.mark.parametrize("store", [np.asarray, sparse.csc_array])
def test_lasso_cv(params, store):
    if IS_OLD and "positive" in params:
        pytest.skip("its grid ignores the signs")
    X, y, _ = sample((53, 7))
    compare("LassoCV", store(X), y, None, 1e-6, TIGHT, **params)


def labelled(shape, n_classes, density=1.0):
    X, Y, weights = sample(shape, n_classes, density)
    return X, np.array(list("dacb"))[(Y - Y.mean(axis=0)).argmax(axis=1)], weights


@EVERY_SETTING
@pytest.mark.parametrize("n_classes", [2, 4])
def test_logistic(shape, intercept, weighted, n_classes):
    X, y, weights = labelled(shape, n_classes)
    params = {"class_weight": "balanced" if weighted else None, "fit_intercept": intercept}
    theirs = {"solver": "newton-cg", "tol": 1e-12}
    compare("LogisticRegression", X, y, weights if weighted else None, 1e-4, theirs, **params)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "params",
    [
        {STRENGTH: 0.2, "class_weight": {"a": 3}},
        {STRENGTH: 0 if STRENGTH == "alpha" else np.inf},
        {"l1_ratio": 1.0, "solver": "saga"},
        {"l1_ratio": 0.4, "solver": "saga"},
    ],
)
def test_logistic_penalties(params, store, n_classes):
    (X, y, _), params = labelled((200, 6), n_classes, 0.3), mixed(params)
    theirs = {"tol": 1e-10, "max_iter": 100_000}
    found = compare("LogisticRegression", X, y, None, 1e-4, theirs, **params)
    assert_allclose(
        ours.LogisticRegression(**params).fit(store(X), y).coef_, found.coef_, atol=1e-4
    )


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_liblinear_penalises_the_intercept(l1_ratio):
    X, y, weights = labelled("tall", 2)
    params = mixed({"solver": "liblinear", "l1_ratio": l1_ratio, "intercept_scaling": 2.0})
    compare("LogisticRegression", X, y, weights, 1e-4, {"tol": 1e-9, "max_iter": 9999}, **params)
    with pytest.raises(FutureWarning if IS_OLD else ValueError, match="multiclass"):
        ours.LogisticRegression(solver="liblinear").fit(*labelled("tall", 3))


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_unscaled_data_reaches_the_optimum(load):
    X, y = load(return_X_y=True)
    theirs = {"solver": "newton-cholesky", "tol": 1e-13}
    found = compare("LogisticRegression", X, y, None, 1e-6, theirs)
    assert_allclose(ours.LogisticRegression().fit(X + 1e7, y).coef_, found.coef_, atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("distance", [1e6, 1e9])
def test_a_sparse_column_far_from_zero(n_classes, distance):
    X, y, _ = labelled((200, 6), n_classes, 0.3)
    expected = ours.LogisticRegression().fit(X, y)
    moved = sparse.csr_array(X + distance * (np.arange(6) == 0))
    found = ours.LogisticRegression().fit(moved, y)
    assert found.n_iter_[0] < 50
    assert_allclose(found.coef_, expected.coef_, atol=1e-6)
    assert_allclose(found.predict_proba(moved), expected.predict_proba(X), atol=1e-5)
    assert moved[:, [0]].min() > distance / 2


def assert_optimal(fit, X, y, l1_ratio, atol):
    """The optimality conditions of the summed loss, at the default strength."""
    errors = fit.predict_proba(X) - (y[:, None] == fit.classes_)
    errors, coef = errors[:, -len(fit.coef_) :], fit.coef_
    slope = (X.T @ errors).T + (1 - l1_ratio) * coef
    misses = np.where(coef, abs(slope + l1_ratio * np.sign(coef)), abs(slope) - l1_ratio)
    assert max(misses.max(), abs(errors.sum(axis=0)).max()) < atol * len(y)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize(
    ("shape", "density"), [((30_000, 10), 1.0), ((60, 2500), 1.0), ((3000, 5000), 0.01)]
)
def test_large_logistic_fits_are_optimal_on_any_threads(
    shape, density, l1_ratio, n_classes, monkeypatch
):
    X, y, _ = labelled(shape, n_classes, density)
    X = X if density == 1 else sparse.csr_array(X)
    estimator = ours.LogisticRegression(**mixed({"l1_ratio": l1_ratio}), tol=1e-6)
    coef = estimator.fit(X, y).coef_
    assert_optimal(estimator, X, y, l1_ratio, 1e-5)
    monkeypatch.setattr("fastreg.passes.threads.usable_cores", lambda: 1)
    assert_array_equal(estimator.fit(X, y).coef_, coef)


@pytest.mark.parametrize(
    "params", [{"l1_ratio": 0.5}, {"l1_ratio": 1.0, "solver": "liblinear"}, {"l1_ratio": 1.0}]
)
def test_weights_are_repeated_rows_under_a_wide_lasso(params):
    X, y, _ = labelled((40, 900), 2)
    counts, estimator = np.arange(40) % 3, ours.LogisticRegression(**mixed(params))
    coef = estimator.fit(X, y, counts).coef_
    X, y = X.repeat(counts, 0), y.repeat(counts)
    assert_allclose(coef, estimator.fit(sparse.csr_array(X), y).coef_, atol=2e-3)
    assert np.count_nonzero(coef)


@pytest.mark.parametrize("fault", ["rare column", "rare class", "outlier", "gap"])
def test_a_sample_that_is_unlike_the_rows(fault):
    X, y, _ = labelled((40_000, 5), 2)
    if fault == "rare column":
        X[:, 4] = np.arange(len(X)) % 9973 == 5
    elif fault == "rare class":
        y[[3, 50]] = "z"
    else:
        X[1, 0] = 1e5 if fault == "outlier" else np.nan
    if fault == "gap":
        with pytest.raises(ValueError, match="NaN"):
            ours.LogisticRegression().fit(X, y)
    else:
        assert_optimal(ours.LogisticRegression().fit(X, y), X, y, 0.0, 1e-6)


@EVERY_SETTING
def test_poisson(shape, intercept, weighted):
    X, y, weights = sample(shape)
    counts, theirs = np.exp(y / 5).round(), {"solver": "newton-cholesky", "tol": 1e-13}
    compare(
        "PoissonRegressor",
        X,
        counts,
        weights if weighted else None,
        1e-5,
        theirs,
        fit_intercept=intercept,
    )


@pytest.mark.parametrize(("alpha", "scale"), [(0, 1), (1e-3, 1e6), (1e-3, 1e-3)])
def test_poisson_at_any_scale(alpha, scale):
    X, y, _ = sample()
    theirs = {"solver": "newton-cholesky", "tol": 1e-12 * scale}
    compare("PoissonRegressor", X, np.exp(y / 5) * scale, None, 1e-6, theirs, alpha=alpha)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "PoissonRegressor"])
def test_a_wild_row_of_no_weight_is_ignored(name):
    X, y, weights = sample()
    X[0], weights[0], y = 1e7, 0.0, np.exp(y / 5)
    found, expected = (getattr(ours, name)().fit(X[i:], y[i:], weights[i:]) for i in (0, 1))
    assert_allclose(found.coef_, expected.coef_, 1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("weight", [0, 1e-7])
def test_a_class_of_almost_no_weight_ends_quickly(n_classes, weight):
    X, y, _ = labelled("tall", n_classes)
    fit = ours.LogisticRegression(class_weight={"a": weight}).fit(X, y)
    assert fit.n_iter_[0] < 100
    assert "a" not in fit.predict(X)


def classes_of(y, count):
    return np.array([*"abc"])[np.searchsorted(np.quantile(y, [0.3, 0.7][: count - 1]), y)]


@pytest.mark.parametrize("power", [None, 0, 1, 1.5, 2, 3])
@pytest.mark.parametrize("alpha", [0, 0.3])
def test_gamma_and_tweedie(power, alpha):
    X, y, weights = sample()
    name, more = ("GammaRegressor", {}) if power is None else ("TweedieRegressor", {"power": power})
    exact = {"solver": "newton-cholesky", "tol": 1e-13, "max_iter": 1000}
    found = compare(name, X / 3, np.exp(y / 8), weights, 1e-5, exact, alpha=alpha, **more)
    assert found.solver_ == "fastreg"


def test_models_that_are_left_to_the_namesake():
    X, y, _ = sample()
    compare("TweedieRegressor", X, abs(y), power=0, link="log")
    compare("QuantileRegressor", X, y, alpha=0.01)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_quantile(intercept):
    compare("QuantileRegressor", *sample(), alpha=0, quantile=0.8, fit_intercept=intercept)


@pytest.mark.parametrize("count", [2, 3, "labels"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RidgeClassifier", {}),
        ("RidgeClassifier", {"class_weight": "balanced"}),
        ("RidgeClassifierCV", {"alphas": [1, 30, 1000], "store_cv_results": True}),
        ("RidgeClassifierCV", {"alphas": [1, 30, 1000], "cv": 3}),
    ],
)
def test_ridge_classifiers(name, settings, count):
    X, y, weights = sample()
    labels = (np.c_[y, X[:, 0]] > 1) * 1 if count == "labels" else classes_of(y, count)
    found = compare(name, X, labels, None if "cv" in settings else weights, **settings)
    assert_array_equal(
        found.predict(X),
        getattr(linear_model, name)(**settings)
        .fit(X, labels, None if "cv" in settings else weights)
        .predict(X),
    )


@pytest.mark.parametrize("count", [2, 3])
def test_a_ridge_classifier_scores_the_rows_left_out(count):
    X, y, _ = sample()
    found = ours.RidgeClassifierCV([5.0], scoring="accuracy").fit(X, labels := classes_of(y, count))
    expected = cross_val_score(ours.RidgeClassifier(5.0), X, labels, cv=LeaveOneOut()).mean()
    assert found.best_score_ == pytest.approx(expected)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scoring": "neg_log_loss", "class_weight": "balanced"},
        {"refit": False, "fit_intercept": False},
        {"l1_ratios": [0.2, 0.9], "solver": "saga", "scoring": "neg_log_loss"},
        {"use_legacy_attributes": False},
    ],
)
def test_logistic_cv(settings, count):
    known = linear_model.LogisticRegressionCV().get_params()
    settings = {key: value for key, value in settings.items() if key in known}
    settings |= {"penalty": "elasticnet"} if "l1_ratios" in settings and IS_OLD else {}
    X, y, weights = sample()
    labels = classes_of(y + 3 * np.sin(np.arange(90)), count)
    exact = {"tol": 1e-9, "max_iter": 20_000}
    weights = None if "solver" in settings else weights  # with which saga stops far too soon
    compare(
        "LogisticRegressionCV",
        X - 1,
        labels,
        weights,
        3e-4,
        exact,
        Cs=[0.2, 2, 0.6],
        cv=3,
        tol=1e-7,
        **settings,
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("name", "settings"),
    [("lasso_path", {"eps": 0.1}), ("enet_path", {"alphas": [0.3, 2, 1], "positive": True})],
)
def test_paths(name, settings, shape):
    X, y, _ = sample(shape)
    alphas, coefs, gaps = getattr(ours, name)(X, y, tol=1e-9, **settings)
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(linear_model, name)(X, y, **TIGHT, **settings)
        assert getattr(ours, name)(X, np.c_[y, y], alphas=[1.0])[1].shape == (2, X.shape[1], 1)
    assert_allclose(alphas, expected[0])
    assert_allclose(coefs, expected[1], atol=1e-5)
    assert gaps.max() < 1e-6
