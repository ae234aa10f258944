"""Tests of whole terms: types 2 and 3 of the analysis of variance or deviance, and by Wald."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Dense, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.diagnostics.collinearity import term_numbers
from fastreg.exceptions import RankWarning, listed, warn
from fastreg.formula.layout import Axes, Axis, term_width
from fastreg.formula.subset import moved_parts
from fastreg.inference.covariance import f_tail
from fastreg.inference.hypotheses import UNDEFINED
from fastreg.inference.parameters import NOT_ESTIMABLE, Parameters
from fastreg.passes.blas import matmul
from fastreg.passes.rowwise import evaluated


class Restriction(NamedTuple):
    """A smaller model, which sets `rows` @ β to zero. All are by column after the constant."""

    dropped: Mask
    rows: Floats  # which are the identity in the dropped columns

    def recoded(self, rows: Rows) -> Rows:
        """Return rows in which the smaller model has only to drop its columns."""
        changed = np.flatnonzero(self.rows.any(axis=0) & ~self.dropped)
        if not len(changed):
            return rows
        size = len(self.dropped) + 1
        directions, moved = np.zeros((len(changed), size)), np.append(np.arange(size), -1)
        directions[:, 1:][:, self.dropped] = -self.rows[:, changed].T
        directions[np.arange(len(changed)), changed + 1], moved[changed + 1] = 1.0, -1
        made = Dense(evaluated(rows, np.zeros(size), directions), changed + 1)
        return rows.with_parts([*moved_parts(rows.parts, moved), made], size)


def _dropping(columns: Mask) -> Restriction:
    return Restriction(columns, 1.0 * (np.flatnonzero(columns)[:, None] == np.arange(len(columns))))


def _coding(axis: Axis) -> Floats:
    return np.eye(len(axis.levels or ()) or axis.width)[:, int(axis.contrasts) :]


def _averaged(term: Axes, other: Axes) -> Floats | float:
    """Return what another term's coefficients add to this one's under sum-to-zero contrasts.

    That is the other's own effect of these variables, averaged over the levels of its others.
    """
    own, theirs = ({axis.variable: axis for axis in axes} for axes in (term, other))
    only_here, only_there = (
        [a[v] for v in a if v not in b] for a, b in [(own, theirs), (theirs, own)]
    )
    if any(not axis.levels for axis in only_here + only_there) or any(
        a.contrasts for a in only_here
    ):
        return 0.0
    rows, columns = (
        dict(
            zip(
                axes,
                np.unravel_index(
                    range(term_width((*axes.values(),))), [a.width for a in axes.values()], "F"
                ),
                strict=True,
            )
        )
        for axes in (own, theirs)
    )
    result = np.ones((term_width(term), term_width(other)))
    for variable, axis in theirs.items():
        coding = _coding(axis)
        if variable not in own:
            result *= coding.mean(axis=0)[columns[variable]]
        else:
            coding = coding[1:] - coding[0] if own[variable].contrasts else coding
            result *= coding[np.ix_(rows[variable], columns[variable])]
    return result


def restrictions(
    design: Any, kind: int, terms: Sequence[int]
) -> Iterator[tuple[Restriction, Restriction]]:
    """Yield for each term what the test of type 2 or 3 restricts, and what it takes as given."""
    owners, formula = term_numbers(design)[1:], design.formula
    members = [term.members for term in formula.terms] if formula else []
    with_factors = [j for j, own in enumerate(members) if not own.isdisjoint(design.levels)]
    interactions = [j for j, own in enumerate(members) if len(own) > 1]
    for place in terms:
        tested, containing = _dropping(owners == place), []
        if kind == 2:
            containing = [j for j in interactions if members[place] < members[j]]
        for j in with_factors if kind == 3 else ():
            if j != place:
                tested.rows[:, owners == j] = _averaged(design.axes[place], design.axes[j])
        yield tested, _dropping(np.isin(owners, containing))


# The deviance under a restriction, from a guess at the coefficients.
Refit = Callable[[Restriction, Floats], float]


class TermTests(NamedTuple):
    df: Integers
    fall: Floats  # in the deviance
    ratio: Floats  # Wald's F


def judge_terms(
    parameters: Parameters, kind: int, terms: Sequence[int], refit: Refit | None = None
) -> TermTests:
    """Without `refit`, the deviance is taken to be quadratic, as it is in least squares."""
    found, known = [], dict[bytes, float]()

    def deviance(restriction: Restriction, axes: Floats) -> float:
        if (key := restriction.dropped.tobytes()) not in known and refit is not None:
            step = matmul(matmul(axes, matmul(parameters.effects, axes)), parameters.loadings)
            known[key] = refit(restriction, np.nan_to_num(parameters.coef - step))
        return known[key]

    for tested, given in restrictions(parameters.design, kind, terms):
        axes, n_given = parameters.axes(
            *(parameters.of_slopes(own.rows) for own in (tested, given))
        )
        fall = (matmul(parameters.effects, axes[:, n_given:]) ** 2).sum()
        if refit is not None and axes.shape[1] > n_given:
            both = _dropping(tested.dropped | given.dropped) if kind == 2 else tested
            fall = max(deviance(both, axes) - deviance(given, axes[:, :n_given]), 0.0)
        ratio = parameters.covariance.wald(parameters.effects, axes, n_given)
        found.append((axes.shape[1] - n_given, fall, ratio))
    df, fall, ratio = np.reshape(found, (-1, 3)).T
    labels = [parameters.design.terms[place] for place in terms]
    if not df.all():
        warn(f"No test of {listed(labels, df == 0)}: each has only {NOT_ESTIMABLE}.", RankWarning)
    if parameters.covariance.meat is not None and (lost := np.isnan(ratio) & (df > 0)).any():
        warn(f"No test of {listed(labels, lost)}. {UNDEFINED}.")
    return TermTests(df.astype(np.int64), fall, ratio)


def by_wald(parameters: Parameters, tests: TermTests) -> dict[str, Any]:
    df_resid = parameters.covariance.df
    statistic = tests.ratio * tests.df if df_resid == np.inf else tests.ratio
    return {"statistic": statistic, "pvalue": f_tail(tests.ratio, tests.df, df_resid)}
