"""The rows, response and weights on which several models are judged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastreg.annotations import Missing
from fastreg.core.refitting import Scoring, check_refit_count, within
from fastreg.core.training import Training
from fastreg.data.folds import Folds
from fastreg.data.frames import Frame, is_frame, read_factor
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.storage import NUMBER
from fastreg.formula.expressions import columns_in
from fastreg.generalised.api import glm
from fastreg.kernels.glm.families import GAUSSIAN
from fastreg.linear.api import lm
from fastreg.selection.held_out import HeldOut, by_refitting
from fastreg.selection.splitting import count_rows

Inverse = Callable[[Floats], Floats]
_SAME = 1e-6  # relative: a response may have been stored as float32
_ROUNDING = 1e-14


class Ground(NamedTuple):
    """What all the fits are judged on."""

    whole: Training
    used: Mask
    scoring: Scoring
    response: str
    inverses: dict[Any, Inverse]
    notes: list[str]

    @property
    def rounding(self) -> float:
        """The least difference of two losses that is more than the rounding of the response."""
        observed = self.scoring.vectors(len(self.used))[0]
        return _ROUNDING * float(abs(observed[self.used]).max())

    def check_predictors(self, X: Any) -> None:
        """Refuse a frame that still holds the response."""
        if not is_frame(X):
            return
        frame, formula = Frame(X), self.whole.design.formula
        names = [*columns_in(formula.response.node)][:1] if formula else []
        if self.response in frame.names and frame.column(self.response).kind == NUMBER:
            own = take(frame.numbers(self.response), 0, frame.n_rows)
            names += [self.response] * _agree([self.scoring.vectors(len(own))[0], own], self.used)
        for name in set(names).intersection(frame.names):
            raise ValueError(f"X holds the response, {name!r}; drop that column.")

    def held_out(self, folds: Folds, predict: Callable[[Mask, Mask], Floats]) -> Iterator[HeldOut]:
        """Ask `predict` for each fold's test rows, given its training and its test rows."""
        check_refit_count(folds)
        return by_refitting(None, self.whole, folds, lambda train, test, _: predict(train, test))


def _numbered_classes(y: Any) -> Floats | None:
    """Number the classes of a response, unless it holds shares, pairs of counts or one class."""
    if np.ndim(y) > 1 and np.shape(y)[1] > 1:
        return None
    factor = read_factor(y, "y", count_rows(y), None)
    if len(factor.levels) < 2 or any(
        isinstance(each, float) and each % 1 for each in factor.levels
    ):
        return None
    return np.where(factor.codes < 0, np.nan, factor.codes)


def response_ground(y: Any, is_classes: bool, missing: Missing = "raise") -> Ground:
    """Find the ground from a fit that knows only the response."""
    nothing = np.empty((count_rows(y), 0))
    if not is_classes:
        return common_ground({"y": lm(nothing, y, missing=missing)})
    binomial = partial(glm, nothing, family="binomial", missing=missing)
    if (numbers := _numbered_classes(y)) is None:
        return common_ground({"y": binomial(y)})
    has_two = np.nanmax(numbers) == 1
    null = binomial(numbers) if has_two else lm(nothing, numbers, missing=missing)
    ground, name = common_ground({"y": null}), getattr(y, "name", None)
    scoring = ground.scoring if has_two else ground.scoring._replace(has_many_classes=True)
    return ground._replace(scoring=scoring, response=name if isinstance(name, str) else "y")


def _agree(vectors: Sequence[Floats], used: Mask) -> bool:
    first, *others = (vector[used] for vector in vectors)
    slack = _SAME * abs(first).mean()
    spread = np.ptp(first) or np.inf  # a large mean must not hide a difference
    return all(
        (abs(other - first) <= np.minimum(_SAME * abs(first) + slack, spread / 1000)).all()
        for other in others
    )


def common_ground(fits: Mapping[Any, Any]) -> Ground:
    trainings = {name: fit._rows_for("compare()") for name, fit in fits.items()}
    counts = {name: training.rows.n_rows for name, training in trainings.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The fits must be of the same data, but their numbers of rows are {counts}."
        )
    positive = [training.rows.used() for training in trainings.values()]
    used, notes = np.logical_and.reduce(positive), []
    if not used.any():
        raise ValueError("The fits have no row in common, so they cannot be compared.")
    if any((own != used).any() for own in positive):
        notes.append(f"All are fitted and scored on the {used.sum():,} rows that they all use.")
    scorings = [fit._scoring(trainings[name].rows) for name, fit in fits.items()]
    if len({scoring.has_many_classes for scoring in scorings}) > 1:
        raise ValueError("Some fits predict classes and others numbers; compare them separately.")
    observed = [scoring.vectors(len(used))[0] for scoring in scorings]
    first = next(iter(trainings.values()))
    response = first.design.response
    inverses: dict[Any, Inverse] = dict.fromkeys(fits, np.asarray)
    if not _agree(observed, used):
        response, inverses, observed = _untransformed(trainings, observed, used)
        notes.append("Predictions of a transformed response are transformed back.")
    weights = [scoring.vectors(len(used))[1] for scoring in scorings]
    is_weighted = _agree([each / each[used].mean() for each in weights], used)
    if not is_weighted:
        notes.append("The fits have different weights, so the scores are unweighted.")
    # A deviance is shown if those fits that have one agree on it.
    others = [s for s in scorings if s.family and s.family.distribution != GAUSSIAN.distribution]
    kinds = {(s.family.distribution, s.family.parameter) for s in others if s.family}
    judge = others[0] if len(kinds) == 1 else scorings[0]._replace(family=None)
    if len(taus := {each.tau for each in scorings} - {None}) > 1:
        raise ValueError("The fits are of different quantiles, so no one loss can compare them.")
    scoring = judge._replace(
        observed=observed[0], weights=scorings[0].weights if is_weighted else None
    )
    if taus:
        scoring = scoring._replace(family=None, tau=taus.pop())
        notes.append(f"The check loss is that of the quantile {scoring.tau:g}.")
    return Ground(within(first, used), used, scoring, response, inverses, notes)


def _untransformed(
    trainings: Mapping[Any, Training], observed: list[Floats], used: Mask
) -> tuple[str, dict[Any, Inverse], list[Floats]]:
    from fastreg.selection.back_transform import untransformed

    responses = ", ".join(f"{name!r} has {t.design.response}" for name, t in trainings.items())
    ways = {name: way for name, t in trainings.items() if (way := untransformed(t.design))}
    if len(ways) == len(trainings):
        observed = [inverse(own) for (_, inverse), own in zip(ways.values(), observed, strict=True)]
        if _agree(observed, used):
            return (
                next(iter(ways.values()))[0],
                {name: way[1] for name, way in ways.items()},
                observed,
            )
    raise ValueError(
        f"The fits' responses differ ({responses}) and cannot be brought to one scale, so their "
        "errors cannot be compared. Fit the same rows of one response, and write any transform in "
        "the formula, as in log(y) ~ x."
    )
