"""How a fit's terms were chosen, in a file: the steps, and the search that validation repeats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastreg.core.fields import Field, Json, floats, marked, number
from fastreg.core.saved_parts import read_design, read_folds, width_of, write_design, write_folds
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design
from fastreg.formula.subset import base_design
from fastreg.inference.scope import Scope
from fastreg.inference.stepping import Selection, Step
from fastreg.linear.schema import read_linear, write_linear
from fastreg.selection.stepwise import Stepwise
from fastreg.selection.subset_search import BySize, SubsetOptions
from fastreg.selection.subsets import Subsets, SubsetSearch

_CRITERIA = "aic", "bic", "adj_r2", "pvalue"


def write_selection(selection: Selection) -> Json:
    search = selection.search
    return {
        "description": selection.description,
        "criterion": selection.criterion,
        "steps": [
            {
                "action": step.action,
                "term": step.term,
                "df": step.df,
                "deviance": number(step.deviance),
                "df_resid": step.df_resid,
                "value": number(step.value),
            }
            for step in selection.steps
        ],
        "stepwise": _write_stepwise(search) if isinstance(search, Stepwise) else None,
        "subsets": write_subset_search(search) if isinstance(search, SubsetSearch) else None,
    }


def read_selection(field: Field, design: Design) -> Selection | None:
    """`design` is that of the chosen fit."""
    if not field:
        return None
    search: Any = None
    if field["stepwise"]:
        search = _read_stepwise(field["stepwise"])
    elif field["subsets"]:
        search = read_subset_search(field["subsets"])
    if search is not None:
        check_within(field, design, search.design)
    steps = tuple(
        Step(
            action=item["action"].choice(("start", "add", "drop")),
            term=item["term"].text(),
            df=item["df"].whole(),
            deviance=item["deviance"].number(),
            df_resid=item["df_resid"].whole(),
            value=item["value"].number(),
        )
        for item in field["steps"]
    )
    criterion = field["criterion"].choice(("", *_CRITERIA))
    return Selection(field["description"].text(), search, criterion, steps)


def check_within(field: Field, chosen: Design, largest: Design) -> None:
    """A search of an X is repeated on the columns that the chosen fit reads."""
    base = base_design(largest)
    is_same = not isinstance(base, ArrayDesign) or base == base_design(chosen)
    field.require(is_same, "of the same X as the search")


def _write_stepwise(search: Stepwise) -> Json:
    return {
        "design": write_design(search.design),
        "start": marked(search.start),
        "keep": marked(search.kept),
        "direction": search.direction,
        "criterion": search.criterion,
        "p_enter": number(search.p_enter),
        "p_remove": number(search.p_remove),
    }


def _read_stepwise(field: Field) -> Stepwise:
    design = read_design(field["design"])
    return Stepwise(
        design=design,
        start=field["start"].mask(len(design.term_widths)),
        kept=field["keep"].mask(len(design.term_widths)),
        direction=field["direction"].choice(("both", "backward", "forward")),
        criterion=field["criterion"].choice(_CRITERIA),
        p_enter=field["p_enter"].between(0, 1),
        p_remove=field["p_remove"].between(0, 1),
    )


def write_subset_search(search: SubsetSearch) -> Json:
    plan = search.plan
    return {
        "design": write_design(search.design),
        "method": plan.method,
        "forced": plan.forced[plan.forced > 0].tolist(),
        "movable": marked(plan.movable),
        "max_size": int(plan.largest_rank - search.design.intercept),
        "max_seconds": number(plan.max_seconds),
        "rule": search.rule,
        "folds": write_folds(search.folds),
    }


def read_subset_search(field: Field) -> SubsetSearch:
    design, rule = read_design(field["design"]), field["rule"]
    width = width_of(design)
    forced, movable = field["forced"].rising(1, width), field["movable"].mask(width + 1)
    field["movable"].require(not movable[[0, *forced]].any(), "predictors that are not forced")
    max_size = field["max_size"].whole(max(len(forced), 1), len(forced) + int(movable.sum()))
    plan = SubsetOptions(
        method=field["method"].choice(("exhaustive", "forward", "backward")),
        forced=np.append(np.zeros(int(design.intercept), np.int64), forced),
        movable=movable,
        largest_rank=max_size + design.intercept,
        max_seconds=field["max_seconds"].between(math.ulp(0.0)),
    )
    chosen = rule.choice(("cv", "1se", "bic", "cp", "adj_r2")) if rule.is_text else rule.whole(1)
    return SubsetSearch(design, plan, chosen, read_folds(field["folds"]))


_ALWAYS_KEPT = 50  # the size up to which every fit is saved; all sizes together grow as its cube
_BY_SIZE = "rss", "r2", "adj_r2", "cp", "bic"
_HELD_OUT = "rmse", "cor2", "mae", "rmse_sd", "cor2_sd", "mae_sd"


def write_subsets(result: Subsets) -> Json:
    found, scope = result._found, result._scope
    kept = {size for size in found.sizes if size <= _ALWAYS_KEPT} | {*result._best().values()}
    sizes = sorted(kept if isinstance(scope, Scope) else scope)
    return {
        "heading": result._heading,
        "folds_description": result._folds,
        "search": write_subset_search(result._search),
        "which": list(map(marked, found.which)),
        "criteria": {name: floats(found.criteria[name]) for name in _BY_SIZE},
        "held_out": {name: floats(values) for name, values in found.held_out.items()} or None,
        "n_folds": number(found.n_folds),
        "rounding": number(found.rounding),
        "fits": [write_linear(result._fit(size)) for size in sizes],
    }


def read_subsets(field: Field) -> Subsets:
    search, held_out = read_subset_search(field["search"]), field["held_out"]
    which = np.array([item.mask(width_of(search.design)) for item in field["which"]])
    sizes = [int(line.sum()) for line in which]
    field["which"].require(sizes and sizes == sorted(set(sizes)), "models of rising size")
    found = BySize(
        sizes=sizes,
        which=which,
        criteria={name: field["criteria"][name].floats(len(sizes)) for name in _BY_SIZE},
        held_out={name: held_out[name].floats(len(sizes)) for name in _HELD_OUT if held_out},
        n_folds=field["n_folds"].between(1e-300) if held_out else 0.0,
        rounding=field["rounding"].number(),
    )
    description = field["folds_description"].text()
    held_out.require(bool(held_out) == bool(description), "given exactly if there were folds")
    fits = {}
    for item in field["fits"]:
        fit = read_linear(item)
        check_within(item, fit._design, search.design)
        fits[width_of(fit._design)] = fit
    return Subsets(field["heading"].text(), description, found, search, fits)
