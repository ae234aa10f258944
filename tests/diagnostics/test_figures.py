"""What the diagnostic figures show, with few rows and with many."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr

PNG = b"\x89PNG"


def points(axes):
    return np.vstack([np.reshape(dots.get_offsets(), (-1, 2)) for dots in axes.collections])


def shows(axes, x, y):
    return np.isclose(points(axes), (x, y), rtol=1e-9, atol=0).all(axis=1).any()


@pytest.fixture(params=[50, 200_000])
def data(request, rng):
    """Row "r7" is an outlier, and row "r9" is remote."""
    x, z, noise = rng.standard_normal((3, request.param))
    x[9], noise[7] = 9, 12
    labels = pd.Index(np.arange(len(x)).astype(str)).map("r{}".format)
    return pd.DataFrame({"x": x, r"$\z{$": z, "y": x + noise}, labels)


def test_panels_keep_and_label_extreme_rows(data):
    data.iloc[3, 0] = np.nan
    fit = fr.lm("y ~ .", data)
    figure, measures = fit.plot(), fit.influence()
    first, second, third, fourth = figure.axes
    for row in 7, 9:
        assert shows(first, fit.fitted[row], fit.residuals[row])
        assert shows(third, fit.fitted[row], abs(measures.rstandard[row]) ** 0.5)
        assert shows(fourth, measures.leverage[row], measures.rstandard[row])
    highest = stats.norm.isf(0.5 / fit.nobs), measures.rstandard[7]
    assert shows(second, *highest)
    assert {text.get_text(): text.xy for text in second.texts}["r7"] == pytest.approx(highest)
    worst = data.index[np.argsort(-measures.cooks_distance)[:3]]
    assert {text.get_text() for text in fourth.texts} == set(worst)
    assert len(points(first)) < 3000
    assert figure._repr_png_().startswith(PNG)


def test_figures_of_data_keep_extreme_rows(data):
    x, _, y = data.to_numpy().T
    pairs = fr.plots.pairs(data)
    assert shows(pairs.axes[6], x[7], y[7])
    assert pairs.axes[2].texts[0].get_text() == f"{np.corrcoef(x, y)[0, 1]:.2f}"
    assert shows(fr.plots.boxplot(x).axes[0], 9, 1)
    assert shows(fr.plots.qq(x).axes[0], stats.norm.isf(0.5 / len(x)), 9)
    histogram = fr.plots.histogram(data[r"$\z{$"])
    assert histogram.axes[0].patches[0].get_data().values.sum() == len(x)
    for figure in pairs, histogram, fr.plots.boxplot(data):
        assert figure._repr_png_().startswith(PNG)


def test_the_curve_is_the_prediction_at_typical_values(table):
    fit = fr.lm("log(w) ~ g + poly(x, 2) + z + factor(site) + (y > 1)", table)
    (axes,) = fr.plots.fitted(fit).axes
    grid, curve = axes.lines[0].get_data()
    held = {name: table[name].quantile(0.5, "lower") for name in ("z", "site", "y")}
    assert_allclose(curve, fit.predict({"x": grid, "g": "a", **held}))
    assert_allclose(points(axes)[:60], np.c_[table["x"], np.log(table["w"])])
    with pytest.raises(ValueError, match="numeric predictor"):
        fr.plots.fitted(fit, "g")


@pytest.mark.parametrize("column", ["g", "alone"])
def test_a_curve_for_each_group(table, column):
    table = table.assign(alone=table.index % 2 == 0)
    fit = fr.lm(f"y ~ x * {column}", table)
    (axes,) = fr.plots.fitted(fit, by=column).axes
    for line, level in zip(axes.lines, sorted(set(table[column])), strict=True):
        grid, curve = line.get_data()
        assert line.get_label() == f"{column} = {level}"
        assert_allclose(curve, fit.predict({"x": grid, column: level}))
    with pytest.raises(ValueError, match="that the model reads"):
        fr.plots.fitted(fit, by="z")


def test_curves_of_arrays_and_glms(arrays, table):
    X, y = arrays
    fit = fr.lm(X, y, offset=np.full(60, 2.0))
    grid, curve = fr.plots.fitted(fit, "x1").axes[0].lines[0].get_data()
    assert_allclose(np.diff(curve) / np.diff(grid), fit.coef[2])
    logistic = fr.glm("y > 2 ~ x", table, family="binomial")
    (axes,) = fr.plots.fitted(logistic).axes
    grid, curve = axes.lines[0].get_data()
    assert_allclose(curve, logistic.predict({"x": grid}))
    assert set(points(axes)[:60, 1]) == {0, 1}
    residuals = np.c_[logistic.linear_predictor, logistic.pearson_residuals]
    assert_allclose(points(logistic.plot().axes[0]), residuals)


def test_special_leverages_are_explained(table):
    assert "every leverage is 0.05" in fr.lm("y ~ g", table).plot().axes[3].get_xlabel()
    figure = fr.lm("y ~ x + alone", table.assign(alone=table.index == 4)).plot()
    assert "where it is 1, as in row 4" in figure.axes[3].get_xlabel()
    assert figure._repr_png_().startswith(PNG)


def test_boxes_by_group(table):
    (axes,) = fr.plots.boxplot(fr.lm("y ~ x", table), by="g").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "b", "c"]


def test_what_cannot_be_drawn_is_refused(rng):
    with pytest.raises(ValueError, match="choose 1 to 16"):
        fr.plots.pairs(rng.random((5, 17)))
    with pytest.raises(ValueError, match="no values"):
        fr.plots.histogram([np.nan])
    with pytest.raises(TypeError, match="numbers are needed"):
        fr.plots.qq(["a", "b"])
