"""Penalised models on ids and text, other families, and blocks.

Nobody standardises. A ridge's error is in its slopes, and any other fit's is the most by which its
objective exceeds the trusted one at any λ. That is ours at a tight tolerance, whose gradient is
checked in NumPy.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.areas.penalised import N_FOLDS, adelie_entry, by_column, dense_task
from bench.cases import Entry, Problem, Work, ours
from bench.external import RSession
from bench.targets import faster

POWER, N_CLASSES, BLOCK = 1.5, 5, 5
OPTIONS = {"gamma": {"link": "log"}, "tweedie": {"power": POWER}}


class Task(NamedTuple):
    X: Any
    y: np.ndarray
    family: str
    lambdas: np.ndarray
    l1_ratio: float = 1.0
    block: int = 1  # columns
    frame: Any = None
    intercept: bool = True


def response(family, eta, rng):
    if family == "multinomial":
        return (eta + rng.gumbel(size=eta.shape)).argmax(axis=1)
    return {
        "gaussian": lambda: eta + rng.normal(size=len(eta)),
        "binomial": lambda: (rng.logistic(size=len(eta)) < eta) * 1.0,
        "gamma": lambda: rng.gamma(2, np.exp(eta / 2)),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(eta / 2))),
    }[family]()


def ids(n, levels, skew, family, n_lambdas, scale) -> Task:
    """A number and some factors. With a `skew` above 1, a few levels have many of the rows."""
    import pandas as pd
    from scipy import sparse

    rng, n = np.random.default_rng(0), round(n * scale)
    frame = pd.DataFrame(
        {
            f"id{k}": pd.Categorical((size * rng.random(n) ** skew).astype(int))
            for k, size in enumerate(levels)
        }
    )
    dummies = [
        sparse.eye_array(len(own.cat.categories), format="csr")[own.cat.codes.to_numpy()]
        for _, own in frame.items()
    ]
    frame["x"] = rng.normal(size=n)
    X = sparse.hstack([*dummies, frame[["x"]].to_numpy()], format="csr")
    frame["y"] = y = response(family, X @ rng.normal(0, 0.7, X.shape[1]) - 1, rng)
    return Task(X, y, family, np.geomspace(1, 1000, n_lambdas)[::-1] / n, 0.0, frame=frame)


def text(n, p, length, l1_ratio, strength, scale) -> Task:
    """TF-IDF rows of unit length, from words whose frequencies follow Zipf's law."""
    from scipy import sparse

    rng, n, shares = np.random.default_rng(0), round(n * scale), 1 / (np.arange(p) + 10)
    words = rng.choice(p, n * length, p=shares / shares.sum()).astype("i4")
    X = sparse.csr_array(
        (np.ones(len(words)), (np.arange(n, dtype="i4").repeat(length), words)), (n, p)
    )
    X.data *= np.log(n / np.bincount(X.indices).clip(1))[X.indices] + 1
    X.data /= np.sqrt((X * X).sum(axis=1)).repeat(np.diff(X.indptr))
    y = response("binomial", X @ rng.normal(0, 3, p), rng)
    return Task(X, y, "binomial", np.array([strength / n]), l1_ratio, intercept=not l1_ratio)


def dense(n, p, family, block, scale) -> Task:
    """The lasso's data, with the default grid."""
    rng, X = np.random.default_rng(1), dense_task(n, p, 0.5, 1, scale).X
    eta = X[:, :30] @ rng.normal(size=(30, N_CLASSES))
    eta *= (3 if family == "binomial" else 1) / eta.std(axis=0)
    task = Task(
        X,
        response(family, eta if family == "multinomial" else eta[:, 0], rng),
        family,
        None,
        1.0,
        block,
    )
    y = task.y[:, None] == np.arange(N_CLASSES) if family == "multinomial" else task.y[:, None]
    unit = y.mean() ** {"gamma": 1, "tweedie": POWER - 1}.get(family, 0)
    top = norms(task, X.T @ (y - y.mean(axis=0))).max() / (len(y) * unit)
    return task._replace(lambdas=top * np.geomspace(1, 1e-4 if n > p else 1e-2, 100))


def one_lambda(n, p, scale) -> Task:
    task = dense(n, p, "binomial", 1, scale)
    return task._replace(lambdas=np.array([1 / len(task.y)]), intercept=False)


def our_fit(task, as_formula=False, **options):
    import fastreg as fr

    options |= {"family": task.family, "lambdas": task.lambdas, "standardize": False}
    options |= OPTIONS.get(task.family, {})
    if task.block > 1:
        return partial(
            fr.group_lasso,
            task.X,
            task.y,
            blocks=np.arange(task.X.shape[1]) // task.block,
            **options,
        )
    given = ("y ~ .", task.frame) if as_formula else (task.X, task.y)
    return partial(
        fr.elastic_net, *given, l1_ratio=task.l1_ratio, intercept=task.intercept, **options
    )


def our_coefs(task, **options):
    fit = our_fit(task, **options)
    return lambda: fit().coefs


