"""Reading a chunk's sparse entries with no branch and no test for a negative index.

Whether a row has a factor's baseline, and so no entry, is too random for the processor to guess.
"""

from __future__ import annotations

from typing import Any

from numba import types

from fastreg.kernels.simd import F64, I64, Code, Value, vectorised


@vectorised(types.UniTuple(types.uint64, 2))
def entry_span(code: Code, chunk: Any, row: Value) -> tuple[Value, Value]:
    """Return where the entries of a row, counted from the chunk's start, begin and end."""
    return chunk.entry_starts[row], chunk.entry_starts[row + 1]


@vectorised(types.Tuple((types.uint64, types.float64)))
def entry_at(code: Code, chunk: Any, at: Value) -> tuple[Value, Value]:
    """Return an entry's slot and value. Where there is none, they are the constant's and zero."""
    slot = chunk.entry_slots[at]
    mask = (slot >= 0).cast("sext", I64)
    return slot & mask, (chunk.entry_values[at].cast("bitcast", I64) & mask).cast("bitcast", F64)
