"""Checks of what least squares assumes about its errors."""

from __future__ import annotations

import math
import re

import numpy as np

from fastreg.data.design import Design
from fastreg.diagnostics.checks.design_checks import single_columns, term_at
from fastreg.diagnostics.checks.evidence import Evidence
from fastreg.diagnostics.checks.finding import ALPHA, Finding, figure, p_is, verdict
from fastreg.diagnostics.fit_view import FitView
from fastreg.diagnostics.normality import ROYSTON_UP_TO, has_shape, moment_test, shapiro_wilk
from fastreg.diagnostics.score_tests import ORDER, TREND, Gain
from fastreg.diagnostics.serial import (
    LAGS,
    across_clusters,
    from_normal,
    lagged_residuals,
    serial_correlation,
)
from fastreg.diagnostics.vectors import present
from fastreg.formula.expressions import as_written

_LARGEST_MISSED_SHARE = 0.01  # of the residual or the explained sum of squares
_LARGEST_SKEWNESS, _LARGEST_KURTOSIS = 0.5, 1.0
_LARGEST_CORRELATION = 0.25  # of neighbours; a Durbin-Watson statistic of 1.5 or 2.5
_MOST_PARTED = 0.1  # the share of neighbours that long clusters may part, related or not
_LARGEST_VARIATION = 0.2  # of the variance among rows, relative to its mean
# From here on the design moves the Durbin-Watson statistic's mean by 0.01 at most.
_MANY_ROWS, _MANY_PER_COLUMN = 20_000, 200
_MOST_HELD = 2**24  # values of a stream that may be brought into memory


def needs_every_row(view: FitView) -> bool:
    """Say whether the rows are so few that the large-sample tests will not do."""
    rows = view.rows
    if rows.stream is not None and rows.n_rows * (rows.n_dense + rows.entries_per_row) > _MOST_HELD:
        return False
    return view.nobs <= max(_MANY_ROWS, _MANY_PER_COLUMN * view.n_columns)


def _strongest(gains: list[Gain], least_excess: float) -> tuple[Gain | None, float, float]:
    """Return the test that fails most clearly, if any, Bonferroni's p, and the largest excess."""
    failed = [
        gain
        for gain in gains
        if gain.test.pvalue * len(gains) < ALPHA and gain.excess > least_excess
    ]
    pvalue = min(min(gain.test.pvalue for gain in gains) * len(gains), 1.0)
    largest = max(0.0, *(gain.excess for gain in gains))
    return max(failed, key=lambda gain: gain.excess, default=None), pvalue, largest


def _written(design: Design, label: str) -> str:
    """Spell a term or the response as a formula must. An interaction has no such spelling."""
    if label.isidentifier():
        return label
    if not (formula := design.formula):
        return as_written(label)
    variables = (formula.response, *(each for term in formula.terms for each in term.variables))
    return next((str(variable) for variable in variables if variable.label == label), "")


def _log_advice(evidence: Evidence) -> str:
    """Suggest a logarithm where there is one: rounding must not pass for a positive value."""
    view = evidence.view
    response = view.design.response
    is_positive = evidence.extremes.response.min() > 1e-9 * abs(evidence.extremes.residual).max()
    if view.generalised is not None or not is_positive or re.match("log(?![a-z])", response):
        return ""
    return f"log({_written(view.design, response)})"


