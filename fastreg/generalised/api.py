"""Generalised linear models: the entry point."""

from __future__ import annotations

from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from fastreg.annotations import Functions, Missing, TableLike, VectorLike
from fastreg.arguments import check_flag, check_whole, explains_keywords
from fastreg.core.family import CLASS_FAMILIES, ClassFamily, LinkedFamily, family_named, family_with
from fastreg.core.inputs import Inputs
from fastreg.core.training import Data, Options, Sample, Training
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Columns
from fastreg.data.parts import Array
from fastreg.generalised.classes.result import ClassFit, fit_classes
from fastreg.generalised.fitting import GeneralisedState, Settings, null_deviance, takes_firth
from fastreg.generalised.irls_passes import describe_response
from fastreg.generalised.irls_single_call import SmallFit, try_small
from fastreg.generalised.outcome import OutcomeData, glm_rows, open_outcome
from fastreg.generalised.problem import MOST_ITERATIONS, Problem
from fastreg.generalised.result import GeneralisedFit, fit_generalised
from fastreg.kernels.glm.families import FamilyName
from fastreg.kernels.glm.glm_single_call import COEF, STDERR
from fastreg.kernels.glm.links import LOG, LinkName


@overload
def glm(
    X: TableLike,
    y: TableLike | None = ...,
    *,
    data: TableLike | None = ...,
    family: ClassFamily,
    link: LinkName | None = ...,
    weights: VectorLike | None = ...,
    offset: VectorLike | None = ...,
    intercept: bool = ...,
    missing: Missing | None = ...,
    max_iter: int = ...,
    functions: Functions | None = ...,
    threads: int | None = ...,
) -> ClassFit: ...
@overload
def glm(
    X: TableLike,
    y: TableLike | None = ...,
    *,
    data: TableLike | None = ...,
    family: FamilyName = ...,
    link: LinkName | None = ...,
    theta: float | None = ...,
    power: float | None = ...,
    firth: bool = ...,
    weights: VectorLike | None = ...,
    offset: VectorLike | None = ...,
    absorb: TableLike | None = ...,
    intercept: bool = ...,
    missing: Missing | None = ...,
    start: ArrayLike | None = ...,
    max_iter: int = ...,
    functions: Functions | None = ...,
    threads: int | None = ...,
) -> GeneralisedFit: ...
@explains_keywords
def glm(
    X: TableLike,
    y: TableLike | None = None,
    *,
    data: TableLike | None = None,
    family: FamilyName | ClassFamily = "gaussian",
    link: LinkName | None = None,
    theta: float | None = None,
    power: float | None = None,
    firth: bool = False,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    absorb: TableLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    start: ArrayLike | None = None,
    max_iter: int = MOST_ITERATIONS,
    functions: Functions | None = None,
    threads: int | None = None,
) -> GeneralisedFit | ClassFit:
    """Fit a generalised linear model by maximum likelihood: `glm(formula, data)` or `glm(X, y)`.

    Args:
        X: An R formula, or the predictors as an array, a frame or a sparse matrix.
        y: The formula's data, or the response. A binomial one may be 0 and 1, booleans, two
            labels, shares with the trials as `weights`, or columns of successes and failures.
        data: The formula's data, if not given second.
        family: "binomial", "poisson", "negative_binomial", "tweedie", "gamma", "gaussian",
            "inverse_gaussian", "quasibinomial" or "quasipoisson". "multinomial" and "ordinal" take
            a response of classes, and give a `ClassFit`.
        link: "logit", "probit", "cloglog", "log", "identity", "inverse", "sqrt" or "1/mu^2"; by
            default R's.
        theta: The negative binomial's θ in the variance μ + μ²/θ. By default it is estimated.
        power: The Tweedie family's power of the mean in the variance, such as 1.5.
        firth: Whether a logistic fit has Firth's penalty, which keeps it finite under separation.
        weights: Each row's prior weight, as a vector or a column's name.
        offset: A known part of each linear predictor, as a vector or a column's name.
        absorb: For (X, y), factors to fit without columns: a vector or a column's name, or a list
            of them. A formula says `y ~ x | worker + firm`.
        intercept: Whether (X, y) gets a constant column; a formula says `- 1` instead.
        missing: "drop" or "raise". By default a formula drops incomplete rows and arrays raise.
        start: Coefficients to try first, one for each column, the intercept first.
        max_iter: The most steps to take.
        functions: Functions that the formula may call, by name.
        threads: By default, the cores that this process may use.
    """
    if type(family) is str and family in CLASS_FAMILIES:
        extras = {
            "theta": theta,
            "power": power,
            "firth": firth or None,
            "absorb": absorb,
            "start": start,
        }
        if given := [name for name, value in extras.items() if value is not None]:
            raise ValueError(f"The {family} family does not take {given[0]}=.")
        inputs = Inputs.of(X, y, data, intercept, missing, functions)
        max_iter = check_whole("max_iter", max_iter, 1)
        return fit_classes(
            inputs, family, link, max_iter, weights=weights, offset=offset, threads=threads
        )
    chosen = family_named(family, link)
    if chosen.option or theta is not None or power is not None:
        chosen = family_with(family, link, theta=theta, power=power)
    if firth is not False:
        check_flag("firth", firth)
        if firth and not takes_firth(chosen):
            raise ValueError('firth=True is for family="binomial" with the logit link.')
    if (
        type(X) is np.ndarray
        and (intercept is True or intercept is False)
        and data is absorb is None
        and functions is None
        and start is None
        and not (firth or chosen.option)
        and max_iter is MOST_ITERATIONS
        and (missing is None or missing in ("drop", "raise"))
        and (threads is None or (type(threads) is int and threads > 0))
        and chosen.link_code <= LOG
        and (small := try_small(X, y, weights, offset, chosen, intercept))
    ):
        options = missing or "raise", threads, weights is not None, offset is not None
        return _small_fit(small, X, y, weights, chosen, intercept, options)
    max_iter = check_whole("max_iter", max_iter, 1)
    inputs = Inputs.of(X, y, data, intercept, missing, functions, absorb, takes_parts=True)
    outcome, event = open_outcome(chosen, inputs, weights, offset, threads)
    return fit_generalised(outcome, Settings(max_iter, event, bool(firth)), start)


def _small_fit(
    small: SmallFit,
    X: Array,
    y: object,
    weights: object,
    family: LinkedFamily,
    intercept: bool,
    options: tuple[Any, ...],
) -> GeneralisedFit:
    """Wrap the small kernel's results, leaving all other work until it is asked for."""
    n_rows, width = len(X), X.size // len(X)

    def get_state() -> GeneralisedState:
        response, prior, offset = (vector if len(vector) else None for vector in small.vectors)
        bare = glm_rows(Columns(n_rows, [], response, offset), 1, prior, 1)
        outcomes = describe_response(bare, family)
        null = null_deviance(Problem(bare, family, outcomes, intercept))
        known = ArrayDesign.unnamed(width, intercept), Options(*options), Sample(n_rows), family
        return GeneralisedState(*known, Settings(), outcomes, null, small.estimate(width))

    def get_training() -> Training:
        offset = small.vectors[2] if len(small.vectors[2]) else None
        data = OutcomeData(
            Data(ArraySource(X, y, intercept), weights, offset, *options[:2]), family
        )
        training = Training(data, *data.bind())
        training.rows.verify(small.checksum)
        return training

    named = slice(1 - intercept, width + 1)
    known = {"coef": small.results[COEF, named]}
    if family.fixed_dispersion:
        known["stderr"] = small.results[STDERR, named]
    return GeneralisedFit._lazily(get_state, get_training, **known)
