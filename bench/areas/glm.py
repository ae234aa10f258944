"""Generalised linear models. Everyone fits an intercept; only we also compute standard errors.

Columns are independent, which suits the peers that use only gradients. Their tolerances are
1e-8, which leaves their coefficients right to about that.

Paths are solved on the same 100 λ, with correlated columns. A path's error is the most by which
its objective exceeds the trusted one at any λ, relative to it.
"""

import os
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bench.areas.lm import LAYOUTS, coef_with_stderr
from bench.cases import Entry, Problem, Work, ours
from bench.data import fortran, named_columns, row_blocks, shape_name, with_ones
from bench.external import RSession
from bench.targets import faster, lean

LEVELS = 10, 20, 50, 100, 200
N_LAMBDAS = 100


class Task(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    family: str
    codes: np.ndarray | None = None  # a line for each factor
    lambdas: np.ndarray | None = None


def mean_of(family: str, eta: np.ndarray) -> np.ndarray:
    return np.exp(eta) if family == "poisson" else 1 / (1 + np.exp(-eta))


def draw(family: str, eta: np.ndarray, rng) -> np.ndarray:
    mean = mean_of(family, eta)
    return 1.0 * (rng.poisson(mean) if family == "poisson" else rng.random(len(eta)) < mean)


def array_task(n: int, p: int, family: str, constant: float, scale: float) -> Task:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((max(round(n * scale), min(n, 20_000)), p))
    slopes = np.linspace(-1, 2, p) / np.sqrt(p) * (0.5 if family == "poisson" else 1)
    return Task(X, draw(family, constant + X @ slopes, rng), family)


def sorted_task(make, scale: float) -> Task:
    """Order the rows by the response, and then by the last column."""
    task = make(scale)
    order = np.lexsort((task.X[:, -1], task.y))
    return task._replace(X=task.X[order], y=task.y[order])


def factor_task(n: int, scale: float) -> Task:
    rng, n = np.random.default_rng(0), max(round(n * scale), 20_000)
    X, codes = rng.standard_normal((n, 5)), np.array([rng.integers(k, size=n) for k in LEVELS])
    effects = sum(rng.normal(0, 0.2, k)[line] for k, line in zip(LEVELS, codes, strict=True))
    y = draw("poisson", X @ np.linspace(-0.2, 0.3, 5) + effects, rng)
    return Task(X, y, "poisson", codes)


def design_of(task: Task):
    """Return the whole design with its constant, sparse if there are factors."""
    from scipy import sparse

    if task.codes is None:
        return with_ones(task.X, "C")
    dummies = [
        sparse.eye_array(k, format="csr")[line][:, 1:]
        for k, line in zip(LEVELS, task.codes, strict=True)
    ]
    return sparse.hstack([with_ones(task.X, "C"), *dummies], format="csr")


def trusted_coef(task: Task) -> np.ndarray:
    """Take our answer, and correct it by a step of Newton's method made without fastreg."""
    design, coef = design_of(task), our_fit(task)(whole=True)
    mean = mean_of(task.family, design @ coef)
    weights = mean if task.family == "poisson" else mean * (1 - mean)
    information = sum(design[r].T @ (design[r] * weights[r, None]) for r in row_blocks(task.X))
    information = information if task.codes is None else information.toarray()
    coef = coef + np.linalg.solve(information, design.T @ (task.y - mean))
    return coef[: task.X.shape[1] + 1]


# Contestants


def frame_of(task: Task):
    import pandas as pd

    factors = {
        f"g{j}": pd.Categorical.from_codes(line, [f"level{code:03}" for code in range(k)])
        for j, (k, line) in enumerate(zip(LEVELS, task.codes, strict=True))
    }
    return pd.DataFrame({**named_columns(task.X), **factors, "y": task.y})


def our_fit(task, layout=np.asarray):
    import fastreg as fr

    arguments = (layout(task.X), task.y) if task.codes is None else ("y ~ .", frame_of(task))

    def run(whole=False):
        coef = coef_with_stderr(fr.glm(*arguments, family=task.family))
        return coef if whole else coef[: task.X.shape[1] + 1]

    return run


def our_formula(task):
    import fastreg as fr

    frame = LAYOUTS["pandas"](task.X).assign(y=task.y)
    return lambda: coef_with_stderr(fr.glm("y ~ .", frame, family=task.family))


def fitted_by(model, X, y):
    def run():
        model.fit(X, y)
        return np.r_[model.intercept_, model.coef_.ravel()]

    return run


def sklearn(task, solver, tol, layout=np.asarray):
    from sklearn.linear_model import LogisticRegression, PoissonRegressor

    options = {"solver": solver, "tol": tol, "max_iter": 1000}
    if task.family == "poisson":
        return fitted_by(PoissonRegressor(alpha=0, **options), layout(task.X), task.y)
    return fitted_by(LogisticRegression(C=np.inf, **options), layout(task.X), task.y)


def intelex(task):
    from sklearnex.linear_model import LogisticRegression

    if task.family != "binomial":
        raise ModuleNotFoundError("It has no other family")
    model = LogisticRegression(C=1e15, solver="lbfgs", tol=1e-8, max_iter=1000)
    return fitted_by(model, task.X, task.y)


def glum(task):
    from glum import GeneralizedLinearRegressor

    model = partial(GeneralizedLinearRegressor, family=task.family, alpha=0, gradient_tol=1e-8)
    if task.codes is None:
        return fitted_by(model(copy_X=False), fortran(task.X), task.y)
    frame = frame_of(task)
    formula = "y ~ " + " + ".join(frame.columns.drop("y"))
    run = fitted_by(model(formula=formula, drop_first=True), frame, None)
    return lambda: run()[: task.X.shape[1] + 1]


def statsmodels(task, kind):
    import statsmodels.api as sm

    design, is_poisson = with_ones(task.X, "C"), task.family == "poisson"
    if kind == "GLM":
        family = sm.families.Poisson() if is_poisson else sm.families.Binomial()
        return lambda: sm.GLM(task.y, design, family, hasconst=True).fit().params
    model = sm.Poisson if is_poisson else sm.Logit
    return lambda: model(task.y, design, hasconst=True, check_rank=False).fit(disp=0).params


# Paths


def path_task(n: int, p: int, scale: float) -> Task:
    """Every two columns have a correlation of 0.5, and 20 of them matter."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((max(round(n * scale), 500), p))
    X += rng.standard_normal((len(X), 1))
    X *= np.sqrt(0.5)
    signal = X[:, rng.choice(p, 20, replace=False)] @ rng.standard_normal(20)
    y = draw("binomial", 2 * signal / signal.std(), rng)
    largest = abs((y - y.mean()) @ X).max() / len(y)
    lambdas = largest * np.geomspace(1, 1e-4 if n > p else 1e-2, N_LAMBDAS)
    return Task(X, y, "binomial", lambdas=lambdas)


def objectives(task: Task, coefs: np.ndarray) -> np.ndarray:
    eta = coefs[:, :1] + coefs[:, 1:] @ task.X.T
    loss = (np.logaddexp(0, eta) - task.y * eta).mean(axis=1)
    return loss + task.lambdas[: len(coefs)] * abs(coefs[:, 1:]).sum(axis=1)


def trusted_objectives(task: Task) -> np.ndarray:
    """Solve tightly, and check the optimality conditions without fastreg."""
    coefs = our_path(task, tol=1e-8)()
    for lam, line in zip(task.lambdas[::9], coefs[::9], strict=True):
        residuals = task.y - mean_of("binomial", line[0] + task.X @ line[1:])
        scores = residuals @ task.X / (len(residuals) * lam)
        assert np.where(line[1:], abs(scores - np.sign(line[1:])), abs(scores) - 1).max() < 1e-6
    return objectives(task, coefs)


def excess(task: Task, answer: np.ndarray, trusted: np.ndarray) -> float:
    if answer.ndim == 1:  # R sends the places and values of its sparse matrix
        places, values = answer.reshape(2, -1)
        answer = np.zeros((N_LAMBDAS, task.X.shape[1] + 1))
        answer.flat[places.astype(int)] = values
    return float(max((objectives(task, answer) / trusted[: len(answer)] - 1).max(), 0.0))


def our_path(task, layout=np.asarray, **options):
    import fastreg as fr

    X, options = layout(task.X), {"lambdas": task.lambdas, "standardize": False} | options
    return lambda: fr.lasso(X, task.y, family=task.family, **options).coefs


def glmnet(task):
    fit = 'b <- coef(glmnet(X, y, "binomial", lambda = lambdas, standardize = FALSE))'
    expression = f"{fit}; c(b@i + nrow(b) * rep(seq(ncol(b)) - 1, diff(b@p)), b@x)"
    return RSession(expression, packages=["glmnet"], X=task.X, y=task.y, lambdas=task.lambdas)


def adelie_path(task):
    import adelie

    X, threads = fortran(task.X), len(os.sched_getaffinity(0))
    options = {"lmda_path": task.lambdas, "early_exit": False, "progress_bar": False}

    def run():
        matrix = adelie.matrix.dense(X, method="naive", n_threads=threads)
        state = adelie.grpnet(matrix, adelie.glm.binomial(task.y), n_threads=threads, **options)
        return np.column_stack([state.intercepts, state.betas.toarray()])

    return run


# Cases

PEERS = [
    Entry("scikit-learn", "lbfgs", partial(sklearn, solver="lbfgs", tol=1e-8)),
    Entry(
        "scikit-learn", "lbfgs, Fortran", partial(sklearn, solver="lbfgs", tol=1e-8, layout=fortran)
    ),
    Entry("scikit-learn-intelex", "", intelex, once=True),
    Entry(
        "scikit-learn",
        "newton-cholesky",
        partial(sklearn, solver="newton-cholesky", tol=1e-8),
        once=True,
    ),
    Entry("glum", "irls-ls, Fortran", glum, once=True),
    Entry("statsmodels", "Newton", partial(statsmodels, kind="discrete"), once=True),
]


def work(task: Task) -> Work:
    n, p = task.X.shape
    return Work(task.X.nbytes + task.y.nbytes, n * p**2)


def fit_problem(name, make, entries) -> Problem:
    return Problem(name, make, trusted_coef, entries, work)


def tall(n: int, p: int):
    shape, memory = shape_name(n, p), lean(0.05 + 2 / (p + 1), bytes_per_thread=32 * p**2)
    logistic = partial(array_task, n, p, "binomial", -0.5)
    rows = [
        ours(name, partial(our_fit, layout=layout), faster(5), memory)
        for name, layout in LAYOUTS.items()
    ]
    yield fit_problem(f"logistic {shape}", logistic, [*rows, ours("formula", our_formula), *PEERS])
    poisson = partial(array_task, n, p, "poisson", 0.5)
    yield fit_problem(f"Poisson {shape}", poisson, [rows[0], *PEERS])
    once = [replace(peer, once=True) for peer in PEERS[:-1]]
    rare = partial(array_task, n, p, "binomial", -7.5)
    for label, make in ("1 event in 1,000", rare), ("sorted", partial(sorted_task, logistic)):
        yield fit_problem(f"logistic {shape}, {label}", make, [ours("C", our_fit), *once])


def small(n: int, p: int, *targets) -> Problem:
    entries = [
        ours("C", our_fit, *targets),
        ours("formula", our_formula),
        *(Entry("statsmodels", k, partial(statsmodels, kind=k)) for k in ("GLM", "discrete")),
    ]
    make = partial(array_task, n, p, "binomial", -0.5)
    return Problem(f"logistic {shape_name(n, p)}", make, trusted_coef, entries)


def path(n: int, p: int, factor: float) -> Problem:
    entries = [
        ours("C", our_path, faster(factor)),
        ours("Fortran", partial(our_path, layout=fortran), faster(factor)),
        Entry("glmnet", "default", glmnet, once=n > p),
        Entry("adelie", "grpnet", adelie_path, once=n > p, python_variable="FASTREG_ADELIE_PYTHON"),
    ]
    make, name = partial(path_task, n, p), f"logistic lasso path, {shape_name(n, p)}"
    return Problem(name, make, trusted_objectives, entries, error=excess)


PROBLEMS = [
    *tall(1_000_000, 50),
    *tall(5_000_000, 10),
    Problem(
        "Poisson 1M rows, 5 numbers and 5 factors",
        partial(factor_task, 1_000_000),
        trusted_coef,
        [ours("formula", our_fit, faster(3)), Entry("glum", "formula", glum, once=True)],
    ),
    small(200, 5, faster(10)),
    small(20_000, 20),
    path(100_000, 100, 3),
    path(500, 20_000, 2),
]
