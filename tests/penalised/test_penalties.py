"""Every family, with bounds and with blocks, held to its optimality conditions on every route."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from scipy.optimize import minimize
from scipy.special import expit, ndtr, softmax

import fastreg as fr
from fastreg.penalised import column_path, gaussian_paths, glm_columns, glm_paths, working_sets
from reference.stored import assert_matches_r, r_cases, r_table

MEANS = {
    "identity": lambda eta: eta, "log": np.exp, "logit": expit, "probit": ndtr,
    "inverse": lambda eta: 1 / eta, "1/mu^2": lambda eta: eta**-0.5, "sqrt": np.square,
}  # fmt: skip
# A family's options, its variance, and the size of its responses.
FAMILIES = {
    "gaussian": ({}, lambda mean: 1.0, 30.0),
    "gaussian log": ({"link": "log"}, lambda mean: 1.0, 50.0),
    "binomial": ({}, lambda mean: mean * (1 - mean), 1.0),
    "quasibinomial probit": ({"link": "probit"}, lambda mean: mean * (1 - mean), 1.0),
    "poisson sqrt": ({"link": "sqrt"}, lambda mean: mean, 20.0),
    "gamma": ({}, np.square, 1e6),
    "gamma log": ({"link": "log"}, np.square, 1e-3),
    "inverse_gaussian": ({}, lambda mean: mean**3, 1e5),
    "negative_binomial": ({"theta": 2.0}, lambda mean: mean + mean**2 / 2, 3.0),
    "tweedie": ({"power": 1.4}, lambda mean: mean**1.4, 100.0),
    "multinomial": ({}, None, 1.0),
}
SOME = pytest.mark.parametrize("name", ["gaussian", "binomial", "gamma", "multinomial"])
BLOCKS = np.array([0, 0, 0, 1, 2, 1, 3, 3])


@pytest.fixture(params=["rows", "columns", "descent"])
def route(request, monkeypatch):
    """Send data of any shape to one of the solvers."""
    monkeypatch.setattr(glm_paths, "_suits_rows", lambda *_: request.param == "rows")
    monkeypatch.setattr(gaussian_paths, "suits_summary", lambda *_: request.param == "rows")
    monkeypatch.setattr(working_sets, "_FEWEST_CANDIDATES", 3)
    if request.param == "descent":
        monkeypatch.setattr(working_sets, "_MOST_GRAM_COLUMNS", 2)
    return request.param


def sample(rng, name, n=150, p=8, density=1.0):
    """Return X, y and the options of a fit."""
    X = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) / 2) * (rng.random((n, p)) < density)
    eta, (options, _, size) = X[:, 0] - 0.8 * X[:, 1] + 0.5 * X[:, 3], FAMILIES[name]
    y = size * rng.gamma(20, np.exp(eta / 6) / 20)
    if "binomial" in name.removeprefix("negative_binomial"):
        y = (rng.random(n) < expit(eta)) * 1.0
    elif name == "multinomial":
        y = np.digitize(eta + rng.logistic(size=n), [-1, 0.3, 1.2])
    elif name in ("negative_binomial", "tweedie"):
        y = rng.poisson(2 * np.exp(eta / 3)) * size
    options = {"family": name.split()[0], "weights": rng.integers(0, 4, n) * 1.0, **options}
    return (X + 3 * (density == 1)) * rng.lognormal(0, 1, p), y, options


def scores_of(path, name, X, y, weights):
    """Return the slopes and the loss's downhill gradients in them, (λ, p, classes)."""
    weights, coefs = weights / weights.sum(), path.coefs.reshape(*path.coefs.shape[:2], -1)
    eta = coefs[:, :1] + X @ coefs[:, 1:]
    if name == "multinomial":
        by_row = (y[:, None] == np.arange(4)) - softmax(eta, axis=2)
    else:
        inverse, step = MEANS[path.link], 1e-5 * abs(eta)
        slope = (inverse(eta + step) - inverse(eta - step)) / (2 * step)
        by_row = (y[:, None] - inverse(eta)) * slope / FAMILIES[name][1](inverse(eta))
    by_row = np.where(weights[:, None] > 0, by_row, 0.0) * weights[:, None]
    assert (abs(by_row.sum(axis=1)).max(axis=1) < 1e-3 * path.lambdas).all()
    return coefs[:, 1:], (X - weights @ X).T @ by_row


