"""Checks that only a generalised linear model needs."""

from __future__ import annotations

import math

import numpy as np

from fastreg.data.parts import Floats
from fastreg.diagnostics.checks.evidence import Evidence
from fastreg.diagnostics.checks.finding import ALPHA, Finding, figure, p_is, verdict
from fastreg.diagnostics.fit_view import Block, Generalised

_LARGEST_DISPERSION = 1.25  # standard errors are then 12% too small
_LARGEST_MISCALIBRATION = 0.05
_MOST_GROUPS, _FEWEST_EXPECTED = 10, 5.0


def separation(generalised: Generalised) -> Finding:
    if generalised.separated:
        evidence = (
            f"{', '.join(generalised.separated)} can predict some responses perfectly, so no "
            "finite estimate exists."
        )
        remedy = f"Merge or drop the levels or terms concerned, or {generalised.remedy}."
        return Finding(False, (evidence,), remedy)
    if not generalised.converged:
        evidence = "The fit did not converge to a point inside the family's range."
        return Finding(False, (evidence,), "Try the family's default link.")
    return Finding(True, ("The fit converged, and no term predicts the response perfectly.",))


def dispersion(evidence: Evidence) -> Finding:
    from scipy.special import chdtrc

    view, sample, generalised = evidence.view, evidence.sample, evidence.view.generalised
    assert generalised is not None
    if not (family := generalised.family).fixed_dispersion:
        line = f"It is estimated as {figure(view.dispersion)}, and the errors allow for that."
        return Finding(True, (line,), effect=view.dispersion)
    has_one_trial = np.isin(sample.response, (0, 1)).all() and (sample.prior <= 1).all()
    if generalised.is_binary or (family.is_classifier and has_one_trial):
        return Finding(None, ("A binary response cannot show overdispersion.",))
    ratio = evidence.scores.residual_powers[2] / view.df_resid
    # Small expected counts make the statistic vary more than chi-squared does.
    # The excess kurtosis is (V'² + V V'') / (w V), and these differences are exact for a quadratic.
    below, at, above = (family.variance(sample.mean * share) for share in (0.5, 1.0, 1.5))
    slope, bend = (above - below) / sample.mean, 4 * (above - 2 * at + below) / sample.mean**2
    kurtosis = max(((slope**2 / at + bend) / sample.prior).mean(), 0.0)
    df = view.df_resid / (1 + kurtosis / 2)
    pvalue = float(chdtrc(df, ratio * df))
    line = f"Pearson's chi-squared over its df is {figure(ratio)} (limit 1.25), {p_is(pvalue)}."
    wider = "".join(f"family={name!r}, or " for name in family.wider)
    remedy = (
        f"Standard errors should be {figure(math.sqrt(ratio))} times as large. "
        f"Use {wider}fit.robust()."
    )
    fails = pvalue < ALPHA and ratio > _LARGEST_DISPERSION
    if fails and view.robust:
        return Finding(True, (line, "The robust errors allow for this."), "", pvalue, ratio)
    return verdict(fails, [line], remedy, pvalue, ratio, _LARGEST_DISPERSION)


def _group_sums(evidence: Evidence) -> Floats:
    """Return the observed and expected totals, variance and weight, by tenth of the predictor."""
    view, shares = evidence.view, np.arange(1, _MOST_GROUPS) / _MOST_GROUPS
    edges = np.unique(np.quantile(evidence.sample.predictor, shares, method="lower"))

    def use(block: Block) -> Floats:
        assert block.observed is not None
        observed, used = block.observed, slice(None) if block.used is None else block.used
        groups = np.searchsorted(edges, block.predictor[used])
        lines = observed.response, observed.mean, observed.variance, 1.0
        return np.stack(
            [np.bincount(groups, (observed.prior * line)[used], len(edges) + 1) for line in lines]
        )

    return view.gather(use, np.add, leverage=False)


def calibration(evidence: Evidence) -> Finding:
    from scipy.special import chdtrc

    view, generalised = evidence.view, evidence.view.generalised
    assert generalised is not None
    family = generalised.family
    is_count = family.fixed_dispersion
    groups = [np.zeros(4)]
    for sums in _group_sums(evidence).T:  # a group that expects few events joins the next
        if groups[-1][2] > _FEWEST_EXPECTED * is_count:
            groups.append(np.zeros(4))
        groups[-1] += sums
    if len(groups) > 1 and groups[-1][2] <= _FEWEST_EXPECTED * is_count:
        groups[-2:] = [groups[-2] + groups[-1]]
    if len(groups) < 3:
        return Finding(None, ("There are too few events or distinct predictions to group.",))
    observed, expected, variance, weight = np.transpose(groups)
    # Overdispersion is another check's business.
    scale = view.dispersion * max(evidence.scores.residual_powers[2] / view.df_resid, 1.0)
    squares = (observed - expected) ** 2 / (variance * scale)
    df, worst = len(groups) - 2, int(squares.argmax())
    pvalue = float(chdtrc(df, squares.sum()))
    size = np.minimum(expected, weight - expected) if family.is_classifier else expected
    if family.is_signed:
        size = weight * math.sqrt(view.dispersion * view.nobs / weight.sum())
    effect = abs(observed - expected).sum() / size.sum()
    lines = [
        f"Hosmer-Lemeshow {figure(squares.sum())} on {df} df, {p_is(pvalue)}.",
        f"In {len(groups)} groups by prediction, totals are off by {effect:.1%} (limit 5%).",
        f"The worst group has a mean of {figure(observed[worst] / weight[worst])} where "
        f"{figure(expected[worst] / weight[worst])} is predicted.",
    ]
    remedy = "Predictions are biased in parts of their range. Add curved terms, or change the link."
    fails = pvalue < ALPHA and effect > _LARGEST_MISCALIBRATION
    return verdict(fails, lines, remedy, pvalue, effect, _LARGEST_MISCALIBRATION)
