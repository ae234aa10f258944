import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import metrics, model_selection

import fastreg as fr
from reference.refits import awkward_designs, out_of_fold, quiet_lm

DESIGNS = awkward_designs()
FOLDS = np.arange(120) * 7 % 5


def refit(X, y, _):
    return quiet_lm(X, y)


@pytest.mark.parametrize("cv", [FOLDS, "loo"], ids=["folds", "loo"])
@pytest.mark.parametrize("name", DESIGNS)
def test_shortcuts_match_refits(name, cv):
    X, y, rtol = DESIGNS[name]
    expected = out_of_fold(refit, X, y, np.arange(120) if isinstance(cv, str) else cv)
    result = fr.cross_validate(quiet_lm(X, y), cv=cv)
    rmse = fr.metrics.rmse(y, expected)
    assert_allclose(result.predictions, expected, rtol=0, atol=1e3 * rtol * rmse)
    assert result.pooled["rmse"] == pytest.approx(rmse, rel=100 * rtol)


def test_many_nearly_collinear_rows_with_a_wild_one(rng):
    X = rng.standard_normal((80_000, 4))
    y = X.sum(axis=1) + 1e-3 * rng.standard_normal(len(X))
    X[:, 1], X[0, 2] = X[:, 0] + 1e-7 * X[:, 1], 1e9
    folds = np.arange(len(X)) % 3
    found = fr.cross_validate(fr.lm(X, y), cv=folds).predictions
    assert_allclose(found, out_of_fold(refit, X, y, folds), rtol=1e-7, atol=1e-6)


@pytest.mark.parametrize("cv", [FOLDS, "loo"], ids=["folds", "loo"])
def test_weights_offsets_and_dropped_rows(rng, cv):
    X, y, _ = DESIGNS["plain"]
    weights, offset, gappy = rng.integers(0, 3, 120), X[:, 0] ** 2, np.where(y > 2, np.nan, y)
    folds = np.arange(120) if isinstance(cv, str) else cv

    def weighted(X, y, rows):
        return fr.lm(X, y, weights=weights[rows], missing="drop")

    expected = out_of_fold(weighted, X, gappy - offset, folds) + offset + 0 * gappy
    fit = fr.lm(X, gappy, weights=weights, offset=offset, missing="drop")
    result = fr.cross_validate(fit, cv=cv)
    assert_allclose(result.predictions, expected)
    assert len(result.scores) == (fit.nobs if isinstance(cv, str) else 5)
    for name, value in result.pooled.items():
        score = getattr(fr.metrics, name)
        assert value == pytest.approx(score(gappy, expected, weights=weights, missing="drop"))


@pytest.mark.parametrize("cv", [np.arange(60) % 4, "loo"], ids=["folds", "loo"])
@pytest.mark.parametrize("level", ["_a", "d"], ids=["baseline", "other"])
def test_a_level_in_one_fold_only(table, level, cv):
    table.loc[8, "g"] = level
    X = np.c_[table["x"], table["g"].to_numpy()[:, None] == sorted(set(table["g"]))[1:]]
    y, folds = table["y"].to_numpy(), np.arange(60) if isinstance(cv, str) else cv
    for fit in fr.lm("y ~ x + g", table), fr.lm(X, y), fr.glm(X, y, family="gaussian"):
        with pytest.warns(fr.RankWarning, match=r"do not determine (g\[T.[cd]\]|x3), as when"):
            found = fr.cross_validate(fit, cv=cv).predictions
        assert_allclose(found, out_of_fold(refit, X, y, folds))


def test_a_sparse_matrix(rng):
    X, y = rng.standard_normal((120, 4)) * (rng.random((120, 4)) < 0.12), DESIGNS["plain"][1]
    found = fr.cross_validate(fr.lm(sparse.csr_array(X), y), cv=FOLDS).predictions
    assert_allclose(found, out_of_fold(refit, X, y, FOLDS))


SPLITTERS = {
    "time": model_selection.TimeSeriesSplit(3, gap=4, max_train_size=50),
    "groups": model_selection.GroupKFold(3),
    "overlapping": model_selection.ShuffleSplit(4, test_size=0.3, train_size=0.5, random_state=0),
    "repeated": model_selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
}


