"""Huber's and the bisquare ψ functions, and the pass that adds up an M-estimate's score.

With u = √w e / cutoff, a row's robustness weight ψ(u)/u is min(1, 1/|u|) for Huber's function, and
(1 − u²)² within ±1 for the bisquare, which is the one that `redescends`.
"""

from __future__ import annotations

import math

from fastreg.kernels.glm.scoring import add_dense_scores, add_sparse_score
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inner, kernel, reduction
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, WEIGHT, Chunk, Scratch
from fastreg.kernels.rows.pack import pack
from fastreg.kernels.rows.project import combine, combine_sparse

HUBER, BISQUARE, HIGH_BREAKDOWN = 1.345, 4.685, 1.548  # cutoffs, in units of the scale


@inner
def weight_and_slope(u: float, redescends: bool) -> tuple[float, float]:
    """Return ψ(u)/u and ψ′(u)."""
    size = abs(u)
    square = size * size if size < 1.0 else 1.0
    if redescends:
        return (1.0 - square) * (1.0 - square), (1.0 - square) * (1.0 - 5.0 * square)
    return 1.0 / (size if size > 1.0 else 1.0), 0.0 if size > 1.0 else 1.0


@kernel
def fill_psi(scaled: ReadVector, cutoff: float, redescends: bool, out: Matrix) -> None:
    """Put each weighted residual's ψ(u)/u and ψ′(u) in the two rows of `out`."""
    weights, slopes, inverse = out[0], out[1], 1.0 / cutoff
    for i in range(len(scaled)):
        weights[i], slopes[i] = weight_and_slope(scaled[i] * inverse, redescends)


@reduction
def _score_rows(
    prior: ReadVector,
    inverse: float,
    redescends: bool,
    scaled: Vector,
    first: Vector,
    second: Vector,
) -> float:
    """Turn the residuals in `first` into scores. `second` gets their derivatives in log cutoff."""
    moves = 0.0
    for i in range(len(scaled)):
        root = math.sqrt(prior[i])
        own = root * first[i]
        weight, slope = weight_and_slope(own * inverse, redescends)
        move = (own - scaled[i]) * inverse * weight
        moves += (move * move) * (move * move)
        scaled[i], first[i], second[i] = own, root * own * weight, root * own * (weight - slope)
    return moves


@kernel
def add_psi_scores(
    chunk: Chunk,
    shift: ReadVector,
    directions: ReadMatrix,
    cutoff: float,
    redescends: bool,
    scratch: Scratch,
    scaled: Vector,
    sums: Matrix,
    moves: Vector,
) -> int:
    """Add the score ZᵀW(e ψ(u)/u) to `sums[0]`, and its derivative in log cutoff to `sums[1]`.

    `directions` and `sums` are (TILE, slots), and only the first direction, which makes e, is not
    zero. `scaled` has √w e for all rows, and is brought up to date. `moves` gains the fourth power
    of each change in u, times ψ(u)/u. Returns the chunk's hash.
    """
    block, checksum = scratch.block, 0
    spare, has_sparse = len(block) - SPARE, len(chunk.entry_starts) > 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, first = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, False, scratch)
        combine(scratch, count, directions, 0, 0, chunk.n_dense)
        if has_sparse:
            combine_sparse(chunk, first, count, directions, 0, block)
        moves[0] += _score_rows(
            block[len(block) - WEIGHT], 1.0 / cutoff, redescends, scaled[row : row + count],
            block[spare], block[spare + 1],
        )  # fmt: skip
        add_dense_scores(block, count, chunk.n_dense - 1, sums)
        for k in range(2 if has_sparse else 0):
            add_sparse_score(chunk, first, count, block[spare + k], sums[k])
    return checksum
