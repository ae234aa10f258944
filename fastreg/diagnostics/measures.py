"""Each row's influence on a fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np

from fastreg.arguments import check_choice, check_whole
from fastreg.core.document import Document, Table, number
from fastreg.data.device import on_host
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats
from fastreg.diagnostics.checks.finding import counted
from fastreg.diagnostics.fit_view import FitView
from fastreg.diagnostics.influence import MEASURES, dfbetas, measures, most_influential
from fastreg.diagnostics.survey import survey
from fastreg.exceptions import warn
from fastreg.lazy import freeze, lazy

if TYPE_CHECKING:
    import pandas as pd


class Influence:
    """A value for each input row, computed on first use in one pass.

    Rows that were dropped or have zero weight get NaN. Any other NaN is explained by a warning.
    """

    _view: FitView | None

    def __init__(self, view: FitView) -> None:
        self.__dict__["_view"] = view
        if view.leverage_note:
            warn(view.leverage_note)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"Influence is immutable, so {name} cannot be set.")

    def __getstate__(self) -> dict[str, Any]:
        """Keep the measures and what the result prints, but not the rows."""
        if self._is_streamed:
            self._rows().rows.require_host("Pickling the measures of influence")
        self._compute(*MEASURES)
        return {
            **self.__dict__,
            "_view": None,
            "_document": self._document,
            "_index": self._index,
        }

    def _rows(self) -> FitView:
        if self._view is None:
            raise ValueError("This was saved without the fit's rows; use dfbetas before saving it.")
        return self._view

    def _compute(self, *names: str) -> None:
        if needed := [name for name in names if name not in self.__dict__]:
            vectors, reasons = measures(self._rows(), needed)
            freeze(vectors)
            self.__dict__.update(zip(needed, vectors, strict=True))
            for reason in reasons if needed != ["leverage"] else ():
                warn(reason)

    @property
    def _is_streamed(self) -> bool:
        return self._view is not None and self._view.rows.stream is not None

    def _lazily(self, compute: Callable[[Influence], Any], like: Any) -> Any:
        """Return what `compute` makes of each chunk of a stream."""
        view: Any = self._rows()
        view.prepare()
        return view.rows.lazily(lambda chunk: compute(Influence(view.on(chunk))), like)

    def _measure(self, name: str) -> Floats:
        if self._is_streamed:
            return self._lazily(lambda local: local._measure(name), np.zeros(0))
        self._compute(name)
        return self.__dict__[name]

    @lazy
    def leverage(self) -> Floats:
        """The diagonal of the hat matrix."""
        return self._measure("leverage")

    @lazy
    def cooks_distance(self) -> Floats:
        """How far leaving out the row would move the fit."""
        return self._measure("cooks_distance")

    @lazy
    def rstandard(self) -> Floats:
        """Each residual over its standard error."""
        return self._measure("rstandard")

    @lazy
    def rstudent(self) -> Floats:
        """Each residual over its standard error as estimated without that row."""
        return self._measure("rstudent")

    @lazy
    def dffits(self) -> Floats:
        """How far each row moves its own fitted value, in standard errors."""
        return self._measure("dffits")

    @lazy
    def dfbetas(self) -> Floats:
        """How far each row moves each coefficient, in standard errors: a column for each name."""
        view = self._rows()
        if self._is_streamed:
            return self._lazily(lambda own: own.dfbetas, np.zeros((0, len(view.design.names))))
        if (needed := 8 * view.rows.n_rows * len(view.design.names)) > memory_size() / 2:
            raise ValueError(
                f"dfbetas needs {needed / 1e9:,.1f} GB for this fit, over half of the memory. "
                "cooks_distance sums up the same changes in one value for each row."
            )
        vectors, reasons = dfbetas(view)
        for reason in reasons:
            warn(reason)
        return vectors.T

    @lazy
    def _index(self) -> Any:
        rows = (view := self._rows()).rows
        if rows.batch is not None:
            return range(rows.first_row, rows.first_row + rows.n_rows)
        return getattr(view.source.frame, "index", None)

    def table(self) -> pd.DataFrame:
        """Return all measures but dfbetas, by row label."""
        import pandas as pd

        if self._is_streamed:
            return self._lazily(Influence.table, pd.DataFrame(np.zeros((0, 5)), columns=MEASURES))
        self._compute(*MEASURES)
        return pd.DataFrame({name: on_host(self.__dict__[name]) for name in MEASURES}, self._index)

    def top(
        self,
        count: int = 10,
        by: Literal[
            "leverage", "cooks_distance", "rstandard", "rstudent", "dffits"
        ] = "cooks_distance",
    ) -> pd.DataFrame:
        """Return the rows of `table()` that are largest in size `by` one measure, the worst first.

        This takes one pass, and no memory for the other rows.
        """
        import pandas as pd

        check_choice("by", by, MEASURES)
        check_whole("count", count, 1)
        view = self._view
        if view is None:
            table = self.table()
            return table.iloc[table[by].abs().reset_index(drop=True).dropna().nlargest(count).index]
        rows, *values = most_influential(view, int(count), by)
        return pd.DataFrame(dict(zip(MEASURES, values, strict=True)), list(map(view.label, rows)))

    @lazy
    def _document(self) -> Document:
        view = self._rows()
        heading = f"Influence of {counted(view.nobs)} on {view.design}"
        if view.degenerate:
            return Document([[heading, f"{view.degenerate}, so only the leverage is defined."]])
        if view.rows.device is not None:
            return Document([[heading]])
        rows = survey(view, 0)[1]
        values = np.column_stack([rows.cooks_distance, rows.leverage, rows.rstudent])
        cells = [
            (str(view.label(rows.row[i])), *map(number, values[i]))
            for i in rows.worst(rows.cooks_distance)
        ]
        header = "Worst rows", "cooks_distance", "leverage", "rstudent"
        return Document(
            [[heading], [Table(header, cells)], [view.leverage_note] * bool(view.leverage_note)]
        )

    def __repr__(self) -> str:
        return repr(self._document)

    def _repr_html_(self) -> str:
        return self._document._repr_html_()
