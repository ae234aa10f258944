"""The methods by which a fit tries its terms one at a time, and remembers having been chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fastreg.core.fit import Fit
from fastreg.core.training import Training
from fastreg.data.design import Design, Source
from fastreg.data.parts import Mask
from fastreg.formula.expressions import Tokens

if TYPE_CHECKING:
    import pandas as pd

    from fastreg.inference.scope import Scope


class Step(NamedTuple):
    action: str
    term: str
    df: int
    deviance: float
    df_resid: int
    value: float  # of the criterion


class Repeatable(Protocol):
    """A search that validation can repeat on other rows. It holds no rows."""

    @property
    def design(self) -> Design:
        """The largest model."""

    def needs_only_summary(self, scope: Scope) -> bool: ...

    def repeat(self, scope: Scope) -> Any:
        """Return the fit that the search chooses from the scope's rows."""


@dataclass(frozen=True)
class Selection:
    """How a fit's terms were chosen."""

    description: str
    search: Repeatable | None  # None if it began from another's result, or was updated since
    criterion: str = ""
    steps: Sequence[Step] = ()


class Steppable(Fit):
    """Subclasses provide `_selection`, `_selected(selection)`, `_warn()` and `_refit(training)`."""

    _selection: Selection | None

    def drop1(self) -> pd.DataFrame:
        """Return the fit as it is, then without each term that no interaction contains.

        The test is F if the dispersion is estimated, as in least squares, and else chi-squared.
        """
        from fastreg.inference.candidates import drop1

        return drop1(self)

    def add1(self, scope: str | Sequence[str] = ".") -> pd.DataFrame:
        """Return the fit as it is, then with each further term of `scope`, such as "a + b".

        By default every other column of the data is tried. An interaction waits for its margins.
        """
        from fastreg.inference.candidates import add1

        return add1(self, scope)

    @property
    def steps(self) -> pd.DataFrame:
        """The first model of `step`, then each move and the model that it led to."""
        import pandas as pd

        if self._selection is None or not self._selection.steps:
            raise AttributeError("Only the result of step() has steps.")
        columns = [*Step._fields[:-1], self._selection.criterion]
        return pd.DataFrame(self._selection.steps, columns=columns).rename_axis("step")

    def _selection_notes(self) -> list[str]:
        if self._selection is None:
            return []
        advice = " cross_validate() repeats the search in each fold."
        return [
            f"These terms follow {self._selection.description} on the same rows, so the p-values "
            "are too small",
            f"and the intervals too narrow.{advice if self._selection.search else ''}",
        ]

    def _passing_on_selection(self, updated: Any, change: str, data: Any) -> Any:
        """Mark an update as chosen too, if it takes over chosen terms on the same data."""
        if self._selection is None or data is not None:
            return updated
        symbols = [token.symbol for token in Tokens(change).all]
        if "." not in symbols[symbols.index("~") if "~" in symbols else 0 :]:
            return updated
        return updated._selected(Selection(self._selection.description, None))

    def _bind(self, source: Source, keep: Mask | None) -> Training:
        """Lay out another model of the same data, with the same weights and offset."""
        data = self._rows_for("selection").data.with_source(source)
        return Training(data, *data.bind(keep))
