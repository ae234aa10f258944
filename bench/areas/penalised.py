"""Lasso and ridge paths, everyone on the same 100 λ and the same folds.

Columns have unit variance already, so nobody standardises. A path's error is the most by which its
objective exceeds the trusted one at any λ, relative to it. With cross-validation it is the largest
relative difference in held-out error.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.cases import Entry, Problem, ours
from bench.data import fold_grams, fortran, named_columns, row_blocks, shape_name
from bench.external import RSession
from bench.targets import faster, within
from fastreg import make_regression

N_LAMBDAS, N_FOLDS = 100, 10


class Task(NamedTuple):
    X: Any
    y: np.ndarray
    lambdas: np.ndarray
    folds: np.ndarray


def generated(n: int, p: int, n_true: int, **options) -> Task:
    """Return data with a signal-to-noise ratio of 3, glmnet's grid and shuffled folds."""
    X, y = make_regression(n, p, sparsity=max(1 - n_true / p, 0), signal=np.sqrt(3), **options)
    largest = abs((y - y.mean()) @ X).max() / n
    lambdas = largest * np.geomspace(1, 1e-4 if n > p else 1e-2, N_LAMBDAS)
    return Task(X, y, lambdas, np.random.default_rng(0).permutation(n) % N_FOLDS)


def dense_task(n: int, p: int, correlation: float, n_true: int, scale: float) -> Task:
    """Every two columns have the same correlation, as in the glmnet paper's timings."""
    return generated(max(round(n * scale), min(n, 500)), p, n_true, correlation=correlation)


def sparse_task(n: int, p: int, density: float, n_true: int, scale: float) -> Task:
    from scipy import sparse

    task = generated(round(n * scale), p, n_true, density=density)
    return task._replace(X=sparse.csc_matrix(task.X))


def objectives(task: Task, slopes: np.ndarray) -> np.ndarray:
    slopes = slopes.reshape(-1, task.X.shape[1])
    variances = [
        (task.y[:, None] - task.X @ some.T).var(axis=0) for some in np.array_split(slopes, 10)
    ]
    return np.concatenate(variances) / 2 + task.lambdas[: len(slopes)] * abs(slopes).sum(axis=1)


def trusted_objectives(task: Task) -> np.ndarray:
    """Solve tightly, and check the optimality conditions without fastreg."""
    slopes = our_path(task, tol=1e-9)()
    for lam, line in zip(task.lambdas[::9], slopes[::9], strict=True):
        residuals = task.y - task.X @ line
        scores = (residuals - residuals.mean()) @ task.X / (len(residuals) * lam)
        assert np.where(line, abs(scores - np.sign(line)), abs(scores) - 1).max() < 1e-7
    return objectives(task, slopes)


def excess(task: Task, answer: np.ndarray, trusted: np.ndarray) -> float:
    if answer.ndim == 1:  # R sends the places and values of its sparse matrix
        places, values = answer.reshape(2, -1)
        answer = np.zeros(N_LAMBDAS * task.X.shape[1])
        answer[places.astype(int)] = values
    return float(max((objectives(task, answer) / trusted - 1).max(), 0.0))


# Contestants


def pandas_frame(X):
    import pandas as pd

    return pd.DataFrame(named_columns(X))


def our_path(task, layout=lambda X: X, **options):
    import fastreg as fr

    X, options = layout(task.X), {"lambdas": task.lambdas, "standardize": False} | options
    return lambda: fr.lasso(X, task.y, **options).coefs[:, 1:]


def our_cv(task, method="lasso", cv=None, **options):
    import fastreg as fr

    options |= {"lambdas": task.lambdas, "standardize": False, "cv": cv or task.folds}
    return lambda: getattr(fr, method)(task.X, task.y, **options).cv["mean"]


def by_column(X):
    return fortran(X) if isinstance(X, np.ndarray) and not X.flags.f_contiguous else X


def centring_path(task, path, **options):
    """For solvers without an intercept. They centre a sparse matrix themselves, given its means."""
    X = by_column(task.X)

    def run():
        means, y = np.asarray(X.mean(axis=0)).ravel(), task.y - task.y.mean()
        if isinstance(X, np.ndarray):
            return path(X - means, y, alphas=task.lambdas, **options)[1].T
        offsets = {"X_offset": means, "X_scale": np.ones(len(means))}
        return path(X, y, alphas=task.lambdas, **offsets, **options)[1].T

    return run


def sklearn_path(task):
    from sklearn.linear_model import lasso_path

    return centring_path(task, lasso_path, copy_X=False)


def celer_path(task):
    import celer

    return centring_path(task, partial(celer.celer_path, pb="lasso"), tol=1e-4)


def sklearn_cv(task):
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    model = LassoCV(alphas=task.lambdas, cv=PredefinedSplit(task.folds), n_jobs=-1)
    X = by_column(task.X)
    return lambda: model.fit(X, task.y).mse_path_.mean(axis=1)


