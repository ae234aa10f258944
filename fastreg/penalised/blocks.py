"""The group lasso's penalty: a norm of each block of columns (Yuan and Lin 2006).

A block's norm is ‖Rb‖, where RᵀR is its Gram matrix. That is the root mean square of its part of
the fit, and so does not depend on how the block is coded (Simon and Tibshirani 2012).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.paths.descent import BlockBases
from fastreg.passes.blas import one_blas_thread

LARGEST_BLOCK = 2000  # columns
_NOISE = 1e-12  # an eigenvalue, over the largest
NO_BASES = BlockBases._make([*[np.zeros(0, np.int64)] * 3, *np.zeros((3, 0)), np.zeros((0, 0))])

GramsOf = Callable[[Integers], Floats]  # m blocks' columns, (m, s), to their Gram matrices


def grams_in(gram: Floats) -> GramsOf:
    return lambda members: gram[members[:, :, None], members[:, None]]


class _Alike(NamedTuple):
    """The m blocks that have s columns."""

    members: Integers  # (m, s)
    roots: Floats  # R, (m, s, s)
    whitening: Floats  # its pseudo-inverse


def _spectra(grams: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues, with zero for those that are only rounding, and the eigenvectors."""
    squares, size = grams.diagonal(0, 1, 2), grams.shape[1]
    if (
        abs(grams - squares[:, None] * np.eye(size)) <= 1e-10 * squares.max(axis=1)[:, None, None]
    ).all():
        axes = np.broadcast_to(np.eye(size), grams.shape)
    else:
        with one_blas_thread():
            squares, axes = np.linalg.eigh(grams)
    return squares * (squares > _NOISE * squares.max(axis=1, keepdims=True)), axes


class Blocks:
    """Every column is in one block. What belongs to a block is given for each of its columns."""

    def __init__(self, kinds: list[_Alike]) -> None:
        self._kinds = [kind for kind in kinds if len(kind.members)]
        self.width = sum(kind.members.size for kind in kinds)
        self.leaders, self.sizes = np.empty((2, self.width), np.int64)  # its first column
        for members, _, _ in self._kinds:
            self.leaders[members], self.sizes[members] = members[:, :1], members.shape[1]

    @classmethod
    def of(
        cls, labels: Integers, inverse: Floats, grams_of: GramsOf | None
    ) -> tuple[Blocks, Floats]:
        """Also return the weight of each norm: the root of the block's rank.

        Without `grams_of`, the norm is that of the slopes as they are reported: b times `inverse`.
        """
        labels = np.where(inverse > 0, labels, -1 - np.arange(len(labels)))  # alone, if left out
        _, firsts, sizes = np.unique(np.sort(labels), return_index=True, return_counts=True)
        order, kinds, weights = np.argsort(labels, kind="stable"), [], np.empty(len(labels))
        for size in np.unique(sizes).tolist():
            members = order[firsts[sizes == size, None] + np.arange(size)]
            if grams_of is None:
                scales = inverse[members].max(axis=1, keepdims=True)
                lengths = inverse[members] / np.where(scales > 0, scales, 1.0)
                axes = np.eye(size)[None]
            else:
                squares, axes = _spectra(grams_of(members))
                scales, lengths = 1.0, np.sqrt(squares)
            ranks = np.count_nonzero(lengths, axis=1, keepdims=True)
            weights[members] = np.where(ranks, scales * np.sqrt(ranks), 1.0)
            whitening = axes / np.where(lengths > 0, lengths, np.inf)[:, None]
            kinds.append(_Alike(members, axes.mT * lengths[..., None], whitening))
        return cls(kinds), weights

    def part(self, columns: Integers) -> Blocks:
        """Return those of some columns, which make up whole blocks."""
        places, kinds = np.full(self.width, -1), []
        places[columns] = np.arange(len(columns))
        for members, roots, whitening in self._kinds:
            chosen = places[members[:, 0]] >= 0
            kinds.append(_Alike(places[members[chosen]], roots[chosen], whitening[chosen]))
        return Blocks(kinds)

    def repeated(self, count: int) -> Blocks:
        """Return the blocks of `count` classes, whose coefficients take turns."""
        kinds = []
        for members, *squares in self._kinds:
            members = np.vstack([members * count + k for k in range(count)])
            kinds.append(_Alike(members, *(np.tile(each, (count, 1, 1)) for each in squares)))
        return Blocks(kinds)

    def whole(self, marked: Mask) -> Mask:
        """Mark every column of the blocks that have a marked one."""
        return np.bincount(self.leaders[marked], minlength=self.width)[self.leaders] > 0

    def norms(self, vectors: Floats, *, dual: bool = False) -> Floats:
        """Return the norms in each vector of coefficients; or if `dual`, of scores."""
        by_column = vectors.reshape(-1, self.width).T
        result = np.empty(by_column.shape)
        for members, roots, whitening in self._kinds:
            turned = (whitening.mT if dual else roots) @ by_column[members]
            result[members] = np.sqrt(np.einsum("msk,msk->mk", turned, turned))[:, None]
        return np.ascontiguousarray(result.T).reshape(vectors.shape)

    def derivatives(self, weights: Floats, coef: Floats) -> tuple[Floats, Floats]:
        """Return the gradient and the Hessian of Σ w‖Rb‖, where it has them.

        The Hessian is also made positive along the moves that change no block's norm or fit.
        """
        norms, gradient = self.norms(coef), np.empty(self.width)
        hessian = np.zeros((self.width, self.width))
        inverses = 1 / np.where(norms > 0, norms, np.inf)
        for members, roots, whitening in self._kinds:
            metric, idle = roots.mT @ roots, np.eye(members.shape[1]) - whitening @ roots
            slopes = metric @ (coef * inverses)[members, None]
            gradient[members] = weights[members] * slopes[..., 0]
            bends = (metric - slopes @ slopes.mT) * (weights * inverses)[members, None]
            hessian[members[:, :, None], members[:, None]] = bends + idle
        return gradient, hessian

    def bases(self, grams_of: GramsOf) -> BlockBases:
        """Turn each block so that these Gram matrices are diagonal too, for descent."""
        corners, curvatures = np.empty(self.width, np.int64), np.empty(self.width)
        parts, corner = [], 0
        for members, roots, whitening in self._kinds:
            curvatures[members], axes = _spectra(whitening.mT @ grams_of(members) @ whitening)
            parts.append([each.ravel() for each in (members, whitening @ axes, axes.mT @ roots)])
            corners[members] = corner + np.arange(0, roots.size, roots[0].size)[:, None]
            corner += roots.size
        members, *squares = map(np.concatenate, zip(*parts, strict=True))
        work = np.empty((3, self.sizes.max()))
        return BlockBases(members, self.sizes, corners, squares[0], squares[1], curvatures, work)
