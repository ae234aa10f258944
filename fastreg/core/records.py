"""Records that models hand to reports, and what a report may ask of a fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fastreg.data.design import Design
from fastreg.data.parts import Floats
from fastreg.formula.source import report_labels

if TYPE_CHECKING:
    import pandas as pd

_MOST_REMEMBERED = 1000  # labels


def index_of(labels: Sequence[str]) -> Any:
    """Return a pandas index. Inferring its type costs more than the rest of a small table."""
    make = _index if len(labels) <= _MOST_REMEMBERED else _index.__wrapped__
    return make(tuple(labels)).copy(deep=True)


@lru_cache(maxsize=64)
def _index(labels: tuple[str, ...]) -> Any:
    import pandas as pd

    return pd.Index(list(labels))


@dataclass(frozen=True)
class TestResult:
    """A test statistic with its p-value and degrees of freedom.

    `note` says how the p-value was obtained where there is a choice, or why it is NaN.

    Attributes:
        statistic, pvalue: NaN if the test is undefined.
        df: The degrees of freedom: a number, a pair for F, or None.
        note: Text, often empty.
    """

    __test__ = False  # for pytest, in programs that import this name

    statistic: float
    pvalue: float
    df: int | tuple[int, int] | None = None
    note: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        values = ((part.name, getattr(self, part.name)) for part in fields(self))
        shown = (
            f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in values
            if value is not None and value != ""
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    @staticmethod
    def undefined(reason: str) -> TestResult:
        """Return the result of a test that cannot be made."""
        return TestResult(math.nan, math.nan, note=reason)


class Shown(NamedTuple):
    """Each coefficient's label in a report, that of its term, and its name in a summary."""

    names: Sequence[str]
    terms: Sequence[str]
    in_summary: Sequence[str]  # in full, as R's table has it, but for the long calls of relevel

    @classmethod
    def of(cls, design: Design) -> Shown:
        names, terms = report_labels(design)
        owners = chain.from_iterable(map(repeat, terms, design.term_widths))
        pairs = zip(names, design.names, strict=True)
        in_summary = [label if "relevel(" in name else name for label, name in pairs]
        return cls(names, [*names[: design.intercept], *owners], in_summary)


class Coefficients(Protocol):
    """A table of coefficients."""

    @property
    def _shown(self) -> Shown: ...
    @property
    def coef(self) -> Floats: ...
    @property
    def stderr(self) -> Floats: ...
    @property
    def statistic(self) -> Floats: ...
    @property
    def pvalue(self) -> Floats: ...


class LinearCoefficients(Coefficients, Protocol):
    """A least-squares fit."""

    @property
    def formula(self) -> str: ...
    @property
    def intercept(self) -> bool: ...
    @property
    def n_dropped(self) -> int: ...
    @property
    def df_resid(self) -> int: ...
    @property
    def sigma(self) -> float: ...
    @property
    def r2(self) -> float: ...
    @property
    def adj_r2(self) -> float: ...
    @property
    def f_test(self) -> TestResult: ...


def table(columns: dict[str, Any], index: Sequence[str] | None = None) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(columns, index=None if index is None else index_of(index))