def spread(values, weights):
    return np.sqrt(np.average((values - np.average(values, 0, weights)) ** 2, 0, weights))


def net_violation(path, name, X, y, weights, l1_ratio=1.0, lower=-np.inf, upper=np.inf):
    slopes, scores = scores_of(path, name, X, y, weights)
    sd, unit = spread(X, weights)[:, None], spread(y, weights) if name == "gaussian" else 1.0
    lower, upper = np.reshape(lower, (-1, 1)), np.reshape(upper, (-1, 1))
    assert ((slopes >= lower) & (slopes <= upper)).all()
    pushes = scores / sd / path.lambdas[:, None, None] - (1 - l1_ratio) * slopes * sd / unit
    up = (pushes - l1_ratio * np.where(slopes < 0, -1, 1)) * (slopes < upper)
    down = (l1_ratio * np.where(slopes > 0, 1, -1) - pushes) * (slopes > lower)
    return max(up.max(), down.max())


def block_violation(path, name, X, y, weights, blocks, standardize=True):
    slopes, scores = scores_of(path, name, X, y, weights)
    worst = 0.0
    for own in blocks == np.unique(blocks)[:, None]:
        metric = np.atleast_2d(np.cov(X[:, own].T, aweights=weights, ddof=0))
        squares, axes = np.linalg.eigh(metric if standardize else np.eye(own.sum()))
        axes, lengths = axes[:, squares > 1e-10], np.sqrt(squares[squares > 1e-10])[:, None]
        theta = lengths * (axes.T @ slopes[:, own])
        pushes = (
            axes.T @ scores[:, own] / lengths / path.lambdas[:, None, None] / len(lengths) ** 0.5
        )
        norms = np.linalg.norm(theta, axis=1, keepdims=True)
        left = np.linalg.norm(pushes - theta / np.where(norms, norms, 1), axis=1, keepdims=True)
        worst = max(worst, (left - (norms == 0)).max())
    return worst


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("l1_ratio", [1.0, 0.3])
def test_every_family_is_optimal(route, rng, name, l1_ratio):
    X, y, options = sample(rng, name)
    path = fr.elastic_net(
        X, y, l1_ratio=l1_ratio, n_lambdas=8, lambda_min_ratio=0.01, tol=1e-8, **options
    )
    assert net_violation(path, name, X, y, options["weights"], l1_ratio) < 1e-5
    assert np.count_nonzero(path.coefs[0, 1:]) == 0 < np.count_nonzero(path.coefs[1, 1:])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gaussian"])
def test_no_penalty_is_the_maximum_likelihood_fit(route, rng, name):
    X, y, options = sample(rng, name, p=4)
    fit, path = fr.glm(X, y, **options), fr.lasso(X, y, lambdas=0, tol=1e-10, **options)
    coef = path.coefs[0, :, 1:] - path.coefs[0, :, :1] if name == "multinomial" else path.coefs[0]
    assert_allclose(coef, fit.coef, 1e-5)
    assert_allclose([*path.deviance, path.null_deviance], [fit.deviance, fit.null_deviance])
    assert_allclose(path.at(0).fitted, fit.fitted, 1e-6)
    if name == "tweedie" or "quasi" in name:
        with pytest.raises(ValueError, match="no likelihood"):
            path.select("aic")
    else:
        assert_allclose(path.aic, fit.aic)