def linearity(evidence: Evidence) -> Finding:
    view, scores = evidence.view, evidence.scores
    reset, lines = scores.reset(), []
    gains = [reset] if reset.test.df else []
    if gains:
        name = "RESET" if view.generalised is None else "Powers of the linear predictor:"
        lines.append(f"{name} F = {figure(reset.test.statistic)}, {p_is(reset.test.pvalue)}.")
    square, term = None, ""
    found = scores.curvature(view.spread.positions[single_columns(view)])
    if found and found[1].test.df:
        square, term = found[1], term_at(view, found[0])
        gains.append(square)
        lines.append(f"The most curved column is {term}, adjusted {p_is(square.test.pvalue)}.")
    if not gains:
        return Finding(True if view.df_resid > 2 else None, (reset.test.note,))
    total, explained = scores.residual_powers[2], view.explained / view.dispersion
    # Against a weak signal, even a small share of the noise distorts the picture.
    base, of = (explained, "explained") if 0 < explained < total else (total, "residual")
    failed, pvalue, excess = _strongest(gains, _LARGEST_MISSED_SHARE * base)
    lines.append(f"A curve would add {excess / base:.1%} of the {of} variation (limit 1%).")
    remedy = "Add interactions or squared terms."
    if square and failed and square.test.pvalue < ALPHA and square.excess > failed.excess / 2:
        if written := _written(view.design, term):
            remedy = f"Add a squared term, I({written}^2), or transform {term}."
    elif view.generalised is not None:
        remedy = f"Try another link than {view.generalised.family.link}, or add interactions."
    if (logged := _log_advice(evidence)) and scores.variance_grows:
        remedy += f" Modelling {logged} may also straighten it."
    return verdict(failed is not None, lines, remedy, pvalue, excess / base, _LARGEST_MISSED_SHARE)


def normality(evidence: Evidence) -> Finding:
    view, powers = evidence.view, evidence.scores.residual_powers
    if view.df_resid < 3 or not has_shape(powers):
        return Finding(None, ("There are too few distinct residuals to judge.",))
    test, skewness, kurtosis = moment_test(powers)
    name = f"Jarque-Bera {figure(test.statistic)}"
    if view.nobs <= ROYSTON_UP_TO and view.rows.stream is None:
        test = shapiro_wilk(present(view.residuals()))
        name = f"Shapiro-Wilk W = {test.statistic:.3f}"
    lines = [
        f"{name}, {p_is(test.pvalue)}.",
        f"Skewness {skewness:.2f} (limit ±0.5), excess kurtosis {kurtosis:.2f} (limit ±1).",
    ]
    effect = max(abs(skewness) / _LARGEST_SKEWNESS, abs(kurtosis) / _LARGEST_KURTOSIS)
    remedy = "Look for outliers and missing predictors. fr.rlm and fr.rq withstand heavy tails."
    if skewness > _LARGEST_SKEWNESS:
        logged = _log_advice(evidence)
        remedy = f"Model {logged}." if logged else "Transform the response to shorten its tail."
    if view.df_resid >= 200:
        remedy += " With this many rows the coefficients' tests hold; prediction intervals do not."
    return verdict(test.pvalue < ALPHA and effect > 1, lines, remedy, test.pvalue, effect, 1)


def _clusters_allow(evidence: Evidence) -> tuple[bool, str]:
    """Say whether the neighbours that are related share a cluster."""
    whole = evidence.whole
    if whole.cluster is None:
        return False, "The clusters were not kept; call robust() again to see if they allow for it."
    count, correlation = across_clusters(whole, evidence.order)
    is_related = (
        abs(correlation) > _LARGEST_CORRELATION and count * correlation**2 > 6.6
    )  # p < 0.01
    if count < _MOST_PARTED * whole.nobs or not (is_related or count > 0.75 * whole.nobs):
        return True, "The clustered errors allow for this: related neighbours share a cluster."
    return False, (
        f"The clustered errors do not allow for this: {count / (whole.nobs - 1):.0%} of neighbours "
        "are in different clusters."
    )


