"""Diagnostics of data, against their textbook definitions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr
from fastreg import diagnostics


@pytest.fixture
def columns(rng):
    return rng.gamma(4, size=(70, 4)) @ rng.standard_normal((4, 4))


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (np.array([1e-60, 1, 1e60, 3]), 0), (1, 1e6)]
)
def test_definitions_hold_in_any_units(columns, scale, offset):
    X, r = columns * scale + offset, np.corrcoef(columns.T)
    assert_allclose(diagnostics.cor(X), r, atol=1e-9)
    assert_allclose(fr.vif(X)["vif"], np.linalg.inv(r).diagonal())
    assert diagnostics.kappa(X) == pytest.approx(np.linalg.cond(r))
    centred = columns - columns.mean(axis=0)
    inner = centred @ np.linalg.solve(centred.T @ centred / 70, centred.T)
    distances = diagnostics.mahalanobis(X)
    assert_allclose(distances.distance_sq, inner.diagonal() * 69 / 70)
    assert_allclose(distances.pvalue, stats.chi2.sf(distances.distance_sq, 4))
    result = diagnostics.mardia(X)
    assert result.skewness.statistic == pytest.approx((inner**3).sum() / 420)
    kurtosis = ((inner.diagonal() ** 2).mean() - 24) / np.sqrt(8 * 24 / 70)
    assert result.kurtosis.statistic == pytest.approx(kurtosis)
    assert result.pvalue == pytest.approx(stats.chi2.sf(result.statistic, 21))


def test_a_huge_vif_keeps_its_digits(rng):
    x, noise = rng.standard_normal((2, 5000))
    near = x + 1e-9 * noise
    expected = near.var() / (fr.lm(x, near - x).deviance / 5000)
    assert_allclose(fr.vif(np.c_[x, near])["vif"], expected, rtol=1e-5)


def test_only_dependent_columns_lose_their_vif(table):
    data = table[["x", "z", "w", "y"]].assign(total=table["x"] + table["z"], flat=0.1)
    with pytest.warns(fr.FitWarning, match="No VIF for x, z, total, flat"):
        result = fr.vif(data)["vif"]
    assert_allclose(result[["w", "y"]], fr.vif(data.iloc[:, :4])["vif"][["w", "y"]])
    assert result.isna().sum() == 4
    with pytest.warns(fr.FitWarning, match="infinite"):
        assert diagnostics.kappa(data) == np.inf
    with pytest.warns(fr.FitWarning, match="No correlations for flat"):
        assert diagnostics.cor(data)["flat"].isna().all()
    with pytest.warns(fr.FitWarning, match="Left out total, flat"):
        assert diagnostics.mahalanobis(data).df == 4


def test_missing_values(columns):
    columns[2, 1] = np.nan
    with pytest.raises(ValueError, match="missing value in row 2"):
        fr.vif(columns)
    rest = np.delete(columns, 2, axis=0)
    distances = diagnostics.mahalanobis(columns, missing="drop").distance_sq
    assert_allclose(distances, np.insert(diagnostics.mahalanobis(rest).distance_sq, 2, np.nan))
    dropped = diagnostics.mardia(columns, missing="drop")
    assert dropped.statistic == pytest.approx(diagnostics.mardia(rest).statistic)


def test_correlation_tests(table):
    expected = stats.pearsonr(table["x"], table["y"])
    result = diagnostics.cor_test(table["x"], table["y"][::-1])  # matched by label
    assert (result.estimate, result.pvalue) == pytest.approx(tuple(expected), rel=1e-9, abs=0)
    assert (result.lower, result.upper) == pytest.approx(tuple(expected.confidence_interval()))
    pvalues = diagnostics.cor_pvalues(table[["x", "z", "y"]])
    assert pvalues.loc["x", "y"] == pytest.approx(expected.pvalue, rel=1e-9, abs=0)
    assert "vary" in diagnostics.cor_test([1, 2, 3], [4, 4, 4]).note
    with pytest.raises(ValueError, match="y has 2 values"):
        diagnostics.cor_test([1, 2, 3], [1, 2])


def test_outliers():
    x = pd.Series([1, 2, 3, 4, 5, 9.4, None])
    assert not diagnostics.outliers(x, "iqr").any()  # the hinges are 2 and 5
    assert np.flatnonzero(diagnostics.outliers(x, "iqr", factor=1)).tolist() == [5]
    assert np.flatnonzero(diagnostics.outliers(np.r_[np.nan, np.arange(30), 99])).tolist() == [31]
    assert not diagnostics.outliers(np.full(20, 0.1)).any()
    with pytest.raises(ValueError, match="rule"):
        diagnostics.outliers(x, "mad")


def test_mardia_refuses_what_it_cannot_finish(rng):
    with pytest.raises(ValueError, match="200 columns"):
        diagnostics.mardia(rng.random((300, 201)))
