"""Variance inflation, from a solution alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastreg.core.records import index_of
from fastreg.data.design import Design
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.exceptions import listed, warn
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul, one_blas_thread, one_thread_for

if TYPE_CHECKING:
    import pandas as pd


class Correlations:
    """Weighted, and about the means if there is an intercept. Aliased columns are left out."""

    def __init__(self, solution: Solution) -> None:
        from scipy.linalg.lapack import dtrtri

        kept = np.flatnonzero(solution.kept)
        first = int(solution.kept[0])
        self.positions: Integers = kept[first:]
        whitening = solution.shifted(solution.whitening)[:, kept]
        root = whitening
        if len(kept):
            with one_thread_for(whitening):
                root = np.tril(dtrtri(whitening, lower=1)[0])
        # Both are triangular, so dropping the constant's vector and column centres the others.
        self.whitening: Floats = whitening[first:, first:]
        self.root: Floats = root[first:, first:]  # times its transpose, the cross-products
        self.lengths: Floats = np.sqrt(np.einsum("ij,ij->i", self.root, self.root))
        self.means: Floats = root[1:, 0] / root[0, 0] if first else np.zeros(len(kept))  # shifted

    def part(self, columns: Integers) -> Correlations:
        """Return the spread of the columns at these places in `positions`, without the others."""
        from scipy.linalg.lapack import dtrtri

        part = object.__new__(Correlations)
        part.positions, part.lengths, part.means = (
            self.positions[columns],
            self.lengths[columns],
            self.means[columns],
        )
        with one_thread_for(self.root):
            part.root = np.transpose(np.linalg.qr(self.root[columns].T, mode="r"))
            part.whitening = np.tril(dtrtri(part.root, lower=1)[0])
        return part

    @lazy
    def unit_root(self) -> Floats:
        """Times its transpose, the correlation matrix."""
        return self.root / self.lengths[:, None]

    def correlations(self, columns: Integers) -> Floats:
        """Return the correlation matrix of the columns at these places in `positions`."""
        root = self.unit_root[columns]
        result = np.clip(matmul(root, root.T), -1.0, 1.0)
        np.fill_diagonal(result, 1.0)
        return result

    def kappa(self, columns: Integers) -> float:
        """Return the largest eigenvalue of that matrix over its smallest."""
        with one_thread_for(self.root):
            values = np.linalg.svd(self.unit_root[columns], compute_uv=False)
        return float(values[0] / values[-1]) ** 2


_IN_ALIAS = 0.03  # a column's part in the alias direction, in which rounding is well below 1


@dataclass(frozen=True)
class Inflation:
    """By term. A term that takes part in an exact dependence has no factor."""

    terms: tuple[str, ...]
    vif: Floats
    df: Integers
    dependent: Mask

    def table(self) -> pd.DataFrame:
        import pandas as pd

        if self.dependent.any():
            warn(
                f"No VIF for {listed(self.terms, self.dependent)}: some of their columns are "
                "constant, empty or an exact combination of others. Drop such a column."
            )
        columns = {"vif": self.vif, "df": self.df, "tolerance": 1 / self.vif}
        return pd.DataFrame(
            columns | {"se_factor": self.vif ** (0.5 / self.df)}, index_of(self.terms)
        )


def term_numbers(design: Design) -> Integers:
    """Return the term of each position; the constant's is -1."""
    return np.repeat(np.arange(-1, len(design.terms)), (1, *design.term_widths))


def inflation(
    design: Design, solution: Solution, spread: Correlations, total_weight: float
) -> Inflation:
    """Return each term's generalised VIF, and mark those in an exact dependence."""
    terms, widths = term_numbers(design), np.array(design.term_widths, np.int64)
    in_alias = ~solution.kept
    # Only what the other columns cannot supply counts: collinearity inflates rounding too.
    remainders = 1 / np.sqrt(np.einsum("ij,ij->j", spread.whitening, spread.whitening))
    parts = abs(solution.alias_direction[spread.positions]) * remainders
    in_alias[spread.positions] = parts > _IN_ALIAS * np.sqrt(total_weight)
    dependent = np.bincount(terms[1:], in_alias[1:], len(widths)) > 0
    return Inflation(design.terms, generalised_vif(design, spread, ~dependent), widths, dependent)


def generalised_vif(design: Design, spread: Correlations, wanted: Mask) -> Floats:
    """Return Fox and Monette's GVIF of the wanted terms, among the spread's columns; else NaN.

    It is the determinant of a term's block of the cross-products, times that of their inverse. For
    one column that is the usual VIF.
    """
    loadings, owners = (spread.whitening * spread.lengths).T, term_numbers(design)[spread.positions]
    vif = np.full(len(wanted), np.nan)
    vif[owners] = np.einsum("ij,ij->i", loadings, loadings)
    for term in np.flatnonzero((np.array(design.term_widths) > 1) & wanted):
        own = owners == term
        with np.errstate(over="ignore"):
            vif[term] = np.exp(_log_volume(loadings[own]) + _log_volume(spread.unit_root[own]))
    return np.where(wanted, np.maximum(vif, 1.0), np.nan)


def _log_volume(vectors: Floats) -> float:
    """Return the log determinant of the vectors' cross-products, without forming those."""
    with one_blas_thread():
        return 2 * float(np.log(abs(np.diagonal(np.linalg.qr(vectors.T, mode="r")))).sum())
