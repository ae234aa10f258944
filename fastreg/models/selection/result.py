"""What the results of selection and validation share."""

from __future__ import annotations

from fastreg.report.document import Document


class Printed:
    """Shows its summary in a terminal and in a notebook."""

    def summary(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
