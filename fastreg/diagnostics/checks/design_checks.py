"""Checks of the design, and of how much data there is for it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastreg.data.design import Design
from fastreg.data.parts import Integers, Mask
from fastreg.diagnostics.checks.evidence import Evidence
from fastreg.diagnostics.checks.finding import Finding, counted, figure, verdict
from fastreg.diagnostics.collinearity import generalised_vif, inflation, term_numbers
from fastreg.diagnostics.fit_view import FitView
from fastreg.exceptions import listed
from fastreg.formula.expressions import Call, walk

_FEWEST_ROWS, _FEWEST_PER_SLOPE = 30, 5
_LARGEST_VIF, _STRONG_CORRELATION = 10.0, 0.7


def sample_size(view: FitView, evidence: Evidence | None) -> Finding:
    n, slopes = view.nobs, max(view.n_columns - view.design.intercept, 1)
    size, informative = counted(n), float(n)
    family = view.generalised and view.generalised.family
    if evidence is not None and family and family.is_classifier and family.fixed_dispersion:
        events, n = evidence.counts.events, round(evidence.counts.trials)
        informative = min(events, evidence.counts.trials - events)
        size = f"{counted(n, 'trial')} with {informative:,.0f} of the rarer outcome"
    line = (
        f"{size}, {figure(informative / slopes)} for each slope "
        f"(the tests need {_FEWEST_ROWS}, and {_FEWEST_PER_SLOPE} for each)."
    )
    remedy = (
        "There are too few rows to trust the tests below, so a pass means little. "
        "Look at fit.plot(), collect more rows, or fit fewer terms."
    )
    fails = n < _FEWEST_ROWS or informative < _FEWEST_PER_SLOPE * slopes
    return verdict(fails, [line], remedy, math.nan, informative / slopes)


def no_residuals(view: FitView) -> Finding:
    remedy = "Check that the response varies, and that no predictor is computed from it."
    if not view.df_resid:
        remedy = "Fit fewer terms, or collect more rows."
    return Finding(False, (f"{view.degenerate}, so the residuals cannot be judged.",), remedy)


def single_columns(view: FitView) -> Integers:
    """Return the places, among the spread's columns, of those that are a whole term."""
    owners = term_numbers(view.design)[view.spread.positions]
    return np.flatnonzero(np.array(view.design.term_widths, int)[owners] == 1)


def term_at(view: FitView, position: int) -> str:
    return view.design.terms[term_numbers(view.design)[position]]


def collinearity(view: FitView) -> Finding:
    design = view.design
    found = inflation(design, view.solution, view.spread, view.total_weight)
    if found.dependent.any():
        aliased = listed(design.names, ~view.solution.kept[not design.intercept :])
        evidence = (
            f"Columns of {listed(design.terms, found.dependent)} are constant, empty or "
            "exactly dependent, so their VIF is undefined."
        )
        return Finding(False, (evidence,), f"Drop what has no coefficient: {aliased}.")
    is_main, vif = _main_effects(design), found.vif
    if is_main.sum() < 2:
        return Finding(True, ("There are no two main effects to be collinear.",), effect=1.0)
    columns = single_columns(view)
    if not is_main.all():
        of_main = is_main[term_numbers(design)[view.spread.positions]]
        vif = generalised_vif(design, view.spread.part(np.flatnonzero(of_main)), is_main)
        columns = columns[of_main[columns]]
    factors = np.nan_to_num(vif ** (1 / found.df))
    worst = int(factors.argmax())
    kind = "VIF" if found.df[worst] == 1 else "GVIF^(1/df)"
    lines = [
        f"Largest {kind} {figure(factors[worst])}, for {design.terms[worst]} (limit 10); tolerance "
        f"{1 / factors[worst]:.2g} (weak below 0.1, serious below 0.01)."
    ]
    if (high := factors > _LARGEST_VIF).sum() > 1:
        lines.append(f"Above 10: {listed(design.terms, high)}.")
    if not is_main.all():
        lines.append(f"Not counted, as made from other terms: {listed(design.terms, ~is_main)}.")
    if len(columns) > 1:
        lines += _pairwise(view, columns)
    if view.absorbed is not None:
        lines.append("These are of the columns less their absorbed effects.")
    elif not design.intercept:
        lines.append("With no intercept these are taken about zero, not about the means.")
    remedy = (
        f"Drop {design.terms[worst]} and check again, or use ridge(). "
        "Collinearity blurs coefficients; it does not harm predictions."
    )
    return verdict(high.any(), lines, remedy, math.nan, factors[worst])


def _pairwise(view: FitView, columns: Integers) -> list[str]:
    spread = view.spread
    below = np.tril(spread.correlations(columns), -1)
    pair = np.unravel_index(abs(below).argmax(), below.shape) if below.any() else (1, 0)
    second, first = (term_at(view, spread.positions[columns[j]]) for j in pair)
    n_strong = int(np.count_nonzero(abs(below) > _STRONG_CORRELATION))
    return [
        f"{counted(n_strong, 'pair')} with |r| > 0.7; the strongest is {first} and {second} "
        f"({below[pair]:.3g}).",
        f"Kappa {figure(spread.kappa(columns))} (moderate from 100, severe from 1,000).",
    ]


def _main_effects(design: Design) -> Mask:
    """Mark the terms that are not products or powers of others.

    The overlap of those with their margins depends on where zero lies, and harms nothing.
    """
    is_main = np.ones(len(design.terms), bool)
    if not (formula := design.formula):
        return is_main

    def calls(term: Any) -> list[str]:
        nodes = (node for variable in term.variables for node in walk(variable.node))
        return [node.function for node in nodes if isinstance(node, Call)]

    terms, read = formula.terms, set[str]()
    for j in sorted(
        range(len(terms)), key=lambda j: (len(terms[j].variables), len(calls(terms[j])))
    ):
        columns = {name for variable in terms[j].variables for name in variable.columns}
        is_product = len(columns) == 1 or set(calls(terms[j])) <= {"I", "*", "^"}
        is_main[j] = read.isdisjoint(columns) or not (is_product or len(terms[j].variables) > 1)
        read |= columns
    return is_main
