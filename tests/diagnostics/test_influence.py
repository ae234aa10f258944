"""Influence against refits, and on degenerate fits."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr

MEASURES = "cooks_distance", "rstandard", "rstudent", "dffits", "dfbetas"


@pytest.mark.parametrize(
    "formula", ["y ~ x + z + g", "y ~ 0 + x + offset(z)", "y ~ g * x", "y ~ 1"]
)
@pytest.mark.parametrize("weights", [None, "w"])
def test_measures_match_refits(table, formula, weights):
    fit = fr.lm(formula, table, weights=weights)
    influence, w = fit.influence(), table["w"].to_numpy() if weights else np.ones(60)
    for row in 0, 31:
        without = fr.lm(formula, table.drop(index=row), weights=weights)
        shift = fit.fitted - without.predict(table)
        leverage = shift[row] / (shift[row] + fit.residuals[row])
        studentised = fit.residuals[row] * np.sqrt(w[row] / (1 - leverage)) / without.sigma
        expected = {
            "leverage": leverage,
            "cooks_distance": (w * shift**2).sum() / (fit.rank * fit.sigma**2),
            "rstudent": studentised,
            "dffits": shift[row] * np.sqrt(w[row] / leverage) / without.sigma,
            "dfbetas": (fit.coef - without.coef) / (fit.stderr * without.sigma / fit.sigma),
        }
        for name, value in expected.items():
            assert_allclose(getattr(influence, name)[row], value, 1e-8, 1e-14, err_msg=name)


def test_unused_rows_are_nan_and_change_nothing(table):
    table.loc[3, "x"], table.loc[[5, 59], "w"] = np.nan, 0.0
    whole = fr.lm("y ~ x + g", table, weights="w").influence()
    part = fr.lm("y ~ x + g", table.drop(index=[3, 5, 59]), weights="w").influence()
    assert whole.table().loc[[3, 5, 59]].isna().all(axis=None)
    assert_allclose(whole.table().dropna(), part.table())
    assert_allclose(np.delete(whole.dfbetas, [3, 5, 59], axis=0), part.dfbetas)


def test_results_do_not_depend_on_threads_or_storage(rng):
    X = rng.standard_normal((90_000, 12)) * (rng.random((90_000, 12)) < 0.1)
    y = X.sum(axis=1) + rng.standard_normal(len(X))
    one, two = (fr.lm(X, y, threads=threads) for threads in (1, 2))
    assert_array_equal(one.influence().dffits, two.influence().dffits)
    assert one.check().table.equals(two.check().table)
    compressed = fr.lm(sparse.csr_array(X), y)
    assert_allclose(compressed.influence().dffits, one.influence().dffits, atol=1e-12)
    assert str(compressed.check()) == str(one.check())


def test_ill_conditioned_columns_keep_their_digits(rng):
    t, y = np.linspace(-1, 1, 150), rng.standard_normal(150)
    raw = fr.lm(np.vander(t + 30, 5)[:, :-1], y)
    orthogonal = fr.lm("y ~ poly(t, 4)", {"t": t, "y": y})
    assert_allclose(raw.influence().leverage, orthogonal.influence().leverage, rtol=1e-6)
    for test in fr.diagnostics.durbin_watson, fr.diagnostics.breusch_pagan, fr.diagnostics.reset:
        assert test(raw).pvalue == pytest.approx(test(orthogonal).pvalue, rel=1e-4)


@pytest.mark.parametrize("name", MEASURES)
def test_leverage_one_is_explained(table, name):
    table = table.set_axis([f"r{i}" for i in range(60)]).assign(alone=np.arange(60) == 7)
    influence = fr.lm("y ~ x + alone", table).influence()
    with pytest.warns(fr.FitWarning, match="Leverage is 1 in row r7"):
        values = getattr(influence, name)
    assert influence.leverage[7] == 1
    assert np.isnan(values[7]).all()
    assert np.isfinite(np.delete(values, 7, axis=0)).all()


@pytest.mark.parametrize(
    ("formula", "reason"),
    [("I(0.1 * x - z / 3) ~ x + z", "perfect"), ("I(0 * x + 0.1) ~ x", "constant")],
)
def test_fits_without_residuals_give_nan_with_a_reason(table, formula, reason):
    fit = fr.lm(formula, table)
    for name in MEASURES:
        with pytest.warns(fr.FitWarning, match=reason):
            assert np.isnan(getattr(fit.influence(), name)).all()
    assert fit.influence().leverage.sum() == pytest.approx(fit.rank)
    for name in "durbin_watson", "breusch_pagan", "goldfeld_quandt", "reset", "shapiro":
        result = getattr(fr.diagnostics, name)(fit)
        assert np.isnan([result.statistic, result.pvalue]).all()
        assert reason in result.note
    report = fit.check()
    assert report.failed == ("residuals",)
    assert report.table["ok"].isna().sum() == 8
    assert reason in fit.plot().axes[0].texts[0].get_text()


def test_rounding_of_any_origin_is_no_residual(rng):
    X, (offset, noise) = rng.standard_normal((200, 3)), rng.standard_normal((2, 200))
    far, offset = X + 1e6, 1e6 * offset
    for columns, y, arguments in [
        (far, far @ [1.1, -1.1, 0], {}),
        (X, X.sum(axis=1) + offset, {"offset": offset}),
    ]:
        assert fr.lm(columns, y, **arguments).check().failed == ("residuals",)
        noisy = y + 1e-5 * noise
        assert "residuals" not in fr.lm(columns, noisy, **arguments).check().failed


@pytest.mark.filterwarnings("ignore::fastreg.FitWarning")
@pytest.mark.parametrize("centre", [0, 1000, 1e9])
@pytest.mark.parametrize("n", [50, 5000])
def test_only_the_columns_of_a_dependence_lose_their_vif(centre, n, rng):
    X = rng.normal([centre, 0, 0, 0, 0, 0], size=(n, 6))
    X[:, 3] = X[:, 2] + X[:, 3] / 1e4  # collinear, but no part of the dependence
    X[:, 5] = X[:, 0] + X[:, 1]
    expected = fr.vif(X[:, :5])["vif"].to_numpy()[2:]
    for found in fr.vif(X), fr.lm(X, rng.random(n)).vif():
        assert_allclose(found["vif"], [np.nan, np.nan, *expected, np.nan], rtol=1e-5)


def test_a_row_beside_which_the_rest_is_nothing(arrays):
    X, y = arrays
    y[4] = 1e12
    fit = fr.lm(X, y)
    with pytest.warns(fr.FitWarning, match="Beside row 4"):
        assert np.flatnonzero(np.isnan(fit.influence().rstudent)).tolist() == [4]
    assert "Worst rows: 4 (inf)" in str(fit.check())


def test_an_aliased_column_has_no_dfbetas(table):
    with pytest.warns(fr.RankWarning):
        fit = fr.lm("y ~ x + I(2 * x) + z", table)
    dfbetas = fit.influence().dfbetas
    assert np.isnan(dfbetas[:, 2]).all()
    assert_allclose(dfbetas[:, [0, 1, 3]], fr.lm("y ~ x + z", table).influence().dfbetas)


def test_it_is_immutable_and_pickles_without_rows(rng):
    X, y = rng.standard_normal((500, 40)), rng.standard_normal(500)
    influence = fr.lm(X, y).influence()
    with pytest.raises(AttributeError, match="immutable"):
        influence.leverage = None
    assert not influence.leverage.flags.writeable
    saved = pickle.dumps(influence)
    assert len(saved) < X.nbytes / 4
    assert pickle.loads(saved).table().equals(influence.table())
    assert repr(pickle.loads(saved)) == repr(influence)


def test_changed_or_absent_rows_are_refused(arrays):
    X, y = arrays
    fit = fr.lm(X, y)
    saved = pickle.loads(pickle.dumps(fit))
    assert saved.vif().equals(fit.vif())
    with pytest.raises(ValueError, match="with_data"):
        saved.check()
    X[3, 0] += 1
    with pytest.raises(ValueError, match="has changed"):
        fit.check()


def test_memory_does_not_grow_with_the_rows(rng):
    n = 3_000_000
    fit = fr.lm(rng.random(n, np.float32), rng.random(n, np.float32), threads=2)
    fr.lm(np.arange(9.0), rng.random(9)).check()  # imports and compiles
    tracemalloc.start()
    fit.check()
    checking = tracemalloc.get_traced_memory()[1]
    output = fit.influence().cooks_distance.nbytes
    both = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert checking < output / 2
    assert both < 1.5 * output