def losses(task, coefs):
    """Return the mean loss at one λ, and its gradient in the slopes, (p, classes)."""
    from scipy.special import expit, logsumexp, softmax

    eta, y = task.X @ coefs[task.intercept :] + coefs[:1] * task.intercept, task.y[:, None]
    if task.family == "multinomial":
        own = y == np.arange(N_CLASSES)
        loss, slope = logsumexp(eta, axis=1) - eta[own], softmax(eta, axis=1) - own
    elif task.family == "binomial":
        loss, slope = np.logaddexp(0, eta) - y * eta, expit(eta) - y
    elif task.family == "gaussian":
        loss, slope = (eta - y) ** 2 / 2, eta - y
    elif task.family == "gamma":
        loss, slope = y * np.exp(-eta) + eta - np.log(y) - 1, 1 - y * np.exp(-eta)
    else:
        up, down = np.exp((2 - POWER) * eta), y * np.exp((1 - POWER) * eta)
        loss, slope = up / (2 - POWER) + down / (POWER - 1), up - down
    return loss.mean(), task.X.T @ slope / len(y)


def by_lambda(task, answer):
    return zip(
        task.lambdas,
        answer.reshape(len(task.lambdas), task.X.shape[1] + task.intercept, -1),
        strict=True,
    )


def norms(task, slopes):
    return np.linalg.norm(slopes.reshape(-1, task.block, slopes.shape[1]), axis=1) / task.block**0.5


def trusted(task):
    answer = our_coefs(task, tol=1e-6 if task.block > 1 else 1e-8)()
    for lam, coefs in list(by_lambda(task, answer))[::-9]:
        slopes, scores = coefs[task.intercept :], -losses(task, coefs)[1] / lam
        if task.l1_ratio:
            sizes = norms(task, slopes).repeat(task.block, axis=0)
            left = norms(task, scores - slopes / np.where(sizes, sizes, 1)) - (
                norms(task, slopes) == 0
            )
        else:
            left = abs(scores - slopes)
        assert left.max() < 1e-4
    return answer


def excess(task, answer, right) -> float:
    def objectives(path):
        return np.array([
            losses(task, coefs)[0] + lam * task.block * norms(task, coefs[task.intercept :]).sum()
            for lam, coefs in by_lambda(task, path)
        ])  # fmt: skip

    return float(max((objectives(answer) / objectives(right) - 1).max(), 0.0))


# Peers


def sklearn_fit(task, **options):
    from sklearn import linear_model

    def fit(model, X, y, lam):
        alpha = lam * len(y)
        model.set_params(**({"alpha": alpha} if task.family == "gaussian" else {"C": 1 / alpha}))
        return np.append(model.fit(X, y).intercept_, model.coef_)[1 - task.intercept :]

    def run(train=slice(None)):
        model = linear_model.Ridge(**options)
        if task.family == "binomial":
            given = {"l1_ratio": task.l1_ratio, "fit_intercept": task.intercept, "max_iter": 10_000}
            model = linear_model.LogisticRegression(warm_start=True, **given, **options)
        X, y = (task.X, task.y) if isinstance(train, slice) else (task.X[train], task.y[train])
        return np.array([fit(model, X, y, lam) for lam in task.lambdas])

    return run


def folds_of(task):
    return np.arange(len(task.y)) % N_FOLDS


def sklearn_cv(task, **options):
    """Its own cross-validation of a ridge is as slow, and does not scale λ by each fold's rows."""
    path, tests = sklearn_fit(task, **options), folds_of(task) == np.arange(N_FOLDS)[:, None]

    def run():
        path()
        held = (task._replace(X=task.X[test], y=task.y[test]) for test in tests)
        paths = zip(held, map(path, ~tests), strict=True)
        return np.mean(
            [[2 * losses(own, row[:, None])[0] for row in coefs] for own, coefs in paths], axis=0
        )

    return run


def our_cv(task, **options):
    fit = our_fit(task, cv=folds_of(task), **options)
    return lambda: fit().cv["mean"].to_numpy()


def glmnet(task):
    family = {"gamma": 'Gamma("log")', "tweedie": f"statmod::tweedie({POWER}, 0)"}.get(
        task.family, f'"{task.family}"'
    )
    fit = f"b <- coef(glmnet(X, y, family = {family}, lambda = lambdas, standardize = FALSE))"
    flat = (
        "aperm(simplify2array(lapply(b, as.matrix)), c(3, 1, 2))"
        if task.family == "multinomial"
        else "as.matrix(b)"
    )
    return RSession(
        f"{fit}; c({flat})", packages=["glmnet"], X=task.X, y=task.y * 1.0, lambdas=task.lambdas
    )


def glum(task):
    import glum

    family = glum.TweedieDistribution(POWER) if task.family == "tweedie" else task.family
    model = glum.GeneralizedLinearRegressor(
        family=family, link="log", l1_ratio=1, alpha_search=True, alpha=[*task.lambdas]
    )
    X = by_column(task.X)
    return lambda: np.column_stack([model.fit(X, task.y).intercept_path_, model.coef_path_])


