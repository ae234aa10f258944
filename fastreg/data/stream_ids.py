"""A stream's column of ids, such as those of the groups that folds keep whole."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from fastreg.data.columnar import arrow_text
from fastreg.data.frames import Frame
from fastreg.data.levels import LevelFinder
from fastreg.data.limits import MAX_COLUMNS
from fastreg.data.parts import Array, Integers
from fastreg.data.storage import TEXT, as_column
from fastreg.data.stream_sources import factor_in, learn_levels
from fastreg.data.streams import Batch, Stream
from fastreg.exceptions import CHANGED
from fastreg.kernels.rows.tallies import hash_texts
from fastreg.lazy import lazy

_MOST_PENDING = 2**21  # rows of text that wait to be hashed


def _text_in(batch: Batch, name: str) -> Any:
    """Return a column of text as an Arrow array, or None if it is no such column."""
    column = Frame(batch.table).column(name)
    return arrow_text(column) if column.kind == TEXT and "pyarrow" in sys.modules else None


def _distinct_text(first: list[Any], second: list[Any]) -> list[Any]:
    """Join lists of text, the first of whose parts has no repeats. Each is hashed about once."""
    parts = first + second
    if any(part is None for part in parts):
        return [None]
    if second and sum(map(len, parts)) < _MOST_PENDING + 2 * len(parts[0]):
        return parts
    import pyarrow as pa

    whole = pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.large_string())
    if len(distinct := whole.unique()) > MAX_COLUMNS:
        return [None]
    return [pa.chunked_array([distinct])]


def _hashes(text: Any) -> Integers:
    result, first = np.empty(len(text), np.int64), 0
    for chunk in filter(len, text.chunks):
        _, starts, content = chunk.buffers()
        own = np.frombuffer(starts, np.int64, len(chunk) + 1, 8 * chunk.offset)
        hash_texts(np.frombuffer(content or b"", np.uint8), own, result[first : first + len(chunk)])
        first += len(chunk)
    return result


class StreamIds:
    """The levels of a column that may have millions, and each row's place among them.

    Text stays in Arrow, where Python would otherwise tidy and sort every chunk's labels.
    """

    def __init__(self, stream: Stream, label: str, name: str) -> None:
        self.name, spellings = name, None
        self._by_hash: Any = None  # the spellings' hashes, unless two are equal
        stream.require_rereading(f"Learning the labels of {label}")
        if (
            stream.is_table
            and name in Frame(stream.head.table)
            and _text_in(stream.head, name) is not None
        ):
            parts = stream.reduce(lambda batch: [_text_in(batch, name)], _distinct_text, [name])
            (spellings,) = _distinct_text(parts, [])
        if spellings is None:
            self.levels = learn_levels(stream, label, name)
        else:
            import pandas as pd

            factor, index = as_column(spellings, label).factor(), pd.Index(_hashes(spellings))
            self._by_hash = index if index.is_unique else None
            self.levels, self._codes = factor.levels, factor.codes

    @lazy
    def _finder(self) -> LevelFinder:
        return LevelFinder(self.levels)

    def codes(self, batch: Batch) -> Array:
        """A row with no label gets -1."""
        text = None if self._by_hash is None else _text_in(batch, self.name)
        is_whole = text is not None and not text.null_count
        if is_whole and (places := self._by_hash.get_indexer(_hashes(text))).min() >= 0:
            return self._codes[places]
        factor = factor_in(batch, "cv", self.name)
        if -1 in (found := self._finder.places(factor.levels)):
            raise ValueError(CHANGED)
        return np.array([*found, -1])[factor.codes]
