"""Two-stage least squares, with its first stages and tests.

The formula's columns are [1, exogenous, instruments, instrumented, y]. The second stage replaces
each instrumented column x by its first-stage fit x̂, and has (x − x̂)β as an offset. That offset is
orthogonal to all its columns, so least squares still gives β, but now with the residuals y − Xβ. So
the errors and diagnostics of least squares serve it as they are.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fastreg.absorbed.schema import absorbed_effects
from fastreg.annotations import Solver
from fastreg.core.codecs import FLOAT, each, finite, record, size, whole
from fastreg.core.saved_parts import EVERY_FIT
from fastreg.core.training import Sample, Training, check_moments
from fastreg.data.design import Columns
from fastreg.data.levels import Level
from fastreg.data.moments import Moments
from fastreg.data.parts import Computed, Dense, Floats
from fastreg.data.rows import Rows, combined
from fastreg.exceptions import listed
from fastreg.formula.expressions import Call, Literal, Node
from fastreg.formula.layout import Axes
from fastreg.formula.source import FormulaDesign
from fastreg.formula.subset import moved_parts
from fastreg.formula.terms import Formula, Variable
from fastreg.inference.covariance import Covariance
from fastreg.inference.schema import SELECTION
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import column_noise, solve
from fastreg.linalg.solution import Solution
from fastreg.linalg.updating import Coordinates
from fastreg.linear.schema import LEAST_SQUARES, LinearState
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluated

_PERFECT = 1e-13  # of the response's length


@dataclass(frozen=True, eq=False)
class Stages:
    """The designs of both stages, and their positions among the formula's columns."""

    whole: FormulaDesign

    @lazy
    def _ends(self) -> list[int]:
        """The position after the exogenous columns, the instruments and the instrumented."""
        counts = np.cumsum([len(part) for part in self.whole.formula.parts])
        return np.cumsum([1, *self.whole.term_widths])[counts].tolist()

    @property
    def instruments(self) -> range:
        return range(*self._ends[:2])

    @property
    def instrumented(self) -> range:
        return range(*self._ends[1:])

    @property
    def second_positions(self) -> list[int]:
        return [*range(self._ends[0]), *self.instrumented, self._ends[2]]

    def first_positions(self, position: int) -> list[int]:
        return [*range(self._ends[1]), position]

    def name_at(self, position: int) -> str:
        return self.whole.names[position - (not self.whole.intercept)]

    def _design(self, terms: Sequence[Any], **changes: Any) -> FormulaDesign:
        axes = dict(zip(self.whole.formula.terms, self.whole.axes, strict=True))
        formula = replace(self.whole.formula.stage(terms), **changes)
        return replace(self.whole, formula=formula, axes=tuple(map(axes.__getitem__, terms)))

    @lazy
    def second(self) -> FormulaDesign:
        exogenous, _, instrumented = self.whole.formula.parts
        return self._design((*exogenous, *instrumented))

    @lazy
    def firsts(self) -> list[FormulaDesign]:
        """Each mentions all the model's variables, so that it drops the same incomplete rows."""
        formula = self.whole.formula
        exogenous, instruments, instrumented = formula.parts
        others = formula.response, *formula.offsets, *formula.subtracted
        others += formula.stage(instrumented).variables
        nodes = [n for axes in self.whole.axes[-len(instrumented) :] for n in _expressions(axes)]
        return [
            self._design(
                (*exogenous, *instruments),
                response=Variable(node, self.name_at(position)),
                offsets=(),
                subtracted=others,
            )
            for node, position in zip(nodes, self.instrumented, strict=True)
        ]


def _expressions(axes: Axes) -> list[Node]:
    """Write each of a term's columns as arithmetic, so that it can be a response."""

    def dummy(node: Node, level: Level) -> Node:
        constant = Literal(level if type(level) in (bool, int, float) else str(level))  # type: ignore[arg-type]
        return Call("==", (Call("factor", (node,), ()), constant), ())

    choices = []
    for variable, levels, width, contrasts in axes:
        if width:
            raise ValueError(
                f"{variable.label} has several columns, so it cannot be instrumented. Write them "
                "apart, as in price + I(price^2)."
            )
        own = [dummy(variable.node, level) for level in (levels or ())[contrasts:]]
        choices.append(own or [variable.node])
    return [reduce(lambda a, b: Call("*", (b, a), ()), own) for own in product(*choices[::-1])]


class FirstStage(NamedTuple):
    solver: Solver
    solution: Solution
    moments: Moments
    robust: Covariance | None = None


def _combinations(columns: Columns, shift: Floats, directions: Floats) -> Computed:
    """Return directions @ the shifted predictors, as a column for each direction."""
    return evaluated(
        Rows(Columns(columns.n_rows, columns.parts), len(shift), None, 1), shift, directions
    )


