"""Reading rows only for their checksum, which is how every fit knows its data again.

Most passes make the checksum as they go, and hand it to `Rows.verify`.
"""

from __future__ import annotations

import hashlib
from functools import cache

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.device import on_callers_stream
from fastreg.data.parts import Sparse, Values, take
from fastreg.data.rows import Rows
from fastreg.exceptions import CHANGED
from fastreg.kernels.rows.hashing import hash_compressed, hash_rows
from fastreg.passes.driver import Cost, map_rows, row_time
from fastreg.passes.rowwise import evaluate


def check_unchanged(rows: Rows) -> None:
    """Read the rows, which raises if they differ from an earlier reading."""
    if rows.stream is not None:  # that would cost a pass, and every pass checks
        return
    if rows.device is None:
        hash_values(rows)
    else:
        evaluate(rows, np.zeros(len(rows.slots)), np.zeros((0, len(rows.slots))))
    if rows.read_again is not None:
        pairs = zip((rows.response, rows.weights, rows.offset), rows.read_again(), strict=True)
        if not all(_is_same(rows, *pair) for pair in pairs):
            raise ValueError(CHANGED)


def hash_values(rows: Rows) -> int:
    """Verify the checksum, and return a hash that is the same for these values in any container."""
    part = rows.parts[0] if len(rows.parts) == 1 else None
    if isinstance(part, Sparse) and part.matrix.format == "csc" and rows.keep is None:
        rows.check_readable()
        matrix = part.matrix  # as it is: a pass would first copy it by row
        starts, places = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
        entries = matrix.data.astype(float, copy=False), starts, places.view(np.uint32)
        checksum, of_entries = hash_compressed(*entries, rows.slots[part.positions])
        rest = Rows(Columns(rows.n_rows, [], rows.target), 1, rows.weights, rows.threads)
        of_rest = hash_values(rest)
        rows.verify(checksum + (rest.checksum or 0))
        return (of_entries + of_rest) % 2**64
    zeros, hashes = np.zeros(rows.n_dense), list[int]()
    cost = Cost(row_time(rows, 10))
    map_rows(
        rows, cost, lambda piece, scratch: hash_rows(piece.chunk, zeros, scratch), hashes.append
    )
    return sum(hashes) % 2**64


def _is_same(rows: Rows, first: Values | None, second: Values | None) -> bool:
    if first is second or first is None or second is None:
        return first is second
    with on_callers_stream(rows.device):
        old, new = (rows.place(take(values, 0, rows.n_rows)) for values in (first, second))
        return bool(((old == new) | ((old != old) & (new != new))).all())


def seal(rows: Rows) -> str:
    """Return the values' hash as text, after a key. Two can be compared if their keys are equal.

    The key tells how the rows are laid out, and how this machine rounds a formula's functions.
    """
    return f"{rows.n_rows}-{rows.n_dense}-{_rounding()}:{hash_values(rows):x}"


@cache
def _rounding() -> str:
    x = np.linspace(0.01, 7, 1000)
    results = np.log(x), np.exp(x), np.sin(x), np.tanh(x), x**x
    return hashlib.sha256(np.array(results, "<f8").tobytes()).hexdigest()[:8]
