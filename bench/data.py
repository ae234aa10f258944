"""Seeded data, quick enough to generate that each contestant's process makes its own copy."""

from typing import NamedTuple

import numpy as np

from fastreg import make_regression

BLOCK_VALUES = 1 << 17  # a block of rows stays in cache


class Sample(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    codes: np.ndarray | None = None  # each row's level of a factor


def row_blocks(X: np.ndarray) -> list[slice]:
    step = max(BLOCK_VALUES // X.shape[1], 1024)
    return [slice(start, start + step) for start in range(0, len(X), step)]


def shape_name(n_rows: int, n_columns: int) -> str:
    for size, suffix in (1_000_000, "M"), (1000, "k"):
        if n_rows >= size:
            return f"{n_rows / size:g}{suffix}×{n_columns:,}"
    return f"{n_rows}×{n_columns:,}"


def linear_sample(n_rows: int, n_columns: int, scale: float) -> Sample:
    """Return independent columns and a noisy linear response, with `scale` of the rows."""
    n_rows = max(round(n_rows * scale), min(n_rows, 20 * n_columns))
    return Sample(*make_regression(n_rows, n_columns))


def fortran(X: np.ndarray) -> np.ndarray:
    """Return a column-major copy; by blocks, that is several times faster than NumPy's."""
    copy = np.empty(X.shape, X.dtype, order="F")
    for rows in row_blocks(X):
        copy[rows] = X[rows]
    return copy


def with_ones(X: np.ndarray, order: str) -> np.ndarray:
    design = np.ones((len(X), X.shape[1] + 1), order=order)
    for rows in row_blocks(X):
        design[rows, 1:] = X[rows]
    return design


def named_columns(X: np.ndarray) -> dict[str, np.ndarray]:
    return {f"x{j}": column for j, column in enumerate(fortran(X).T)}


def gram(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the cross-products of [1, X, y], without making that matrix."""
    sides = np.stack([np.ones(len(y)), y])
    corners, (sums, scores) = sides @ sides.T, sides @ X
    top, bottom = (
        np.r_[corners[0, 0], sums, corners[0, 1]],
        np.r_[corners[1, 0], scores, corners[1, 1]],
    )
    return np.vstack([top, np.c_[sums, X.T @ X, scores], bottom])


def fold_grams(X: np.ndarray, y: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    chosen = (np.flatnonzero(labels == k) for k in range(labels.max() + 1))
    return [gram(X.take(rows, axis=0), y[rows]) for rows in chosen]