def independence(evidence: Evidence) -> Finding:
    view, order = evidence.view, evidence.order
    if view.df_resid < 2:
        return Finding(None, ("The test needs two residual degrees of freedom.",))
    if view.absorbed is not None and view.rows.stream is not None:
        return Finding(None, ("With absorbed effects, the test needs the rows in memory.",))
    if is_large := order is None and view.absorbed is None and not needs_every_row(view):
        statistic = evidence.counts.steps / evidence.scores.residual_powers[2]
        serial = from_normal(statistic, 2.0, 4 / view.nobs, "large-sample")
    else:
        serial = serial_correlation(view, view.ordered(None) if order is None else order)
    pvalue, low = min(2 * serial.lower, 2 * serial.upper, 1.0), serial.centre - 0.5
    lines = [
        f"Durbin-Watson {serial.statistic:.2f} (limits {low:.2g} to {low + 1:.2g}) in "
        f"{'row' if order is None else 'the given'} order, two-sided {p_is(pvalue)}."
    ]
    effect = (serial.centre - serial.statistic) / 2
    fails = pvalue < ALPHA and abs(effect) > _LARGEST_CORRELATION
    # A lagged response hides correlation from Durbin and Watson, but leaves a trace of it.
    trace = np.hypot.reduce(evidence.counts.lagged) / evidence.scores.residual_powers[2]
    can_lag = view.df_resid > 2 * LAGS and view.absorbed is None
    if can_lag and (not is_large or trace > _LARGEST_CORRELATION / 10):
        r2, lags_pvalue = lagged_residuals(view, order)
        correlation = math.sqrt(max(r2, 0.0))
        lines.append(
            f"Breusch-Godfrey: {LAGS} lags have a correlation of {correlation:.2f} with the "
            f"residuals (limit 0.25), {p_is(lags_pvalue)}."
        )
        if not fails and lags_pvalue < ALPHA / 2 and correlation > _LARGEST_CORRELATION:
            fails, pvalue, effect = True, lags_pvalue, correlation
    if fails and view.robust.startswith("HAC"):
        lines.append(f"The robust errors ({view.robust}) allow for this, as far as their lags go.")
        return Finding(True, tuple(lines), "", pvalue, effect)
    if fails and "cluster" in view.robust:
        is_allowed, line = _clusters_allow(evidence)
        lines.append(line)
        if is_allowed:
            return Finding(True, tuple(lines), "", pvalue, effect)
    remedy = (
        "Neighbouring rows have related errors. Add a trend, a lag or the group that they share, "
        "or use fit.robust('HAC') or fit.robust('HC1', cluster=...)."
    )
    return verdict(fails, lines, remedy, pvalue, effect, _LARGEST_CORRELATION)


def equal_variance(evidence: Evidence) -> Finding:
    view, scores = evidence.view, evidence.scores
    overall = scores.breusch_pagan()
    columns = view.spread.positions[single_columns(view)]
    position, along = scores.variance_along(np.r_[TREND, ORDER, columns])
    gains = [gain for gain in (overall, along) if gain.test.df]
    if not gains:
        return Finding(None, (along.test.note,))
    n, _, squares, *_ = scores.residual_powers
    unit = squares**2 / n  # the excess at which the variance's spread equals its mean
    failed, pvalue, excess = _strongest(gains, _LARGEST_VARIATION**2 * unit)
    effect, lines = math.sqrt(excess / unit), []
    if overall.test.df:
        statistic, df = figure(overall.test.statistic), overall.test.df
        lines.append(f"Breusch-Pagan {statistic} on {df} df, {p_is(overall.test.pvalue)}.")
    if along.test.df:
        names = {TREND: "the fitted values", ORDER: "row order"}
        name = names.get(position) or term_at(view, position)
        lines.append(f"It changes most with {name}, adjusted {p_is(along.test.pvalue)}.")
    lines.append(f"The variance differs among rows by {effect:.0%} of its mean (limit 20%).")
    if failed and view.robust:
        lines.append(f"The robust errors ({view.robust}) allow for this.")
        return Finding(True, tuple(lines), "", pvalue, effect)
    logged = _log_advice(evidence) if scores.variance_grows else ""
    remedy = f"Use robust errors, fit.robust(), or {f'model {logged}' if logged else 'weights'}."
    return verdict(failed is not None, lines, remedy, pvalue, effect, _LARGEST_VARIATION)
