"""Penalised paths: the entry points."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack

from numpy.typing import ArrayLike

from fastreg.annotations import FoldsLike, Functions, Missing, TableLike, VectorLike
from fastreg.arguments import check_choice, check_flag, no_argument
from fastreg.core.family import family_named
from fastreg.core.inputs import Capabilities, Inputs
from fastreg.core.refitting import folds_of_data
from fastreg.core.training import Data, open_data
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.rows import Rows
from fastreg.generalised.outcome import open_outcome
from fastreg.penalised.options import (
    check_n_lambdas,
    check_number,
    check_path_size,
    read_factors,
    read_lambdas,
)
from fastreg.penalised.path_model import PATH_FAMILIES, Traced
from fastreg.penalised.penalty import Settings
from fastreg.penalised.result import PenalisedPath, make_path, tracer_of


class PathOptions(TypedDict, total=False):
    """The keywords of every path; `elastic_net` describes them."""

    data: TableLike
    lambdas: ArrayLike | None
    n_lambdas: int
    lambda_min_ratio: float | None
    standardize: bool
    penalty_factor: ArrayLike | Mapping[str, float] | None
    family: Literal["gaussian", "binomial", "poisson"]
    positive: bool
    cv: FoldsLike | None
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
        family: "gaussian" (the default), "binomial" or "poisson".
        positive: Whether slopes are kept from being negative.
        cv: A number of shuffled folds (with `seed`, `repeats` and `groups`), a fold label for each
            row, "loo", or a scikit-learn splitter.
        tol: How far the KKT conditions may be violated, as a share of λ. By default 1e-7 (1e-5 for
            the binomial and Poisson families, and for L-BFGS), or 1e-3 once too many columns have
            entered for Newton's method.
        data, weights, offset, intercept, missing, functions, threads: As for `lm`.
    """
    l1_ratio = check_number("l1_ratio", l1_ratio, 0, 1, closed=True)
    return _fit("elastic_net", X, y, l1_ratio, 1.0, options)


def lasso(
    X: TableLike, y: TableLike | None = None, **options: Unpack[PathOptions]
) -> PenalisedPath:
    """Fit a path with the penalty λ‖b‖₁. The other arguments are those of `elastic_net`."""
    return _fit("lasso", X, y, 1.0, 1.0, options)


def ridge(
    X: TableLike, y: TableLike | None = None, **options: Unpack[PathOptions]
) -> PenalisedPath:
    """Fit a path with the penalty λ‖b‖²/2. The other arguments are those of `elastic_net`."""
    return _fit("ridge", X, y, 0.0, 1.0, options)


def bridge(
    X: TableLike, y: TableLike | None = None, *, power: float, **options: Unpack[PathOptions]
) -> PenalisedPath:
    """Fit a path with the penalty λΣ|b|^power / power, for 0 < power ≤ 2.

    A power below 1 finds a local minimum. The other arguments are those of `elastic_net`.
    """
    power = check_number("power", power, 0, 2)
    return _fit("bridge", X, y, float(power < 2), power if power < 2 else 1.0, options)


def _fit(
    name: str, X: Any, y: Any, l1_ratio: float, power: float, options: Mapping[str, Any]
) -> PenalisedPath:
    if unknown := options.keys() - PathOptions.__optional_keys__:
        raise no_argument(name, min(unknown), PathOptions.__annotations__)
    get, family = options.get, options.get("family", "gaussian")
    check_choice("family", family, PATH_FAMILIES)
    tol, ratio = get("tol"), get("lambda_min_ratio")
    checked: dict[str, Any] = {
        "standardize": check_flag("standardize", get("standardize", True)),
        "positive": check_flag("positive", get("positive", False)),
        "tol": None if tol is None else check_number("tol", tol, 0, 1),
        "lambdas": None if get("lambdas") is None else read_lambdas(get("lambdas")),
        "n_lambdas": check_n_lambdas(get("n_lambdas", 100)),
        "min_ratio": None if ratio is None else check_number("lambda_min_ratio", ratio, 0, 1),
    }
    inputs = Inputs(X, y, get("data"), get("intercept", True), get("missing"), get("functions"))
    vectors = get("weights"), get("offset")
    if family == "gaussian":
        data = open_data(
            PenalisedPath._supports._replace(name=name), inputs, *vectors, get("threads")
        )
    else:
        Capabilities(f"A {family} path", streams=False, devices=False).check(inputs.table)
        data, _ = open_outcome(family_named(family), inputs, *vectors, get("threads"))
    folds = _read_folds(data, options)

    def run(design: Design, rows: Rows) -> tuple[Settings, Traced]:
        settings = Settings(l1_ratio, power, read_factors(get("penalty_factor"), design), **checked)
        check_path_size(settings)
        return settings, tracer_of(data)(design, rows, settings, folds)

    training, (settings, traced) = data.first_pass(run)
    folds = folds and replace(folds, n_rows=training.rows.n_rows)  # a stream's are now counted
    return make_path(training, settings, folds, traced)


def _read_folds(data: Data, options: Mapping[str, Any]) -> Folds | None:
    cv, repeats, groups = options.get("cv"), options.get("repeats", 1), options.get("groups")
    if cv is None and (groups is not None or repeats != 1):
        raise ValueError("groups= and repeats= describe folds; pass cv= too, such as cv=10.")
    return None if cv is None else folds_of_data(cv, data, options.get("seed", 0), repeats, groups)
