"""Streams that this process reads from first to last, while another thread computes."""

from __future__ import annotations

import contextvars
import functools
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from fastreg.data.frames import Frame
from fastreg.data.parts import Array, take
from fastreg.data.storage import BOOLEAN, NUMBER, Column, as_column, has_rounded_labels
from fastreg.data.streams.stream import NO_ROWS, Audit, Batch, Stream
from fastreg.progress import Progress

if TYPE_CHECKING:
    from collections.abc import Generator

T = TypeVar("T")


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
    factor = column.factor()
    return np.array([*factor.levels, None], object)[factor.codes]
