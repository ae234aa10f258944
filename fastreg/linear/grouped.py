"""A least-squares fit for each group of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import Functions, Missing, TableLike, VectorLike
from fastreg.arguments import explains_keywords
from fastreg.core.fit import saved_as
from fastreg.core.inputs import Capabilities, Inputs
from fastreg.core.training import Sample
from fastreg.data.keys import (
    each_key,
    key_index,
    own_keys,
    read_keys,
)
from fastreg.data.levels import plain_level
from fastreg.data.parts import Array, Integers
from fastreg.exceptions import CHANGED, NO_WEIGHT
from fastreg.kernels.ols.ols_batched import NOBS
from fastreg.lazy import freeze, lazy
from fastreg.linear.batched import solve_groups
from fastreg.linear.keyed import KeyedData, KeyedFits, open_keyed
from fastreg.linear.many import differ, solve_all
from fastreg.linear.result import LinearFit, fit_linear
from fastreg.linear.schema import GROUPED, GroupedState

if TYPE_CHECKING:
    import pandas as pd


@explains_keywords
def lm_by(
    X: TableLike,
    y: TableLike | None = None,
    *,
    by: TableLike,
    data: TableLike | None = None,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> GroupedFit:
    """Fit a linear model to each group of rows, as `lm_by(formula, data, by=)` or `(X, y, by=)`.

    Args:
        by: Each row's key, as a vector or a column's name, a list of those, or a table. Columns
            that it names are not predictors: a formula's dot leaves them out, and so does X.

    The other arguments are those of `lm`. A row without a key counts as incomplete.
    """
    GroupedFit._supports.check(X, y, data, weights, offset, by)
    if by is None:
        raise TypeError("by is missing; pass each row's key, or the name of a column of keys.")
    inputs = Inputs.of(X, y, data, intercept, missing, functions)
    opened = open_keyed(inputs, weights, offset, threads, by=by)
    fit = _fit_groups(opened, opened.names["by"])
    fit._warn(fit.rank < len(fit.names))
    return fit


def _fit_groups(data: KeyedData, by: tuple[str, ...]) -> GroupedFit:
    groups = data.keys["by"]
    training, fits = solve_all(
        data, len(groups), lambda rows, *options: solve_groups(rows, groups, *options)
    )
    if not fits.statistics[:, NOBS].any():
        raise ValueError(NO_WEIGHT)
    sample = Sample.of(training.rows)
    return GroupedFit(
        GroupedState(training.design, data.options, sample, fits, by, groups.keys), training
    )


def _shown(key: Any) -> Any:
    return key if isinstance(key, float) else plain_level(key)


@saved_as("grouped", GROUPED)
class GroupedFit(KeyedFits[GroupedState]):
    """The fits of `lm_by`. Results have a row for each of `keys`, and `fits[key]` is one whole."""

    _supports = Capabilities("lm_by", streams=False, devices=False)
    _unit = "group"

    @lazy
    def keys(self) -> Array:
        """The groups, sorted, or in a categorical's own order. With several variables, tuples."""
        keys = self._state.keys
        for values in keys:
            freeze(values)
        return keys[0] if len(keys) == 1 else np.fromiter(each_key(keys, own_keys), object)

    def _heading(self) -> str:
        by = f" of {', '.join(self._state.by)}" * bool(self._state.by)
        count = len(self.coef)
        return f"Least squares in {count:,} group{'s' * (count > 1)}{by}: {self.formula}"

    def _labels(self, places: Sequence[int]) -> list[str]:
        chosen = [values[list(places)] for values in self._state.keys]
        return list(map(str, each_key(chosen, lambda keys: [*map(_shown, own_keys(keys))])))

    def _index(self) -> pd.Index:
        return key_index(self._state.keys, self._state.by)

    def _fit_of_row(self) -> Integers:
        data: Any = self._rows_for("a result for each row").data
        return data.keys["by"].codes

    def __len__(self) -> int:
        return len(self.coef)

    def __iter__(self) -> Iterator[LinearFit]:
        return map(self._whole_fit, range(len(self)))

    def __contains__(self, key: Any) -> bool:
        return self._place_of(key) >= 0

    def _place_of(self, key: Any) -> int:
        parts = key if isinstance(key, tuple) else (key,)
        keys = [read_keys([part], "The key", 1, None).keys[0] for part in parts]
        return int(self._finder(keys)[0]) if keys and all(map(len, keys)) else -1

    def __getitem__(self, key: Any) -> LinearFit:
        """Return one group's `LinearFit`, on its own rows, with the levels and bases of all."""
        if (place := self._place_of(key)) < 0:
            raise KeyError(f"There is no group {key!r}; the first is {self._labels([0])[0]}.")
        return self._whole_fit(place)

    @lazy
    def _rows_by_group(self) -> tuple[Array, Integers]:
        data: Any = self._rows_for("one group's fit").data
        return data.keys["by"].in_order()

    def _whole_fit(self, place: int) -> LinearFit:
        data: Any = self._rows_for("one group's fit").data
        order, starts = self._rows_by_group
        fit = fit_linear(
            data.rows_at(self._design, order[starts[place] : starts[place + 1]]), "auto"
        )
        if fit.nobs != self.nobs[place] or differ(
            self.coef[place], self.stderr[place], fit.coef, 1e-6
        ):
            raise ValueError(CHANGED)
        return fit

    def _fits_of(self, places: Integers) -> Integers:
        return places

    def with_data(
        self,
        data: TableLike,
        y: TableLike | None = None,
        *,
        by: TableLike | None = None,
        weights: VectorLike | None = None,
        offset: VectorLike | None = None,
    ) -> GroupedFit:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any keys, weights or offset that were given as vectors.
        """
        return self._restored(self._reopened_with_keys(data, y, weights, offset, by=by))

    def _fitted_again(self, given: Any) -> Any:
        return _fit_groups(given, self._state.by)
