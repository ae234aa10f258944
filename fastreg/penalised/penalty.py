"""The penalty as it was asked for, its form on standardised columns, and grids of λ."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.paths.coordinate import EXACT_TOL, LEAST_STONE, Penalty, entry_score
from fastreg.penalised.blocks import Blocks, GramsOf

DEFAULT_TOL = 1e-5  # for the proximal Newton method, and for conjugate gradients
_FEW_LAMBDAS = 4  # that are solved for without stepping stones
DESCENT_TOL = 1e-3  # the default for coordinate descent
LARGEST_DECOMPOSED = 4000  # the side of a square matrix
HUGE = 1e150  # a λ that leaves only the unpenalised columns
_LEAST_L1_RATIO = 1e-3  # that the start of a grid assumes
_UNBOUNDED = np.array([[-np.inf], [np.inf]])
_LONGEST_STRIDE = 0.7  # from one λ to the next, as a ratio


class Scaling(NamedTuple):
    """Solvers see each predictor less its centre, times `inverse`, and the response over `unit`."""

    centres: Floats  # zero without an intercept
    inverse: Floats  # of the root mean square about the centre; zero for a column that is left out
    spreads: Floats  # standard deviations
    unit: float = 1.0
    response: float = 1.0  # the size by which a standardised Gaussian ridge is divided

    @classmethod
    def of(cls, means: Floats, variances: Floats, settings: Settings, intercept: bool) -> Scaling:
        lengths = np.sqrt(variances if intercept else variances + means**2)
        inverse = 1 / np.where((lengths > 0) & (settings.factors < np.inf), lengths, np.inf)
        return cls(means * intercept, inverse, np.sqrt(variances))

    def original(self, coefs: Floats, constants: Floats | float) -> Floats:
        """Return rows of coefficients in the data's units, each after its intercept."""
        result = np.empty((len(coefs), len(self.inverse) + 1))
        slopes = np.multiply(coefs, self.inverse * self.unit, out=result[:, 1:])
        result[:, 0] = constants - np.einsum("ij,j->i", slopes, self.centres)
        return result

    def standardised(self, coefs: Floats) -> Floats:
        """Undo `original`, leaving out the intercept."""
        return coefs[..., 1:] / np.where(self.inverse > 0, self.inverse * self.unit, np.inf)


def by_class(coefs: Floats, count: int) -> Floats:
    """Give each of `count` classes a row of its own, where their coefficients took turns."""
    return (
        coefs
        if count == 1
        else coefs.reshape(len(coefs), -1, count).mT.reshape(len(coefs) * count, -1)
    )


def as_reported(rows: Floats, count: int) -> Floats:
    """Turn rows by class into a trace's coefficients."""
    return rows if count == 1 else in_turns(rows, count).reshape(-1, rows.shape[1], count)


