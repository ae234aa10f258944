"""Reading an Arrow dataset. Several threads each read and sum up some Parquet row groups."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from fastreg.data.streams.sequential import QueryStream, Read, chunk_rows, in_order, naming
from fastreg.data.streams.stream import Batch
from fastreg.lazy import lazy
from fastreg.progress import Progress

T = TypeVar("T")
_BUFFER = 2**16  # bytes of a Parquet column that are read at a time
_MOST_READERS = 3  # each holds a chunk, and takes its turn at Python
_PART_ROWS = 2**18  # row groups are read together until they have so many
_DAMAGE = pa.ArrowException, OSError


class _Part(NamedTuple):
    """Consecutive row groups of a Parquet file."""

    file: ds.Fragment
    groups: Sequence[int]
    first_row: int
    n_rows: int


class DatasetStream(QueryStream):
    def __init__(self, dataset: ds.Dataset) -> None:
        super().__init__()
        self._dataset = dataset
        try:
            self._fragments = list(dataset.get_fragments())
        except ValueError:  # it is filtered, which only its own scanner knows how to do
            self._fragments = [dataset]

    def _empty(self) -> pa.Table:
        return self._dataset.schema.empty_table()

    def _schema(self, columns: Collection[str]) -> pa.Schema:
        schema = self._dataset.schema
        names = in_order(schema.names, columns)
        return pa.schema([(name, _roomy(schema.field(name).type)) for name in names])

    @lazy
    def _folder_levels(self) -> dict[str, Any]:
        """The order of each partition's labels, if it has one."""
        folders = getattr(self._dataset, "partitioning", None)
        levels = getattr(folders, "dictionaries", None)
        return dict(zip(folders.schema.names, levels, strict=True)) if folders and levels else {}

    @lazy
    def _parts(self) -> list[_Part]:
        """There are none unless all the files are Parquet, whose footers tell their lengths.

        Any options for reading them are left to Arrow's scanner, which knows them all.
        """
        parts: list[_Part] = []
        if not all(isinstance(each, ds.ParquetFileFragment) for each in self._fragments):
            return parts
        if self._fragments and not self._fragments[0].format.equals(ds.ParquetFileFormat()):
            return parts
        for file in self._fragments:
            with naming(file.path, *_DAMAGE):
                groups = [group for group in file.row_groups if group.num_rows]
            for group in groups:
                last = parts[-1] if parts else _Part(None, (), 0, 0)
                if last.file is file and last.n_rows < _PART_ROWS:
                    length = last.n_rows + group.num_rows
                    parts[-1] = _Part(file, [*last.groups, group.id], last.first_row, length)
                else:
                    parts.append(
                        _Part(file, [group.id], last.first_row + last.n_rows, group.num_rows)
                    )
        return parts

    def _read(self, columns: Collection[str]) -> Generator[Read, None, None]:
        schema = self._schema(columns)
        for part in self._parts:
            yield from _read_part(part, schema, self._folder_levels, use_threads=True)
        for number, fragment in enumerate(() if self._parts else self._fragments):
            name = getattr(fragment, "path", None) or f"part {number} of the dataset"
            with naming(name, *_DAMAGE):
                options = {"columns": schema.names, "batch_readahead": 2, "fragment_readahead": 1}
                if fragment is not self._dataset:
                    options["schema"] = self._dataset.schema
                scanned = fragment.scanner(**options).scan_batches()
                yield from _gathered(_checked(scanned, schema), name, len(schema))

    def reduce(
        self,
        task: Callable[[Batch], T],
        merge: Callable[[T, T], T],
        columns: Collection[str],
        *,
        positioned: bool = False,
    ) -> T:
        if len(parts := self._parts) < 2:
            return super().reduce(task, merge, columns)
        schema, stopped = self._schema({*columns, *self.pinned}), threading.Event()
        n_readers = min(self.threads, len(parts), _MOST_READERS)
        share, n_rows = -(-self.threads // n_readers), parts[-1].first_row + parts[-1].n_rows

        def results(part: _Part) -> Iterator[T]:
            first_row = part.first_row
            for table, length, name, _ in _read_part(
                part, schema, self._folder_levels, use_threads=share > 1
            ):
                yield Batch(table, length, first_row, name, threads=share).attempt(task)
                progress.advance(length)
                first_row += length
                if stopped.is_set():
                    return

        def merged(readers: ThreadPoolExecutor) -> Iterator[T]:
            pending: deque[Future[T]] = deque()
            for part in parts:
                work = functools.partial(functools.reduce, merge, results(part))
                pending.append(readers.submit(contextvars.copy_context().run, work))
                if len(pending) > 2 * n_readers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

        with Progress("Rows", n_rows) as progress, ThreadPoolExecutor(n_readers) as readers:
            try:
                total = functools.reduce(merge, merged(readers))
            finally:  # at an error or Ctrl-C, the others stop after their chunk
                stopped.set()
        self.note_rows(n_rows)
        return total


def _partition_keys(fragment: ds.Fragment, schema: pa.Schema, name: str | None) -> dict[str, Any]:
    """Return the values that a file's folders give. Any other column must be in the file."""
    known = ds.get_partition_keys(fragment.partition_expression)
    if lacking := {*schema.names} - {*fragment.physical_schema.names, *known}:
        raise ValueError(  # Arrow would fill it with nulls
            f"{name} has no column {min(lacking)!r}, which the dataset's schema has. "
            "Give every file the same columns."
        )
    return known


def _checked(scanned: Iterable[Any], schema: pa.Schema) -> Iterator[Any]:
    """Yield a scanner's batches, each from a file that has all the columns."""
    last = None
    for batch, fragment in scanned:
        if (path := getattr(fragment, "path", None)) != last:
            _partition_keys(fragment, schema, last := path)
        yield batch.cast(schema)


def _roomy(dtype: pa.DataType) -> pa.DataType:
    """Return a type in which batches can be joined: each may have a dictionary of its own."""
    is_coded = pa.types.is_dictionary(dtype)
    return pa.dictionary(pa.int32(), dtype.value_type, dtype.ordered) if is_coded else dtype


def _repeated(key: Any, dtype: pa.DataType, levels: Any, n_rows: int) -> pa.Array:
    if not pa.types.is_dictionary(dtype):
        return pa.repeat(pa.scalar(key, dtype), n_rows)
    levels = pa.array([key], dtype.value_type) if levels is None else levels
    code = None if key is None else levels.index(key).as_py()
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(code, pa.int32()), n_rows), levels)


