"""From a source to rows that are known to be complete, and what a fit remembers of them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fastreg.annotations import Functions
from fastreg.core.inputs import (
    Capabilities,
    Inputs,
    open_source,
    reopen_source,
    require_one_response,
    warn_of_trimmings,
)
from fastreg.core.within import Absorbed, AbsorbedFactors, Ids, read_ids, with_ids
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Columns, Design, Source
from fastreg.data.device import device_of, on_callers_stream
from fastreg.data.frames import read_numbers
from fastreg.data.limits import check_summary_size
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, Mask, Sparse, Values, densified, take
from fastreg.data.rows import Rows, combined
from fastreg.data.stream_sources import Reader, StreamArraySource
from fastreg.data.streams import Batch, Stream
from fastreg.data.streams.stream import both
from fastreg.exceptions import NO_COMPLETE_ROWS, NO_ROWS, NO_WEIGHT, OTHER_ROWS
from fastreg.formula.source import FormulaSource
from fastreg.formula.subset import SubsetSource, base_source
from fastreg.formula.terms import Formula
from fastreg.kernels.ols.orthogonalise import LARGEST_SUM_SQ, SMALLEST_SUM_SQ
from fastreg.lazy import lazy
from fastreg.passes.checksum import seal
from fastreg.passes.products import summarise
from fastreg.passes.screen import NotFiniteError, complete_rows
from fastreg.passes.stream_rows import Complete, StreamRows
from fastreg.passes.threads import count_threads
from fastreg.progress import Steps

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """What a fit remembers of its arguments when it no longer has its rows.

    `weights` and `offset` are a column's name, True for a vector, or False for none.
    """

    missing: str
    threads: int | None = None
    weights: str | bool = False
    offset: str | bool = False

    def recall(self, name: str, given: Any) -> Any:
        """Return `weights` or `offset` for other data: as given now, or else as in the fit."""
        remembered = getattr(self, name)
        if given is not None:
            return given
        if remembered is True:
            raise ValueError(f"The fit was given {name} as a vector; pass {name}= for these rows.")
        return remembered or None


@dataclass(frozen=True)
class Sample:
    """Which rows a fit used, without the rows."""

    n_rows: int
    n_dropped: int = 0
    dropped_digest: str = ""
    checksum: str = field(default="", compare=False)  # kept if no summary stands for the rows

    @classmethod
    def of(cls, rows: Rows) -> Sample:
        n_dropped, digest = rows.gaps()
        return cls(rows.n_rows, n_dropped, f"{digest:x}" if digest else "")

    @classmethod
    def sealed(cls, rows: Rows) -> Sample:
        return replace(cls.of(rows), checksum=seal(rows))

    def restored(self, rows: Rows) -> Sample:
        """Return the sample of rows that are said to be these, unless their checksum denies it."""
        found = Sample.sealed(rows)
        (key, _, known), (own_key, _, own) = (
            each.checksum.partition(":") for each in (self, found)
        )
        if key == own_key and known != own:
            raise ValueError(f"{OTHER_ROWS} Their order must be the same too, and every digit.")
        return found


class Substitution(Protocol):
    """Makes the columns of two-stage least squares from those of its formula."""

    @property
    def design(self) -> Design: ...

    def applied(self, columns: Columns) -> tuple[Design, Columns]: ...


class Preparation(NamedTuple):
    """What is done to a source's columns before any pass sees them, in this order."""

    factors: AbsorbedFactors | None = None  # the rows get codes for these levels
    coding: tuple[Array, Mask | None] | None = None  # the result of `codes_of`, if it is known
    absorbed: Absorbed | None = None  # the columns lose these effects
    substitution: Substitution | None = None


def innermost(source: Source) -> Any:
    """Return the source of a formula or an X, from inside any that wrap it."""
    base = base_source(source)
    return getattr(base, "source", base)


