"""Ridges on designs too large for a square matrix, by Newton's method with conjugate gradients.

A step solves (XᵀWX + λD) d = score − λDb, roughly while it is long (Dembo and Steihaug 1983), from
the products Xv and Xᵀu alone. The preconditioner eliminates the intercept, and has the diagonal of
the rest and the Gram matrix of the dense columns. It also gives the norm in which the KKT violation
is compared with the penalty's pull λDb. Several fits, such as folds, share each pass: coefficients
are (slots, classes, fits), for the shifted columns in the data's units.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Array, Floats, Mask
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.kernels.ols.orthogonalise import variance_of
from fastreg.kernels.paths.row_products import spread_rows
from fastreg.linalg.cholesky import reciprocal
from fastreg.linalg.conjugate import conjugate_gradients
from fastreg.linalg.ridge import Spectrum, spectra_of_gram, whiten
from fastreg.passes.blas import matmul
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_store import check_squares
from fastreg.penalised.losses import SQUARED, PathLoss
from fastreg.penalised.penalty import DEFAULT_TOL, LARGEST_DECOMPOSED, Scaling, Settings
from fastreg.penalised.proximal_newton import NO_START
from fastreg.penalised.stripes import Stripe, Stripes, Sums, dense_slots
from fastreg.penalised.tuning import Judge

_MOST_STEPS, _MOST_PRODUCTS, _MOST_HALVINGS = 100, 2000, 40
_SHARE = 0.1  # of the tolerance, since it is for each column and the size is of them all
_MARGIN, _ROUGHEST = 0.3, 0.1  # a step aims for these shares of the goal, and of a squared score
_ROUNDING = 1e-13  # in the score of a unit column
_STALE = 0.05  # how far the predictors may move before the preconditioner is made again
_CHEAP_GRAM = 10  # products
_FAR, _FAR_SPARSE = 1e4, 1e8  # a squared mean over a variance, from which a column is shifted


_Operator = Callable[[Floats], Floats]


class _Point(NamedTuple):
    """What a pass needs to know. `scales` make each fit's curvatures add up to about 1."""

    loss: PathLoss
    trains: tuple[Any, ...]  # the rows of each fit, or None for all
    scales: Floats
    coef: Floats


def _marks(stripe: Stripe, trains: tuple[Any, ...]) -> Mask:
    if stripe.notes.get("trains") is not trains:
        marks = np.ones((len(stripe.y), len(trains)), bool)
        for k, train in enumerate(trains):
            if train is not None:
                marks[:, k] = stripe.of_mask(train)
        stripe.notes.update(trains=trains, marks=marks)
    return stripe.notes["marks"]


def _spread(stripe: Stripe, trains: tuple[Any, ...], scales: Floats) -> Floats:
    out = np.empty((2, len(stripe.y) * len(trains)))
    spread_rows(stripe.y, stripe.weights, _marks(stripe, trains), scales, out)
    return out


def _add_moments(loss: PathLoss, trains: tuple[Any, ...], stripe: Stripe, sums: Sums) -> None:
    firsts, seconds, outcomes, others, counts = sums
    weights = _spread(stripe, trains, np.ones(len(trains)))[1].reshape(-1, len(trains))
    stripe.multiply(given=weights, sums=firsts)
    stripe.multiply(given=weights, sums=seconds, squared=True)
    outcomes += loss.outcomes(stripe.y) @ weights
    others[0] += stripe.y**2 @ weights
    others[1] += stripe.offset @ weights if len(stripe.offset) else 0.0
    positive = stripe.weights[stripe.weights != 0]
    counts += len(positive), np.log(positive[positive != 1]).sum()


def _predictors(stripe: Stripe, coef: Floats) -> Floats:
    eta = stripe.multiply(coef.reshape(len(coef), -1))
    if len(stripe.offset):
        eta += stripe.offset[:, None]
    return eta.reshape(len(eta), *coef.shape[1:])


