"""A penalised GLM on tall data, from passes over the rows. Several λ share each pass."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import add

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.factors import row_ranges
from fastreg.data.folds import Split
from fastreg.data.moments import Moments
from fastreg.data.parts import Dense, Floats, Integers, Mask
from fastreg.data.rows import Rows, kernel_vector
from fastreg.generalised.irls_passes import pass_time
from fastreg.generalised.outcome import glm_rows
from fastreg.generalised.starts import subsample_ceiling, subsample_stride
from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.glm.scoring import INFORMATION, Sums
from fastreg.kernels.paths import path_single_call
from fastreg.kernels.paths.active_cholesky import aligned_vectors, new_active_set
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.kernels.paths.gram_lasso import N_WORK_VECTORS, Iterate
from fastreg.kernels.rows.chunk import new_scratch
from fastreg.lazy import lazy
from fastreg.passes.driver import row_pass
from fastreg.passes.products import summarise
from fastreg.passes.rowwise import evaluated
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import on_threads
from fastreg.penalised.blocks import grams_in
from fastreg.penalised.freedom import centred_df
from fastreg.penalised.losses import FamilyLoss, PathLoss, observed_information
from fastreg.penalised.path_model import Advance
from fastreg.penalised.penalty import (
    DEFAULT_TOL,
    HUGE,
    Scaling,
    Settings,
    Trace,
    as_reported,
    at_rest,
    by_class,
    in_turns,
    loosened,
    unpenalised_only,
    with_stepping_stones,
)
from fastreg.penalised.proximal_newton import Follower, GramQuadratic, Iterates, Loss
from fastreg.penalised.tuning import FoldLoss, Judge

_LONGEST_PASS = 1e5  # nanoseconds; beyond this, it pays to share passes among λ and threads
_MOST_COLUMNS, _FEWEST_SHARED_ROWS = 60, 400


def is_small(rows: Rows) -> bool:
    is_plain = rows.stream is None and rows.device is None and len(rows.slots) <= _MOST_COLUMNS
    return is_plain and rows.n_rows * pass_time(rows, INFORMATION) <= _LONGEST_PASS


def describe_loss(
    rows: Rows, model: KernelFamily, shift: Floats, leads: Floats, inverse: Floats, divisor: float,
    intercept: bool,
) -> path_single_call.CompiledLoss:  # fmt: skip
    offset, slots = kernel_vector(rows.offset, 0, rows.n_rows).copy(), rows.slots[1:-1].copy()
    return path_single_call.CompiledLoss(
        model, rows.shift_by_slot(shift), offset, slots, leads, inverse, divisor, intercept
    )


class SmallFollower:
    """Does as a `Follower` does, and leaves to one any λ from the first that needs more care."""

    def __init__(
        self, loss: Loss, coef: Floats, rows: Rows, described: path_single_call.CompiledLoss
    ) -> None:
        self._loss, self._coef, self._rows, self._described = loss, coef, rows, described
        self._piece, width = rows.piece(0, rows.n_rows), len(coef) - 1
        support, size = new_active_set(width), rows.n_slots
        work = aligned_vectors(N_WORK_VECTORS, len(support.members))
        self._room = path_single_call.Room(
            new_scratch(rows.n_dense),
            Sums(np.zeros((size, size)), np.zeros(size), np.zeros(3)),
            np.zeros(size),
            aligned_vectors(width, width),
            Iterate(np.zeros(width), np.zeros(width), work),
            support,
        )

    def follow(
        self, penalty: Penalty, lambdas: Floats, advance: Callable[[float], None] | None = None
    ) -> Iterates:
        count, start = len(lambdas), self._coef[None].copy()
        answers = path_single_call.Answers(*np.empty((2, count, start.size)), *np.empty((2, count)))
        n_solved, checksum = path_single_call.follow_path(
            self._piece.chunk, self._described, penalty, lambdas / self._loss.unit,
            penalty.slack.min(initial=np.inf), start, self._room, answers,
        )  # fmt: skip
        self._rows.verify(checksum)
        if n_solved < count:
            careful = Follower(self._loss, answers.coefs[n_solved - 1] if n_solved else self._coef)
            rests = careful.follow(penalty, lambdas[n_solved:])
            for answer, rest in zip(answers, rests, strict=True):
                answer[n_solved:] = rest
        self._coef = answers.coefs[-1].copy()
        if advance is not None:
            advance(1.0)
        return Iterates(*answers)


_AT_ONCE = 12  # λ that share a pass
_TALL = 20  # rows for each column, from which Newton's method needs no stepping stones
_SAMPLE_TOL, _TRUSTED_STEP = 3e-3, 0.2


@row_pass(add)
def _outcome_sums(rows: Rows, loss: PathLoss) -> Floats:
    """Return the weighted sums of the loss's outcomes, and last of the offset."""
    total = np.zeros(loss.n_predictors + 1)
    for span in row_ranges(rows.n_rows):
        kept = slice(None) if rows.keep is None else rows.keep[slice(*span)]
        y, weights, offset = (
            np.full(span[1] - span[0], default) if values is None else kernel_vector(values, *span)
            for values, default in ((rows.response, 0.0), (rows.weights, 1.0), (rows.offset, 0.0))
        )
        with np.errstate(all="ignore"):
            total += (np.vstack([loss.outcomes(y), offset]) * weights)[:, kept].sum(axis=1)
    if not np.isfinite(total).all():
        raise NotFiniteError
    return total


