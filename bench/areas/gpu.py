"""Data that is already on a GPU, beside the same algorithms in plain PyTorch."""

import functools
from typing import NamedTuple

import numpy as np

from bench.cases import Entry, Problem, ours
from bench.data import shape_name
from bench.targets import Verdict, faster


class Shape(NamedTuple):
    """The data is made by whoever first asks, so that without PyTorch all are merely absent."""

    n: int
    p: int
    binary: bool


@functools.lru_cache(maxsize=1)
def tensors(shape: Shape):
    import torch

    if not torch.cuda.is_available():
        raise ModuleNotFoundError("no GPU")
    torch.manual_seed(0)
    options = {"device": "cuda", "dtype": torch.float64}
    X = torch.randn(shape.n, shape.p, **options)
    eta = 0.5 + X @ torch.randn(shape.p, **options) / shape.p**0.5
    if shape.binary:
        return X, (torch.rand(shape.n, **options) < eta.sigmoid()).double()
    return X, eta + torch.randn(shape.n, **options)


def finished(values):
    """Return the first values on the host, which waits for all of them."""
    import torch

    return torch.as_tensor(values[:1001]).cpu().numpy()


def plain_fit(X, y):
    import torch

    x_mean, y_mean = X.mean(0), y.mean()
    centred = X - x_mean
    lower = torch.linalg.cholesky(centred.T @ centred)
    slopes = torch.cholesky_solve((centred.T @ (y - y_mean))[:, None], lower)[:, 0]
    return torch.cat([(y_mean - x_mean @ slopes)[None], slopes]), centred, lower


def plain_lm(X, y):
    return plain_fit(X, y)[0]


def plain_cook(X, y):
    import torch

    (n, p), (coef, centred, lower) = X.shape, plain_fit(X, y)
    squares = (y - coef[0] - X @ coef[1:]).square_()
    leverage = (centred @ torch.linalg.inv(lower).T).square_().sum(1).add_(1 / n)
    return squares * leverage / (1 - leverage).square_() * ((n - p - 1) / (p + 1) / squares.sum())


def plain_logistic(X, y):
    import torch

    coef = X.new_zeros(X.shape[1] + 1)
    information = X.new_empty(len(coef), len(coef))
    while True:
        mean = (X @ coef[1:]).add_(coef[0]).sigmoid_()
        weights, errors = mean * (1 - mean), y - mean
        weighted = X * weights[:, None]
        information[0, 0], information[1:, 1:] = weights.sum(), weighted.T @ X
        information[0, 1:] = information[1:, 0] = weights @ X
        step = torch.linalg.solve(information, torch.cat([errors.sum()[None], errors @ X]))
        coef += step
        if step.abs().max() < 1e-5:  # Newton's next step would be under 1e-9
            return coef


def our_lm(X, y):
    import fastreg as fr

    fit = fr.lm(X, y)
    return fit.coef[: len(fit.stderr)].copy()


def our_cook(X, y):
    import fastreg as fr

    return fr.lm(X, y).influence().cooks_distance


def our_logistic(X, y):
    import fastreg as fr

    fit = fr.glm(X, y, family="binomial")
    return fit.coef[: len(fit.stderr)].copy()


def our_lasso(X, y):
    import fastreg as fr

    return fr.lasso(X, y, cv=10).select("1se").coef.copy()


def prepared(solve, order="C", dtype="float64"):
    def prepare(shape):
        X, y = tensors(shape)
        X = X.T.contiguous().T if order == "Fortran" else X
        X = X.float() if dtype == "float32" else X
        return lambda: finished(solve(X, y))

    return prepare


def under_ms(limit):
    def judge(standing):
        ms = 1000 * standing.result.seconds
        return Verdict(f"under {limit:g} ms", f"{ms:.2f} ms", ms < limit)

    return judge


def problem(task, n, p, solve, plain, *targets, binary=False, float32=False):
    entries = [ours(order, prepared(solve, order), *targets) for order in _ORDERS]
    entries += [ours("float32", prepared(solve, dtype="float32"))] * float32
    entries += [Entry("PyTorch", order, prepared(plain, order)) for order in _ORDERS if plain]
    return Problem(
        f"{task}, {shape_name(n, p)}",
        lambda scale: Shape(max(int(n * scale), 10 * p), p, binary),
        plain and (lambda shape: np.asarray(finished(plain(*tensors(shape))))),
        entries,
        seconds=0.3,
    )


_ORDERS = "C", "Fortran"
_TALL = (50_000_000, 10), (10_000_000, 100)
_OTHERS = (10_000, 10), (13_000_000, 37), (3_000_000, 230)
PROBLEMS = [
    problem("lm", *_TALL[0], our_lm, plain_lm, under_ms(2), float32=True),
    problem("lm", *_TALL[1], our_lm, plain_lm, under_ms(6), float32=True),
    problem("lm", 1_000_000, 1000, our_lm, plain_lm, under_ms(35)),
    *(problem("lm", *shape, our_lm, plain_lm) for shape in _OTHERS),
    *(problem("Cook's distance", *shape, our_cook, plain_cook, faster(3)) for shape in _TALL),
    *(problem("Cook's distance", *shape, our_cook, plain_cook) for shape in _OTHERS),
    *(
        problem("logistic", *shape, our_logistic, plain_logistic, faster(3), binary=True)
        for shape in _TALL
    ),
    *(problem("logistic", *shape, our_logistic, plain_logistic, binary=True) for shape in _OTHERS),
    *(problem("lasso with 10 folds", *shape, our_lasso, None) for shape in _TALL),
]