@SOME
@pytest.mark.parametrize("l1_ratio", [1.0, 0.0])
def test_bounds_are_optimal(route, rng, name, l1_ratio):
    X, y, options = sample(rng, name)
    options |= {
        "l1_ratio": l1_ratio,
        "n_lambdas": 8,
        "lambda_min_ratio": 1e-4 if l1_ratio == 0 else 0.01,
        "tol": 1e-8,
    }
    size = abs(fr.elastic_net(X, y, **options).coefs[-1, 1:]).reshape(8, -1).max(axis=1)
    lower = size * [-0.5, -0.5, 0.2, -np.inf, 0, -0.3, -np.inf, 0.1]
    upper = size * [0.5, 0.5, 0.9, 0, np.inf, -0.1, np.inf, 0.1]
    lower, upper = np.nan_to_num(lower, neginf=-np.inf), np.nan_to_num(upper, posinf=np.inf)
    path = fr.elastic_net(X, y, lower=lower, upper=upper, **options)
    assert net_violation(path, name, X, y, options["weights"], l1_ratio, lower, upper) < 1e-5
    assert (abs(path.coefs[-1, 1]) == upper[0]).any()


@pytest.mark.parametrize("collinearity", [0.0, 1e4])
def test_no_penalty_with_bounds_is_bounded_least_squares(route, rng, collinearity):
    X = rng.normal(size=(80, 9)) + collinearity * rng.normal(size=(80, 1)) * (route != "descent")
    y, lower = X @ rng.normal(size=9) + rng.normal(size=80), rng.uniform(-1, 0.2, 9)
    for bounds in (0 * lower, lower + np.inf), (lower, lower + 1):
        fit = fr.lasso(
            X, y, lambdas=0, lower=bounds[0], upper=bounds[1], intercept=False, tol=1e-12
        ).at(0)
        exact = optimize.lsq_linear(X, y, bounds, "bvls", tol=1e-15)
        assert_allclose(fit.coef, exact.x, atol=1e-6)
        assert fit.df == np.count_nonzero(exact.active_mask == 0)


@pytest.mark.parametrize("power", [0.5, 1.5])
def test_a_bounded_bridge_cannot_be_improved_in_one_slope(route, rng, power):
    X, y = rng.normal(size=(90, 5)), rng.normal(size=90)
    y += X @ [1, -1, 0.5, 0.1, 0]
    fit = fr.bridge(
        X, y, power=power, lambdas=0.1, lower=-0.6, upper=0.05, standardize=False, tol=1e-9
    )

    def objective(slopes):
        return (
            np.var(y - slopes @ X.T, axis=-1) / 2
            + 0.1 * (abs(slopes) ** power).sum(axis=-1) / power
        )

    slopes = fit.coefs[0, 1:]
    for own in np.eye(5, dtype=bool):
        tried = np.where(own, np.linspace(-0.6, 0.05, 131)[:, None], slopes)
        assert objective(tried).min() > objective(slopes) - 1e-12


def test_bounds_by_name(table):
    options = {"lambdas": 0.01, "tol": 1e-10}
    named = fr.lasso(
        "y ~ x + g", table, lower={"g": -0.1, "g[b]": 0}, upper=pd.Series({"x": 0.2}), **options
    )
    listed = fr.lasso(
        "y ~ x + g", table, lower=[-np.inf, -0.1, 0, -0.1], upper=[0.2, *[np.inf] * 3], **options
    )
    assert_array_equal(named.coefs, listed.coefs)
    assert_array_equal(
        fr.ridge("y ~ x + g", table, lower=0).coefs,
        fr.ridge("y ~ x + g", table, positive=True).coefs,
    )


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (fr.lasso, {"lower": 1, "upper": 0}, "No slope of 'x'"),
        (fr.lasso, {"upper": np.nan}, "not NaN"),
        (fr.lasso, {"upper": -1, "positive": True}, "from 0 to -1"),
        (fr.lasso, {"lower": [0, 0]}, "lower has 2 values"),
        (fr.lasso, {"upper": {"xx": 0}}, "upper names 'xx'"),
        (fr.lasso, {"lower": {"x": 1}, "penalty_factor": {"x": np.inf}}, "left out"),
        (fr.lasso, {"score": "auc", "cv": 3}, "two classes"),
        (fr.lasso, {"score": "mae"}, "pass cv="),
        (fr.group_lasso, {"lower": 0}, "no bounds"),
        (fr.group_lasso, {"blocks": [1, 2]}, "each of the 4 columns"),
        (fr.group_lasso, {"penalty_factor": {"g[a]": 2}}, "the block 'g'"),
        (fr.bridge, {"power": 1.5, "family": "tweedie"}, "variance_power"),
    ],
)
def test_bad_options(table, method, options, message):
    with pytest.raises(ValueError, match=message):
        method("y ~ x + g", table, **options)


