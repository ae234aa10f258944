"""Sums and Gram matrices under several weights at once, for models with several predictors."""

from __future__ import annotations

from fastreg.kernels.glm.scoring import add_dense_scores, add_sparse_score
from fastreg.kernels.jit import Matrix, ReadIntMatrix, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, TILE, Chunk, Scratch
from fastreg.kernels.rows.gram import add_dense, add_sparse
from fastreg.kernels.rows.pack import pack


@inner
def _multiply(first: ReadVector, second: ReadVector, count: int, out: Vector) -> None:
    for i in range(count):
        out[i] = first[i] * second[i]


@kernel
def add_weighted(
    chunk: Chunk,
    shift: ReadVector,
    vectors: ReadMatrix,
    roots: ReadMatrix,
    pairs: ReadIntMatrix,
    scratch: Scratch,
    scaled: Scratch,
    sums: Matrix,
    grams: Matrix,
) -> None:
    """Add Zᵀv to `sums` for each of the `vectors`, and ZᵀWZ to `grams` for each of the `pairs`.

    √W is the product of the two `roots` that a pair names. Both kinds of vector are for the chunk's
    rows, and finite. `sums` is (a multiple of TILE, slots), and `grams` stacks lower triangles.
    """
    block, size, has_sparse = scratch.block, sums.shape[1], len(chunk.entry_starts) > 0
    spare, root = len(block) - SPARE, scaled.block[0]
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, first = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        pack(chunk, row, shift, False, scratch)
        for top in range(0, len(vectors), TILE):
            for k in range(top, min(top + TILE, len(vectors))):
                _multiply(vectors[k, first:], block[0], count, block[spare + k - top])
                if has_sparse:
                    add_sparse_score(chunk, first, count, block[spare + k - top], sums[k])
            add_dense_scores(block, count, chunk.n_dense, sums[top:])
        if count < BLOCK_ROWS:
            scaled.block[:] = 0.0
        for pair in range(len(pairs)):
            _multiply(roots[pairs[pair, 0], first:], roots[pairs[pair, 1], first:], count, root)
            for slot in range(1, chunk.n_dense):
                _multiply(block[slot], root, count, scaled.block[slot])
            gram = grams[pair * size : (pair + 1) * size]
            add_dense(scaled, count, gram)
            if has_sparse:
                add_sparse(chunk, first, 0, count, scaled.block, gram)
