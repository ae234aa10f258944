"""Outliers that hide each other from least squares, which a high-breakdown fit lays bare."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.diagnostics.checks.finding import ALPHA, Finding, counted, figure, p_is, verdict
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.diagnostics.survey import sample_rows
from fastreg.linalg.high_breakdown import SEstimate
from fastreg.passes.blas import matmul, one_thread_for
from fastreg.passes.picked import Picked

_FEWEST_ROWS, _ROWS_PER_COLUMN, _MOST_COLUMNS = 20, 5, 100
_LARGEST_GAP = 0.25  # between the two fits, as a root mean square in robust scales
_MOST_NAMED, _FEWEST_STARTS = 8, 10


class Drawn(NamedTuple):
    """Sampled rows, in consecutive parts."""

    rows: list[Integers]
    values: list[Floats]  # weighted: the shifted columns and response

    def then(self, later: Drawn) -> Drawn:
        return Drawn(self.rows + later.rows, self.values + later.values)


def _from_usual_rows(values: Floats, whitened: Floats, residuals: Floats) -> Floats:
    """Regress the residuals on the rows in which no column is wild. Dummies are never wild."""
    ordered, size = np.sort(values[:, 1:], axis=0), len(values)
    low, middle, high = ordered[[size // 4, size // 2, 3 * size // 4]]
    spread = np.minimum(middle - low, high - middle)
    is_usual = ((abs(values[:, 1:] - middle) <= 5.001 * spread) | (spread == 0)).all(axis=1)
    own = whitened[is_usual]
    with one_thread_for(gram := matmul(own.T, own) + 1e-9 * size * np.eye(own.shape[1])):
        return np.linalg.solve(gram, residuals[is_usual] @ own)


class Masking:
    """The sample and the search grow with the data, so that they stay a small part of `check`."""

    def __init__(self, view: FitView) -> None:
        self._view, self._sampled, rank = view, np.zeros(0, np.int64), view.rank
        self._obstacle = ""
        if view.generalised is not None or view.absorbed is not None or view.is_instrumented:
            self._obstacle = "rlm has no absorbed effects or instruments."
        elif view.nobs < max(_FEWEST_ROWS, _ROWS_PER_COLUMN * rank) or not rank:
            self._obstacle = (
                f"It needs {_FEWEST_ROWS} rows, and {_ROWS_PER_COLUMN} for each column."
            )
        elif rank > _MOST_COLUMNS:
            self._obstacle = f"It is not made for over {_MOST_COLUMNS} columns."
        else:
            size = max(min(view.nobs // 400, 2000), 200, 10 * rank)
            self._sampled = sample_rows(view.rows.n_rows, view.nobs, size)

    def take(self, block: Block) -> Drawn:
        start, rows = block.first_row, block.view.rows
        first, stop = np.searchsorted(self._sampled, (start, start + len(block.trend)))
        places = self._sampled[first:stop] - start
        if not len(places := places if block.used is None else places[block.used[places]]):
            return Drawn([], [])
        shift = self._view.solution.shift
        values = Picked.of_piece(rows, block.piece, shift, places + block.span.start).matrix(rows)
        values *= np.sqrt(block.weight[places])[:, None]
        return Drawn([places + start], [values])

    def judge(self, drawn: Drawn) -> Finding:
        from scipy.special import stdtr, stdtrit

        if self._obstacle or not drawn.rows:
            return Finding(None, (self._obstacle or "No row was sampled.",))
        view, rows, values = self._view, np.concatenate(drawn.rows), np.vstack(drawn.values)
        solution, size, rank = view.solution, len(rows), view.rank
        whitened = matmul(values, solution.shifted(solution.whitening).T) * np.sqrt(view.nobs)
        response, plain = values[:, -1].copy(), solution.effects / np.sqrt(view.nobs)
        values /= values[:, :1].copy()
        if view.design.intercept:  # so that nothing depends on the shift
            level = np.sort(values[:, -1])[size // 2] / (
                solution.whitening[0, 0] * np.sqrt(view.nobs)
            )
            response, plain[0] = response - level * whitened[:, 0], plain[0] - level
        work = 5e5 / ((rank + 1) * (rank + 9)) + view.nobs / 20
        n_drawn = int(np.clip(work / size, _FEWEST_STARTS if rank < 30 else 2, 100))
        starts = np.array(
            [plain, plain + _from_usual_rows(values, whitened, response - whitened @ plain)]
        )
        start = SEstimate.of(np.c_[whitened, response], np.ones(size), starts, n_drawn, 0, 1e-2)
        if start.scale < 100 * start.search.least:
            return Finding(None, ("Over half the rows fit exactly, which leaves no scale.",))
        residuals = start.efficient(1e-2)[1]
        # With few rows the S-estimate's scale is too small, and varies twice as much as sigma.
        scale, df = start.scale * (1 + rank / size), (size - rank) / 2
        scaled, limit = residuals / scale, -float(stdtrit(df, ALPHA / (2 * size)))
        is_far, worst = abs(scaled) > limit, np.argsort(-abs(scaled), kind="stable")
        gaps = ((residuals - response + whitened @ plain) / scale)[~is_far] ** 2
        chance = 2 * rank * (1 / size - 0.95 / view.nobs)  # of a sample's fit
        gap = float(np.sqrt(max(gaps.mean() - chance, 0.0)))
        pvalue = min(2 * size * stdtr(df, -abs(scaled[worst[0]])), 1.0)
        count, sampled = int(is_far.sum()), f" of {size:,} sampled" * (size < view.nobs)
        lines = [
            f"An MM-estimate differs from least squares by {gap:.2f} of its scale, "
            f"{figure(scale)} (limit {_LARGEST_GAP}).",
            f"It leaves {counted(count)}{sampled} beyond ±{limit:.3g} scales, {p_is(pvalue)}.",
        ]
        if count:
            named = (
                f"{view.label(rows[i])} ({scaled[i]:.3g})" for i in worst[: min(count, _MOST_NAMED)]
            )
            lines.append(f"Worst rows: {', '.join(named)}.")
        model = repr(str(view.design)) + ", data" if view.design.formula else "X, y"
        remedy = (
            "Least squares leans on those rows. Check them, and compare "
            f"fr.rlm({model}, method='mm'), whose robust_weights mark them all."
        )
        return verdict(count > 0 and gap > _LARGEST_GAP, lines, remedy, pvalue, gap, _LARGEST_GAP)
