"""What every fit shares: it is frozen, may have its rows, and meets new data by its design."""

from __future__ import annotations

from typing import Any, NoReturn

from fastreg.data.design import Design
from fastreg.data.parts import Floats
from fastreg.hints import Hinting
from fastreg.lazy import lazy
from fastreg.models.saveable import Saveable
from fastreg.models.training import Data, Options, Sample, Training
from fastreg.report.document import Document


class Fit(Hinting, Saveable):
    """Subclasses provide the four attributes below; `_training` is None without the rows."""

    _design: Design
    _options: Options
    _sample: Sample
    _training: Training | None

    @property
    def _shift(self) -> Floats | None:
        """The point about which the fit's passes take the columns, unless that is zero."""
        return None

    @property
    def _tuning_groups(self) -> Any:
        """The `groups=` of the folds that chose this fit, which validation must keep whole too."""
        return None

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A fit is immutable, so {name} cannot be set.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A fit is immutable, so {name} cannot be deleted.")

    def __copy__(self) -> Fit:
        return self

    def __deepcopy__(self, memo: Any) -> Fit:
        return self

    def _brief(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._brief())

    def _repr_html_(self) -> str:
        return self._brief()._repr_html_()

    @lazy
    def formula(self) -> str:
        """The model as text, for reading."""
        return str(self._design)

    @property
    def intercept(self) -> bool:
        """Whether the model has an intercept."""
        return self._design.intercept

    @property
    def names(self) -> tuple[str, ...]:
        """Column names, the intercept first."""
        return self._design.names

    @property
    def terms(self) -> tuple[str, ...]:
        """Term labels, without the intercept."""
        return self._design.terms

    @property
    def n_dropped(self) -> int:
        """The number of rows left out for missing values."""
        return self._sample.n_dropped

    def _rows_for(self, purpose: str) -> Training:
        if self._training is None:
            raise ValueError(
                f"This fit was saved without its rows, which {purpose} needs. "
                "Restore them with fit.with_data(...)."
            )
        self._training.rows.check_readable()
        return self._training

    def _new_data(self, new: Any, offset: Any, weights: Any = None) -> Data:
        options = self._options
        offset = options.recall("offset", offset)
        return Data(self._design.read(new), weights, offset, "drop", options.threads).about(
            self._shift
        )

    def _training_data(self, data: Any, y: Any, weights: Any, offset: Any) -> Data:
        options, source = self._options, self._design.read(data, y, training=True)
        weights, offset = options.recall("weights", weights), options.recall("offset", offset)
        return Data(source, weights, offset, options.missing, options.threads).about(self._shift)
