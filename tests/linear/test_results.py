"""A fit as an object: frozen, repeatable, printable, and light when pickled."""

import pickle
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference.naive import assert_same_fit


def round_trip(fit):
    return pickle.loads(pickle.dumps(fit))


class TestImmutability:
    @pytest.mark.parametrize("member", ["coef", "stderr", "names", "r2", "novel"])
    def test_members_cannot_be_set(self, arrays, member):
        with pytest.raises(AttributeError):
            setattr(fr.lm(*arrays), member, 0)

    @pytest.mark.parametrize(
        "member", ["coef", "stderr", "statistic", "pvalue", "cov", "fitted", "residuals"]
    )
    def test_writing_to_an_array_cannot_change_the_fit(self, arrays, member):
        fit = fr.lm(*arrays)
        for copy in fit, round_trip(fit).with_data(*arrays):
            before = getattr(copy, member).copy()
            with suppress(ValueError):
                getattr(copy, member)[0] = 0
            assert_array_equal(getattr(copy, member), before)

    def test_derived_fits_and_tables_leave_the_original_alone(self, table):
        fit = fr.lm("y ~ x", table)
        before, scratch = fit.tidy().copy(), fit.tidy()
        scratch.iloc[0, 0] = 0
        assert_array_equal(fit.robust().coef, fit.coef)
        assert fit.update(". ~ . + z").terms == ("x", "z")
        pd.testing.assert_frame_equal(fit.tidy(), before)


