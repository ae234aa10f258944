"""Dask arrays and frames. Dask runs each task where its partition is, and merges in a tree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Generator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import dask
import numpy as np

from fastreg.data.frames import read_numbers
from fastreg.data.parts import take
from fastreg.data.storage import CATEGORY, TEXT, as_column, is_instance
from fastreg.data.streams.stream import Audit, Batch, Key, Stream
from fastreg.lazy import lazy
from fastreg.progress import Progress

if TYPE_CHECKING:
    from dask.delayed import Delayed


T = TypeVar("T")
_FAN_IN = 8
_SAMPLE_ROWS = 1000
_ATTACHED = "fastreg attached "  # starts the name of a column that holds y, weights or an offset


def dask_stream(data: Any) -> Stream:
    if is_instance(data, "dask.array", "Array"):
        return _ArrayStream(data)
    if data.ndim == 1:
        data = data.to_frame("x0" if data.name is None else data.name)
    return _FrameStream(data)


class _Merged(NamedTuple):
    lengths: list[int]  # of the partitions
    results: list[Any]  # one, or none if they are all empty


class _Job(NamedTuple):
    """What a worker needs besides its partition."""

    task: Callable[[Batch], Any]
    merge: Callable[[Any, Any], Any] | None
    unpack: Callable[..., tuple[Any, dict[str, Any]]]

    def batch(self, number: int, first_row: int | None, *parts: Any) -> Batch:
        table, vectors = self.unpack(*parts)
        # Dask runs a task on each core.
        return Batch(table, table.shape[0], first_row, f"partition {number}", vectors, threads=1)


def _leaf(job: _Job, *place: Any) -> _Merged:
    batch = job.batch(*place)
    return _Merged([batch.n_rows], [batch.attempt(job.task)] if batch.n_rows else [])


def _branch(job: _Job, *children: _Merged) -> _Merged:
    results = [result for child in children for result in child.results]
    assert job.merge is not None
    lengths = [length for child in children for length in child.lengths]
    return _Merged(lengths, [functools.reduce(job.merge, results)] if results else [])


def _values(job: _Job, like: Any, *place: Any) -> Any:
    batch = job.batch(*place)
    return batch.attempt(job.task)[0] if batch.n_rows else like


def _done(_: object) -> None:
    """Marks a partition as finished, without keeping its result."""


def _opaque(value: object) -> Delayed:
    """Put a value in the graph once, where Dask will neither hash nor search it."""
    return dask.delayed(value, traverse=False, pure=False)


def _compute(root: Delayed, leaves: Sequence[Delayed]) -> Any:
    with Progress("Partitions", len(leaves)) as progress:
        if not progress.may_show:
            return root.compute()
        client = getattr(dask.base.get_scheduler(collections=[root]), "__self__", None)
        if client is None:
            from dask.callbacks import Callback

            keys = {leaf.key for leaf in leaves}
            with Callback(posttask=lambda key, *_: progress.advance(key in keys)):
                return root.compute()
        from distributed import as_completed

        result, *marks = client.compute([root, *map(dask.delayed(_done), leaves)])
        try:
            for mark in as_completed(marks, client.loop):
                if mark.status != "finished":
                    break
                progress.advance()
            return result.result()
        finally:  # after Ctrl-C a traceback would keep them, and the workers would go on
            for future in result, *marks:
                future.release()


class _DaskStream(Stream):
    has_separate_chunks = True

    def __init__(self) -> None:
        super().__init__()
        self._lengths: list[int] | None = None

    def _partitions(self, columns: Collection[str]) -> list[tuple[Any, ...]]:
        """Return the delayed parts of each partition."""
        raise NotImplementedError

    def _job(
        self, task: Callable[[Batch], Any], merge: Callable[[Any, Any], Any] | None = None
    ) -> _Job:
        raise NotImplementedError

    def _places(self, columns: Collection[str], positioned: bool) -> list[tuple[Any, ...]]:
        partitions = self._partitions({*columns, *self.pinned})
        if self._lengths is not None and len(self._lengths) != len(partitions):
            self._lengths = None  # Dask may cut a frame in another way when it reads other columns
        if positioned and self._lengths is None:
            self.reduce(lambda _: None, lambda *_: None, columns)
        starts = (
            [None] * len(partitions) if self._lengths is None else [0, *accumulate(self._lengths)]
        )
        return [(k, starts[k], *parts) for k, parts in enumerate(partitions)]

    def reduce(
        self,
        task: Callable[[Batch], T],
        merge: Callable[[T, T], T],
        columns: Collection[str],
        *,
        positioned: bool = False,
    ) -> T:
        job, branch = _opaque(self._job(task, merge)), dask.delayed(_branch)
        leaf = dask.delayed(_leaf)
        level = leaves = [leaf(job, *place) for place in self._places(columns, positioned)]
        while len(level) > 1:
            level = [branch(job, *level[i : i + _FAN_IN]) for i in range(0, len(level), _FAN_IN)]
        lengths, results = _compute(level[0], leaves)
        self.note_rows(sum(lengths))
        if self._lengths is not None and lengths != self._lengths:
            raise ValueError(
                "The partitions have other lengths each time that Dask computes them. "
                "Call .persist() on the data first."
            )
        self._lengths = lengths
        return results[0]

    def _in_turn(
        self, task: Callable[[Batch], T], columns: Collection[str]
    ) -> Generator[T, None, None]:
        job = _opaque(self._job(task))
        for place in self._places(columns, False):
            yield from dask.delayed(_leaf)(job, *place).compute().results

    def lazily(
        self,
        task: Callable[[Batch], tuple[Any, Any]],
        columns: Collection[str],
        like: Any,
        audit: Audit | None = None,
    ) -> Any:
        job, empty = _opaque(self._job(task)), _opaque(like)
        parts = [dask.delayed(_values)(job, empty, *p) for p in self._places(columns, bool(audit))]
        if not isinstance(like, np.ndarray):
            import dask.dataframe as dd

            return dd.from_delayed(parts, like)
        import dask.array as da

        lengths: Sequence[float] = self._lengths or [np.nan] * len(parts)
        blocks = [
            da.from_delayed(part, (length, *like.shape[1:]), meta=like)
            for part, length in zip(parts, lengths, strict=True)
        ]
        return da.concatenate(blocks)


def _unpack_blocks(levels: dict[str, Any], X: Any, *vectors: Any) -> tuple[Any, dict[str, Any]]:
    """`levels` has an item for each vector: None, unless its values are codes."""
    found = dict(zip(levels, vectors, strict=True))
    for label, own in levels.items():
        if own is not None:
            import pandas as pd

            found[label] = pd.Categorical.from_codes(found[label], pd.Index(own, object))
    return X, found


def _as_blocks(value: Any, label: str) -> tuple[Any, Any]:
    """Return a vector as a Dask array of NumPy's values, and the levels if those are codes."""
    import dask.array as da

    if is_instance(value, "dask.dataframe", "Series") and not isinstance(value.dtype, np.dtype):
        if value.dtype.kind in "biuf":
            return value.astype(float).values, None
        known = value.astype("category").cat.as_known()
        if value.dtype.name != "category":
            known = known.cat.reorder_categories(known.cat.categories.sort_values())
        return known.cat.codes.values, known.cat.categories.tolist()
    if dask.is_dask_collection(value) or np.ndim(value) != 1:
        return da.asarray(getattr(value, "values", value)), None
    if (column := as_column(value, label)).kind not in (TEXT, CATEGORY):
        return da.asarray(take(read_numbers(value, label, len(column), None), 0, len(column))), None
    return da.asarray((factor := column.factor()).codes), factor.levels