class Data:
    """A source with its weights and offset, before any row has been read."""

    _shift: Floats | None = None
    is_screened = False
    preparation = Preparation()

    def __init__(
        self,
        source: Source,
        weights: Any,
        offset: Any,
        missing: str,
        threads: int | None,
        absorb: Any = None,
    ) -> None:
        self.source, self._threads, self.absorb = source, count_threads(threads), absorb
        self.stream: Stream | None = getattr(source, "stream", None)
        self.arguments = {"weights": weights, "offset": offset}
        self._vectors: dict[str, Values] = {}
        if self.stream is None:
            for name, value in self.arguments.items():
                if value is not None:
                    self._vectors[name] = read_numbers(value, name, source.n_rows, source.frame)
            keys = [v if isinstance(v, str) else v is not None for v in (weights, offset)]
        else:
            self.stream.threads = self._threads
            keys = [self.stream.attach(*argument) for argument in self.arguments.items()]
        self.options = Options(missing, threads, *keys)

    def with_source(self, source: Source) -> Data:
        """Return the data for other terms, with the same weights, offset and options."""
        options = self.options
        data = Data(
            source,
            **self.arguments,
            missing=options.missing,
            threads=options.threads,
            absorb=self.absorb,
        )
        return data.about(self._shift)

    @property
    def formula(self) -> Formula | None:
        return getattr(innermost(self.source), "formula", None)

    @property
    def absorbs(self) -> bool:
        return self.absorb is not None or bool(self.formula and self.formula.absorbed)

    @lazy
    def ids(self) -> list[Ids]:
        """The groups of the absorbed factors, as written."""
        return read_ids(innermost(self.source), self.absorb, self._threads) if self.absorbs else []

    def prepared(self, preparation: Preparation) -> Self:
        """Return the same data, which binds to the columns of this preparation."""
        data = copy.copy(self)
        data.preparation = preparation
        return data

    def about(self, shift: Floats | None) -> Self:
        """Prepare for passes about a known shift. Columns that it moves cannot stay sparse."""
        self._shift = shift
        return self

    def _columns(self, keep: Mask | None) -> tuple[Design, Columns]:
        factors, coding, absorbed, substitution = self.preparation
        if factors is not None:  # among a fit's own rows, an unseen level is one that it dropped
            codes, known = coding or factors.codes_of(self.ids, self.source, "nan")
            keep = both(keep, known)
        design, columns = self.source.bind(keep)
        if self._shift is not None and self._shift[1:-1].any():
            parts = [densified(part) if type(part) is Sparse else part for part in columns.parts]
            columns = columns._replace(parts=parts)
        if factors is not None:
            columns = columns._replace(codes=codes)
        if absorbed is not None:
            columns = absorbed.within(columns)
        return (design, columns) if substitution is None else substitution.applied(columns)

    def bind(self, keep: Mask | None = None) -> tuple[Design, Rows]:
        """For a stream, `keep` is a choice of rows, as `screen` and the rows' `keep` are."""
        return self._bind_in_memory(keep) if self.stream is None else self._bind_stream(keep)

    def _chunk_kind(self) -> Callable[[Data], Data] | None:
        """Return what makes this kind of data from a chunk's plain data."""
        return None

    def _bind_stream(self, keep: Any) -> tuple[Design, Rows]:
        source: Any = self.source
        base, options = base_source(source), self.options
        design = base.design_for(keep and keep.observed) if base is source else source.design.base
        read, summary = base.reader(design), base.stream.summary
        if base is not source:
            read = partial(_read_subset, read, source.design)
            summary = summary and summary.part([0, *source.design.positions, -1])
        named = {key for key in (options.weights, options.offset) if isinstance(key, str)}
        open_chunk = partial(_open_chunk, read, options, self._chunk_kind(), self.preparation)
        self._complete = Complete(open_chunk, base.columns | named, keep)
        rows = StreamRows(base, design, self._complete, summary)
        if self.preparation.substitution is not None:
            return self.preparation.substitution.design, rows
        return design if base is source else source.design, rows

    def _bind_in_memory(self, keep: Mask | None) -> tuple[Design, Rows]:
        design, columns = self._columns(keep)
        if "offset" in self._vectors:
            columns = columns._replace(offset=self._whole_offset(columns))
        n_columns = 1 + sum(design.term_widths)
        return design, Rows(columns, n_columns, self._vectors.get("weights"), self._threads)

    def _whole_offset(self, columns: Columns) -> Values | None:
        """Return the sum of the argument and the formula's offset() terms."""
        given, written = self._vectors.get("offset"), columns.offset
        if given is None or written is None:
            return written if given is None else given
        return combined(np.add, given, written)

    def stored(self) -> list[Values]:
        """List what passes read of the caller's memory."""
        source = self.source
        own = source.stored() if isinstance(source, ArraySource) else source.numbers.values()
        columns = [] if source.frame is None else source.frame.numbers_read()
        return [*own, *self._vectors.values(), *columns]

    def screen(self) -> Mask | None:
        """Raise at any value that is not allowed, and return the complete rows."""
        if self.stream is not None:  # each chunk is screened when it is read
            return self._complete  # type: ignore[return-value]
        numbers = {**self.source.numbers, **self._vectors}
        keep = complete_rows(numbers, self.source.n_rows, self.options.missing, self._threads)
        self.is_screened = True
        return both(keep, with_ids(self.ids, self.options.missing))

    def first_pass(self, run: Callable[[Design, Rows], T]) -> tuple[Training, T]:
        """Run a pass, and look for missing values only if it raises NotFiniteError."""
        if self.stream is None and not self.source.n_rows:
            raise ValueError(NO_ROWS)
        design, rows = self.bind()
        if rows.keep is None:
            try:
                return self._finish(design, rows, run(design, rows))
            except NotFiniteError:
                pass
        keep = self.screen()
        if keep is not None:
            design, rows = self.bind(keep)
        if rows.keep is not None and not rows.keep.any():
            raise ValueError(NO_COMPLETE_ROWS)
        return self._finish(design, rows, run(design, rows))

    def _finish(self, design: Design, rows: Rows, result: T) -> tuple[Training, T]:
        if self.stream is None and self.source.frame is not None:
            warn_of_trimmings(self.source.frame, design, rows)
        return Training(self, design, rows), result

    def progress(self) -> AbstractContextManager[object]:
        """Show that a long fit is under way. A stream shows its own passes."""
        return Steps("Fitting, steps done", None) if self.stream is None else nullcontext()

    def require_rereading(self, purpose: str) -> None:
        """Raise, before anything is read, if the data serves only one pass."""
        if self.stream is not None:
            self.stream.require_rereading(purpose)


