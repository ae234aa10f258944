"""Designs that are hard to fit, and designs whose last column is derived from the others."""

import numpy as np


def respond(rng, X, noise=0.1):
    """Return a response to which every column contributes alike."""
    scaled = (X - X.mean(axis=0)) / X.std(axis=0)
    return 3 + scaled @ np.arange(1.0, X.shape[1] + 1) + noise * rng.standard_normal(len(X))


def polynomial(rng, n):
    X = rng.uniform(2, 5, (n, 1)) ** np.arange(1, 8)
    return X, respond(rng, X), None


def trending_economy(rng, n):
    year = np.linspace(1950, 1970, n)[:, None]
    X = np.c_[year, year * [50, 2e4, 1e3] + rng.standard_normal((n, 3)) * [0.1, 30, 0.5]]
    return X, respond(rng, X), None


def nearly_equal_columns(rng, n):
    X = rng.standard_normal((n, 1)) + 1e-7 * rng.standard_normal((n, 3))
    return X, respond(rng, X, noise=1e-6), None


def timestamps(rng, n):
    X = [1.7e9, 1.7e12] + rng.uniform(0, 100, (n, 2)) * [1, 1e3]
    return X, respond(rng, X), None


def distant_response(rng, n):
    X = rng.standard_normal((n, 2))
    return X, 1e11 + respond(rng, X), None


def mixed_units(rng, n):
    X = rng.standard_normal((n, 3)) * [1e-40, 1, 1e40]
    return X, respond(rng, X), None


def sorted_rows(rng, n):
    X = np.c_[np.sort(rng.lognormal(0, 3, n))[::-1], np.arange(n) >= n - 3]
    return X, respond(rng, X), None


def outliers_first(rng, n):
    X = rng.standard_normal((n, 2))
    X[0, 0], X[1, 1] = 1e9, -1e8
    return X, 3 + X @ [1, 2] + rng.standard_normal(n), None


def weightless_rows_first(rng, n, weight=0.0):
    X, weights = rng.standard_normal((n, 2)), rng.uniform(0.5, 2, n)
    y, first = respond(rng, X), slice(n // 3)
    X[first] += 1e10
    y[first] -= 1e10
    weights[first] = weight
    return X, y, weights


def light_rows_first(rng, n):
    return weightless_rows_first(rng, n, weight=1e-24)


def spread_weights(rng, n):
    X = rng.standard_normal((n, 3))
    return X, respond(rng, X), 10 ** rng.uniform(-8, 8, n)


def nearly_perfect(rng, n):
    X = rng.standard_normal((n, 3))
    return X, respond(rng, X, noise=1e-9), None


def single_precision(rng, n):
    X = (1000 + rng.standard_normal((n, 3))).astype(np.float32)
    return X, respond(rng, X.astype(float)).astype(np.float32), None


def cents(rng, n):
    income = rng.uniform(3e6, 4e6, n).round(2)
    spending = (income - rng.uniform(0, 900, n)).round(2)
    return np.c_[income, spending, (income - spending).round(2)]


def durations(rng, n):
    start, length = 1_700_000_000 + rng.integers(0, 10**6, n), rng.integers(1, 600, n)
    return np.c_[start, start + length, length]


def single_precision_total(rng, n):
    parts = rng.uniform(1, 100, (n, 2)).astype(np.float32)
    return np.c_[parts, parts[:, 0] + parts[:, 1]]


def converted_units(rng, n):
    X = rng.normal(15, 8, (n, 2))
    return np.c_[X, X[:, 0] * 1.8 + 32]


def shares_of_a_whole(rng, n):
    return rng.dirichlet([2, 3, 4], n)


def dummy_trap(rng, n):
    return np.eye(3)[rng.permutation(n) % 3]


def constant(rng, n):
    return np.c_[rng.standard_normal((n, 2)), np.full(n, 0.3)]


def zeros(rng, n):
    return np.c_[rng.standard_normal((n, 2)), np.zeros(n)]


HARD = [
    polynomial,
    trending_economy,
    nearly_equal_columns,
    timestamps,
    distant_response,
    mixed_units,
    sorted_rows,
    outliers_first,
    weightless_rows_first,
    light_rows_first,
    spread_weights,
    nearly_perfect,
    single_precision,
]
DERIVED = [
    cents,
    durations,
    converted_units,
    shares_of_a_whole,
    dummy_trap,
    constant,
    zeros,
]
