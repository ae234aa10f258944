"""Bringing a short stream into memory, for the exact tests that few rows call for."""

from __future__ import annotations

from collections.abc import Collection
from operator import add
from typing import Any

import numpy as np

from fastreg.data.frames import Frame
from fastreg.data.parts import Array, take
from fastreg.data.storage import BOOLEAN, NUMBER, Column, as_column, has_rounded_labels
from fastreg.data.streams.stream import Batch, Stream


def collect(stream: Stream, columns: Collection[str]) -> Batch:
    """Return all the rows of these columns as one chunk."""
    is_table = stream.is_table

    def copied(batch: Batch) -> list[tuple[Any, dict[str, Array]]]:
        vectors = {label: _plain(as_column(v, label)) for label, v in (batch.vectors or {}).items()}
        if not is_table:
            X = batch.table
            X = np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else np.array(X)
            return [({"X": X}, vectors)]
        frame = Frame(batch.table)
        return [({n: _plain(frame.column(n)) for n in frame.names if n in columns}, vectors)]

    table, vectors = (
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        for parts in zip(*stream.reduce(copied, add, columns), strict=True)
    )
    return Batch(table if is_table else table["X"], stream.count_rows(), 0, "the data", vectors)


def _plain(column: Column) -> Array:
    if column.kind in (NUMBER, BOOLEAN) and not has_rounded_labels(column):
        return np.array(take(column.numbers(), 0, len(column)), column.float_type)
    factor = column.factor()
    return np.array([*factor.levels, None], object)[factor.codes]
