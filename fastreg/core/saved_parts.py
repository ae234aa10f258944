"""What several kinds of result have in a file: a design, options, summaries and folds."""

from __future__ import annotations

import math
import sys
from operator import itemgetter
from typing import get_args

from fastreg.annotations import Missing
from fastreg.core.codecs import (
    FLAG,
    FLOAT,
    POSITIVE,
    STRING,
    STRINGS,
    Codec,
    Known,
    Size,
    array,
    between,
    choice,
    derived,
    finite,
    marks,
    record,
    rising,
    size,
    text_or,
    whole,
)
from fastreg.core.family import Outcomes
from fastreg.core.fields import Field, Json
from fastreg.core.saved_formulas import read_formula, write_formula
from fastreg.core.training import Options, Sample
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design
from fastreg.data.folds import Folds, Partition
from fastreg.data.moments import Moments
from fastreg.formula.source import FormulaDesign
from fastreg.formula.subset import SubsetDesign
from fastreg.linalg.solution import Solution
from fastreg.passes.products import Change


def width_of(design: Design) -> int:
    """Count the predictors' columns."""
    return sum(design.term_widths)


ARRAY_DESIGN = record(
    ArrayDesign, response=STRING, terms=STRINGS.at("columns"), named=FLAG, intercept=FLAG
)
_SUBSET = record(
    SubsetDesign,
    base=derived(itemgetter("whole")),
    positions=rising(1, lambda k: width_of(k["base"])).via(tuple, lambda v, _: tuple(v.tolist())),
    drops_rows=FLAG,
)


def _write_design(design: Design) -> Json:
    if isinstance(design, SubsetDesign):
        return _write_design(design.base) | {"subset": _SUBSET.write(design)}
    if isinstance(design, FormulaDesign):
        applied_to = ARRAY_DESIGN.optional().write(design.array_design)
        return {"formula": write_formula(design), "array": applied_to}
    return {"array": ARRAY_DESIGN.write(design)}


def _read_design(field: Field, _: Known) -> Design:
    design = (ARRAY_DESIGN.optional() if field["formula"] else ARRAY_DESIGN).read(
        field["array"], {}
    )
    if field["formula"]:
        design = read_formula(field["formula"], design)
    return _SUBSET.read(field["subset"], {"whole": design}) if field["subset"] else design


DESIGN = Codec(_write_design, _read_design)
# A design, and the sizes of [predictors], [1, predictors] and [1, predictors, response].
COLUMNS = {
    "design": DESIGN,
    "width": size(lambda k: width_of(k["design"])),
    "n_coefs": size(lambda k: k["width"] + 1),
    "size": size(lambda k: k["width"] + 2),
}
# The members of `State`, with which the table of every fit begins.
EVERY_FIT = COLUMNS | {
    "options": record(
        Options,
        missing=choice(get_args(Missing)),
        threads=whole(1, math.inf).optional(),
        weights=text_or(FLAG),
        offset=text_or(FLAG),
    ).inline,
    "sample": record(
        Sample,
        n_rows=whole(),
        n_dropped=whole(0, "n_rows"),
        dropped_digest=STRING,
        checksum=STRING.optional().via(lambda text: text or None, lambda text, _: text or ""),
    ).inline,
}


def moments_of_rows(fewest: Size) -> Codec:
    return record(
        Moments,
        nobs=whole(fewest),
        log_weights=FLOAT,
        shift=finite("size"),
        products=finite("size", "size")
        .where(lambda gram, k: gram[0, 0] > 0 or not k["nobs"], "sums over rows of positive weight")
        .square,
    )


CHANGE = record(
    Change, positions=rising(0, "n_coefs"), directions=array("positions", "size").square
)
SOLUTION = record(
    Solution,
    coef=array("n_coefs"),
    kept=marks("n_coefs"),
    rank=size(lambda k: int(k["kept"].sum())),
    rss=FLOAT,
    shift=array("size"),
    residual_direction=array("size"),
    alias_direction=array("size"),
    change=CHANGE,
    whitening=array("rank", "size").square,
    effects=array("rank"),
)
OUTCOMES = record(
    Outcomes,
    nobs=whole(1),
    weight=between(POSITIVE),
    mean=FLOAT,
    deviance=FLOAT,
    # The least and greatest response are left out: each is a row's, and only a start needs it.
    lowest=derived(lambda _: math.nan),
    highest=derived(lambda _: math.nan),
    fractional=FLAG,
    constant=FLOAT.at("loglik_constant"),
)


def _write_folds(folds: Folds | None) -> Json | None:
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


def _read_folds(field: Field, _: Known) -> Folds | None:
    if not field:
        return None
    n_rows = field["n_rows"].whole(1) if field["n_rows"] or not field["count"] else sys.maxsize
    if not field["count"]:
        return Folds(n_rows, [Partition(n_rows)], range(n_rows), is_loo=True)
    count, seeds = field["count"].whole(2, n_rows), field["seeds"].wholes(0, 2**32).tolist()
    field["seeds"].require(seeds, "one or more")
    partitions = [Partition(count, seed=seed) for seed in seeds]
    return Folds(n_rows, partitions, range(count * len(seeds)))


FOLDS = Codec(_write_folds, _read_folds)
