"""Trying many least-squares models by updating one QR factorisation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import NO_FLOATS, Rows
from fastreg.kernels.ols import qr_update as kernels
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.kernels.ols.qr_update import Search, Sizes
from fastreg.linalg.least_squares import column_noise, orthogonal_columns, solve
from fastreg.passes.blas import matmul

_WORK_PER_CALL = 1e8  # multiplications, between which Ctrl-C is heard


class Coordinates(NamedTuple):
    """The shifted columns Z = [1, predictors, response] on orthonormal axes: R in √W Z = QR.

    `vectors` is Rᵀ, (s, rank + 1), so any model's RSS follows from it alone.
    """

    vectors: Floats
    noise: Floats  # empty if no column is aliased
    kept: Mask  # the columns that have a coefficient in the fit to them all
    rss: float  # of that fit
    rounding: float  # the residual sum of squares that cannot be told from zero

    @classmethod
    def of(cls, rows: Rows, moments: Moments, intercept: bool, solver: str) -> Coordinates:
        """Factor the columns as accurately as a fit would, returning to the rows if need be."""
        factor, change = orthogonal_columns(rows, moments, intercept, solver)
        solution = solve(rows, moments, intercept, solver, (factor, change))
        kept, coef = solution.kept, solution.coef
        vectors = np.ascontiguousarray(np.tril(factor.lower)[:, np.append(kept, True)])
        for position, direction in zip(*change, strict=True):
            vectors[position] -= matmul(direction[:position], vectors[:position])
        # The refined coefficients know the response better than the Gram matrix does.
        first = int(intercept)
        vectors[-1, first:] = matmul(coef[1:], vectors[1:-1, first:])
        rss = solution.rss if moments.nobs > kept.sum() else 0.0
        vectors[-1, -1] = np.sqrt(rss)
        cancelled = abs(coef[1:]) @ np.sqrt(moments.products.diagonal()[1:-1])
        rounding = (EPSILON * (4 * moments.norms[-1] + 16 * cancelled)) ** 2
        noise = NO_FLOATS if kept[1:].all() else column_noise(moments)
        return cls(vectors, noise, kept, rss, max(float(rounding), np.finfo(float).tiny))


def new_search(coordinates: Coordinates, members: Integers) -> Search:
    """Return the model that has those of these columns that are not aliased."""
    vectors = coordinates.vectors
    n_columns, n_axes = vectors.shape
    search = Search(
        original=vectors,
        noise=coordinates.noise,
        columns=np.empty_like(vectors),
        duals=np.zeros((n_axes, n_axes)),
        peaks=np.zeros(n_axes),
        active=np.zeros(n_axes, np.int64),
        place=np.empty(n_columns, np.int64),
        rank=np.zeros(1, np.int64),
        mirror=np.empty(n_axes),
    )
    kernels.rebuild(search, members)
    return search


def new_sizes(coordinates: Coordinates, largest_rank: int) -> Sizes:
    n_ranks, n_columns = largest_rank + 1, len(coordinates.kept)
    members = np.full((n_ranks, largest_rank), -1)
    return Sizes(members, np.zeros((n_ranks, n_columns)), np.full(n_ranks, np.inf))


def walk(search: Search, movable: Mask, target: int, sizes: Sizes) -> None:
    """Record the present model, and each on the greedy way to rank `target`."""
    kernels.record(search, sizes)
    stride = max(int(_WORK_PER_CALL / search.columns.size), 1)
    while (gap := target - int(search.rank[0])) and kernels.walk(
        search, movable, target - gap + max(-stride, min(gap, stride)), sizes
    ):
        pass


class GroupSearch:
    """A model whose columns enter and leave in groups of consecutive ones, such as a factor's."""

    def __init__(
        self, coordinates: Coordinates, intercept: bool, widths: Integers, present: Mask
    ) -> None:
        self._coordinates, self._widths = coordinates, widths
        self._firsts = np.cumsum(widths) - widths + 1
        self._members = np.append(intercept, np.repeat(present, widths))
        self._search = new_search(coordinates, np.flatnonzero(self._members))
        self._work = np.empty((widths.max(initial=0) + 1, coordinates.vectors.shape[1]))

    @property
    def rank(self) -> int:
        return int(self._search.rank[0])

    @property
    def rss(self) -> float:
        return kernels.residual_sum_sq(self._search)

    def trials(self, groups: Integers) -> Floats:
        """Return the (3, groups) rank, RSS and size of its change, were each group to move."""
        firsts, widths = self._firsts[groups], self._widths[groups]
        leaves, is_plain = self._members[firsts], np.ones(len(groups), bool)
        if len(self._coordinates.noise):  # a column that leaves may free another from its alias
            is_plain = np.where(leaves, self._members.sum() == self.rank, widths == 1)
        is_plain &= ~leaves | (widths <= max(self.rank // 2, 1))
        plain, result = np.empty((3, is_plain.sum())), np.empty((3, len(groups)))
        kernels.try_groups(self._search, firsts[is_plain], widths[is_plain], self._work, plain)
        result[:, is_plain] = plain
        for place in np.flatnonzero(~is_plain):
            trial = Search(*self._search[:2], *(array.copy() for array in self._search[2:]))  # type: ignore[arg-type]
            self._move(trial, self._members.copy(), groups[place])
            rank, rss = trial.rank[0], kernels.residual_sum_sq(trial)
            result[:, place] = rank, rss, abs(rss - self.rss) if rank != self.rank else 0.0
        return result

    def move(self, group: int) -> None:
        self._move(self._search, self._members, group)

    def _move(self, search: Search, members: Mask, group: int) -> None:
        first, width = int(self._firsts[group]), int(self._widths[group])
        leaves = members[first]
        members[first : first + width] = not leaves
        if leaves and width > members.sum():
            kernels.rebuild(search, np.flatnonzero(members))
            return
        for column in range(first, first + width) if leaves else ():
            if search.place[column] >= 0:
                kernels.leave(search, column)
        for column in np.flatnonzero(members & (search.place[:-1] < 0)).tolist():
            kernels.enter(search, column)
