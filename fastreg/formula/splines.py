"""B-splines and natural cubic splines with R's bases, as a table of polynomials between knots."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels.rows import piecewise
from fastreg.kernels.simd import LANES
from fastreg.lazy import lazy


@dataclass(frozen=True, eq=False)
class Spline:
    """Piece k is a polynomial in (x − origins[k]) / lengths[k]. The outer ones go on for ever."""

    ends: Floats  # of all pieces but the last
    origins: Floats
    lengths: Floats
    coef: Floats  # (pieces, powers from 0, columns)

    @property
    def width(self) -> int:
        return self.coef.shape[2]

    @lazy
    def _padded(self) -> tuple[Floats, Floats]:
        count, more = len(self.origins), -len(self.origins) % LANES
        pieces = np.full((3, count + more), np.nan)
        pieces[0, : count - 1], pieces[1:, :count] = self.ends, (self.origins, 1 / self.lengths)
        table = np.pad(self.coef[:, ::-1], ((0, more), (0, 0), (0, -self.width % LANES)))
        return pieces, np.ascontiguousarray(table.reshape(-1, table.shape[2]))

    def __call__(self, x: Floats) -> Floats:
        out = np.empty(len(x) * self.width + LANES)
        piecewise.evaluate(np.ascontiguousarray(x), *self._padded, self.width, out)
        return out[:-LANES].reshape(len(x), self.width)

    def derivative(self) -> Spline:
        powers = np.arange(1, self.coef.shape[1])[:, None]
        return replace(self, coef=self.coef[:, 1:] * powers / self.lengths[:, None, None])


@lru_cache(maxsize=64)
def b_spline(knots: tuple[float, ...], degree: int, intercept: bool) -> Spline:
    """Expand the recurrence of de Boor (1972) in each piece. `knots` include the two boundaries."""
    edges, full = np.unique(knots), np.pad(knots, degree, "edge")
    origins, lengths = edges[:-1, None, None], np.diff(edges)[:, None, None]
    coef = 1.0 * ((full[:-1] == origins) & (full[1:] > origins))
    for order in range(1, degree + 1):
        spans = full[order:] - full[:-order]
        spans[spans == 0] = np.inf
        lower = np.pad(coef, ((0, 0), (0, 1), (0, 0)))
        rising = lower * ((origins - full[:-order]) / spans)
        rising[:, 1:] += coef * (lengths / spans)
        coef = rising[..., :-1] + (lower - rising)[..., 1:]
    return Spline(edges[1:-1], edges[:-1], np.diff(edges), coef[..., not intercept :])


@lru_cache(maxsize=64)
def natural_spline(knots: tuple[float, ...], intercept: bool) -> Spline:
    """Keep the cubics that do not bend at the boundaries, and go on in a line beyond them.

    Their basis is the one that Householder's QR of the two constraints leaves.
    """
    cubic = b_spline(knots, 3, intercept)
    first, last = (
        cubic.coef[0],
        np.array([[1, 1, 1, 1], [0, 1, 2, 3], [0, 0, 1, 3]]) @ cubic.coef[-1],
    )
    last[2, :-3] = 0.0  # the sign of their rounding would choose another basis
    free = np.linalg.qr(np.column_stack([first[2], last[2]]) + 0.0, mode="complete")[0][:, 2:]
    lines = np.pad([first[:2], last[:2]], ((0, 0), (0, 2), (0, 0)))
    edges = np.append(cubic.origins, knots[-1])
    coef = np.concatenate([lines[:1], cubic.coef, lines[1:]]) @ free
    return Spline(edges, np.append(edges[0], edges), np.pad(cubic.lengths, 1, "edge"), coef)
