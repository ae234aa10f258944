"""Fitting a model of classes to bound rows, and all that the fit then knows apart from them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastreg.core.codecs import (
    CLASS_LABELS,
    FLOAT,
    Codec,
    Known,
    Size,
    array,
    choice,
    finite,
    marks,
    record,
    size,
    whole,
)
from fastreg.core.family import CLASS_FAMILIES
from fastreg.core.saved_parts import EVERY_FIT, SOLUTION
from fastreg.core.training import Sample, Training
from fastreg.data.design import Design
from fastreg.data.levels import Level
from fastreg.data.limits import MAX_SUMMARY_COLUMNS, memory_size
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.generalised.classes.likelihoods import LATENTS, likelihood_of
from fastreg.generalised.classes.newton import ClassEstimate, maximise
from fastreg.generalised.classes.passes import ClassModel, count_labels
from fastreg.generalised.schema import ENDING
from fastreg.inference.schema import SELECTION, InferentialState, robust_errors
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import assemble, orthogonal_columns
from fastreg.linalg.solution import Solution, express

_SQUARE_MATRICES = 10  # of the parameters, alive at once


class ClassSettings(NamedTuple):
    family: str
    link: str
    labels: tuple[Level, ...]  # that the response's numbers stand for
    max_iter: int


def model_of(settings: ClassSettings, basis: Solution, counts: Floats, kept: Mask) -> ClassModel:
    """An ordinal model's thresholds take the place of its constant."""
    likelihood = likelihood_of(*settings[:2], int(np.count_nonzero(counts)))
    first = bool(likelihood.n_thresholds)
    return ClassModel(likelihood, basis, np.flatnonzero(kept[first:]) + first, counts)


@dataclass(frozen=True, eq=False)
class ClassState(InferentialState):
    settings: ClassSettings
    nobs: int
    counts: Floats
    basis: Solution
    null_deviance: float
    estimate: ClassEstimate

    @lazy
    def model(self) -> ClassModel:
        return model_of(self.settings, self.basis, self.counts, self.basis.kept)

    def with_first(self, rows: Rows, n_columns: int) -> ClassEstimate:
        """Fit the fit's own rows again, on only the leading columns of [1, predictors]."""
        model = model_of(self.settings, self.basis, self.counts, self.basis.kept[:n_columns])
        return maximise(rows, model, self.nobs, self.settings.max_iter)


def _check_size(model: ClassModel) -> None:
    count = model.n_slopes + model.likelihood.n_thresholds
    needed = _SQUARE_MATRICES * 8 * count**2
    if count > MAX_SUMMARY_COLUMNS or needed > memory_size():
        raise ValueError(
            f"{model.likelihood.n_classes:,} classes and {len(model.positions):,} columns make "
            f"{count:,} parameters, which need {needed / 1e9:,.1f} GB; the limits are "
            f"{MAX_SUMMARY_COLUMNS:,} and this machine's memory. Merge classes or levels."
        )


def count_classes(family: str, design: Design, rows: Rows, labels: tuple[Level, ...]) -> Floats:
    """Return the weight of each label, after refusing what this family cannot fit."""
    if family == "ordinal" and not design.intercept:
        raise ValueError(
            "An ordinal model's thresholds are its intercept, which cannot be removed."
        )
    if family == "multinomial" and rows.offset is not None:
        raise ValueError("A multinomial model has no one predictor to which to add an offset.")
    counts = count_labels(rows, len(labels))
    if np.count_nonzero(counts) < 2:
        raise ValueError(
            f"{design.response} is {labels[counts.argmax()]!r} in every row that is used, "
            "and a model needs at least two classes."
        )
    return counts


def null_class_deviance(counts: Floats, intercept: bool) -> float:
    weights = counts[counts > 0]
    shares = weights / weights.sum() if intercept else 1 / len(weights)
    return -2 * float((weights * np.log(shares)).sum())


def maximise_classes(
    rows: Rows, moments: Moments, settings: ClassSettings, counts: Floats, intercept: bool
) -> tuple[Solution, ClassEstimate]:
    """Return the working columns, and the estimate on them."""
    factor, change = orthogonal_columns(rows, moments, intercept)
    zeros = np.zeros(len(moments.shift) - 1)
    basis = assemble(moments, factor, change, express(factor.basis, change), zeros, 0.0)
    _check_size(model := model_of(settings, basis, counts, basis.kept))
    return basis, maximise(rows, model, moments.nobs, settings.max_iter)


def fit_class_rows(training: Training, moments: Moments, settings: ClassSettings) -> ClassState:
    design, rows = training.design, training.rows
    counts = count_classes(settings.family, design, rows, settings.labels)
    basis, estimate = maximise_classes(rows, moments, settings, counts, design.intercept)
    known = design, training.data.options, Sample.of(rows), settings, moments.nobs, counts, basis
    state = ClassState(*known, null_class_deviance(counts, design.intercept), estimate)
    if rows.offset is None:
        return state
    return replace(state, null_deviance=state.with_first(rows, 1).deviance)


def _n_parameters(known: Known) -> int:
    model = model_of(known["settings"], known["basis"], known["counts"], known["basis"].kept)
    return model.n_slopes + model.likelihood.n_thresholds


def class_counts(n_labels: Size) -> Codec:
    return finite(n_labels).where(
        lambda counts, _: counts.min() >= 0 and np.count_nonzero(counts) > 1, "classes' weights"
    )


CLASSES = record(
    ClassState,
    **EVERY_FIT,
    settings=record(
        ClassSettings,
        family=choice(CLASS_FAMILIES),
        link=choice(LATENTS),
        labels=CLASS_LABELS,
        max_iter=whole(1, math.inf),
    ).inline,
    nobs=whole(2),
    counts=class_counts(lambda k: len(k["settings"].labels)),
    basis=SOLUTION,
    n_parameters=size(_n_parameters),
    null_deviance=FLOAT,
    estimate=record(
        ClassEstimate,
        parameters=finite("n_parameters"),
        whitening=array("n_parameters", "n_parameters").square,
        deviance=FLOAT,
        n_iter=whole(),
        ending=ENDING,
        unsettled=marks("size"),
    ).inline,
    robust=robust_errors(lambda k: k["n_parameters"], math.inf),
    selection=SELECTION,
)
