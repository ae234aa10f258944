import json
import pickle
import re
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg.core.files import KINDS
from reference import saved

STORED = sorted(path.stem for path in saved.FOLDER.glob("*.json"))
TABLES = "tidy", "anova", "steps", "cv", "which", "table", "leaves", "equations", "cp_table"
VECTORS = "coef", "coefs", "cov", "aic", "bic", "df", "nobs", "n_dropped", "importance"


@pytest.fixture
def reload(tmp_path):
    def run(fit):
        fit.save(tmp_path / "fit.json")
        return fr.load(tmp_path / "fit.json", functions=saved.FUNCTIONS)

    return run


def numbers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for item in value for number in numbers_in(item)]
    return [value] * isinstance(value, int | float)


@pytest.mark.filterwarnings("ignore:No test of")
@pytest.mark.parametrize("name", saved.RECIPES)
def test_a_loaded_fit_is_the_same(name, reload):
    table = saved.rows()
    fit = saved.fit_of(name, table)
    loaded, without_rows = reload(fit), fit
    assert type(loaded) is type(fit)
    for new in table, table.iloc[1:2], pd.concat([table] * 7):
        assert_array_equal(saved.predictions(name, loaded, new), saved.predictions(name, fit, new))
    if "functions" not in name:
        without_rows = pickle.loads(pickle.dumps(fit))
        assert saved.summary(loaded) == saved.summary(without_rows)
    assert repr(loaded) == repr(fit)
    for member in TABLES:
        if getattr(fit, member, None) is not None and (member, name[:3]) != ("anova", "glm"):
            mine, theirs = getattr(loaded, member), getattr(fit, member)
            pair = (mine(), theirs()) if callable(mine) else (mine, theirs)
            pd.testing.assert_frame_equal(*pair, check_exact=True)
    for member in VECTORS:
        assert_array_equal(getattr(loaded, member, 0), getattr(fit, member, 0))
    assert saved.summary(reload(loaded)) == saved.summary(loaded)
    if hasattr(type(fit), "residuals") and "moments" not in name and "stream" not in name:
        restored = loaded.with_data(*saved.inputs(name, table))
        assert_array_equal(restored.residuals, fit.residuals)
        assert saved.summary(restored) == saved.summary(fit)


@pytest.mark.parametrize(
    "name",
    ["linear_step", "linear_step_array", "linear_subset", "glm_step", "penalised_fit", "tree"],
)
def test_validation_repeats_a_loaded_search(name, reload):
    table = saved.rows()
    fit = saved.fit_of(name, table)
    restored = reload(fit).with_data(*saved.inputs(name, table))
    expected = fr.cross_validate(fit, cv=3).predictions
    assert_allclose(fr.cross_validate(restored, cv=3).predictions, expected, rtol=1e-9)


def test_loaded_results_give_their_other_fits(reload):
    table = saved.rows()
    path, tree, best = (saved.fit_of(name, table) for name in ("penalised_path", "tree", "subsets"))
    assert_array_equal(reload(path).at(0.0123).coef, path.at(0.0123).coef)
    assert_array_equal(reload(tree).prune(0.001).predict(table), tree.prune(0.001).predict(table))
    for size in best.table.index:
        assert_array_equal(reload(best).select(size).coef, best.select(size).coef)


@pytest.mark.parametrize("name", STORED)
def test_files_of_format_1_still_open(name):
    path, table = saved.FOLDER / f"{name}.json", saved.rows()
    fit = fr.load(path, functions=saved.FUNCTIONS)
    expected = json.loads(path.with_suffix(".predictions").read_text())
    assert_allclose(saved.predictions(name, fit, table.iloc[1:7]), expected, rtol=1e-9, atol=1e-15)
    stored = path.with_suffix(".summary").read_text(encoding="utf-8")
    assert saved.summary(fit).split() == stored.split()
    if hasattr(fit, "with_data"):
        assert fit.with_data(*saved.inputs(name, table)).names == fit.names


def test_every_kind_has_a_stored_file_and_every_result_a_kind():
    kinds = {json.loads((saved.FOLDER / f"{name}.json").read_text())["kind"] for name in STORED}
    assert {re.sub("_(absorbed|firth|panel)$", "", kind) for kind in kinds} == set(KINDS)
    savers = {value for value in vars(fr).values() if hasattr(value, "save")}
    assert savers == {cls for cls, _ in KINDS.values()}


@pytest.mark.parametrize(
    "labels",
    [
        ["a\n", 'é"', "\ud800"],
        ["1", "NaN", "true"],
        [-3, 2**70, 7],
        [0.1, 2.0, 1e300],
        pd.Categorical([1.5, np.inf, 0.0], [np.inf, 1.5, 0.0]),
        pd.to_datetime(["2020-01-01", "2021-01-01", "2022-06-30"]),
        [b"x", b"y", b"z"],
    ],
    ids=["text", "lookalikes", "integers", "floats", "categories", "dates", "bytes"],
)
def test_labels_keep_their_type(labels, reload, rng):
    is_listed = isinstance(labels, list)
    column = pd.Series(labels, dtype=object if is_listed else None).take(np.arange(30) % 3)
    table = pd.DataFrame({"g": column, "y": rng.normal(size=30)})
    term = "g" if isinstance(labels, pd.Categorical) else "factor(g)"
    if "\ud800" in list(labels):
        table = {"g": np.array(column.tolist()), "y": table.y.to_numpy()}
    fit = fr.lm(f"y ~ {term}", table)
    assert reload(fit).names == fit.names
    assert_array_equal(reload(fit).predict(table), fit.fitted)


