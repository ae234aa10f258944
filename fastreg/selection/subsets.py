"""The best subset of columns for each size of model, and the choice of a size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from fastreg.annotations import FoldsLike, Functions, Missing, TableLike, VectorLike
from fastreg.arguments import check_choice, check_whole, explains_keywords, is_whole
from fastreg.core.document import Document
from fastreg.core.files import KINDS, Saveable
from fastreg.core.fit import Printed
from fastreg.core.inputs import Inputs
from fastreg.core.refitting import folds_of_data
from fastreg.core.training import checked_moments, open_data
from fastreg.data.design import Design
from fastreg.data.parts import Floats, Mask
from fastreg.exceptions import RankWarning, listed, warn
from fastreg.formula.subset import column_names
from fastreg.inference.scope import Scope, Selection
from fastreg.linear.result import LinearFit, solved
from fastreg.selection.report import asterisk_table, number_table, subsets_figure
from fastreg.selection.schema import saved_subsets
from fastreg.selection.subset_search import (
    METHODS,
    BySize,
    Method,
    SubsetOptions,
    SubsetRule,
    SubsetSearch,
    fit_of_size,
    search_sizes,
)
from fastreg.selection.validation import describe

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@explains_keywords
def subsets(
    X: TableLike,
    y: TableLike | None = None,
    *,
    data: TableLike | None = None,
    method: Method = "exhaustive",
    max_size: int | None = None,
    force_in: str | Sequence[str] = (),
    force_out: str | Sequence[str] = (),
    cv: FoldsLike | None = None,
    seed: int = 0,
    repeats: int = 1,
    groups: VectorLike | None = None,
    max_seconds: float = 3600,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> Subsets:
    """Find the best columns for each size of model, as `subsets(formula, data)` or `(X, y)`.

    Columns move singly, the dummies of a factor too. Other arguments are as for `lm`.

    Args:
        method: "exhaustive", "forward" or "backward".
        max_size: The most predictors in a model, counting those forced in. By default, all.
        force_in: Names of columns or terms that every model has.
        force_out: Names of those that no model has.
        cv: Folds, as for `cross_validate`, like `seed`, `repeats` and `groups`. The search is
            repeated in each.
        max_seconds: An exhaustive search that is expected to take longer is refused.
    """
    check_choice("method", method, METHODS)
    if not isinstance(max_seconds, Real) or not float(max_seconds) > 0:
        raise ValueError(f"max_seconds must be a positive number, not {max_seconds!r}.")
    if cv is None and (groups is not None or repeats != 1):
        raise ValueError("groups= and repeats= go with cv=, such as cv=10.")
    inputs = Inputs.of(X, y, data, intercept, missing, functions)
    opened = open_data(
        LinearFit._supports._replace(name="subsets"), inputs, weights, offset, threads
    )
    if cv is not None:
        opened.require_rereading("cv=")
    training, moments = opened.first_pass(checked_moments)
    full = LinearFit(solved(training, moments, "auto"), training)
    plan = _plan(full._design, method, max_size, force_in, force_out, float(max_seconds))
    folds = None if cv is None else folds_of_data(cv, opened, seed, repeats, groups)
    scope = Scope(full, training, moments)
    found = search_sizes(scope, plan, folds)
    aliased = full._aliased
    if aliased and method == "backward" and not len(force_out):
        warn(
            f"Backward selection starts without {listed(aliased)}: each is constant, empty or a "
            "combination of earlier columns. The other methods consider them.",
            RankWarning,
        )
    search = SubsetSearch(training.design, plan, "bic", folds)
    heading = f"Best subsets by {method} search: {full.formula}"
    return Subsets(heading, "" if folds is None else describe(folds), found, search, scope)


def _plan(
    design: Design, method: str, max_size: Any, force_in: Any, force_out: Any, max_seconds: float
) -> SubsetOptions:
    forced, barred = (
        _columns(design, "force_in", force_in),
        _columns(design, "force_out", force_out),
    )
    if (forced & barred).any():
        name = column_names(design)[(forced & barred).argmax()]
        raise ValueError(f"{name!r} is in both force_in and force_out; take it out of one.")
    if barred.all():
        raise ValueError(
            "There are no predictors to choose from; give some that are not forced out."
        )
    least = max(int(forced.sum()), 1)
    if max_size is None:
        max_size = len(forced)
    max_size = check_whole("max_size", max_size, least)
    largest_rank = min(max_size, int((~barred).sum())) + design.intercept
    positions = np.flatnonzero(np.append(design.intercept, forced))
    return SubsetOptions(
        method, positions, np.append(False, ~forced & ~barred), largest_rank, max_seconds
    )


def _columns(design: Design, argument: str, names: Any) -> Mask:
    """Mark the predictors that are named, singly or by their term."""
    columns = np.array(column_names(design), object)
    terms = np.repeat(np.array(design.terms, object), design.term_widths)
    result = np.zeros(len(columns), bool)
    for name in [names] if isinstance(names, str) or not hasattr(names, "__iter__") else names:
        if not isinstance(name, str) or not (named := (columns == name) | (terms == name)).any():
            raise ValueError(
                f"{argument} has {name!r}, which is not the name of a column or term. "
                f"The columns are: {listed(columns.tolist())}."
            )
        result |= named
    return result


@dataclass(frozen=True, eq=False, repr=False)
class Subsets(Printed, Saveable):
    """The result of `subsets`. Its tables are by size: the number of predictors."""

    _heading: str
    _folds: str
    _found: BySize
    _search: SubsetSearch
    _scope: Scope | Mapping[int, LinearFit]  # without the rows, some fits by size

    def __reduce__(self) -> tuple[Any, ...]:
        fits = {size: self._fit(size) for size in set(self._best().values())}
        return Subsets, (self._heading, self._folds, self._found, self._search, fits)

    def _table(self, columns: Mapping[str, Any]) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(dict(columns), pd.Index(self._found.sizes, name="size"))

    @property
    def names(self) -> tuple[str, ...]:
        """The predictors."""
        return column_names(self._search.design)

    @property
    def which(self) -> pd.DataFrame:
        """Whether each model has each predictor."""
        return self._table(dict(zip(self.names, self._found.which.T, strict=True)))

    @property
    def table(self) -> pd.DataFrame:
        """Each model's `rss`, `r2`, `adj_r2`, `cp` and `bic`, as R's leaps defines them."""
        return self._table(self._found.criteria)

    @property
    def cv(self) -> pd.DataFrame | None:
        """The mean and standard deviation of the folds' `rmse`, `cor2` and `mae`, given `cv=`."""
        return self._table(self._found.held_out) if self._found.held_out else None

    def select(self, rule: SubsetRule | int | None = None) -> LinearFit:
        """Return the fit that "cv", "1se", "bic", "cp" or "adj_r2" prefers, or that of a size.

        The default is "cv" if there were folds, and otherwise "bic".
        """
        sizes = self._found.sizes
        if rule is None:
            rule = "cv" if self._folds else "bic"
        if is_whole(rule):
            size = rule = int(rule)
            if size not in sizes:
                raise ValueError(f"The sizes run from {sizes[0]} to {sizes[-1]}, not to {size}.")
        else:
            check_choice("rule", rule, get_args(SubsetRule))
            size = self._found.best(str(rule))
        description = f"{self._search.plan.method} subset selection"
        return self._fit(size)._selected(Selection(description, replace(self._search, rule=rule)))

    def _fit(self, size: int) -> LinearFit:
        if isinstance(self._scope, Scope):
            return fit_of_size(self._scope, self._found, size)
        if size not in self._scope:
            raise ValueError(
                "This result was saved without its rows, and keeps only the fits "
                f"of sizes {sorted(self._scope)}. Select others before saving."
            )
        return self._scope[size]

    @property
    def _saved_fits(self) -> list[LinearFit]:
        kept = {size for size in self._found.sizes if size <= _ALWAYS_KEPT} | {
            *self._best().values()
        }
        return list(map(self._fit, sorted(kept if isinstance(self._scope, Scope) else self._scope)))

    def _best(self) -> dict[str, int]:
        return {
            rule: self._found.best(rule)
            for rule in get_args(SubsetRule)
            if self._found.answers(rule)
        }

    def summary(self) -> Document:
        """Return the asterisk table, the criteria, and the size that each prefers."""
        found = self._found
        best = ", ".join(f"{rule} {size}" for rule, size in self._best().items())
        held_out = [
            f"Held out, {self._folds}:",
            *number_table("size", found.sizes, found.held_out, 7),
        ]
        return Document(
            [
                [self._heading],
                asterisk_table(self.names, found.sizes, found.which),
                number_table("size", found.sizes, found.criteria),
                held_out if self._folds else [],
                [f"Best size by {best}"] if best else [],
            ]
        )

    def plot(self) -> Figure:
        """Draw the criteria against size, and mark the best size by each."""
        found, best = self._found, self._best()
        curves: dict[str, tuple[Floats, Floats | None, int | None]] = {
            "Residual sum of squares": (found.criteria["rss"], None, None)
        }
        if self._folds:
            curves = {"Held-out RMSE": (found.held_out["rmse"], found.rmse_error, best["cv"])}
        for rule, label in ("bic", "BIC"), ("cp", "Mallows' Cp"), ("adj_r2", "Adjusted R²"):
            curves[label] = found.criteria[rule], None, best.get(rule)
        return subsets_figure(found.sizes, curves)

    def _brief(self) -> Document:
        return self.summary()


_ALWAYS_KEPT = 50  # the size up to which every fit is saved; all sizes together grow as its cube


KINDS["subsets"] = Subsets, saved_subsets(Subsets)
