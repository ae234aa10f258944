"""Counting points in the cells of a grid, for figures of more points than can be drawn."""

from fastreg.kernels.jit import IntMatrix, Matrix, ReadVector, kernel


@kernel
def add_to_cells(
    x: ReadVector, y: ReadVector, window: ReadVector, counts: IntMatrix, firsts: Matrix
) -> None:
    """Count each point in its cell, and keep the first point of each cell in `firsts`.

    `window` is the left, right, bottom and top of the grid. Points with a NaN are passed over.
    """
    height, width = counts.shape
    left, bottom = window[0], window[2]
    across, up = width / (window[1] - left), height / (window[3] - bottom)
    for i in range(len(x)):
        column, row = (x[i] - left) * across, (y[i] - bottom) * up
        if column > -1.0 and row > -1.0:
            j, k = int(min(row, height - 1.0)), int(min(column, width - 1.0))
            if counts[j, k] == 0:
                firsts[0, j * width + k], firsts[1, j * width + k] = x[i], y[i]
            counts[j, k] += 1