def sklearn_ridge(task):
    from sklearn.linear_model import RidgeCV

    model = RidgeCV(alphas=task.lambdas * (len(task.y) - 1))
    return lambda: -model.fit(task.X, task.y).best_score_


def glmnet(task, cv=False):
    n, p = task.X.shape
    arrays, setup = {"X": task.X}, ""
    if not isinstance(task.X, np.ndarray):
        arrays = {"i": task.X.indices, "p": task.X.indptr, "x": task.X.data}
        setup = f"X <- sparseMatrix(i + 1, p = p, x = x, dims = c({n}, {p}))"
    arguments = "X, y, lambda = lambdas, standardize = FALSE"
    expression = (
        f"cv.glmnet({arguments}, foldid = folds + 1)$cvm"
        if cv
        else f"b <- glmnet({arguments})$beta; c(b@i + {p} * rep(0:99, diff(b@p)), b@x)"
    )
    arrays |= {"y": task.y, "lambdas": task.lambdas, "folds": task.folds}
    return RSession(expression, setup=setup, packages=["glmnet"], **arrays)


def adelie_path(task, covariance=False):
    import os

    import adelie

    X, threads = by_column(task.X), len(os.sched_getaffinity(0))
    options = {"lmda_path": task.lambdas, "early_exit": False, "progress_bar": False}

    def from_products():
        means = X.mean(axis=0)
        gram = np.asfortranarray(X.T @ X / len(X) - np.outer(means, means))
        return adelie.gaussian_cov(gram, (task.y - task.y.mean()) @ X / len(X), **options)

    def from_columns():
        kind = adelie.matrix.dense if isinstance(X, np.ndarray) else adelie.matrix.sparse
        matrix = kind(X, method="naive", n_threads=threads)
        return adelie.grpnet(matrix, adelie.glm.gaussian(task.y), n_threads=threads, **options)

    return lambda: (from_products if covariance else from_columns)().betas.toarray()


def adelie_cv(task):
    """Its own cross-validation cannot be given a grid or folds."""
    is_tall = task.X.shape[0] > task.X.shape[1]
    X = by_column(task.X)

    def run():
        total = 0.0
        for test in task.folds == np.arange(N_FOLDS)[:, None]:
            train = task._replace(X=X.T.compress(~test, axis=1).T, y=task.y[~test])
            slopes = adelie_path(train, is_tall)()
            errors = (task.y[test] - train.y.mean())[:, None] - X[test] @ slopes.T
            total += ((errors + slopes @ train.X.mean(axis=0)) ** 2).sum(axis=0)
        adelie_path(task._replace(X=X), is_tall)()
        return total / len(X)

    return run


def on_fold_grams(task, solve):
    """Do as an expert would: one Gram matrix for each fold, whose sums serve every fit and score.

    `solve` takes the covariances of X and of X with y, and gives a line of slopes for each λ.
    """

    def residual_lines(gram):
        means = gram[0, 1:] / gram[0, 0]
        cov = gram[1:, 1:] / gram[0, 0] - np.outer(means, means)
        slopes = solve(np.asfortranarray(cov[:-1, :-1]), cov[:-1, -1].copy())
        return np.c_[means[-1] - slopes @ means[:-1], slopes, -np.ones(len(slopes))]

    def run():
        grams = fold_grams(task.X, task.y, task.folds)
        lines = [residual_lines(sum(grams) - test) for test in [*grams, 0]]
        sums = (((own @ test) * own).sum(axis=1) for own, test in zip(lines, grams, strict=False))
        return sum(sums) / len(task.y)

    return run


def adelie_on_grams(task):
    import adelie

    options = {"lmda_path": task.lambdas, "early_exit": False, "progress_bar": False}
    return on_fold_grams(task, lambda *cov: adelie.gaussian_cov(*cov, **options).betas.toarray())


def numpy_ridge(task):
    def solve(cov, scores):
        values, vectors = np.linalg.eigh(cov)
        return (scores @ vectors / (values + task.lambdas[:, None])) @ vectors.T

    run = on_fold_grams(task, solve)
    return lambda: run().min()


def numpy_left_out(task):
    def run():
        n, means, y = len(task.y), task.X.mean(axis=0), task.y - task.y.mean()
        values, vectors = np.linalg.eigh(task.X.T @ task.X - n * np.outer(means, means))
        shrunk = 1 / (values[:, None] + (n - 1) * task.lambdas)
        slopes, total = (y @ task.X @ vectors)[:, None] * shrunk, 0.0
        for rows in row_blocks(task.X):
            turned = (task.X[rows] - means) @ vectors
            errors = (y[rows, None] - turned @ slopes) / (1 - 1 / n - turned**2 @ shrunk)
            total += np.einsum("ij,ij->j", errors, errors)
        return total.min() / n

    return run


