"""Variance inflation, from a solution alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastreg.data.design import Design
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.results import index_of
from fastreg.diagnostics.spread import Spread
from fastreg.exceptions import listed, warn
from fastreg.passes.blas import one_blas_thread
from fastreg.solvers.solution import Solution

if TYPE_CHECKING:
    import pandas as pd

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


def inflation(design: Design, solution: Solution, spread: Spread, total_weight: float) -> Inflation:
    """Return each term's generalised VIF, and mark those in an exact dependence."""
    terms, widths = term_numbers(design), np.array(design.term_widths, np.int64)
    in_alias = ~solution.kept
    # Only what the other columns cannot supply counts: collinearity inflates rounding too.
    remainders = 1 / np.sqrt(np.einsum("ij,ij->j", spread.whitening, spread.whitening))
    parts = abs(solution.alias_direction[spread.positions]) * remainders
    in_alias[spread.positions] = parts > _IN_ALIAS * np.sqrt(total_weight)
    dependent = np.bincount(terms[1:], in_alias[1:], len(widths)) > 0
    return Inflation(design.terms, generalised_vif(design, spread, ~dependent), widths, dependent)


def generalised_vif(design: Design, spread: Spread, wanted: Mask) -> Floats:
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


def _log_volume(lines: Floats) -> float:
    """Return the log determinant of the lines' cross-products, without forming those."""
    with one_blas_thread():
        return 2 * float(np.log(abs(np.diagonal(np.linalg.qr(lines.T, mode="r")))).sum())