def _visit(stripe: Stripe, point: _Point) -> tuple[Floats, Floats]:
    """Return the rows' scores and deviances, and note their curvatures."""
    loss, (_, count, n_fits), n_rows = point.loss, point.coef.shape, len(stripe.y)

    def by_row(values: Floats, dtype: type = np.float64) -> Array:
        turned = values.reshape(count, n_rows, n_fits).swapaxes(0, 1)
        return np.ascontiguousarray(turned, dtype).reshape(n_rows, -1)

    eta = _predictors(stripe, point.coef).swapaxes(0, 1).reshape(count, -1)
    y, weights = _spread(stripe, point.trains, point.scales)
    terms = loss.terms(eta, y, weights)
    # A step need not be exact, and single precision halves what each product reads.
    stripe.notes.update(
        point=point, curvatures=by_row(loss.curvatures(eta, y, weights, terms), np.float32)
    )
    if count > 1:
        means = by_row(loss.mean(eta), np.float32).reshape(n_rows, count, n_fits)
        stripe.notes.update(means=means, weights=weights.reshape(n_rows, 1, n_fits))
    return by_row(terms.scores), terms.deviances.reshape(n_rows, n_fits)


def _notes_at(stripe: Stripe, point: _Point) -> dict[str, Any]:
    if stripe.notes.get("point") is not point:
        _visit(stripe, point)
    return stripe.notes


def _add_score(point: _Point, stripe: Stripe, sums: Sums) -> None:
    scores, deviances = _visit(stripe, point)
    stripe.multiply(given=scores, sums=sums[0])
    sums[1][:] += np.ones(len(deviances)) @ deviances


def _add_diagonal(point: _Point, stripe: Stripe, sums: Sums) -> None:
    curvatures = _notes_at(stripe, point)["curvatures"]
    stripe.multiply(weights=curvatures, sums=sums[0])
    stripe.multiply(weights=curvatures, sums=sums[1], squared=True)


def _add_product(point: _Point, vectors: Floats, stripe: Stripe, sums: Sums) -> None:
    notes = _notes_at(stripe, point)
    if point.loss.n_predictors == 1:
        stripe.multiply(vectors, notes["curvatures"], sums=sums[0])
        return
    moves = (flat := stripe.multiply(vectors)).reshape(notes["means"].shape)
    moves -= np.einsum("ikf,ikf->if", moves, notes["means"])[:, None]
    moves *= notes["means"] * notes["weights"]
    stripe.multiply(given=flat, sums=sums[0])


def _add_gram(centres: Floats, stripe: Stripe, sums: Sums) -> None:
    rooted = (stripe.dense - centres) * np.sqrt(stripe.weights)[:, None]
    sums[0][:] += rooted.T @ rooted


def _add_tallies(
    judge: Judge, tests: Sequence[Any], coef: Floats, stripe: Stripe, sums: Sums
) -> None:
    eta = _predictors(stripe, coef)
    if stripe.notes.get("tests") is not tests:
        used = stripe.weights > 0
        held = [np.flatnonzero(False if t is None else stripe.of_mask(t) & used) for t in tests]
        stripe.notes.update(
            tests=tests, held=[(own, stripe.y[own], stripe.weights[own]) for own in held]
        )
    for k, (chosen, y, weights) in enumerate(stripe.notes["held"]):
        if len(chosen):
            sums[k].append(judge.tally(eta[chosen, :, k].T, y, weights))


def _zeros(*shapes: Any) -> tuple[Floats, ...]:
    return tuple(map(np.zeros, shapes))


def _lists(count: int) -> tuple[list[Any], ...]:
    return tuple([] for _ in range(count))


