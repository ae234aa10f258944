"""Situations in which regression software is known to go quietly wrong."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference.naive import NaiveFit, assert_same_fit, dummies


class TestAliases:
    def test_every_statistic_uses_the_rank(self, table):
        with pytest.warns(fr.RankWarning, match="twice"):
            fit = fr.lm("y ~ x + twice + z", table.assign(twice=2 * table.x))
        clean = fr.lm("y ~ x + z", table)
        for member in "rank", "df_resid", "sigma", "adj_r2", "aic", "bic":
            assert getattr(fit, member) == pytest.approx(getattr(clean, member)), member
        assert fit.f_test.pvalue == pytest.approx(clean.f_test.pvalue, rel=1e-8, abs=0)
        pd.testing.assert_frame_equal(fit.anova(), clean.anova())
        pd.testing.assert_frame_equal(fit.robust().tidy().drop("twice"), clean.robust().tidy())
        assert fit.tidy().loc["twice"].isna().all()
        assert np.isnan([fit.cov[2], fit.cov[:, 2]]).all()

    def test_an_unused_level_is_not_the_baseline(self, table):
        declared = pd.Categorical(table.g, ["unused", "c", "a", "b"], ordered=True)
        assert fr.lm("y ~ g", table.assign(g=declared)).names == ("Intercept", "g[T.a]", "g[T.b]")

    @pytest.mark.parametrize("column", ["y", "x", "w"])
    def test_a_level_seen_only_in_dropped_rows_is_unused(self, table, column):
        holed = table.assign(**{column: table[column].where(table.g != "a")})
        fit = fr.lm("y ~ x + g", holed, weights="w")
        assert fit.names == ("Intercept", "x", "g[T.c]")
        assert_same_fit(fit, fr.lm("y ~ x + g", holed.dropna(), weights="w"))

    def test_more_columns_than_rows(self, rng):
        X, y = rng.standard_normal((4, 6)), rng.standard_normal(4)
        with pytest.warns(fr.RankWarning, match="x3"):
            fit = fr.lm(X, y)
        interpolant = np.linalg.solve(np.c_[np.ones(4), X[:, :3]], y)
        assert_allclose(fit.coef, [*interpolant, *[np.nan] * 3], rtol=1e-10)
        assert (fit.rank, fit.df_resid) == (4, 0)
        assert np.isnan([fit.stderr, fit.pvalue, *fit.conf_int().T]).all()
        assert fit.anova()["sum_sq"].sum() == pytest.approx(4 * y.var())
        assert "x5" in str(fit.summary())

    def test_one_row(self):
        with pytest.warns(fr.RankWarning):
            fit = fr.lm(np.array([[2.0]]), np.array([5.0]))
        assert_allclose(fit.coef, [5, np.nan])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_products_of_integers_do_not_overflow(table, rng, dtype):
    u, v = rng.integers(0, np.iinfo(dtype).max, (2, len(table)), dtype=dtype)
    fit = fr.lm("y ~ u + I(u^2) + I(v - u) + u:v", table.assign(u=u, v=v))
    u, v = u / np.iinfo(dtype).max, v / np.iinfo(dtype).max
    naive = NaiveFit(np.c_[u, u**2, v - u, u * v], table.y)
    assert_allclose(fit.statistic, naive.coef / naive.stderr, rtol=1e-8)


class TestWeights:
    @pytest.mark.parametrize("unit", [1e-30, 1e30])
    def test_their_scale_is_irrelevant(self, table, unit):
        scaled = fr.lm("y ~ x", table, weights=unit * table.w)
        fit = fr.lm("y ~ x", table, weights="w")
        pd.testing.assert_frame_equal(scaled.tidy(), fit.tidy(), rtol=1e-10)
        assert scaled.loglik == pytest.approx(fit.loglik)

    def test_weightless_rows_are_predicted_but_not_counted(self, table):
        table.loc[::4, "w"] = 0
        fit = fr.lm("y ~ x + g", table, weights="w")
        without = fr.lm("y ~ x + g", table[table.w > 0], weights="w")
        assert_same_fit(fit, without)
        assert fit.n_dropped == 0
        assert (fit.aic, fit.bic) == pytest.approx((without.aic, without.bic))
        assert_allclose(fit.residuals, table.y - without.predict(table), atol=1e-12)
        for cluster in None, "site":
            expected = without.robust("HC1", cluster=cluster).stderr
            assert_allclose(fit.robust("HC1", cluster=cluster).stderr, expected)

    def test_labelled_in_another_order_they_are_aligned_or_refused(self, table):
        try:
            fit = fr.lm("y ~ x", table, weights=table.w[::-1])
        except ValueError:
            return
        assert_same_fit(fit, fr.lm("y ~ x", table, weights="w"))


def test_r2_without_an_intercept_is_labelled_uncentred(table):
    fit = fr.lm("y ~ 0 + x", table)
    assert fit.r2 == pytest.approx(1 - fit.deviance / (table.y**2).sum())
    assert "uncent" in str(fit.summary()).lower()


def test_the_intercept_alone(table):
    fit = fr.lm("y ~ 1", table)
    assert (*fit.coef, *fit.stderr, fit.r2) == pytest.approx((table.y.mean(), table.y.sem(), 0))
    assert list(fit.anova().index) == ["Residuals"]
    assert_allclose(fit.predict(table[:3]), [table.y.mean()] * 3)
    assert "Intercept" in str(fit.summary())


class TestAnova:
    @pytest.mark.parametrize("terms", [("x", "g"), ("g", "x")])
    def test_terms_keep_their_written_order(self, table, terms):
        result = fr.lm("y ~ " + " + ".join(terms), table).anova()
        alone = fr.lm(f"y ~ {terms[0]}", table).anova()
        assert list(result.index) == [*terms, "Residuals"]
        assert result["sum_sq"].iloc[0] == pytest.approx(alone["sum_sq"].iloc[0])

    def test_the_larger_model_may_come_first(self, table):
        small, large = fr.lm("y ~ x", table), fr.lm("y ~ x + w", table)
        assert fr.anova(large, small)["pvalue"].iloc[1] == pytest.approx(large.pvalue[2])

    def test_fits_on_different_rows_are_refused(self, table):
        table.loc[3, "z"] = table.loc[8, "w"] = np.nan
        with pytest.raises(ValueError, match="rows"):
            fr.anova(fr.lm("y ~ x", table), fr.lm("y ~ x + z", table))
        with pytest.raises(ValueError, match="rows"):  # as many, but not the same
            fr.anova(fr.lm("y ~ z", table), fr.lm("y ~ x + w", table))

    def test_fits_of_different_responses_are_refused(self, table):
        with pytest.raises(ValueError, match="response"):
            fr.anova(fr.lm("y ~ x", table), fr.lm("w ~ x + z", table))


class TestMissingRows:
    def test_one_mask_covers_everything_whatever_the_labels(self, table):
        for row, column in enumerate(["y", "x", "g", "w", "z"]):
            table.loc[5 * row, column] = np.nan
        table.index = np.arange(len(table)) % 4
        fit, rest = fr.lm("y ~ x + g", table, weights="w", offset="z"), table.dropna()
        naive = NaiveFit(np.c_[rest.x, dummies(rest.g)], rest.y - rest.z, rest.w)
        assert_same_fit(fit, naive)
        assert_array_equal(np.flatnonzero(np.isnan(fit.residuals)), [0, 5, 10, 15, 20])
        for cluster in "site", table.site.to_numpy():
            expected = naive.robust_cov("HC1", rest.site)
            assert_allclose(fit.robust("HC1", cluster=cluster).cov, expected, rtol=1e-8)

    @pytest.mark.parametrize("term", ["scale(x)", "poly(x, 1)"])
    def test_a_learnt_transform_loses_only_the_incomplete_row(self, table, term):
        table.loc[2, "x"] = np.nan
        fit = fr.lm(f"y ~ {term}", table)
        assert fit.n_dropped == 1
        assert_allclose(fit.fitted, fr.lm("y ~ x", table).fitted)

    def test_predictions_keep_their_length(self, table):
        fit, new = fr.lm("y ~ x + g", table), table[:4].copy()
        new.loc[1, "x"] = new.loc[2, "g"] = np.nan
        expected = fit.fitted[:4] * [1, np.nan, np.nan, 1]
        assert_allclose(fit.predict(new), expected)
        assert_allclose(fit.predict_interval(new)["fit"], expected)


class TestPrediction:
    def test_an_unseen_level_is_never_the_baseline(self, table):
        with pytest.raises(ValueError, match="novel"):
            fr.lm("y ~ g", table).predict({"g": ["a", "novel"]})

    @pytest.mark.parametrize("terms", ["g", "poly(x, 3)", "scale(x):g", "factor(site)", "I(x > 0)"])
    def test_one_row_is_coded_as_in_training(self, table, terms):
        fit = fr.lm(f"y ~ {terms}", table)
        for row in 0, 1, 7:
            assert_allclose(fit.predict(table.iloc[[row]]), fit.fitted[[row]])

    def test_columns_are_matched_by_name(self, table):
        for fit in fr.lm("y ~ x + z", table), fr.lm(table[["x", "z"]], table.y):
            assert_allclose(fit.predict(table[["z", "w", "x"]]), fit.fitted)

    def test_a_mean_is_not_recomputed_from_new_data(self, table):
        try:
            fit = fr.lm("y ~ I(x - mean(x))", table)
        except ValueError:
            return
        assert_allclose(fit.predict(table[:2]), fit.fitted[:2])

    @pytest.mark.parametrize(("formula", "offset"), [("y ~ x + offset(z)", None), ("y ~ x", "z")])
    def test_a_named_offset_is_looked_up_in_new_data(self, table, formula, offset):
        fit = fr.lm(formula, table, offset=offset)
        assert_allclose(fit.predict(table.assign(z=table.z + 1)), fit.fitted + 1)
        with pytest.raises(ValueError, match=r"\bz\b"):
            fit.predict(table[["x"]])

    def test_an_offset_array_must_be_passed_again(self, arrays, rng):
        X, y = arrays
        offset = rng.random(len(y))
        fit = fr.lm(X, y, offset=offset)
        assert_allclose(fit.predict(X, offset=offset), fit.fitted)
        assert_allclose(fit.predict_interval(X, offset=offset)["fit"], fit.fitted)
        with pytest.raises(ValueError, match="offset"):
            fit.predict(X)


@pytest.mark.parametrize("kind", ["HC2", "HC3"])
def test_a_row_of_leverage_one_makes_adjusted_errors_undefined(table, kind):
    fit = fr.lm("y ~ x + alone", table.assign(alone=table.index == 9))
    assert np.isfinite(fit.robust("HC1").stderr).all()
    with pytest.warns(fr.FitWarning, match="leverage"):
        stderr = fit.robust(kind).stderr
    assert np.isnan(stderr[-1])


@pytest.mark.parametrize("n", [9, 50_001])
@pytest.mark.parametrize("value", [0.0, 0.7, 1e9 / 3])
def test_a_constant_response_explains_nothing(rng, n, value):
    fit = fr.lm(rng.random((n, 2)), np.full(n, value), weights=rng.uniform(1, 2, n))
    assert_allclose(fit.coef, [value, 0, 0], rtol=1e-15, atol=1e-15 * value)
    assert np.isnan([fit.r2, fit.adj_r2, fit.f_test.statistic, *fit.pvalue[1:]]).all()
    assert "x1" in str(fit.summary())


class TestSize:
    @staticmethod
    def with_peak_bytes(run):
        run()  # compiling and importing take memory too
        tracemalloc.start()
        try:
            return run(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def test_many_levels_make_no_dense_dummies(self, rng):
        n, n_levels = 200_000, 400
        level, y = rng.integers(0, n_levels, n), rng.standard_normal(n)
        data = {"y": y, "g": pd.Categorical(level)}
        fit, peak = self.with_peak_bytes(lambda: fr.lm("y ~ g", data, threads=2))
        means = np.bincount(level, y) / np.bincount(level)
        assert_allclose(fit.coef, [means[0], *(means[1:] - means[0])], atol=1e-10)
        assert peak < n * n_levels * 8 / 10

    @pytest.mark.parametrize("solver", ["auto", "qr"])
    @pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, np.float32, pd.DataFrame])
    def test_the_input_is_not_copied(self, rng, layout, solver):
        X, y = layout(rng.random((1_000_000, 20))), rng.random(1_000_000)
        _, peak = self.with_peak_bytes(lambda: fr.lm(X, y, solver=solver, threads=2).stderr)
        assert peak < 0.05 * 8 * X.size

    def test_a_long_formula(self, rng):
        X, y = rng.standard_normal((1500, 700)), rng.standard_normal(1500)
        columns = {f"v{j}": column for j, column in enumerate(X.T)}
        assert_same_fit(fr.lm("y ~ " + " + ".join(columns), columns | {"y": y}), fr.lm(X, y))