def _split(matrix: Computed) -> tuple[Computed, Computed]:
    """Return all columns but the last, and the last, which comes free right after the others."""
    latest = threading.local()

    def others(*span: int) -> Floats:
        block = matrix.compute(*span)
        latest.kept = span, block[:, -1]
        return block[:, :-1]

    def last(*span: int) -> Floats:
        own, vector = vars(latest).pop("kept", (None, None))
        return vector if own == span else matrix.compute(*span)[:, -1]

    return Computed(others), Computed(last)


@dataclass(frozen=True, eq=False)
class SecondStage:
    """Makes its columns from those of the formula."""

    stages: Stages
    shift: Floats  # of [1, predictors]
    residuals: Floats  # for each instrumented column, what makes x − x̂ from the shifted ones
    coef: Floats  # of the instrumented columns

    @classmethod
    def of(cls, stages: Stages, firsts: Sequence[FirstStage], coef: Floats) -> SecondStage:
        count, directions = len(firsts), [own.solution.residual_direction for own in firsts]
        shift = np.append(firsts[0].solution.shift[:-1], [own.solution.shift[-1] for own in firsts])
        return cls(stages, shift, np.hstack([np.array(directions)[:, :-1], np.eye(count)]), coef)

    @property
    def design(self) -> FormulaDesign:
        return self.stages.second

    def applied(self, columns: Columns) -> tuple[FormulaDesign, Columns]:
        first, count = self.stages.instruments.start, len(self.coef)
        fits = -self.residuals
        fits[:, 0], fits[:, -count:] = fits[:, 0] + self.shift[-count:], 0.0
        # Absorbing makes all the columns at once, so then one reading must serve for all.
        n_kept = 1 if len(columns.parts) == 1 else first
        moved = np.append(np.arange(n_kept), np.full(len(self.shift) + 1 - n_kept, -1))
        copies = np.eye(len(self.shift))[n_kept:first]
        copies[:, 0] = self.shift[n_kept:first]
        directions = np.vstack([copies, fits, matmul(self.coef, self.residuals)])
        made, offset = _split(_combinations(columns, self.shift, directions))
        fitted = Dense(made, np.arange(n_kept, first + count))
        if columns.offset is not None:
            offset = combined(np.add, offset, columns.offset)
        parts = [*moved_parts(columns.parts, moved), fitted]
        return self.design, columns._replace(parts=parts, offset=offset)


class Tests(NamedTuple):
    """What the tests need that no covariance changes."""

    n_instruments: int  # ranks, beyond the exogenous columns
    n_instrumented: int
    n_endogenous: int  # those that the instruments do not fit exactly
    wu_hausman: float
    sargan: float
    cragg_donald: float
    total_sum_sq: float
    within_sum_sq: float


@dataclass(frozen=True, eq=False)
class InstrumentedState(LinearState):
    """`design` and `absorbed` are of the whole formula; the solution is the second stage's."""

    first_stages: tuple[FirstStage, ...]
    offset_coef: Floats  # the β of the offset, which the solution repeats but for rounding
    tests: Tests


def _of_columns(positions: Sequence[int], rows: Rows) -> Rows:
    """Return some columns: the constant first, and last one that is to be the response."""
    size = len(rows.slots) - 1
    moved = np.full(size + 1, -1)
    moved[list(positions[1:-1])] = np.arange(1, len(positions) - 1)
    columns = Columns(rows.n_rows, rows.parts, rows.target, None, rows.keep)
    if positions[-1] < size:
        own = _combinations(columns, np.zeros(size), np.eye(1, size, positions[-1]))
        columns = columns._replace(response=Computed(lambda *span: own.compute(*span)[:, 0]))
    columns = columns._replace(parts=moved_parts(rows.parts, moved))
    return Rows(columns, len(positions) - 1, rows.weights, rows.threads)


def check_instruments(formula: Formula) -> None:
    if not formula.n_instruments:
        raise ValueError(
            "There is no instrument: after the second '~', name a variable that is not among the "
            "model's other terms."
        )


