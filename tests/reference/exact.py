"""Least squares in rational arithmetic: the true answer for the floating-point inputs given."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np


class ExactFit(NamedTuple):
    coef: np.ndarray
    stderr: np.ndarray
    deviance: float


def _as_integers(column) -> tuple[np.ndarray, int]:
    """Return Python integers, and the denominator that they share."""
    ratios = [value.as_integer_ratio() for value in np.asarray(column).tolist()]
    common = max(denominator for _, denominator in ratios)
    return np.array([top * (common // bottom) for top, bottom in ratios], object), common


def exact_fit(X, y, weights=None, intercept: bool = True) -> ExactFit:
    """Fit columns of full rank."""
    ones = np.ones(len(y), int)
    columns = [_as_integers(column) for column in [*[ones] * intercept, *np.transpose(X), y]]
    w, w_unit = _as_integers(ones if weights is None else weights)
    weighted = [(w * values, w_unit * unit) for values, unit in columns]
    gram = np.array([[Fraction(a @ b, u * v) for b, v in columns] for a, u in weighted])
    p = len(gram) - 1
    for k in range(p):  # Sweeping leaves minus the inverse, the coefficients and the RSS.
        pivot, row = gram[k, k], gram[k].copy()
        gram -= np.outer(row, row) / pivot
        gram[k] = gram[:, k] = row / pivot
        gram[k, k] = -1 / pivot
    variances = -gram.diagonal()[:p] * gram[p, p] / int(np.count_nonzero(w) - p)
    return ExactFit(gram[p, :p].astype(float), np.sqrt(variances.astype(float)), float(gram[p, p]))
