"""Sums within groups of rows."""

from fastreg.kernels.chunk import Chunk, padded
from fastreg.kernels.jit import Matrix, ReadIntVector, ReadMatrix, ReadVector, kernel


@kernel
def add_by_group(
    lines: ReadMatrix, factors: ReadVector, groups: ReadIntVector, sums: Matrix
) -> None:
    """Add each row's [1, lines] times its factor to its group's sums. A zero factor skips a row."""
    for i in range(len(groups)):
        if factors[i] != 0.0:
            sums[groups[i], 0] += factors[i]
            for j in range(len(lines)):
                sums[groups[i], j + 1] += factors[i] * lines[j, i]


@kernel
def add_entries_by_group(
    chunk: Chunk, factors: ReadVector, groups: ReadIntVector, sums: Matrix
) -> None:
    """Like `add_by_group`, for the chunk's sparse slots."""
    first_slot = padded(chunk.n_dense)
    for i in range(len(groups)):
        if factors[i] != 0.0:
            for at in range(chunk.entry_starts[i], chunk.entry_starts[i + 1]):
                slot = chunk.entry_slots[at]
                if slot >= 0:
                    sums[groups[i], slot - first_slot] += factors[i] * chunk.entry_values[at]
