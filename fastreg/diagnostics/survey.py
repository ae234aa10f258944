"""One pass that finds the extreme rows and samples the rest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.diagnostics.influence import Deletion
from fastreg.diagnostics.subject import Block, Subject

N_WORST = 3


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


class Survey:
    """Give it each block's `take` through `add`, in row order."""

    def __init__(self, subject: Subject, sample_size: int) -> None:
        self._subject = subject
        self._sampled = sample_rows(subject.rows.n_rows, subject.nobs, sample_size)
        self._samples: list[Floats] = []
        self._extremes: list[Floats] = []

    def take(self, block: Block, deletion: Deletion) -> tuple[Floats, Floats]:
        """Return the block's sampled rows, and those that may be extreme among all rows."""
        span, observed = block.span, block.observed
        predictor = self._subject.predictor(block.trend, span)
        response = predictor + block.residual if observed is None else observed.response
        vectors = [
            predictor,
            block.residual,
            deletion.standard_pearson,
            deletion.leverage,
            deletion.cooks_distance,
            deletion.rstudent,
            response,
            predictor if observed is None else observed.mean,
            block.weight if observed is None else observed.prior,
            block.weight,
        ]
        first, stop = np.searchsorted(self._sampled, (span.start, span.stop))
        sampled = self._sampled[first:stop] - span.start
        used = slice(None) if block.used is None else np.flatnonzero(block.used)
        extreme = np.zeros(0, np.int64)
        if len(block.trend[used]):
            ranked = vectors[1:6] if observed is not None else vectors[1:5]
            places = [place for vector in ranked for place in _largest(abs(vector[used]))]
            for vector in (*vectors[:4], response):
                values = vector[used]
                if deletion.leverage is not block.leverage:
                    values = np.nan_to_num(values)
                places += int(values.argmin()), int(values.argmax())
            extreme = np.unique(places)
        if block.used is not None:
            sampled, extreme = sampled[block.used[sampled]], np.flatnonzero(block.used)[extreme]
        chosen = np.concatenate([sampled, extreme])
        table = np.stack([chosen + span.start, *(vector[chosen] for vector in vectors)])
        return table[:, : len(sampled)], table[:, len(sampled) :]

    def add(self, taken: tuple[Floats, Floats]) -> None:
        self._samples.append(taken[0])
        self._extremes.append(taken[1])

    def sample(self) -> Records:
        return Records(*np.hstack(self._samples))

    def extremes(self) -> Records:
        """Return rows that include the worst few by each measure, and both ends of each range."""
        return Records(*np.hstack(self._extremes))


def survey(subject: Subject, sample_size: int) -> tuple[Records, Records]:
    """Return a sample of the rows, and the extreme ones."""
    result = Survey(subject, sample_size)
    subject.scan(lambda block: result.take(block, Deletion(subject, block)), result.add)
    return result.sample(), result.extremes()
