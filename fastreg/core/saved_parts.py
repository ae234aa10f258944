"""What several kinds of result have in a file: a design, options, summaries and folds."""

from __future__ import annotations

import math
import sys
from typing import Any

from fastreg.core.family import Outcomes
from fastreg.core.fields import Field, Json, floats, number, optional
from fastreg.core.saved_formulas import read_formula, write_formula
from fastreg.core.training import Options, Sample
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design
from fastreg.data.folds import Folds, Partition
from fastreg.data.moments import Moments
from fastreg.formula.subset import SubsetDesign


def write_design(design: Any) -> Json:
    if isinstance(design, SubsetDesign):
        chosen = {"positions": list(design.positions), "drops_rows": design.drops_rows}
        return write_design(design.base) | {"subset": chosen}
    if isinstance(design, ArrayDesign):
        return {"array": _write_array(design)}
    return {"formula": write_formula(design), "array": optional(_write_array, design.array_design)}


def _write_array(design: ArrayDesign) -> Json:
    return {
        "response": design.response,
        "columns": list(design.terms),
        "named": design.named,
        "intercept": design.intercept,
    }


def read_design(field: Field) -> Design:
    design: Any = None
    if (array := field["array"]) or not field["formula"]:
        flags = array["intercept"].flag(), array["named"].flag()
        design = ArrayDesign(array["columns"].texts(), *flags, array["response"].text())
    if field["formula"]:
        design = read_formula(field["formula"], design)
    if subset := field["subset"]:
        positions = tuple(subset["positions"].rising(1, width_of(design)).tolist())
        return SubsetDesign(design, positions, subset["drops_rows"].flag())
    return design


def width_of(design: Design) -> int:
    """Count the predictors' columns."""
    return sum(design.term_widths)


def write_setting(design: Design, options: Options, sample: Sample) -> Json:
    """Write the keys with which every fit begins."""
    return {
        "design": write_design(design),
        "missing": options.missing,
        "threads": optional(int, options.threads),
        "weights": options.weights,
        "offset": options.offset,
        "n_rows": int(sample.n_rows),
        "n_dropped": int(sample.n_dropped),
        "dropped_digest": sample.dropped_digest,
        "checksum": sample.checksum or None,
    }


def read_setting(fit: Field) -> tuple[Design, Options, Sample]:
    vectors = (
        field.text() if field.is_text else field.flag() for field in (fit["weights"], fit["offset"])
    )
    threads = fit["threads"].whole(1, math.inf) if fit["threads"] else None
    options = Options(fit["missing"].choice(("drop", "raise")), threads, *vectors)
    n_rows = fit["n_rows"].whole()
    digests = fit["dropped_digest"].text(), fit["checksum"].text() if fit["checksum"] else ""
    sample = Sample(n_rows, fit["n_dropped"].whole(0, n_rows), *digests)
    return read_design(fit["design"]), options, sample


def write_moments(moments: Moments) -> Json:
    return {
        "nobs": int(moments.nobs),
        "log_weights": number(moments.log_weights),
        "shift": floats(moments.shift),
        "products": floats(moments.products),
    }


def read_moments(field: Field, size: int, fewest_rows: int = 1) -> Moments:
    """`size` counts the constant, the predictors and the response."""
    products, nobs = field["products"].finite(size, size), field["nobs"].whole(fewest_rows)
    field["products"].require(products[0, 0] > 0 or not nobs, "sums over rows of positive weight")
    return Moments(products, field["shift"].finite(size), nobs, field["log_weights"].number())


def write_outcomes(outcomes: Outcomes) -> Json:
    """The least and greatest response are left out: each is a row's, and only a start needs it."""
    return {
        "nobs": int(outcomes.nobs),
        "weight": number(outcomes.weight),
        "mean": number(outcomes.mean),
        "deviance": number(outcomes.deviance),
        "fractional": bool(outcomes.fractional),
        "loglik_constant": number(outcomes.constant),
    }


def read_outcomes(field: Field) -> Outcomes:
    return Outcomes(
        nobs=field["nobs"].whole(1),
        weight=field["weight"].between(math.ulp(0.0)),
        mean=field["mean"].number(),
        deviance=field["deviance"].number(),
        lowest=math.nan,
        highest=math.nan,
        fractional=field["fractional"].flag(),
        constant=field["loglik_constant"].number(),
    )


def write_folds(folds: Folds | None) -> Json | None:
    """Only folds that follow from seeds, or that leave one out, can be kept without the rows."""
    if folds is None or folds.without_rows() is None:
        return None
    if folds.is_loo:
        return {"n_rows": int(folds.n_rows)}
    if any(partition.listed is not None for partition in folds.partitions):
        return None
    seeds = [partition.seed for partition in folds.partitions]
    n_rows = None if folds.n_rows == sys.maxsize else int(folds.n_rows)  # a stream not yet counted
    return {"n_rows": n_rows, "count": folds.partitions[0].n_cells, "seeds": seeds}


def read_folds(field: Field) -> Folds | None:
    if not field:
        return None
    n_rows = field["n_rows"].whole(1) if field["n_rows"] or not field["count"] else sys.maxsize
    if not field["count"]:
        return Folds(n_rows, [Partition(n_rows)], range(n_rows), is_loo=True)
    count, seeds = field["count"].whole(2, n_rows), field["seeds"].wholes(0, 2**32).tolist()
    field["seeds"].require(seeds, "one or more")
    partitions = [Partition(count, seed=seed) for seed in seeds]
    return Folds(n_rows, partitions, range(count * len(seeds)))
