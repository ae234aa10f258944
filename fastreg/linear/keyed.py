"""Data whose rows have keys, such as a group or a time, and fits that predict by group."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from fastreg.annotations import TableLike, Unseen, VectorLike
from fastreg.core.inputs import Inputs, open_source, reopen_source
from fastreg.core.training import Data
from fastreg.data.design import Design
from fastreg.data.frames import Frame, as_table, is_frame, rows_of
from fastreg.data.keys import Groups, KeyFinder, each_key, labels_of, names_in, read_groups
from fastreg.data.parts import Floats, Integers, Mask, take
from fastreg.data.rows import Rows
from fastreg.lazy import lazy
from fastreg.linear.many import ManyFits
from fastreg.linear.schema import GroupedState

S = TypeVar("S", bound=GroupedState)


class KeyedData(Data):
    """Data in which a row needs its keys to be complete. Both dicts are by argument."""

    keys: dict[str, Groups]
    names: dict[str, tuple[str, ...]]  # of the keys' columns; none if values were given

    def with_keys(self, frame: Frame | None, arguments: dict[str, Any]) -> KeyedData:
        given = {label: value for label, value in arguments.items() if value is not None}
        self.names = {label: names_in(value, frame) for label, value in arguments.items()}
        self.keys = {
            label: read_groups(value, self.source.n_rows, frame or self.source.frame, label)
            for label, value in given.items()
        }
        for label, groups in self.keys.items():
            if groups.has_gaps and self.options.missing == "raise":
                raise ValueError(
                    f"{label} has a missing value in row {groups.codes.argmin()} (counting from "
                    '0). Fill it in, or pass missing="drop" to leave such rows out.'
                )
        return self

    def bind(self, keep: Mask | None = None) -> tuple[Design, Rows]:
        for groups in self.keys.values():
            if groups.has_gaps:
                keep = (groups.codes >= 0) & (True if keep is None else keep)
        return super().bind(keep)

    @lazy
    def _whole_vectors(self) -> dict[str, Any]:
        named = {**self._vectors, "y": getattr(self.source, "response", None)}
        return {k: take(v, 0, self.source.n_rows) for k, v in named.items() if v is not None}

    def rows_at(self, design: Design, chosen: Integers) -> Data:
        """Return a copy of some rows, as plain data for the same design."""
        source: Any = self.source
        own = {name: values[chosen] for name, values in self._whole_vectors.items()}
        table = rows_of(source.X if source.frame is None else source.frame.table, chosen)
        weights, offset = (
            given if isinstance(given, str) else own.get(name)
            for name, given in self.arguments.items()
        )
        source = reopen_source(design, table, own.get("y"))
        return Data(source, weights, offset, self.options.missing, self.options.threads)


def open_keyed(
    inputs: Inputs, weights: Any, offset: Any, threads: int | None, **keys: Any
) -> KeyedData:
    """Columns that the keys name are no predictors, of X or of a formula's dot."""
    table = inputs.table
    frame = Frame(table) if is_frame(table) else None
    names = {name for value in keys.values() for name in names_in(value, frame)}
    if frame is not None and isinstance(inputs.X, str):
        frame.names = tuple(name for name in frame.names if name not in names)
        inputs = inputs._replace(y=frame) if inputs.data is None else inputs._replace(data=frame)
    elif frame is not None and names:
        others = set(frame.names).difference(names)
        inputs = inputs._replace(X={k: table[k] for k in labels_of(table) if str(k) in others})
    source, missing = open_source(inputs)
    return KeyedData(source, weights, offset, missing, threads).with_keys(frame, keys)


class KeyedFits(ManyFits[S]):
    """Its state has the groups' keys, unless there are no groups."""

    @lazy
    def _finder(self) -> KeyFinder:
        return KeyFinder(self._state.keys)

    def _fits_of(self, places: Integers) -> Integers:
        """Return the fit by which each of these groups predicts, or -1."""
        raise NotImplementedError

    def _by(self, by: Any, frame: Frame | None) -> Any:
        """Return `by=` for other data: as given now, or else as in the fit."""
        if not self._state.keys:
            if by is not None:
                raise ValueError("by= is for a fit that was given by=.")
            return None
        if by is None and not (self._state.by and frame):
            raise ValueError("The fit was given by as a vector; pass by= for these rows.")
        return list(self._state.by) if by is None else by

    def predict(
        self,
        new: TableLike,
        *,
        by: TableLike | None = None,
        offset: VectorLike | None = None,
        unseen: Unseen = "raise",
    ) -> Floats:
        """Predict each row of `new` by its group's fit, or by its group's latest window.

        Aliased coefficients count as zero. `by` and `offset` are needed if the fit's were vectors.
        A row with a missing value or key gets NaN, as does one with a level that its fit lacks. A
        key or level that is new to the whole fit raises, or with unseen="nan" gets NaN.
        """
        table = as_table(new)

        def compute(rows: Rows, data: Data) -> Floats:
            frame = Frame(table) if is_frame(table) else data.source.frame
            if (keys := self._by(by, frame)) is None:
                fits = np.broadcast_to(self._fits_of(np.zeros(1, np.int64)), rows.n_rows)
                return self._predictions(rows, fits, data)
            groups = read_groups(keys, rows.n_rows, frame)
            places = self._finder(groups.keys)
            if unseen == "raise" and (places < 0).any():
                key = each_key(groups.keys)[places.argmin()]
                raise ValueError(
                    f"by has the key {key!r}, for which there is no fit. "
                    'Drop such rows, fit again with them, or pass unseen="nan".'
                )
            fits = np.append(np.where(places < 0, -1, self._fits_of(places)), -1)[groups.codes]
            result = self._predictions(rows, fits.clip(0), data)
            result[fits < 0] = np.nan
            return result

        vectors = {"by": by, "offset": offset}
        return self._on_new("predict", table, vectors, compute, self._state.by, unseen=unseen)

    def _reopened_with_keys(
        self, data: Any, y: Any, weights: Any, offset: Any, **keys: Any
    ) -> KeyedData:
        self._supports.check(data := as_table(data), y, weights, offset, *keys.values())
        options, source = self._options, reopen_source(self._design, data, y)
        vectors = options.recall("weights", weights), options.recall("offset", offset)
        frame = Frame(data) if is_frame(data) else source.frame
        keys["by"] = self._by(keys["by"], frame)
        return KeyedData(source, *vectors, options.missing, options.threads).with_keys(frame, keys)
