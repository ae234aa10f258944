"""A GLM's rows: the response itself beside the predictors, and the offset apart."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fastreg.data.design import Columns, Design, Source
from fastreg.data.device import is_on_device, on_callers_stream, on_host
from fastreg.data.factors import row_ranges
from fastreg.data.parts import Computed, Floats, Mask, Values, take
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.models.generalised.family import Family
from fastreg.models.opening import response_width
from fastreg.models.training import Data
from fastreg.passes.chunks import over_chunks
from fastreg.passes.glm import Outcomes, describe_response, merge_outcomes
from fastreg.passes.screen import NotFiniteError


def glm_rows(columns: Columns, n_columns: int, weights: Values | None, threads: int) -> Rows:
    """Return rows whose last column is the response itself, with the offset kept apart."""
    rows = Rows(columns._replace(offset=None), n_columns, weights, threads)
    if (offset := columns.offset) is not None:
        rows.offset = on_host(offset) if rows.device is None else rows.place(offset)  # type: ignore[arg-type]
    return rows


def without_predictors(rows: Rows) -> Rows:
    columns = Columns(rows.n_rows, [], rows.response, rows.offset, rows.keep)
    return glm_rows(columns, 1, rows.weights, rows.threads)


def _stored(values: Values, n_rows: int) -> Floats:
    """Compute a column once, rather than in every iteration."""
    if is_on_device(first := take(values, 0, 1)):
        with on_callers_stream(first.device):
            return take(values, 0, n_rows).astype(float)
    result = np.empty(n_rows)
    for start, stop in row_ranges(n_rows):
        result[start:stop] = take(values, start, stop)
    return result


class OutcomeData(Data):
    """Binds a GLM's rows. Counts of successes become shares, and their trials join the weights."""

    def __init__(self, data: Data, family: Family, failures: Values | None = None) -> None:
        """`failures` is the second column of an (X, y) response. A formula has its own."""
        self.__dict__.update(data.__dict__)
        self.family, self.failures = family, failures
        self.trials: Floats | None = None
        width = response_width(self.source) + (failures is not None)
        if width > 1 + family.is_binomial:
            raise ValueError(
                f"The response has {width} columns. A GLM takes one, or for the binomial family "
                "two: successes and failures."
            )
        self.has_counts = width == 2
        if failures is not None:
            self._vectors = {**self._vectors, "The second column of y": failures}

    def with_source(self, source: Source) -> OutcomeData:
        """Return the data for other terms, with the same response."""
        data = OutcomeData(self, self.family, self.failures)
        data.source = source
        return data

    def _chunk_kind(self) -> Callable[[Data], Data]:
        return partial(OutcomeData, family=self.family)

    def _bind_in_memory(self, keep: Mask | None) -> tuple[Design, Rows]:
        design, columns = self._columns(keep)
        response, weights, offset = self._copy_vectors(columns)
        copied = columns._replace(response=response, offset=offset)
        rows = glm_rows(copied, 1 + sum(design.term_widths), weights, self._threads)
        rows.read_again = partial(self._copy_vectors, columns)
        return design, rows

    def _copy_vectors(self, columns: Columns) -> tuple[Values, Values | None, Values | None]:
        """Return the response, weights and offset, computing once any that must be computed."""
        n_rows, response, weights = columns.n_rows, columns.response, self._vectors.get("weights")
        assert response is not None
        offset = self._whole_offset(columns)
        if self.has_counts:
            response, trials = self._shares(response, n_rows)
            weights = trials if weights is None else on_host(take(weights, 0, n_rows)) * trials
        elif isinstance(response, Computed):
            response = _stored(response, n_rows)
        return response, weights, None if offset is None else _stored(offset, n_rows)

    def _shares(self, response: Values, n_rows: int) -> tuple[Floats, Floats]:
        """Return each row's share of successes, -1 if a count is negative, and its trials."""
        shares, trials = np.zeros((2, n_rows))
        for start, stop in row_ranges(n_rows):
            counts = np.asarray(take(response, start, stop), float)
            if self.failures is not None:
                counts = np.column_stack([counts, take(self.failures, start, stop)])
            total = trials[start:stop] = abs(counts).sum(axis=1)
            with np.errstate(invalid="ignore"):
                np.divide(counts[:, 0], total, out=shares[start:stop], where=total != 0)
            shares[start:stop][(counts < 0).any(axis=1)] = -1.0
        if self.trials is None:  # a later reading is only compared with the first
            self.trials = trials
        return shares, trials

    def describe(self, design: Design, rows: Rows) -> Outcomes:
        """Summarise the response, and refuse one that the family does not allow."""
        distribution, name = self.family.distribution, design.response
        if rows.stream is None:
            outcomes = self._describe(name, rows)
        else:
            outcomes = over_chunks(
                rows,
                lambda chunk: chunk.data._describe(name, chunk),
                lambda *parts: merge_outcomes(distribution, list(parts)),
            )
        if not outcomes.nobs:
            raise ValueError(NO_WEIGHT)
        return outcomes

    def _describe(self, name: str, rows: Rows) -> Outcomes:
        family = self.family
        outcomes = describe_response(rows, family.distribution, self.trials)
        if outcomes.nobs and (family.forbids(outcomes.lowest) or family.forbids(outcomes.highest)):
            assert rows.response is not None
            y = on_host(take(rows.response, 0, rows.n_rows))
            wrong = family.forbids(y)
            for used in rows.keep, self.screen():
                wrong &= True if used is None else used
            if rows.weights is not None:
                wrong &= on_host(take(rows.weights, 0, rows.n_rows)) > 0
            if not wrong.any():  # those rows are incomplete, and will be dropped
                raise NotFiniteError
            row = int(wrong.argmax())
            found = "has a negative count" if self.has_counts else f"is {y[row]:g}"
            need = "made of counts" if self.has_counts else family.requirement
            if name in getattr(self.source.frame, "events", ()):
                found, need = "has a third label", "one of two"
            raise ValueError(
                f"The response {name} {found} in row {row} (counting from 0), "
                f"but for the {family.name} family it must be {need}."
            )
        return outcomes
