"""What a fit remembers of the folds that made its choice, when it no longer has its rows."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from fastreg.data.folds import Folds, read_folds
from fastreg.models.training import Training


@dataclass(frozen=True)
class FoldRecipe:
    """A count of folds, "loo" or a column's name; None for folds that would have to be listed."""

    cv: int | str | None = None
    groups: str | None = None
    seed: int = 0

    @classmethod
    def of(cls, cv: Any, groups: Any, seed: int) -> FoldRecipe:
        if isinstance(cv, Integral | str) and isinstance(groups, str | None):
            return cls(cv if isinstance(cv, str) else int(cv), groups, seed)
        return cls(seed=seed)

    def folds(self, training: Training) -> Folds:
        """Make the folds again. Shuffled ones are no substitute for groups or for time order."""
        source = training.data.source
        if self.cv is None:
            raise ValueError(
                "Validation needs the folds that tuned this fit, but those given as a vector or a "
                "splitter do not outlast pickling or with_data(). Fit again, or give cv= and "
                "groups= as a count or a column's name."
            )
        return read_folds(self.cv, source.n_rows, source.frame, seed=self.seed, groups=self.groups)
