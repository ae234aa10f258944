"""Checks of single rows: counts beside those that chance would give, and the worst by label."""

from __future__ import annotations

import math

import numpy as np

from fastreg.data.parts import Floats
from fastreg.diagnostics.checks.evidence import DISTANT, FAR, Evidence
from fastreg.diagnostics.checks.finding import ALPHA, Finding, by_chance, counted, p_is, verdict
from fastreg.diagnostics.fit_view import FitView
from fastreg.diagnostics.survey import N_WORST, Records

_CLEARLY_BEYOND = 1.25  # times Bonferroni's limit
_LARGEST_OUTLYING_SHARE = 0.01  # of the deviance
_APART = 8.0  # times the third largest residual, which even a lognormal or Pareto tail seldom gives
_OUTLIER_REMEDY = (
    "Check those rows for mistakes. If they are real, report the fit with and without."
)
# A remote row is no fault until it all but fixes its own fitted value, which hides any error.
_HIGH_LEVERAGE, _TIMES_MEAN_LEVERAGE = 0.9, 3


def _skewed_tails(view: FitView, rows: Records, others: Floats) -> Floats:
    """Return these rows' residuals as normal deviates of a gamma with the model's two moments.

    Each is judged by the dispersion of the `others`, as a multiple of the fit's.
    """
    from scipy import special

    shape = _shapes(view, rows) / others
    ratio = rows.response / rows.mean
    above, below = special.gammaincc(shape, shape * ratio), special.gammainc(shape, shape * ratio)
    if view.generalised is not None and not view.generalised.family.forbids(0.0):
        below = np.maximum(below, np.exp(-shape))  # counts and losses may well be zero
    tails = np.where(ratio > 1, above, below).clip(1e-300, 0.5)
    return -special.ndtri(tails) * np.sign(ratio - 1) / np.sqrt(1 - rows.leverage)


def _shapes(view: FitView, rows: Records) -> Floats:
    """Return each row's squared mean over its variance."""
    assert view.generalised is not None
    variance = view.generalised.family.variance(rows.mean)
    return rows.prior * (rows.mean / variance * rows.mean) / view.dispersion


def _skewed_outliers(evidence: Evidence) -> Finding:
    """Deviance residuals are far from normal here, and losses have whatever tail they have."""
    from scipy.special import stdtr

    view, rows, limit = evidence.view, evidence.extremes, evidence.outlier_limit
    total = evidence.scores.residual_powers[2]
    with np.errstate(all="ignore"):
        rest = np.maximum(total - rows.standard**2 * (1 - rows.leverage), 1e-12 * total)
        deviates = _skewed_tails(view, rows, others := rest / (view.df_resid - 1))
    if np.isnan(deviates).all():
        return Finding(None, ("Leaving out a row leaves no degree of freedom.",))
    sizes = np.nan_to_num(abs(deviates))
    place, worst = int(sizes.argmax()), float(sizes.max())
    pvalue = min(2 * view.nobs * stdtr(evidence.outlier_df, -worst), 1.0)
    lines = [
        f"Worst rows, as normal deviates of a gamma tail: {evidence.name_worst(deviates)}.",
        f"Bonferroni {p_is(pvalue)}; its limit is ±{limit:.3g}.",
    ]
    fails = worst > _CLEARLY_BEYOND * limit
    if fails and _shapes(view, evidence.sample).mean() < others[place] and len(sizes) >= N_WORST:
        # The tail of a very skewed response is known only from its other large values.
        pearson = np.nan_to_num(rows.standard)
        if deviates[place] < 0 or pearson[place] < _APART * np.sort(pearson)[-N_WORST]:
            lines.append("The response has a long tail, and no row stands apart from it.")
            return Finding(True, tuple(lines), "", pvalue, worst)
    return verdict(fails, lines, _OUTLIER_REMEDY, pvalue, worst)


def outliers(evidence: Evidence) -> Finding:
    from scipy.special import stdtr

    view, counts, rstudent = evidence.view, evidence.counts, evidence.extremes.rstudent
    family = view.generalised and view.generalised.family
    if family and family.tails and not family.fixed_dispersion:
        return _skewed_outliers(evidence)
    if view.generalised is not None:  # one step of deletion can use up all the deviance
        rstudent = np.where(np.isinf(rstudent), evidence.extremes.standard, rstudent)
    if np.isnan(rstudent).all():
        return Finding(None, ("Leaving out a row leaves no degree of freedom.",))
    n, worst, limit = view.n_judged, np.nanmax(abs(rstudent)), evidence.outlier_limit
    pvalue = min(2 * n * stdtr(evidence.outlier_df, -worst), 1.0)
    expected = ""
    if view.generalised is None:  # deviance residuals of counts are far from normal
        expected = f", {by_chance(2 * n * stdtr(evidence.outlier_df, -FAR))}"
    lines = [
        f"{counted(counts.far)} with a studentised residual beyond ±3{expected}.",
        f"Worst rows: {evidence.name_worst(rstudent)}.",
        f"Bonferroni {p_is(pvalue)}; {counted(counts.outlying)} beyond its limit of ±{limit:.3g}.",
    ]
    share = counts.outlying_squares * view.dispersion / view.deviance
    fails = worst > _CLEARLY_BEYOND * limit or share > _LARGEST_OUTLYING_SHARE
    cure = " fr.rlm withstands them." * (view.generalised is None)
    return verdict(fails, lines, _OUTLIER_REMEDY + cure, pvalue, worst)