class RidgeData:
    """The rows, shifted where that keeps digits. As a first pass, it may raise NotFiniteError."""

    def __init__(self, rows: Rows, loss: PathLoss, intercept: bool) -> None:
        self.rows, self.loss, self.intercept = rows, loss, intercept
        self.stripes = Stripes(rows, np.zeros(rows.n_slots))
        self.whole = self.moments((None,))
        means, squares = (each[:, 0] / self.whole[0][0, 0] for each in self.whole[:2])
        limits = np.where(np.arange(rows.n_slots) < rows.n_dense, _FAR, _FAR_SPARSE)
        is_far = means**2 > limits * (squares - means**2)
        is_far[0], is_far[rows.n_dense - 1] = False, is_far[rows.n_dense - 1] and loss is SQUARED
        if intercept and is_far.any():
            self.stripes = Stripes(rows, means * is_far)
            self.whole = self.moments((None,))
        self.nobs, self.log_weights = round(self.whole[4][0]), float(self.whole[4][1])
        self.weight = float(self.whole[0][0, 0])
        self.dense = dense_slots(rows, self.stripes.shift)
        self.spectrum: Spectrum | None = None  # of the dense columns, once it has been paid for
        size = len(self.dense)
        is_affordable = 1 < size <= LARGEST_DECOMPOSED
        self.gram_price = size / 15 + size**2 / (2 * rows.n_rows) if is_affordable else math.inf

    def moments(self, trains: tuple[Any, ...]) -> Sums:
        """Return each fit's weighted sums: of slots, their squares, outcomes and offsets."""
        count, rows = len(trains), self.rows
        shapes = *[(rows.n_slots, count)] * 2, (self.loss.n_predictors, count), (2, count), 2
        sums = self.stripes.add_up(
            partial(_add_moments, self.loss, trains), partial(_zeros, *shapes)
        )
        firsts, seconds, outcomes, others, _ = sums
        firsts[rows.n_dense - 1], seconds[rows.n_dense - 1] = outcomes[0], others[0]
        if not all(np.isfinite(each).all() for each in sums):
            raise NotFiniteError
        if not firsts[0].all():
            raise ValueError(NO_WEIGHT)
        check_squares(*(each[rows.slots[1:-1]].T / firsts[0, :, None] for each in sums[:2]))
        return sums

    def tallies(self, judge: Judge, tests: Sequence[Any], coef: Floats) -> Sums:
        return self.stripes.add_up(
            partial(_add_tallies, judge, tests, coef), partial(_lists, len(tests))
        )