def in_turns(rows: Floats, count: int) -> Floats:
    """Undo `by_class`."""
    return (
        rows
        if count == 1
        else rows.reshape(len(rows) // count, count, -1).mT.reshape(len(rows) // count, -1)
    )


class GroupPenalty(Penalty):
    """λ Σ l1 ‖Rb‖ over blocks, whose columns all have the same l1."""

    blocks: Blocks


def blocks_of(penalty: Penalty) -> Blocks | None:
    return getattr(penalty, "blocks", None)


def _with_blocks(penalty: Penalty, blocks: Blocks | None) -> Penalty:
    if blocks is None:
        return penalty
    result = GroupPenalty(*penalty)
    result.blocks = blocks
    return result


Score = Literal["deviance", "mae", "auc"]


@dataclass(frozen=True)
class Settings:
    """The arguments that define a path. A bridge penalty has an `l1_ratio` of 1."""

    l1_ratio: float
    power: float
    factors: Floats  # one for each predictor, averaging 1; infinity leaves a column out
    standardize: bool
    positive: bool
    tol: float | None
    lambdas: Floats | None  # descending
    n_lambdas: int
    min_ratio: float | None
    bounds: Floats | None = None  # the lower and the upper, (2, p), in the data's units
    blocks: Integers | None = None  # each column's, for a group lasso
    score: Score = "deviance"

    @property
    def is_bounded(self) -> bool:
        return self.positive or self.bounds is not None

    @property
    def has_few_lambdas(self) -> bool:
        return self.lambdas is not None and len(self.lambdas) <= _FEW_LAMBDAS

    def limits(self) -> Floats:
        """Return the lower and upper bounds of the slopes, (2, p)."""
        result = np.empty((2, len(self.factors)))
        result[:] = _UNBOUNDED if self.bounds is None else self.bounds
        if self.positive:
            result[0] = np.maximum(result[0], 0.0)
        return result

    @property
    def is_ridge(self) -> bool:
        """Whether the solution is linear in the response."""
        return self.l1_ratio == 0 and not self.is_bounded

    @property
    def counts_df(self) -> bool:
        """Whether the penalty selects slopes without taking from their degrees of freedom."""
        return self.l1_ratio == 1 and self.power <= 1 and self.blocks is None

    @property
    def error_power(self) -> int:
        """That of a Gaussian fit's held-out errors."""
        return 1 if self.score == "mae" else 2

    def is_free(self, slopes: Floats) -> Mask:
        """Mark the slopes of a trace that are neither zero nor at a bound, in a row for each λ."""
        free = slopes != 0
        for limits in self.limits() if self.is_bounded else ():
            free &= slopes != limits.reshape(-1, *[1] * (slopes.ndim - 2))
        return free.reshape(len(free), -1)

    def at(self, lambdas: Floats) -> Settings:
        return replace(self, lambdas=lambdas)

    def penalty(self, scaling: Scaling, grams_of: GramsOf | None = None, count: int = 1) -> Penalty:
        """Return the penalty on standardised coefficients, for an objective over unit².

        Blocks need `grams_of`. Each column has a coefficient for each of `count` classes.
        """
        unit, power, used = scaling.unit, self.power, scaling.inverse > 0
        factors = np.where(used, self.factors, 1.0)
        lengths = np.where(used, scaling.inverse * (scaling.spreads if self.standardize else 1), 1)
        response, blocks = scaling.response if self.standardize else 1.0, None
        if self.blocks is not None and len(factors):
            blocks, lengths = Blocks.of(
                self.blocks, scaling.inverse, grams_of if self.standardize else None
            )
        l1 = factors * (lengths * (unit / response)) ** power * (response / unit / unit)
        l2 = factors * lengths**2 / response
        l1, l2 = self.l1_ratio * l1, (1 - self.l1_ratio) * l2
        # What a penalty pulls with, at a coefficient as small as those at the top of a grid.
        strength = l1 * _LEAST_L1_RATIO ** max(power - 1, 0) + l2 * _LEAST_L1_RATIO
        strength[strength == 0] = strength.min(where=strength > 0, initial=HUGE)
        tol = EXACT_TOL if self.tol is None else self.tol
        limits = self.limits()
        if self.is_bounded:
            limits = np.where(used, limits, _UNBOUNDED) / np.where(
                used, scaling.inverse * unit, 1.0
            )
        vectors: Any = l1, l2, tol * strength, *limits
        if count > 1:
            vectors, blocks = np.repeat(vectors, count, axis=1), blocks and blocks.repeated(count)
        return _with_blocks(Penalty._make((*vectors, tol, power)), blocks)

    def grid(self, penalty: Penalty, scores: Floats, is_wide: bool) -> Floats:
        """Return the given λ, or else a grid from `largest_lambda` down."""
        if self.lambdas is not None:
            return self.lambdas
        if not (largest := self.largest_lambda(penalty, scores)) > 0:
            raise ValueError(
                "There is no path to follow: the response is constant, or no penalised column "
                "varies with it. Pass lambdas= to fit all the same."
            )
        ratio = self.min_ratio or (1e-2 if is_wide else 1e-4)
        return largest * ratio ** (np.arange(self.n_lambdas) / max(self.n_lambdas - 1, 1))

    def grid_scores(self, scaling: Scaling, scores: Floats) -> Floats:
        """Return the scores from which glmnet starts a grid.

        They differ for a ridge without an intercept, whose columns are longer than their spreads.
        """
        is_ridge = self.standardize and not self.l1_ratio
        return scores * scaling.inverse * scaling.spreads if is_ridge else scores

    def largest_lambda(self, penalty: Penalty, scores: Floats) -> float:
        """Return the λ at which the first penalised column enters, given the null fit's scores.

        Where no column is ever zero, it is the λ that shrinks them about a thousandfold.
        """
        if self.l1_ratio:
            weights = penalty.l1 * max(_LEAST_L1_RATIO / self.l1_ratio, 1.0)
        else:
            weights = penalty.l2 * _LEAST_L1_RATIO
        blocks, power = blocks_of(penalty), self.power
        sizes = abs(scores) if blocks is None else blocks.norms(scores, dual=True)
        if sizes.max(initial=0.0) < 1e-14:  # rounding
            return 0.0
        if power < 1:
            sizes = (sizes / entry_score(1.0, power)) ** (2 - power)
        elif power > 1:
            sizes = sizes ** (2 - power) * _LEAST_L1_RATIO ** (1 - power)
        return float((sizes / np.where(weights > 0, weights, np.inf)).max())


def unbounded(l1: Floats, l2: Floats, slack: float) -> Penalty:
    """Return an elastic net with no bounds, and the same tolerance for every column."""
    slacks, lower, upper = (np.full(len(l1), each) for each in (slack, -np.inf, np.inf))
    return Penalty(l1, l2, slacks, lower, upper, slack, 1.0)


def at_rest(penalty: Penalty) -> Floats:
    """Return the coefficients that are nearest to zero within the bounds."""
    return np.minimum(np.maximum(penalty.lower, 0.0), penalty.upper)


def unpenalised_only(penalty: Penalty) -> Penalty:
    """Return a penalty whose solution at `HUGE` is the null fit, to the last digit."""
    zeros, rest, is_held = np.zeros_like(penalty.l1), at_rest(penalty), penalty.l1 + penalty.l2 > 0
    lower, upper = np.where(is_held, rest, penalty.lower), np.where(is_held, rest, penalty.upper)
    return Penalty(zeros, zeros, zeros, lower, upper, 0.0, 1.0)


def part_of(penalty: Penalty, columns: Integers) -> Penalty:
    blocks = blocks_of(penalty)
    part = Penalty._make((*(vector[columns] for vector in penalty[:5]), *penalty[5:]))
    return _with_blocks(part, blocks.part(columns) if blocks and len(columns) else None)


def loosened(penalty: Penalty, factor: float, most_slack: float | None = None) -> Penalty:
    """Return the same penalty with so many times the KKT tolerance, or with another limit on it."""
    most_slack = penalty.most_slack * factor if most_slack is None else most_slack
    looser = penalty._replace(slack=penalty.slack * factor, most_slack=most_slack)
    return _with_blocks(looser, blocks_of(penalty))


def cost(penalty: Penalty, slopes: Floats) -> Floats:
    """Return the penalty on each row of `slopes`, at a λ of 1."""
    if (blocks := blocks_of(penalty)) is not None:
        return blocks.norms(slopes) @ (penalty.l1 / blocks.sizes)
    sizes = abs(slopes) if penalty.power == 1 else abs(slopes) ** penalty.power / penalty.power
    return sizes @ penalty.l1 + (slopes * slopes) @ penalty.l2 / 2


def with_stepping_stones(lambdas: Floats, start: float) -> tuple[Floats, Mask]:
    """Add λ wherever the way down from `start` takes a long stride, and mark the given ones.

    Many small steps from warm starts cost less than one long one.
    """
    ends = np.clip(np.concatenate([[start], lambdas]), start * LEAST_STONE, start)
    if not start > 0 or (ends[1:] >= ends[:-1] * _LONGEST_STRIDE).all():
        return lambdas, np.ones(len(lambdas), bool)
    steps = np.ceil(np.log(ends[1:] / ends[:-1]) / math.log(_LONGEST_STRIDE)).clip(1).astype(int)
    places = np.cumsum(steps) - 1
    result = np.exp(np.interp(np.arange(places[-1] + 1), [-1, *places], np.log(ends)))
    given = np.zeros(len(result), bool)
    result[places], given[places] = lambdas, True
    return result, given


class Trace(NamedTuple):
    """Solutions, one for each λ."""

    lambdas: Floats
    coefs: Floats  # (λ, 1 + p) or (λ, 1 + p, classes), in the data's units
    deviance: Floats
    violations: Floats  # of the KKT conditions, over the tolerance
    spreads: Floats | None = None  # the columns' standard deviations

    def only(self, chosen: slice) -> Trace:
        lambdas, coefs, deviance, violations = (each[chosen].copy() for each in self[:4])
        return Trace(lambdas, coefs, deviance, violations, self.spreads)

    @property
    def n_slopes(self) -> Floats:
        """The number that are not zero, at each λ."""
        return np.array([np.count_nonzero(coef[1:]) for coef in self.coefs], float)
