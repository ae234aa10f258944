"""Marginal effects and marginal means: which rows and changes to average, and the tables."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import add, methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.core.training import Data
from fastreg.data.design import Source
from fastreg.data.factors import row_ranges
from fastreg.data.frames import read_factor
from fastreg.data.levels import Level, places_among, plain_level
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.data.storage import BOOLEAN, NUMBER
from fastreg.data.stream_sources import Labels
from fastreg.data.streams import as_stream
from fastreg.exceptions import RankWarning, listed, warn
from fastreg.formula.changes import Change, Focus, changes_in, foci_of
from fastreg.formula.expressions import Call, Name, columns_in, walk
from fastreg.formula.subset import base_design
from fastreg.inference.averages import Averages, averages
from fastreg.inference.hypotheses import estimates_of
from fastreg.inference.parameters import Estimates, Parameters
from fastreg.inference.tukey import Pairs
from fastreg.passes.checksum import check_unchanged

if TYPE_CHECKING:
    import pandas as pd

MOST_GROUPS = MOST_PAIRED = 200
_MOST_TYPICAL = 2000

Task = Any  # a function of rows in memory, their source, and their `by`


@dataclass(frozen=True)
class Population:
    """The rows over which to average: the fit's own, or those of other data."""

    fit: Any
    data: Any = None
    by: Any = None
    weights: Any = None
    offset: Any = None
    absorb: Any = None

    def reduce(self, task: Task, merge: Callable[[Any, Any], Any]) -> Any:
        fit, by = self.fit, self.by
        extra = {own for own in (by, self.weights, self.offset) if isinstance(own, str)}
        if self.data is None:
            if any(own is not None for own in (self.weights, self.offset, self.absorb)):
                raise ValueError("weights, offset and absorb go with data=.")
            training = fit._rows_for("A margin")
            rows: Any = training.rows
            rows.require("A margin", streams=True)
            if rows.stream is None:
                return _on_own(fit, task, by, rows, training.data)
            rows.stream.attach("by", by)
            return rows.reduce(partial(_on_own, fit._without_rows(), task, by), merge, False, extra)
        work = partial(
            _on_other, fit._without_rows(), task, by, self.weights, self.offset, self.absorb
        )
        if (stream := as_stream(self.data)) is None:
            return work(self.data)
        for name in "by", "weights", "offset":
            stream.attach(name, getattr(self, name))
        return stream.reduce(
            lambda batch: work(batch.table), merge, extra | fit._columns_in(stream.head)
        )


def _on_own(fit: Any, task: Task, by: Any, rows: Rows, data: Data | None = None) -> Any:
    check_unchanged(rows)
    data = data or rows.data
    return task(fit._as_given(rows, data), data.source, by)


def _on_other(
    fit: Any, task: Task, by: Any, weights: Any, offset: Any, absorb: Any, table: Any
) -> Any:
    data = fit._meet(fit._new_data(table, offset, weights), "raise", absorb)
    (rows := data.bind(data.screen())[1]).require("A margin")
    return task(rows, data.source, by)


class _Found(NamedTuple):
    """For each group, the sums of the slopes and of the predictions."""

    groups: Labels | None
    sums: dict[Any, list[Averages]]

    def __add__(self, other: Any) -> Any:
        both = {
            k: [*map(add, own, other.sums[k])] for k, own in self.sums.items() if k in other.sums
        }
        return _Found(self.groups and self.groups + other.groups, self.sums | other.sums | both)


class _Plan(NamedTuple):
    """What to average. It holds no rows, so that it can be sent to a worker."""

    design: Any
    directions: Floats
    means: Any
    absorbed: Any
    slopes: Sequence[Focus]
    settings: Sequence[Callable[[Any], Change]]
    is_weighted: bool
    offset: str | None

    def __call__(self, rows: Rows, source: Source, by: Any) -> _Found:
        changes = changes_in(self.design, source, self.offset)
        kinds = [*map(changes.slope, self.slopes)], [setting(changes) for setting in self.settings]
        if rows.weights is not None:
            rows = rows.within(rows.used())
        rows, factors = copy.copy(rows), self.absorbed
        rows.weights = rows.weights if self.is_weighted else None
        n_levels = factors.starts[-1] if factors else 0
        rows.codes = rows.codes[: factors.n_solved] if factors and rows.codes is not None else None

        def sums(own: Rows) -> list[Averages]:
            return [
                averages(own, self.directions, self.means, each, each is kinds[0], n_levels)
                for each in kinds
                if each
            ]

        if by is None:
            return _Found(None, {None: sums(rows)})
        factor = read_factor(by, "by", rows.n_rows, source.frame)
        if len(factor.levels) > MOST_GROUPS:
            raise ValueError(f"by has {len(factor.levels):,} groups; the limit is {MOST_GROUPS}.")
        groups = {own: sums(rows.within(factor.codes == j)) for j, own in enumerate(factor.levels)}
        return _Found(Labels.of(factor, "by", MOST_GROUPS), groups)


