"""Listing the rows of shuffled folds."""

from typing import Any

from numba import cuda

from fastreg.kernels.folds import fold_of
from fastreg.kernels.gpu.primitives import device, launchable

_fold_of = device(fold_of)


@launchable()
def deal_rows(seed: int, rows: Any) -> None:
    """Fill a table by tile, fold and place in the tile. The last rows may lie past the end."""
    (n_tiles, n_folds, tile_rows), hand = rows.shape, cuda.grid(1)
    if hand < n_tiles * tile_rows:
        tile, place = hand // tile_rows, hand % tile_rows
        fold = _fold_of(hand * n_folds, n_folds, seed)
        for row in range(hand * n_folds, (hand + 1) * n_folds):
            rows[tile, fold, place] = row
            fold = fold + 1 if fold + 1 < n_folds else 0
