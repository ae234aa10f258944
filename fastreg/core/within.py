"""Absorbed factors, and the within transformation that takes their effects out of the columns.

By the Frisch-Waugh-Lovell theorem, a fit to columns less their projections on the factors' dummies
has the coefficients and residuals of the fit that includes those dummies. The projections are kept
as a table, with a row for each level, and are taken from the rows a range at a time. The effects on
the response join the offset. So every pass, on old rows or new, serves such a fit as it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from fastreg.annotations import Unseen
from fastreg.data.design import Columns, Source
from fastreg.data.factors import looked_up
from fastreg.data.keys import (
    Groups,
    KeyFinder,
    crossed,
    each_key,
    groups_of,
    read_keys,
    variables_in,
)
from fastreg.data.parts import Array, Computed, Dense, Floats, Integers, Mask, Values, take
from fastreg.data.rows import Rows
from fastreg.data.streams.stream import both
from fastreg.exceptions import RankWarning, warn
from fastreg.formula.parser import MOST_ABSORBED
from fastreg.formula.source import refuse_unseen
from fastreg.kernels.absorbed.level_sums import add_effects, fill_within
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.kernels.rows.chunk import aligned_matrix, new_scratch
from fastreg.kernels.simd import LANES
from fastreg.lazy import lazy
from fastreg.passes.level_sums import table_width, within_layout
from fastreg.passes.threads import run_in_order

MOST_ROWS = 2**31 - 1
_THREADED_FROM = 100_000  # rows


class Ids(NamedTuple):
    """One factor in some data."""

    labels: tuple[str, ...]  # of its variables
    groups: Groups


def read_ids(source: Any, absorb: Any, threads: int) -> list[Ids]:
    """Read the factors that a formula absorbs, or else those of the argument `absorb`."""
    n_rows, frame = source.n_rows, source.frame
    if n_rows > MOST_ROWS:
        raise ValueError(f"Absorbed effects take at most {MOST_ROWS:,} rows in memory.")

    def read(value: Any) -> Groups:
        if absorb is None and not isinstance(value, str):
            return groups_of(value)
        if not isinstance(value, str) or frame is None:
            return read_keys(value, "absorb", n_rows, frame)
        if value not in frame.ids:
            frame.column(value)  # raises, with a suggestion
        return frame.ids.setdefault(value, read_keys(value, value, n_rows, frame))

    values = source.id_values.values() if absorb is None else variables_in(absorb, n_rows, frame)
    if absorb is not None and not 0 < len(values) <= MOST_ABSORBED:
        raise ValueError(
            f"absorb has {len(values):,} values; pass one for each row, or a list of up to "
            f"{MOST_ABSORBED} factors."
        )
    found: list[Groups] = []
    threads = threads if n_rows >= _THREADED_FROM else 1
    run_in_order([[each] for each in values], lambda own: [*map(read, own)], found.extend, threads)
    if absorb is not None:
        names = [each if isinstance(each, str) else getattr(each, "name", None) for each in values]
        if len(set(names)) < len(names) or not all(own and isinstance(own, str) for own in names):
            names = [f"factor{j}" for j in range(len(names))]
        return [Ids((str(name),), groups) for name, groups in zip(names, found, strict=True)]
    by_variable = dict(zip(source.id_values, found, strict=True))
    return [
        Ids(
            tuple(variable.label for variable in term.variables),
            reduce(crossed, map(by_variable.__getitem__, term.variables)),
        )
        for term in source.formula.absorbed
    ]


def with_ids(ids: Sequence[Ids], missing: str) -> Mask | None:
    """Mark the rows that have a level of every factor, or return None if all do."""
    keep = None
    for labels, groups in (each for each in ids if each.groups.has_gaps):
        if missing == "raise":
            raise ValueError(
                f"{':'.join(labels)!r} is missing in row {groups.codes.argmin()}. "
                "Fill it in, or pass missing='drop' to leave out incomplete rows."
            )
        keep = both(keep, groups.codes >= 0)
    return keep


@dataclass(frozen=True, eq=False)
class AbsorbedFactors:
    """The levels that a fit kept, the largest factor first and any that add nothing last.

    A table has each factor's levels in turn, and after each factor a row for its average.
    """

    labels: tuple[tuple[str, ...], ...]
    keys: tuple[tuple[Array, ...], ...]  # for each variable of a factor, its value in each level
    places: tuple[int, ...]  # among the factors as written
    n_solved: int  # the rest are nested in these, and have no effects of their own
    df: int
    components: Integers | None  # by row, for the first two factors, if they have several
    n_alone: int  # rows dropped as singletons
    n_at_edge: int  # and for a level whose responses are all at the edge of their range
    argument: tuple[str, ...] | bool  # `absorb=`: names, True for vectors, or False for none

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_finders"}

    @lazy
    def starts(self) -> Integers:
        return np.cumsum([0, *(len(keys[0]) + 1 for keys in self.keys)])

    @property
    def names(self) -> list[str]:
        return [":".join(labels) for labels in self.labels]

    @property
    def as_written(self) -> list[int]:
        return np.argsort(self.places).tolist()

    def levels(self, factor: int) -> slice:
        """Return a factor's rows in a table, without that of its average."""
        return slice(int(self.starts[factor]), int(self.starts[factor + 1]) - 1)

    @lazy
    def _finders(self) -> list[KeyFinder]:
        return list(map(KeyFinder, self.keys))

    def codes_of(
        self, ids: Sequence[Ids], source: Source, unseen: Unseen
    ) -> tuple[Array, Mask | None]:
        """Look up other rows' levels. Also mark the rows that can be used, unless all can."""
        if len(ids) != len(self.keys):
            raise ValueError(
                f"absorb has {len(ids):,} factors, and the fit has {len(self.keys):,}."
            )
        codes = np.empty((len(ids), source.n_rows), np.int32)
        complete = keep = with_ids(ids, "drop")
        labels = [each.labels for each in ids]
        places = map(labels.index, self.labels) if {*labels} == {*self.labels} else self.places
        for factor, (place, find) in enumerate(zip(places, self._finders, strict=True)):
            groups, own = ids[place].groups, self.levels(factor)
            found = np.append(find(groups.keys), -1)
            table = np.where(found < 0, own.stop, found + own.start).astype(np.int32)
            codes[factor] = looked_up(table, groups.codes)
            if unseen != "zero" and (found[:-1] < 0).any():
                is_new = codes[factor] == own.stop
                keep = both(keep, ~is_new)
                if unseen == "raise":
                    is_new &= True if complete is None else complete
                    level_in = partial(_key_in, groups)
                    refuse_unseen(source, is_new, self.names[factor], level_in, _OR_DROPPED)
        return codes, keep

    def warn_of_unconnected(self, codes: Array) -> None:
        if self.components is not None:
            first, second = self.components[codes[:2]]
            if count := np.count_nonzero((first != second) & (first >= 0) & (second >= 0)):
                warn(
                    f"{count:,} of the new rows pair levels of {' and '.join(self.names[:2])} that "
                    "no chain of the fit's rows connects, so the data says nothing about their "
                    "sum. Their predictions take each connected group's average effect as equal.",
                    RankWarning,
                )


