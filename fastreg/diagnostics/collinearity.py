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
    """Return Fox and Monette's generalised VIF, which for one column is the usual one.

    It is the determinant of a term's block of the cross-products, times that of their inverse.
    """
    terms, widths = term_numbers(design), np.array(design.term_widths, np.int64)
    loadings, owners = (spread.whitening * spread.lengths).T, terms[spread.positions]
    by_column = np.einsum("ij,ij->i", loadings, loadings)
    in_alias = ~solution.kept
    # Only what the other columns cannot supply counts: collinearity inflates rounding too.
    parts = abs(solution.alias_direction[spread.positions]) * spread.lengths / np.sqrt(by_column)
    in_alias[spread.positions] = parts > _IN_ALIAS * np.sqrt(total_weight)
    dependent = np.bincount(terms[1:], in_alias[1:], len(widths)) > 0

    vif = np.full(len(widths), np.nan)
    vif[owners] = by_column
    for term in np.flatnonzero((widths > 1) & ~dependent):
        own = owners == term
        with np.errstate(over="ignore"):
            vif[term] = np.exp(_log_volume(loadings[own]) + _log_volume(spread.unit_root[own]))
    vif = np.where(dependent, np.nan, np.maximum(vif, 1.0))
    return Inflation(design.terms, vif, widths, dependent)


def _log_volume(lines: Floats) -> float:
    """Return the log determinant of the lines' cross-products, without forming those."""
    with one_blas_thread():
        return 2 * float(np.log(abs(np.diagonal(np.linalg.qr(lines.T, mode="r")))).sum())
