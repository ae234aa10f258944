"""What solving a path gives, whatever the family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats

FEWEST_FOLD_ROWS = 3  # on average; with fewer, a standard error comes from rows rather than folds
MOST_FOLDS = 20_000  # that each need a path

# A fold's mean held-out loss by λ, the total weight of those rows, and its misses by λ.
FoldLoss = tuple[Floats, float, Floats]


def check_fold_count(n_folds: int) -> None:
    if n_folds > MOST_FOLDS:
        raise ValueError(
            f"cv asks for {n_folds:,} folds, each of which needs a path of its own; the limit is "
            f"{MOST_FOLDS:,}. Use fewer, such as cv=10."
        )


class Trace(NamedTuple):
    """Solutions, one for each λ."""

    lambdas: Floats
    coefs: Floats  # in the data's units; the first of each line is the intercept, or zero
    deviance: Floats
    misses: Floats  # above 1 where the tolerance was not reached

    @property
    def n_slopes(self) -> Floats:
        """The number that are not zero, at each λ."""
        return np.count_nonzero(self.coefs[:, 1:], axis=1).astype(float)


class Curve(NamedTuple):
    """Held-out loss by λ."""

    mean: Floats
    se: Floats
    misses: Floats  # the worst of any fold

    @classmethod
    def of(cls, folds: Sequence[FoldLoss]) -> Curve:
        if not folds:
            raise ValueError("cv holds out no row that is complete and has positive weight.")
        losses, weights, misses = map(np.array, zip(*folds, strict=True))
        mean = np.average(losses, 0, weights)
        unit = np.where(mean > 0, mean, 1.0)  # the squares of losses could leave the range
        spread = np.average(((losses - mean) / unit) ** 2, 0, weights)
        se = unit * np.sqrt(spread / ((len(weights) - 1) or np.nan))
        return cls(mean, se, misses.max(axis=0))
