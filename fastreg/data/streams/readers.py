"""Reading chunks from a polars query, a function or an iterator."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from fastreg.data.frames import Frame, is_frame
from fastreg.data.storage import is_instance
from fastreg.data.streams.sequential import Read, SequentialStream
from fastreg.data.streams.stream import NO_ROWS, Batch
from fastreg.lazy import lazy

_VALUES_PER_CHUNK = 2**23  # enough to hide Python's share
_FEWEST_ROWS, _MOST_ROWS = 2**12, 2**19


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
