"""An absorbed factor gives what its dummies give."""

import functools
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastreg as fr
from reference.panels import panel, with_dummies

MODELS = {
    "y": fr.lm,
    "count": functools.partial(fr.glm, family="poisson"),
    "I(count + 0.5)": functools.partial(fr.glm, family="quasipoisson", link="sqrt"),
    "share": functools.partial(fr.glm, family="binomial"),
    "I(share + 0)": functools.partial(fr.glm, family="quasibinomial", link="probit"),
    "loss": functools.partial(fr.glm, family="gamma", link="log"),
    "I(loss + 0)": functools.partial(fr.glm, family="gamma"),
    "I(y + 0)": functools.partial(fr.glm, family="gaussian"),
}
FACTORS = "worker", "worker + firm", "year + firm + worker"


def both(formula, data, **options):
    make = MODELS[formula.split(" ~ ")[0]]
    with warnings.catch_warnings(action="ignore", category=fr.RankWarning):
        full = make(with_dummies(formula), data, **options)
    fit = make(formula, data, **options)
    return fit, full, [full.names.index(name) for name in fit.names]


@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize("response", MODELS)
@pytest.mark.parametrize("options", [{}, {"weights": "w"}], ids=["plain", "weighted"])
def test_a_fit_equals_its_dummies(response, factors, options):
    data = panel().sample(frac=1, random_state=0)
    data.iloc[3, data.columns.get_loc("z")] = np.nan
    fit, full, own = both(f"{response} ~ x + z + g + offset(w / 500) | {factors}", data, **options)

    assert fit.names == ("x", "z", "g[T.b]", "g[T.c]")
    assert (fit.df_resid, fit.nobs, fit.n_dropped) == (full.df_resid, full.nobs, 1)
    for name in "coef", "stderr", "pvalue":
        assert_allclose(getattr(fit, name), getattr(full, name)[own], rtol=2e-7, err_msg=name)
    shared = ["deviance", "aic", "bic", "fitted", "residuals"]
    shared += ["r2", "adj_r2", "sigma"] if response == "y" else ["null_deviance", "df_null"]
    for name in shared:
        assert_allclose(getattr(fit, name), getattr(full, name), 1e-8, 1e-8, err_msg=name)
    assert_allclose(fit.predict(data), fit.fitted, rtol=1e-12)
    for errors in {"kind": "HC1"}, {"kind": "HAC", "time": "year", "unit": "worker", "lags": 1}:
        assert_allclose(fit.robust(**errors).stderr, full.robust(**errors).stderr[own], rtol=2e-7)

    columns = np.c_[data.x, data.z, data.g == "b", data.g == "c"]
    total = columns @ fit.coef + data.w / 500
    assert list(fit.effects) == factors.split(" + ")
    for name, effects in fit.effects.items():
        total += effects[data[name]].to_numpy()
    assert_allclose(total, getattr(full, "linear_predictor", full.fitted), 1e-8, 1e-8)


@pytest.mark.parametrize("response", ["y", "count", "loss"])
def test_one_factor_has_exact_leverage(response):
    data = panel()
    fit, full, own = both(f"{response} ~ x + z | worker", data, weights="w")

    assert_allclose(fit.influence().table(), full.influence().table(), rtol=1e-6)
    assert_allclose(fit.influence().dfbetas, full.influence().dfbetas[:, own], 1e-6, 1e-9)
    assert_allclose(fit.robust("HC3").stderr, full.robust("HC3").stderr[own], rtol=1e-7)
    new = data.iloc[::17].assign(x=1.0)
    intervals = (each.predict_interval(new, "confidence") for each in (fit, full))
    assert_allclose(*intervals, rtol=1e-7)
    assert_allclose(fit.vif().vif, 1 / (1 - fit.cov[0, 1] ** 2 / fit.cov.diagonal().prod()))


