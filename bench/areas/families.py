"""More families. Everyone returns the coefficients, and we compute their standard errors too.

The trusted answer takes ours, and makes a step of Newton's method on a likelihood in NumPy.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.external import RSession
from bench.targets import faster, lean, within

THETA, POWER = 2.0, 1.5
OPTIONS = {
    "negative binomial": {"family": "negative_binomial"},
    "Tweedie": {"family": "tweedie", "power": POWER},
    "logistic": {"family": "binomial"},
    "Firth": {"family": "binomial", "firth": True},
    "multinomial": {"family": "multinomial"},
    "ordinal": {"family": "ordinal"},
}


class Task(NamedTuple):
    model: str
    X: np.ndarray
    y: np.ndarray
    codes: np.ndarray | None  # of a factor

    def design(self, first=0):
        from scipy import sparse

        parts = [np.ones((len(self.y), 1))[:, first:], self.X]
        if self.codes is None:
            return np.hstack(parts)
        dummies = sparse.eye_array(self.codes.max() + 1, format="csr")[self.codes][:, 1:]
        return sparse.hstack([*parts, dummies], format="csr")


def make(model, n, p, n_classes, n_levels, scale) -> Task:
    rng, n = np.random.default_rng(0), max(round(n * scale), min(n, 10_000))
    X, codes = rng.standard_normal((n, p)), rng.integers(n_levels, size=n) if n_levels else None
    eta = X @ rng.normal(size=(p, n_classes)) / np.sqrt(2 * p)
    if n_levels:
        eta += rng.normal(size=(n_levels, n_classes))[codes] / 3
    mean = np.exp(0.5 + eta[:, 0])
    if model == "negative binomial":
        y = rng.poisson(rng.gamma(THETA, mean / THETA))
    elif model == "Tweedie":
        y = rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))
    elif model == "multinomial":
        y = (eta + rng.gumbel(size=eta.shape)).argmax(axis=1)
    else:
        latent = eta[:, 0] + rng.logistic(size=n)
        y = np.quantile(latent, np.arange(1, n_classes) / n_classes).searchsorted(latent)
    return Task(model, X, y.astype(float), codes)


def our_model(task, as_formula=False):
    import pandas as pd

    import fastreg as fr

    if task.codes is None and not as_formula:
        return partial(fr.glm, task.X, task.y, **OPTIONS[task.model])
    frame = pd.DataFrame(task.X).add_prefix("x").assign(y=task.y)
    if task.codes is not None:
        frame["g"] = pd.Categorical(task.codes)
    return partial(fr.glm, "y ~ .", frame, **OPTIONS[task.model])


def our_fit(task, as_formula=False):
    model = our_model(task, as_formula)

    def run():
        fit = model()
        return fit.coef.T.ravel() + 0 * fit.stderr.T.ravel()

    return run


def trusted(task):
    """Our covariance scales the step, which is zero at the right answer whatever that is."""
    from scipy.special import expit, softmax

    fit, y, X = our_model(task)(), task.y, task.design(task.model == "ordinal")
    eta, cov = X @ fit.coef, fit.cov
    if task.model == "multinomial":
        chances = softmax(np.c_[0 * y, eta], axis=1)
        scores = ((y[:, None] == np.arange(chances.shape[1])) - chances)[:, 1:]
    elif task.model == "ordinal":
        edges, y = np.r_[-np.inf, fit.thresholds, np.inf], y.astype(int)
        scores = expit(edges[y + 1] - eta) + expit(edges[y] - eta) - 1
    elif task.model in ("logistic", "Firth"):
        p = expit(eta)
        leverage = p * (1 - p) * ((X @ cov) * X).sum(axis=1) if task.model == "Firth" else 0
        scores = y - p + leverage * (0.5 - p)
    else:
        mean = np.exp(eta)
        variance = mean**POWER if task.model == "Tweedie" else mean + mean**2 / fit.theta
        scores = (y - mean) * mean / variance / fit.dispersion
    score = (X.T @ scores).T.ravel()
    return fit.coef.T.ravel() + cov[: len(score), : len(score)] @ score


def sklearn(task, solver):
    from sklearn.linear_model import LogisticRegression, TweedieRegressor

    options, X = {"solver": solver, "tol": 1e-8, "max_iter": 1000}, task.design(1)

    def run():
        if task.model == "Tweedie":
            fit = TweedieRegressor(power=POWER, alpha=0, link="log", **options).fit(X, task.y)
            return np.r_[fit.intercept_, fit.coef_]
        fit = LogisticRegression(C=np.inf, **options).fit(X, task.y)
        coef = np.c_[fit.intercept_, fit.coef_]
        return (coef[1:] - coef[0]).ravel()

    return run


def glum(task):
    """It cannot estimate θ within a fit, and so is told ours."""
    import glum

    family, X = glum.TweedieDistribution(POWER), np.asfortranarray(task.design(1))
    if task.model != "Tweedie":
        family = glum.NegativeBinomialDistribution(1 / our_model(task)().theta)

    def run():
        fit = glum.GeneralizedLinearRegressor(family=family, alpha=0, gradient_tol=1e-8)
        return np.r_[fit.fit(X, task.y).intercept_, fit.coef_]

    return run


def in_r(task):
    call, package = "ordinal::clm(factor(y) ~ X{})$beta", "ordinal"
    if task.model == "Firth":
        call = 'coef(glm(y ~ X{}, binomial, method = brglm2::brglmFit, type = "AS_mean"))'
        package = "brglm2"
    more = {} if task.codes is None else {"g": task.codes}
    return RSession(
        call.format(" + factor(g)" * bool(more)), packages=[package], X=task.X, y=task.y, **more
    )


SKLEARN = [
    Entry("scikit-learn", solver, partial(sklearn, solver=solver), once=solver != "lbfgs")
    for solver in ("lbfgs", "newton-cholesky")
]
PEERS = {
    "negative binomial": [Entry("glum", "θ given", glum)],
    "Tweedie": [*SKLEARN, Entry("glum", "", glum)],
    "logistic": [],
    "Firth": [Entry("brglm2", "", in_r, once=True)],
    "multinomial": SKLEARN,
    "ordinal": [Entry("ordinal", "", in_r, once=True)],
}


def problem(model, shape, n, p, *targets, n_classes=5, n_levels=0) -> Problem:
    n_classes = n_classes if model in ("multinomial", "ordinal") else 2
    entries = [ours("", our_fit, *targets), *PEERS[model]]
    if targets:
        entries.append(ours("formula", partial(our_fit, as_formula=True)))
    if n < 1000:
        entries = [Entry(e.contestant, e.variant, e.prepare) for e in entries]
    task = partial(make, model, n, p, n_classes, n_levels)
    return Problem(f"{model}, {shape}", task, trusted, entries, work)


def work(task) -> Work:
    return Work(task.X.nbytes + task.y.nbytes, task.X.size * task.X.shape[1])


TARGETS = {
    "negative binomial": [faster(6)],
    "Tweedie": [faster(6)],
    "logistic": [],
    "Firth": [faster(30), within(4, "logistic, 500k×20", called="logistic")],
    "multinomial": [faster(8)],
    "ordinal": [faster(30)],
}
NEW = [model for model in TARGETS if model != "logistic"]
PROBLEMS = [
    *(problem(model, "500k×20", 500_000, 20, *own, lean(0.15)) for model, own in TARGETS.items()),
    *(problem(model, "200×5", 200, 5) for model in NEW),
    *(problem(model, "50 classes, 100k×20", 100_000, 20, n_classes=50) for model in NEW[3:]),
    *(problem(model, "200 levels, 100k×5", 100_000, 5, n_levels=200) for model in NEW),
]
