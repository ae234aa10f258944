"""The penalty as it was asked for, its form on standardised columns, and grids of λ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.paths.coordinate import EXACT_TOL, LEAST_STONE, Penalty, entry_score
from fastreg.passes.blas import matmul

DEFAULT_TOL = 1e-5  # for the proximal Newton and quasi-Newton methods
FEW_LAMBDAS = 4  # that are solved for without stepping stones
DESCENT_TOL = 1e-3  # the default for coordinate descent
HUGE = 1e150  # a λ that leaves only the unpenalised columns
_LEAST_L1_RATIO = 1e-3  # that the start of a grid assumes
_LONGEST_STRIDE = 0.7  # from one λ to the next, as a ratio


class Scaling(NamedTuple):
    """Solvers see each predictor less its centre, times `inverse`, and the response over `unit`."""

    centres: Floats  # zero without an intercept
    inverse: Floats  # of the root mean square about the centre; zero for a column that is left out
    spreads: Floats  # standard deviations
    unit: float = 1.0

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

    @property
    def is_ridge(self) -> bool:
        """Whether the solution is linear in the response."""
        return self.l1_ratio == 0 and not self.positive

    @property
    def counts_df(self) -> bool:
        """Whether the penalty selects slopes without taking from their degrees of freedom."""
        return self.l1_ratio == 1 and self.power <= 1

    def at(self, lambdas: Floats) -> Settings:
        return replace(self, lambdas=lambdas)

    def penalty(self, scaling: Scaling) -> Penalty:
        """Return the penalty on standardised coefficients, for an objective over unit²."""
        unit, power, used = scaling.unit, self.power, scaling.inverse > 0
        factors = np.where(used, self.factors, 1.0)
        lengths = np.where(used, scaling.inverse * (scaling.spreads if self.standardize else 1), 1)
        response = unit if self.standardize else 1.0
        l1 = factors * (lengths * (unit / response)) ** power * (response / unit / unit)
        l2 = factors * lengths**2 / response
        l1, l2 = self.l1_ratio * l1, (1 - self.l1_ratio) * l2
        # What a penalty pulls with, at a coefficient as small as those at the top of a grid.
        strength = l1 * _LEAST_L1_RATIO ** max(power - 1, 0) + l2 * _LEAST_L1_RATIO
        strength[strength == 0] = strength.min(where=strength > 0, initial=HUGE)
        tol = EXACT_TOL if self.tol is None else self.tol
        return Penalty(l1, l2, tol * strength, tol, power, self.positive)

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
        sizes, power = abs(scores), self.power
        if sizes.max(initial=0.0) < 1e-14:  # rounding
            return 0.0
        if power < 1:
            sizes = (sizes / entry_score(1.0, power)) ** (2 - power)
        elif power > 1:
            sizes = sizes ** (2 - power) * _LEAST_L1_RATIO ** (1 - power)
        return float((sizes / np.where(weights > 0, weights, np.inf)).max())


def unpenalised_only(penalty: Penalty) -> Penalty:
    """Return a penalty whose solution at `HUGE` is the null fit, to the last digit."""
    zeros = np.zeros_like(penalty.l1)
    return Penalty(np.sign(penalty.l1 + penalty.l2), zeros, zeros, 0.0, 1.0, penalty.positive)


def part_of(penalty: Penalty, columns: Integers) -> Penalty:
    l1, l2, slack = (vector[columns] for vector in penalty[:3])
    return penalty._replace(l1=l1, l2=l2, slack=slack)


def loosened(penalty: Penalty, factor: float) -> Penalty:
    """Return the same penalty with so many times the KKT tolerance."""
    return penalty._replace(slack=penalty.slack * factor, most_slack=penalty.most_slack * factor)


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


FEWEST_FOLD_ROWS = 3  # on average; with fewer, a standard error comes from rows rather than folds
MOST_FOLDS = 20_000  # that each need a path

# A fold's mean held-out loss by λ, the total weight of those rows, and its KKT violations by λ.
FoldLoss = tuple[Floats, float, Floats]


def pool(deviances: Floats, weights: Floats, by_row: bool) -> tuple[Floats, Floats]:
    """Merge rows' deviances, (λ, n), and weights into those of one group, unless `by_row`."""
    if by_row or not len(weights):
        return deviances, weights
    total = weights.sum(keepdims=True)
    return matmul(deviances, weights[:, None] / total), total


def split_losses(deviances: Floats, weights: Floats, violations: Floats) -> list[FoldLoss]:
    """Count each group of rows, a column of `deviances`, as a fold."""
    return [(*pair, violations) for pair in zip(deviances.T, weights, strict=True)]


def check_fold_count(n_folds: int) -> None:
    if n_folds > MOST_FOLDS:
        raise ValueError(
            f"cv asks for {n_folds:,} folds, each of which needs a path of its own; the limit is "
            f"{MOST_FOLDS:,}. Use fewer, such as cv=10."
        )


class Trace(NamedTuple):
    """Solutions, one for each λ."""

    lambdas: Floats
    coefs: Floats  # in the data's units; the first of each row is the intercept, or zero
    deviance: Floats
    violations: Floats  # of the KKT conditions, over the tolerance

    @property
    def n_slopes(self) -> Floats:
        """The number that are not zero, at each λ."""
        return np.count_nonzero(self.coefs[:, 1:], axis=1).astype(float)


class CvCurve(NamedTuple):
    """Held-out loss by λ."""

    mean: Floats
    se: Floats
    violations: Floats  # the worst of any fold

    @classmethod
    def of(cls, folds: Sequence[FoldLoss]) -> CvCurve:
        if not folds:
            raise ValueError("cv holds out no row that is complete and has positive weight.")
        losses, weights, violations = map(np.array, zip(*folds, strict=True))
        mean = np.average(losses, 0, weights)
        unit = np.where(mean > 0, mean, 1.0)  # the squares of losses could leave the range
        spread = np.average(((losses - mean) / unit) ** 2, 0, weights)
        se = unit * np.sqrt(spread / ((len(weights) - 1) or np.nan))
        return cls(mean, se, violations.max(axis=0))