@SOME
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("density", [1.0, 0.12])
def test_blocks_are_optimal(route, rng, name, standardize, density):
    X, y, options = sample(rng, name, 150 if density == 1 else 400, density=density)
    X[:, 2] = X[:, 0] - 2 * X[:, 1]  # so that a block's rank is below its size
    options |= {"n_lambdas": 7, "lambda_min_ratio": 0.03, "tol": 1e-8, "standardize": standardize}
    path = fr.group_lasso(X if density == 1 else sparse.csc_array(X), y, blocks=BLOCKS, **options)
    assert block_violation(path, name, X, y, options["weights"], BLOCKS, standardize) < 1e-5
    assert np.count_nonzero(path.coefs[0, 1:]) == 0 < np.count_nonzero(path.coefs[1, 1:])


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_wide_blocks_reach_their_default_tolerance(rng, name):
    X, y, options = sample(rng, name, 80, 900)
    blocks = rng.integers(0, 200, 900)
    path = fr.group_lasso(X, y, blocks=blocks, n_lambdas=30, **options)
    assert block_violation(path, name, X, y, options["weights"], blocks) < 3e-3


def test_blocks_that_are_nearly_the_same(rng):
    X = np.tile(rng.normal(size=(300, 3)), 4) + rng.normal(size=(300, 12)) / 300
    y, blocks = X @ rng.normal(size=12) + rng.normal(size=300), np.arange(12) // 3
    path = fr.group_lasso(X, y, blocks=blocks, lambda_min_ratio=1e-6, n_lambdas=30)
    assert block_violation(path, "gaussian", X, y, np.ones(300), blocks) < 1e-4
    assert_allclose(path.at(0).coef, fr.lm(X, y).coef, 1e-6)


def test_a_block_is_free_left_out_or_coded_otherwise(route, table):
    options = {"lambdas": [0.3, 0.02], "tol": 1e-10}
    path = fr.group_lasso("y ~ poly(x, 2) + g + z", table, penalty_factor=[1, 0, np.inf], **options)
    coded = pd.get_dummies(table.g, drop_first=True).assign(x=table.x + 5, square=table.x**2)
    factors = {"g": 0, "x": 1}
    other = fr.group_lasso(
        coded, table.y, blocks=list("ggxx"), penalty_factor=factors, lambdas=path.lambdas, tol=1e-10
    )
    assert_allclose(path.predict(table), other.predict(coded), atol=1e-7)
    assert not path.coefs[:, -1].any()
    assert_allclose(path.df, other.df)


