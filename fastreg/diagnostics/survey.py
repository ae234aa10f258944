"""One pass that finds the extreme rows and samples the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.diagnostics.influence import Deletion

N_WORST = 3
_MOST_TABLES = 64  # of candidates, before the extreme ones are picked from them


class Records(NamedTuple):
    """Some of the used rows, in order."""

    row: Floats
    predictor: Floats
    residual: Floats
    standard: Floats  # the standardised Pearson residual
    leverage: Floats
    cooks_distance: Floats
    rstudent: Floats
    response: Floats
    mean: Floats
    prior: Floats  # the given weight
    weight: Floats  # the working weight

    def worst(self, values: Floats) -> Integers:
        """Return the places of the largest few values, passing over NaN."""
        order = np.argsort(-values, kind="stable")[:N_WORST]
        return order[~np.isnan(values[order])]


def sample_rows(n_rows: int, n_used: int, size: int) -> Integers:
    """Return ascending positions, always the same, of which about `size` are of used rows."""
    if n_used <= size:
        return np.arange(n_rows)
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(n_rows, size * n_rows // n_used, replace=False, shuffle=False))


def _largest(values: Floats) -> list[int]:
    """Return the places of the largest few values, which it overwrites."""
    places = []
    for _ in range(N_WORST):
        place = int(values.argmax())
        if values[place] != values[place]:
            values[np.isnan(values)] = -np.inf
            place = int(values.argmax())
        places.append(place)
        values[place] = -np.inf
    return places


def _extreme(vectors: Sequence[Floats], n_ranked: int, *, has_gaps: bool) -> Integers:
    """Return the places of the worst few rows, and of both ends of each range.

    `vectors` are the fields of `Records` after the row.
    """
    if not len(vectors[0]):
        return np.zeros(0, np.int64)
    places = [place for vector in vectors[1 : 1 + n_ranked] for place in _largest(abs(vector))]
    for vector in (*vectors[:4], vectors[6]):
        values = np.nan_to_num(vector) if has_gaps else vector
        places += int(values.argmin()), int(values.argmax())
    return np.unique(places)


class Surveyed(NamedTuple):
    """Tables of the sampled and of the extreme rows among consecutive blocks."""

    samples: list[Floats]
    candidates: list[Floats]

    def then(self, later: Surveyed) -> Surveyed:
        samples, candidates = self.samples + later.samples, self.candidates + later.candidates
        if len(candidates) > _MOST_TABLES:
            table = np.hstack(candidates)
            samples, candidates = (
                [np.hstack(samples)],
                [table[:, _extreme([*table[1:]], 5, has_gaps=True)]],
            )
        return Surveyed(samples, candidates)

    def sample(self) -> Records:
        return Records(*np.hstack(self.samples))

    def extremes(self) -> Records:
        """Return rows that include the worst few by each measure, and both ends of each range."""
        return Records(*np.hstack(self.candidates))


class Survey:
    def __init__(self, view: FitView, sample_size: int) -> None:
        self._sampled = sample_rows(view.rows.n_rows, view.nobs, sample_size)

    def take(self, block: Block, deletion: Deletion) -> Surveyed:
        """Return the block's sampled rows, and those that may be extreme among all rows."""
        start, observed, predictor = block.first_row, block.observed, block.predictor
        vectors = [
            predictor,
            block.residual,
            deletion.standard_pearson,
            deletion.leverage,
            deletion.cooks_distance,
            deletion.rstudent,
            predictor + block.residual if observed is None else observed.response,
            predictor if observed is None else observed.mean,
            block.weight if observed is None else observed.prior,
            block.weight,
        ]
        first, stop = np.searchsorted(self._sampled, (start, start + len(predictor)))
        sampled = self._sampled[first:stop] - start
        used = slice(None) if block.used is None else np.flatnonzero(block.used)
        extreme = _extreme(
            [vector[used] for vector in vectors[:7]],
            4 if observed is None else 5,  # in least squares, rstudent has the standardised order
            has_gaps=deletion.leverage is not block.leverage,
        )
        if block.used is not None:
            sampled, extreme = sampled[block.used[sampled]], np.flatnonzero(block.used)[extreme]
        chosen = np.concatenate([sampled, extreme])
        table = np.stack([chosen + start, *(vector[chosen] for vector in vectors)])
        return Surveyed([table[:, : len(sampled)]], [table[:, len(sampled) :]])


def survey(view: FitView, sample_size: int) -> tuple[Records, Records]:
    """Return a sample of the rows, and the extreme ones."""
    take = Survey(view, sample_size).take
    found = view.gather(lambda block: take(block, Deletion(view, block)), Surveyed.then)
    return found.sample(), found.extremes()
