"""A least-squares fit for each group of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import Functions, Missing, TableLike, Unseen, VectorLike
from fastreg.arguments import explains_keywords
from fastreg.core.fit import saved_as
from fastreg.core.inputs import Capabilities, Inputs, open_source, reopen_source
from fastreg.core.training import Data, Sample
from fastreg.data.design import Design, Source
from fastreg.data.frames import Frame, is_frame
from fastreg.data.keys import (
    Groups,
    KeyFinder,
    each_key,
    key_index,
    labels_of,
    names_in,
    own_keys,
    read_groups,
)
from fastreg.data.levels import plain_level
from fastreg.data.parts import Array, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.kernels.ols.ols_batched import NOBS
from fastreg.lazy import freeze, lazy
from fastreg.linear.batched import solve_groups
from fastreg.linear.many import ManyFits, solve_all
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
    inputs = Inputs(X, y, data, intercept, missing, functions)
    frame = Frame(inputs.table) if is_frame(inputs.table) else None
    names = names_in(by, frame)
    if frame is not None and isinstance(X, str):
        frame.names = tuple(name for name in frame.names if name not in names)  # what a dot means
        inputs = inputs._replace(y=frame) if data is None else inputs._replace(data=frame)
    elif frame is not None and names:
        others = set(frame.names).difference(names)
        inputs = inputs._replace(X={k: inputs.X[k] for k in labels_of(X) if str(k) in others})
    source, missing = open_source(inputs)
    groups = read_groups(by, source.n_rows, frame or source.frame)
    fit = _fit_groups(_GroupedData(source, weights, offset, missing, threads, groups), names)
    fit._warn()
    return fit


class _GroupedData(Data):
    """Data in which a row needs a key to be complete."""

    def __init__(
        self,
        source: Source,
        weights: Any,
        offset: Any,
        missing: str,
        threads: int | None,
        groups: Groups,
    ) -> None:
        super().__init__(source, weights, offset, missing, threads)
        self.groups = groups
        if groups.has_gaps and missing == "raise":
            raise ValueError(
                f"by has a missing value in row {groups.codes.argmin()} (counting from 0). "
                'Fill it in, or pass missing="drop" to leave such rows out.'
            )

    def bind(self, keep: Mask | None = None) -> tuple[Design, Rows]:
        if self.groups.has_gaps:
            keep = (self.groups.codes >= 0) & (True if keep is None else keep)
        return super().bind(keep)


def _fit_groups(data: _GroupedData, by: tuple[str, ...]) -> GroupedFit:
    groups = data.groups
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
class GroupedFit(ManyFits[GroupedState]):
    """The fits of `lm_by`. Results have a row for each of `keys`."""

    _supports = Capabilities("lm_by", streams=False, devices=False)
    _unit = "group"

    @lazy
    def keys(self) -> Array:
        """The groups, sorted, or in a categorical's own order. With several variables, tuples."""
        keys = self._state.keys
        for values in keys:
            freeze(values)
        return keys[0] if len(keys) == 1 else np.fromiter(each_key(keys, own_keys), object)

    @lazy
    def _finder(self) -> KeyFinder:
        return KeyFinder(self._state.keys)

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
        return data.groups.codes

    def _read_groups(self, by: Any, table: Any, source: Source) -> Groups:
        if by is None and not self._state.by:
            raise ValueError("The fit was given by as a vector; pass by= for these rows.")
        frame = Frame(table) if is_frame(table) else source.frame
        return read_groups(
            list(self._state.by) if by is None and frame else by, source.n_rows, frame
        )

    def predict(
        self,
        new: TableLike,
        *,
        by: TableLike | None = None,
        offset: VectorLike | None = None,
        unseen: Unseen = "raise",
    ) -> Floats:
        """Predict each row of `new` by its group's fit, with aliased coefficients as zero.

        `by` and `offset` are needed if the fit's were vectors. A row with a missing value or key
        gets NaN, as does one with a level that its group lacks. A key or level that is new to the
        whole fit raises, or with unseen="nan" gets NaN.
        """

        def compute(rows: Rows, data: Data) -> Floats:
            groups = self._read_groups(by, new, data.source)
            places = self._finder(groups.keys)
            if unseen == "raise" and (places < 0).any():
                key = each_key(groups.keys)[places.argmin()]
                raise ValueError(
                    f"by has the key {key!r}, for which there is no fit. "
                    'Drop such rows, fit again with them, or pass unseen="nan".'
                )
            fits = np.append(places, -1)[groups.codes]
            result = self._predictions(rows, fits.clip(0), data)
            result[fits < 0] = np.nan
            return result

        vectors = {"by": by, "offset": offset}
        return self._on_new("predict", new, vectors, compute, self._state.by, unseen=unseen)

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
        self._supports.check(data, y, by, weights, offset)
        options, source = self._options, reopen_source(self._design, data, y)
        vectors = options.recall("weights", weights), options.recall("offset", offset)
        groups = self._read_groups(by, data, source)
        return self._restored(
            _GroupedData(source, *vectors, options.missing, options.threads, groups)
        )

    def _fitted_again(self, given: Any) -> Any:
        return _fit_groups(given, self._state.by)