class _ArrayStream(_DaskStream):
    is_table = False

    def __init__(self, X: Any) -> None:
        super().__init__()
        if not isinstance(X._meta, np.ndarray):
            raise TypeError(
                f"A Dask array must be made of NumPy arrays, not of {type(X._meta).__name__}. "
                "Convert its blocks: X.map_blocks(lambda b: b.toarray(), meta=np.zeros((0, 0)))."
            )
        if X.ndim not in (1, 2):
            raise ValueError(f"X must have rows and columns, but its shape is {X.shape}.")
        if np.isnan(X.shape[-1]) and X.ndim == 2:
            raise ValueError("X has an unknown number of columns. Call X.compute_chunk_sizes().")
        self._X = X[:, None] if X.ndim == 1 else X.rechunk({1: -1}) if X.numblocks[1] > 1 else X
        self._vectors: dict[str, Any] = {}
        self._levels: dict[str, Any] = {}
        if not np.isnan(X.shape[0]):
            self.known_rows, self._lengths = X.shape[0], list(X.chunks[0])

    @property
    def head(self) -> Batch:
        X = np.zeros((0, self._X.shape[1]), self._X.dtype)
        vectors = (np.zeros(0, vector.dtype) for vector in self._vectors.values())
        return Batch(X, 0, 0, "X", _unpack_blocks(self._levels, X, *vectors)[1])

    def attach(self, label: str, value: Any) -> Key:
        if value is None or isinstance(value, str):
            return value or False
        (vector, levels), X = _as_blocks(value, label), self._X
        if vector.shape[1:] not in ((), (1,)) or not vector.ndim:
            raise ValueError(
                f"{label} has shape {vector.shape}; with a Dask array, give one value for each row."
            )
        vector = vector if vector.ndim == 1 else vector[:, 0]
        if vector.shape[0] == X.shape[0]:
            vector = vector.rechunk((X.chunks[0],))
        elif not np.isnan(vector.shape[0] + X.shape[0]):
            raise ValueError(
                f"{label} has {len(vector):,} values but X has {len(X):,} rows; "
                "pass one for each row."
            )
        elif vector.numblocks[0] != X.numblocks[0]:
            raise ValueError(
                f"{label} and X are cut into other chunks, of unknown sizes. "
                "Call .compute_chunk_sizes() on both."
            )
        self._vectors[label], self._levels[label] = vector, levels
        return True

    def _job(
        self, task: Callable[[Batch], Any], merge: Callable[[Any, Any], Any] | None = None
    ) -> _Job:
        return _Job(task, merge, functools.partial(_unpack_blocks, dict(self._levels)))

    def _partitions(self, columns: Collection[str]) -> list[tuple[Any, ...]]:
        # Optimised apart, X and y would each compute what they have in common.
        arrays = self._X, *self._vectors.values()
        return list(zip(*(a.to_delayed(optimize_graph=False).ravel() for a in arrays), strict=True))


