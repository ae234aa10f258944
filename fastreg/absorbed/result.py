"""What a fit gains if it may absorb factors: their effects, and their levels in other data."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Self, TypeVar

from fastreg.annotations import TableLike, Unseen, VectorLike
from fastreg.core.fit import Fit, State
from fastreg.core.training import Data, Preparation
from fastreg.core.within import Absorbed
from fastreg.data.keys import key_index
from fastreg.data.parts import Floats
from fastreg.exceptions import OTHER_ROWS
from fastreg.lazy import freeze, lazy
from fastreg.passes.blas import matmul

S = TypeVar("S", bound=State)


class AbsorbingFit(Fit[S]):
    """Its rows, old and new, have lost the effects of any absorbed factors."""

    @property
    def _absorbed(self) -> Absorbed | None:
        raise NotImplementedError

    @property
    def _absorbs(self) -> bool:
        return self._absorbed is not None

    @property
    def _df_absorbed(self) -> int:
        return 0 if self._absorbed is None else self._absorbed.factors.df

    @property
    def _has_constant(self) -> bool:
        return self.intercept or self._absorbs

    @lazy
    def formula(self) -> str:
        """The model as text, for reading."""
        text, absorbed = str(self._state.design), self._absorbed
        if absorbed is None or absorbed.factors.argument is False:
            return text
        names = " + ".join(absorbed.factors.names[j] for j in absorbed.factors.as_written)
        return f"{text.replace(' ~ 0 + ', ' ~ ', 1).removesuffix(' - 1')} | {names}"

    def _effects_of(self, of_response: Floats, constant: Any, coef: Floats) -> dict[str, Any]:
        """Take from the response's effects those that its predictors explain.

        `coef` is by position. All three arguments may have a last axis for several responses.
        """
        import pandas as pd

        absorbed = self._require_absorbed("effects")
        factors, result = absorbed.factors, {}
        values = of_response - matmul(absorbed.table[:, : len(coef)], coef)
        values[factors.levels(0)] += constant - matmul(absorbed.shift[:-1], coef)
        freeze(values)
        for factor in factors.as_written:
            name, own = factors.names[factor], values[factors.levels(factor)]
            index = key_index(factors.keys[factor], factors.labels[factor])
            result[name] = (
                pd.Series(own, index, name=name) if own.ndim == 1 else pd.DataFrame(own, index)
            )
        return result

    def _require_absorbed(self, member: str) -> Absorbed:
        if self._absorbed is None:
            raise AttributeError(
                f"Only a fit that absorbs factors, as y ~ x | g does, has {member}."
            )
        return self._absorbed

    def _effect_lines(self) -> list[str]:
        """Describe the factors, for a summary."""
        if self._absorbed is None:
            return []
        factors = self._absorbed.factors
        sizes = (f"{factors.names[j]} ({len(factors.keys[j][0]):,})" for j in factors.as_written)
        lines = [
            f"Absorbed levels: {', '.join(sizes)}, which use {factors.df:,} degrees of freedom"
        ]
        if factors.n_solved > 2:
            lines.append("  (with three or more factors that may be a few too many)")
        return lines

    def _dropped_lines(self) -> list[str]:
        factors = self._absorbed and self._absorbed.factors
        n_alone, n_at_edge = (factors.n_alone, factors.n_at_edge) if factors else (0, 0)
        counts = {
            "for missing values": self.n_dropped - n_alone - n_at_edge,
            "for being alone in an absorbed level": n_alone,
            "in absorbed levels whose responses are all at an edge, such as zero": n_at_edge,
        }
        return [
            f"  ({count:,} row{'s' * (count > 1)} dropped {why})"
            for why, count in counts.items()
            if count
        ]

    @property
    def _unseen_choices(self) -> tuple[Unseen, ...]:
        return ("raise", "nan", "zero") if self._absorbs else ("raise", "nan")

    @property
    def _id_columns(self) -> Collection[str]:
        argument = self._absorbed is not None and self._absorbed.factors.argument
        return () if isinstance(argument, bool) else argument

    def _recalled(self, absorb: Any) -> Any:
        """Return `absorb=` for other data: as given now, or else as in the fit."""
        argument = self._absorbed is not None and self._absorbed.factors.argument
        if absorb is not None and not argument:
            raise ValueError("absorb= is for a fit to (X, y) that was given absorb=.")
        if absorb is None and argument is True:
            raise ValueError("The fit was given absorb as vectors; pass absorb= for these rows.")
        return list(self._id_columns) or None if absorb is None else absorb

    def _meet(self, data: Data, unseen: Unseen, absorb: Any) -> Data:
        data.absorb = self._recalled(absorb)
        if (absorbed := self._absorbed) is None:
            return super()._meet(data, unseen, None)
        data = super()._meet(data, "raise" if unseen == "zero" else unseen, None)
        codes, known = absorbed.factors.codes_of(data.ids, data.source, unseen)
        absorbed.factors.warn_of_unconnected(codes)
        return data.prepared(Preparation(absorbed.factors, (codes, known), absorbed))

    @property
    def _own_preparation(self) -> Preparation:
        """What was done to the training rows."""
        absorbed = self._absorbed
        return Preparation(absorbed.factors if absorbed else None, None, absorbed)

    def with_data(
        self,
        data: TableLike,
        y: VectorLike | None = None,
        *,
        weights: VectorLike | None = None,
        offset: VectorLike | None = None,
        absorb: TableLike | None = None,
    ) -> Self:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any weights, offset or factors that were given as vectors.
        """
        given = self._reopened(data, y, weights, offset)
        given.absorb = self._recalled(absorb)
        if self._absorbs and given.source.n_rows != self._state.sample.n_rows:
            raise ValueError(OTHER_ROWS)  # more rows could pass for ones that were dropped
        return self._restored(given.prepared(self._own_preparation))