def open_data(
    supports: Capabilities, inputs: Inputs, weights: Any, offset: Any, threads: int | None
) -> Data:
    """Open the arguments of a fitting function that takes one response of numbers."""
    supports.check(inputs.table, inputs.y, weights, offset)
    source, missing = open_source(inputs)
    require_one_response(supports.name, source)
    return Data(source, weights, offset, missing, threads)


def _read_subset(read: Reader, design: Any, batch: Batch) -> Source:
    return SubsetSource(read(batch), design, screens=True)


def _open_chunk(
    read: Reader,
    options: Options,
    kind: Callable[[Data], Data] | None,
    preparation: Preparation,
    batch: Batch,
) -> Data:
    weights = batch.argument("weights", options.weights)
    offset = batch.argument("offset", options.offset)
    data = Data(read(batch), weights, offset, options.missing, batch.threads or options.threads)
    data.preparation = preparation
    return data if kind is None else kind(data)


@dataclass(frozen=True)
class Training:
    """The caller's rows as a fit saw them."""

    data: Data
    design: Design
    rows: Rows

    def __post_init__(self) -> None:
        if self.rows.stream is None:
            self.rows.stored = self.data.stored

    def weights(self) -> Floats:
        """Return each row's weight, zero if it was dropped."""
        rows = self.rows
        result = rows.zeros(rows.n_rows)
        with on_callers_stream(rows.device):
            result += 1.0 if rows.weights is None else take(rows.weights, 0, rows.n_rows)
            if (keep := rows.placed_keep) is not None:
                result[~keep] = 0.0
        return result

    def updated(self, change: str, functions: Functions | None) -> Data:
        """Apply R's update to the formula, on the same data."""
        source: Any = self.data.source
        if isinstance(source, StreamArraySource):
            source.stream.refuse("Updating a fit to (X, y)")
        if isinstance(source, ArraySource):
            table = source.as_table()
            response = source.design.response.replace("\\", "\\\\").replace("`", "\\`")
            formula = f"`{response}` ~ ." + ("" if source.design.intercept else " - 1")
            source = FormulaSource(formula, table, missing=self.data.options.missing)
        # The response may change, so nothing that a subclass knows of it is carried over.
        return Data.with_source(self.data, source.update(change, functions))

    def with_source(self, source: Source, keep: Mask | None) -> Training:
        """Lay out another model of the same data, with the same weights and offset."""
        data = self.data.with_source(source)
        return Training(data, *data.bind(keep))

    def rebound(self, data: Data) -> Training:
        """Return the same rows of other data, such as another preparation of this."""
        bound, keep = self.rows.bound_keep, self.rows.keep
        design, own = data.bind(bound)
        return Training(data, design, own if keep is bound or keep is None else own.within(keep))