def _chance_beyond(view: FitView, rows: Records, cooks_distance: float) -> Floats:
    """Return each row's chance, under the model, of at least this Cook's distance."""
    from scipy import special

    h, df, generalised = rows.leverage, view.df_resid, view.generalised
    chances: tuple[Floats, ...]
    counts = np.maximum(rows.prior, 1.0) if view.counts_rows else 1.0
    rows = rows._replace(prior=rows.prior / counts)
    with np.errstate(all="ignore"):
        standard_sq = np.where(h < 1, cooks_distance * view.rank * (1 - h) / h, np.inf)
        if generalised is None or (tails := generalised.family.tails) is None:
            chances = (special.betainc((df - 1) / 2, 0.5, 1 - standard_sq / df),)
        else:
            variance = view.dispersion * generalised.family.variance(rows.mean) / rows.prior
            distance = np.sqrt(standard_sq * (1 - h) * variance) * (1 - 1e-9)
            chances = tails(
                rows.mean, rows.prior, variance, rows.mean - distance, rows.mean + distance
            )
    return counts * np.nansum(chances, axis=0)  # a limit outside the range cannot be passed


def influence(evidence: Evidence) -> Finding:
    view, extremes, sample = evidence.view, evidence.extremes, evidence.sample
    if np.isnan(extremes.cooks_distance).all():
        return Finding(None, ("No row's Cook's distance is defined.",))
    n, place = view.n_judged, int(np.nanargmax(extremes.cooks_distance))
    worst = float(extremes.cooks_distance[place])
    per_sampled = view.nobs / len(sample.row)
    expected = per_sampled * _chance_beyond(view, sample, 4 / n).sum()
    others = _chance_beyond(view, sample, worst)[sample.row != extremes.row[place]]
    pvalue = min(per_sampled * others.sum() + _chance_beyond(view, extremes, worst)[place], 1.0)
    shift = math.sqrt(worst * view.rank)
    lines = [
        f"{counted(evidence.counts.influential)} with Cook's distance above 4/n, "
        f"{by_chance(expected)}.",
        f"Worst rows: {evidence.name_worst(extremes.cooks_distance)}; above 1 is large.",
        f"The worst moves the coefficients by {shift:.2g} standard errors, {p_is(pvalue)}.",
    ]
    remedy = "Refit without the worst row, and see whether your conclusions stand."
    fails = shift > 1 and pvalue < ALPHA
    if worst > 1 and not fails:
        lines.append("At such leverage chance could give that, but the estimates lean on the row.")
    return verdict(fails, lines, remedy, pvalue, shift)


def leverage(evidence: Evidence) -> Finding:
    view, counts, values = evidence.view, evidence.counts, evidence.extremes.leverage
    mean, lines = view.rank / view.n_judged, []
    limit = max(_HIGH_LEVERAGE, _TIMES_MEAN_LEVERAGE * mean)
    if view.generalised is None and view.design.intercept and view.rank > 1:
        lines.append(
            f"{counted(counts.distant)} with Mahalanobis p < 0.01, "
            f"{by_chance(DISTANT * view.nobs)} if the predictors were normal."
        )
    lines.append(
        f"Highest leverage: {evidence.name_worst(values)}; the mean is {mean:.2g} and the limit "
        f"{min(limit, 1):.2g}."
    )
    lines += [view.leverage_note] * bool(view.leverage_note)
    remedy = "Check those rows' predictors, and transform any with a long tail."
    if counts.alone:
        lines.append(f"Leverage is 1 in {counted(counts.alone)}, where no residual can be judged.")
        remedy = "A coefficient rests on a single row. Merge rare levels, or drop that term."
    remoteness = values
    if view.generalised is not None:  # a large count holds much information, and rightly
        weights = evidence.extremes.weight
        if view.counts_rows:
            weights = weights / np.maximum(evidence.extremes.prior, 1.0)
        heavy = np.maximum(weights * view.n_judged / view.total_weight, 1.0)
        remoteness = values / (values + (1 - values) * heavy)
    fails = remoteness.max() > limit or counts.alone > 0
    if values.max() > limit and not fails:
        lines.append("That comes of a large working weight, not of remote predictors.")
    return verdict(fails, lines, remedy, math.nan, values.max())
