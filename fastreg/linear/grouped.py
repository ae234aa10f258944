"""A least-squares fit for each group of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.arguments import explains_keywords
from fastreg.core.fit import predict_chunks
from fastreg.core.inputs import Inputs, open_source, require_memory
from fastreg.core.training import Data, Sample
from fastreg.data.design import Design, Functions, Source
from fastreg.data.frames import Frame, is_frame
from fastreg.data.keys import Groups, key_labels, labels_of, names_in, own_keys, read_groups
from fastreg.data.levels import Level, level_finder, plain_level
from fastreg.data.parts import Array, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.data.streams import as_stream
from fastreg.exceptions import NO_WEIGHT
from fastreg.kernels.ols.ols_batched import NOBS
from fastreg.lazy import freeze, lazy
from fastreg.linear.batched import solve_groups
from fastreg.linear.many import ManyFits, ManyState, solve_all

if TYPE_CHECKING:
    import pandas as pd


@explains_keywords
def lm_by(
    X: Any,
    y: Any = None,
    *,
    by: Any,
    data: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    missing: str | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> GroupedFit:
    """Fit a linear model to each group of rows, as `lm_by(formula, data, by=)` or `(X, y, by=)`.

    Args:
        by: Each row's key, as a vector or a column's name, a list of those, or a table. Columns
            that it names are not predictors: a formula's dot leaves them out, and so does X.

    The other arguments are those of `lm`. A row without a key counts as incomplete.
    """
    require_memory("lm_by", X, y, data, weights, offset, by)
    inputs = Inputs(X, y, data, intercept, missing, functions)
    frame = Frame(inputs.table) if is_frame(inputs.table) else None
    names = names_in(by, frame)
    if frame is not None and isinstance(X, str):
        frame.names = tuple(name for name in frame.names if name not in names)  # what a dot means
        inputs = inputs._replace(y=frame) if data is None else inputs._replace(data=frame)
    elif frame is not None and names:
        others = set(frame.names).difference(names)
        inputs = inputs._replace(X={k: X[k] for k in labels_of(X) if str(k) in others})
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


@dataclass(frozen=True, eq=False)
class GroupedState(ManyState):
    by: tuple[str, ...]  # the columns of keys; none if the keys were given as values
    keys: tuple[Array, ...]  # for each variable, its value in each group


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


def _each_key(keys: Sequence[Array], read: Callable[[Array], list[Any]] = key_labels) -> list[Any]:
    columns = list(map(read, keys))
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _shown(key: Any) -> Any:
    return key if isinstance(key, float) else plain_level(key)


class GroupedFit(ManyFits):
    """The fits of `lm_by`. Results have a row for each of `keys`."""

    _state: GroupedState
    _unit = "group"

    @lazy
    def keys(self) -> Array:
        """The groups, sorted, or in a categorical's own order. With several variables, tuples."""
        keys = self._state.keys
        for values in keys:
            freeze(values)
        return keys[0] if len(keys) == 1 else np.fromiter(_each_key(keys, own_keys), object)

    @lazy
    def _finders(self) -> tuple[list[Callable[[Level], int]], dict[tuple[int, ...], int]]:
        """For each variable, what numbers its keys; and the group of each set of such numbers."""
        columns = list(map(key_labels, self._state.keys))
        finders = [level_finder(dict.fromkeys(labels)) for labels in columns]
        numbered = zip(*map(map, finders, columns), strict=True)
        return finders, {numbers: place for place, numbers in enumerate(numbered)}

    def _heading(self) -> str:
        by = f" of {', '.join(self._state.by)}" * bool(self._state.by)
        count = len(self.coef)
        return f"Least squares in {count:,} group{'s' * (count > 1)}{by}: {self.formula}"

    def _labels(self, places: Sequence[int]) -> list[str]:
        chosen = [values[list(places)] for values in self._state.keys]
        return list(map(str, _each_key(chosen, lambda keys: [*map(_shown, own_keys(keys))])))

    def _index(self) -> pd.Index:
        import pandas as pd

        keys, names = self._state.keys, self._state.by
        if len(keys) == 1:
            return pd.Index(keys[0], name=names[0] if names else "group")
        return pd.MultiIndex.from_arrays(keys, names=names or None)

    def _lines(self) -> Integers:
        data: Any = self._rows_for("a result for each row").data
        return data.groups.codes

    def _read_groups(self, by: Any, table: Any, source: Source) -> Groups:
        if by is None and not self._state.by:
            raise ValueError("The fit was given by as a vector; pass by= for these rows.")
        frame = Frame(table) if is_frame(table) else source.frame
        return read_groups(
            list(self._state.by) if by is None and frame else by, source.n_rows, frame
        )

    def predict(self, new: Any, *, by: Any = None, offset: Any = None) -> Floats:
        """Predict each row of `new` by its group's fit, with aliased coefficients as zero.

        `by` and `offset` are needed if the fit's were vectors. A row with a missing value or key
        gets NaN, as does one with a level that its group lacks. A key that has no fit raises.
        """
        if (stream := as_stream(new)) is not None:
            vectors = {"by": by, "offset": offset}
            return predict_chunks(self, "predict", stream, vectors, self._state.by)
        require_memory("Prediction by group", new, by, offset)
        data = self._new_data(new, offset)
        groups = self._read_groups(by, new, data.source)
        (finders, known), columns = self._finders, map(key_labels, groups.keys)
        numbered = zip(*map(map, finders, columns), strict=True)
        is_alike = len(finders) == len(groups.keys)
        places = np.array(
            [*(known.get(numbers, -1) if is_alike else -1 for numbers in numbered), 0]
        )
        if places.min() < 0:
            key = _each_key(groups.keys)[places.argmin()]
            raise ValueError(
                f"by has the key {key!r}, for which there is no fit. "
                "Drop such rows, or fit again with them."
            )
        result = self._predictions(data.bind()[1], places[groups.codes], data)
        result[groups.codes < 0] = np.nan
        return result

    def with_data(
        self, data: Any, y: Any = None, *, by: Any = None, weights: Any = None, offset: Any = None
    ) -> GroupedFit:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any keys, weights or offset that were given as vectors.
        """
        require_memory("lm_by", data, y, by, weights, offset)
        plain, options = self._training_data(data, y, weights, offset), self._options
        groups = self._read_groups(by, data, plain.source)
        vectors = plain.arguments["weights"], plain.arguments["offset"]
        grouped = _GroupedData(plain.source, *vectors, options.missing, options.threads, groups)
        again = _fit_groups(grouped, self._state.by)
        self._check_same(again)
        return GroupedFit(self._state, again._training)
