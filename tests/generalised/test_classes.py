"""Multinomial and ordinal models, against R and against their likelihoods written plainly."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastreg as fr
from reference.stored import assert_matches_r, r_table

STORED = json.loads((Path(__file__).parents[1] / "reference" / "families.json").read_text())
BOTH = pytest.mark.parametrize("family", ["multinomial", "ordinal"])


def graded(n_rows=400, n_classes=4, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n_rows))
    g = rng.choice(["a", "b", "c"], n_rows)
    y = pd.qcut(x - z / 2 + (g == "b") + rng.logistic(size=n_rows), n_classes, labels=False)
    columns = {"y": y, "x": x + 20, "z": z, "g": g, "w": rng.integers(1, 4, n_rows)}
    return pd.DataFrame(columns | {"site": rng.integers(0, 30, n_rows)})


def row_logliks(family, data, parameters):
    X = np.c_[np.ones(len(data)), data.x, data.z, data.g == "b", data.g == "c"]
    if family == "multinomial":
        logs = special.log_softmax(np.c_[0 * data.x, X @ parameters.reshape(-1, 5).T], axis=1)
    else:
        below = special.expit(parameters[4:] - (X[:, 1:] @ parameters[:4])[:, None])
        logs = np.log(np.diff(below, prepend=0, append=1))
    return logs[np.arange(len(data)), data.y]


def row_scores(family, data, at):
    steps = 1e-6 * np.eye(len(at))
    gaps = [row_logliks(family, data, at + h) - row_logliks(family, data, at - h) for h in steps]
    return np.transpose(gaps) / 2e-6


def test_multinomial_against_r():
    fit = fr.glm("gear ~ hp + mpg", r_table("datasets", "mtcars"), family="multinomial")
    assert fit.classes == (3, 4, 5)
    for member, stored in STORED["classes"].items():
        assert_matches_r(getattr(fit, member), stored, 1e-4, member)


@pytest.mark.parametrize("link", STORED["ranks"])
def test_ordinal_against_r(link):
    formula, cars = "carb ~ hp + wt + offset(drat / 4)", r_table("datasets", "mtcars")
    fit = fr.glm(formula, cars, family="ordinal", link=link, weights="cyl")
    for member, stored in STORED["ranks"][link].items():
        assert_matches_r(getattr(fit, member), stored, 1e-6, member)
    null = fit.update(". ~ offset(drat / 4)")
    assert_allclose(fit.null_deviance, null.deviance)


@BOTH
@pytest.mark.parametrize(("n_rows", "n_classes"), [(400, 4), (900, 11), (70_000, 3), (8000, 30)])
def test_the_score_vanishes_and_sandwiches_follow(family, n_rows, n_classes):
    data = graded(n_rows, n_classes)
    fit = fr.glm("y ~ x + z + g", data, family=family, weights="w")
    at = fit.tidy().estimate.to_numpy()
    scores = row_scores(family, data, at) * data[["w"]].to_numpy()

    assert_allclose(fit.loglik, data.w @ row_logliks(family, data, at), rtol=1e-11)
    assert abs(fit.cov @ scores.sum(axis=0) / fit.tidy().stderr).max() < 1e-5
    assert_allclose(np.log(fit.fitted[np.arange(n_rows), data.y]), row_logliks(family, data, at))
    by_site = pd.DataFrame(scores).groupby(data.site).sum().to_numpy() * np.sqrt(30 / 29)
    for cluster, own in (None, scores), ("site", by_site):
        expected = np.sqrt(((own @ fit.cov) ** 2).sum(axis=0))
        assert_allclose(fit.robust("HC0", cluster).tidy().stderr, expected, rtol=1e-5)


@BOTH
def test_tests_by_term_are_likelihood_ratios(family):
    data = graded()
    fits = [
        fr.glm(f"y ~ {right}", data, family=family) for right in ("1", "x", "x + g", "x + g + z")
    ]
    falls, each = -np.diff([fit.deviance for fit in fits]), 3 if family == "multinomial" else 1

    table = fits[-1].anova()
    assert_allclose(table.statistic, falls)
    assert_allclose(table.pvalue, stats.chi2.sf(falls, [each, 2 * each, each]))
    assert_allclose(fr.anova(*fits).statistic[1:], falls)
    assert_allclose(fits[-1].drop1().statistic["z"], falls[-1])
    assert fr.step(fits[-1].update(". ~ . + site")).terms == ("x", "g", "z")
    with pytest.raises(ValueError, match="do not show"):
        fr.anova(fits[1], fr.glm("y ~ z", data, family=family))


@BOTH
def test_aliased_and_nearly_dependent_columns(family):
    data = graded().assign(one=1.0, near=lambda d: d.x + d.z / 1e5)
    plain = fr.glm("y ~ x + z", data, family=family)
    with pytest.warns(fr.RankWarning, match="one"):
        fit = fr.glm("y ~ x + one + z", data, family=family)
    assert np.isnan(fit.stderr[-2]).all()
    assert_allclose(fit.tidy().dropna(), plain.tidy())
    with pytest.warns(fr.RankWarning, match="do not repeat"):
        fit.predict(data.assign(one=2.0))
    with warnings.catch_warnings(action="ignore"):
        near = fr.glm("y ~ x + near", data, family=family)
    assert_allclose(near.stderr[-1], 1e5 * plain.stderr[-1], rtol=1e-6)
    assert_allclose(near.fitted, plain.fitted, rtol=1e-7)


@BOTH
@pytest.mark.parametrize(("n_rows", "n_classes"), [(400, 4), (100_000, 4), (20_000, 40)])
def test_separation_is_named(family, n_rows, n_classes):
    data = graded(n_rows, n_classes)
    data.loc[:4, ["g", "y"]] = "rare", n_classes - 1
    with pytest.warns(fr.SeparationWarning, match=r"by g \(g\[T.rare\]\)"):
        fit = fr.glm("y ~ x + g", data, family=family)
    assert (fit.separated, fit.converged) == (("g",), False)
    assert_allclose(fit.deviance, fr.glm("y ~ x + g", data[5:], family=family).deviance)
    with pytest.warns(fr.SeparationWarning, match="by x"):
        fr.glm("y ~ x", data.assign(y=data.x.round().clip(19, 21)), family=family)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_a_far_row_keeps_its_whole_likelihood(link):
    data = graded(30_000, 3)
    data.loc[0, ["x", "y"]] = 150.0, 1
    fit = fr.glm("y ~ x", data, family="ordinal", link=link)
    latent = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}[link]
    edges = np.r_[-np.inf, fit.thresholds, np.inf]
    upper, lower = (latent.logcdf(edges[data.y + k] - fit.coef[0] * data.x) for k in (1, 0))
    assert fit.converged
    assert_allclose(fit.loglik, (upper + np.log1p(-np.exp(lower - upper))).sum())


@BOTH
def test_classes_are_those_of_the_rows_used(family):
    data = graded()
    other = pd.concat([data, data[:2].assign(y=[-1, 9], x=[np.nan, 1], w=[1, 0])])
    fit, plain = (fr.glm("y ~ x", each, family=family, weights="w") for each in (other, data))
    assert fit.classes == (0, 1, 2, 3)
    assert_allclose(fit.predict(data), plain.fitted)
    assert fr.cross_validate(fit, cv=3).predictions.shape == (402, 4)


def test_an_order_must_be_declared():
    data, names = graded(), ["low", "mid", "high", "top"]
    expected, text = fr.glm("y ~ x", data, family="ordinal").coef, np.array(names)[data.y]
    declared = data.assign(y=pd.Categorical(text, names, ordered=True))
    enum = pl.DataFrame({"y": pl.Series(text, dtype=pl.Enum(names)), "x": data.x.to_numpy()})
    for source in declared, enum, enum.lazy(), lambda: iter([declared[:9], declared[9:]]):
        fit = fr.glm("y ~ x", source, family="ordinal")
        assert fit.classes == tuple(names)
        assert_allclose(fit.coef, expected)
    assert_allclose(fr.glm(data[["x"]], declared.y, family="ordinal").coef, expected)
    for y in text, pd.Categorical(text):
        with pytest.raises(TypeError, match="not declared"):
            fr.glm("y ~ x", data.assign(y=y), family="ordinal")


@BOTH
def test_validation_scores_held_out_probabilities(family):
    data = graded()
    fit, folds = fr.glm("y ~ x + z", data, family=family, weights="w"), data.site % 2
    found, chances = fr.cross_validate(fit, cv=folds), np.zeros((400, 4))
    for fold in 0, 1:
        chances[folds == fold] = fit.update(". ~ .", data[folds != fold]).predict(
            data[folds == fold]
        )
    losses = chances.argmax(axis=1) != data.y, -np.log(chances[np.arange(400), data.y])

    assert_allclose(found.predictions, chances)
    assert_allclose(found.pooled[["error_rate", "log_loss"]], np.average(losses, 1, data.w))
    assert fr.compare({"null": fit.update(". ~ 1"), "full": fit}, cv=3).best == "full"


def test_classes_compare_with_a_tree():
    data = graded().astype({"y": "category"})
    fits = {
        "logit": fr.glm("y ~ x", data, family="multinomial"),
        "tree": fr.model_tree("y ~ x", data),
    }
    table = fr.compare(fits, cv=3).table
    assert_allclose(
        table.error_rate["logit"], fr.cross_validate(fits["logit"], 3).pooled.error_rate
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x - 1", {"family": "ordinal"}, "thresholds are its intercept"),
        ("y ~ x + offset(z)", {"family": "multinomial"}, "offset"),
        ("y ~ x", {"family": "multinomial", "link": "probit"}, "link"),
        ("y ~ x | site", {"family": "ordinal"}, "absorb"),
        ("cbind(y, w) ~ x", {"family": "ordinal"}, "one response"),
        ("z ~ x", {"family": "ordinal"}, "from 2 to 1,000"),
        ("I(0 * y) ~ x", {"family": "multinomial"}, "from 2 to 1,000"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(ValueError, match=message):
        fr.glm(formula, graded(1200), **options)


@BOTH
@pytest.mark.parametrize("far", [1e5, 1e6, 1e8])
def test_a_far_row_is_not_separation(family, far):
    data = graded().assign(x=lambda d: np.where(d.index == d.y.idxmax(), far, d.x))
    fit, rest = (fr.glm("y ~ x", own, family=family) for own in (data, data[data.x < far]))
    assert fit.converged
    assert_allclose([fit.coef, fit.stderr], [rest.coef, rest.stderr], rtol=1e-4)
    assert_allclose(fit.predict({"x": [-1e12, 1e12]})[:, [0, -1]], np.eye(2))


@pytest.mark.parametrize("link", ["probit", "cloglog"])
@pytest.mark.parametrize("edge", [0, 2])
def test_separation_in_thin_tails(link, edge):
    data = {"g": [0] * 60 + [1] * 8, "y": [0, 1, 2] * 20 + [edge] * 8}
    with pytest.warns(fr.SeparationWarning, match="by g"):
        fr.glm("y ~ g", data, family="ordinal", link=link)


def test_a_model_with_no_columns():
    table = fr.glm("y ~ 0 + z", graded(), family="multinomial").drop1()
    assert_allclose(table.deviance["z"], 800 * np.log(4))