@pytest.mark.parametrize(
    "model", [fr.lm, lambda X, y: fr.glm(X, y, family="gaussian")], ids=["lm", "glm"]
)
@pytest.mark.parametrize("name", SPLITTERS)
def test_splitters(name, model):
    X, y, _ = DESIGNS["plain"]
    splitter, groups = SPLITTERS[name], np.arange(120) // 10 if name == "groups" else None
    result = fr.cross_validate(model(X, y), cv=splitter, groups=groups)
    total, count, rmse = np.zeros(120), np.zeros(120), []
    for train, test in splitter.split(X, y, groups):
        predicted = fr.lm(X[train], y[train]).predict(X[test])
        total[test] += predicted
        count[test] += 1
        rmse.append(fr.metrics.rmse(y[test], predicted))
    assert_allclose(result.scores["rmse"], rmse)
    assert_allclose(result.predictions, total / np.where(count, count, np.nan))


def test_repeats_are_further_shuffles(table):
    scores = fr.cross_validate(fr.lm("y ~ x", table), cv=3, repeats=2).scores
    assert scores["rmse"].nunique() == 6
    assert scores[:3].equals(fr.cross_validate(fr.lm("y ~ x", table), cv=3).scores)


SEARCHES = {
    "step": lambda X, y, _: fr.step(fr.lm(X, y)),
    "forward": lambda X, y, _: fr.step(fr.lm(X, y), start="1", keep="x1", criterion="pvalue"),
    "bic": lambda X, y, _: fr.subsets(X, y).select("bic"),
    "size": lambda X, y, _: fr.subsets(X, y, method="backward").select(4),
    "logistic": lambda X, y, _: fr.step(fr.glm(X, y > 0, family="binomial")),
    "new columns": lambda X, y, _: fr.step(fr.lm(X, y), scope=". + x0:x1"),
    "updated": lambda X, y, _: fr.step(fr.lm(X, y).update(". ~ . + I(x0^2)")),
    "own folds": lambda X, y, _: fr.subsets(X, y, cv=np.digitize(X[:, 0], [-0.5, 0.5])).select(),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_is_repeated_in_each_fold(name):
    X, y, _ = DESIGNS["plain"]
    result = fr.cross_validate(SEARCHES[name](X, y, None), cv=FOLDS)
    assert_allclose(result.predictions, out_of_fold(SEARCHES[name], X, y, FOLDS), rtol=1e-7)
    assert "Each fold repeats the" in str(result)


@pytest.mark.parametrize(
    "first", ["y ~ x", "y ~ 0 + g + factor(site)"], ids=["updated", "refitted"]
)
def test_a_formula_search_is_repeated_after_saving(table, first):
    table["y"] = table["y"] / 10 + np.sin(np.arange(60) ** 2)

    def search(rows, *_):
        return fr.step(fr.lm(first, rows), scope="x * z + g + w")

    folds = np.arange(60) % 3
    restored = pickle.loads(pickle.dumps(search(table))).with_data(table)
    expected = out_of_fold(search, table, table["y"], folds)
    assert_allclose(fr.cross_validate(restored, cv=folds).predictions, expected)


def test_selecting_from_noise_does_not_look_good(rng):
    X, y = rng.standard_normal((80, 40)), rng.standard_normal(80)
    chosen = fr.subsets(X, y, method="forward", max_size=8, cv=5).select("cv")
    stepped = fr.step(fr.lm(X, y))
    assert stepped.r2 > 0.25
    assert fr.cross_validate(stepped).pooled["r2"] < 0
    assert fr.cross_validate(chosen, cv=5).pooled["r2"] < 0
    with pytest.raises(ValueError, match="would flatter it"):
        fr.cross_validate(fr.step(stepped, criterion="bic"))


def test_a_choice_of_size_never_sees_the_held_out_rows():
    X, y, _ = DESIGNS["plain"]
    found = [
        fr.cross_validate(fr.subsets(X, response, cv=4).select("cv"), cv=FOLDS).predictions
        for response in (y, np.where(FOLDS == 0, 50 * X[:, 5], y))
    ]
    assert_allclose(found[0][FOLDS == 0], found[1][FOLDS == 0])


def test_a_saved_choice_of_size_keeps_shuffles_but_no_labels():
    X, y, _ = DESIGNS["plain"]
    chosen = fr.subsets(X, y, cv=3, seed=5).select()
    restored = pickle.loads(pickle.dumps(chosen)).with_data(X, y)
    assert fr.cross_validate(restored, FOLDS).scores.equals(fr.cross_validate(chosen, FOLDS).scores)
    longer = fr.subsets(np.tile(X, (50, 1)), np.tile(y, 50), cv=np.tile(FOLDS, 50)).select(2)
    assert len(pickle.dumps(longer)) < len(pickle.dumps(chosen)) + 1000


@pytest.mark.parametrize(
    "choose",
    [lambda *a, **k: fr.lasso(*a, **k).select("min"), lambda *a, **k: fr.subsets(*a, **k).select()],
    ids=["lasso", "subsets"],
)
def test_a_saved_choice_is_made_again_by_its_own_folds_or_refused(choose):
    X, y, _ = DESIGNS["plain"]
    shuffled, grouped = choose(X, y, cv=3, seed=5), choose(X, y, cv=np.arange(len(y)) // 40)
    restored = [pickle.loads(pickle.dumps(fit)).with_data(X, y) for fit in (shuffled, grouped)]
    assert_allclose(*(fr.cross_validate(fit, FOLDS).predictions for fit in (shuffled, restored[0])))
    with pytest.raises(ValueError, match="needs the folds that tuned"):
        fr.cross_validate(restored[1], FOLDS)


def test_a_logistic_search_of_an_updated_array_is_restored():
    X, y, _ = DESIGNS["plain"]
    chosen = fr.step(fr.glm(X, y > 0, family="binomial").update(". ~ x0 * x1"))
    restored = pickle.loads(pickle.dumps(chosen)).with_data(X, y > 0)
    assert_allclose(*(fr.cross_validate(fit, FOLDS).predictions for fit in (chosen, restored)))


@pytest.mark.parametrize("model", [fr.lm, partial(fr.glm, family="gaussian")], ids=["lm", "glm"])
def test_an_update_does_not_hide_a_search(table, model):
    chosen = fr.step(model("y ~ x + z + w", table))
    for change in ". ~ . + g", "I(2 * y) ~ .":
        assert "follow stepwise selection" in str(chosen.update(change).summary())
        with pytest.raises(ValueError, match="would flatter it"):
            fr.cross_validate(chosen.update(change))
    for fresh in chosen.update(". ~ I(0.5 * x)"), chosen.update(". ~ .", table[:30]):
        assert "selection" not in str(fresh.summary())


@pytest.mark.filterwarnings("ignore::fastreg.SeparationWarning")
def test_a_separated_fold_owes_nothing_to_the_held_out_rows():
    rng, folds = np.random.default_rng(1), np.arange(60) % 3
    X, y = rng.standard_normal((60, 22)), rng.integers(0, 2, 60)

    def fit_to(X, y, _=None):
        return fr.glm(X, y, family="binomial")

    assert fit_to(X, y).converged
    with pytest.warns(fr.SeparationWarning):
        found = fr.cross_validate(fit_to(X, y), cv=folds).predictions
    assert_allclose(found, out_of_fold(fit_to, X, y, folds), atol=1e-6)


@pytest.mark.parametrize("model", [fr.tree, fr.model_tree])
def test_gaps_are_filled_from_each_folds_training_rows(table, model):
    folds = np.arange(60) % 2
    is_u = (np.arange(60) % 6 < 4) == folds  # each fold has another most common level
    table["y"] += 20 * is_u
    table["g"] = np.where(np.arange(60) < 48, np.where(is_u, "u", "v"), None)
    table.loc[::7, "x"] = np.nan

    def fit_to(rows, *_):
        return model("y ~ g + x", rows, missing="impute", weights="w")

    found = fr.cross_validate(fit_to(table), cv=folds).predictions
    assert_allclose(found, out_of_fold(fit_to, table, table["y"], folds))


def test_a_classifier_is_scored_as_one(table):
    table["label"] = np.where(table["y"] > 2, "yes", "no")
    fit, folds = fr.glm("label ~ x", table, family="binomial"), np.arange(60) % 3
    result, event = fr.cross_validate(fit, cv=folds, threshold=0.4), table["y"].to_numpy() > 2
    for scores, rows in (result.pooled, folds >= 0), (result.scores.loc[1], folds == 1):
        actual, predicted = event[rows], result.predictions[rows]
        expected = {
            "deviance": 2 * metrics.log_loss(actual, predicted),
            "auc": metrics.roc_auc_score(actual, predicted),
            "precision": metrics.precision_score(actual, predicted > 0.4),
            "recall": metrics.recall_score(actual, predicted > 0.4),
            "sensitivity": metrics.recall_score(actual, predicted > 0.4),
            "specificity": metrics.recall_score(~actual, predicted <= 0.4),
        }
        assert scores[list(expected)].to_dict() == pytest.approx(expected)
    assert len(fr.cross_validate(fit, cv=model_selection.StratifiedKFold(3)).scores) == 3


def test_counts_with_an_exposure_are_scored_by_deviance(table, rng):
    table["k"], folds = rng.poisson(table["w"] * np.exp(table["x"])), np.arange(60) % 3

    def fit_to(rows, *_):
        return fr.glm("k ~ x + offset(log(w))", rows, family="poisson")

    result = fr.cross_validate(fit_to(table), cv=folds)
    expected = out_of_fold(fit_to, table, table["k"], folds)
    assert_allclose(result.predictions, expected, rtol=1e-7)
    assert result.pooled["deviance"] == pytest.approx(
        metrics.mean_poisson_deviance(table["k"], expected)
    )


def test_separation_in_some_folds_is_reported_once():
    x = np.arange(12.0)
    fit = fr.glm(x, (x > 5) ^ (x == 2), family="binomial")
    with pytest.warns(fr.SeparationWarning, match="In 1 of the folds") as caught:
        fr.cross_validate(fit, cv=(x == 2) + 2 * (x % 2))
    assert len(caught) == 1


def test_the_result_prints_and_is_frozen(table):
    result = fr.cross_validate(fr.lm("y ~ 1", table), cv="g")
    assert list(result.scores.index) == ["a", "b", "c"]
    assert result.scores["cor2"].isna().all()
    assert str(result).startswith("Cross-validation, 3 folds: y ~ 1\n\nfold")
    assert pickle.loads(pickle.dumps(result)).scores.equals(result.scores)
    with pytest.raises(ValueError, match="read-only"):
        result.predictions[0] = 0


def test_refusals(arrays, rng):
    fit = fr.lm(*arrays)
    with pytest.raises(TypeError, match=r"not Subsets\. Choose one of its fits with select"):
        fr.cross_validate(fr.subsets(*arrays))
    with pytest.raises(ValueError, match="saved without its rows"):
        fr.cross_validate(pickle.loads(pickle.dumps(fit)))
    with pytest.raises(ValueError, match="limit is 20,000"):
        fr.cross_validate(
            fr.glm(rng.random(30_000), rng.random(30_000), family="gaussian"), cv="loo"
        )
    fits = fit, fr.glm(*arrays, family="gaussian"), fr.step(fit)
    arrays[0][0, 0] += 1
    for each in fits:
        with pytest.raises(ValueError, match="has changed"):
            fr.cross_validate(each)


@pytest.mark.parametrize(
    "choose", [lambda path: path.at(0.05), lambda path: path.select("bic")], ids=["at", "bic"]
)
def test_a_penalty_is_fitted_and_chosen_in_each_fold(choose):
    X, y, _ = DESIGNS["plain"]

    def fit_to(X, y, _=None):
        return choose(fr.lasso(X, y, lambdas=np.geomspace(1, 0.005, 12), tol=1e-12))

    expected = out_of_fold(fit_to, X, y, FOLDS)
    assert_allclose(fr.cross_validate(fit_to(X, y), cv=FOLDS).predictions, expected, rtol=1e-6)
    found = fr.compare({"lasso": fit_to(X, y), "ols": fr.lm(X, y)}, cv=FOLDS).table
    assert found.loc["lasso", "rmse"] == pytest.approx(fr.metrics.rmse(y, expected))


RIGHT_SIDES = [
    "x:g + g + x + z",
    "x:z + z:w + x:w",
    "g:h + h + g + poly(x, 2)",
    "g / x + h:z",
    "0 + x:g + z",
    "0 + g * x + h",
    "g + `g[T.b]` + x",
]


@pytest.mark.parametrize("search", ["step", "subsets"])
@pytest.mark.parametrize("right", RIGHT_SIDES)
def test_chosen_columns_are_found_however_the_formula_is_written(table, right, search):
    table["h"], table["g[T.b]"] = np.where(table["site"] < 3, "p", "q"), table["w"]
    table["y"] += 2 * table["x"] * ((table["g"] == "b") + table["w"]) + 4 * table["z"] * table["w"]

    def choose(rows, *_):
        if search == "step":
            return fr.step(fr.lm(f"y ~ {right}", rows), criterion="bic")
        return fr.subsets(f"y ~ {right}", rows).select(2)

    chosen, folds = choose(table), np.arange(60) % 3
    assert chosen.deviance == pytest.approx(((table["y"] - chosen.predict(table)) ** 2).sum())
    if "poly" not in right:  # a basis is learnt once, and its columns move singly
        expected = out_of_fold(choose, table, table["y"], folds)
        assert_allclose(fr.cross_validate(chosen, cv=folds).predictions, expected)
