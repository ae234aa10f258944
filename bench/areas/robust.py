"""M-estimates and quantiles. Everyone returns the coefficients; for `rlm` we add their errors.

The trusted M-estimate is plain IRLS in NumPy. A quantile's error is its excess loss over that of
our answer, which must pass the certificate of the linear programme where there are no ties.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.external import RSession
from bench.targets import faster, lean, within


class Task(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    model: str | float | np.ndarray  # a method of rlm, or the quantiles

    @property
    def design(self):
        return np.c_[np.ones(len(self.y)), self.X]


def make(model, n, p, kind, scale) -> Task:
    rng, n = np.random.default_rng(0), max(round(n * scale), min(n, 10_000))
    X = rng.standard_normal((n, p))
    y = 1 + X @ rng.normal(size=p) + rng.standard_t(3, n)
    order = np.argsort(y) if kind == "sorted" else slice(None)
    return Task(X[order], (y.round() if kind == "integers" else y)[order], model)


def our_fit(task, as_formula=False, errors=False):
    import pandas as pd

    import fastreg as fr

    data = task.X, task.y
    if as_formula:
        data = "y ~ .", pd.DataFrame(task.X).add_prefix("x").assign(y=task.y)

    def run():
        is_m = isinstance(task.model, str)
        fit = fr.rlm(*data, method=task.model) if is_m else fr.rq(*data, tau=task.model)
        return (fit.coef + 0 * fit.stderr if is_m or errors else fit.coef).T.ravel()

    return run


def by_irls(task):
    import fastreg as fr

    fit, Z = fr.rlm(task.X, task.y, method=task.model), task.design
    coef = fit.coef
    for _ in range(10):
        e = task.y - Z @ coef
        if task.model == "mm":
            weights = np.maximum(1 - (e / fit.sigma / 4.685) ** 2, 0) ** 2
        else:
            weights = 1 / np.maximum(abs(e) / (1.345 * np.median(abs(e)) / 0.6745), 1)
        coef = coef + np.linalg.solve(Z.T @ (Z * weights[:, None]), Z.T @ (weights * e))
    return coef


def certified(task):
    coefs, Z = our_fit(task)(), task.design
    for tau, coef in zip(np.ravel(task.model), coefs.reshape(-1, Z.shape[1]), strict=True):
        e = task.y - Z @ coef
        basis, signs = np.argsort(abs(e))[: len(coef)], tau - (e < 0.0)
        signs[basis] = 0
        multipliers = -np.linalg.solve(Z[basis].T, signs @ Z)
        assert (abs(multipliers - tau + 0.5) < 0.5 + 1e-6).all()
    return coefs


def excess_loss(task, answer, trusted):
    def loss(coefs):
        e = task.y[:, None] - task.design @ coefs.reshape(-1, task.X.shape[1] + 1).T
        return (e * (task.model - (e < 0.0))).sum(axis=0)

    return float(abs(loss(answer) / loss(trusted) - 1).max())


def sklearn(task):
    from sklearn.linear_model import HuberRegressor

    def run():
        fit = HuberRegressor(epsilon=1.345, alpha=0).fit(task.X, task.y)
        return np.r_[fit.intercept_, fit.coef_]

    return run


def statsmodels(task):
    import statsmodels.api as sm

    return lambda Z=task.design: sm.RLM(task.y, Z).fit().params


def in_r(package, call, task):
    tau = {} if isinstance(task.model, str) else {"tau": np.ravel(task.model)}
    expression = f"sapply(tau, function(tau) {call})" if tau else call
    return RSession(expression, packages=[package], X=task.X, Z=task.design, y=task.y, **tau)


def r_entry(package, variant, call):
    return Entry(package, variant, partial(in_r, package, call))


HUBER = [
    Entry("scikit-learn", "", sklearn),
    Entry("statsmodels", "", statsmodels),
    r_entry("MASS", "", "coef(rlm(Z, y))"),
]
MM = [r_entry("robustbase", "", "lmrob.fit(Z, y, lmrob.control())$coefficients")]
FIT = "suppressWarnings(rq.fit(Z, y, tau, method = '{}'))$coefficients"
EXACT = [r_entry("quantreg", "pfn", FIT.format("pfn"))]
SMOOTHED = [r_entry("conquer", "", "conquer(X, y, tau)$coeff")]
SIMPLEX = [r_entry("quantreg", "br", FIT.format("br"))]


def work(task) -> Work:
    return Work(task.X.nbytes + task.y.nbytes, task.X.size * task.X.shape[1])


def problem(name, model, peers, *targets, n=500_000, p=20, kind="", more=()) -> Problem:
    peers = [Entry(e.contestant, e.variant, e.prepare, once=n > 100_000) for e in peers]
    entries, task = [ours("", our_fit, *targets), *more, *peers], partial(make, model, n, p, kind)
    if isinstance(model, str):
        return Problem(name, task, by_irls, entries, work)
    return Problem(name, task, certified, entries, work, excess_loss)


FORMULA = ours("formula", partial(our_fit, as_formula=True))
ERRORS = ours("with errors", partial(our_fit, errors=True))
FEW_VECTORS = lean(0.4)
PROBLEMS = [
    problem("Huber, 500k×20", "huber", HUBER, faster(10), FEW_VECTORS, more=[FORMULA]),
    problem("MM, 500k×20", "mm", MM, faster(10), FEW_VECTORS, more=[FORMULA]),
    problem(
        "median, 500k×20",
        0.5,
        EXACT + SMOOTHED,
        faster(5, "quantreg"),
        faster(1, "conquer"),
        FEW_VECTORS,
        more=[FORMULA, ERRORS],
    ),
    problem(
        "19 quantiles, 500k×20",
        np.arange(1, 20) / 20,
        [],
        within(8, "median, 500k×20", called="one"),
    ),
    *(
        problem(
            f"{name}, 5M×20",
            model,
            [],
            within(13, f"{name}, 500k×20", called="500k"),
            FEW_VECTORS,
            n=5_000_000,
        )
        for name, model in [("Huber", "huber"), ("MM", "mm"), ("median", 0.5)]
    ),
    problem("quantile 0.01, 500k×20", 0.01, EXACT + SMOOTHED),
    problem("median, 500k×20, sorted", 0.5, EXACT + SMOOTHED, kind="sorted"),
    problem("median, 500k×20, integers", 0.5, EXACT + SMOOTHED, kind="integers"),
    problem("median, 50k×150", 0.5, EXACT + SMOOTHED, n=50_000, p=150),
    problem("Huber, 200×5", "huber", HUBER, n=200, p=5),
    problem("MM, 200×5", "mm", MM, n=200, p=5),
    problem("median, 200×5", 0.5, SIMPLEX, n=200, p=5),
]
