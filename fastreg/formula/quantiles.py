"""A column's exact quantiles, by R's default rule: in memory, or in a few passes of a stream."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.formula.orthogonal import Blocks

_MOST_BINS = 2**17


def _ranks(n: int, shares: Floats) -> Integers:
    """Return the ranks on either side of each quantile, (2, shares)."""
    if not n:
        raise ValueError("it has no values from which to place knots or breaks.")
    places = (n - 1) * shares
    return np.array([np.floor(places), np.ceil(places)], np.int64)


def _between(n: int, shares: Floats, sides: Floats) -> Floats:
    fractions = (n - 1) * shares % 1
    mixed = (1 - fractions) * sides[0] + fractions * sides[1]
    return np.where(sides[0] == sides[1], sides[0], mixed)


def quantiles(blocks: Blocks, n_rows: int, shares: Floats) -> Floats:
    values, n = np.empty(n_rows), 0
    for block in blocks():
        values[n : n + len(block)], n = block, n + len(block)
    values[:n].sort()  # NumPy vectorises this, but not a partition at several places
    return _between(n, shares, values[_ranks(n, shares)])


def _in_order(bits: Integers) -> Integers:
    """Turn the bits of floats into integers in the same order, or back."""
    return bits ^ ((bits >> 63) & np.int64(2**63 - 1))


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of values by their leading bits, as many as there is room for. They add up.

    Each later pass counts only the values in the bins that hold a quantile, until bins are values.
    """

    shares: Floats
    bins: Integers  # rising
    counts: Integers
    dropped_bits: int = 0
    sought: tuple[int, Integers] | None = None  # after a pass: n, and the ranks among those left

    @classmethod
    def of(cls, blocks: Blocks, shares: Floats, earlier: Histogram | None) -> Histogram:
        keys = _in_order(np.concatenate([np.zeros(0), *blocks()]).view(np.int64))
        sought = None
        if earlier is not None:
            n, ranks, places = earlier._located()
            keys = keys[np.isin(keys >> earlier.dropped_bits, earlier.bins[places])]
            passed_over = np.where(np.isin(np.arange(len(earlier.bins)), places), 0, earlier.counts)
            sought = n, ranks - np.cumsum(passed_over)[places]
        return cls(shares, *np.unique(keys, return_counts=True), 0, sought)._tidied()

    def __add__(self, other: Histogram) -> Histogram:
        dropped = max(self.dropped_bits, other.dropped_bits)
        bins = np.concatenate([own.bins >> (dropped - own.dropped_bits) for own in (self, other)])
        order = np.argsort(bins, kind="stable")
        counts = np.append(self.counts, other.counts)[order]
        return replace(self, bins=bins[order], counts=counts, dropped_bits=dropped)._tidied()

    def _tidied(self) -> Histogram:
        more, changes = 0, self.bins[1:] ^ self.bins[:-1]
        while np.count_nonzero(changes >> more) >= _MOST_BINS:
            more += 1
        bins, firsts = np.unique(self.bins >> more, return_index=True)
        counts = np.add.reduceat(self.counts, firsts)
        return replace(self, bins=bins, counts=counts, dropped_bits=self.dropped_bits + more)

    def _located(self) -> tuple[int, Integers, Integers]:
        """Return n, the ranks that are sought, and the places of their bins."""
        n, ranks = self.sought or (total := int(self.counts.sum()), _ranks(total, self.shares))
        return n, ranks, np.cumsum(self.counts).searchsorted(ranks, "right")

    def quantiles(self) -> Floats | None:
        """Return None if that takes another pass."""
        n, _, places = self._located()
        values = _in_order(self.bins[places]).view(float)
        return None if self.dropped_bits else _between(n, self.shares, values)
