"""Sums of per-row vectors times powers of each column, from which score tests follow."""

from fastreg.kernels.chunk import BLOCK_ROWS, Chunk, Scratch
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, kernel, reduction
from fastreg.kernels.pack import pack

N_POWERS = 4


@reduction
def _add_powers(
    column: ReadVector, scale: float, vector: ReadVector, is_powered: bool, sums: Vector
) -> None:
    first = second = third = fourth = 0.0
    if is_powered:
        for i in range(len(vector)):
            value = column[i] * scale
            square = value * value
            term = vector[i] * square
            first += vector[i] * value
            second += term
            third += term * value
            fourth += term * square
    else:
        for i in range(len(vector)):
            first += vector[i] * column[i]
        first *= scale
    sums[0] += first
    sums[1] += second
    sums[2] += third
    sums[3] += fourth


@kernel
def add_power_sums(
    chunk: Chunk,
    shift: ReadVector,
    scales: ReadVector,
    extra: ReadMatrix,
    vectors: ReadMatrix,
    n_powered: int,
    scratch: Scratch,
    sums: Matrix,
) -> None:
    """Add each vector times the powers 1 to N_POWERS of each shifted and scaled column.

    `sums` has a line for each slot and then for each `extra` column, with N_POWERS places for each
    vector. Vectors after the first `n_powered` meet only the first power of a dense slot.
    """
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        start = row - chunk.start
        stop = min(start + BLOCK_ROWS, chunk.stop - chunk.start)
        pack(chunk, row, shift, False, scratch)
        for k in range(len(vectors)):
            vector, place = vectors[k, start:stop], k * N_POWERS
            for slot in range(chunk.n_dense):
                column = scratch.block[slot]
                _add_powers(column, scales[slot], vector, k < n_powered, sums[slot, place:])
            for j in range(len(extra)):
                _add_powers(extra[j, start:], 1.0, vector, True, sums[len(shift) + j, place:])
    for i in range(len(chunk.entry_starts) - 1):
        for at in range(chunk.entry_starts[i], chunk.entry_starts[i + 1]):
            slot = chunk.entry_slots[at]
            for k in range(len(vectors) if slot >= 0 else 0):
                term = vectors[k, i]
                for power in range(N_POWERS if term != 0.0 else 0):
                    term *= chunk.entry_values[at] * scales[slot]
                    sums[slot, k * N_POWERS + power] += term
