"""The result of a subset search in a file."""

from __future__ import annotations

import numpy as np

from fastreg.models.saving.inferential import read_linear, write_linear
from fastreg.models.saving.records import Field, Json, floats, marked, number
from fastreg.models.saving.searches import check_within, read_subset_search, write_subset_search
from fastreg.models.saving.shared import width_of
from fastreg.models.selection.best_subsets import Subsets
from fastreg.models.selection.scope import Scope
from fastreg.models.selection.sizes import BySize

_ALWAYS_KEPT = 50  # the size up to which every fit is saved; all sizes together grow as its cube
_CRITERIA = "rss", "r2", "adj_r2", "cp", "bic"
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
        "criteria": {name: floats(found.criteria[name]) for name in _CRITERIA},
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
        criteria={name: field["criteria"][name].floats(len(sizes)) for name in _CRITERIA},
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
