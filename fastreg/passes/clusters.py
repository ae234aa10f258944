"""Cross-products of sums within clusters."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.chunk import new_scratch, padded
from fastreg.kernels.groups import add_by_group
from fastreg.passes.blas import matmul
from fastreg.passes.products import Change, WorkingColumns
from fastreg.passes.ranges import for_pieces, row_time

_Made = list[tuple[Piece, Floats, int]]


def cluster_products(
    rows: Rows, shift: Floats, change: Change, factors: Floats, clusters: Integers
) -> Floats:
    """Sum the working columns times `factors` in each cluster, and return those sums' products."""
    working, n_clusters = WorkingColumns(rows, shift, change), int(clusters.max()) + 1
    dense = np.zeros((n_clusters, padded(working.n_dense)))
    entries: list[tuple[Floats, Integers, Integers]] = []
    checksums: list[int] = []

    def work(pieces: Iterator[Piece]) -> _Made:
        scratch = new_scratch(rows.n_dense)
        return [(piece, *working.dense(piece, scratch)) for piece in pieces]

    def merge(made: _Made) -> None:
        for (chunk, _), lines, checksum in made:
            span = slice(chunk.start, chunk.stop)
            add_by_group(lines, factors[span], clusters[span], dense)
            checksums.append(checksum)
            if len(chunk.entry_starts):
                row = np.repeat(np.arange(chunk.start, chunk.stop), np.diff(chunk.entry_starts))
                used = (chunk.entry_slots >= 0) & (factors[row] != 0)
                row, column = row[used], chunk.entry_slots[used] - padded(rows.n_dense)
                entries.append((chunk.entry_values[used] * factors[row], clusters[row], column))

    for_pieces(rows, work, merge, row_time(rows, 50), made_per_row=working.n_dense)
    rows.verify(sum(checksums))
    products = matmul(dense.T, dense)
    if entries:
        values, *cells = map(np.concatenate, zip(*entries, strict=True))
        sums = sparse.csr_array((values, cells), (n_clusters, len(rows.sparse_positions)))
        cross = sums.T @ dense
        products = np.block([[products, cross.T], [cross, (sums.T @ sums).toarray()]])
    return products[np.ix_(working.slots, working.slots)]
