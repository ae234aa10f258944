"""Newton's method for the concave likelihoods of classes.

A step d solves H d = s, for the score s and the observed information H, and is halved until the
deviance falls. H costs a Gram matrix for each pair of classes. So on many rows a subsample gives
the first one, and steps on scores alone, corrected by L-BFGS, go on while they shrink. With many
classes the first is that of the null model, which follows from the columns' own Gram matrix.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.generalised.classes.passes import (
    ClassModel,
    ClassSums,
    class_sums,
    harm_and_gain,
    pass_cost,
)
from fastreg.generalised.irls_passes import AS_LEAST_SQUARES, Point, ScoreSums, score_rows
from fastreg.generalised.problem import FIRST_RADIUS, Curvature, Ending, is_finite
from fastreg.kernels.glm.glm_single_call import LAST_STEP
from fastreg.kernels.glm.scoring import INFORMATION
from fastreg.linalg.cholesky import reciprocal
from fastreg.linalg.lbfgs import Secants

_MANY_ROWS, _LAST_STEP_ON_MANY_ROWS = 20_000, 5e-7
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER = 8_000, 50
_MOST_SAMPLE_STEPS, _MOST_CUTS = 8, 30
_DEAR = 12  # passes for the score, from which a slow glide is cheaper than an information
_FAR = 15.0  # a predictor's size, beyond which a slow glide may be running away
_RUNAWAY_STEP, _NEGLIGIBLE = 0.002, 1e-3


class ClassEstimate(NamedTuple):
    parameters: Floats
    whitening: Floats  # L⁻¹, for the information LLᵀ
    deviance: float
    n_iter: int
    ending: Ending
    unsettled: Mask  # by position: the columns that separate, or that were still moving


class _Place(NamedTuple):
    parameters: Floats
    sums: ClassSums


class _Search:
    def __init__(self, rows: Rows, model: ClassModel, columns: ScoreSums, nobs: int) -> None:
        likelihood, counts = model.likelihood, model.counts
        self._rows, self._model, self._nobs, self._n_iter = rows, model, nobs, 0
        slopes = np.tile(columns.reach[model.positions], likelihood.n_predictors)
        # A `Curvature` has a last place for a response.
        self._reach = np.concatenate([slopes, np.ones(likelihood.n_thresholds), [0.0]])
        self._held = np.zeros(len(self._reach), bool)
        self._gram = columns.products[np.ix_(model.positions, model.positions)]
        full, plain = (
            pass_cost(rows, model, own).time * rows.n_rows + 1e5 for own in (True, False)
        )
        # What the information costs, in passes for the score. On a stream, reading is all.
        self._price = (
            1 if rows.stream is not None else int((full + len(self._reach) ** 3 / 20) / plain)
        )
        self._row_weight = counts.sum() / nobs
        self._tolerance = _LAST_STEP_ON_MANY_ROWS if nobs >= _MANY_ROWS else LAST_STEP
        constants, thresholds = likelihood.null(counts[counts > 0])
        self._null = np.append(np.outer(constants, model.positions == 0), [*thresholds, 0.0])

    def _sums(self, parameters: Floats, full: bool, one_in: int = 1) -> ClassSums:
        found = class_sums(self._rows, self._model, parameters[:-1], full, one_in)
        information = np.zeros((len(parameters), len(parameters)) if full else 0)
        if full:
            information[:-1, :-1] = found.information
        return found._replace(score=np.append(found.score, 0.0), information=information)

    def _factored(self, information: Floats, ridge: Floats | float = 0.0) -> Curvature:
        return Curvature.ridged(information, ridge + 0.0 * self._reach, self._held, self._reach)

    def _from_sample(self) -> tuple[Floats, Curvature] | None:
        """Fit some of the rows, with a small ridge lest a rare level separate them."""
        wanted = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER * len(self._null))
        if self._rows.stream is not None or (one_in := min(self._nobs // wanted, 64)) < 4:
            return None
        at, total = self._null, self._model.counts.sum()
        ridge = self._reach**2 * self._row_weight * 0.1
        for _ in range(_MOST_SAMPLE_STEPS):
            deviance, score, information, weight = self._sums(at, True, one_in)
            if not (is_finite(deviance, information) and weight > 0):
                return None
            score = score - ridge * (at - self._null)
            step = self._factored(information, ridge).step(score)
            at = at + step
            if step @ score < len(at) * self._row_weight:  # within the sample's own noise
                return at, self._factored(information * (total / weight), ridge * total / weight)
        return None

    def _from_null(self) -> tuple[Floats, Curvature]:
        likelihood, counts = self._model.likelihood, self._model.counts
        products = (counts[counts > 0] / counts.sum())[likelihood.pairs].prod(axis=1)
        information = likelihood.information(
            self._gram, products[:, None, None] * self._gram, counts
        )
        return self._null, self._factored(np.pad(information, (0, 1)))

    def _glide(self, here: _Place, curvature: Curvature, most: int) -> Floats:
        """Step on scores alone while the steps shrink, and return where to take the information."""
        secants, (at, sums), sizes, share = Secants(20), here, [math.inf, math.inf], 1.0
        is_patient = self._price >= _DEAR
        while self._n_iter + 1 < most:
            step = share * secants.solve(curvature.step, sums.score, rescale=is_patient)
            size = curvature.size(step)
            may_wait = is_patient and len(sizes) < self._price and curvature.size(at) < _FAR
            if not (size < 0.5 * sizes[-2] or may_wait):
                break
            left = 4 * size if is_patient else size * size / sizes[-1]
            if left < self._tolerance / 2 and len(sizes) > 2 and share == 1:
                return at + step
            there, self._n_iter = self._sums(at + step, False), self._n_iter + 1
            sizes.append(size)
            if there.deviance <= sums.deviance * (1 + 1e-12):
                secants.add(step, sums.score - there.score)
                at, sums, share = at + step, there, 1.0
            elif may_wait:
                share /= 4
            else:
                break
        return at

    def _visit(self, at: Floats, ceiling: float) -> _Place | None:
        sums = self._sums(at, True)
        if not (sums.deviance <= ceiling and is_finite(sums.deviance, sums.information)):
            return None
        self._n_iter += 1
        return _Place(at, sums)

    def _begin(self, most: int) -> _Place:
        is_dear = self._price >= _DEAR and not self._model.likelihood.n_thresholds
        if sampled := self._from_null() if is_dear else self._from_sample():
            at, curvature = sampled
            shares = self._model.counts[self._model.counts > 0]
            ceiling = -2 * float((shares * np.log(shares / shares.sum())).sum())
            if (sums := self._sums(at, False)).deviance < 2 * ceiling and (
                place := self._visit(self._glide(_Place(at, sums), curvature, most), math.inf)
            ):
                return place
        if (place := self._visit(self._null, math.inf)) is None:
            raise ValueError("The offset is too large for the classes to have any chance.")
        return place

    def _separates(self, step: Floats, slack: float) -> bool:
        harm, gain = harm_and_gain(self._rows, self._model, step[:-1])
        return bool(gain > _RUNAWAY_STEP and harm <= slack * gain)

    def run(self, max_iter: int) -> ClassEstimate:
        here, radius, ending = self._begin(max_iter), FIRST_RADIUS, Ending.UNFINISHED
        model = self._model
        spent = self._row_weight * max(1e-8, 1e-12 * self._nobs)
        last_size, last_fall = math.inf, math.inf
        while True:
            at, (deviance, score, information, _) = here
            curvature = self._factored(information)
            step = curvature.step(score)
            size, fall = curvature.size(step), float(step @ score)
            is_whole = curvature.factor.lower.diagonal()[:-1].all()
            if is_whole and (size <= self._tolerance or (fall < 1e-13 * spent and size < 1e-3)):
                ending = Ending.CONVERGED
                break
            # Toward a finite optimum, the steps shrink; past a far row, the fall does not.
            runs_away = size > max(_RUNAWAY_STEP, last_size / 3) and fall < 0.8 * last_fall
            if fall < spent and runs_away and self._separates(step, _NEGLIGIBLE):
                ending = Ending.SEPARATED
                break
            if deviance < self._row_weight * 1e-6 and self._separates(at, 0.0):
                ending, step = Ending.SEPARATED, at
                break
            last_size, last_fall = size, fall
            if self._n_iter >= max_iter or size <= self._tolerance:
                break
            ceiling, there = math.inf if size < 1e-4 else deviance * (1 + 1e-12), None
            if self._price >= 3 and size < 0.5:
                target = self._glide(here, curvature, max_iter)
                there = None if target is at else self._visit(target, ceiling)
            if size > radius:
                step, radius = curvature.damped(information, score, self._held, radius), 4 * radius
            for cut in range(_MOST_CUTS):
                if there := there or self._visit(at + step / 2**cut, ceiling):
                    break
            if there is None:
                break
            here = there
        if ending is Ending.CONVERGED:
            at, deviance = at + step, deviance - fall
        lower, basis, _ = curvature.factor
        whitening = basis[:-1, :-1] * reciprocal(lower.diagonal()[:-1])[:, None]
        moves = abs(model.basis.shifted(model.split(step[:-1])[0])).max(axis=0)
        moves[model.positions] *= self._reach[: len(model.positions)]
        unsettled = (moves > _NEGLIGIBLE * moves.max()) & (ending is not Ending.CONVERGED)
        return ClassEstimate(at[:-1], whitening, deviance, self._n_iter, ending, unsettled)


def maximise(rows: Rows, model: ClassModel, nobs: int, max_iter: int) -> ClassEstimate:
    basis = model.basis  # a least-squares pass gives the working columns' sizes and products
    origin = Point(basis.shift, basis.change, np.zeros(len(basis.shift)))
    columns = score_rows(rows, AS_LEAST_SQUARES, origin, INFORMATION)
    with np.errstate(over="ignore", invalid="ignore"):
        return _Search(rows, model, columns, nobs).run(max_iter)
