"""What a fit knows about its columns, and how it meets data. Arrays and formulas both comply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from fastreg.data.parts import Array, Mask, Part, Values


class Columns(NamedTuple):
    """A design applied to some data."""

    n_rows: int
    parts: Sequence[Part]
    response: Values | None = None
    offset: Values | None = None  # the sum of a formula's offset() terms
    keep: Mask | None = None  # False where a row is known to be incomplete; None keeps all
    codes: Array | None = None  # of absorbed factors, (factors, rows): each level's row in a table


class Design(Protocol):
    """The columns of a model. It holds no rows, and can be pickled."""

    @property
    def formula(self) -> Any:
        """The parsed `Formula`, or None for the columns of an X and for a subset of columns."""

    @property
    def intercept(self) -> bool: ...

    @property
    def names(self) -> tuple[str, ...]:
        """Column names, the intercept first if there is one."""

    @property
    def terms(self) -> tuple[str, ...]:
        """Term labels, without the intercept."""

    @property
    def term_widths(self) -> tuple[int, ...]:
        """How many consecutive columns each term has."""

    @property
    def response(self) -> str: ...

    def __str__(self) -> str:
        """The model in one line, for a summary's heading."""

    def read(self, data: Any, y: Any = None, *, training: bool = False) -> Source:
        """Meet other data, with the levels and bases already learnt.

        The response is read only if `training`; `y` supplies it for arrays.
        """


class Source(Protocol):
    """A model together with the caller's data."""

    @property
    def n_rows(self) -> int: ...

    @property
    def frame(self) -> Any:
        """The `Frame` in which `weights=` and its like may name a column, or None."""

    @property
    def numbers(self) -> Mapping[str, Values]:
        """Everything numeric that the model reads, by the name that an error should give.

        These are scanned only after a pass has met a value that is not finite.
        """

    def bind(self, keep: Mask | None) -> tuple[Design, Columns]:
        """Lay out the columns for the rows in `keep`, less any that are known to be incomplete.

        A missing value in a row that stays must reach the columns as NaN.
        """
