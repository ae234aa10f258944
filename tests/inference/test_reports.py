"""Tables of several fits, and figures of coefficients and effects."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from reference.stored import r_table

CARS = r_table("datasets", "mtcars")


def test_a_table_of_fits():
    plain = fr.lm("mpg ~ wt + hp", CARS)
    within = fr.lm("mpg ~ wt | cyl", CARS).robust(cluster="gear")
    cells = fr.table({"plain": plain, "within": within}, drop="Intercept").to_frame()
    assert cells.iloc[:4].to_numpy().tolist() == [
        ["-3.878***", f"{within.coef[0]:.3f}" + "*" * int(within.pvalue[0] < 0.05)],
        ["(0.633)", f"({within.stderr[0]:.3f})"],
        ["-0.032**", ""],
        ["(0.0090)", ""],
    ]
    assert cells.loc["cyl effects"].tolist() == ["No", "Yes"]
    assert cells.loc["Observations"].tolist() == ["32", "32"]
    assert cells.loc["Errors", "plain"] == "ordinary"
    assert "gear" in cells.loc["Errors", "within"]
    assert cells.loc["R²", "plain"] == "0.827"
    with pytest.raises(ValueError, match="No fit has a term"):
        fr.table(plain, "weight")


def test_every_kind_of_fit_has_its_columns():
    fits = [
        fr.glm("am ~ wt", CARS, family="binomial"),
        fr.glm("gear ~ wt", CARS, family="multinomial"),
        fr.glm("gear ~ wt", CARS, family="ordinal"),
        fr.lm("cbind(mpg, hp) ~ wt", CARS),
        fr.lm_by("mpg ~ wt", CARS, by="am"),
        fr.lasso("mpg ~ wt", CARS).at(0.1),
        fr.lm("mpg ~ 1 | wt ~ disp", CARS),
    ]
    cells = fr.table(fits, "wt", stars=()).to_frame()
    expected = np.concatenate([own.tidy().estimate.filter(like="wt") for own in fits])
    assert_allclose(cells.loc["wt"].astype(float), expected, atol=6e-4)
    assert cells.columns[:3].tolist() == ["(1)", "(2): 4", "(2): 5"]
    assert cells.loc["Observations", "(5): 1"] == "13"
    assert fr.table(fits[0], exponentiate=True).to_frame().iloc[3, 0].startswith("[0.0011, 0.29")
    assert len(fr.plots.coefficients(fits).axes[0].lines) == len(expected) + 1


def test_names_are_escaped():
    name = r"a_b & <i>|\x$%"
    fit = fr.lm(CARS[["wt"]].set_axis([name], axis=1), CARS.mpg)
    table = fr.table({name: fit})
    assert "<i>" not in table._repr_html_()
    assert (
        table.to_latex().count(r"a\_b \& \textless{}i\textgreater{}\textbar{}\textbackslash{}x\$\%")
        == 2
    )
    assert table.to_markdown().count(r"a\_b &amp; &lt;i&gt;\|\\x\$%") == 2
    for figure in fr.plots.coefficients({name: fit, "$_": fit}), fr.plots.effect(fit, name):
        figure.savefig(io.BytesIO())


def test_many_dummies_are_one_line(rng):
    data = {"y": rng.normal(size=900), "x": rng.normal(size=900), "id": np.arange(900) % 300}
    fit = fr.lm("y ~ x + factor(id)", data)
    assert "id (299 coefficients)" in str(fit.summary())
    assert len(str(fit.summary()).splitlines()) < 25
    assert fr.table(fit).to_frame().loc["id"].tolist() == ["Yes"]
    assert len(fr.table(fit, "id").to_frame()) > 598


def test_an_event_study_runs_along_its_periods(rng):
    rel = np.tile([-3, -2, -1, 0, 2], 40)
    data = {"rel": rel, "y": rng.normal(size=200) + (rel >= 0), "unit": np.arange(200) // 5}
    fit = fr.lm("y ~ relevel(factor(rel), ref='-1') | unit", data)
    estimates, baseline, _ = fr.plots.coefficients(fit).axes[0].lines
    assert_allclose(estimates.get_xydata(), np.c_[[-3, -2, 0, 2], fit.coef])
    assert_allclose(baseline.get_xydata(), [[-1, 0]])


def test_an_effect_is_its_marginal_means():
    fit = fr.glm("carb ~ ns(hp, 2) + factor(am)", CARS, family="poisson")
    x, y = fr.plots.effect(fit, "hp", by="am").axes[0].lines[1].get_data()
    assert_allclose([x[0], x[-1]], [CARS.hp.min(), CARS.hp.max()])
    assert_allclose(y, fit.predict({"hp": np.array(x), "am": np.ones(len(x), int)}))
    points = fr.plots.effect(fit, "am").axes[0].lines[0].get_ydata()
    assert_allclose(points, fit.marginal_means("am").estimate)
