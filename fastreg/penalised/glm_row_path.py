"""A penalised GLM on tall data, from passes over the rows. Several λ share each pass."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fastreg.data.folds import Split
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers, Mask, take
from fastreg.data.rows import Piece, Rows, kernel_vector
from fastreg.generalised.irls_passes import Point, ScoreSums, pass_time, score_rows, score_vectors
from fastreg.generalised.problem import null_point
from fastreg.generalised.starts import subsample_ceiling, subsample_stride
from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.glm.scoring import INFORMATION, Sums
from fastreg.kernels.paths import path_single_call
from fastreg.kernels.paths.active_cholesky import aligned_vectors, new_active_set
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.kernels.paths.gram_lasso import N_WORK_VECTORS, Iterate
from fastreg.kernels.rows.chunk import new_scratch
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import no_change
from fastreg.passes.products import summarise
from fastreg.passes.rowwise import evaluate_pieces
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.freedom import centred_df
from fastreg.penalised.losses import CanonicalLoss
from fastreg.penalised.penalty import (
    DEFAULT_TOL,
    FEW_LAMBDAS,
    HUGE,
    FoldLoss,
    Scaling,
    Settings,
    Trace,
    pool,
    split_losses,
    unpenalised_only,
    with_stepping_stones,
)
from fastreg.penalised.proximal_newton import Follower, GramQuadratic, Iterates, Loss

_LONGEST_PASS = 1e5  # nanoseconds; beyond this, it pays to share passes among λ and threads
_MOST_COLUMNS = 60


def is_small(rows: Rows) -> bool:
    is_plain = rows.stream is None and rows.device is None and len(rows.slots) <= _MOST_COLUMNS
    return is_plain and rows.n_rows * pass_time(rows, INFORMATION) <= _LONGEST_PASS


def describe_loss(
    rows: Rows, model: KernelFamily, shift: Floats, leads: Floats, inverse: Floats, divisor: float,
    intercept: bool,
) -> path_single_call.PathLoss:  # fmt: skip
    offset, slots = kernel_vector(rows.offset, 0, rows.n_rows).copy(), rows.slots[1:-1].copy()
    return path_single_call.PathLoss(
        model, rows.shift_by_slot(shift), offset, slots, leads, inverse, divisor, intercept
    )


class SmallFollower:
    """Does as a `Follower` does, and leaves to one any λ from the first that needs more care."""

    def __init__(
        self, loss: Loss, coef: Floats, rows: Rows, described: path_single_call.PathLoss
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


_TALL = 20  # rows for each column, from which Newton's method needs no stepping stones
_SAMPLE_TOL, _TRUSTED_STEP = 3e-3, 0.2


def _mean_offset(rows: Rows) -> float:
    assert rows.offset is not None
    kept = True if rows.keep is None else rows.keep
    if not np.isfinite(mean := take(rows.offset, 0, rows.n_rows).mean(where=kept)):
        raise NotFiniteError
    return float(mean)


class RowPath:
    """The loss on these rows, and its path. `moments` are the rows' by prior weight."""

    at_once, is_iterative, folds_at_once = 12, False, 1
    _trace: Trace | None = None
    _one_in = 1  # a copy may see only a sample of the rows

    def __init__(
        self,
        rows: Rows,
        loss: CanonicalLoss,
        model: KernelFamily,
        moments: Moments,
        settings: Settings,
        intercept: bool,
    ) -> None:
        self._loss = loss
        self._rows, self._model, self._intercept = rows, model, intercept
        self._settings = replace(settings, tol=settings.tol or DEFAULT_TOL)
        self._shift, self._weight = np.append(moments.shift[:-1], 0.0), moments.total_weight
        variances = moments.centred_sum_sq / self._weight
        self.scaling = Scaling.of(moments.means[1:-1], variances[1:-1], settings, intercept)
        self.penalty = self._settings.penalty(self.scaling)
        self.renewal = 1 + rows.n_dense / 100
        self._leads = moments.products[0, 1:-1] / self._weight * intercept
        offset = 0.0 if rows.offset is None else _mean_offset(rows)
        self._constant, self.unit = null_point(model, moments.means[-1], offset, intercept)

    def only(self, columns: Mask) -> tuple[Rows, Mask]:
        """Return rows that have these columns, and mark by position any others that they have."""
        return self._rows, np.append(False, ~columns)

    def _shifted(self, coefs: Floats) -> Floats:
        """Return coefficients of the shifted columns, by position."""
        result = np.zeros((len(coefs), len(self._shift)))
        result[:, :-1] = self.scaling._replace(centres=self._leads).original(
            coefs[:, 1:], coefs[:, 0]
        )
        return result

    def _standardised(self, sums: Floats) -> Floats:
        """Turn products with the shifted columns into those with the standardised."""
        result = sums[:, : len(self._leads) + 1].copy()
        result[:, 1:] = (result[:, 1:] - result[:, :1] * self._leads) * self.scaling.inverse
        return result

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        shifted = self._shifted(coefs)
        scores, deviances = score_vectors(
            self._rows, self._model, self._shift, shifted, self._one_in
        )
        divisor = self._weight * self.unit
        return self._standardised(scores) / divisor, deviances / (2 * divisor)

    def _scoring(self, coef: Floats) -> ScoreSums:
        point = Point(self._shift, no_change(len(self._shift)), self._shifted(coef[None])[0])
        return score_rows(self._rows, self._model, point, INFORMATION, self._one_in)

    def _information(self, coef: Floats) -> Floats:
        products = self._scoring(coef).products[:-1]
        return self._standardised(self._standardised(products).T) / self._weight

    def quadratic(self, coef: Floats) -> GramQuadratic:
        return GramQuadratic(self._information(coef) / self.unit, self._intercept)

    @property
    def _null(self) -> Floats:
        return np.append(self._constant, np.zeros(len(self._leads)))

    def _follower(self, start: Floats) -> Follower | SmallFollower:
        if self._settings.power != 1 or not is_small(self._rows):
            return Follower(self, start)
        columns = self._shift, self._leads, self.scaling.inverse
        divisor = self._weight * self.unit
        described = describe_loss(self._rows, self._model, *columns, divisor, self._intercept)
        return SmallFollower(self, start, self._rows, described)

    def trace(self, advance: Callable[[float], None] | None = None) -> Trace:
        if self._trace is None:
            lambdas, (coefs, _, losses, violations) = self._leap(advance) or self._walk(advance)
            coefs = self.scaling.original(coefs[:, 1:], coefs[:, 0])
            self._trace = Trace(lambdas, coefs, losses * (2 * self._weight * self.unit), violations)
        return self._trace

    def held_out(
        self, splits: Sequence[Split], by_row: bool, advance: Callable[[float], None]
    ) -> list[FoldLoss]:
        (split,), settings = splits, self._settings.at(self.trace(advance).lambdas)
        rows, intercept = self._rows.within(split.train), self._intercept
        moments = summarise(rows, intercept)
        trace = RowPath(rows, self._loss, self._model, moments, settings, intercept).trace(advance)
        deviances, weights = self._deviances(trace.coefs, split.test, by_row)
        return split_losses(*pool(deviances, weights, by_row), trace.violations)

    def _deviances(self, coefs: Floats, test: Mask, by_row: bool) -> tuple[Floats, Floats]:
        """Return the marked rows' held-out deviances and weights, by row or pooled by piece."""
        rows = self._rows

        def use(piece: Piece, predictors: Floats) -> tuple[Floats, Floats]:
            span = piece.chunk.start, piece.chunk.stop
            chosen = np.flatnonzero(test[slice(*span)])
            y, offset, weights = (
                np.full(len(chosen), default) if v is None else take(v, *span)[chosen].astype(float)
                for v, default in ((rows.response, 0.0), (rows.offset, 0.0), (rows.weights, 1.0))
            )
            deviances = self._loss.held_out_deviances(predictors[:, chosen] + offset, y)
            return pool(deviances, weights, by_row)

        parts: list[tuple[Floats, Floats]] = []
        evaluate_pieces(rows, np.zeros(coefs.shape[1]), coefs, None, use, parts.append)
        deviances, weights = zip(*parts, strict=True)
        return np.hstack(deviances), np.hstack(weights)

    def _sample(self) -> RowPath | None:
        """Return the same loss on some of the rows, if they are enough and far fewer."""
        informative = self._rows.n_rows * min(4 * self.unit, 1)  # a rare class needs more rows
        if (stride := subsample_stride(informative, len(self._leads))) is None:
            return None
        sample = copy.copy(self)
        sample._one_in = stride
        sample._weight = sample._scoring(self._null).prior_weight
        return sample if 2 * sample._weight * sample._one_in > self._weight else None

    def _from_subsample(self, sample: RowPath, start: Floats, lam: Floats) -> Floats:
        """Return a better start from the sample, unless it proves to be unlike the other rows."""
        loose = self.penalty._replace(slack=np.full(len(self._leads), HUGE), most_slack=_SAMPLE_TOL)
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
        if lambdas is None or len(lambdas) > FEW_LAMBDAS or settings.power < 1:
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
        scores = (
            follower.follow(unpenalised_only(penalty), np.array([HUGE])).scores[0, 1:] * self.unit
        )
        lambdas = settings.grid(penalty, scores, self._rows.n_rows < len(scores))
        stones, given = with_stepping_stones(lambdas, settings.largest_lambda(penalty, scores))
        solved = follower.follow(penalty, stones, advance)
        return lambdas, Iterates(*(each[given] for each in solved))

    def freedom(self, coef: Floats, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns at a solution in the data's units."""
        constant = coef[0] + coef[1:] @ self.scaling.centres
        products = self._information(np.append(constant, self.scaling.standardised(coef)))
        return self._freedom(products, columns, curvatures)

    def null_freedom(self, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns under the null model's weights."""
        return self._freedom(self._null_information, columns, curvatures)

    @lazy
    def _null_information(self) -> Floats:
        return self._information(self._null)

    def _freedom(self, products: Floats, columns: Integers, curvatures: Floats) -> float:
        places = np.append(0, columns + 1)
        return centred_df(products[np.ix_(places, places)], curvatures, self._intercept)
