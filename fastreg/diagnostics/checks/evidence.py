"""Everything that the checks need from the rows, gathered in one pass and in constant memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.diagnostics.checks.finding import ALPHA
from fastreg.diagnostics.checks.masking import Drawn, Masking
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.diagnostics.influence import Deletion
from fastreg.diagnostics.score_tests import ScoreTests
from fastreg.diagnostics.serial import LAGS
from fastreg.diagnostics.survey import Survey, Surveyed
from fastreg.passes.driver import add_each

FAR = 3.0  # a studentised residual
DISTANT = 0.01  # the p-value of a Mahalanobis distance
_SAMPLE_SIZE = 2000  # rows, whose leverages give the counts expected by chance


class Counts(NamedTuple):
    far: int  # rows with a studentised residual beyond FAR
    outlying: int  # beyond Bonferroni's limit
    outlying_squares: float  # their squared deviance residuals, in units of the dispersion
    influential: int  # with a Cook's distance above 4/n
    distant: int  # with a Mahalanobis p-value below DISTANT
    alone: int  # with a leverage of 1
    events: float  # the weighted total of a generalised fit's response
    trials: float  # and of its weights
    lagged: Floats  # the products of residuals 1 to LAGS rows apart, within blocks
    steps: float  # the squared differences of successive residuals


class _Taken(NamedTuple):
    """From consecutive blocks."""

    counts: Sequence[Any]
    ends: Floats  # the first and the last residual, if there are any
    sums: Floats
    rows: Surveyed
    drawn: Drawn

    def then(self, later: _Taken) -> _Taken:
        counts, ends = add_each(self.counts, later.counts), np.append(self.ends, later.ends)
        if len(ends) == 4:
            counts[-1] += (ends[2] - ends[1]) ** 2
            ends = ends[[0, -1]]
        rows, drawn = self.rows.then(later.rows), self.drawn.then(later.drawn)
        return _Taken(counts, ends, self.sums + later.sums, rows, drawn)


class Evidence:
    def __init__(self, view: FitView, order: Integers | None, whole: FitView) -> None:
        """`whole` is the subject itself, or that of the stream which it was collected from."""
        from scipy.special import chdtri, stdtrit

        self.view, self.order, self.whole = view, order, whole
        generalised, n = view.generalised, view.n_judged
        is_known = generalised is not None and generalised.family.fixed_dispersion
        self.outlier_df = np.inf if is_known else view.df_resid - 1
        self.outlier_limit = -float(stdtrit(self.outlier_df, ALPHA / (2 * n)))
        # A squared distance is (n - 1) / n times (leverage * total weight / weight - 1).
        distance = chdtri(view.rank - 1, DISTANT) * n / (n - 1)
        self._distant_leverage = (distance + 1) / view.total_weight
        self.scores, self._survey = ScoreTests(view), Survey(view, _SAMPLE_SIZE)
        self.masking = Masking(view)
        taken = view.gather(self._take, _Taken.then)
        self.drawn = taken.drawn
        self.scores.add(taken.sums)
        self.sample, self.extremes = taken.rows.sample(), taken.rows.extremes()
        self.counts = Counts(*taken.counts)

    def _take(self, block: Block) -> _Taken:
        sums, deletion = (
            self.scores.take(block),
            Deletion(self.view, single := block.for_one_of_each()),
        )
        size = abs(deletion.rstudent)
        outlying = single.deviance[size > self.outlier_limit]
        residuals = block.deviance if block.used is None else block.deviance[block.used]
        steps = residuals[1:] - residuals[:-1]
        lags = range(1, 1 + LAGS * (block.observed is None))
        events = trials = 0.0
        if (seen := block.observed) is not None:
            used = slice(None) if block.used is None else block.used
            events, trials = (seen.prior * seen.response)[used].sum(), seen.prior[used].sum()
        counts = (
            np.count_nonzero(size > FAR),
            len(outlying),
            (outlying**2).sum(),
            np.count_nonzero(deletion.cooks_distance > 4 / self.view.n_judged),
            np.count_nonzero(block.leverage > self._distant_leverage * block.weight),
            np.count_nonzero(deletion.leverage == 1),
            events,
            trials,
            np.array([np.einsum("i,i", residuals[k:], residuals[:-k]) for k in lags]),
            np.einsum("i,i", steps, steps),
        )
        ends = residuals[[0, -1] if len(residuals) else []]
        return _Taken(
            counts, ends, sums, self._survey.take(block, deletion), self.masking.take(block)
        )

    def name_worst(self, values: Floats) -> str:
        """List the extreme rows with the largest of these values, whatever their sign."""
        places, rows = self.extremes.worst(abs(values)), self.extremes.row
        return ", ".join(f"{self.view.label(rows[i])} ({values[i]:.3g})" for i in places)
