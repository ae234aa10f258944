"""Slow, obvious least squares for well-conditioned columns of full rank."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.linalg import block_diag


class NaiveFit:
    def __init__(self, X, y, weights=None, intercept: bool = True):
        y = np.asarray(y, float)
        self.design = np.column_stack([*[np.ones(len(y))] * intercept, np.asarray(X, float)])
        self.weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
        self.root = np.sqrt(self.weights)
        self.solver = np.linalg.pinv(self.root[:, None] * self.design)
        self.coef = self.solver @ (self.root * y)
        self.fitted = self.design @ self.coef
        self.residuals = y - self.fitted
        self.nobs = np.count_nonzero(self.weights)
        self.df_resid = self.nobs - len(self.coef)
        self.deviance = self.weights @ self.residuals**2
        self.cov = self.solver @ self.solver.T * self.deviance / self.df_resid
        self.stderr = np.sqrt(self.cov.diagonal())
        centre = np.average(y, weights=self.weights) if intercept else 0
        self.r2 = 1 - self.deviance / (self.weights @ (y - centre) ** 2)

    def robust_cov(self, kind: str, cluster=None) -> np.ndarray:
        """Return the sandwich estimate from the whole hat matrix; all weights are positive."""
        labels = np.arange(self.nobs) if cluster is None else np.asarray(cluster)
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        annihilator = np.eye(self.nobs) - self.root[:, None] * self.design @ self.solver
        power = {"HC0": 0, "HC1": 0, "HC2": -0.5, "HC3": -1}[kind]
        errors = []
        for rows in groups:
            values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
            adjusted = vectors * values**power @ vectors.T @ (self.root * self.residuals)[rows]
            errors.append(np.outer(adjusted, adjusted))
        solver = self.solver[:, np.concatenate(groups)]
        n, g = self.nobs, len(groups)
        hc0 = 1 if cluster is None else g / (g - 1)
        factor = {"HC0": hc0, "HC1": g / (g - 1) * (n - 1) / self.df_resid}.get(kind, 1)
        return factor * solver @ block_diag(*errors) @ solver.T


def dummies(labels) -> np.ndarray:
    """Return treatment contrasts, with the first level in sorted order as the baseline."""
    return np.asarray(labels)[:, None] == np.unique(labels)[1:]


def assert_same_fit(fit, expected, rtol: float = 1e-9) -> None:
    """Compare with a `NaiveFit` or with another fit."""
    assert (fit.nobs, fit.df_resid) == (expected.nobs, expected.df_resid)
    assert_allclose(fit.coef, expected.coef, rtol, atol=rtol * np.nanmin(expected.stderr))
    assert_allclose(fit.stderr, expected.stderr, rtol)
    assert_allclose(fit.deviance, expected.deviance, rtol)
    assert_allclose(fit.r2, expected.r2, rtol, atol=1e-12)