def test_the_degrees_of_freedom_of_blocks_are_the_divergence(route, rng):
    X, y = rng.normal(size=(25, 8)), rng.normal(size=25)
    options = {"blocks": BLOCKS, "lambdas": [0.15, 0.05], "tol": 1e-12}
    path = fr.group_lasso(X, y, **options)
    moved = np.array(
        [fr.group_lasso(X, y + 1e-5 * own, **options).predict(X) for own in np.eye(25)]
    )
    assert_allclose(path.df + 1, np.einsum("iik->k", moved - path.predict(X)) / 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("name", "score"),
    [("gaussian", "mae"), ("binomial", "auc"), ("binomial", "mae"), ("gamma log", "deviance"),
     ("multinomial", "deviance"), ("multinomial", "mae")],
)  # fmt: skip
@pytest.mark.parametrize("method", [fr.lasso, fr.group_lasso])
def test_a_score_equals_plain_refits(route, rng, name, score, method):
    X, y, options = sample(rng, name)
    weights, folds, scores = options.pop("weights"), np.arange(150) % 3, []
    options |= {"lambdas": [0.06, 0.03], "tol": 1e-7} | (
        {"blocks": BLOCKS} if method is not fr.lasso else {}
    )
    for test in folds == np.arange(3)[:, None]:
        path, seen, own = method(X, y, weights=weights * ~test, **options), y[test], weights[test]
        for mean in path.predict(X[test]).swapaxes(0, 1):
            if name == "multinomial":
                chance = mean[np.arange(50), seen]
                losses = 1 - chance if score == "mae" else -2 * np.log(chance)
            else:
                losses = (
                    abs(seen - mean)
                    if score != "deviance"
                    else 2 * (seen / mean - 1 - np.log(seen / mean))
                )
            scores.append(
                fr.metrics.auc(seen, mean, weights=own)
                if score == "auc"
                else np.average(losses, 0, own)
            )
    expected = np.average(np.reshape(scores, (3, 2)), 0, np.bincount(folds, weights))
    path = method(X, y, weights=weights, cv=folds, score=score, **options)
    assert_allclose(path.cv["mean"], expected, 1e-6)
    assert (
        path.select().lam
        == path.lambdas[expected.argmax() if score == "auc" else expected.argmin()]
    )


@pytest.mark.parametrize("p", [4, 300])
def test_absolute_errors_of_leaving_one_out(rng, p):
    X, y, options = (
        rng.normal(size=(20, p)),
        rng.normal(size=20),
        {"lambdas": [2.0, 0.3], "standardize": False},
    )
    errors = [
        y[i] - fr.ridge(X, y, weights=np.arange(20) != i, **options).predict(X[[i]])[0]
        for i in range(20)
    ]
    assert_allclose(
        fr.ridge(X, y, cv="loo", score="mae", **options).cv["mean"], np.abs(errors).mean(axis=0)
    )


@pytest.mark.parametrize("method", [fr.lasso, fr.ridge, fr.group_lasso])
@pytest.mark.parametrize("right", ["x + g + two", "x * g", "0 + two + g", "two * x", "g:two"])
@pytest.mark.parametrize("standardize", [True, False])
def test_no_prediction_depends_on_spelling(rng, method, right, standardize):
    codes, x = np.arange(240) % 4, rng.normal(size=240)  # balanced, so that a lasso has ties
    first = pd.DataFrame(
        {"g": np.array(list("abcd"))[codes], "two": np.repeat(["m", "n"], 120), "x": x}
    )
    first["y"] = x + codes + (first.two == "m") + rng.normal(size=240)
    renamed = {"g": {"a": "z"}, "two": {"m": "w"}}
    new = (
        first[:8]
        if "*" in right or "0" in right
        else pd.concat([first[:8], first[:1].assign(g="?", two="?")])
    )
    predictions = [
        method(f"y ~ {right}", data, lambdas=0.02, standardize=standardize, tol=1e-10).predict(
            rows, unseen="zero"
        )
        for data, rows in ((first, new), (first.replace(renamed), new.replace(renamed)))
    ]
    assert_allclose(*predictions, atol=1e-7)


def test_an_unseen_level_of_two_is_midway(table, tmp_path):
    table["two"] = np.where(table.z > 0, "m", "n")
    fit = fr.ridge("y ~ two + g", table).at(0.1)
    assert fit.names == ("Intercept", "two[T.n]", "g[a]", "g[b]", "g[c]")
    fit.save(tmp_path / "fit.json")
    for own in fit, fr.load(tmp_path / "fit.json"):
        low, high, unseen = own.predict({"two": ["m", "n", "?"], "g": ["a"] * 3}, unseen="zero")
        assert low != unseen == pytest.approx((low + high) / 2)