def adelie(task, covariance=False, **options):
    import os

    import adelie

    X, threads = by_column(task.X), len(os.sched_getaffinity(0))
    options |= {"lmda_path": task.lambdas, "early_exit": False, "progress_bar": False}
    options["groups"] = np.arange(0, X.shape[1], task.block)

    def from_products():
        means = X.mean(axis=0)
        gram = np.asfortranarray(X.T @ X / len(X) - np.outer(means, means))
        slopes = adelie.gaussian_cov(gram, (task.y - task.y.mean()) @ X / len(X), **options).betas
        return np.column_stack([task.y.mean() - slopes @ means, slopes.toarray()])

    def from_columns():
        matrix, loss = adelie.matrix.dense(X, n_threads=threads), getattr(adelie.glm, task.family)
        fit = adelie.grpnet(matrix, loss(task.y), n_threads=threads, **options)
        return np.column_stack([fit.intercepts, fit.betas.toarray()])

    return from_products if covariance else from_columns


def sklearn(label, make=sklearn_fit, once=False, **options) -> Entry:
    return Entry("scikit-learn", label, partial(make, **options), once=once)


def work(task) -> Work:
    return Work(12 * task.X.nnz, 0)


CG = partial(sklearn, "sparse_cg, tol=1e-8", tol=1e-8)
NEWTON_CG = partial(sklearn, "newton-cg, tol=1e-9", solver="newton-cg", tol=1e-9)
LIBLINEAR = sklearn("liblinear, tol=1e-6", solver="liblinear", tol=1e-6)
RIDGES = [
    ("Gaussian, 800k rows, 7,000 levels", (800_000, (6000, 1000), 1, "gaussian"), CG, 2),
    ("Gaussian, 1M rows, 200,000 levels", (1_000_000, (180_000, 20_000), 1, "gaussian"), CG, 2),
    (
        "logistic, 800k rows, 40,000 levels",
        (800_000, (30_000, 10_000), 3, "binomial"),
        NEWTON_CG,
        10,
    ),
]


def ridge_problems(name, shape, peer, target):
    entries = [ours("CSR", our_coefs, faster(target)), peer(once=target > 2)]
    entries.insert(1, ours("formula", partial(our_coefs, as_formula=True), faster(target)))
    yield Problem(f"ridge, {name}", partial(ids, *shape, 1), trusted, entries, work)
    entries = [ours("CSR", our_cv, faster(target), once=True), peer(sklearn_cv, True)]
    smaller = shape[0] // 8, tuple(size // 8 for size in shape[1]), *shape[2:]
    size = f"{smaller[0] // 1000}k rows, {sum(smaller[1]):,} levels"
    name = f"ridge at 20 λ with 10-fold CV, {name.split(',')[0]}, {size}"
    if shape[0] > 800_000 or target > 2:
        yield Problem(
            name, partial(ids, *smaller, 20), lambda task: our_cv(task, tol=1e-8)(), entries, work
        )


def lasso_problem(name, make, target, *peers) -> Problem:
    return Problem(name, make, trusted, [ours("", our_coefs, faster(target)), *peers], error=excess)


GLMNET, GLUM = (
    Entry("glmnet", "default", glmnet, once=True),
    Entry("glum", "alpha_search", glum, once=True),
)
PROBLEMS = [
    *(problem for each in RIDGES for problem in ridge_problems(*each)),
    Problem(
        "ridge, logistic, text of 30k×40k",
        partial(text, 30_000, 40_000, 120, 0.0, 1),
        trusted,
        [ours("CSR", our_coefs, faster(8)), NEWTON_CG()],
        work,
    ),
    lasso_problem(
        "L1 logistic, text of 2,000×8,000", partial(text, 2000, 8000, 60, 1.0, 0.1), 1, LIBLINEAR
    ),
    lasso_problem("L1 logistic, 100×3,000", partial(one_lambda, 100, 3000), 1, LIBLINEAR),
    lasso_problem(
        "logistic path, 500×20,000",
        partial(dense, 500, 20_000, "binomial", 1),
        4,
        GLMNET,
        adelie_entry("grpnet", adelie),
    ),
    lasso_problem(
        "group lasso, 100k×200",
        partial(dense, 100_000, 200, "gaussian", BLOCK),
        2,
        adelie_entry("gaussian_cov", partial(adelie, covariance=True)),
    ),
    lasso_problem(
        "group lasso, 500×20,000",
        partial(dense, 500, 20_000, "gaussian", BLOCK),
        2,
        adelie_entry("grpnet", adelie),
    ),
    lasso_problem(
        "group lasso to like accuracy, 500×20,000",
        partial(dense, 500, 20_000, "gaussian", BLOCK),
        2,
        adelie_entry("grpnet, tol=1e-11", partial(adelie, tol=1e-11), once=True),
    ),
    lasso_problem(
        "gamma path, 100k×100", partial(dense, 100_000, 100, "gamma", 1), 4, GLMNET, GLUM
    ),
    lasso_problem(
        "Tweedie path, 100k×100", partial(dense, 100_000, 100, "tweedie", 1), 4, GLMNET, GLUM
    ),
    lasso_problem(
        "multinomial path, 100k×100", partial(dense, 100_000, 100, "multinomial", 1), 4, GLMNET
    ),
]
