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
from fastreg.kernels.pack import hash_compressed
from fastreg.passes.rowwise import evaluate


def check_unchanged(rows: Rows) -> None:
    """Read the rows, which raises if they differ from an earlier reading."""
    if rows.stream is not None:  # that would cost a pass, and every pass checks
        return
    rows.check_readable()
    part = rows.parts[0] if len(rows.parts) == 1 else None
    if isinstance(part, Sparse) and part.matrix.format == "csc":
        rows.verify(_checksum_by_column(rows, part))
    else:
        evaluate(rows, np.zeros(len(rows.slots)), np.zeros((0, len(rows.slots))))
    if rows.read_again is not None:
        pairs = zip((rows.response, rows.weights, rows.offset), rows.read_again(), strict=True)
        if not all(_is_same(rows, *pair) for pair in pairs):
            raise ValueError(CHANGED)


def checksum_of(vector: Values | None, n_rows: int, weights: Values | None = None) -> int:
    """Return the checksum of rows that have only this response."""
    check_unchanged(rows := Rows(Columns(n_rows, [], vector), 1, weights, 1))
    return rows.checksum or 0


def _checksum_by_column(rows: Rows, part: Sparse) -> int:
    """Return what a pass would, without the copy by row that it needs."""
    matrix, checksum = part.matrix, checksum_of(rows.target, rows.n_rows, rows.weights)
    starts, places = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
    values = matrix.data.astype(float, copy=False)
    return checksum + hash_compressed(
        values, starts, places.view(np.uint32), rows.slots[part.positions]
    )


def _is_same(rows: Rows, first: Values | None, second: Values | None) -> bool:
    if first is second or first is None or second is None:
        return first is second
    with on_callers_stream(rows.device):
        old, new = (rows.place(take(values, 0, rows.n_rows)) for values in (first, second))
        return bool(((old == new) | ((old != old) & (new != new))).all())


def seal(rows: Rows) -> str:
    """Return the checksum as text, after a key. Two can be compared if their keys are equal.

    The key tells how the rows are laid out, and how this machine rounds a formula's functions.
    """
    if rows.checksum is None:
        check_unchanged(rows)
    return f"{rows.n_rows}-{rows.n_dense}-{_rounding()}:{rows.checksum:x}"


@cache
def _rounding() -> str:
    x = np.linspace(0.01, 7, 1000)
    results = np.log(x), np.exp(x), np.sin(x), np.tanh(x), x**x
    return hashlib.sha256(np.array(results, "<f8").tobytes()).hexdigest()[:8]
