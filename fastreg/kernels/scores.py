"""Scores and deviances at several coefficient vectors at once, for one reading of the rows."""

from __future__ import annotations

from typing import Any

from fastreg.kernels.chunk import BLOCK_ROWS, SPARE, TILE, WEIGHT, Chunk, Scratch
from fastreg.kernels.elementary import Primitives
from fastreg.kernels.families import CANONICAL_LINKS, DISTRIBUTIONS, LINKS, POISSON
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, kernel
from fastreg.kernels.pack import pack
from fastreg.kernels.products import emit_tile
from fastreg.kernels.project import combine, combine_sparse
from fastreg.kernels.scoring import add_offset, add_sparse_score
from fastreg.kernels.simd import LANES, Code, Value, Variable, vectorised


@vectorised()
def _respond(
    code: Code, block: Any, count: Value, distribution: Value, last: Value, deviances: Any
) -> None:
    """Turn a tile of predictors in the spare lines into weighted residuals, adding up deviances."""
    xp, n_lines = Primitives(code), block.shape[0]
    for case in code.cases(distribution, POISSON + 1):
        family, link = DISTRIBUTIONS[case], LINKS[CANONICAL_LINKS[case]]
        with code.loop(0, TILE) as line:
            total = Variable(code.splat(0.0))
            with code.loop(0, count, LANES) as row:
                y, weight = block.load((last, row)), block.load((n_lines - WEIGHT, row))
                mean, rest, _ = link.inverse(xp, block.load((n_lines - SPARE + line, row)))
                residual, _ = family.error(xp, y, mean, rest)
                deviance = weight * family.deviance(xp, y, mean, rest)
                total.value += xp.where(weight > 0.0, deviance, 0.0)
                scores = xp.where(weight > 0.0, weight * residual, 0.0)
                block.store((n_lines - SPARE + line, row), scores)
            deviances[line] += total.value.fold()


@vectorised()
def _add_dense_scores(code: Code, block: Any, count: Value, last: Value, scores: Any) -> None:
    with code.loop(0, last, TILE) as left:
        emit_tile(code, block, count, scores, block.shape[0] - SPARE, left, code.value(0))


@kernel
def add_scores(
    chunk: Chunk,
    shift: ReadVector,
    coefs: ReadMatrix,
    offset: ReadVector,
    distribution: int,
    scratch: Scratch,
    scores: Matrix,
    deviances: Vector,
) -> int:
    """Add the chunk's score and deviance for each line of `coefs`, and return the chunk's hash.

    The lines are a multiple of TILE, the family is binomial or Poisson, and the link is its own.
    """
    block, last, checksum = scratch.block, chunk.n_dense - 1, 0
    spare, has_sparse = len(block) - SPARE, len(chunk.entry_starts) > 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, first = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, False, scratch)
        for top in range(0, len(coefs), TILE):
            combine(scratch, count, coefs, top, 0, last)
            if has_sparse:
                combine_sparse(chunk, first, count, coefs, top, block)
            for line in range(TILE if len(offset) else 0):
                add_offset(offset[first:], count, block[0], block[spare + line])
            _respond(block, count, distribution, last, deviances[top:])
            _add_dense_scores(block, count, last, scores[top:])
            for line in range(TILE if has_sparse else 0):
                add_sparse_score(chunk, first, count, block[spare + line], scores[top + line])
    return checksum
