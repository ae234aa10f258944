"""The summary that starts a least-squares fit, and the refusal of one that cannot be solved."""

from __future__ import annotations

import numpy as np

from fastreg.data.design import Design
from fastreg.data.limits import check_summary_size
from fastreg.data.moments import Moments
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.kernels.factor import LARGEST_SUM_SQ, SMALLEST_SUM_SQ
from fastreg.passes.products import summarise


def checked_moments(design: Design, rows: Rows) -> Moments:
    check_summary_size(design.terms, design.term_widths)
    return check_moments(design, summarise(rows, centre=design.intercept))


def check_moments(design: Design, moments: Moments) -> Moments:
    """Refuse a summary of no rows, and sizes at which float64 has no room for a variance."""
    if not moments.nobs:
        raise ValueError(NO_WEIGHT)
    sum_sq, shift = moments.products.diagonal(), abs(moments.shift)
    varies = moments.products[0].astype(bool) | sum_sq.astype(bool) | (shift > 0) & (shift < 1e-140)
    wrong = varies & ~((sum_sq > SMALLEST_SUM_SQ) & (sum_sq < LARGEST_SUM_SQ))
    largest, smallest = sum_sq.argmax(), np.where(varies, sum_sq, np.inf).argmin()
    if wrong.any() or sum_sq[largest] / LARGEST_SUM_SQ > sum_sq[smallest]:
        labels = ("weights", *design.names[design.intercept :], design.response)
        if wrong.any():
            raise ValueError(
                f"The values of {labels[wrong.argmax()]!r} are too large or too small to square: "
                "their spread must be between about 1e-140 and 1e140. Rescale them."
            )
        raise ValueError(
            f"The spread of {labels[largest]!r} is over 1e140 times that of {labels[smallest]!r}, "
            "so a variance would not fit in a float. Rescale one of them."
        )
    return moments