@pytest.mark.parametrize(
    "keys",
    [
        np.array([1, 2, 3], np.int8),
        np.array([0.1, 2, np.inf], np.float32),
        np.array([1.0, 2.0, 3.0]),
        2**63 + np.arange(3, dtype=np.uint64),
        pd.Categorical([8, 6, 4], [8, 6, 4]),
    ],
    ids=lambda keys: keys.dtype.name,
)
def test_keys_keep_their_type(keys, reload, arrays):
    X, y = arrays
    by = keys[np.arange(len(y)) % 3]
    fit = fr.lm_by(X, y, by=by)
    assert_array_equal(reload(fit).keys, fit.keys, strict=True)
    assert_array_equal(reload(fit).predict(X, by=by), fit.fitted)


def test_a_limit_may_be_as_large_as_a_fit_takes(reload):
    table, huge = saved.rows(), sys.maxsize
    glm = fr.glm("count ~ x", table, family="poisson", max_iter=huge)
    for fit in glm, fr.tree("y ~ x", table, max_depth=huge, cv=3, seed=2**2000):
        assert repr(reload(fit)) == repr(fit)


def test_stored_seeds_and_gaps_still_mean_the_same_rows():
    table = saved.rows()
    for name in "subsets", "subsets_stream", "penalised_path":
        stored = fr.load(saved.FOLDER / f"{name}.json")
        pd.testing.assert_frame_equal(stored.cv, saved.fit_of(name, table).cv)
    smaller = fr.lm("log(y) ~ 0 + gappy", table)
    assert len(fr.anova(smaller, fr.load(saved.FOLDER / "linear_aliased.json"))) == 2


def test_odd_formulas_and_names_are_kept_as_data(reload, table):
    table["a `b` + c()"], table["NaN"] = table.x, table.z
    text = r"y ~ `a \`b\` + c()` + scale(ifelse(`NaN` > 2, NA, w), center=FALSE) + (g == '')"
    with warnings.catch_warnings(action="ignore", category=fr.FitWarning):
        fit = fr.lm(text, table)
    assert reload(fit).formula == fit.formula
    assert_array_equal(reload(fit).predict(table), fit.predict(table))


def test_large_arrays_and_updated_arrays_survive(reload, rng):
    X, y = rng.normal(size=(200, 60)), rng.normal(size=200)
    for fit in fr.lm(X, y), fr.lm(X, y).update(". ~ x1 + I(x2^2)"), fr.lm(X[:, :0], y):
        new = X[:, : 60 * (fit.rank > 1)]
        assert_array_equal(reload(fit).predict(new), fit.predict(new))
        assert_array_equal(reload(fit).cov, fit.cov)


def test_moments_of_no_rows_can_be_saved_and_added_to(reload, arrays):
    X, y = arrays
    total = reload(fr.Moments.of(X[:0], y[:0])) + reload(fr.Moments.of(X, y))
    assert_allclose(fr.lm(total).coef, fr.lm(X, y).coef, rtol=1e-12)


def test_a_vector_offset_is_still_asked_for(reload, arrays):
    X, y = arrays
    with pytest.raises(ValueError, match="pass offset="):
        reload(fr.lm(X, y, offset=y / 2)).predict(X)


@pytest.mark.parametrize(
    "name", [name for name in saved.RECIPES if "tree" not in name and name != "rolling"]
)
def test_a_file_does_not_grow_with_the_rows(name, tmp_path):
    counts = []
    for n_rows in (90, 180) if name.endswith("wide") else (200, 4000):
        saved.fit_of(name, saved.rows(n_rows)).save(tmp_path / "fit.json")
        counts.append(len(numbers_in(json.loads((tmp_path / "fit.json").read_text()))))
    assert counts[1] < counts[0] + 60  # a search may choose more terms


def test_a_file_has_no_extreme_row_and_none_beside_a_threshold(tmp_path, rng):
    table = pd.DataFrame({"x": rng.normal(size=200), "y": rng.gamma(3, size=200)})

    def content(fit):
        fit.save(tmp_path / "fit.json")
        return json.loads((tmp_path / "fit.json").read_text())["fit"]

    found = numbers_in(content(fr.glm("y ~ scale(x)", table, family="gamma")))
    assert not {*table.min(), *table.max()} & set(found)
    nodes = content(fr.tree("y ~ x", table, cp=0))["nodes"]
    beside = np.add.outer(nodes["thresholds"], np.outer(nodes["roundings"], [1, 10, -1, -10]))
    assert not np.isclose(beside.ravel()[:, None], table.x.to_numpy(), 1e-12, 0).any()
