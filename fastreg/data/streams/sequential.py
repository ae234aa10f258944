"""Streams that this process reads from first to last, while another thread computes.

The chunks come from a polars query, a function or an iterator; dataset.py adds Arrow's files.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain
from operator import add
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastreg.data.frames import Frame, is_frame
from fastreg.data.parts import Array, take
from fastreg.data.storage import (
    BOOLEAN,
    DATE,
    NUMBER,
    Column,
    as_column,
    has_rounded_labels,
    is_instance,
)
from fastreg.data.streams.stream import NO_ROWS, Audit, Batch, Stream
from fastreg.lazy import lazy
from fastreg.progress import Progress

T = TypeVar("T")
_VALUES_PER_CHUNK = 2**23  # enough to hide Python's share
_FEWEST_ROWS, _MOST_ROWS = 2**12, 2**19


class Read(NamedTuple):
    table: Any
    n_rows: int
    name: str
    detach: Callable[[Any], Any] | None = None  # copies it, if reading on could overwrite it


class SequentialStream(Stream):
    def _read(self, columns: Collection[str]) -> Generator[Read, None, None]:
        raise NotImplementedError

    def _results(self, task: Callable[[Batch], T], columns: Collection[str]) -> Iterator[T]:
        """Read in the calling thread, which a database cursor requires, one chunk ahead."""
        pending: Future[T] | None = None
        n_rows, computing = 0, 0.0

        def timed(batch: Batch) -> T:
            nonlocal computing
            start = time.perf_counter()
            result = batch.attempt(task)
            computing = time.perf_counter() - start
            return result

        with (
            closing(self._read({*columns, *self.pinned})) as reads,
            ThreadPoolExecutor(1, "fastreg-stream") as helper,
            Progress("Rows", self.known_rows) as progress,
        ):
            start = time.perf_counter()
            for table, length, name, detach in reads:
                reading = time.perf_counter() - start
                if pending is not None:
                    yield pending.result()
                batch, pending = Batch(table, length, n_rows, name), None
                if length and detach and (not n_rows or reading < computing):  # no copy would pay
                    yield timed(batch)
                elif length:
                    batch = batch._replace(table=detach(table)) if detach else batch
                    pending = helper.submit(contextvars.copy_context().run, timed, batch)
                n_rows += length
                progress.advance(length)
                start = time.perf_counter()
            if pending is not None:
                yield pending.result()
        if n_rows or self.known_rows:
            self.note_rows(n_rows)

    def reduce(
        self,
        task: Callable[[Batch], T],
        merge: Callable[[T, T], T],
        columns: Collection[str],
        *,
        positioned: bool = False,
    ) -> T:
        results = self._results(task, columns)
        for first in results:
            return functools.reduce(merge, results, first)
        raise ValueError(NO_ROWS)

    def _in_turn(
        self, task: Callable[[Batch], T], columns: Collection[str]
    ) -> Generator[T, None, None]:
        n_rows = 0
        with closing(self._read({*columns, *self.pinned})) as reads:
            for table, length, name, _ in reads:
                if length:
                    yield Batch(table, length, n_rows, name).attempt(task)
                n_rows += length

    def lazily(
        self,
        task: Callable[[Batch], tuple[Any, Any]],
        columns: Collection[str],
        like: Any,
        audit: Audit | None = None,
    ) -> Chunks:
        def read() -> Iterator[Any]:
            results = self._results(task, columns)
            return (values for values, _ in results) if audit is None else audit(results)

        return Chunks(read, like)


class Chunks:
    """A result for each row of a stream. Iterating reads the stream, and yields each chunk's part.

    `compute()`, or `numpy.asarray`, joins the parts in memory.
    """

    def __init__(self, read: Callable[[], Iterator[Any]], like: Any) -> None:
        self._read, self._like = read, like

    def __iter__(self) -> Iterator[Any]:
        return self._read()

    def compute(self) -> Any:
        parts = list(self) or [self._like]
        if isinstance(self._like, np.ndarray):
            return np.concatenate(parts)
        import pandas as pd

        return pd.concat(parts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.compute(), dtype)

    def __repr__(self) -> str:
        return "<Chunks: iterate for each chunk's rows, or call compute() for all of them>"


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
    if column.kind == DATE and (times := column.originals()) is not None:
        return np.array(times)
    factor = column.factor()
    return np.array([*factor.levels, None], object)[factor.codes]


def chunk_rows(n_columns: int) -> int:
    rows = min(max(_VALUES_PER_CHUNK // max(n_columns, 1), _FEWEST_ROWS), _MOST_ROWS)
    return 1 << (rows.bit_length() - 1)


def in_order(names: Iterable[str], columns: Collection[str]) -> list[str]:
    """Even a pass that only counts the rows must read one column."""
    names = list(names)
    return [name for name in names if name in columns] or names[:1]


class QueryStream(SequentialStream):
    """It has a schema, and can read some columns alone."""

    def _empty(self) -> Any:
        raise NotImplementedError

    @lazy
    def head(self) -> Batch:
        return Batch(self._empty(), 0, 0, "the schema")

    @lazy
    def sample(self) -> Batch:
        return self.first(lambda batch: batch, Frame(self.head.table).names)


@contextmanager
def naming(name: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


class LazyFrameStream(QueryStream):
    def __init__(self, query: Any) -> None:
        super().__init__()
        if not hasattr(query, "collect_batches"):
            raise ImportError(
                "A LazyFrame needs polars 1.35 or later. Upgrade it, or call collect()."
            )
        self._query = query

    def _empty(self) -> Any:
        import polars as pl

        with naming("The LazyFrame", pl.exceptions.PolarsError):
            return pl.DataFrame(schema=self._query.collect_schema())

    def _read(self, columns: Collection[str]) -> Generator[Read, None, None]:
        import polars as pl

        names = in_order(self.head.table.columns, columns)
        query = self._query.select(pl.nth([*map(self.head.table.get_column_index, names)]))
        with naming("The LazyFrame", pl.exceptions.PolarsError):
            tables = query.collect_batches(chunk_size=chunk_rows(len(names)), maintain_order=True)
            for number, table in enumerate(tables):
                yield Read(table, table.height, f"chunk {number} of the LazyFrame")


class FunctionStream(SequentialStream):
    """The first chunk shows the columns, and the first pass goes on from it."""

    def __init__(self, open_frames: Callable[[], Iterable[Any]]) -> None:
        super().__init__()
        self._open_frames = open_frames
        self._names: set[str] | None = None
        self._begun: Iterator[Read] | None = None

    @lazy
    def head(self) -> Batch:
        reads = self._checked()
        if (first := next(reads, None)) is None:
            raise ValueError(NO_ROWS)
        self._begun = chain([first], reads)
        return Batch(first.table, first.n_rows, 0, first.name)

    def _read(self, columns: Collection[str]) -> Generator[Read, None, None]:
        begun, self._begun = self._begun, None
        yield from begun or self._checked()

    def _checked(self) -> Iterator[Read]:
        tables = self._open_frames()
        if is_frame(tables) or not isinstance(tables, Iterable):
            raise TypeError(
                f"The data's function returned a {type(tables).__name__}, where an iterator of "
                "frames is needed. Write it as a generator, with yield."
            )
        try:
            yield from self._alike(tables)
        finally:  # a reader that is left early would keep its file open
            if self.is_repeatable and is_instance(tables, "pandas.io.parsers", "TextFileReader"):
                tables.close()  # type: ignore[attr-defined]

    def _alike(self, tables: Iterable[Any]) -> Iterator[Read]:
        for number, table in enumerate(tables):
            name = f"chunk {number} of the stream"
            if not is_frame(table):
                raise TypeError(
                    f"Each chunk must be a pandas or polars frame, an Arrow table or a dict of "
                    f"columns, but {name} is a {type(table).__name__}."
                )
            frame = Batch(table, 1, None, name).attempt(lambda batch: Frame(batch.table))
            if not frame.n_rows:
                continue
            self._names = self._names or set(frame.names)
            if odd := self._names.symmetric_difference(frame.names):
                has = "has the extra" if min(odd) in frame else "lacks the"
                raise ValueError(
                    f"Every chunk must have the same columns, but {name} {has} column {min(odd)!r}."
                )
            is_mutable = isinstance(table, Mapping) or is_instance(table, "pandas", "DataFrame")
            yield Read(table, frame.n_rows, name, copy.deepcopy if is_mutable else None)


class IteratorStream(FunctionStream):
    is_repeatable = False

    def __init__(self, frames: Iterable[Any]) -> None:
        super().__init__(lambda: frames)
        self._is_spent = False

    def _read(self, columns: Collection[str]) -> Generator[Read, None, None]:
        if self._is_spent:
            self.require_rereading("This work")
        self._is_spent = True
        return super()._read(columns)

    def require_rereading(self, purpose: str) -> None:
        raise ValueError(
            f"{purpose} needs a second pass over the rows, but an iterator can be read only once. "
            "Pass a function that opens it anew, as lambda: pd.read_csv(path, chunksize=10**5)."
        )
