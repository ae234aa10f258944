"""Stepwise selection."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from fastreg.arguments import check_choice, explains_keywords
from fastreg.core.codecs import between, choice, marks, record
from fastreg.core.saved_parts import DESIGN
from fastreg.data.design import Design
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.exceptions import warn
from fastreg.generalised.result import GeneralisedFit
from fastreg.inference.schema import SEARCHES, STEP_CRITERIA
from fastreg.inference.scope import Scope, Selection, Step, Terms
from fastreg.inference.stepping import SteppableFit, Trials, candidates, scope_of, updates
from fastreg.linear.result import LinearFit
from fastreg.progress import Progress

AnyFit = TypeVar("AnyFit", bound=SteppableFit[Any])
Direction = Literal["both", "backward", "forward"]
Criterion = Literal["aic", "bic", "adj_r2", "pvalue"]

_TIE = 1e-8  # on the scale of AIC


@explains_keywords
def step(
    fit: AnyFit,
    direction: Direction = "both",
    scope: Terms | None = None,
    criterion: Criterion = "aic",
    *,
    start: Terms | None = None,
    keep: Terms | None = None,
    p_enter: float = 0.05,
    p_remove: float = 0.05,
) -> AnyFit:
    """Add or drop one term at a time while that improves the fit, and return the last model.

    A factor moves whole, a term stays while an interaction contains it, and every model has the
    same rows. The result's `steps` lists the moves.

    Args:
        fit: A fit made by `lm` or `glm`.
        direction: "both", "backward" or "forward".
        scope: The largest model's right side, or a list of terms. By default it is the fit's own.
            A dot stands for the fit's terms, or, alone, for every column of the data.
        criterion: "aic", "bic", "adj_r2" or "pvalue".
        start: The first model's terms, such as "1", if not the fit's.
        keep: Terms that every model has.
        p_enter: By "pvalue", a term enters if its p-value is below this.
        p_remove: By "pvalue", a term leaves if its p-value is above this.
    """
    check_choice("direction", direction, get_args(Direction))
    check_choice("criterion", criterion, STEP_CRITERIA)
    for name, value in ("p_enter", p_enter), ("p_remove", p_remove):
        if not isinstance(value, Real) or not 0 < value < 1:
            raise ValueError(f"{name} must be between 0 and 1, such as 0.05, not {value!r}.")
    if direction == "both" and p_enter > p_remove:
        raise ValueError(
            f"p_enter ({p_enter}) is above p_remove ({p_remove}), so a term could enter and leave "
            "for ever. Raise p_remove."
        )
    largest, present = scope_of(fit, "step()", scope)
    _check_criterion(fit, criterion)
    kept = np.zeros_like(present) if keep is None else largest.marked("keep", keep)
    present = kept | (present if start is None else largest.marked("start", start))
    if direction == "forward" and present.all():
        warn(
            "The first model already has every term in scope, so forward selection has nothing to "
            'add. Pass start="1" to begin from no terms, or a wider scope=.'
        )
    search = Stepwise(largest.design, present, kept, direction, criterion, p_enter, p_remove)
    chosen, steps = search.run(largest)
    description = f"stepwise selection by {STEP_CRITERIA[criterion]}"
    selection = Selection(description, search if fit._selection is None else None, criterion, steps)
    chosen._warn()
    return chosen._selected(selection)


def _check_criterion(fit: Any, criterion: Criterion) -> None:
    if criterion == "adj_r2" and not isinstance(fit, LinearFit):
        raise ValueError("criterion='adj_r2' is for least squares; use 'aic', 'bic' or 'pvalue'.")
    if criterion != "pvalue" and isinstance(fit, GeneralisedFit) and not fit._family.likelihood:
        raise ValueError(
            f"The {fit.family} family has no likelihood, so no {criterion}; use criterion='pvalue'."
        )


@dataclass(frozen=True, eq=False)
class Stepwise:
    """A search's settings, by which it can be repeated on other rows."""

    design: Design
    start: Mask
    kept: Mask
    direction: Direction
    criterion: Criterion
    p_enter: float
    p_remove: float

    def needs_only_summary(self, scope: Scope) -> bool:
        return updates(scope, self.start)

    def repeat(self, scope: Scope) -> Any:
        return self.run(scope)[0]

    def run(self, scope: Scope) -> tuple[Any, tuple[Step, ...]]:
        models, is_f = candidates(scope, self.start), not scope.fit._fixed_dispersion
        seen: set[bytes] = set()
        steps: list[Step] = []
        with Progress("Steps", len(self.start)) as progress:
            while (present := models.present).tobytes() not in seen:
                seen.add(present.tobytes())
                movable = scope.movable(present) & ~self.kept
                drops = np.flatnonzero(movable & present & (self.direction != "forward"))
                adds = np.flatnonzero(movable & ~present & (self.direction != "backward"))
                terms = np.append(drops, adds)
                trials = models.trials(terms)
                if not steps:
                    _check_start(trials, is_f)
                    steps.append(self._step("start", "", trials, 0, is_f))
                best = self._best(trials, len(drops), is_f)
                if not best:
                    break
                action, term = "drop" if best <= len(drops) else "add", int(terms[best - 1])
                steps.append(self._step(action, self.design.terms[term], trials, best, is_f))
                models.move(term)
                progress.advance()
        chosen = models.fit()
        return chosen, self._with_criterion(steps, chosen)

    def _scores(self, trials: Trials) -> Floats:
        """Return the criterion on the scale of AIC, up to a constant."""
        if self.criterion == "adj_r2":
            with np.errstate(divide="ignore"):
                return trials.aic - 2 * trials.rank - trials.nobs * np.log(trials.df_resid)
        return trials.bic if self.criterion == "bic" else trials.aic

    def _best(self, trials: Trials, n_drops: int, is_f: bool) -> int:
        """Return the place of the model to move to; 0 stays."""
        places = np.arange(len(trials.rank))
        is_drop = (places > 0) & (places <= n_drops)
        if len(idle := np.flatnonzero(is_drop & (trials.df == 0))):
            return int(idle[-1])
        allowed = (trials.df > 0) & ((trials.df_resid > 0) | (not is_f))
        if self.criterion != "pvalue":
            scores = np.where(allowed | (places == 0), self._scores(trials), np.inf)
            return int(np.argmax(scores <= np.nanmin(scores) + _TIE))
        statistic, pvalue = trials.tests(is_f)
        pvalue[trials.change == 0] = 1.0
        if (leaves := is_drop & (pvalue > self.p_remove)).any():
            return int(np.argmax(np.where(leaves, pvalue, 0.0)))
        enters: Integers = np.flatnonzero(allowed & ~is_drop & (pvalue < self.p_enter))
        # The strongest terms' p-values all underflow to zero.
        order = np.lexsort((-statistic[enters] * trials.df[enters], pvalue[enters]))
        return int(enters[order[0]]) if len(enters) else 0

    def _step(self, action: str, term: str, trials: Trials, place: int, is_f: bool) -> Step:
        if self.criterion == "pvalue":
            value = trials.tests(is_f)[1][place]
        else:
            value = self._scores(trials)[place]
        df, df_resid = int(trials.df[place]), int(trials.df_resid[place])
        return Step(action, term, df, float(trials.deviance[place]), df_resid, float(value))

    def _with_criterion(self, steps: list[Step], chosen: Any) -> tuple[Step, ...]:
        """Put the scores on the scale of the criterion as a fit reports it."""
        if self.criterion == "bic":
            constant = chosen.bic - chosen.aic - (math.log(chosen.nobs) - 2) * chosen._n_parameters
            constant = constant if math.isfinite(constant) else 0.0
            return tuple(step._replace(value=step.value + constant) for step in steps)
        if self.criterion == "adj_r2":
            variance = chosen._total_sum_sq / (chosen.nobs - chosen._has_constant)
            return tuple(s._replace(value=1 - s.deviance / s.df_resid / variance) for s in steps)
        return tuple(steps)


def _check_start(trials: Trials, is_f: bool) -> None:
    if is_f and not trials.df_resid[0]:
        raise ValueError(
            f"The first model has as many coefficients as its {trials.nobs:,} rows, so its terms "
            'cannot be judged. Pass start="1" to search from no terms.'
        )


SEARCHES["stepwise"] = (
    Stepwise,
    record(
        Stepwise,
        design=DESIGN,
        start=marks(lambda k: len(k["design"].terms)),
        kept=marks("start").at("keep"),
        direction=choice(get_args(Direction)),
        criterion=choice(STEP_CRITERIA),
        p_enter=between(0, 1),
        p_remove=between(0, 1),
    ),
)
