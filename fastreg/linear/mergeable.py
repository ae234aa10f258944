"""A summary of some rows that can be added to others, and then fitted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from fastreg.annotations import Missing, TableLike, VectorLike
from fastreg.core.codecs import FLAG, record, size, whole
from fastreg.core.files import KINDS, Saveable
from fastreg.core.inputs import Inputs, open_source
from fastreg.core.saved_parts import DESIGN, moments_of_rows
from fastreg.core.training import Data, Sample
from fastreg.data import moments
from fastreg.data.arrays import ArrayDesign
from fastreg.data.limits import check_summary_size
from fastreg.data.parts import Floats
from fastreg.data.streams import Batch, Stream
from fastreg.data.streams.stream import Key
from fastreg.exceptions import listed
from fastreg.kernels.ols.orthogonalise import ALIASED
from fastreg.linalg.cholesky import factorise
from fastreg.passes.products import summarise
from fastreg.passes.screen import NotFiniteError

_DEPENDENT = 1e5  # the loss from which a column is blamed


@dataclass(frozen=True, eq=False, repr=False)
class Moments(Saveable):
    """The sums of squares and products of some rows, made by `Moments.of`. They hold no rows.

    Add those of several chunks with `+` or `sum`, in any order, and pass the total in place of
    `(X, y)` to `lm`, a Gaussian path, `subsets` or `vif`.

    Attributes:
        n_dropped: The number of rows left out for missing values.
    """

    _sums: moments.Moments
    _design: ArrayDesign
    _is_weighted: bool
    _n_rows: int
    n_dropped: int

    @classmethod
    def of(
        cls,
        X: TableLike,
        y: VectorLike,
        *,
        weights: VectorLike | None = None,
        missing: Missing = "raise",
        threads: int | None = None,
    ) -> Moments:
        """Summarise rows, of which there may be none. The arguments are as for `lm(X, y)`."""
        if isinstance(X, str):
            raise TypeError(
                "Moments.of takes (X, y), since a formula would learn other levels and bases from "
                "each chunk. Give the formula a stream of the chunks: lm(formula, open_chunks)."
            )
        source: Any
        source, missing = open_source(Inputs.of(X, y, missing=missing))
        data = Data(source, weights, None, missing, threads)
        check_summary_size(source.design.terms, source.design.term_widths)
        rows, n_places = data.bind()[1], len(source.design.terms) + 2
        sums = moments.Moments(np.zeros((n_places, n_places)), np.zeros(n_places), 0, 0.0)
        if data.stream is not None or source.n_rows:
            try:
                sums = summarise(rows, centre=True)
            except NotFiniteError:  # no row need be complete
                sums = summarise(rows := data.bind(data.screen())[1], centre=True)
        sample = Sample.of(rows)
        return cls(sums, source.design, weights is not None, sample.n_rows, sample.n_dropped)

    def _for_prediction(self) -> NoReturn:
        raise ValueError("Moments do not predict; save lm(moments) with predict_only=True.")

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        names, theirs = self.names, other.names
        if sorted(names) != sorted(theirs) or self._design.named != other._design.named:
            odd = sorted(set(names) ^ set(theirs)) or names
            raise ValueError(
                f"Moments can be added only if they have the same columns, but only one of these "
                f"has {listed(odd)}."
            )
        place = {name: j for j, name in enumerate(theirs)}
        order = [place[name] for name in names]
        sums = other._sums if names == theirs else other._sums.part([0, *np.add(order, 1), -1])
        return replace(
            self,
            _sums=self._sums + sums,
            _is_weighted=self._is_weighted or other._is_weighted,
            _n_rows=self._n_rows + other._n_rows,
            n_dropped=self.n_dropped + other.n_dropped,
        )

    def __radd__(self, other: Any) -> Moments:
        """Let `sum` start from zero."""
        return self if isinstance(other, int) and not other else NotImplemented

    @property
    def names(self) -> tuple[str, ...]:
        """The predictors."""
        return self._design.terms

    @property
    def nobs(self) -> int:
        """The number of rows: complete, and of positive weight."""
        return self._sums.nobs

    @property
    def means(self) -> Floats:
        """The weighted mean of each predictor, and then of the response."""
        with np.errstate(invalid="ignore"):
            return self._sums.means[1:]

    def __repr__(self) -> str:
        return f"Moments of {self.nobs:,} rows: {self._design}"

    def _as_stream(self) -> Stream:
        return _Summary(self)


KINDS["moments"] = (
    Moments,
    record(
        Moments,
        _design=DESIGN.at("design").where(lambda d, _: isinstance(d, ArrayDesign), "that of an X"),
        size=size(lambda k: len(k["_design"].terms) + 2),
        _sums=moments_of_rows(0).at("moments"),
        _is_weighted=FLAG.at("weighted"),
        _n_rows=whole().at("n_rows"),
        n_dropped=whole(0, "_n_rows"),
    ),
)


def _dependences(source: Moments) -> list[str]:
    """Describe each predictor that is a combination of earlier ones, or nearly."""
    sums, names = source._sums, source.names
    n_places, spreads = len(sums.shift), np.sqrt(sums.centred_sum_sq[1:-1])
    factor = factorise(sums.products, np.zeros(n_places), np.zeros(n_places, bool))
    growth, found = factor.growth[1:-1], []
    for j in np.flatnonzero(((growth > _DEPENDENT) | (growth == ALIASED)) & (spreads > 0)):
        shares = abs(factor.basis[j + 1, 1 : j + 1]) * spreads[:j] / spreads[j]
        if others := listed(names, shares > _DEPENDENT**-0.5):
            found.append(f"{names[j]} depends exactly or nearly on ({others})")
    return found


class _Summary(Stream):
    """Moments as a stream that has had its one pass."""

    is_repeatable = False

    def __init__(self, source: Moments) -> None:
        super().__init__()
        if not source.nobs:
            raise ValueError("These Moments have no rows, so there is nothing to fit.")
        self._source, self.summary, self.known_rows = source, source._sums, source._n_rows
        self.n_dropped, self.design = source.n_dropped, source._design

    @property
    def head(self) -> Batch:
        table = dict.fromkeys(self._source.names, np.zeros(0))
        return Batch(table, 0, 0, "the Moments", dict.fromkeys(("y", "weights"), np.zeros(0)))

    def attach(self, label: str, value: Any) -> Key:
        if value is not None:
            advice = "subtract it from y" if label == "offset" else "they were given it"
            raise TypeError(f"Moments take no {label} here; {advice} in Moments.of().")
        return label == "y" or (label == "weights" and self._source._is_weighted)

    def reduce(self, *_: Any, **__: Any) -> NoReturn:
        cause = "the fit is nearly perfect, or the columns vary little for their n_places. Fit"
        if dependences := _dependences(self._source):
            cause = f"{listed(dependences)}. Leave out one column of each such set, or fit"
        raise ValueError(
            f"These Moments have lost too many digits to answer without the rows: {cause} the "
            "rows or a stream of them."
        )

    def require_rereading(self, purpose: str) -> NoReturn:
        self.refuse(purpose)

    def refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"{what} needs the rows, which Moments do not hold. Fit the rows or a stream of them, "
            "or give them to the fit with with_data()."
        )