def _unpack_frame(names: dict[str, Any], frame: Any) -> tuple[Any, dict[str, Any]]:
    vectors = {label: frame[_ATTACHED + label].rename(name) for label, name in names.items()}
    return (frame.drop(columns=[_ATTACHED + label for label in names]) if names else frame), vectors


class _FrameStream(_DaskStream):
    def __init__(self, frame: Any) -> None:
        super().__init__()
        self._frame = frame
        self._attached: dict[str, Any] = {}  # each vector's own name, by label

    @property
    def head(self) -> Batch:
        if (self._frame.dtypes == np.dtype(object)).any():  # only values tell what those hold
            return self.sample
        return self._job(len).batch(0, 0, self._frame._meta)

    @lazy
    def sample(self) -> Batch:
        def first_rows(batch: Batch) -> Batch:
            vectors = {label: v.iloc[:_SAMPLE_ROWS] for label, v in (batch.vectors or {}).items()}
            table = batch.table.iloc[:_SAMPLE_ROWS]
            return batch._replace(table=table, n_rows=len(table), vectors=vectors)

        return self.first(first_rows, list(map(str, self._frame.columns)))

    def attach(self, label: str, value: Any) -> Key:
        if value is None or isinstance(value, str):
            return value or False
        if not dask.is_dask_collection(value) or value.ndim != 1:
            raise TypeError(
                f"With a Dask frame, {label} must be the name of a column, or a Dask Series."
            )
        if label not in self._attached:
            self._frame = self._frame.assign(**{_ATTACHED + label: value})
            self._attached[label] = value.name if hasattr(value, "index") else None
            self.__dict__.pop("sample", None)
        return True

    def _job(
        self, task: Callable[[Batch], Any], merge: Callable[[Any, Any], Any] | None = None
    ) -> _Job:
        return _Job(task, merge, functools.partial(_unpack_frame, dict(self._attached)))

    def _partitions(self, columns: Collection[str]) -> list[tuple[Any, ...]]:
        wanted, labels = {*columns, *(_ATTACHED + a for a in self._attached)}, self._frame.columns
        chosen = [label for label in labels if str(label) in wanted] or list(labels[:1])
        with dask.config.set({"optimization.tune.active": False}):  # it would join partitions
            return [(part,) for part in self._frame[chosen].to_delayed()]