def test_a_multinomial_fit(table):
    table["size"] = pd.cut(table.y.rank(), 3, labels=["small", "medium", "large"])
    path = fr.lasso(
        "size ~ x + g", table, family="multinomial", cv=3, n_lambdas=9, lambda_min_ratio=0.05
    )
    fit = path.select()
    assert fit.classes == ("small", "medium", "large")
    assert (path.coefs.shape, path.predict(table).shape) == ((9, 5, 3), (60, 9, 3))
    assert_allclose(fit.predict(table), softmax(fit.predict(table, scale="link"), axis=1))
    assert_allclose(fit.fitted + fit.residuals, pd.get_dummies(table["size"]), atol=1e-15)
    assert fit.tidy().loc[("large", "x"), "estimate"] == fit.coef[1, 2]
    assert "large: x" in str(fit)
    assert fr.cross_validate(path.at(0.05), cv=3).scores["log_loss"].mean() < np.log(3)
    with pytest.warns(fr.SeparationWarning, match="by y,"):
        fr.lasso("size ~ x + y", table, family="multinomial", lambdas=0.1, penalty_factor={"y": 0})


def test_two_classes_are_a_logistic_path(rng):
    X, y, options = sample(rng, "binomial")
    logistic = fr.lasso(X, y, n_lambdas=6, tol=1e-9, **options)
    both = fr.lasso(X, y, n_lambdas=6, tol=1e-9, **options | {"family": "multinomial"})
    assert_allclose(both.coefs, logistic.coefs[..., None] * [-0.5, 0.5], atol=1e-7)
    assert_allclose(both.aic, logistic.aic)


def test_the_figure_has_standardised_coefficients(table):
    path = fr.lasso("y ~ I(x / 1000)", table, n_lambdas=5)
    _, line = path.plot().axes[0].lines
    assert_allclose(line.get_ydata(), path.coefs[:, 1] * table.x.std(ddof=0) / 1000)


@pytest.mark.parametrize(
    ("case", "response", "options"),
    [
        ("bounded", "mpg", {"lower": -2, "upper": 0.3}),
        ("gamma", "mpg", {"family": "gamma", "link": "log"}),
        ("negative_binomial", "carb", {"family": "negative_binomial", "theta": 3}),
        ("multinomial", "gear", {"family": "multinomial", "l1_ratio": 0.5}),
        ("mae", "mpg", {"score": "mae", "cv": np.arange(32) % 3}),
        ("auc", "am", {"family": "binomial", "score": "auc", "cv": np.arange(32) % 3}),
        ("classes", "gear", {"family": "multinomial", "l1_ratio": 0.5, "cv": np.arange(32) % 3}),
    ],
)
def test_against_glmnet(route, case, response, options):
    options = {"l1_ratio": 1.0, "lambdas": [0.1, 0.03], "tol": 1e-10} | options
    path = fr.elastic_net(
        f"{response} ~ wt + hp + qsec + drat", r_table("datasets", "mtcars"), **options
    )
    (expected,) = (own.values[0] for own in r_cases("shrinkage", "paths") if own.id == case)
    assert_matches_r(path.coefs if path.cv is None else path.cv, expected, 1e-5)


@pytest.mark.parametrize("name", ["binomial", "gamma log", "tweedie"])
@pytest.mark.parametrize("density", [1.0, 0.1])
@pytest.mark.parametrize(
    "extra", [{}, {"intercept": False}, {"upper": 0.01, "l1_ratio": 0.5, "cv": 3}]
)
def test_compiled_steps_at_a_few_lambdas_agree_with_working_sets(
    rng, monkeypatch, name, density, extra
):
    X, y, options = sample(rng, name, 90, 140, density)
    X, y = (X - X.mean(axis=0) if density == 1 else sparse.csr_array(X)), y / y.max()
    options |= {
        "lambdas": [0.05, 0.02],
        "tol": 1e-9,
        "offset": rng.normal(size=90) / 9,
        "l1_ratio": 1.0,
    } | extra
    with monkeypatch.context() as patch:
        patch.setattr(column_path, "finish", None)  # so that nothing takes over
        quick = fr.elastic_net(X, y, **options)
    monkeypatch.setattr(glm_columns, "_MOST_COMPILED_STEPS", 0)
    general = fr.elastic_net(X, y, **options)
    assert_allclose(quick.coefs, general.coefs, atol=1e-6)
    assert_allclose(quick.deviance, general.deviance, 1e-7)
    assert quick.cv is None or np.allclose(quick.cv, general.cv, 1e-6)