in_adelies_python = partial(Entry, python_variable="FASTREG_ADELIE_PYTHON")
adelie_entry = partial(in_adelies_python, "adelie")


def peers(n: int, p: int, *, all_of_them: bool = True) -> list[Entry]:
    """The usual leaders, and perhaps also those that can take a minute."""
    slow = n > p > 1000
    entries = [Entry("glmnet", "default", glmnet, once=n * p > 1e6)]
    if n > p and (all_of_them or not slow):
        entries.append(Entry("scikit-learn", "lasso_path", sklearn_path, once=slow))
        entries.append(
            adelie_entry("gaussian_cov", partial(adelie_path, covariance=True), once=slow)
        )
    if n < p or (slow and all_of_them):
        entries.append(adelie_entry("grpnet", adelie_path, once=slow))
    if n < p and all_of_them:
        entries.append(Entry("celer", "celer_path", celer_path, once=True))
    return entries


# Problems


def path_problem(name, make, entries) -> Problem:
    return Problem(f"path, {name}", make, trusted_objectives, entries, error=excess)


def held_out_error(task: Task, answer: np.ndarray, trusted: np.ndarray) -> float:
    return float(abs(answer / trusted - 1).max())


def dense_problems(n: int, p: int, target: float, cv_target: float | None = None):
    shape, make = shape_name(n, p), partial(dense_task, n, p, 0.5, 20)
    rivals = peers(n, p)
    goal = [faster(target)] if target else []
    layouts = [ours("Fortran", partial(our_path, layout=fortran), *goal)]
    layouts.append(ours("pandas", partial(our_path, layout=pandas_frame)))
    yield path_problem(shape, make, [ours("C", our_path, *goal), *layouts, *rivals])
    if cv_target:
        goals = [faster(cv_target, "glmnet", "scikit-learn", "adelie", called="the libraries")]
        entries = [Entry("glmnet", "cv.glmnet", partial(glmnet, cv=True), once=True)]
        if n > p:
            goals.append(within(2, f"path, {shape}, C", called="the path alone"))
            entries.append(Entry("scikit-learn", "LassoCV", sklearn_cv, once=True))
            entries.append(in_adelies_python("adelie on shared Grams", "", adelie_on_grams))
        entries.append(adelie_entry("a loop over the folds", adelie_cv, once=True))
        entries.append(ours("C", our_cv, *goals))
        yield Problem(f"10-fold CV, {shape}", make, trusted_cv, entries, error=held_out_error)
    if target:
        for label, correlation, n_true in VARIATIONS:
            make = partial(dense_task, n, p, correlation, n_true)
            entries = [ours("C", our_path), *peers(n, p, all_of_them=n > p and not correlation)]
            yield path_problem(f"{shape}, {label}", make, entries)


def trusted_cv(task: Task) -> np.ndarray:
    """Refit without each fold."""
    import fastreg as fr

    total = 0.0
    for test in task.folds == np.arange(N_FOLDS)[:, None]:
        options = {"lambdas": task.lambdas, "standardize": False, "weights": ~test}
        predictions = fr.lasso(task.X, task.y, **options).predict(task.X[test])
        total += ((predictions - task.y[test, None]) ** 2).sum(axis=0)
    return total / len(task.y)


def our_ridge(task, cv):
    run = our_cv(task, "ridge", cv)
    return lambda: run().min()


VARIATIONS = [
    ("correlation 0", 0.0, 20),
    ("correlation 0.95", 0.95, 20),
    ("dense truth", 0.5, 10**6),
]
PROBLEMS = [
    *dense_problems(500_000, 100, 2.5, 50),
    Problem(
        "ridge with 10-fold CV, 500k×100",
        partial(dense_task, 500_000, 100, 0.5, 20),
        lambda task: np.array(numpy_ridge(task)()),
        [
            ours("C", partial(our_ridge, cv=None), faster(3)),
            Entry("NumPy on shared Grams", "", numpy_ridge),
        ],
    ),
    Problem(
        "ridge leaving one out, 500k×100",
        partial(dense_task, 500_000, 100, 0.5, 20),
        lambda task: np.array(numpy_left_out(task)()),
        [
            ours("C", partial(our_ridge, cv="loo"), faster(20, "scikit-learn"), faster(3)),
            Entry("NumPy", "eigenvectors of the Gram", numpy_left_out),
            Entry("scikit-learn", "RidgeCV", sklearn_ridge, once=True),
        ],
    ),
    *dense_problems(500, 20_000, 2, 4),
    *dense_problems(5000, 2000, 2),
    path_problem(
        "sparse 20k×50,000",
        partial(sparse_task, 20_000, 50_000, 1e-3, 200),
        [ours("CSC", our_path, faster(2)), *peers(20_000, 50_000)],
    ),
    *dense_problems(500, 13, 0),
]