_OR_DROPPED = 'or it dropped all the rows of that level. unseen="zero" takes the average effect'


def _key_in(groups: Groups, row: int) -> object:
    return each_key([keys[groups.codes[row : row + 1]] for keys in groups.keys])[0]


def with_effects(offset: Values | None, codes: Array, effects: Floats, constant: float) -> Computed:
    """Add a constant, and the effects of each row's levels, to an offset."""

    def compute(start: int, stop: int) -> Floats:
        result = np.zeros(min(stop, codes.shape[1]) - start)
        add_effects(codes, start, effects, result)
        result += constant
        return result if offset is None else np.add(result, take(offset, start, stop), out=result)

    return Computed(compute)


def within_columns(columns: Columns, shift: Floats, codes: Array, table: Floats) -> list[Dense]:
    """Return the predictors less the shift and the table, which has a response's column too."""
    width = len(shift) - 2
    rows = Rows(Columns(columns.n_rows, columns.parts), width + 1, None, 1)
    layout = within_layout(rows, shift, codes, table)

    def compute(start: int, stop: int) -> Floats:
        piece, count = rows.piece(start, stop := min(stop, rows.n_rows)), stop - start
        result = aligned_matrix(count + LANES, table.shape[1], make=np.empty)
        fill_within(piece.chunk, layout, new_scratch(rows.n_dense), result)
        return result[:count, 1 : width + 1]

    return [Dense(Computed(compute), np.arange(1, width + 1))] if width else []


def rounding_left(shift: Any, sum_sq: Any, total_weight: float) -> Any:
    """Return the length that rounding alone could leave of a column that the effects explain."""
    return 8 * EPSILON * (8 * np.sqrt(sum_sq) + abs(shift) * math.sqrt(total_weight))


@dataclass(frozen=True, eq=False)
class Absorbed:
    """The factors' effects on [1, predictors, response], each column less its `shift`."""

    factors: AbsorbedFactors
    shift: Floats
    table: Floats  # padded to `table_width`
    inverse_weights: Floats  # of the first factor's levels
    sum_sq: Floats = field(repr=False)  # of each column about its mean, before it lost its effects

    @lazy
    def _of_response(self) -> Floats:
        return np.ascontiguousarray(
            self.table[: self.factors.starts[self.factors.n_solved], -1 + len(self.shift)]
        )

    def within(self, columns: Columns) -> Columns:
        assert columns.codes is not None
        codes = columns.codes[: self.factors.n_solved]
        return columns._replace(
            parts=within_columns(columns, self.shift, codes, self.table),
            offset=with_effects(columns.offset, codes, self._of_response, self.shift[-1]),
        )

    def part(self, positions: Sequence[int]) -> Absorbed:
        """Return the effects on some columns, the constant first and the response last."""
        table = aligned_matrix(len(self.table), table_width(len(positions)))
        table[:, : len(positions)] = self.table[:, positions]
        shift, sum_sq = self.shift[list(positions)], self.sum_sq[list(positions)]
        return replace(self, shift=shift, table=table, sum_sq=sum_sq)

    def leverage(self, rows: Rows, span: slice = slice(None)) -> Floats:
        """Return the first factor's part in these rows' leverage, for a unit weight."""
        assert rows.codes is not None
        return self.inverse_weights.take(rows.codes[0, span])
