"""The negative binomial, Tweedie and inverse Gaussian families, and Firth's penalty."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fastreg as fr
from reference.panels import panel
from reference.stored import assert_matches_r, r_table

STORED = json.loads((Path(__file__).parents[1] / "reference" / "families.json").read_text())
ABSENCES, CARS = ("MASS", "quine"), ("datasets", "mtcars")
CALLS = {
    "counts": ("Days ~ Eth + Sex + Age", ABSENCES, {"family": "negative_binomial"}),
    "given": ("Days ~ Eth + Sex + Age", ABSENCES, {"family": "negative_binomial", "theta": 2}),
    "losses": ("Days ~ Eth + Age", ABSENCES, {"family": "tweedie", "power": 1.5}),
    "times": (
        "time ~ dist + climb",
        ("MASS", "hills"),
        {"family": "inverse_gaussian", "link": "log"},
    ),
    "firth": ("am ~ wt + qsec", CARS, {"family": "binomial", "firth": True}),
}


@pytest.mark.parametrize("name", CALLS)
def test_against_r(name):
    formula, table, options = CALLS[name]
    fit = fr.glm(formula, r_table(*table), **options)
    for member, stored in STORED[name].items():
        assert_matches_r(getattr(fit, member), stored, 2e-6, member)


def test_counts_that_vary_less_than_poisson_have_no_finite_theta():
    x, y = np.arange(12.0), np.array([2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 7])
    fit, poisson = (fr.glm(x, y, family=each) for each in ("negative_binomial", "poisson"))
    assert fit.theta == np.inf
    assert_allclose([*fit.coef, fit.loglik], [*poisson.coef, poisson.loglik])


@pytest.mark.parametrize("theta", [0.05, 3.0, 200.0])
def test_theta_maximises_the_likelihood(theta):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=3000), rng.integers(1, 4, 3000)
    y = rng.negative_binomial(theta, theta / (theta + np.exp(3 + x / 2)))
    fit = fr.glm(x, y, family="negative_binomial", weights=w)

    def loglik(own):
        return w @ stats.nbinom.logpmf(y, own, own / (own + fit.fitted))

    assert_allclose(fit.loglik, loglik(fit.theta), rtol=1e-11)
    assert fit.loglik > max(loglik(fit.theta * 1.0001), loglik(fit.theta / 1.0001))


def test_tests_between_estimated_thetas_compare_likelihoods():
    data = r_table(*ABSENCES)
    small, large = (
        fr.glm(f, data, family="negative_binomial") for f in ("Days ~ Age", "Days ~ Age + Eth")
    )
    expected = 2 * (large.loglik - small.loglik)
    assert_allclose([fr.anova(small, large).statistic[1], large.drop1().statistic["Eth"]], expected)


@pytest.mark.parametrize("power", [1.1, 1.5, 1.9])
def test_the_tweedie_likelihood_is_a_poisson_sum_of_gammas(power):
    data = r_table(*ABSENCES)
    fit = fr.glm("Days ~ Eth", data, family="tweedie", power=power)
    y, mean, dispersion = data.Days.to_numpy(), fit.fitted, fit.deviance / fit.nobs
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    scale, n = dispersion * (power - 1) * mean ** (power - 1), np.arange(1, 400)[:, None]
    terms = stats.poisson.pmf(n, rate) * stats.gamma.pdf(y + (y == 0), n * shape, scale=scale)
    assert_allclose(fit.loglik, np.where(y > 0, np.log(terms.sum(axis=0)), -rate).sum())


@pytest.mark.parametrize(("power", "family"), [(2, "gamma"), (3, "inverse_gaussian")])
def test_whole_powers_are_other_families(power, family):
    data = r_table("MASS", "hills")
    other = fr.glm("time ~ dist", data, family=family, link="log")
    for near, rtol in (power, 1e-7), (power + 1e-5, 1e-3):
        fit = fr.glm("time ~ dist", data, family="tweedie", power=near)
        assert_allclose([*fit.stderr, fit.loglik], [*other.stderr, other.loglik], rtol)


@pytest.mark.parametrize(
    "options", [{"family": "negative_binomial"}, {"family": "tweedie", "power": 1.4}]
)
def test_new_families_absorb_factors(options):
    data = panel().assign(y=lambda d: (d.loss * d["count"]).round())
    fit, full = (
        fr.glm(f"y ~ x + z {end}", data, **options) for end in ("| worker", "+ factor(worker)")
    )
    found = [*fit.coef, *fit.stderr, fit.aic]
    assert_allclose(found, [*full.coef[1:3], *full.stderr[1:3], full.aic], rtol=1e-6)


def test_firths_profile_is_finite_under_separation():
    x = np.arange(12.0)
    y, X = x > 5, np.c_[np.ones(12), x]
    with pytest.warns(fr.SeparationWarning, match="firth=True"):
        fr.glm(x, y, family="binomial")
    fit = fr.glm(x, y, family="binomial", firth=True)

    def penalised(*coef):
        p = 1 / (1 + np.exp(-X @ coef))
        return -2 * stats.bernoulli.logpmf(y, p).sum() - np.linalg.slogdet(X.T * p * (1 - p) @ X)[1]

    for slope in fit.conf_int(method="profile")[1]:
        best = optimize.minimize_scalar(penalised, (-5.6 * slope, -5.4 * slope), args=(slope,))
        assert_allclose(best.fun - penalised(*fit.coef), stats.chi2.ppf(0.95, 1), rtol=1e-5)


def test_one_separated_level_leaves_the_other_terms_their_checks():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=600), rng.choice(["a", "b", "c"], 600, p=[0.5, 0.47, 0.03])
    data = {"x": x, "g": g, "y": (rng.logistic(size=600) < x) & (g != "c")}
    with pytest.warns(fr.SeparationWarning):
        fit = fr.glm("y ~ x + g", data, family="binomial")
    rest = fr.glm("y ~ x + g", {name: v[g != "c"] for name, v in data.items()}, family="binomial")

    limits = fit.conf_int(method="profile")
    assert_allclose(limits[:3], rest.conf_int(method="profile"), rtol=1e-4)
    assert limits[3, 0] == -np.inf
    assert fit.check().table.ok.notna().sum() >= rest.check().table.ok.notna().sum() - 1


@pytest.mark.parametrize(
    "options",
    [{"family": "binomial"}, {"family": "poisson"}, {"family": "negative_binomial"}],
    ids=lambda options: options["family"],
)
def test_a_sound_model_lies_on_the_qq_line(options):
    rng = np.random.default_rng(1)
    mean = np.exp((x := rng.normal(size=800)) / 2 - 1)
    draws = rng.binomial(1, mean / (1 + mean)), rng.poisson(mean), rng.poisson(rng.gamma(1, mean))
    y = draws[["binomial", "poisson", "negative_binomial"].index(options["family"])]
    first, again = (
        fr.glm(x, y, **options).plot().axes[1].collections[0].get_offsets() for _ in range(2)
    )
    assert np.array_equal(first, again)
    assert abs(first[:, 0] - first[:, 1])[abs(first[:, 0]) < 2].max() < 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "tweedie"}, "power"),
        ({"family": "tweedie", "power": 0.5}, "power"),
        ({"family": "negative_binomial", "theta": 0}, "theta"),
        ({"family": "poisson", "theta": 2}, "theta"),
        ({"family": "poisson", "firth": True}, "firth"),
        ({"family": "multinomial", "firth": True}, "firth"),
    ],
)
def test_options_belong_to_their_families(options, message):
    with pytest.raises(ValueError, match=message):
        fr.glm("Days ~ Eth", r_table(*ABSENCES), **options)


def test_one_exact_count_does_not_hide_overdispersion():
    data = {"x": [0] * 12 + [1], "y": [0, 0, 0, 0, 0, 1, 1, 2, 3, 5, 9, 15, 400]}
    fit = fr.glm("y ~ x", data, family="negative_binomial")
    grid = [
        fr.glm("y ~ x", data, family="negative_binomial", theta=t) for t in np.logspace(-2, 6, 30)
    ]
    assert fit.loglik > max(each.loglik for each in grid)


def test_a_row_of_no_weight_has_no_say_in_theta():
    data = panel().assign(y=lambda d: (d.loss * d["count"]).round())
    data.loc[0, ["x", "w"]] = 1e5, 0.0
    fits = (
        fr.glm("y ~ x", own, family="negative_binomial", weights="w") for own in (data, data[1:])
    )
    assert_allclose(*(fit.theta for fit in fits))


def test_estimated_thetas_are_validated_on_one_scale():
    data = panel().assign(y=lambda d: (d.loss * d["count"]).round())
    fits = {f: fr.glm(f"y ~ {f}", data, family="negative_binomial") for f in ("1", "x + z")}
    deviance = fr.compare(fits, cv=3).table.deviance
    assert deviance["x + z"] < 0.7 * deviance["1"]


@pytest.mark.parametrize("far", [100, 999])
def test_firth_finds_the_higher_peak(far):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = rng.random(60) < 1 / (1 + np.exp(-2 * x))
    x[y.argmax()] = far
    fit, rest = (fr.glm(x[k], y[k], family="binomial", firth=True) for k in (x < 1e9, x < far))
    assert_allclose(fit.coef, rest.coef, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_an_infinite_inverse_gaussian_mean_is_a_boundary(seed):
    rng = np.random.default_rng(seed)
    y = rng.wald(np.exp(x := rng.normal(size=100)), 1)
    with pytest.warns(fr.ConvergenceWarning, match="boundary"):
        fit = fr.glm(x, y, family="inverse_gaussian", link="inverse")
    slope = (x - x.max()).sum() / (y * (x - x.max()) ** 2).sum()
    assert_allclose(fit.coef, [-slope * x.max(), slope], rtol=1e-6)
