"""Which rows and levels an absorbed fit keeps, and what it does with others."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg.absorbed import demeaning
from reference.panels import panel


@pytest.fixture
def data():
    return panel()


def test_singletons_go_in_turn_with_their_clusters_and_weights(data):
    chain = data.iloc[:4].assign(worker=[900, 901, 901, 0], firm=[90, 90, 91, 91])
    mixed = pd.concat([chain, data], ignore_index=True)
    fit, clean = (fr.lm("y ~ x | worker + firm", d, weights="w") for d in (mixed, data))

    assert (fit.n_dropped, fit.nobs, fit.df_resid) == (4, 300, clean.df_resid)
    assert np.isnan(fit.fitted[:4]).all()
    assert_allclose(fit.robust(cluster=mixed.firm).stderr, clean.robust(cluster="firm").stderr)
    assert "4 rows dropped for being alone" in repr(fit.summary())
    assert 900 not in fit.effects["worker"].index
    with pytest.raises(ValueError, match="'worker' has the level 900 in row 0"):
        fit.predict(mixed)


def test_a_gap_can_leave_a_singleton(data):
    data.loc[:2, "x"], data.loc[3, "firm"], data.loc[7, "w"] = np.nan, np.nan, 0.0
    fit = fr.lm("y ~ x | worker + firm", data, weights="w")

    assert (fit.n_dropped, fit.nobs) == (5, 294)
    assert np.isfinite(fit.fitted[7])
    assert "4 rows dropped for missing values" in repr(fit.summary())
    assert_allclose(fit.coef, fr.lm("y ~ x | worker + firm", data[5:], weights="w").coef)
    with pytest.raises(ValueError, match="'firm' is missing in row 3"):
        fr.lm("y ~ z | firm", data, missing="raise")


@pytest.mark.parametrize(("family", "n_lost"), [("poisson", 5), ("binomial", 10)])
def test_levels_at_the_edge_are_dropped(data, family, n_lost):
    data.loc[:4, "share"], data.loc[5:9, "share"] = 0.0, 1.0
    fit = fr.glm("share ~ x | worker", data, family=family)

    assert fit.converged
    assert fit.n_dropped == n_lost
    assert f"{n_lost} rows dropped in absorbed levels" in repr(fit.summary())
    assert_allclose(fit.coef, fr.glm("share ~ x | worker", data[n_lost:], family=family).coef)


def test_nothing_is_left_of_singletons(data):
    with pytest.raises(ValueError, match="fit all 300 rows exactly"):
        fr.lm("y ~ x | worker:year", data)


def test_separation_by_columns_and_effects_together_is_named(data):
    data["treated"] = (data.worker < 10) * 1.0
    data.loc[[0, 6, 12], ["treated", "count"]] = 2.0, 0
    with pytest.warns(fr.SeparationWarning, match="treated together with the absorbed"):
        fit = fr.glm("count ~ x + treated | worker + firm", data, family="poisson")

    assert fit.separated == ("treated",)
    rest = fr.glm("count ~ x | worker + firm", data.drop([0, 6, 12]), family="poisson")
    assert_allclose(fit.coef[0], rest.coef[0], rtol=1e-5)


def test_separation_by_two_factors_is_named(data):
    apart = data.assign(worker=data.worker + 100, firm=data.firm + 100)
    link = data[:2].assign(firm=100, count=0)
    with pytest.warns(fr.SeparationWarning, match="absorbed worker, firm together"):
        fr.glm("count ~ x | worker + firm", pd.concat([data, apart, link]), family="poisson")


@pytest.mark.parametrize("family", [None, "poisson"])
@pytest.mark.parametrize("factors", ["worker + firm", "worker + firm + year + g"])
@pytest.mark.parametrize("column", ["1e9 + fixed", "x + 1e4 * fixed", "0 * x"])
def test_what_the_effects_explain_is_aliased(family, factors, column):
    data = panel(400, 100, 4, moving=0.2)
    data["fixed"] = np.sin(data.worker) + 1e3 * np.cos(data.firm)
    make = fr.lm if family is None else lambda *given: fr.glm(*given, family=family)
    with pytest.warns(fr.RankWarning, match="absorbed effects"):
        fit = make(f"count ~ x + I({column}) + z | {factors}", data)
    plain = make(f"count ~ x + z | {factors}", data)

    assert_allclose(fit.coef, np.insert(plain.coef, 1, np.nan), rtol=1e-8)
    assert_allclose(fit.predict(data, unseen="nan"), plain.fitted, rtol=1e-6, atol=1e-6)


def test_units_and_origins_do_not_matter(data):
    data["x"] = data.x.round(2) * 100
    plain = fr.lm("y ~ x + z | worker + firm", data)
    moved = data.assign(x=data.x + 1.7e9 + 1e6 * data.worker, z=data.z * 1e-30, y=data.y * 1e20)

    fit = fr.lm("y ~ x + z | worker + firm", moved)
    assert_allclose(fit.coef, plain.coef * [1e20, 1e50], rtol=1e-9)


def test_a_response_that_the_effects_explain_has_no_tests(data):
    fit = fr.lm("I(sin(worker) + firm) ~ x | worker + firm", data)

    assert fit.r2 == pytest.approx(1)
    assert np.isnan([fit.within_r2, fit.f_test.statistic]).all()


def test_effects_alone(data):
    fit, full = fr.lm("y ~ 1 | worker + firm", data), "y ~ factor(worker) + factor(firm)"
    assert_allclose(fit.fitted, fr.lm(full, data).fitted)
    assert fit.names == ()
    assert "R-squared" in repr(fit.robust(cluster="firm").summary())
    counts = fr.glm("count ~ 1 | worker", data, family="poisson")
    assert_allclose(counts.fitted, data.groupby("worker")["count"].transform("mean"))


def test_a_nested_factor_adds_nothing(data):
    data["region"] = data.firm // 3
    fit, plain = (fr.lm(f"y ~ x | {own}firm + worker", data) for own in ("region + ", ""))

    assert (fit.df_resid, fit.deviance) == (plain.df_resid, plain.deviance)
    assert not fit.effects["region"].any()


def test_failure_to_converge_is_reported(data, monkeypatch):
    monkeypatch.setattr(demeaning, "_PLAIN_STEPS", 1)
    monkeypatch.setattr(demeaning, "_MOST_STEPS", 1)
    with pytest.warns(fr.ConvergenceWarning, match="absorbed effects did not converge"):
        fr.lm("y ~ 1 | worker + firm", data)


def test_unseen_levels(data):
    fit = fr.lm("y ~ x + g | worker + firm", data, weights="w")
    new = pd.DataFrame({"x": 1.0, "g": "a", "worker": [3, 777, None], "firm": 2})
    known = fit.coef[0] + fit.effects["firm"][2]
    average = np.average(fit.effects["worker"][data.worker], weights=data.w)
    own = known + fit.effects["worker"][3]

    assert_allclose(fit.predict(new, unseen="nan"), [own, np.nan, np.nan])
    assert_allclose(fit.predict(new, unseen="zero"), [own, known + average, np.nan])
    with pytest.raises(ValueError, match="level 777"):
        fit.predict(new)
    with pytest.raises(ValueError, match="level 'q'"):
        fit.predict(new.assign(g="q"), unseen="zero")


@pytest.mark.parametrize(
    "make",
    [
        fr.lm,
        fr.glm,
        fr.tree,
        fr.model_tree,
        lambda *given: fr.lasso(*given),
        lambda *given: fr.lasso(*given).at(0.01),
        lambda *given: fr.lm_rolling(*given, window=100),
        lambda *given: fr.lm_by(*given, by="year"),
        lambda formula, data: fr.lm(formula.replace("y ~", "cbind(y, z) ~"), data),
    ],
)
def test_every_predict_takes_unseen(data, make):
    fit, new = make("y ~ x + g", data), data[:2].assign(g=["a", "new"])
    found = fit.predict(new, unseen="nan")

    assert_allclose(found[:1], fit.predict(new[:1]))
    assert np.isnan(found[1]).all()
    with pytest.raises(ValueError, match="has not seen"):
        fit.predict(new)
    with pytest.raises(ValueError, match="unseen"):
        fit.predict(new[:1], unseen="ignore")


def test_a_new_key_or_a_penalised_level(data):
    grouped = fr.lm_by("y ~ x", data, by="year")
    assert np.isnan(grouped.predict(data[:2].assign(year=[0, 99]), unseen="nan")).tolist() == [0, 1]
    fit = fr.ridge("y ~ x + g", data).at(0.1)
    assert_allclose(fit.predict({"x": 2.0, "g": "new"}, unseen="zero"), fit.coef[:2] @ [1, 2])
    with pytest.raises(ValueError, match="unseen"):
        fr.lm("y ~ g", data).predict(data, unseen="zero")


def test_levels_that_no_rows_connect_warn(data):
    apart = data.assign(worker=data.worker + 100, firm=data.firm + 100)
    fit = fr.lm("y ~ x | worker + firm", pd.concat([data, apart]))
    with pytest.warns(fr.RankWarning, match="1 of the new rows pair levels"):
        fit.predict(data[:2].assign(firm=[0, 100]))


IDS = {
    "text": lambda ids: np.array([f"id {own:03}" for own in ids]),
    "huge": lambda ids: 2**60 + ids,
    "float": lambda ids: ids / 10,
    "dates": lambda ids: np.datetime64("2020-01-01") + ids,
    "category": lambda ids: pd.Categorical(ids.astype(str), np.arange(99, -1, -1).astype(str)),
}


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("hold", [pd.DataFrame, pl.from_pandas])
def test_ids_of_any_type_survive_saving(data, kind, hold, tmp_path):
    ids = IDS[kind](data.worker.to_numpy())
    own, plain = data.assign(worker=ids), fr.lm("y ~ x | worker + firm^year", data)
    fit = fr.lm("y ~ x | worker + firm:year", hold(own))
    fit.save(tmp_path / "fit.json")

    for kept in fit, fr.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit)):
        assert_allclose(kept.predict(own, unseen="nan"), plain.fitted)
        assert_allclose(kept.effects["worker"][np.asarray(ids)[::5]], plain.effects["worker"])
        assert kept.effects["firm:year"].index.names == ["firm", "year"]
        assert_allclose(kept.with_data(own).residuals, plain.residuals, atol=1e-9)


def test_arrays_take_vectors_or_names(data):
    plain, X = fr.lm("y ~ x + z | worker + firm", data), data[["x", "z"]].to_numpy()
    ids = [data.worker, data.firm]
    fit = fr.lm(X, data.y, absorb=ids)
    named = fr.lm(data[["x", "worker", "z", "firm", "y"]], "y", absorb=["worker", "firm"])

    assert fit.formula == "y ~ x0 + x1 | worker + firm"
    assert named.names == plain.names
    assert_allclose(fit.predict(X, absorb=ids), plain.fitted)
    assert_allclose(named.predict(data), plain.fitted)
    assert_allclose(fit.update(". ~ . - x1").coef, plain.update(". ~ . - z").coef)
    assert_allclose(named.update(". ~ . - z").coef, plain.update(". ~ . - z").coef)
    with pytest.raises(ValueError, match="pass absorb="):
        fit.predict(X)
    with pytest.raises(ValueError, match="not the rows"):
        fit.with_data(X, data.y, absorb=[data.worker, data.year])


def test_formulas_and_their_updates(data):
    fit = fr.lm("y ~ . | worker", data[["y", "x", "z", "worker"]])
    assert fit.names == ("x", "z")
    fit = fr.lm("y ~ x | worker", data)
    changes = {
        ". ~ . + z": "y ~ x + z | worker",
        ". ~ . | . + firm": "y ~ x | worker + firm",
        ". ~ . | I(firm %/% 2)": "y ~ x | I(firm %/% 2)",
        ". ~ . | 0": "y ~ x",
        ". ~ . | price ~ cost": "y ~ x | worker | price ~ cost",
    }
    for change, formula in changes.items():
        assert fit.update(change).formula == formula
        assert_allclose(fit.update(change).coef, fr.lm(formula, data).coef)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: fr.lasso("y ~ x | worker", d), "only lm and glm"),
        (lambda d: fr.lm_by("y ~ x | worker", d, by="g"), "only lm and glm"),
        (lambda d: fr.tree("y ~ x | worker", d), "only lm and glm"),
        (lambda d: fr.glm("y ~ x | price ~ cost", d), "Instruments are for lm"),
        (lambda d: fr.lm("y ~ x | worker | firm", d), "its parts are"),
        (lambda d: fr.lm("y ~ x | wroker", d), "worker"),
        (lambda d: fr.lm("y ~ x | .", d), "named terms"),
        (lambda d: fr.lm("y ~ x", d, absorb="worker"), "in a formula"),
        (lambda d: fr.lm("y ~ x | worker + firm", d).robust("HC3"), "several absorbed"),
        (lambda d: fr.lm("y ~ x | worker + firm", d).predict_interval(d), "uncertainty"),
        (lambda d: fr.lm("y ~ x | worker", d).robust().predict_interval(d), "uncertainty"),
        (lambda d: fr.lm("y ~ x | worker", d, weights=-d.w), "negative"),
    ],
)
def test_refusals(data, call, message):
    with pytest.raises(ValueError, match=message):
        call(data)


def test_changed_data_is_noticed(data):
    columns = {name: data[name].to_numpy().copy() for name in ("y", "x", "worker")}
    fit = fr.lm("y ~ x | worker", columns)
    columns["x"][7] += 1
    with pytest.raises(ValueError, match="changed"):
        fit.robust()


def test_influence_says_what_it_leaves_out(data):
    fit = fr.lm("y ~ x | worker + firm", data)
    with pytest.warns(fr.FitWarning, match="not the levels of firm"):
        leverage = fit.influence().leverage
    assert leverage.sum() == pytest.approx(61)
    assert "not the levels of firm" in repr(fit.check())
    assert len(fit.plot().axes) == 4


@pytest.mark.parametrize("n_years", [2, 6])
def test_short_panels_pass_the_check_unless_errors_are_related(n_years, rng):
    data = panel(3000, n_years=n_years)
    data["y"] = data.x + np.sin(data.worker) + rng.normal(size=len(data))
    report = fr.lm("y ~ x | worker", data).check()
    assert report.table.ok.all()
    if n_years > 2:
        data["y"] = data.x + rng.normal(size=len(data)).cumsum()
        assert not fr.lm("y ~ x | worker", data).check().table.ok["independence"]


@pytest.mark.parametrize("family", [None, "poisson"])
def test_a_stream_takes_one_factor(data, family):
    data = data.sample(frac=1, random_state=0).reset_index(drop=True)
    data.loc[data.worker == 0, "count"] = 0
    data["worker"] = data.worker.astype(object)
    data.loc[3, "worker"], data.loc[5, "x"], data.loc[250, "worker"] = None, np.nan, 999
    data.loc[250, "g"] = "only here"

    def chunks():
        return (data[start : start + 70].infer_objects() for start in range(0, 300, 70))

    make = fr.lm if family is None else lambda *given: fr.glm(*given, family=family)
    fit, plain = (make("count ~ x + g | worker", own) for own in (chunks, data))

    assert (
        repr(fit.summary()).split("Coefficients")[1]
        == repr(plain.summary()).split("Coefficients")[1]
    )
    assert_allclose(fit.effects["worker"], plain.effects["worker"])
    for cluster in "worker", "firm":
        assert_allclose(*(own.robust(cluster=cluster).stderr for own in (fit, plain)))
    with pytest.raises(TypeError, match="Absorbing several factors"):
        make("count ~ x | worker + firm", chunks)