def test_bounds_on_dependent_columns_are_optimal():
    for seed in range(70, 100):
        rng = np.random.default_rng(seed)
        Z, (a, b) = rng.normal(size=(100, 8)), rng.integers(3, size=(2, 100))
        X = np.c_[Z[:, :2], np.eye(3)[a], np.eye(3)[b], np.eye(9)[3 * a + b]]
        y = X @ rng.normal(size=17) * 0.3 + rng.normal(size=100)
        path = fr.lasso(X, y, lambdas=0.01, lower=-0.2, upper=0.2, tol=1e-8)
        assert net_violation(path, "gaussian", X, y, np.ones(100), 1.0, -0.2, 0.2) < 1e-5


@pytest.mark.parametrize(("family", "intercept"), [("gamma", False), ("inverse_gaussian", True)])
def test_a_log_link_converges_where_the_expected_information_is_poor(rng, family, intercept):
    X = rng.normal(size=(300, 6))
    y = rng.gamma(0.5, np.exp(4 * (not intercept) + X[:, 0] + X[:, 1])) + 1e-3
    options = {"family": family, "link": "log", "intercept": intercept}
    path = fr.lasso(X, y, lambdas=[0.1, 1e-3, 0], tol=1e-8, **options)
    assert_allclose(path.coefs[-1], fr.glm(X, y, **options).coef, atol=1e-4)


def test_a_path_at_an_edge_reaches_the_optimum_or_says_so(recwarn):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(200, 4))
    y = rng.poisson(np.exp(0.7 * X[:, 0] + 0.3 * X[:, 1]))
    found = fr.ridge(X, y, family="poisson", link="identity", lambdas=0.01).coefs[0]
    design = np.c_[np.ones(200), X]

    def objective(coef):
        means = np.maximum(design @ coef, 1e-300)
        return (means - y * np.log(means)).mean() + 0.005 * ((coef[1:] * X.std(0)) ** 2).sum()

    inside = {"type": "ineq", "fun": lambda coef: design @ coef - 1e-12}
    least = minimize(objective, np.eye(5)[0], constraints=inside, method="SLSQP", tol=1e-14).fun
    assert objective(found) < least + 1e-8 or recwarn.pop(fr.ConvergenceWarning)


@pytest.mark.parametrize("by_products", [False, True])
@pytest.mark.parametrize("response", ["g", "y"])
def test_a_stream_with_a_gap_and_a_level_only_there(table, response, by_products, monkeypatch):
    monkeypatch.setattr(glm_paths, "_suits_products", lambda *_: by_products)
    table = table.assign(h=np.where(table.index == 45, "odd", "s" + table.site.astype(str)))
    table.loc[45, "x"] = np.nan
    options = {"family": "multinomial"} if response == "g" else {"family": "gamma", "link": "log"}
    whole, streamed = (
        fr.ridge(f"{response} ~ x + h", own, lambdas=0.1, tol=1e-9, **options)
        for own in (
            table.assign(y=abs(table.y)),
            lambda: (table.assign(y=abs(table.y))[i : i + 30] for i in (0, 30)),
        )
    )
    assert_allclose(streamed.coefs, whole.coefs, atol=1e-6)


def test_blocks_by_name(table):
    X, blocks = table[["x", "z", "site"]], pd.Series({"site": "b", "x": "a", "z": "b"})
    by_name, in_order = (fr.group_lasso(X, table.y, blocks=own) for own in (blocks, [0, 1, 1]))
    assert_allclose(by_name.coefs, in_order.coefs)
