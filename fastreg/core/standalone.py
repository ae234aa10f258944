"""A matplotlib figure that needs no pyplot. Only `canvas` imports this, and only when it must."""

import io

from matplotlib.figure import Figure


class StandaloneFigure(Figure):
    """It shows itself in a notebook, and is freed like any other object."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()

    def show(self, warn: bool = True) -> None:
        """Open the figure in a window, as `pyplot.show` does."""
        from matplotlib import pyplot

        if self.canvas.manager is None:
            # Older versions of pyplot adopt no figure, but do call any factory.
            pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()
