"""A stream must give what its rows give in memory."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import fastreg as fr
from reference.streams import as_kind, cut, make_table

RICH = "y ~ x + poly(size, 3) + scale(time) + gappy + g * z + h + flag"


def close(found, expected, rtol=1e-9):
    expected = np.asarray(expected, float)
    size = np.nanmax(abs(expected), initial=0)
    assert_allclose(np.asarray(found, float), expected, rtol, 1e-3 * rtol * size)


def same_fit(found, expected, rtol=1e-9):
    assert found.names == expected.names
    assert (found.nobs, found.n_dropped) == (expected.nobs, expected.n_dropped)
    assert_allclose(found.coef, expected.coef, rtol)
    assert_allclose(found.stderr, expected.stderr, rtol * 10)
    assert_allclose([found.deviance, found.aic], [expected.deviance, expected.aic], rtol)


def same_table(found, expected, rtol=1e-8):
    assert_frame_equal(found, expected, rtol=rtol, atol=1e-12, check_index_type=False)


@pytest.mark.parametrize("solver", ["auto", "qr"])
def test_least_squares(stream, rows, solver):
    found, expected = (fr.lm(RICH, data, weights="w", solver=solver) for data in (stream, rows))
    same_fit(found, expected)
    same_table(found.anova(), expected.anova())
    same_table(found.vif(), expected.vif())
    assert "Residuals" not in str(found.summary())
    assert str(found.summary()) == str(pickle.loads(pickle.dumps(expected)).summary())


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 0 + g + x",
        "y ~ 1",
        "log(size) ~ x + offset(z)",
        "y ~ relevel(g, 'c') + factor(site)",
        "y ~ I((size - mean(size)) / sd(size)) + I(x - min(x)) + poly(z, 2, raw=TRUE)",
        "y ~ poly(scale(size), 2) + ifelse(x > mean(x), 'high', 'low')",
        "y ~ poly(site, 11) + poly(time, 12) + I(g == 'a')",
        "y ~ poly(size, 12)",
        "y ~ . - time - answer",
    ],
)
def test_formulas(chunks, rows, formula):
    found, expected = fr.lm(formula, chunks), fr.lm(formula, rows)
    same_fit(found, expected, 1e-8)
    close(found.predict(rows), expected.predict(rows))


def test_columns_as_x_and_y(stream, rows):
    columns = ["x", "z", "time", "y"]
    if callable(stream):
        chosen = lambda: (chunk[columns] for chunk in stream())  # noqa: E731
    elif hasattr(stream, "replace_schema"):
        chosen = type(stream)(
            list(stream.get_fragments()), stream.schema.empty_table().select(columns).schema,
            stream.format, stream.filesystem,
        )  # fmt: skip
    else:
        chosen = stream.select(columns) if hasattr(stream, "select") else stream[columns]
    same_fit(fr.lm(chosen, "y"), fr.lm(rows[columns], "y"))
    same_table(fr.vif(chosen), fr.vif(rows[columns]))
    same_table(fr.diagnostics.cor(chosen), fr.diagnostics.cor(rows[columns]))


def test_supplied_functions(stream, rows):
    functions = {"tier": lambda x: np.where(x > 0, "up", "down"), "cap": lambda x: x.clip(0, 2)}
    fits = (fr.lm("y ~ tier(x) + cap(size)", data, functions=functions) for data in (stream, rows))
    same_fit(*fits)


def test_nearly_dependent_and_aliased_columns(rows):
    table = rows.assign(near=rows.x + 1e-8 * rows["size"], sum=rows.x + rows.z)
    with pytest.warns(fr.RankWarning, match="sum"):
        found = fr.lm("y ~ x + z + near + sum", lambda: cut(table))
    with pytest.warns(fr.RankWarning):
        same_fit(found, fr.lm("y ~ x + z + near + sum", table), 1e-8)


def test_a_nearly_perfect_fit(rows):
    table = rows.assign(y=3 * rows.x + 1e-9 * rows.y)
    found, expected = (fr.lm("y ~ x + z", data) for data in (lambda: cut(table), table))
    assert_allclose(found.sigma, expected.sigma, 1e-9)
    same_table(fr.cross_validate(found).scores, fr.cross_validate(expected).scores, 1e-5)


def test_a_level_only_in_incomplete_rows_has_no_column(rows):
    table = rows.assign(x=rows.x.mask(rows.g == "a"))
    same_fit(fr.lm("y ~ x + g", lambda: cut(table)), fr.lm("y ~ x + g", table))
    fits = (fr.glm("count ~ x + g", data, family="poisson") for data in (lambda: cut(table), table))
    same_fit(*fits, 1e-7)


def test_a_chunk_with_no_complete_row(rows):
    table = rows.assign(x=rows.x.mask(rows.index < 900), h=rows.h.mask(rows.index >= 2700))
    found, expected = (
        fr.lm("y ~ x + h", data, weights="w") for data in (lambda: cut(table), table)
    )
    same_fit(found, expected)
    same_fit(found.robust(), expected.robust())
    same_table(fr.cross_validate(found).scores, fr.cross_validate(expected).scores)
    same_table(found.influence().top(), expected.influence().top())


def test_declared_levels_keep_their_order(rows, tmp_path):
    table = rows.assign(g=pd.Categorical(rows.g, ["d", "never", "a", "c", "b"]))
    for kind in "function", "dask", "dataset":
        fit = fr.lm("y ~ g", as_kind(kind, table, tmp_path))
        assert fit.names == ("Intercept", "g[T.a]", "g[T.c]", "g[T.b]")


def test_categories_made_chunk_by_chunk_are_sorted(rows):
    fit = fr.lm("y ~ g", lambda: (chunk.astype({"g": "category"}) for chunk in cut(rows)))
    same_fit(fit, fr.lm("y ~ g", rows))


def test_an_undefined_transform_warns_once(chunks, rows):
    with pytest.warns(fr.FitWarning, match=r"log\(x\) is undefined.*of chunk") as caught:
        fit = fr.lm("y ~ log(x)", chunks)
    assert len(caught) == 1
    assert fit.n_dropped == (rows.x < 0).sum()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("answer ~ x + gappy + g", {"family": "binomial"}),
        ("count ~ x + poly(z, 2) + offset(log(exposure))", {"family": "poisson", "weights": "w"}),
    ],
)
def test_glm(stream, rows, formula, options):
    found, expected = (fr.glm(formula, data, **options) for data in (stream, rows))
    same_fit(found, expected, 1e-7)
    assert_allclose(found.null_deviance, expected.null_deviance, 1e-10)
    close(found.residuals, expected.residuals, 1e-6)
    close(found.predict(stream), expected.predict(rows), 1e-6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("cbind(count, site) ~ x + h", {"family": "quasibinomial"}),
        ("size ~ x + time", {"family": "gamma", "link": "log"}),
        ("flag ~ 0 + x + z", {"family": "binomial", "link": "probit"}),
    ],
)
def test_other_families(chunks, rows, formula, options):
    found, expected = (fr.glm(formula, data, **options) for data in (chunks, rows))
    same_fit(found, expected, 1e-5)
    same_table(found.anova(), expected.anova(), 1e-5)
    same_fit(found.robust("HC2"), expected.robust("HC2"), 1e-5)


def test_labels_sorted_so_that_chunks_lack_one(rows):
    table = rows.sort_values("answer")[["x", "z", "answer"]]
    expected = fr.glm("answer ~ x + z", table, family="binomial")
    for arguments in ("answer ~ x + z", lambda: cut(table)), (lambda: cut(table), "answer"):
        found = fr.glm(*arguments, family="binomial")
        same_fit(found, expected, 1e-7)
        assert "event 'yes'" in repr(found)


def test_separation_is_found(rows):
    table = rows.assign(flag=rows.flag & (rows.g != "a"))
    with pytest.warns(fr.SeparationWarning, match="g"):
        assert not fr.glm("flag ~ x + g", lambda: cut(table), family="binomial").converged


@pytest.mark.parametrize("folds", [{"cv": 5}, {"cv": "site"}, {"cv": 3, "groups": "site"}])
def test_paths(stream, rows, folds):
    found, expected = (fr.lasso(RICH, data, weights="w", **folds) for data in (stream, rows))
    close(found.lambdas, expected.lambdas)
    close(found.coefs, expected.coefs, 1e-5)
    close(found.cv, expected.cv, 1e-7)


def test_what_follows_from_a_path(chunks, rows):
    found, expected = (fr.elastic_net(RICH, data, cv=4, repeats=2) for data in (chunks, rows))
    close(found.at(0.01).coef, expected.at(0.01).coef, 1e-5)
    close(found.predict(chunks), expected.predict(rows), 1e-5)
    found, expected = found.select("1se"), expected.select("1se")
    close(found.residuals, expected.residuals, 1e-5)
    same_table(fr.cross_validate(found, 4).scores, fr.cross_validate(expected, 4).scores, 1e-6)
    close(*(fr.ridge("y ~ x + g", data, cv="loo").cv for data in (chunks, rows)))


def test_step(stream, rows):
    found, expected = (fr.step(fr.lm(RICH, data)) for data in (stream, rows))
    assert "gappy" not in found.terms
    same_fit(found, expected)
    same_table(found.steps, expected.steps)
    close(found.fitted, expected.fitted)
    same_table(fr.cross_validate(found, 3).scores, fr.cross_validate(expected, 3).scores)


def test_a_wider_scope_with_gaps(chunks, rows):
    def search(data):
        with pytest.warns(fr.FitWarning, match="missing values"):
            return fr.step(fr.lm("y ~ x", data), scope="x + z + gappy + g + h")

    same_fit(search(chunks), search(rows))


def test_step_of_a_glm(chunks, rows):
    def search(data):
        return fr.step(fr.glm("answer ~ x + size + gappy", data, family="binomial"))

    found, expected = search(chunks), search(rows)
    same_fit(found, expected, 1e-6)
    same_table(fr.cross_validate(found, 2).scores, fr.cross_validate(expected, 2).scores, 1e-6)


def test_subsets(stream, rows):
    found, expected = (fr.subsets(RICH, data, max_size=5, cv=4) for data in (stream, rows))
    same_table(found.which, expected.which)
    same_table(found.table, expected.table)
    same_table(found.cv, expected.cv)
    same_fit(found.select(3), expected.select(3))
    close(found.select(3).residuals, expected.select(3).residuals)


@pytest.mark.parametrize(
    "folds", [{"cv": 4, "repeats": 2}, {"cv": "site"}, {"cv": np.arange(3000) // 700}]
)
def test_cross_validation(stream, rows, folds):
    found, expected = (
        fr.cross_validate(fr.lm(RICH, data, weights="w"), **folds) for data in (stream, rows)
    ) if not isinstance(folds["cv"], np.ndarray) else (
        fr.cross_validate(fr.lm("y ~ x + h", data), **folds) for data in (stream, rows)
    )  # fmt: skip
    same_table(found.scores, expected.scores)
    close(found.predictions, expected.predictions)


@pytest.mark.parametrize(("n_rows", "tolerance"), [(3000, 1e-7), (80_000, 1e-5)])
def test_cross_validation_of_a_classifier(n_rows, tolerance):
    table = make_table(n_rows)
    found, expected = (
        fr.cross_validate(fr.glm("answer ~ x + z", data, family="binomial"), 3, threshold=0.4)
        for data in (lambda: cut(table), table)
    )
    same_table(found.scores.drop(columns="auc"), expected.scores.drop(columns="auc"), 1e-6)
    close(found.scores.auc, expected.scores.auc, tolerance)


@given(st.lists(st.floats(0, 1), max_size=5))
def test_nothing_depends_on_the_cuts(shares):
    table = make_table(120, seed=1)
    formula, chunks = "y ~ poly(size, 4) + time + h", cut(table, [0, *sorted(shares), 1])
    found, expected = (
        fr.ridge(formula, data, cv=3, n_lambdas=3) for data in (lambda: chunks, table)
    )
    close(found.coefs, expected.coefs)
    close(found.cv, expected.cv)


@pytest.fixture(scope="module")
def many_rows():
    table = make_table(24_000)
    table.loc[12_345, "y"] += 12
    return table


@pytest.mark.parametrize("kind", ["function", "dask"])
def test_check_of_many_rows(many_rows, kind):
    stream = as_kind(kind, many_rows, None)
    for make, formula, options in [
        (fr.lm, "y ~ x + z + gappy + g", {"weights": "w"}),
        (fr.glm, "count ~ x + z + h + offset(log(exposure))", {"family": "poisson"}),
    ]:
        found, expected = (make(formula, data, **options) for data in (stream, many_rows))
        same_table(found.check().table, expected.check().table, 1e-5)
        assert str(found.check()) == str(expected.check())
        assert repr(found.influence()) == repr(expected.influence())
        same_table(found.influence().top(5), expected.influence().top(5), 1e-6)


def test_check_of_few_rows_uses_the_exact_tests(stream, rows):
    found, expected = (fr.lm(RICH, data, weights="w") for data in (stream, rows))
    assert "Shapiro" in str(found.check())
    same_table(found.check().table, expected.check().table, 1e-7)
    for test in fr.diagnostics.breusch_pagan, fr.diagnostics.reset:
        assert_allclose(test(found).statistic, test(expected).statistic, 1e-8)


def test_results_for_each_row(stream, rows):
    found, expected = (fr.lm(RICH, data, weights="w") for data in (stream, rows))
    close(found.fitted.compute(), expected.fitted)
    close(found.residuals, expected.residuals)
    close(found.influence().cooks_distance, expected.influence().cooks_distance, 1e-7)
    close(found.influence().dfbetas, expected.influence().dfbetas, 1e-6)
    same_table(found.influence().table().compute(), expected.influence().table(), 1e-7)
    same_table(found.influence().top(4, "leverage"), expected.influence().top(4, "leverage"))
    close(expected.predict(stream), expected.predict(rows))
    limits = expected.predict_interval(stream, "confidence").compute()
    close(limits, expected.predict_interval(rows, "confidence"))
    same_fit(found.robust(), expected.robust())


def test_a_tree_predicts_a_stream(stream, rows):
    fit = fr.tree("y ~ x + g", rows)
    close(fit.predict(stream), fit.predict(rows))


def test_update_anova_and_with_data(stream, rows):
    small, in_memory = fr.lm("y ~ x + gappy", stream), fr.lm("y ~ x + gappy", rows)
    large = small.update(". ~ . + g")
    same_fit(large, in_memory.update(". ~ . + g"))
    same_table(fr.anova(in_memory, large), fr.anova(in_memory, in_memory.update(". ~ . + g")))
    restored = pickle.loads(pickle.dumps(large))
    close(restored.with_data(stream).residuals, restored.with_data(rows).residuals)


def test_a_fit_to_a_stream_can_be_saved(chunks, rows, tmp_path):
    for fit in fr.lm(RICH, chunks), fr.lasso(RICH, chunks, cv="site").select():
        fit.save(tmp_path / "fit.json")
        assert np.array_equal(fr.load(tmp_path / "fit.json").predict(rows), fit.predict(rows), True)


def test_every_kind_of_fit_predicts_a_stream(stream, rows):
    classifier = fr.model_tree("answer ~ x + gappy", rows[:300])
    close(classifier.predict_proba(stream), classifier.predict_proba(rows))
    assert classifier.predict(stream).compute().tolist() == classifier.predict(rows).tolist()
    for fit in fr.lm_by("y ~ x", rows, by=["g", "flag"]), fr.lm_rolling("y ~ x", rows, window=50):
        close(fit.predict(stream), fit.predict(rows))


def test_a_pickled_validation_holds_no_rows(stream):
    found = fr.cross_validate(fr.lm("y ~ x", stream), 3)
    pickled = pickle.dumps(found)
    assert len(pickled) < 3000
    same_table((restored := pickle.loads(pickled)).scores, found.scores)
    with pytest.raises(ValueError, match="not pickled"):
        _ = restored.predictions


def test_clustered_errors(stream, rows):
    for fit, kind, cluster in [
        (lambda data: fr.lm("y ~ gappy + factor(site) + g", data, weights="w"), "HC1", "count"),
        (lambda data: fr.lm("y ~ x + I(x + z / 1e5)", data), "HC0", "time"),
        (lambda data: fr.glm("count ~ x", data, family="poisson"), "HC1", "g"),
    ]:
        found, expected = (fit(data).robust(kind, cluster) for data in (stream, rows))
        same_table(found.tidy(), expected.tidy(), 1e-5)


@pytest.mark.parametrize(("n_rows", "length"), [(60, 7), (130, 1), (130, 2), (3000, 700)])
def test_residual_tests_across_seams(rows, n_rows, length):
    table = rows[:n_rows].assign(w=lambda t: t.w.mask(t.index < 4, 0.0))

    def chunks():
        return (table[start : start + length] for start in range(0, n_rows, length))

    formula = "y ~ gappy + time + factor(site)"
    fits = [fr.lm(formula, data, weights="w") for data in (chunks, table)]
    for test in fr.diagnostics.durbin_watson, fr.diagnostics.jarque_bera:
        found, expected = map(test, fits)
        assert_allclose(found.statistic, expected.statistic, 1e-9)
        assert_allclose(found.pvalue, expected.pvalue, 1e-9)
    close(*(fit.robust("HC1", "count").stderr for fit in fits))


@pytest.mark.parametrize("kind", ["function", "dask"])
def test_the_panels_are_those_of_memory(many_rows, kind):
    found, expected = (
        fr.lm("y ~ gappy + g", data).plot() for data in (as_kind(kind, many_rows, None), many_rows)
    )
    for mine, theirs in zip(found.axes, expected.axes, strict=True):
        assert [t.get_text() for t in mine.texts] == [t.get_text() for t in theirs.texts]
        for first, second in zip(mine.images, theirs.images, strict=True):
            assert_allclose(first.get_array(), second.get_array())
        for first, second in zip(mine.collections, theirs.collections, strict=True):
            assert_allclose(first.get_offsets(), second.get_offsets(), atol=1e-9)
