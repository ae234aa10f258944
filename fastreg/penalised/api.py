"""Penalised paths: the entry points."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, get_args

from numpy.typing import ArrayLike

from fastreg.annotations import FoldsLike, Functions, Missing, TableLike, VectorLike
from fastreg.arguments import check_choice, check_flag, no_argument
from fastreg.core.family import CLASS_FAMILIES, LinkedFamily, family_named, family_with
from fastreg.core.inputs import Capabilities, Inputs
from fastreg.core.refitting import folds_of_data
from fastreg.core.training import Data, open_data
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.levels import Level
from fastreg.data.rows import Rows
from fastreg.generalised.classes.response import open_classes
from fastreg.generalised.outcome import open_outcome
from fastreg.kernels.glm.families import FamilyName
from fastreg.kernels.glm.links import LinkName
from fastreg.penalised.losses import SQUARED
from fastreg.penalised.options import (
    Named,
    block_numbers,
    check_n_lambdas,
    check_number,
    check_path_size,
    read_blocks,
    read_bounds,
    read_factors,
    read_lambdas,
)
from fastreg.penalised.path_model import Traced
from fastreg.penalised.penalty import Score, Settings
from fastreg.penalised.result import PenalisedPath, make_path, tracer_of

ByColumn = ArrayLike | Mapping[Any, float] | None


class PathOptions(TypedDict, total=False):
    """The keywords of every path; `elastic_net` describes them."""

    data: TableLike
    lambdas: ArrayLike | None
    n_lambdas: int
    lambda_min_ratio: float | None
    standardize: bool
    penalty_factor: ByColumn
    family: FamilyName | Literal["multinomial"]
    link: LinkName | None
    theta: float | None
    positive: bool
    lower: ByColumn
    upper: ByColumn
    cv: FoldsLike | None
    score: Score
    seed: int
    repeats: int
    groups: VectorLike | None
    tol: float | None
    weights: VectorLike | None
    offset: VectorLike | None
    intercept: bool
    missing: Missing | None
    functions: Functions | None
    threads: int | None


def elastic_net(
    X: TableLike,
    y: TableLike | None = None,
    *,
    l1_ratio: float = 0.5,
    power: float | None = None,
    **options: Unpack[PathOptions],
) -> PenalisedPath:
    """Fit a path with the penalty λ(α‖b‖₁ + (1 − α)‖b‖²/2), as `(formula, data)` or `(X, y)`.

    Args:
        X: An R formula, or the predictors as an array, a frame or a sparse matrix.
        y: The formula's data, or the response.
        l1_ratio: α, from 0 (ridge) to 1 (lasso).
        lambdas: The values of λ. By default there are `n_lambdas` (100), from where the first
            column enters down to `lambda_min_ratio` of that (1e-4, or 0.01 for wide data).
        standardize: Whether the penalty is on columns of unit variance, as in glmnet (the
            default), or on the coefficients as they are, as in scikit-learn.
        penalty_factor: A multiple of λ for each column, or a dict of them by column or term.
            Zero leaves a column unpenalised, and infinity leaves it out.
        family, link, theta, power: As for `glm`, but not "ordinal", and `theta` must be given.
        lower, upper: Bounds on the slopes: a number, one for each column, or a dict as above.
        positive: Whether slopes are kept from being negative, as by `lower=0`.
        cv: A number of shuffled folds (with `seed`, `repeats` and `groups`), a fold label for each
            row, "loo", or a scikit-learn splitter.
        score: What `cv` measures: "deviance" (the default), "mae", or for two classes "auc".
        tol: How far the KKT conditions may be violated, as a share of λ. By default 1e-7 (1e-5 for
            other families than the Gaussian, and for a large sparse ridge), or 1e-3 once too many
            columns have entered for Newton's method.
        data, weights, offset, intercept, missing, functions, threads: As for `lm`.
    """
    l1_ratio = check_number("l1_ratio", l1_ratio, 0, 1, closed=True)
    return _fit("elastic_net", X, y, _Shape(l1_ratio), power, options)


def lasso(
    X: TableLike,
    y: TableLike | None = None,
    *,
    power: float | None = None,
    **options: Unpack[PathOptions],
) -> PenalisedPath:
    """Fit a path with the penalty λ‖b‖₁. The other arguments are those of `elastic_net`."""
    return _fit("lasso", X, y, _Shape(1.0), power, options)


def ridge(
    X: TableLike,
    y: TableLike | None = None,
    *,
    power: float | None = None,
    **options: Unpack[PathOptions],
) -> PenalisedPath:
    """Fit a path with the penalty λ‖b‖²/2. The other arguments are those of `elastic_net`."""
    return _fit("ridge", X, y, _Shape(0.0), power, options)


def bridge(
    X: TableLike,
    y: TableLike | None = None,
    *,
    power: float,
    variance_power: float | None = None,
    **options: Unpack[PathOptions],
) -> PenalisedPath:
    """Fit a path with the penalty λΣ|b|^power / power, for 0 < power ≤ 2.

    A power below 1 finds a local minimum. A Tweedie family's power is `variance_power` here. The
    other arguments are those of `elastic_net`.
    """
    power = check_number("power", power, 0, 2)
    if options.get("family") == "tweedie" and variance_power is None:
        raise ValueError(
            "A bridge's power= is its penalty's; give the Tweedie's as variance_power=."
        )
    shape = _Shape(float(power < 2), power if power < 2 else 1.0)
    return _fit("bridge", X, y, shape, variance_power, options)


def group_lasso(
    X: TableLike,
    y: TableLike | None = None,
    *,
    blocks: ArrayLike | None = None,
    power: float | None = None,
    **options: Unpack[PathOptions],
) -> PenalisedPath:
    """Fit a path on which each term's columns enter together.

    The penalty is λ Σ √r · sd(X b) over the blocks, for each one's rank r and its own columns X.

    Args:
        blocks: A label for each column, in place of the terms.
        options: Those of `elastic_net`, without bounds. `penalty_factor` may go by block.
    """
    if (
        options.get("positive")
        or options.get("lower") is not None
        or options.get("upper") is not None
    ):
        raise ValueError(
            "A group lasso takes no bounds, which would depend on how a block is coded."
        )
    return _fit("group_lasso", X, y, _Shape(1.0, 1.0, partial(read_blocks, blocks)), power, options)


class _Shape(NamedTuple):
    l1_ratio: float
    power: float = 1.0
    get_blocks: Callable[[Design], Named | None] = lambda _: None


def _fit(
    name: str, X: Any, y: Any, shape: _Shape, power: Any, options: Mapping[str, Any]
) -> PenalisedPath:
    if unknown := options.keys() - PathOptions.__optional_keys__:
        raise no_argument(name, min(unknown), PathOptions.__annotations__)
    get, family = options.get, _read_family(options, power)
    tol, ratio = get("tol"), get("lambda_min_ratio")
    checked: dict[str, Any] = {
        "standardize": check_flag("standardize", get("standardize", True)),
        "positive": check_flag("positive", get("positive", False)),
        "tol": None if tol is None else check_number("tol", tol, 0, 1),
        "lambdas": None if get("lambdas") is None else read_lambdas(get("lambdas")),
        "n_lambdas": check_n_lambdas(get("n_lambdas", 100)),
        "min_ratio": None if ratio is None else check_number("lambda_min_ratio", ratio, 0, 1),
        "score": _read_score(options, family),
    }
    given = get("data"), get("intercept", True), get("missing"), get("functions")
    data, labels = _open(name, family, Inputs.of(X, y, *given, all_levels=True), options)
    folds, trace = _read_folds(data, options), tracer_of(data, labels)

    def run(design: Design, rows: Rows) -> tuple[Settings, Traced]:
        factors = read_factors(get("penalty_factor"), design, blocks := shape.get_blocks(design))
        settings = Settings(
            shape.l1_ratio,
            shape.power,
            factors,
            bounds=read_bounds(get("lower"), get("upper"), checked["positive"], design),
            blocks=None if blocks is None else block_numbers(blocks, factors),
            **checked,
        )
        check_path_size(settings, len(labels) or 1)
        return settings, trace(design, rows, settings, folds)

    training, (settings, traced) = data.first_pass(run)
    folds = folds and replace(folds, n_rows=training.rows.n_rows)  # a stream's are now counted
    return make_path(training, settings, folds, traced)


def _read_family(options: Mapping[str, Any], power: Any) -> LinkedFamily | None:
    """None stands for the multinomial."""
    name, link, theta = options.get("family", "gaussian"), options.get("link"), options.get("theta")
    if isinstance(name, str) and name in CLASS_FAMILIES:
        if name == "ordinal":
            raise ValueError('A path takes every family but "ordinal"; use glm, or "multinomial".')
        if theta is not None or power is not None or link not in (None, "logit"):
            raise ValueError("The multinomial family takes no theta=, power= or other link.")
        return None
    if theta is None and power is None and not (family := family_named(name, link)).option:
        return family
    if (family := family_with(name, link, theta=theta, power=power)).needs_value:
        raise ValueError(
            "A negative binomial path needs theta=, since one estimated at each λ would change "
            "the deviance that compares them. Take it from glm, or from a smaller model."
        )
    return family


def _read_score(options: Mapping[str, Any], family: LinkedFamily | None) -> Score:
    if (score := options.get("score", "deviance")) != "deviance":
        check_choice("score", score, get_args(Score))
        if score == "auc" and not (family and family.is_classifier):
            raise ValueError('score="auc" is for two classes, with family="binomial".')
    return score


def _open(
    name: str, family: LinkedFamily | None, inputs: Inputs, options: Mapping[str, Any]
) -> tuple[Data, tuple[Level, ...]]:
    """Also return the labels of a multinomial response."""
    weights, offset, threads = map(options.get, ("weights", "offset", "threads"))
    if family is SQUARED.family:
        supports = PenalisedPath._supports._replace(name=name)
        return open_data(supports, inputs, weights, offset, threads), ()
    subject = f"A {family.name if family else 'multinomial'} path"
    Capabilities(subject, streams=True, devices=False).check(inputs.table)
    if family is not None:
        return open_outcome(family, inputs, weights, offset, threads)[0], ()
    labelled, missing = open_classes(inputs)
    return Data(labelled.source, weights, offset, missing, threads), labelled.labels


def _read_folds(data: Data, options: Mapping[str, Any]) -> Folds | None:
    cv, repeats, groups = options.get("cv"), options.get("repeats", 1), options.get("groups")
    if cv is None and (groups is not None or repeats != 1):
        raise ValueError("groups= and repeats= describe folds; pass cv= too, such as cv=10.")
    if cv is None and options.get("score", "deviance") != "deviance":
        raise ValueError("score= is what cross-validation measures; pass cv= too, such as cv=10.")
    return None if cv is None else folds_of_data(cv, data, options.get("seed", 0), repeats, groups)