def two_stages(
    whole: Training, moments: Moments, solver: Solver
) -> tuple[InstrumentedState, Training]:
    """Fit the formula's rows, given their moments. Also return the second stage's rows."""
    design: Any = whole.design
    stages, rows, intercept = Stages(design), whole.rows, design.intercept
    stages.firsts  # noqa: B018 (refuses what cannot be instrumented)

    def fit_of(positions: Sequence[int]) -> FirstStage:
        part = moments.part(positions)
        own = rows.derived(partial(_of_columns, positions))
        return FirstStage(solver, solve(own, part, intercept, solver), part)

    firsts = tuple(fit_of(stages.first_positions(each)) for each in stages.instrumented)
    plain, count = fit_of(stages.second_positions).solution, len(firsts)
    coordinates = Coordinates.of(rows, moments, intercept, solver)
    kept, before = plain.kept[-count:], np.cumsum(coordinates.kept)
    first, last = before[[stages.instruments.start - 1, stages.instruments.stop - 1]].tolist()
    names = [stages.name_at(each) for each in stages.instrumented]
    if last - first < kept.sum():
        raise ValueError(
            f"There are too few instruments: {listed(names, kept)} need at least {kept.sum():,}, "
            f"but only {last - first:,} vary apart from each other and the model's other terms."
        )
    # On orthonormal axes, beyond the exogenous columns: along the instruments, and across them.
    vectors = coordinates.vectors[[*np.array(stages.instrumented)[kept], -1]]
    along, across, coef = vectors[:, first:last], vectors[:-1, last:], np.zeros(count)
    with one_blas_thread():
        axes, triangle = np.linalg.qr(along[:-1].T)
        if is_identified := triangle.diagonal().all():
            coef[kept] = np.linalg.solve(triangle, axes.T @ along[-1])
            noise = np.linalg.norm(np.linalg.solve(triangle.T, across), 2) if kept.any() else np.nan
    second = SecondStage.of(stages, firsts, coef)
    training = whole.rebound(
        whole.data.prepared(whole.data.preparation._replace(substitution=second))
    )
    # About the formula's own shift, which leaves new rows' dummies sparse.
    shift = moments.shift[stages.second_positions]
    own = check_moments(training.design, moments_about(training.rows, shift))
    error = column_noise(moments)[stages.second_positions]
    error[[0, -1]] = 0.0
    solution = solve(training.rows, own := replace(own, error=error), intercept, solver)
    if not is_identified or (solution.kept != plain.kept).any():
        raise ValueError(
            f"The instruments do not identify {listed(names, kept)}: their first-stage fits are "
            "constant, or depend exactly on each other or on the model's other terms."
        )

    absorbed = whole.data.preparation.absorbed
    df = moments.nobs - first - (absorbed.factors.df if absorbed else 0)
    n_kept, n_endogenous = int(kept.sum()), int(before[-1]) - last
    missed = float(((along[-1] - matmul(coef[kept], along[:-1])) ** 2).sum())
    with_residuals = np.float64(missed + coordinates.rss)
    if solution.rss <= (_PERFECT * moments.norms[-1]) ** 2 or not n_kept:  # nothing to test
        missed = with_residuals = np.float64(np.nan)
    total = moments.centred_sum_sq[-1] if intercept else moments.products[-1, -1]
    with np.errstate(divide="ignore", invalid="ignore"):
        fall = max(plain.rss - with_residuals, 0.0) / (n_endogenous or np.nan)
        tests = Tests(
            last - first,
            n_kept,
            n_endogenous,
            wu_hausman=float(fall * (df - n_kept - n_endogenous or np.nan) / with_residuals),
            sargan=float(moments.nobs * missed / np.float64(solution.rss)),
            cragg_donald=float((df - (last - first)) / ((last - first) * noise**2)),
            total_sum_sq=float(absorbed.sum_sq[-1] if absorbed else total),
            within_sum_sq=float(total),
        )
    known = design, whole.data.options, Sample.of(training.rows), solver, own, solution
    return InstrumentedState(*known, firsts, coef, tests, absorbed=absorbed), training


def _stages_in(known: Any) -> Stages:
    design = known["design"]
    if not isinstance(design, FormulaDesign) or not design.formula.n_instrumented:
        raise ValueError("design must be a formula with instruments.")
    return Stages(design)


_FIRST_STAGE = record(
    FirstStage,
    n_coefs=size(lambda k: _stages_in(k).instruments.stop),
    size=size(lambda k: k["n_coefs"] + 1),
    **LEAST_SQUARES,
)
INSTRUMENTED = record(
    InstrumentedState,
    **EVERY_FIT | {"width": size(lambda k: len(_stages_in(k).second_positions) - 2)},
    **LEAST_SQUARES,
    absorbed=absorbed_effects(lambda k: _stages_in(k).instrumented.stop + 1),
    selection=SELECTION,
    first_stages=each(_FIRST_STAGE, lambda k: len(_stages_in(k).instrumented)),
    offset_coef=finite("first_stages"),
    tests=record(
        Tests,
        n_instruments=whole(0, lambda k: len(k["first_stages"][0].solution.effects)),
        n_instrumented=whole(0, "n_instruments"),
        n_endogenous=whole(0, "first_stages"),
        wu_hausman=FLOAT,
        sargan=FLOAT,
        cragg_donald=FLOAT,
        total_sum_sq=FLOAT,
        within_sum_sq=FLOAT,
    ),
)
