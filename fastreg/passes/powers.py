"""Sums of per-row vectors times powers of the columns, for one piece of the rows."""

import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.chunk import new_scratch
from fastreg.kernels.powers import N_POWERS, add_power_sums


def power_sums(
    rows: Rows,
    piece: Piece,
    shift: Floats,
    scales: Floats,
    extra: Floats,
    vectors: Floats,
    n_powered: int,
) -> Floats:
    """Return sums by [vector, power from 0 to 4, column]: the positions, then the `extra` lines.

    Columns are shifted and scaled first. For vectors after the first `n_powered`, only the extra
    lines have powers above 1. Vectors must be zero on rows that are left out.
    """
    sums = np.zeros((rows.n_slots + len(extra), len(vectors) * N_POWERS))
    shift, scales, scratch = (
        rows.shift_by_slot(shift),
        rows.by_slot(scales),
        new_scratch(rows.n_dense),
    )
    scales[0] = 1.0
    add_power_sums(piece.chunk, shift, scales, extra, vectors, n_powered, scratch, sums)
    by_position = np.concatenate([sums[rows.slots], sums[rows.n_slots :]])
    result = np.empty((len(vectors), N_POWERS + 1, len(by_position)))
    result[:, 1:] = by_position.T.reshape(len(vectors), N_POWERS, -1)
    result[:, 0] = result[:, 1, :1]
    return result
