"""A stream's rows: they have the layout of any `Rows`, but are met only a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from fastreg.data.design import Columns, Design
from fastreg.data.moments import Moments
from fastreg.data.parts import Computed, Mask, Values
from fastreg.data.rows import MODULUS, Rows, gaps_in
from fastreg.data.stream_sources import StreamSource
from fastreg.data.streams.sequential import collect
from fastreg.data.streams.stream import Batch, Choice, Stream, both
from fastreg.exceptions import NO_COMPLETE_ROWS
from fastreg.formula.subset import base_source
from fastreg.passes.checksum import hash_values
from fastreg.passes.screen import NotFiniteError

T = TypeVar("T")
_LAYOUT = (
    "dense_positions", "n_dense", "slots", "sparse_positions", "n_slots",
    "entries_per_row", "made_per_row", "threads", "device",
)  # fmt: skip
_CHANGED = (
    "The data has changed since it was first read. A stream must give the same rows in the same "
    "order each time: sort it, persist it or write it to files, and fit again."
)


class Opened(Protocol):
    """One chunk's data, before its rows have been read."""

    source: Any

    def bind(self, keep: Mask | None) -> tuple[Design, Rows]: ...

    def screen(self) -> Mask | None: ...


class Receipt(NamedTuple):
    """What a pass met in consecutive chunks. The hashes depend on the order of the rows."""

    n_rows: int
    n_dropped: int
    dropped: int  # the hash of their places
    cuts: int  # that of the chunks' lengths
    checksum: int | None  # of the values, if the pass read them all
    observed: Any
    chunks: tuple[tuple[int, int | None], ...] = ()  # each one's length and checksum, if wanted

    def then(self, later: Receipt) -> Receipt:
        def joined(name: str) -> Any:
            first, second = getattr(self, name), getattr(later, name)
            moved = None if second is None else second * pow(2, self.n_rows, MODULUS)
            return None if first is None or moved is None else (first + moved) % MODULUS

        return Receipt(
            self.n_rows + later.n_rows,
            self.n_dropped + later.n_dropped,
            joined("dropped"),
            joined("cuts"),
            joined("checksum"),
            self.observed and self.observed + later.observed,
            self.chunks + later.chunks,
        )


class Complete(Choice):
    """The rows that are complete for a model, among any that are `given`."""

    def __init__(
        self, open_chunk: Callable[[Batch], Opened], columns: frozenset[str], given: Choice | None
    ) -> None:
        self.open_chunk, self.given = open_chunk, given
        self.columns = columns if given is None else columns | given.columns
        self.observed = None if given is None else given.observed
        self.receipt: Receipt | None = None  # of the first pass

    def of(self, batch: Batch) -> Mask | None:
        data = self.open_chunk(batch)
        return data.bind(both(self.given_in(batch), data.screen()))[1].keep

    def given_in(self, batch: Batch) -> Mask | None:
        return None if self.given is None else self.given.of(batch)

    def any(self) -> bool:
        return self.receipt is None or self.receipt.n_dropped < self.receipt.n_rows


@dataclass(frozen=True)
class _Visit:
    """Runs a task on the rows of one chunk, wherever that is."""

    task: Callable[[Rows], Any]
    complete: Complete
    steps: tuple[Callable[[Rows], Rows], ...]
    screens: bool  # rather than wait for the task to meet a missing value
    observe: Callable[[Any, Mask | None, Batch], Any] | None
    lists_chunks: bool
    known: Mapping[tuple[int | None, int], int | None]  # checksums, by first row and length

    def __call__(self, batch: Batch) -> tuple[Any, Receipt]:
        data, keep = self.complete.open_chunk(batch), self.complete.given_in(batch)
        if not self.screens and (rows := data.bind(keep)[1]).keep is None:
            try:
                return self._run(data, rows, batch)
            except NotFiniteError:
                pass
        return self._run(data, data.bind(both(keep, data.screen()))[1], batch)

    def _run(self, data: Opened, complete: Rows, batch: Batch) -> tuple[Any, Receipt]:
        rows = complete
        rows.batch, rows.data = batch, data
        for step in self.steps:
            rows = step(rows)
            rows.batch, rows.data = batch, data
        result = self.task(rows)
        source = base_source(data.source)
        observed = self.observe and self.observe(source, complete.keep, batch)
        checksum = rows.checksum
        if checksum is not None and rows.offset is not None:  # a GLM's is not among its columns
            checksum += hash_values(Rows(Columns(rows.n_rows, [], rows.offset), 1, None, 1))
        known = self.known.get((batch.first_row, batch.n_rows))
        if None not in (known, checksum) and known != checksum:
            raise ValueError(_CHANGED)
        chunks = ((batch.n_rows, checksum),) * self.lists_chunks
        return result, Receipt(batch.n_rows, *gaps_in(complete.keep), 1, checksum, observed, chunks)


