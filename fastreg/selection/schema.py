"""A subset search and its result in a file."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np

from fastreg.core.codecs import (
    FLOAT,
    POSITIVE,
    STRING,
    Codec,
    Known,
    array,
    between,
    choice,
    derived,
    each,
    marks,
    record,
    rising,
    text_or,
    whole,
)
from fastreg.core.files import KINDS
from fastreg.core.saved_parts import COLUMNS, FOLDS, width_of
from fastreg.inference.schema import SEARCHES, is_within
from fastreg.linear.result import LinearFit
from fastreg.selection.subset_search import METHODS, BySize, SubsetOptions, SubsetRule, SubsetSearch


def _write_plan(plan: SubsetOptions) -> SimpleNamespace:
    has_intercept = int(0 in plan.forced)
    written = {"forced": plan.forced[has_intercept:], "max_size": plan.largest_rank - has_intercept}
    return SimpleNamespace(**plan._asdict() | written)


def _read_plan(own: SimpleNamespace, known: Known) -> SubsetOptions:
    first = np.zeros(int(known["design"].intercept), np.int64)
    forced, largest_rank = np.append(first, own.forced), own.max_size + len(first)
    return SubsetOptions(own.method, forced, own.movable, largest_rank, own.max_seconds)


_PLAN = record(
    SimpleNamespace,
    method=choice(METHODS),
    forced=rising(1, "width"),
    movable=marks("n_coefs").where(
        lambda movable, k: not movable[[0, *k["forced"]]].any(), "predictors that are not forced"
    ),
    max_size=whole(
        lambda k: max(len(k["forced"]), 1), lambda k: len(k["forced"]) + int(k["movable"].sum())
    ),
    max_seconds=between(POSITIVE),
).via(_write_plan, _read_plan)
SUBSET_SEARCH = record(
    SubsetSearch,
    **COLUMNS,
    plan=_PLAN.inline,
    rule=text_or(whole(1), choice(get_args(SubsetRule))),
    folds=FOLDS,
)
SEARCHES["subsets"] = SubsetSearch, SUBSET_SEARCH


def _by_size(*names: str) -> Codec:
    columns = record(dict, **dict.fromkeys(names, array("sizes")))
    return columns.via(lambda own: SimpleNamespace(**own), lambda own, _: own)


_FOUND = record(
    BySize,
    which=each(marks(lambda k: width_of(k["_search"].design)))
    .via(list, lambda masks, _: np.array(masks))
    .where(
        lambda which, _: len(which) and (np.diff(which.sum(axis=1)) > 0).all(),
        "models of rising size",
    ),
    sizes=derived(lambda k: k["which"].sum(axis=1).tolist()),
    criteria=_by_size("rss", "r2", "adj_r2", "cp", "bic"),
    held_out=_by_size("rmse", "cor2", "mae", "rmse_sd", "cor2_sd", "mae_sd")
    .optional()
    .via(lambda own: own or None, lambda own, _: own or {})
    .where(lambda own, k: bool(own) == bool(k["_folds"]), "given exactly if there were folds"),
    n_folds=FLOAT.where(lambda count, k: count > 1e-300 or not k["held_out"], "positive"),
    rounding=FLOAT,
)


def saved_subsets(make: Callable[..., Any]) -> Codec:
    """`make` is the class of the result, whose `_saved_fits` are by size."""

    def read(_saved_fits: tuple[LinearFit, ...], **members: Any) -> Any:
        return make(_scope={width_of(fit._design): fit for fit in _saved_fits}, **members)

    one_fit = KINDS["linear"][1].where(
        lambda fit, k: is_within(fit._design, k["_search"].design), "of the same X as the search"
    )
    return record(
        read,
        _heading=STRING.at("heading"),
        _folds=STRING.at("folds_description"),
        _search=SUBSET_SEARCH.at("search"),
        _found=_FOUND.inline,
        _saved_fits=each(one_fit).at("fits"),
    )
