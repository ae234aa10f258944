"""The tables of `drop1` and `add1`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.data.parts import Mask
from fastreg.models.inference import table
from fastreg.models.selection.candidates import candidates
from fastreg.models.selection.scope import Scope, Terms, scope_of

if TYPE_CHECKING:
    import pandas as pd


def drop1(fit: Any) -> pd.DataFrame:
    scope, present = scope_of(fit, "drop1()", None)
    return _table(scope, present, present)


def add1(fit: Any, terms: Terms) -> pd.DataFrame:
    scope, present = scope_of(fit, "add1()", terms)
    if present.all():
        raise ValueError(f"The fit already has every term in {terms!r}; name others to add.")
    return _table(scope, present, ~present)


def _table(scope: Scope, present: Mask, offered: Mask) -> pd.DataFrame:
    terms = np.flatnonzero(offered & scope.movable(present))
    trials = candidates(scope, present).trials(terms)
    statistic, pvalue = trials.tests(scope.fit._estimates_dispersion)
    columns = {
        "df": trials.df.astype(np.int64),
        "deviance": trials.deviance,
        "aic": trials.aic,
        "statistic": statistic,
        "pvalue": pvalue,
    }
    return table(columns, ["<none>", *(scope.design.terms[term] for term in terms)])
