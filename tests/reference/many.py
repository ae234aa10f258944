"""Comparing one of many fits with `lm` on its rows alone."""

import warnings

from numpy.testing import assert_allclose

import fastreg as fr


def quietly(function, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=fr.RankWarning):
        return function(*arguments, **options)


def assert_refit(fits, place, X, y, weights, rows, rtol=1e-9):
    own = None if weights is None else weights[rows]
    fit = quietly(fr.lm, X[rows], y[rows], weights=own, intercept=fits.intercept, missing="drop")
    assert (fits.nobs[place], fits.rank[place]) == (fit.nobs, fit.rank)
    assert_allclose(fits.coef[place], fit.coef, rtol=rtol, atol=1e-13)
    for name in "stderr", "sigma", "r2", "adj_r2":
        assert_allclose(getattr(fits, name)[place], getattr(fit, name), rtol=1e-7, atol=1e-12)