def test_adjusted_clusters_need_the_factor_inside_them():
    data = panel().assign(team=lambda d: d.worker // 3)
    fit = fr.lm("y ~ x + z | worker", data)
    centred = data[["y", "x", "z"]] - data.groupby("worker")[["y", "x", "z"]].transform("mean")
    twin = fr.lm("y ~ x + z - 1", centred).robust("HC3", data.team)

    assert_allclose(fit.robust("HC3", "team").stderr, twin.stderr)
    with pytest.raises(ValueError, match="cross clusters"):
        fit.robust("HC3", "firm")


@pytest.mark.parametrize(("cluster", "uncounted"), [("g", 0), ("worker", 59), ("firm", 7)])
def test_a_factor_nested_in_the_clusters_is_not_counted(cluster, uncounted):
    fit, full, own = both("y ~ x + z | worker + firm", panel())
    ratio = np.sqrt(full.df_resid / (full.df_resid + uncounted))

    expected = full.robust("HC1", cluster).stderr[own] * ratio
    assert_allclose(fit.robust(cluster=cluster).stderr, expected)


@pytest.mark.parametrize("response", ["y", "count"])
@pytest.mark.parametrize("factors", FACTORS[:2])
def test_searches_and_validation_absorb_again(response, factors):
    data = panel(n_years=12, n_workers=20)
    fit, full, own = both(f"{response} ~ x + z + tax | {factors}", data)

    assert_allclose(fit.drop1(), full.drop1().iloc[:4], rtol=1e-6)
    assert fr.step(fit).names == fr.step(full, keep=full.terms[3:]).names[1 : -len(full.names) + 4]
    for cv in (5, "loo") if response == "y" else (5,):
        held_out = (fr.cross_validate(each, cv).predictions for each in (fit, full))
        assert_allclose(*held_out, rtol=1e-7)
    smaller = (each.update(". ~ . - z") for each in (fit, full))
    assert_allclose(*map(fr.anova, smaller, (fit, full)), rtol=1e-6)
    dummies = full.terms[3:]
    ordered = MODELS[response](f"{response} ~ {' + '.join(dummies)} + x + z + tax", data)
    assert_allclose(fit.anova(), ordered.anova().iloc[len(dummies) :], rtol=1e-6)
    if response == "count":
        profiles = fit.conf_int(method="profile"), full.conf_int(method="profile")[own]
        assert_allclose(*profiles, rtol=1e-5)


def test_fits_with_other_factors_can_be_compared():
    data = panel()
    for response in "y", "count":
        pairs = [both(f"{response} ~ x | {factors}", data)[:2] for factors in FACTORS[:2]]
        assert_allclose(*(fr.anova(*fits) for fits in zip(*pairs, strict=True)), rtol=1e-6)
        with pytest.raises(ValueError, match="neither model contains"):
            fr.anova(pairs[0][0], MODELS[response](f"{response} ~ x | firm", data))


@pytest.mark.parametrize("factors", FACTORS)
def test_several_responses_are_each_their_own_fit(factors):
    data = panel()
    right = f"x + g + offset(z) | {factors}"
    many = fr.lm(f"cbind(y, loss) ~ {right}", data, weights="w")

    for j, name in enumerate(many.responses):
        one = fr.lm(f"{name} ~ {right}", data, weights="w")
        for member in "coef", "stderr", "r2", "adj_r2", "within_r2", "aic", "fitted", "residuals":
            assert_allclose(getattr(many, member)[..., j], getattr(one, member), 1e-8, 1e-9)
        assert_allclose(many.effects["worker"][name], one.effects["worker"], 1e-8, 1e-9)
        assert_allclose(many[j].robust().stderr, one.robust().stderr)
        assert_allclose(many.predict(data[:3])[:, j], many[j].predict(data[:3]))


@given(seed=st.integers(0, 10**6), n_firms=st.integers(2, 150), moving=st.floats(0.02, 0.5))
def test_thinly_linked_and_unlinked_firms(seed, n_firms, moving):
    data = panel(150, n_firms, 3, seed, moving)
    data["w"] **= 6
    fit = fr.lm("y ~ x + z | worker + firm", data, weights="w")
    with warnings.catch_warnings(action="ignore"):
        full = fr.lm("y ~ x + z + factor(worker) + factor(firm)", data, weights="w")

    assert fit.df_resid == full.df_resid
    assert_allclose([fit.coef, fit.stderr], [full.coef[1:3], full.stderr[1:3]], rtol=1e-9)
    kept = ~np.isnan(fit.fitted)
    assert_allclose(fit.fitted[kept], full.fitted[kept], atol=1e-7)
    assert_allclose(full.residuals[~kept], 0, atol=1e-8)


def test_threads_and_long_chains_change_nothing():
    data = panel(30_000, 3_000, 7, moving=0.02)
    fits = [fr.lm("y ~ x + z | worker + firm + year", data, threads=count) for count in (1, 3)]
    shuffled = fr.lm("y ~ x + z | firm + year + worker", data.sample(frac=1, random_state=0))

    assert (fits[0].coef == fits[1].coef).all()
    assert_allclose(shuffled.coef, fits[0].coef, rtol=1e-12)
    for name in "worker", "firm", "year":
        assert_allclose(np.bincount(data[name], np.nan_to_num(fits[0].residuals)), 0, atol=1e-6)


@pytest.mark.parametrize("factors", ["worker", "worker + firm"])
@pytest.mark.parametrize("response", ["y", "count"])
def test_curvature_is_judged_as_with_dummies(response, factors):
    data = panel().assign(x=lambda d: d.x + d.worker % 7, y=lambda d: d.y + 0.2 * d.x**2)
    fit, full, _ = both(f"{response} ~ z + x | {factors}", data, weights="w")

    powers = [
        each.check().table.evidence.filter(regex="^lin").iloc[0].split(". ")[0]
        for each in (fit, full)
    ]
    assert powers[0] == powers[1]
    if response == "y":
        assert_allclose(*(fr.diagnostics.reset(each).statistic for each in (fit, full)))
        assert "The most curved column is x" in str(fit.check())


def test_curvature_on_a_stream():
    data = panel()
    sources = data, lambda: (data[i : i + 70] for i in range(0, len(data), 70))
    fits = (fr.lm("y ~ z + x | worker", each) for each in sources)
    assert_allclose(*(fr.diagnostics.reset(each).statistic for each in fits))


def test_one_tiny_mean_does_not_end_the_search():
    data = panel()
    data.loc[0, ["x", "count"]] = -150.0, 1
    fit, full, own = both(
        "count ~ x | worker + firm", data.loc[data.index.repeat([1] + [12] * 299)]
    )
    assert_allclose(fit.coef, full.coef[own], rtol=1e-7)
    assert_allclose(fit.fitted, full.fitted, rtol=1e-6)


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_short_binary_panels_converge(link):
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(300), 4)
    x = rng.normal(size=1200)
    y = x + rng.normal(size=300)[unit] + rng.normal(size=1200) > 0
    fit = fr.glm(
        "y ~ x | unit", data := {"y": y, "x": x, "unit": unit}, family="binomial", link=link
    )
    used = {name: values[~np.isnan(fit.fitted)] for name, values in data.items()}
    full = fr.glm("y ~ x + factor(unit)", used, family="binomial", link=link)

    assert fit.n_iter < 25
    assert_allclose([fit.coef[0], fit.stderr[0]], [full.coef[1], full.stderr[1]], rtol=1e-6)


def test_new_factors_are_matched_by_name():
    data = panel()
    fit = fr.lm(data[["x"]].to_numpy(), data.y, absorb=data[["firm", "year"]])
    assert_allclose(fit.predict(data[["x"]].to_numpy(), absorb=data[["year", "firm"]]), fit.fitted)
    with pytest.raises(TypeError, match="cannot hold absorbed"):
        fr.plots.fitted(fit)