class Margins:
    def __init__(self, population: Population) -> None:
        self._population, self._fit = population, population.fit
        self._parameters: Parameters = self._fit._parameters
        self._design, absorbed = self._parameters.design, self._fit._absorbed
        self._factors = absorbed and absorbed.factors
        self.foci = foci_of(self._design)
        formula = base_design(self._design).formula
        ids = (
            name
            for variable in (formula.id_variables if formula else ())
            for name in variable.columns
        )
        self._in_offsets = {
            name for own in (formula.offsets if formula else ()) for name in own.columns
        }
        self._ids = {*ids, *self._fit._id_columns}

    def named(self, name: str) -> list[Focus]:
        if not isinstance(name, str):
            raise TypeError(f"A variable is given by its name, not as {name!r}.")
        found = [own for own in self.foci if name == own.label]
        found = found or [own for own in self.foci if name in own.other_names]
        if not found and name not in self._ids | self._in_offsets:
            known = listed(own.label for own in self.foci)
            raise ValueError(f"The model has no variable {name!r}; it has {known or 'none'}.")
        return found or [Focus(Name(name), name)]

    def one(self, name: str) -> Focus:
        if len(found := self.named(name)) > 1:
            raise ValueError(f"{name} makes several factors: {listed(own.label for own in found)}.")
        return found[0]

    def _why_undefined(self, focus: Focus, *, slope: bool = False) -> str:
        if self._ids.intersection(columns_in(focus.node)):
            return "it also makes an absorbed factor, whose effects cannot be varied"
        design = base_design(self._design)
        variables = design.formula.variables if design.formula else ()
        readers = [own for own in variables if focus.node in walk(own.node)]
        for variable in readers:
            names = (own.function for own in walk(variable.node) if isinstance(own, Call))
            if not all(design.learnt.row_wise.get(own, True) for own in names):
                return f"{variable.label} gives a row a value that depends on the other rows"
        if slope and not focus.has_slope:
            steps = listed(focus.jumps)
            return f"it enters only in steps, by {steps}. Compare values by marginal_means(at=)"
        return ""

    def _averaged(
        self, slopes: Sequence[Focus], settings: Sequence[Any], on_grid: bool = False
    ) -> dict[Any, Averages]:
        """Return the averages in each group, the slopes first."""
        parameters = self._parameters
        means = None if on_grid else parameters.means
        given = self._population.offset
        offset = self._fit._options.offset if given is None else given
        plan = _Plan(
            self._design,
            parameters.directions,
            means,
            self._factors,
            slopes,
            settings,
            not on_grid,
            offset if isinstance(offset, str) else None,
        )
        found, result = self._population.reduce(plan, add), {}
        for group in found.groups.levels if found.groups else [None]:
            (weight, *_), *rest = zip(*found.sums[group], strict=True)
            if weight:
                result[group] = Averages(1.0, *(np.concatenate(own) / weight for own in rest))
        if not result:
            raise ValueError("There is no complete row to average over.")
        return result

    def _estimates(
        self, own: Averages, later: Any, earlier: Any, labels: Sequence[Any]
    ) -> Estimates:
        """Estimate averages less earlier ones, where those are not -1. The means vary slowest."""

        def differences(values: Floats) -> Floats:
            return values[later] - np.where(
                (earlier >= 0).reshape(-1, *[1] * (values.ndim - 1)), values[earlier], 0.0
            )

        gradients = differences(own.gradients).swapaxes(0, 1)
        rows = self._parameters.flat(gradients.reshape(-1, *gradients.shape[2:]))
        values = differences(own.values).T.ravel()
        is_finite = np.isfinite(rows).all(axis=1) & np.isfinite(values)
        if not is_finite.all():
            warn(
                f"{listed(map(str, labels), ~is_finite[: len(labels)])} is not finite in some rows."
            )
        rows[~is_finite], values[~is_finite] = 0.0, np.nan
        more = self._of_absorbed(own, later, earlier) if own.by_level.any() else 0.0
        return estimates_of(self._parameters, values, rows, [*labels] * own.values.shape[1], more)

    def _of_absorbed(self, own: Averages, later: Any, earlier: Any) -> Floats:
        """Return what the absorbed effects add to the variances of those differences."""

        def of_differences(cov: Floats) -> Floats:
            cov = np.pad(cov, (0, 1))
            return cov[later, later] + cov[earlier, earlier] - 2 * cov[later, earlier]

        parameters, sums = self._parameters, np.nan_to_num(own.by_level.T)
        more = of_differences(cov := self._fit._effect_variances(sums)).clip(0.0)
        is_involved = more > 1e-12 * cov.diagonal()[later]
        if parameters.covariance.meat is None or not is_involved.any():
            return more
        combinations = parameters.combined(parameters.flat(np.nan_to_num(own.gradients[:, 0])))
        robust = self._fit._robust_effect_variances(sums, combinations)
        return np.where(is_involved, of_differences(robust), 0.0)

    def _table(
        self,
        parts: dict[Any, pd.DataFrame],
        labels: Sequence[Any],
        name: str,
        classes: Sequence[Any],
    ) -> pd.DataFrame:
        import pandas as pd

        by = self._population.by
        axes = {"class": classes} if classes else {}
        index = [*([[*parts]] if by is not None else []), *axes.values(), labels]
        names = [*([by if isinstance(by, str) else "by"] if by is not None else []), *axes, name]
        result = pd.concat(parts.values()) if len(parts) > 1 else next(iter(parts.values()))
        if len(index) == 1:
            return result.set_axis(pd.Index(labels, name=name or None))
        return result.set_axis(
            pd.MultiIndex.from_product(index, names=[own or "name" for own in names])
        )

    def effects(self, variables: str | Sequence[str] | None, level: float) -> pd.DataFrame:
        names = [variables] if isinstance(variables, str) else variables
        foci = self.foci if names is None else [own for name in names for own in self.named(name)]
        if not foci:
            raise ValueError("There is no variable whose effect could be found.")
        reasons = {own: self._why_undefined(own, slope=own.levels is None) for own in foci}
        defined = [own for own in foci if not reasons[own]]
        slopes = [own for own in defined if own.levels is None]
        settings, labels, later, earlier, is_lost = (list[Any]() for _ in range(5))
        for focus in foci:
            own = [f"{focus.label}[T.{each}]" for each in (focus.levels or ())[1:]] or [focus.label]
            labels, is_lost = labels + own, is_lost + [focus not in defined] * len(own)
            if focus not in defined:
                warn(f"{focus.label} has no marginal effect: {reasons[focus]}.", RankWarning)
            elif focus.levels is None:
                later, earlier = [*later, slopes.index(focus)], [*earlier, -1]
                if focus.jumps:
                    warn(
                        f"The slope of {focus.label} leaves out the jumps of "
                        f"{listed(focus.jumps)}. "
                        "For those, compare its values with marginal_means(at=)."
                    )
            else:
                first = len(slopes) + len(settings)
                later, earlier = (
                    [*later, *range(first + 1, first + len(focus.levels))],
                    earlier + [first] * len(own),
                )
                settings += [methodcaller("setting", focus, each) for each in focus.levels]
        size = self._parameters.directions.shape[1]
        found = self._averaged(slopes, settings if defined else [lambda _: Change(np.zeros(size))])
        kept, parts = (
            np.flatnonzero(np.tile(~np.array(is_lost), len(self._parameters.classes) or 1)),
            {},
        )
        for group, sums in found.items():
            shown = [label for label, lost in zip(labels, is_lost, strict=True) if not lost]
            estimates = self._estimates(sums, np.array(later, int), np.array(earlier, int), shown)
            parts[group] = estimates.tidy(kept, level, False).reindex(
                range(len(labels) * sums.values.shape[1])
            )
        return self._table(parts, labels, "", self._parameters.classes)

    def means(
        self, name: str, at: Any, on_grid: bool, pairwise: bool, level: float, exponentiate: bool
    ) -> pd.DataFrame:
        focus = self.one(name)
        if reason := self._why_undefined(focus):
            raise ValueError(f"{name} has no marginal means: {reason}.")
        kinds = getattr(getattr(base_design(self._design), "learnt", None), "kinds", {})
        values = _values_of(focus, at, kinds.get(focus.label, NUMBER) == NUMBER)
        if pairwise and not 1 < len(values) <= MOST_PAIRED:
            raise ValueError(f"Pairs are of 2 to {MOST_PAIRED} means; choose some with at=.")
        if on_grid:
            found = self._on_grid(focus, values)
        else:
            found = self._averaged([], [methodcaller("setting", focus, each) for each in values])
        labels, later, earlier = [*values], np.arange(len(values)), np.full(len(values), -1)
        if pairwise:
            earlier, later = np.triu_indices(len(values), 1)
            labels = [
                f"{labels[j]} {'-/'[exponentiate]} {labels[i]}"
                for i, j in zip(earlier, later, strict=True)
            ]
        parts = {}
        for group, sums in found.items():
            if exponentiate and not on_grid and self._parameters.means is not None:
                sums = sums.in_logs()
            own = self._estimates(sums, later, earlier, labels)
            own = Pairs(own, len(values)) if pairwise and len(values) > 2 else own
            parts[group] = own.tidy(range(len(own.coef)), level, exponentiate)
        classes = self._parameters.predictors if on_grid else self._parameters.classes
        return self._table(parts, labels, focus.label, classes)

    def typical_values(self, focus: Focus) -> Floats:
        """Return a numeric variable's values in some evenly spaced rows."""
        task = partial(_some_values, self._design, focus)
        return self._population.reduce(task, lambda *both: _thinned(np.concatenate(both)))

    def _on_grid(self, focus: Focus, values: Sequence[Level]) -> dict[Any, Averages]:
        """Here `by` is another factor of the model, which is held at each of its levels."""
        by, formula = self._population.by, base_design(self._design).formula
        other = None if by is None else self.one(by)
        if other is not None and (other.levels is None or other == focus):
            raise ValueError('With over="grid", by must name another factor of the model.')
        whole = Margins(replace(self._population, by=None))
        grid: dict[Focus, Any] = {own: own.levels for own in self.foci if own.levels}
        if formula is not None:
            kinds, nodes = base_design(self._design).learnt.kinds, {own.node for own in grid}
            read = (
                own
                for variable in (*formula.variables, *formula.offsets)
                for own in variable.columns
            )
            names = [
                own
                for own in dict.fromkeys(read)
                if Name(own) not in nodes and kinds[own] in (NUMBER, BOOLEAN)
            ]
            loose = (own.label for own in self.foci if own.jumps and own != focus)
            if text := [own for own in loose if own not in names]:
                raise ValueError(f"A grid needs the levels of {text[0]}; write it as a factor.")
            *totals, count = whole._population.reduce(partial(_column_sums, names), add)
            grid |= {
                Focus(Name(own), own): [total / (count or 1)]
                for own, total in zip(names, totals, strict=True)
                if Name(own) != focus.node
            }
        groups = (other and other.levels) or [None]
        settings = [
            methodcaller(
                "on_grid", grid | {focus: [value]} | ({other: [group]} if other else {}), focus
            )
            for group, value in product(groups, values)
        ]
        _, *sums = whole._averaged([], settings, on_grid=True)[None]
        pieces = zip(groups, *(np.split(own, len(groups)) for own in sums), strict=True)
        return {group: Averages(1.0, *own) for group, *own in pieces}


