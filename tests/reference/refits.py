"""Selection and validation the slow, obvious way: a new fit for every model and every fold."""

import warnings
from itertools import combinations

import numpy as np

import fastreg as fr


def quiet_lm(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fr.RankWarning)
        return fr.lm(*arguments, **options)


def quiet_predict(fit, X):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fr.RankWarning)
        return fit.predict(X)


def awkward_designs() -> dict:
    """Return (X, y, the relative error that rounding the inputs alone would cause) by name."""
    rng = np.random.default_rng(5)
    X, noise, t = rng.standard_normal((120, 7)), rng.standard_normal(120), rng.random(120)
    y = X @ [1, 0, -0.5, 0, 0.2, 0, 0.1] + noise
    twins = X.copy()
    twins[:, 1] = X[:, 0] + 1e-7 * X[:, 4] + 1e-8 * X[:, 1]
    revenue = rng.uniform(1e6, 2e6, 120).round(2)
    cost = (revenue - rng.uniform(0, 500, 120)).round(2)
    derived = np.c_[revenue, cost, (revenue - cost).round(2), X[:, :3]]
    dummies = np.eye(3)[np.arange(120) % 3]
    return {
        "plain": (X, y, 1e-11),
        "correlated": (X + 3 * rng.standard_normal((120, 1)), y, 1e-11),
        "twins": (twins, y, 1e-7),
        "powers": ((3 + t[:, None]) ** np.arange(1, 8), np.sin(6 * t) + noise / 10, 1e-5),
        "scales": (X * 10.0 ** np.arange(-60, 61, 20) + [0, 0, 0, 1.7e9, 0, 0, 0], y, 1e-10),
        "nearly_perfect": (X, y - noise + 1e-7 * noise, 1e-7),
        "derived": (derived, derived[:, 2] / 100 + y, 1e-9),
        "dummy_trap": (np.c_[dummies, X[:, :3], np.ones(120)], y + 2 * dummies[:, 2], 1e-11),
    }


def subset_rss(X, y, columns, **options) -> float:
    fit = quiet_lm(X[:, sorted(columns)], y, **options)
    return fit.deviance if fit.rank == len(fit.coef) else np.inf


def best_subsets(X, y, method, **options) -> dict:
    """Return the residual sum of squares and the columns for each size that has a model."""
    everything = range(X.shape[1])

    def best_of(models):
        return min((subset_rss(X, y, model, **options), sorted(model)) for model in models)

    found = {}
    if method == "backward":
        columns = np.flatnonzero(~np.isnan(quiet_lm(X, y, **options).coef[-X.shape[1] :])).tolist()
        for size in range(len(columns), 0, -1):
            found[size] = _, columns = best_of(combinations(columns, size))
        return dict(sorted(found.items()))
    columns = []
    for size in range(1, X.shape[1] + 1):
        grown = ([*columns, j] for j in everything if j not in columns)
        found[size] = _, columns = best_of(
            grown if method == "forward" else combinations(everything, size)
        )
    return {size: model for size, model in found.items() if np.isfinite(model[0])}


def out_of_fold(fit_to, X, y, folds):
    """Predict each fold by `fit_to(X, y, rows)`, given the other folds' rows."""
    predictions = np.full(len(y), np.nan)
    for fold in np.unique(folds):
        rows = folds != fold
        predictions[~rows] = quiet_predict(fit_to(X[rows], y[rows], rows), X[~rows])
    return predictions