def _only(places: Integers, rows: Rows) -> Rows:
    chosen = (np.arange(len(rows.slots)) == places[:, None] + 1).astype(float)
    part = Dense(evaluated(rows, np.zeros(len(rows.slots)), chosen), np.arange(len(places)) + 1)
    columns = Columns(rows.n_rows, [part], rows.response, rows.offset, rows.keep)
    return glm_rows(columns, len(places) + 1, rows.weights, rows.threads)


class RowPath:
    """The loss on these rows, and its path. `moments` are the rows' by prior weight."""

    is_iterative = False
    _trace: Trace | None = None
    _one_in = 1  # a copy may see only a sample of the rows

    def __init__(
        self, rows: Rows, loss: PathLoss, moments: Moments, settings: Settings, intercept: bool
    ) -> None:
        self._rows, self._loss, self._intercept = rows, loss, intercept
        self._settings = replace(settings, tol=settings.tol or DEFAULT_TOL)
        self._shift, self._weight = np.append(moments.shift[:-1], 0.0), moments.total_weight
        self._count, variances = loss.n_predictors, moments.centred_sum_sq / self._weight
        scaling = Scaling.of(moments.means[1:-1], variances[1:-1], settings, intercept)
        self.scaling = scaling._replace(unit=loss.unit)
        self._leads = moments.products[0, 1:-1] / self._weight * intercept
        self._products = moments.products
        self.penalty = self._settings.penalty(self.scaling, self._grams, self._count)
        self.at_once = _AT_ONCE if rows.stream is None else 2 * _AT_ONCE
        self.renewal = (1 + rows.n_dense / 100) * (1 + self._count) / 2
        means = np.append(moments.means[-1], 0.0)
        if self._count > 1 or rows.offset is not None:
            means = _outcome_sums(rows, loss) / self._weight
        constants, self.unit = loss.null(means[:-1], means[-1], intercept)
        self._null = np.append(constants / loss.unit, at_rest(self.penalty))

    def only(self, columns: Mask) -> Rows:
        """Return the rows with just these columns."""
        return self._rows.derived(partial(_only, np.flatnonzero(columns)))

    def _grams(self, members: Integers) -> Floats:
        half = self._standardised(self._products[:-1] / self._weight)
        return grams_in(self._standardised(half.T)[1:, 1:])(members)

    def _original(self, coefs: Floats, scaling: Scaling) -> Floats:
        rows = by_class(coefs, self._count)
        return scaling.original(rows[:, 1:], rows[:, 0] * scaling.unit)

    def _shifted(self, coefs: Floats) -> Floats:
        """Return coefficients of the shifted columns, by class and position."""
        result = np.zeros((len(coefs) * self._count, len(self._shift)))
        result[:, :-1] = self._original(coefs, self.scaling._replace(centres=self._leads))
        return result

    def _standardised(self, sums: Floats) -> Floats:
        """Turn products with the shifted columns into those with the standardised."""
        result = sums[:, : len(self._leads) + 1].copy()
        result[:, 1:] = (result[:, 1:] - result[:, :1] * self._leads) * self.scaling.inverse
        return result

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        loss, divisor = self._loss, self._weight * self.unit * self._loss.unit
        scores, deviances = loss.score_rows(
            self._rows, self._shift, self._shifted(coefs), self._one_in
        )
        return in_turns(self._standardised(scores), self._count) / divisor, deviances / (
            2 * divisor * loss.unit
        )

    def _raw_information(self, coef: Floats) -> tuple[Floats, float]:
        return self._loss.information(
            self._rows, self._shift, self._shifted(coef[None]), self._one_in
        )

    def _information(self, coef: Floats, observed: bool = False) -> Floats:
        loss = self._loss
        if observed and self._one_in == 1 and isinstance(loss, FamilyLoss):
            products = observed_information(
                self._rows, loss, self._shift, self._shifted(coef[None])
            )
        else:
            products = self._raw_information(coef)[0]
        for _ in range(2):
            products = in_turns(self._standardised(by_class(products, self._count)), self._count).T
        return products / self._weight

    def quadratic(self, coef: Floats, observed: bool = False) -> GramQuadratic:
        return GramQuadratic(
            self._information(coef, observed) / self.unit, self._intercept, self._count
        )

    def _follower(self, start: Floats) -> Follower | SmallFollower:
        if not (self._is_compiled and isinstance(loss := self._loss, FamilyLoss)):
            return Follower(self, start)
        columns = self._shift, self._leads, self.scaling.inverse
        divisor = self._weight * self.unit
        described = describe_loss(self._rows, loss.model, *columns, divisor, self._intercept)
        return SmallFollower(self, start, self._rows, described)

    def trace(self, advance: Callable[[float], None] | None = None) -> Trace:
        if self._trace is None:
            lambdas, (coefs, _, losses, violations) = self._leap(advance) or self._walk(advance)
            coefs = as_reported(self._original(coefs, self.scaling), self._count)
            deviances = losses * (2 * self._weight * self.unit * self._loss.unit**2)
            self._trace = Trace(lambdas, coefs, deviances, violations, self.scaling.spreads)
        return self._trace

    def held_out(self, splits: Sequence[Split], judge: Judge, advance: Advance) -> list[FoldLoss]:
        settings, intercept = self._settings.at(self.trace(advance).lambdas), self._intercept

        def score(split: Split) -> list[FoldLoss]:
            rows = self._rows.within(split.train)
            path = RowPath(rows, self._loss, summarise(rows, intercept), settings, intercept)
            trace = path.trace(advance)
            return judge.of_rows(self._rows, split.test, trace.coefs, trace.violations)

        return [*chain.from_iterable(on_threads(score, splits, self._rows.threads))]

    @property
    def folds_at_once(self) -> int:
        """A compiled path has one thread, so its folds share the others, unless they are tiny."""
        is_shared = self._is_compiled and self._rows.n_rows >= _FEWEST_SHARED_ROWS
        return 4 * self._rows.threads if is_shared else 1

    @property
    def _is_compiled(self) -> bool:
        loss, settings = self._loss, self._settings
        is_plain = settings.power == loss.unit == 1 and settings.blocks is None
        is_known = isinstance(loss, FamilyLoss) and loss.family.is_logarithmic
        return is_plain and is_known and is_small(self._rows)

    def _sample(self) -> RowPath | None:
        """Return the same loss on some of the rows, if they are enough and far fewer."""
        informative = self._rows.n_rows * min(4 * self.unit, 1)  # a rare class needs more rows
        stride = subsample_stride(informative, len(self._null))
        if stride is None or self._rows.stream is not None:
            return None
        sample = copy.copy(self)
        sample._one_in = stride
        sample._weight = sample._raw_information(self._null)[1]
        return sample if 2 * sample._weight * sample._one_in > self._weight else None

    def _from_subsample(self, sample: RowPath, start: Floats, lam: Floats) -> Floats:
        """Return a better start from the sample, unless it proves to be unlike the other rows."""
        loose = loosened(self.penalty, HUGE, _SAMPLE_TOL)
        (coef,), _, (expected,), (violation,) = Follower(sample, start).follow(loose, lam)
        (score,), (loss,) = self.measure(coef[None])
        if not (violation <= 1 and loss <= subsample_ceiling(expected, 1.0)):
            return start
        (better,), _ = sample.quadratic(coef).trace(coef, score, self.penalty, lam / self.unit)
        return better if abs(better - coef).max() < _TRUSTED_STEP else coef

    @np.errstate(over="ignore", invalid="ignore")
    def _leap(self, advance: Callable[[float], None] | None) -> tuple[Floats, Iterates] | None:
        """Go straight to each of a few λ, where the optimum is finite and there is only one."""
        settings, lambdas = self._settings, self._settings.lambdas
        if lambdas is None or not settings.has_few_lambdas or settings.power < 1:
            return None
        is_tall = self._rows.n_rows >= _TALL * len(self._leads)
        if not (is_tall and lambdas.all() and settings.factors.all()):
            return None
        sample, start, parts = self._sample(), self._null, []
        for lam in lambdas[:, None]:
            start = start if sample is None else self._from_subsample(sample, start, lam)
            parts.append(self._follower(start).follow(self.penalty, lam))
            if not parts[-1].violations[0] <= 1:
                return None
            start = parts[-1].coefs[0]
        if advance is not None:
            advance(1.0)
        return lambdas, Iterates(*map(np.concatenate, zip(*parts, strict=True)))

    def _walk(self, advance: Callable[[float], None] | None) -> tuple[Floats, Iterates]:
        settings, penalty, follower = self._settings, self.penalty, self._follower(self._null)
        null = follower.follow(unpenalised_only(penalty), np.array([HUGE]))
        scores = null.scores[0, self._count :] * self.unit
        lambdas = settings.grid(penalty, scores, self._rows.n_rows < len(self._leads))
        stones, given = with_stepping_stones(lambdas, settings.largest_lambda(penalty, scores))
        solved = follower.follow(penalty, stones, advance)
        return lambdas, Iterates(*(each[given] for each in solved))

    def freedom(self, coef: Floats, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns at a solution in the data's units."""
        rows, scaling = by_class(coef[None], self._count), self.scaling
        constants = (rows[:, 0] + rows[:, 1:] @ scaling.centres) / scaling.unit
        rows = np.column_stack([constants, scaling.standardised(rows)])
        products = self._information(in_turns(rows, self._count)[0])
        return self._freedom(products, columns, curvatures)

    def null_freedom(self, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns under the null model's weights."""
        return self._freedom(self._null_information, columns, curvatures)

    @lazy
    def _null_information(self) -> Floats:
        return self._information(self._null)

    def _freedom(self, products: Floats, columns: Integers, curvatures: Floats) -> float:
        places = np.append(np.arange(self._count), columns + self._count)
        return centred_df(products[np.ix_(places, places)], curvatures, self._intercept)