class TestChangedData:
    @pytest.mark.parametrize("n", [30, 100_000])
    @pytest.mark.parametrize("changed", range(4), ids=["X", "y", "weights", "offset"])
    def test_one_changed_value_is_noticed(self, rng, n, changed):
        X, y, weights, offset = inputs = rng.random((n, 2)), *rng.random((3, n))
        fit = fr.lm(X, y, weights=weights, offset=offset)
        inputs[changed][n // 2 + 1] += 1e-6
        with pytest.raises((ValueError, RuntimeError), match="changed"):
            fit.robust().summary()

    def test_swapped_rows_are_noticed(self, arrays):
        fit = fr.lm(*arrays)
        for array in arrays:
            array[[3, 35]] = array[[35, 3]]
        with pytest.raises((ValueError, RuntimeError), match="changed"):
            _ = fit.residuals

    def test_inference_does_not_need_the_rows(self, arrays):
        X, y = arrays
        fit, expected = fr.lm(X, y), fr.lm(X.copy(), y.copy())
        X[:] = y[:] = 0
        assert_same_fit(fit, expected)


class TestPickles:
    def test_size_does_not_grow_with_the_rows(self, table):
        def size(data):
            fit = fr.lm("y ~ poly(x, 2) + g", data, weights=data.w.to_numpy(), offset="z")
            fit = fit.robust("HC1", cluster=data.site.to_numpy())
            assert len(fit.residuals) == len(fit.fitted) == len(data)
            fit.summary()
            return len(pickle.dumps(fit))

        table.loc[4, "x"] = np.nan
        assert size(pd.concat([table] * 500)) < size(table) + 200

    def test_a_copy_predicts_and_summarises(self, table):
        fit = fr.lm("y ~ poly(x, 2) * g + scale(w)", table, offset="z")
        copy = round_trip(fit)
        pd.testing.assert_frame_equal(copy.tidy(), fit.tidy())
        pd.testing.assert_frame_equal(copy.anova(), fit.anova())
        pd.testing.assert_frame_equal(copy.predict_interval(table), fit.predict_interval(table))
        assert "Median" in str(fit.summary())
        assert "Median" not in str(copy.summary())

    def test_robust_errors_survive(self, table):
        fit = fr.lm("y ~ x", table).robust("HC1", cluster="site")
        pd.testing.assert_frame_equal(round_trip(fit).tidy(), fit.tidy())

    @pytest.mark.parametrize(
        "use", [lambda fit: fit.residuals, lambda fit: fit.robust().stderr], ids=["rows", "robust"]
    )
    def test_asking_for_rows_names_the_remedy(self, table, use):
        with pytest.raises(ValueError, match="with_data"):
            use(round_trip(fr.lm("y ~ x", table)))

    def test_a_frame_restores_the_rows(self, table):
        table.loc[4, "x"] = np.nan
        fit = fr.lm("y ~ scale(x) + g", table, weights="w", offset="z")
        restored = round_trip(fit).with_data(table.copy())
        assert_array_equal(restored.residuals, fit.residuals)
        assert_allclose(restored.robust(cluster="site").cov, fit.robust(cluster="site").cov)
        assert_same_fit(restored.update(". ~ . - g"), fit.update(". ~ . - g"))

    def test_arrays_restore_the_rows(self, arrays, rng):
        weights, offset = rng.random((2, 60))
        fit = fr.lm(*arrays, weights=weights, offset=offset)
        restored = round_trip(fit).with_data(*arrays, weights=weights, offset=offset)
        assert_array_equal(restored.fitted, fit.fitted)
        with pytest.raises(ValueError, match="weights"):
            _ = round_trip(fit).with_data(*arrays, offset=offset).fitted

    def test_other_rows_are_refused(self, table):
        copy = round_trip(fr.lm("y ~ x", table))
        for other in table[1:], table.assign(y=np.roll(table.y, 1)), table.assign(x=table.x + 1e-6):
            with pytest.raises(ValueError, match="rows"):
                copy.with_data(other)

    def test_the_same_rows_may_come_in_another_order(self, table):
        fit = fr.lm("y ~ x", table)
        assert_allclose(round_trip(fit).with_data(table[::-1]).residuals, fit.residuals[::-1])


def test_update_keeps_the_options_on_other_data(table):
    fit = fr.lm("y ~ x", table, weights="w", offset="z")
    expected = fr.lm("exp(y) ~ x + g", table[:40], weights="w", offset="z")
    assert_same_fit(fit.update("exp(.) ~ . + g", data=table[:40]), expected)


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("by_formula", [False, True])
def test_the_number_of_threads_changes_no_bit(rng, solver, by_formula):
    n = 300_007
    X, (y, weights), level = rng.random((n, 6)), rng.random((2, n)), rng.integers(0, 9, n)
    data = {"y": y, "a": X[:, 0], "b": X[:, 1], "g": level}
    inputs = ("y ~ a * factor(g) + log(b)", data) if by_formula else (X, y)

    def answers(threads):
        fit = fr.lm(*inputs, weights=weights, solver=solver, threads=threads)
        return fit.coef, fit.cov, fit.deviance, fit.residuals, fit.robust().cov

    serial = answers(1)
    for threads in 2, 7:
        for actual, expected in zip(answers(threads), serial, strict=True):
            assert_array_equal(actual, expected)


class TestDisplay:
    def test_tidy_holds_the_members(self, table):
        fit = fr.lm("y ~ x + g", table)
        tidy = fit.tidy()
        assert list(tidy.index) == ["Intercept", "x", "g[T.b]", "g[T.c]"]
        assert list(tidy) == ["estimate", "stderr", "statistic", "pvalue", "lower", "upper"]
        assert_array_equal(
            tidy, np.c_[fit.coef, fit.stderr, fit.statistic, fit.pvalue, fit.conf_int()]
        )

    def test_the_summary_has_a_line_for_each_coefficient(self, table):
        fit = fr.lm("y ~ x + g", table)
        lines = {
            words[0]: words[1:4]
            for words in map(str.split, repr(fit.summary()).split("\n"))
            if words
        }
        for name, row in fit.tidy().iterrows():
            assert_allclose(np.array(lines[name], float), row.iloc[:3], rtol=2e-3)

    def test_the_summary_says_what_was_dropped_and_which_errors_it_shows(self, table):
        table.loc[:16, "x"] = np.nan
        text = str(fr.lm("y ~ x", table).robust("HC1", cluster="site").summary())
        assert all(word in text.lower() for word in ("17 ", "hc1", "cluster"))

    def test_names_are_escaped_in_html(self, table):
        data = {"<u>y": table.y, "<script>": table.x, "g": table.g.replace("b", "<img src=x>")}
        fit = fr.lm("`<u>y` ~ .", data)
        for html in fit._repr_html_(), fit.summary()._repr_html_():
            assert "&lt;script&gt;" in html
            assert not any(tag in html for tag in ("<script", "<img", "<u>"))