def _column_sums(names: Sequence[str], rows: Rows, source: Source, by: None) -> Floats:
    """Add up these columns over the rows that are used, and then count those."""
    sums, columns = np.zeros(len(names) + 1), [*map(source.frame.numbers, names)]
    for span in row_ranges(rows.n_rows):
        used = rows.used(*span)
        sums += *(np.nansum(take(own, *span)[used], dtype=float) for own in columns), used.sum()
    return sums


def _thinned(values: Floats) -> Floats:
    return values[:: 1 + len(values) // _MOST_TYPICAL]


def _some_values(design: Any, focus: Focus, rows: Rows, source: Source, by: None) -> Floats:
    values = changes_in(design, source).values(focus)
    return _thinned(values[rows.used() & np.isfinite(values)])


def _values_of(focus: Focus, at: Any, is_number: bool) -> Sequence[Level]:
    if at is None:
        if focus.levels is None:
            raise ValueError(
                f"{focus.label} is not a factor of the model; give its values with at=."
            )
        return focus.levels
    values: list[Any] = [*map(plain_level, [at] if np.ndim(at) == 0 else at)]
    if focus.levels is not None:
        if min(places := places_among(focus.levels, values), default=-1) < 0:
            raise ValueError(f"at must be among the levels: {listed(map(repr, focus.levels))}.")
        return [focus.levels[place] for place in places]
    are_right = (
        isinstance(own, int | float) and np.isfinite(own) if is_number else isinstance(own, str)
        for own in values
    )
    if not (values and all(are_right)):
        raise ValueError(
            f"at must be {'finite numbers' if is_number else 'text'}, as {focus.label} is."
        )
    return values
