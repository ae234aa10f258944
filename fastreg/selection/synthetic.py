"""Regression problems with a known answer."""

from __future__ import annotations

from numbers import Real
from typing import Any, Literal, Self, get_args

import numpy as np

from fastreg.arguments import check_choice, check_whole, explains_keywords
from fastreg.data.limits import memory_size, usable_cores
from fastreg.data.parts import Floats
from fastreg.passes.threads import on_threads

Family = Literal["gaussian", "binomial", "poisson", "negative_binomial", "gamma", "tweedie"]
_BLOCK_VALUES = 1 << 17  # a block of rows stays in cache, and has a random stream of its own
_SHAPE = 2.0  # of the gamma distributions


class Simulated(tuple[Any, Floats]):
    """The pair (X, y) that `make_regression` returns.

    Attributes:
        coef: The true coefficients, on the scale of the link: a zero intercept, then the slopes.
    """

    coef: Floats

    @classmethod
    def of(cls, X: Any, y: Floats, slopes: Floats) -> Self:
        pair = cls((X, y))
        pair.coef = np.append(0.0, slopes)
        return pair


@explains_keywords
def make_regression(
    n_rows: int = 1000,
    n_columns: int = 10,
    *,
    correlation: float = 0.0,
    condition: float | None = None,
    sparsity: float = 0.0,
    density: float = 1.0,
    signal: float = 1.0,
    family: Family = "gaussian",
    seed: int = 0,
) -> Simulated:
    """Draw normal predictors of unit variance, and a response of mean g⁻¹(Xβ).

    Args:
        n_rows, n_columns: The shape of X.
        correlation: That of every two columns, from 0 up to 1.
        condition: In place of that, the exact condition number of X. Its singular values fall
            geometrically, and its columns have unit variance on average.
        sparsity: The share of the true slopes that are zero. The others are normal.
        density: The share of X that is not zero. Below 1, X is a sparse CSR array.
        signal: The standard deviation of Xβ. Gaussian noise has 1.
        family: The link is the logit for "binomial", and the logarithm for the other non-Gaussian
            ones. The gamma's shape and the negative binomial's θ are 2, and Tweedie's power is 1.5.
        seed: Fixes the data, whatever the number of cores.
    """
    n, p = check_whole("n_rows", n_rows, 2), check_whole("n_columns", n_columns, 1)
    check_choice("family", family, get_args(Family))
    check_whole("seed", seed, 0)
    for name, value, is_allowed, allowed in (
        ("correlation", correlation, lambda v: 0 <= v < 1, "from 0 up to 1"),
        (
            "condition",
            1 if condition is None else condition,
            lambda v: 1 <= v <= 1e15,
            "from 1 to 1e15",
        ),
        ("sparsity", sparsity, lambda v: 0 <= v <= 1, "from 0 to 1"),
        ("density", density, lambda v: 0 < v <= 1, "above 0, and at most 1"),
        ("signal", signal, lambda v: 0 <= v < np.inf, "zero or more"),
    ):
        if not (isinstance(value, Real) and is_allowed(value)):
            raise ValueError(f"{name} must be {allowed}, not {value!r}.")
    if (correlation > 0) + (condition is not None) + (density < 1) > 1:
        raise ValueError("Use only one of correlation=, condition= and density=.")
    if condition is not None and (n <= p or (p == 1 and condition > 1)):
        raise ValueError("condition= needs several columns, and more rows than columns.")
    if (needed := 8 * n * (p * density + 1)) > memory_size():
        raise ValueError(f"This data would need {needed / 1e9:,.1f} GB; ask for less.")

    rng = np.random.default_rng([seed, 0])
    X = _dense(n, p, correlation, seed) if density == 1 else _sparse(n, p, density, rng)
    if condition is not None:
        X = _conditioned(X, condition, rng)
    slopes, n_true = np.zeros(p), max(round(p * (1 - sparsity)), int(sparsity < 1))
    slopes[rng.choice(p, n_true, replace=False)] = rng.standard_normal(n_true)
    linear = X @ slopes
    scale = signal / (linear.std() or 1.0)
    return Simulated.of(X, _response(family, linear * scale, rng), slopes * scale)


def _dense(n: int, p: int, correlation: float, seed: int) -> Floats:
    X, step = np.empty((n, p)), max(_BLOCK_VALUES // p, 1)

    def fill(start: int) -> None:
        rng = np.random.default_rng([seed, 1, start])
        block = rng.standard_normal(out=X[start : start + step])
        if correlation:
            block *= np.sqrt(1 - correlation)
            block += np.sqrt(correlation) * rng.standard_normal((len(block), 1))

    on_threads(fill, range(0, n, step), usable_cores())
    return X


def _sparse(n: int, p: int, density: float, rng: np.random.Generator) -> Any:
    from scipy import sparse

    places = np.sort(rng.choice(n * p, round(n * p * density), replace=False, shuffle=False))
    values = rng.standard_normal(len(places)) / np.sqrt(density)
    index = np.int32 if max(len(places), p) < 2**31 else np.int64  # scikit-learn needs the short
    starts = np.searchsorted(places, p * np.arange(n + 1)).astype(index)
    return sparse.csr_array((values, (places % p).astype(index), starts), shape=(n, p))


def _conditioned(X: Floats, condition: float, rng: np.random.Generator) -> Floats:
    """Return QSV′, where Q is an orthonormal basis of the centred X, and V is a random rotation."""
    n, p = X.shape
    sizes = np.geomspace(1, 1 / condition, p)
    sizes *= np.sqrt(n * p / (sizes @ sizes))
    rotation = np.linalg.qr(rng.standard_normal((p, p)))[0]
    return np.linalg.qr(X - X.mean(axis=0))[0] @ (sizes[:, None] * rotation)


def _response(family: str, linear: Floats, rng: np.random.Generator) -> Floats:
    if family == "gaussian":
        return linear + rng.standard_normal(len(linear))
    if family == "binomial":
        return (rng.logistic(size=len(linear)) < linear).astype(float)
    mean = np.exp(linear)
    if family == "tweedie":  # a Poisson number of exponential losses
        return rng.gamma(rng.poisson(2 * np.sqrt(mean)), np.sqrt(mean) / 2)
    if family != "poisson":
        mean = rng.gamma(_SHAPE, mean / _SHAPE)
    return mean if family == "gamma" else rng.poisson(mean).astype(float)
