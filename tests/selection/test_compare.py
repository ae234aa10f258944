import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import max_error, mean_squared_error
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import fastreg as fr

SCORES = ["train_rmse", "rmse", "rmse_se", "mae", "r2"]


@pytest.fixture
def positive(table):
    return table.assign(y=np.exp(table["y"] / 4) + 5)


def test_each_row_is_that_fits_validation(table):
    fits = {"small": fr.lm("y ~ x", table), "stepped": fr.step(fr.lm("y ~ .", table))}
    result = fr.compare(fits, cv=5, seed=3)
    for name, fit in fits.items():
        row, validation = result.table.loc[name], fr.cross_validate(fit, cv=5, seed=3)
        assert row["train_rmse"] == pytest.approx(np.sqrt(fit.deviance / 60))
        assert_allclose(row[["rmse", "mae", "r2"]], validation.pooled[["rmse", "mae", "r2"]])
        assert row["rmse_se"] == pytest.approx(
            (validation.scores["rmse"] ** 2).sem() / 2 / row["rmse"]
        )
    assert result.best == "stepped"
    assert (result.table[["fit_seconds", "cv_seconds"]] > 0).all(axis=None)
    assert pickle.loads(pickle.dumps(result)).table.equals(result.table)


@pytest.mark.parametrize("cv", [4, "loo"])
def test_all_fits_get_the_rows_that_they_share(table, cv):
    table.loc[:9, "z"] = np.nan
    result = fr.compare({"x": fr.lm("y ~ x", table), "z": fr.lm("y ~ z", table)}, cv=cv)
    shared = fr.lm("y ~ x - z", table)
    assert result.table.loc["x", "rmse"] == pytest.approx(
        fr.cross_validate(shared, cv).pooled["rmse"]
    )
    assert result.table.loc["x", "train_rmse"] == pytest.approx(np.sqrt(shared.deviance / 50))
    assert "the 50 rows that they all use" in str(result)


@pytest.mark.parametrize(
    ("response", "back"),
    [
        ("log(y)", np.exp),
        ("log(y - 4, base = 2)", lambda p: 2**p + 4),
        ("sqrt(y)", np.square),
        ("I(1 / y)", lambda p: 1 / p),
        ("I((y^-0.5 - 1) / -0.5)", lambda p: (1 - p / 2) ** -2),
        ("I(10 - 2 * y)", lambda p: (10 - p) / 2),
    ],
)
def test_a_transformed_response_is_scored_on_the_original_scale(positive, response, back):
    fit = fr.lm(f"{response} ~ x + z", positive)
    row = fr.compare({"other": fit, "plain": fr.lm("y ~ x", positive)}).table.loc["other"]
    held_out = back(fr.cross_validate(fit).predictions)
    assert row["rmse"] == pytest.approx(fr.metrics.rmse(positive["y"], held_out))
    assert row["train_rmse"] == pytest.approx(fr.metrics.rmse(positive["y"], back(fit.fitted)))


def test_responses_that_cannot_be_brought_together_are_refused(positive):
    plain, X, y = fr.lm("y ~ x", positive), positive[["x"]], positive["y"]
    others = [fr.lm(f"{left} ~ x", positive) for left in ("sin(y)", "w", "I((y - 6)^2)")]
    for other in *others, fr.lm(X, np.log(y)), fr.lm(X, y.to_numpy()[::-1]):
        with pytest.raises(ValueError, match="cannot be brought to one scale"):
            fr.compare({"plain": plain, "other": other})
    with pytest.raises(ValueError, match="cannot be brought to one scale"):
        fr.compare({"a": fr.lm(X, 1e9 + y), "b": fr.lm(X, 1e9 - y)})


def test_an_estimator_borrows_columns_and_weights(table):
    table.loc[4, "x"] = np.nan
    estimator = LinearRegression()
    fits = {"null": fr.lm("y ~ 1", table, weights="w"), "theirs": estimator}
    found = fr.compare(fits | {"ours": fr.lm("y ~ x + g", table, weights="w")}, cv=3).table
    assert_allclose(found.loc["theirs", SCORES], found.loc["ours", SCORES])
    assert not hasattr(estimator, "coef_")


def test_an_estimator_is_not_handicapped(table):
    fits = {
        "ours": fr.lm("y ~ x + z", table, weights="w"),
        "pipeline": make_pipeline(StandardScaler(), LinearRegression()),
        "knn": KNeighborsRegressor(),
    }
    result = fr.compare(fits, cv=3)
    assert_allclose(result.table.loc["pipeline", SCORES], result.table.loc["ours", SCORES])
    assert "'knn' takes no weights" in str(result)
    assert "'pipeline' takes no" not in str(result)
    exposed = {"ours": fr.lm("y ~ x + offset(z)", table), "theirs": LinearRegression()}
    assert fr.compare(exposed, cv=3).table.loc["theirs", "rmse"] == pytest.approx(
        fr.cross_validate(fr.lm("y ~ x + z", table), cv=3).pooled["rmse"]
    )


