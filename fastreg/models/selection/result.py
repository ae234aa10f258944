"""What the results of selection and validation share."""

from __future__ import annotations

from fastreg.report.document import Document


class Printed:
    """An immutable result that shows its summary in a terminal and in a notebook."""

    def __copy__(self) -> Printed:
        return self

    def __deepcopy__(self, memo: object) -> Printed:
        return self

    def summary(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
