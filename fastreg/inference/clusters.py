"""Sums within clusters, and their cross-products."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastreg.data.factors import row_ranges
from fastreg.data.limits import memory_size
from fastreg.data.parts import Array, Floats, Integers
from fastreg.data.rows import Rows
from fastreg.data.stream_sources import check_one_type
from fastreg.kernels.rows.chunk import padded
from fastreg.kernels.rows.tallies import add_entries_by_group
from fastreg.passes.level_sums import dense_layout, sums_by_level, table_width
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
    rows: Rows, shift: Floats, change: Change, factors: Floats, clusters: Array
) -> ClusterSums:
    """Sum the working columns times `factors` in each cluster. A row in none has a zero factor."""
    working, n_clusters = WorkingColumns(rows, shift, change), int(clusters.max()) + 1
    width, codes = table_width(working.n_dense), np.ascontiguousarray(clusters, np.int32)
    if (needed := 8 * n_clusters * width) > memory_size() / 2:
        raise ValueError(
            f"These errors need {needed / 1e9:,.1f} GB, for the sums of {n_clusters:,} clusters or "
            "periods. Use larger ones."
        )
    is_changed = len(change.positions) or (np.diff(rows.dense_positions) < 0).any()
    own_shift = np.zeros(working.n_dense) if is_changed else rows.shift_by_slot(shift)
    layout = dense_layout(working.n_dense, own_shift, codes[None])
    dense = sums_by_level(
        rows, layout, n_clusters, n_clusters, factors, working if is_changed else None
    )[0]
    slots = working.slots + (width - padded(working.n_dense)) * (working.slots >= working.n_dense)
    return ClusterSums(dense, _sparse_sums(rows, factors, codes, n_clusters), slots)


def _sparse_sums(rows: Rows, factors: Floats, clusters: Array, n_clusters: int) -> Any:
    entries: list[tuple[Floats, Integers, Integers]] = []
    shape = n_clusters, len(rows.sparse_positions)
    if not shape[1]:
        return sparse.csc_array(shape)
    # A cell for each cluster and column costs less than sorting, unless entries are fewer.
    cells = np.zeros(shape) if math.prod(shape) <= rows.n_rows * rows.entries_per_row else None
    for start, stop in row_ranges(rows.n_rows):
        chunk = rows.piece(start, stop).chunk
        if cells is not None:
            add_entries_by_group(chunk, factors[start:stop], clusters[start:stop], cells)
            continue
        row = np.repeat(np.arange(start, stop), np.diff(chunk.entry_starts))
        used = (chunk.entry_slots >= 0) & (factors[row] != 0)
        row, column = row[used], chunk.entry_slots[used] - padded(rows.n_dense)
        entries.append((chunk.entry_values[used] * factors[row], clusters[row], column))
    if cells is not None:
        return sparse.csr_array(cells)
    values, *places = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((values, places), shape)