def _read_part(
    part: _Part, schema: pa.Schema, levels: dict[str, Any], *, use_threads: bool
) -> Iterator[Read]:
    """Decode a little at a time. Arrow's scanner would hold several whole row groups."""
    fragment, name = part.file, part.file.path

    def conformed(batch: pa.RecordBatch) -> pa.RecordBatch:
        if batch.schema.equals(schema):
            return batch
        columns = [
            _repeated(known[field.name], field.type, levels.get(field.name), batch.num_rows)
            if field.name in known
            else batch[field.name]
            for field in schema
        ]
        return pa.record_batch(columns, names=schema.names).cast(schema)

    with naming(name, *_DAMAGE), fragment.open() as source:
        known = _partition_keys(fragment, schema, name)
        file = pq.ParquetFile(
            source,
            metadata=fragment.metadata,
            pre_buffer=not isinstance(fragment.filesystem, pa.fs.LocalFileSystem),
            buffer_size=_BUFFER,
            page_checksum_verification=True,
        )
        stored = [column for column in schema.names if column not in known]
        batches = file.iter_batches(chunk_rows(len(schema)), part.groups, stored, use_threads)
        yield from _gathered(map(conformed, batches), name, len(schema))


def _gathered(batches: Iterable[pa.RecordBatch], name: str, n_columns: int) -> Iterator[Read]:
    """Join small batches, since each chunk costs some Python."""
    waiting, n_rows = [], 0
    for batch in batches:
        waiting.append(batch)
        if (n_rows := n_rows + batch.num_rows) >= chunk_rows(n_columns) // 4:
            yield Read(pa.Table.from_batches(waiting).combine_chunks(), n_rows, name)
            waiting, n_rows = [], 0
    if n_rows:
        yield Read(pa.Table.from_batches(waiting).combine_chunks(), n_rows, name)