class StreamRows(Rows):
    """Passes reach these rows through `passes.chunks`. Any other way in raises."""

    stream: Stream

    def __init__(
        self,
        source: StreamSource,
        design: Design,
        complete: Complete,
        summary: Moments | None = None,
    ) -> None:
        """`design` is the source's. `summary` is that of the rows, if they are gone."""
        self.stream, self.summary, self.complete = source.stream, summary, complete
        self._source, self._design = source, design
        self._steps: tuple[Callable[[Rows], Rows], ...] = ()
        self._take_layout(source.example.attempt(lambda b: complete.open_chunk(b).bind(None)[1]))

    def _take_layout(self, example: Rows) -> None:
        self._example = example
        self._last: Receipt | None = None  # of the latest pass that hashed the values
        self.__dict__.update({name: getattr(example, name) for name in _LAYOUT})
        self.checksum = None
        self.response, self.weights, self.offset = (
            self._stand_in(values) for values in (example.response, example.weights, example.offset)
        )

    def _stand_in(self, values: Values | None) -> Values | None:
        refuse = self.stream.refuse
        return None if values is None else Computed(lambda *_: refuse("This"))

    def __getstate__(self) -> dict[str, Any]:
        """A task may refer to these rows for their layout, but must not take data along."""
        return {name: self.__dict__[name] for name in (*_LAYOUT, "stream")}

    @property
    def n_rows(self) -> int:  # type: ignore[override]
        return self.stream.count_rows()

    @property
    def keep(self) -> Any:  # type: ignore[override]
        """The choice of the complete rows, or None if no others have been met."""
        complete = self.complete
        has_gaps = complete.given is not None or (complete.receipt and complete.receipt.n_dropped)
        return complete if has_gaps else None

    bound_keep = keep

    def gaps(self) -> tuple[int, int]:
        if self._steps:
            return 0, -1  # a fold's, which only have to differ from the whole
        choice: Any = self.complete
        while isinstance(choice, Complete) and choice.receipt is None:
            choice = choice.given
        receipt = getattr(choice, "receipt", None)
        return (
            (self.stream.n_dropped, 0) if receipt is None else (receipt.n_dropped, receipt.dropped)
        )

    def piece(self, start: int, stop: int) -> NoReturn:
        self.stream.refuse("This")

    def zeros(self, shape: Any) -> NoReturn:
        self.stream.refuse("This")

    def within(self, chosen: Any) -> StreamRows:
        return self._then(lambda rows: rows.within(chosen.of(rows.batch)), self._example)

    def derived(self, change: Callable[[Rows], Rows]) -> StreamRows:
        return self._then(change, change(self._example))

    def _then(self, step: Callable[[Rows], Rows], example: Rows) -> StreamRows:
        rows = object.__new__(StreamRows)
        rows.__dict__.update(self.__dict__, _steps=(*self._steps, step), summary=None)
        rows._take_layout(example)
        return rows

    def _visit(self, task: Callable[[Rows], Any], finds_gaps: bool = False) -> _Visit:
        receipt = self.complete.receipt
        finds_gaps &= receipt is not None or not self._steps  # a step may hide some columns
        screens = not finds_gaps and (receipt is None or receipt.n_dropped > 0)
        observe = self._source.observe if receipt is None else None
        known, first_row = {}, 0
        for n_rows, checksum in self._last.chunks if self._last else ():
            known[first_row, n_rows], first_row = checksum, first_row + n_rows
        separate = self.stream.has_separate_chunks
        return _Visit(task, self.complete, self._steps, screens, observe, separate, known)  # type: ignore[arg-type]

    def reduce(
        self,
        task: Callable[[Rows], T],
        merge: Callable[[T, T], T],
        finds_gaps: bool,
        extra: Collection[str] = (),
    ) -> T:
        """`extra` are columns that the task reads besides the model's."""
        stream = self.stream
        result, receipt = stream.reduce(
            self._visit(task, finds_gaps),
            partial(_merge_visits, merge),
            self.complete.columns.union(extra),
            positioned=stream.needs_positions or stream.known_rows is not None,
        )
        self._note(receipt)
        return result

    def first(self, task: Callable[[Rows], T]) -> T:
        return self.stream.first(self._visit(task), self.complete.columns)[0]

    def lazily(self, task: Callable[[Rows], Any], like: Any) -> Any:
        """Return a result for each row, which the task computes for a chunk when it is wanted."""

        def audit(visits: Iterator[tuple[Any, Receipt]]) -> Iterator[Any]:
            total = None
            for values, receipt in visits:
                total = receipt if total is None else total.then(receipt)
                yield values
            if total is not None:
                self._verify(total)

        return self.stream.lazily(self._visit(task), self.complete.columns, like, audit)

    def collected(self) -> Rows:
        """Return the same rows in memory."""
        return self._visit(lambda rows: rows)(collect(self.stream, self.complete.columns))[0]

    def _note(self, receipt: Receipt) -> None:
        """Review the first pass, and hold later ones against it."""
        complete = self.complete
        if complete.receipt is None:
            complete.receipt, complete.observed = receipt, receipt.observed
            if not complete.any():
                raise ValueError(NO_COMPLETE_ROWS)
            if receipt.observed and not self._source.review(self._design, receipt.observed):
                raise NotFiniteError  # some level is only in incomplete rows: bind again
        self._verify(receipt)

    def _verify(self, receipt: Receipt) -> None:
        first, last = self.complete.receipt or receipt, self._last
        has_other_values = (
            last is not None
            and receipt.cuts == last.cuts
            and receipt.checksum not in (None, last.checksum)
        )
        if receipt.dropped != first.dropped or has_other_values:
            raise ValueError(_CHANGED)
        if receipt.checksum is not None:
            self._last = receipt


def _merge_visits(merge: Callable[[T, T], T], *visits: tuple[T, Receipt]) -> tuple[T, Receipt]:
    (first, receipt), (second, later) = visits
    return merge(first, second), receipt.then(later)