def test_a_gap_does_not_spread_along_a_borrowed_row(table):
    table.loc[::4, "z"] = np.nan
    fits = {
        "ours": fr.tree("y ~ x + z", table, missing="impute"),
        "theirs": make_pipeline(SimpleImputer(), LinearRegression()),
    }
    borrowed, given = (fr.compare(fits, cv=3, X=X).table for X in (None, table[["x", "z"]]))
    assert_allclose(borrowed[SCORES], given[SCORES])


def test_rows_are_matched_by_label_and_columns_found_in_any_fit(table):
    X, y, mixed = table[["x", "site"]], table["y"], table.sample(frac=1, random_state=0)
    ours, theirs = fr.lm("y ~ x + site", table), {"theirs": LinearRegression()}
    expected = fr.cross_validate(ours, cv=3, groups="site").pooled["rmse"]
    fits = {"array": fr.lm(X.to_numpy(), y.to_numpy()), "ours": ours} | theirs
    for result in (
        fr.compare(fits, cv=3, groups="site", X=mixed[["x", "site"]]),
        fr.compare(theirs, cv=3, groups="site", X=X, y=mixed["y"]),
    ):
        assert_allclose(result.table["rmse"], expected)


def test_estimators_alone(table):
    X, y = table[["x", "z"]], table["y"]
    found = fr.compare(
        {"linear": LinearRegression(), "knn": KNeighborsRegressor(1)}, X=X, y=y
    ).table
    assert found.loc["linear", "rmse"] == pytest.approx(
        fr.cross_validate(fr.lm(X, y)).pooled["rmse"]
    )
    assert found.loc["knn", "train_rmse"] == 0 < found.loc["knn", "rmse"]
    labels = np.where(y > 2, "high", "low")
    assert fr.compare({"logistic": LogisticRegression()}, X=X, y=labels).table["auc"].item() > 0.9


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # its successor needs scikit-learn 1.10
def test_classifiers_are_compared_by_deviance_and_auc(table):
    table["event"] = table["y"] > 2
    fits = {
        "null": fr.glm("event ~ 1", table, family="binomial"),
        "ours": fr.glm("event ~ x + w", table, family="binomial"),
        "theirs": LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-12),
    }
    result = fr.compare(fits, cv=3)
    scores = result.table[["train_deviance", "deviance", "auc", "precision", "specificity"]]
    assert_allclose(scores.loc["theirs"], scores.loc["ours"], rtol=1e-6)
    assert scores.loc["ours", "train_deviance"] == pytest.approx(fits["ours"].deviance / 60)
    assert result.best != "null"
    assert "Least held-out deviance" in str(result)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_a_classifier_beside_counts_of_successes(table):
    table["s"] = np.random.default_rng(0).binomial(6, 1 / (1 + np.exp(-table["x"])))
    table["f"] = 6 - table["s"]
    logistic = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-12)
    fits = {
        "ours": fr.glm("cbind(s, f) ~ x", table, family="binomial"),
        "weighted": logistic,
        "repeated": GridSearchCV(logistic, {}, cv=2),  # names no sample_weight
    }
    result = fr.compare(fits, cv=3)
    scores = result.table[["train_deviance", "deviance", "auc"]].to_numpy()
    assert_allclose(scores[1:], scores[[0, 0]], rtol=1e-6)
    assert "takes no weights" not in str(result)
    fits["ours"] = fr.glm("cbind(s / 7, f) ~ x", table, family="quasibinomial")
    with pytest.raises(ValueError, match="a row for each trial"):
        fr.compare(fits, cv=3)


@pytest.mark.parametrize("names", [["c", "a", "b"], [3, 1, 2], [3.0, 1.0, 2.0], [-1, 1, 1]])
def test_classifiers_alone_take_any_labels(table, names):
    X, y = table[["x", "z"]], np.array(names)[np.digitize(table["y"], [1, 3])]
    folds, model = np.arange(60) % 3, LogisticRegression()
    found = fr.compare({"logistic": model}, folds, X=X, y=y).table
    predicted = cross_val_predict(model, X, y, cv=PredefinedSplit(folds))
    if len(set(names)) > 2:
        assert found["error_rate"].item() == pytest.approx((predicted != y).mean())
    else:
        assert found["recall"].item() == pytest.approx((predicted[y == 1] == 1).mean())


def test_the_figure_keeps_names_as_text(table):
    result = fr.compare({"$a$": fr.lm("y ~ x", table), "<i>": fr.lm("y ~ z", table)})
    labels = [label.get_text() for label in result.plot().axes[0].get_yticklabels()]
    assert labels == [r"\$a\$", "<i>"]
    assert "&lt;i&gt;" in result._repr_html_()