class Ridges:
    """Fits to several sets of rows, each standardised by its own, which are solved side by side."""

    def __init__(self, data: RidgeData, settings: Settings, trains: tuple[Any, ...]) -> None:
        self._data, self._trains, self._tol = data, trains, settings.tol or DEFAULT_TOL
        loss, intercept, slots = data.loss, data.intercept, data.rows.slots
        is_whole = all(train is None for train in trains)
        firsts, seconds, outcomes, others, _ = data.whole if is_whole else data.moments(trains)
        shape = data.rows.n_slots, 1, len(trains)
        self._inverse, self._ridge = np.zeros((2, *shape))
        self.start = np.zeros((shape[0], loss.n_predictors, shape[2]))
        self._totals, self._information, self._units = np.empty((3, len(trains)))
        self.scalings: list[Scaling] = []
        for k in range(len(trains)):
            if not (k and is_whole):
                total = firsts[0, k]
                means = firsts[slots, k] / total
                variances = variance_of(squares := seconds[slots, k] / total, means)
                scaling = Scaling.of(means[1:-1], variances[1:-1], settings, intercept)
                self.null_mean_sq = float((variances if intercept else squares)[-1])
                unit = (self.null_mean_sq**0.5 or 1.0) if loss is SQUARED else loss.unit
                scaling = scaling._replace(unit=unit, response=unit if loss is SQUARED else 1.0)
                l2, inverse = settings.penalty(scaling).l2, scaling.inverse
                null = loss.null(outcomes[:, k] / total, others[1, k] / total, intercept)
            self.scalings.append(scaling)
            self.start[0, :, k], self._information[k] = null
            self._totals[k], self._units[k] = total, unit
            self._inverse[0, 0, k], self._inverse[slots[1:-1], 0, k] = intercept, inverse
            self._ridge[slots[1:-1], 0, k] = l2 * reciprocal(inverse) ** 2 / null[1]
        self._moved, self._n_products = math.inf, 0

    def _evaluate(
        self, coef: Floats, pulls: Floats, free: Mask
    ) -> tuple[_Point, Floats, Floats, Floats]:
        """Return the point, the penalised score, the objective and the deviance."""
        point = _Point(self._data.loss, self._trains, 1 / (self._totals * self._information), coef)
        start = partial(_zeros, (len(coef), coef[0].size), len(self._trains))
        score, deviance = self._data.stripes.add_up(partial(_add_score, point), start)
        score, pulled = score.reshape(coef.shape), pulls * coef
        score -= pulled
        score *= free
        return point, score, (deviance + _dots(pulled, coef)) / 2, deviance / point.scales

    def null_scores(self) -> Floats:
        """Fit the unpenalised columns alone, and return the first fit's standardised scores."""
        coef = self.solve(np.zeros(len(self._trains)), self.start, self._ridge == 0)[0]
        score = self._evaluate(coef, 0 * self._ridge, self._inverse > 0)[1] * self._inverse
        return (
            score[self._data.rows.slots[1:-1], :, 0].ravel() * self._information[0] / self._units[0]
        )

    def _goals(self, precondition: _Operator, pulled: Floats) -> Floats:
        """Return the squared size of a score that is as good as zero beside the penalty's pull."""
        return (
            _dots(pulled, precondition(pulled)) * (_SHARE * self._tol) ** 2
            + (_ROUNDING * self._units) ** 2
        )

    def solve(
        self, lambdas: Floats, coef: Floats, free: Any = True
    ) -> tuple[Floats, Floats, Floats]:
        """Go from `coef` to each fit's minimum at its λ, moving only the columns that are `free`.

        Return the minima, their deviances and their KKT violations.
        """
        pulls, free = self._ridge * lambdas, (self._inverse > 0) & free
        point, score, value, deviance = self._evaluate(coef, pulls, free)
        if not np.isfinite(value).all():
            if coef is self.start:
                raise ValueError(NO_START)
            return self.solve(lambdas, self.start, free)
        is_stuck, last = np.zeros(len(lambdas), bool), np.full(len(lambdas), np.inf)
        for n_steps in range(_MOST_STEPS + 1):
            precondition = self._preconditioner(point, lambdas, pulls, free)
            sizes = abs(_dots(score, first := precondition(score)))
            goals = self._goals(
                precondition, pulls * (coef + first if point.coef is self.start else point.coef)
            )
            violations = np.sqrt(sizes / goals)
            if n_steps == _MOST_STEPS or not (is_open := (violations > 1) & ~is_stuck).any():
                break
            goals *= _MARGIN
            if self._data.loss is not SQUARED:  # the model is only as good as the step is short
                goals = np.maximum(
                    goals, _ROUGHEST * sizes * (sizes / self._units**2).clip(max=1.0)
                )
            step = self._step(
                point, pulls, precondition, score.copy(), np.where(is_open, goals, np.inf)
            )
            fall, lengths, before = _dots(step, score), np.ones(len(lambdas)), (point.coef, value)
            rounding = 1e-14 * (abs(value) + self._units**2)
            for turn in range(_MOST_HALVINGS + 1):
                point, score, value, deviance = self._evaluate(
                    before[0] + lengths * step, pulls, free
                )
                if not (is_long := ~(value <= before[1] - 1e-4 * lengths * fall + rounding)).any():
                    break
                lengths[is_long] *= 0.5 * (turn < _MOST_HALVINGS - 1)
            is_stuck |= (lengths == 0) | ((fall < rounding) & (violations > last / 2))
            self._moved += (self._data.loss is not SQUARED) * (
                np.sqrt(abs(fall)) / self._units
            ).max()
            last = violations
        return point.coef, deviance, violations

    def _step(
        self, point: _Point, pulls: Floats, precondition: _Operator, score: Floats, goals: Floats
    ) -> Floats:
        data, shape = self._data, score.shape

        def multiply(flat: Floats) -> Floats:
            self._n_products += 1
            vectors = flat.reshape(len(score), -1)
            (product,) = data.stripes.add_up(
                partial(_add_product, point, vectors), partial(_zeros, vectors.shape)
            )
            product = product.reshape(shape)
            product += pulls * flat.reshape(shape)
            return product.reshape(flat.shape)

        most = _MOST_PRODUCTS if data.spectrum else min(data.gram_price + 1, _MOST_PRODUCTS)
        residual = score.reshape(-1, shape[2])
        step, _ = conjugate_gradients(
            multiply, lambda flat: precondition(flat.reshape(shape)).reshape(flat.shape),
            residual, goals, int(most),
        )  # fmt: skip
        return step.reshape(shape)

    def _preconditioner(
        self, point: _Point, lambdas: Floats, pulls: Floats, free: Mask
    ) -> _Operator:
        data, shape = self._data, point.coef.shape
        if self._moved > _STALE:
            start = partial(_zeros, *[(shape[0], point.coef[0].size)] * 2)
            sums, squares = (
                each.reshape(shape)
                for each in data.stripes.add_up(partial(_add_diagonal, point), start)
            )
            self._weight, self._moved = sums[0].clip(1e-30), 0.0
            self._means = sums / self._weight * data.intercept
            self._means[0] = 0.0
            self._diagonal = np.maximum(squares - self._means * sums, 1e-12 * squares) + 1e-300
        if data.spectrum is None and data.gram_price <= max(self._n_products, _CHEAP_GRAM):
            data.spectrum = self._dense_spectrum(lambdas)
        means, inverses, dense = self._means, free / (self._diagonal + pulls), data.dense
        spectrum = data.spectrum if (free == (self._inverse > 0))[dense].all() else None
        if spectrum is not None:
            basis, scales = spectrum.basis, free[dense]
            sizes = (
                spectrum.base[:, None, None] * self._weight
                + spectrum.slope[:, None, None] * lambdas
            )

        def precondition(residual: Floats) -> Floats:
            residual = _centred(residual)
            result = residual - means * residual[0]
            own = result[dense]
            result *= inverses
            if spectrum is not None:
                turned = matmul(basis, (own * scales).reshape(len(dense), -1)) / sizes.reshape(
                    len(basis), -1
                )
                result[dense] = matmul(basis.T, turned).reshape(own.shape) * scales
            result[0] -= np.einsum("jkf,jkf->kf", means, result)
            return _centred(result)

        return precondition

    def _dense_spectrum(self, lambdas: Floats) -> Spectrum:
        """Diagonalise the dense columns' Gram matrix and their penalty together."""
        data, dense = self._data, self._data.dense
        total, inverse = data.weight, self._inverse[dense, 0].max(axis=1)
        centres = data.whole[0][dense, 0] / total * data.intercept
        (gram,) = data.stripes.add_up(
            partial(_add_gram, centres), partial(_zeros, (len(dense),) * 2)
        )
        gram *= np.outer(inverse, inverse / total)
        l2 = self._ridge[dense, 0].max(axis=1) * inverse**2
        middle = np.array([min(lambdas.max() or 1.0, 1 / (l2.max() or 1.0))])
        found = next(spectra_of_gram(partial(whiten, gram), l2[None], l2, middle))
        return found._replace(basis=found.basis * inverse, base=found.base.clip(1e-14))


def _centred(values: Floats) -> Floats:
    """Adding the same to every class changes no probability, and can only add to the penalty."""
    return values if values.shape[1] == 1 else values - values.mean(axis=1, keepdims=True)


def _dots(left: Floats, right: Floats) -> Floats:
    return np.einsum("jkf,jkf->f", left, right)