def updated_on(
    design: Design,
    options: Options,
    change: str,
    data: Any,
    functions: Functions | None,
    absorb: Any,
) -> Data:
    """Apply R's update to a formula fit, on other data. The fit's own rows are not needed."""
    if isinstance(design, ArrayDesign):
        raise TypeError("A fit to (X, y) can be updated only on its own data; fit the new data.")
    for name in "weights", "offset":
        if getattr(options, name) is True:
            raise ValueError(
                f"The fit was given {name} as a vector, which belongs to its own rows. "
                f"Fit the new data directly, or give {name} as a column's name."
            )
    source: Any = reopen_source(design, data)
    weights, offset = options.weights or None, options.offset or None
    return Data(
        source.update(change, functions), weights, offset, options.missing, options.threads, absorb
    )


def with_offset(predicted: Floats, rows: Rows, new: Data | None = None) -> Floats:
    """Add the offset in place. `new` is the data if the fit has not seen it, and may be refused."""
    if rows.offset is not None:
        with on_callers_stream(rows.device), np.errstate(invalid="ignore", over="ignore"):
            predicted += take(rows.offset, 0, rows.n_rows)
    return predicted if new is None else screened(predicted, new)


def screened(result: Floats, data: Data) -> Floats:
    """Return predictions, after raising if some are NaN because the data is infinite."""
    with on_callers_stream(device_of(result)), np.errstate(invalid="ignore", over="ignore"):
        if not np.isfinite(result.sum()):
            data.screen()
    return result


def checked_moments(design: Design, rows: Rows) -> Moments:
    check_summary_size(design.terms, design.term_widths)
    return check_moments(design, summarise(rows, centre=design.intercept))


def check_moments(design: Design, moments: Moments) -> Moments:
    """Refuse a summary of no rows, and sizes at which float64 has no room for a variance."""
    if not moments.nobs:
        raise ValueError(NO_WEIGHT)
    sum_sq, shift = moments.products.diagonal(), abs(moments.shift)
    varies = moments.products[0].astype(bool) | sum_sq.astype(bool) | (shift > 0) & (shift < 1e-140)
    wrong = varies & ~((sum_sq > SMALLEST_SUM_SQ) & (sum_sq < LARGEST_SUM_SQ))
    largest, smallest = sum_sq.argmax(), np.where(varies, sum_sq, np.inf).argmin()
    if wrong.any() or sum_sq[largest] / LARGEST_SUM_SQ > sum_sq[smallest]:
        labels = ("weights", *design.names[design.intercept :], design.response)
        if wrong.any():
            raise ValueError(
                f"The values of {labels[wrong.argmax()]!r} are too large or too small to square: "
                "their spread must be between about 1e-140 and 1e140. Rescale them."
            )
        raise ValueError(
            f"The spread of {labels[largest]!r} is over 1e140 times that of {labels[smallest]!r}, "
            "so a variance would not fit in a float. Rescale one of them."
        )
    return moments
