"""Reading chunks from an Arrow dataset, a polars query, a function or an iterator."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from fastreg.data.frames import Frame, is_frame
from fastreg.data.storage import is_instance
from fastreg.data.streams.sequential import Read, SequentialStream
from fastreg.data.streams.stream import Batch
from fastreg.lazy import lazy

_VALUES_PER_CHUNK = 2**22  # enough to hide Python's share
_FEWEST_ROWS, _MOST_ROWS = 2**12, 2**19
_BUFFER = 2**16  # bytes of a Parquet column that are read at a time


def _chunk_rows(n_columns: int) -> int:
    rows = min(max(_VALUES_PER_CHUNK // max(n_columns, 1), _FEWEST_ROWS), _MOST_ROWS)
    return 1 << (rows.bit_length() - 1)


def _in_order(names: Iterable[str], columns: Collection[str]) -> list[str]:
    """Even a pass that only counts the rows must read one column."""
    names = list(names)
    return [name for name in names if name in columns] or names[:1]


class _QueryStream(SequentialStream):
    """It has a schema, and can read some columns alone."""

    def _empty(self) -> Any:
        raise NotImplementedError

    @lazy
    def head(self) -> Batch:
        return Batch(self._empty(), 0, 0, "the schema")

    @lazy
    def sample(self) -> Batch:
        return self.first(lambda batch: batch, Frame(self.head.table).names)


class DatasetStream(_QueryStream):
    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset

    def _empty(self) -> Any:
        return self._dataset.schema.empty_table()

    def _read(self, columns: Collection[str]) -> Generator[Read, None, None]:
        import pyarrow as pa
        import pyarrow.dataset as ds

        dataset = self._dataset
        schema = pa.schema(map(dataset.schema.field, _in_order(dataset.schema.names, columns)))
        length = _chunk_rows(len(schema))
        try:
            fragments = dataset.get_fragments()
        except ValueError:  # it is filtered, which only its own scanner knows how to do
            fragments = [dataset]
        for number, fragment in enumerate(fragments):
            name = getattr(fragment, "path", None) or f"part {number} of the dataset"
            with _naming(name, pa.ArrowException, OSError):
                if fragment is not dataset:
                    known = ds.get_partition_keys(fragment.partition_expression)
                    stored = fragment.physical_schema.names
                    if lacking := {*schema.names} - {*stored, *known}:  # Arrow would give nulls
                        raise ValueError(
                            f"{name} has no column {min(lacking)!r}, which the dataset's schema "
                            "has. Give every file the same columns."
                        )
                if isinstance(fragment, ds.ParquetFileFragment):
                    batches = _parquet_batches(fragment, schema, known, length)
                else:
                    options = {} if fragment is dataset else {"schema": dataset.schema}
                    batches = fragment.to_batches(
                        columns=schema.names, batch_readahead=2, fragment_readahead=1, **options
                    )
                for table in _gathered(batches, length):
                    yield Read(table, table.num_rows, name)


@contextmanager
def _naming(name: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


def _parquet_batches(
    fragment: Any, schema: Any, known: Mapping[str, Any], length: int
) -> Iterator[Any]:
    """Decode a little at a time. Arrow's scanner would hold several whole row groups."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    groups = [group.id for group in fragment.row_groups]
    stored = [name for name in schema.names if name not in known]
    with fragment.open() as source:
        file = pq.ParquetFile(
            source,
            metadata=fragment.metadata,
            pre_buffer=not isinstance(fragment.filesystem, pa.fs.LocalFileSystem),
            buffer_size=_BUFFER,
            page_checksum_verification=True,
        )
        for batch in file.iter_batches(length, groups, stored) if groups else ():
            if not batch.schema.equals(schema):
                columns = [
                    pa.repeat(known[field.name], batch.num_rows)
                    if field.name in known
                    else batch[field.name]
                    for field in schema
                ]
                batch = pa.record_batch(columns, names=schema.names).cast(schema)
            yield batch


def _gathered(batches: Iterable[Any], length: int) -> Iterator[Any]:
    """Join small batches, since each chunk costs some Python."""
    import pyarrow as pa

    waiting, n_rows = [], 0
    for batch in batches:
        waiting.append(batch)
        if (n_rows := n_rows + batch.num_rows) >= length // 4:
            yield batch if len(waiting) == 1 else pa.Table.from_batches(waiting).combine_chunks()
            waiting, n_rows = [], 0
    if n_rows:
        yield pa.Table.from_batches(waiting).combine_chunks()


class LazyFrameStream(_QueryStream):
    def __init__(self, query: Any) -> None:
        super().__init__()
        self._query = query

    def _empty(self) -> Any:
        import polars as pl

        with _naming("The LazyFrame", pl.exceptions.PolarsError):
            return pl.DataFrame(schema=self._query.collect_schema())

    def _read(self, columns: Collection[str]) -> Generator[Read, None, None]:
        import polars as pl

        names = _in_order(self.head.table.columns, columns)
        query = self._query.select(pl.nth([*map(self.head.table.get_column_index, names)]))
        with _naming("The LazyFrame", pl.exceptions.PolarsError):
            tables = query.collect_batches(chunk_size=_chunk_rows(len(names)), maintain_order=True)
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
            raise ValueError("The data has no rows, so there is nothing to fit.")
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