def test_bad_arguments(table):
    fit = fr.lm("y ~ x", table)
    for fits, options, message in [
        ([fit], {}, "takes a dict of fits"),
        ({"a": fit, "b": "y ~ z"}, {}, "'b' must be an object with fit and predict, or a fit"),
        ({"a": fit, "b": fr.lm("y ~ x", table[:50])}, {}, "must be of the same data"),
        ({"a": fit.update(". ~ 1"), "b": LinearRegression()}, {}, "No fit has a predictor"),
        ({"a": LinearRegression()}, {}, "Pass X= and y="),
        ({"a": fit, "b": LinearRegression()}, {"X": np.ones((3, 1))}, "X has 3 rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fr.compare(fits, **options)


class Plain:
    def fit(self, X, y):
        X -= 100  # harms only a copy
        self.coef = np.linalg.lstsq(np.c_[np.ones(len(X)), X + 100], y)[0]

    def predict(self, X):
        return self.coef[0] + X @ self.coef[1:]


def test_plain_objects_and_functions_compete_and_a_tie_has_no_winner(table):
    fits = {"fit": fr.lm("y ~ x + g", table), "plain": Plain(), "function": fr.lm}
    result = fr.compare(fits | {"null": fr.lm("y ~ 1", table)}, cv=3)
    assert_allclose(
        result.table.loc[["plain", "function"], "rmse"], result.table.loc["fit", "rmse"]
    )
    assert (result.best, result.leaders) == (None, ("fit", "plain", "function"))
    assert "fit, plain, function (tied)" in str(result)
    assert not hasattr(fits["plain"], "coef")
    exact = table.assign(y=table["x"] / 3)
    assert fr.compare({"ours": fr.lm("y ~ x", exact), "theirs": LinearRegression()}).best is None


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, dict])
def test_a_pipeline_gets_named_columns_and_never_the_response(table, container):
    table.index += 100
    table.loc[104, "x"] = np.nan
    data = table if container is pd.DataFrame else container(table.to_dict("list"))
    encode = make_column_transformer((OneHotEncoder(drop="first"), ["g"]), remainder="passthrough")
    pick = FunctionTransformer(lambda frame: frame[["x", "g[T.b]", "g[T.c]"]])
    fits = {"ours": fr.lm("y ~ x + g", data)}
    fits |= {i: make_pipeline(step, LinearRegression()) for i, step in enumerate([encode, pick])}
    fits["searched"] = GridSearchCV(fits[0], {}, cv=2)
    assert fr.compare(fits, cv=3).leaders == tuple(fits)


def test_custom_metrics_see_every_held_out_prediction_and_the_weights(table):
    fit = fr.lm("y ~ x", table, weights="w")
    metrics = {"mse": mean_squared_error, "own": fr.metrics.mae}
    row = fr.compare({"a": fit}, cv=3, repeats=2, metrics=metrics).table.loc["a"]
    assert_allclose(row[["mse", "own"]], [row["rmse"] ** 2, row["mae"]])
    with pytest.raises(TypeError, match="max_error must take weights"):
        fr.compare({"a": fit}, metrics=[max_error])
    plain = fr.lm("y ~ x", table)
    worst = abs(fr.cross_validate(plain, "loo").predictions - table["y"]).max()
    found = fr.compare({"a": plain}, "loo", metrics=[max_error]).table
    assert found["max_error"].item() == pytest.approx(worst)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_prediction_outside_the_range_has_no_deviance(table, family):
    class Overshoots(Plain):
        def predict(self, X):
            return np.where(X[:, 0] > 0, 1.0, -4.0)

    table["event"] = 1.0 * (table["x"] > 0)
    fits = {"null": fr.glm("event ~ 1", table, family=family), "over": Overshoots()}
    result = fr.compare(fits, cv=3, X=table[["x"]].to_numpy())
    assert np.isnan(result.table.loc["over", "deviance"])
    assert result.best == "null"


def test_no_estimator_is_shown_the_response(table):
    theirs, absorbed = {"theirs": LinearRegression()}, {"ours": fr.lm("y ~ x | g", table)}
    with pytest.raises(ValueError, match="cannot be lent"):
        fr.compare(absorbed | theirs)
    encode = make_column_transformer((OneHotEncoder(drop="first"), ["g"]), remainder="passthrough")
    assert fr.compare(absorbed | {"p": make_pipeline(encode, LinearRegression())}).best is None
    for call in (
        lambda X: fr.compare({"ours": fr.lm("exp(y) ~ x", table)} | theirs, X=X),
        lambda X: fr.compare(theirs, X=X, y=table["y"]),
        lambda X: fr.benchmark(theirs, {"d": (X, table["y"])}),
    ):
        with pytest.raises(ValueError, match="X holds the response"):
            call(table[["x", "y"]])
    assert fr.compare(theirs, X=table[["x", "y"]], y=table["z"].to_numpy()).best == "theirs"
