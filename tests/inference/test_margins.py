"""Margins against predictions on changed copies of the data, and numerical derivatives."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastreg as fr
from fastreg.inference.tukey import range_tail

TERMS = "ns(x, 3) + log(z) * g + cos(x):flag + I(z^2)"
COLUMNS = ["estimate", "stderr"]


@pytest.fixture(scope="module")
def people():
    rng, n = np.random.default_rng(5), 400
    x, z, cost = rng.normal(size=n), rng.uniform(1, 3, n), rng.normal(size=n)
    g, flag = rng.choice([*"abc"], n), rng.random(n) < 0.4
    eta = 0.4 * x + 0.3 * np.log(z) * (g == "b") - 0.2 * flag
    table = {"x": x, "z": z, "g": g, "flag": flag, "w": rng.integers(0, 4, n), "cost": cost}
    table |= {"site": np.arange(n) % 7, "day": rng.integers(5, size=n), "price": cost + x + z}
    table |= {"y": rng.gamma(9, (3 + eta) / 9), "count": rng.poisson(np.exp(1 + eta))}
    table |= {
        "event": rng.random(n) < special.expit(eta),
        "grade": rng.binomial(2, special.expit(eta)),
    }
    return pd.DataFrame(table).assign(z=np.where(np.arange(n) % 50, z, np.nan))


INVERSES = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "inverse": lambda eta: 1 / eta,
    "sqrt": np.square,
    "1/mu^2": lambda eta: eta**-0.5,
}


def means_of(fit, table, coef):
    X = fit.model_matrix(table).to_numpy()
    if getattr(fit, "family", "") == "multinomial":
        return special.softmax(np.c_[0 * X[:, 0], X @ coef.reshape(2, -1).T], axis=1)
    inverse = INVERSES[getattr(fit, "link", "identity")]
    if getattr(fit, "family", "") == "ordinal":
        return np.diff(inverse(coef[-2:] - (X @ coef[:-2])[:, None]), prepend=0, append=1)
    return inverse(X @ coef + ("offset" in fit.formula) * table.x.to_numpy() / 9)[:, None]


def by_delta_method(fit, table, compute):
    used, coef = table.dropna(), fit.tidy().estimate.to_numpy()

    def values(own):
        def average(**changed):
            return np.average(means_of(fit, used.assign(**changed), own), 0, used.w)

        return np.transpose(compute(average, used)).ravel()

    steps = np.diag(1e-3 / np.sqrt(np.linalg.inv(fit.cov).diagonal()))
    slopes = np.array([(values(coef + h) - values(coef - h)) / (2 * h.sum()) for h in steps])
    return np.c_[values(coef), np.sqrt(np.diag(slopes.T @ fit.cov @ slopes))]


def effects(average, table):
    slopes = (
        (average(**{name: table[name] + 1e-4}) - average(**{name: table[name] - 1e-4})) / 2e-4
        for name in "xz"
    )
    levels = (average(g=own) - average(g="a") for own in "bc")
    return [*slopes, *levels, average(flag=True) - average(flag=False)]


@pytest.mark.parametrize(
    ("response", "family", "link"),
    [
        ("y", None, None),
        *(("event", "binomial", link) for link in ("logit", "probit", "cloglog")),
        *(("count", "poisson", link) for link in ("log", "sqrt")),
        ("y", "gamma", "inverse"),
        ("y", "inverse_gaussian", "1/mu^2"),
        ("grade", "multinomial", None),
        *(("grade", "ordinal", link) for link in ("logit", "cloglog")),
    ],
)
def test_against_predictions(response, family, link, people):
    formula = f"{response} ~ {TERMS}" + " + offset(x / 9)" * (response in ("count", "event"))
    options = {"family": family, "link": link} if family else {}
    fit = (fr.glm if family else fr.lm)(formula, people, weights="w", **options).robust("HC1")
    found = fit.marginal_effects()
    assert found.index.unique(-1).tolist() == ["x", "z", "g[T.b]", "g[T.c]", "flag[T.True]"]
    assert_allclose(found[COLUMNS], by_delta_method(fit, people, effects), rtol=2e-5, atol=1e-9)
    expected = by_delta_method(fit, people, lambda average, _: [average(x=v) for v in (-0.2, 0.5)])
    assert_allclose(fit.marginal_means("x", at=[-0.2, 0.5])[COLUMNS], expected, rtol=1e-5)
    part = fit.marginal_effects(data=people[people.site == 3], weights="w")
    assert_allclose(fit.marginal_effects(by="site").loc[3], part)
    assert_allclose(
        pickle.loads(pickle.dumps(fit)).marginal_effects(data=people, weights="w"), found
    )


@pytest.mark.parametrize("factors", ["site", "site + day"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_absorbed_effects_count_as_their_dummies(factors, family, people):
    dummies = " + ".join(f"factor({name})" for name in factors.split(" + "))
    absorbed, plain = (
        fr.glm(f"count ~ {TERMS} {rest}", people, family=family, weights="w")
        for rest in (f"| {factors}", f"+ {dummies}")
    )
    for ask in (
        lambda fit: fit.marginal_effects(["x", "z", "g"]),
        lambda fit: fit.marginal_means("g"),
        lambda fit: fit.marginal_means("g", pairwise=True, by="flag"),
    ):
        assert_allclose(ask(absorbed)[COLUMNS], ask(plain)[COLUMNS], rtol=1e-5)
    with pytest.warns(fr.RankWarning, match="absorbed"):
        assert absorbed.marginal_effects("site").isna().all(axis=None)


@pytest.mark.parametrize("factors", ["site", "site + day"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    "errors", [{"kind": "HC0"}, {"kind": "HC0", "cluster": "day"}, {"kind": "HAC"}]
)
def test_robust_margins_count_absorbed_effects_as_their_dummies(factors, family, errors, people):
    dummies = " + ".join(f"factor({name})" for name in factors.split(" + "))
    absorbed, plain = (
        fr.glm(f"count ~ x + g {rest}", people, family=family, weights="w")
        for rest in (f"| {factors}", f"+ {dummies}")
    )
    with warnings.catch_warnings(action="ignore"):  # some dummies rest on one cluster
        absorbed, plain = absorbed.robust(**errors), plain.robust(**errors)
    for ask in (
        lambda fit: fit.marginal_effects(["x", "g"]),
        lambda fit: fit.marginal_means("g"),
        lambda fit: fit.marginal_means("g", pairwise=True),
    ):
        assert_allclose(ask(absorbed)["stderr"], ask(plain)["stderr"], rtol=1e-5)
    with pytest.warns(fr.FitWarning, match=r"call robust\(\) again"):
        means = pickle.loads(pickle.dumps(absorbed)).with_data(people).marginal_means("g")
    assert means["stderr"].isna().all()


def test_instrumented_columns_are_varied_as_given(people):
    fit = fr.lm("y ~ g + x | price + price:x ~ cost + cost:x", people, weights="w")
    used, coef = people.dropna(), fit.tidy().estimate
    product = next(name for name in fit.names if ":" in name)
    expected = [
        coef["x"] + coef[product] * np.average(people.price, weights=people.w),
        coef["price"] + coef[product] * np.average(people.x, weights=people.w),
    ]
    assert len(used) < len(people)
    assert_allclose(fit.marginal_effects(["x", "price"]).estimate, expected)


@pytest.mark.parametrize(
    "term",
    ["poly(x, 3)", "bs(x, 5)", "scale(x):g", "I(x^2 / (3 + z))", "pmax(x, 0)", "own(x)",
     "ifelse(flag, exp(x), sin(x))", "cbind(x, tanh(x))", "z + I(z^x)", "poly(x, 2, raw=TRUE)"],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::fastreg.FitWarning")
def test_slopes_through_any_transform(term, people):
    fit = fr.lm(f"y ~ {term}", people, functions={"own": special.erf})
    low, high = (np.nanmean(fit.predict(people.assign(x=people.x + h))) for h in (-1e-6, 1e-6))
    assert_allclose(fit.marginal_effects("x").estimate, (high - low) / 2e-6, rtol=1e-6)


def test_what_has_no_slope_or_no_estimate(people):
    with pytest.warns(fr.RankWarning, match="only in steps"):
        assert np.isnan(fr.lm("y ~ floor(x)", people).marginal_effects().estimate["x"])
    bands = fr.lm("y ~ cut(x, c(-9, 0, 9))", people)
    assert_allclose(bands.marginal_effects().estimate, bands.coef[1:])
    with pytest.warns(fr.RankWarning):
        fit = fr.lm("y ~ g * flag", people[(people.g != "c") | people.flag])
    with pytest.warns(fr.RankWarning, match="cannot be estimated"):
        assert fit.marginal_means("g").estimate.isna().tolist() == [False, False, True]
    with pytest.raises(ValueError, match="no variable 'q'"):
        fit.marginal_effects("q")
    with pytest.raises(ValueError, match="among the levels"):
        fit.marginal_means("g", at=["d"])


@pytest.mark.parametrize(("count", "df"), [(2, 1), (3, 4), (10, 30), (200, 1000), (5, np.inf)])
def test_the_studentised_range(count, df):
    for q in 0.5, 3.0, 6.0:
        assert range_tail(q, count, df) == pytest.approx(
            stats.studentized_range.sf(q, count, df), 1e-5
        )
    assert range_tail(30, 2, df) == pytest.approx(2 * stats.t.sf(30 / 2**0.5, df), 1e-6, 0)


def test_names_in_hypotheses(people):
    table = people.rename(columns={"x": "a - b", "cost": "a", "price": "b"}).dropna()
    fit = fr.lm("y ~ `a - b` + a + b:g + relevel(factor(day), ref='2')", table)
    names = [fit.names[1], "a", "b:g[a]", "day[T.0]", fit.names[4]]
    expected = fit.tidy().iloc[[1, 2, 7, 3, 4]]
    assert_allclose(fit.contrast(names), expected)
    assert fit.wald("day").df == (4, fit.df_resid)
    assert "day[T.0]" in str(fit.summary())
    for text, problem in [
        ("a * a", "not linear"), ("day[T.9]", "no coefficient"), ("1 = 2", "must involve"),
        (["a = 1", "2 * a = 1"], "contradict"), ("a +", "hypothesis"),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=problem):
            fit.wald(text)


def test_hypotheses_of_classes(people):
    fit = fr.glm("grade ~ x + g", people, family="multinomial")
    at, coef = [1, 5], fit.tidy().estimate.to_numpy()
    expected = coef[at] @ np.linalg.solve(fit.cov[np.ix_(at, at)], coef[at])
    assert (fit.wald("x").statistic, fit.wald("x").df) == (pytest.approx(expected), 2)
    assert_allclose(fit.contrast("`2: x` - `1: x`").estimate, coef[5] - coef[1])
    for family in "multinomial", "ordinal":
        full, small = (fr.glm(f"grade ~ {own}", people, family=family) for own in ("x + g", "g"))
        for kind in 2, 3:
            assert full.anova(kind).deviance["x"] == pytest.approx(small.deviance - full.deviance)


def test_robust_fits_are_compared_by_wald(people):
    large, small, line = (
        fr.lm(f"y ~ {own}", people).robust(cluster="site")
        for own in ("poly(x, 3) + g", "poly(x, 3)", "x + g")
    )
    assert fr.anova(small, large).pvalue[1] == pytest.approx(large.wald("g").pvalue)
    assert large.drop1().pvalue["g"] == pytest.approx(large.wald("g").pvalue)
    assert fr.anova(line, large).pvalue[1] == pytest.approx(large.wald(large.names[2:4]).pvalue)
    with pytest.raises(ValueError, match="type 2 or 3"):
        large.anova(1)


def test_an_aliased_coefficient_has_no_test(people):
    with pytest.warns(fr.RankWarning):
        fit = fr.lm("y ~ x + cost + I(x + cost)", people)
    assert np.isnan(fit.wald("x = 0").pvalue)
    assert "aliased" in fit.wald("x = 0").note
    assert fit.wald("x = cost").pvalue == pytest.approx(
        fr.lm("y ~ x + cost", people).wald("x = cost").pvalue
    )


def test_pairs_of_risks_as_ratios(people):
    fit = fr.glm(f"event ~ {TERMS}", people, family="binomial", weights="w")
    found = fit.marginal_means("flag", pairwise=True, exponentiate=True)
    expected = by_delta_method(
        fit, people, lambda mean, _: [np.log(mean(flag=True) / mean(flag=False))]
    )
    assert_allclose([np.log(found.estimate), found.stderr], expected.T, rtol=1e-5)


@pytest.mark.parametrize(("name", "levels"), [("g", ["a", "b", "c"]), ("grade", [0, 1, 2])])
def test_dummies_of_one_column_vary_together(name, levels, people):
    fit = fr.lm(f"y ~ I({name} == {levels[1]!r}) + as.numeric({name} == {levels[2]!r}) + x", people)
    twin = fr.lm(f"y ~ factor({name}) + x", people)
    for over in "rows", "grid":
        assert_allclose(fit.marginal_means(name, over, at=levels), twin.marginal_means(name, over))
    with pytest.warns(fr.RankWarning, match="only in steps"):
        assert fit.marginal_effects().estimate.isna().tolist() == [True, False]
    with pytest.warns(fr.FitWarning, match="leaves out the jumps"):
        fr.lm("y ~ x * (x > 0)", people).marginal_effects()


def test_an_offset_is_the_same_however_it_is_given(people):
    options = {"family": "poisson", "missing": "drop"}
    written = fr.glm("count ~ x + z + offset(z)", people, **options)
    for named in (
        fr.glm("count ~ x + z", people, offset="z", **options),
        fr.glm(people[["x", "z"]], people["count"], offset="z", **options),
    ):
        assert_allclose(named.marginal_effects(), written.marginal_effects(), 1e-6)
        for over in "rows", "grid":
            assert_allclose(
                *(own.marginal_means("z", over, at=[1, 2]) for own in (named, written)), 1e-6
            )
    written = fr.glm("count ~ g + offset(log(z))", people, **options)
    given = fr.glm("count ~ g", people, offset=np.log(people.z), **options)
    assert_allclose(*(own.marginal_means("g", "grid") for own in (written, given)))
    one, two = written.marginal_means("z", at=[1, 2]).estimate
    assert two == pytest.approx(2 * one)


def test_a_term_may_be_spelt_otherwise(people):
    fit = fr.lm("y ~ ns(x,3) + z * g", people)
    assert fit.wald("ns(x, 3)", "g : z") == fit.wald("x", "z:g")
