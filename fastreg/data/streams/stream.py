"""What every stream can do: run a task on each of its chunks, and merge the results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from fastreg.data.frames import Frame
from fastreg.data.moments import Moments
from fastreg.data.parts import Mask
from fastreg.data.storage import not_for_streams

T = TypeVar("T")
NO_ROWS = "The data has no rows: every chunk is empty."
Key = str | bool  # a column's name, True for a vector that comes with each chunk, or False
Audit = Callable[[Iterator[tuple[Any, Any]]], Iterator[Any]]


class Batch(NamedTuple):
    """One chunk, in memory."""

    table: Any  # a frame or a matrix, as the caller's library made it
    n_rows: int
    first_row: int | None  # among all rows, if that is known
    name: str
    vectors: Mapping[str, Any] | None = None
    threads: int | None = None  # its share, if other chunks are worked on at the same time

    def argument(self, label: str, key: Key) -> Any:
        """Return `y`, `weights` or `offset` as a fit to this chunk alone would be given it."""
        return (self.vectors or {})[label] if key is True else key or None

    def attempt(self, task: Callable[[Batch], T]) -> T:
        """Run a task, and name this chunk in any complaint about its data."""
        try:
            return task(self)
        except (ValueError, TypeError) as error:
            if not self.n_rows:
                raise
            start = f", whose row 0 is row {self.first_row:,} of all" if self.first_row else ""
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"In {self.name}{start}: {error}") from error


class Stream:
    """Chunks in a fixed order. Tasks get only those that have rows, and the `columns` named."""

    is_table = True  # rather than a matrix
    is_repeatable = True
    has_separate_chunks = False  # each one's results may be computed alone, with no audit of all
    summary: Moments | None = None  # if that is all that is left of the rows
    design: Any = None  # the summary's
    n_dropped = 0  # from the summary

    def __init__(self) -> None:
        self.known_rows: int | None = None
        self.threads = 1  # that this process may use
        self.needs_positions = False  # of the chunks, also in the first pass of a fit
        self.pinned: set[str] = set()  # columns that every later pass reads
        self.lessons: dict[Any, Any] = {}  # levels and bases, so that each is learnt once
        self._kinds: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A task that is sent to a worker may refer to a stream, but must not take it along."""
        return Stream, (), {"known_rows": self.known_rows}

    @property
    def head(self) -> Batch:
        """A chunk that shows the columns and their types. It need not have rows."""
        raise NotImplementedError

    @property
    def sample(self) -> Batch:
        """A chunk that shows them on some rows."""
        return self.head

    def reduce(
        self,
        task: Callable[[Batch], T],
        merge: Callable[[T, T], T],
        columns: Collection[str],
        *,
        positioned: bool = False,
    ) -> T:
        """Merge the results in the chunks' order. If `positioned`, each knows its `first_row`."""
        raise NotImplementedError

    def first(self, task: Callable[[Batch], T], columns: Collection[str]) -> T:
        """Run a task on the first chunk alone."""
        with closing(self._in_turn(task, columns)) as results:
            for result in results:
                return result
        raise ValueError(NO_ROWS)

    def _in_turn(
        self, task: Callable[[Batch], T], columns: Collection[str]
    ) -> Generator[T, None, None]:
        """Run a task on one chunk after another, for as long as its results are wanted."""
        raise NotImplementedError

    def kinds(self, columns: Collection[str]) -> dict[str, str]:
        """Return what these columns hold. One that is blank in the head is read until it is not.

        A reader that guesses each chunk's types, as read_csv does, takes blanks for numbers.
        """
        known, head = self._kinds, Frame(self.head.table)
        wanted = [name for name in columns if name in head and name not in known]
        known.update(_kinds_in(wanted, self.head))
        if head.n_rows and self.is_repeatable and (blank := {*wanted} - {*known}):
            with closing(self._in_turn(partial(_kinds_in, [*blank]), blank)) as results:
                for found in results:
                    known.update({**found, **known})
                    if blank <= known.keys():
                        break
        known.update({name: head.column(name).kind for name in wanted if name not in known})
        return {name: known[name] for name in columns if name in known}

    def lazily(
        self,
        task: Callable[[Batch], tuple[Any, Any]],
        columns: Collection[str],
        like: Any,
        audit: Audit | None = None,
    ) -> Any:
        """Return each chunk's values, to be computed when they are used.

        `task` gives values, which are `like` an empty array or frame, and a receipt for `audit`.
        """
        raise NotImplementedError

    def attach(self, label: str, value: Any) -> Key:
        """Take `y`, `weights` or `offset`, and return the key by which each chunk finds its own."""
        if value is None:
            return False
        if not isinstance(value, str):
            raise TypeError(f"With a stream, {label} must be the name of one of its columns.")
        return value

    def count_rows(self) -> int:
        if self.known_rows is None:
            self.reduce(lambda _: None, lambda *_: None, ())
        assert self.known_rows is not None
        return self.known_rows

    def note_rows(self, n_rows: int) -> None:
        """Remember how many rows a whole pass met."""
        if self.known_rows is not None and n_rows != self.known_rows:
            raise ValueError(
                f"The stream had {self.known_rows:,} rows, but has {n_rows:,} when it is read "
                "again. It must give the same rows each time: a function must open a new iterator."
            )
        if not n_rows:
            raise ValueError(NO_ROWS)
        self.known_rows = n_rows

    def require_rereading(self, purpose: str) -> None:
        """Raise, before anything is read, if the rows cannot be read as often as need be."""

    def refuse(self, what: str) -> NoReturn:
        raise not_for_streams(what)


def _kinds_in(names: Collection[str], batch: Batch) -> dict[str, str]:
    """Return the kinds of the columns that are not wholly missing."""
    frame = Frame(batch.table)
    columns = {name: frame.column(name) for name in names if batch.n_rows}
    return {name: column.kind for name, column in columns.items() if not column.missing().all()}


class StreamFrame(Frame):
    """A stream where a frame is expected: it knows the columns' names and kinds, but no values."""

    def __init__(self, stream: Stream, *, most_labels: int = 0) -> None:
        """A response of up to `most_labels` labels is read as their numbers."""
        if stream.summary is not None:
            stream.refuse("A formula")
        if not stream.is_table:
            raise TypeError("A formula needs named columns; fit a Dask array as (X, y).")
        super().__init__(stream.head.table)
        self.stream, self.most_labels, self.index = stream, most_labels, None

    def numbers(self, name: str) -> NoReturn:
        self.stream.refuse("This")

    def factor(self, name: str) -> NoReturn:
        self.stream.refuse("This")


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """Return the rows that are in two masks, of which None has all."""
    return first if second is None else second if first is None else first & second


class Choice:
    columns: frozenset[str] = frozenset()  # that it reads
    observed: Any = None  # what these rows showed of the model's factors, if that is known

    def of(self, batch: Batch) -> Mask | None:
        raise NotImplementedError

    def __and__(self, other: Choice) -> Choice:
        return _Both(self, other)


class _Both(Choice):
    def __init__(self, first: Choice, second: Choice) -> None:
        self._first, self._second = first, second
        self.columns, self.observed = first.columns | second.columns, first.observed

    def of(self, batch: Batch) -> Mask | None:
        return both(self._first.of(batch), self._second.of(batch))


@dataclass(frozen=True, eq=False)
class InCells(Choice):
    """The rows in the marked cells of a partition."""

    partition: Any
    cells: Mask

    def of(self, batch: Batch) -> Mask:
        return self.cells[self.partition.on(batch).cells(0, batch.n_rows)]
