"""What leaving out one row would do, in closed form. Each formula is written once, for any fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fastreg.data.device import on_host
from fastreg.data.parts import Floats, Integers
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.kernels.ols.orthogonalise import FULL_LEVERAGE
from fastreg.lazy import lazy
from fastreg.passes.blas import matmul

MEASURES = ("leverage", "cooks_distance", "rstandard", "rstudent", "dffits")
_RESOLVED = 1e-12  # the least share of the deviance that subtraction can still tell from zero


class Deletion:
    """The measures of a block's rows. All but the leverage are NaN where that is 1."""

    def __init__(self, view: FitView, block: Block) -> None:
        self._view, self._block = view, block
        self.leverage = block.leverage
        self.variance = 1 - block.leverage  # of a residual
        if block.leverage.max() > FULL_LEVERAGE:
            alone = block.leverage > FULL_LEVERAGE
            self.leverage = np.where(alone, 1.0, block.leverage)
            self.variance[alone] = np.nan
        if view.degenerate:
            self.variance[:] = np.nan

    @lazy
    def rstandard(self) -> Floats:
        return self._block.deviance / np.sqrt(self.variance)

    @lazy
    def standard_pearson(self) -> Floats:
        if self._block.observed is None:
            return self.rstandard
        return self._block.pearson / np.sqrt(self.variance)

    @lazy
    def cooks_distance(self) -> Floats:
        result = self._block.pearson / self.variance
        result *= result
        result *= self.leverage
        result *= np.divide(1.0, self._view.rank)
        return result

    @lazy
    def scale(self) -> Floats:
        """The residual scale without each row; zero if the others fit perfectly."""
        view = self._view
        if view.degenerate or view.df_resid < 2:
            return self.variance * np.nan
        total = view.deviance / view.dispersion
        rest = total - self.rstandard**2
        return np.sqrt(np.where(rest <= _RESOLVED * total, 0.0, rest) / (view.df_resid - 1))

    @lazy
    def rstudent(self) -> Floats:
        block, generalised = self._block, self._view.generalised
        if generalised is None:
            return self.rstandard / self.scale
        fall = block.deviance**2 + self.leverage * self.standard_pearson**2
        signed = np.sign(block.deviance) * np.sqrt(fall)
        return signed / self.scale if not generalised.family.fixed_dispersion else signed

    @lazy
    def pull(self) -> Floats:
        """The row's deleted residual, in units of the scale without it."""
        return self._block.deviance / (self.variance * self.scale)

    @lazy
    def dffits(self) -> Floats:
        return self.pull * np.sqrt(self.leverage)


def measures(view: FitView, names: Sequence[str]) -> tuple[Floats, list[str]]:
    """Return a vector for each named measure, and why any used row has NaN."""
    return _per_row(view, lambda _, row: [getattr(row, name) for name in names], len(names))


def most_influential(view: FitView, count: int, by: str) -> Floats:
    """Return a column for each of the rows that are largest `by` a measure, in size.

    It has the row's place, and then its `MEASURES`.
    """
    vector = 1 + MEASURES.index(by)

    def largest(sizes: Floats) -> Integers:
        least = np.partition(sizes, -count)[-count] if len(sizes) > count else 0.0
        places = np.flatnonzero(sizes >= max(float(least), 0.0))
        return places[np.argsort(-sizes[places], kind="stable")[:count]]

    def take(block: Block) -> Floats:
        deletion = Deletion(view, block)
        sizes = np.fmax(abs(getattr(deletion, by)), -1.0)
        places = largest(sizes if block.used is None else np.where(block.used, sizes, -1.0))
        few = Deletion(view, block.part(places)) if len(places) else deletion
        values = [getattr(few, name)[: len(places)] for name in MEASURES]
        return on_host(np.stack([places + block.first_row, *values]))

    def merge(*tables: Floats) -> Floats:
        table = np.hstack(tables)
        return table[:, largest(abs(table[vector]))]

    table = view.gather(take, merge)
    return np.where(np.isinf(table), np.nan, table)


def dfbetas(view: FitView) -> tuple[Floats, list[str]]:
    """Return the change in each coefficient, in standard errors, with a vector for each name."""
    solution, first = view.solution, int(not view.design.intercept)
    loadings = solution.unshifted(solution.whitening)[:, first:]
    with np.errstate(invalid="ignore"):
        loadings = loadings / np.sqrt(np.einsum("ij,ij->j", loadings, loadings))
    kept = solution.kept[first:]
    directions = matmul(loadings[:, kept].T, solution.shifted(solution.whitening))

    def formulas(block: Block, deletion: Deletion) -> list[Floats]:
        pull, vectors = deletion.pull * np.sqrt(block.weight), iter(block.extra)
        pull = np.where(np.isinf(pull), np.nan, pull)
        return [pull * (next(vectors) if is_kept else np.nan) for is_kept in kept]

    return _per_row(view, formulas, len(kept), directions)


def _per_row(
    view: FitView,
    formulas: Callable[[Block, Deletion], list[Floats]],
    n_vectors: int,
    directions: Floats | None = None,
) -> tuple[Floats, list[str]]:
    alone: list[int] = []
    dominant: list[int] = []

    def checked(block: Block) -> list[Floats]:
        deletion = Deletion(view, block)
        vectors = formulas(block, deletion)
        if deletion.leverage is not block.leverage:
            alone.extend((np.flatnonzero(deletion.leverage == 1) + block.span.start).tolist())
        if "scale" in vars(deletion) and not deletion.scale.all():
            dominant.extend((np.flatnonzero(deletion.scale == 0) + block.span.start).tolist())
            vectors = [np.where(np.isinf(vector), np.nan, vector) for vector in vectors]
        return vectors

    result = view.per_row(checked, n_vectors, directions=directions)
    if view.degenerate:
        return result, [f"{view.degenerate}, so only the leverage is defined."]
    reasons = []
    if alone:
        reasons.append(
            f"Leverage is 1 in {name_rows(view, sorted(alone))}: the fit passes through such a "
            "row whatever its response, so its other measures are NaN."
        )
    undefined = "so rstudent, dffits and dfbetas are NaN"
    if dominant:
        rows = name_rows(view, sorted(dominant))
        reasons.append(f"Beside {rows} the other residuals are nothing, {undefined} there.")
    if view.df_resid == 1:
        reasons.append(f"Leaving out a row leaves no degree of freedom, {undefined}.")
    return result, reasons


def name_rows(view: FitView, rows: Sequence[int], most: int = 5) -> str:
    more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    labels = ", ".join(str(view.label(row)) for row in rows[:most])
    return f"row{'s' * (len(rows) > 1)} {labels}{more}"
