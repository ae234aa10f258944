"""Sums within clusters, and their cross-products."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Piece, Rows
from fastreg.data.stream_sources import check_one_type
from fastreg.kernels.rows.chunk import Scratch, padded
from fastreg.kernels.rows.tallies import add_by_group, add_entries_by_group
from fastreg.passes.driver import Cost, map_rows, row_time
from fastreg.passes.products import Change, WorkingColumns, mixed_products


class ClusterSums(NamedTuple):
    """A vector for each cluster."""

    dense: Floats
    entries: Any  # a sparse matrix of the other columns
    slots: Integers  # of each position, among the columns of both

    def products(self) -> Floats:
        products = mixed_products(self.dense, self.entries if self.entries.shape[1] else None)
        return products[np.ix_(self.slots, self.slots)]

    def in_order(self) -> ClusterSums:
        """Return them in a layout that does not depend on how the columns were stored."""
        width = self.dense.shape[1]
        is_sparse = self.slots >= width
        return ClusterSums(
            self.dense[:, self.slots[~is_sparse]],
            self.entries[:, self.slots[is_sparse] - width],
            np.argsort(np.argsort(is_sparse, kind="stable")),
        )


class LabelledSums(NamedTuple):
    """The sums of some chunks of a stream, in parts that may have clusters in common."""

    labels: list[Any]  # an array for each part
    parts: list[ClusterSums]

    @classmethod
    def of(cls, labels: Iterable[object], sums: ClusterSums) -> LabelledSums:
        return cls([np.fromiter(labels, object)], [sums.in_order()])

    def __add__(self, other: Any) -> Any:
        """Condense only when the vectors have doubled, so that time stays linear in the chunks."""
        total = LabelledSums(self.labels + other.labels, self.parts + other.parts)
        lengths = list(map(len, total.labels))
        return total.condensed() if lengths and sum(lengths) >= 2 * lengths[0] else total

    def condensed(self) -> LabelledSums:
        """Return one part, with one vector for each cluster."""
        import pandas as pd

        check_one_type((labels[0] for labels in self.labels), "cluster")
        codes, labels = pd.factorize(np.concatenate(self.labels))
        if sum(part.dense.nbytes for part in self.parts) > memory_size() / 8:
            raise ValueError(
                f"cluster has at least {len(labels):,} values, whose sums do not fit in memory. "
                "Use larger clusters."
            )
        adding = sparse.csr_array(
            (np.ones(len(codes)), (codes, np.arange(len(codes)))), (len(labels), len(codes))
        )
        dense = adding @ np.vstack([part.dense for part in self.parts])
        entries = adding @ sparse.vstack([part.entries for part in self.parts], format="csr")
        return LabelledSums([labels], [ClusterSums(dense, entries, self.parts[0].slots)])


def cluster_sums(
    rows: Rows,
    shift: Floats,
    change: Change,
    factors: Floats,
    clusters: Integers,
    are_single: bool = False,
) -> ClusterSums:
    """Sum the working columns times `factors` in each cluster.

    If the clusters `are_single` rows, threads cannot meet, and so each adds its own.
    """
    working, n_clusters = WorkingColumns(rows, shift, change), int(clusters.max()) + 1
    if (needed := 8 * n_clusters * padded(working.n_dense)) > memory_size() / 2:
        raise ValueError(
            f"These errors need {needed / 1e9:,.1f} GB, for the sums of {n_clusters:,} clusters or "
            "periods. Use larger ones."
        )
    dense = np.zeros((n_clusters, padded(working.n_dense)))
    entries: list[tuple[Floats, Integers, Integers]] = []
    shape = n_clusters, len(rows.sparse_positions)
    # A cell for each cluster and column costs less than sorting, unless entries are fewer.
    cells = np.zeros(shape) if math.prod(shape) <= rows.n_rows * rows.entries_per_row else None

    def add_dense(piece: Piece, columns: Floats) -> None:
        span = slice(piece.chunk.start, piece.chunk.stop)
        add_by_group(columns, factors[span], clusters[span], dense)

    def work(piece: Piece, scratch: Scratch) -> tuple[int, tuple[Piece, Floats]]:
        columns, checksum = working.dense(piece, scratch)
        if are_single:
            add_dense(piece, columns)
        return checksum, (piece, columns)

    def add_piece(made: tuple[Piece, Floats]) -> None:
        if not are_single:
            add_dense(*made)
        span = slice((chunk := made[0].chunk).start, chunk.stop)
        if len(chunk.entry_starts) and cells is not None:
            add_entries_by_group(chunk, factors[span], clusters[span], cells)
        elif len(chunk.entry_starts):
            row = np.repeat(np.arange(chunk.start, chunk.stop), np.diff(chunk.entry_starts))
            used = (chunk.entry_slots >= 0) & (factors[row] != 0)
            row, column = row[used], chunk.entry_slots[used] - padded(rows.n_dense)
            entries.append((chunk.entry_values[used] * factors[row], clusters[row], column))

    map_rows(rows, Cost(row_time(rows, 50), made_per_row=working.n_dense), work, add_piece)
    if not entries:
        return ClusterSums(
            dense, sparse.csr_array(shape if cells is None else cells), working.slots
        )
    values, *places = map(np.concatenate, zip(*entries, strict=True))
    return ClusterSums(dense, sparse.csr_array((values, places), shape), working.slots)
