"""The rows of one shuffled fold."""

from typing import Any

from numba import cuda

from fastreg.kernels.folds import fold_of
from fastreg.kernels.gpu.primitives import device, launchable

_fold_of = device(fold_of)


@launchable()
def list_fold(fold: int, n_folds: int, seed: int, rows: Any) -> None:
    """Write the fold's row in each run of `n_folds` rows. The last may lie past the end."""
    run = cuda.grid(1)
    if run < len(rows):
        for row in range(run * n_folds, (run + 1) * n_folds):
            if _fold_of(row, n_folds, seed) == fold:
                rows[run] = row
