"""Seeded data, quick enough to generate that each contestant's process makes its own copy."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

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
    """Return uniform columns and a noisy linear response, with `scale` of the rows."""
    n_rows = max(round(n_rows * scale), min(n_rows, 20 * n_columns))
    X, y = np.empty((n_rows, n_columns)), np.empty(n_rows)
    slopes = np.linspace(-1, 2, n_columns)

    def fill(rows: slice) -> None:
        rng = np.random.default_rng(rows.start)
        rng.random(out=X[rows])
        rng.standard_normal(out=y[rows])
        y[rows] += 1 + np.einsum("ij,j", X[rows], slopes)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, row_blocks(X)))
    return Sample(X, y)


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
