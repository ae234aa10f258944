"""What every figure starts from: a grid of axes in one style, and labels that stay text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastreg.core.document import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DATA, MODEL, GUIDE = "#2b6a9e", "#d1495b", "#7a7a7a"  # colours of rows, fitted curves and limits
_LONGEST_LABEL = 48


def new_figure(
    n_rows: int = 1, n_columns: int = 1, size: tuple[float, float] = (6.4, 4.4)
) -> tuple[Figure, list[Any]]:
    """Return a figure of this size in inches, and its axes row by row. Pyplot is not involved."""
    try:
        from fastreg.core.standalone import StandaloneFigure
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "matplotlib":
            raise
        raise ImportError(
            "Figures need matplotlib, which fastreg's `plot` extra provides: pip install matplotlib"
        ) from error
    figure = StandaloneFigure(figsize=size, layout="constrained")
    panels = list(figure.subplots(n_rows, n_columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def literal(text: object, longest: int = _LONGEST_LABEL) -> str:
    """Return a user's text in the form that matplotlib draws as it stands, cut to `longest`."""
    from matplotlib import rcParams

    shown = printable(str(text))
    if len(shown) > longest:
        shown = shown[: longest - 1] + "\N{HORIZONTAL ELLIPSIS}"
    if rcParams["text.usetex"]:
        return "".join(rf"\symbol{{{ord(c)}}}" if c in "#$%&\\^_{}~" else c for c in shown)
    if shown.startswith("_"):  # a legend would leave it out
        shown = "\N{ZERO WIDTH SPACE}" + shown
    return shown.replace("$", r"\$") if rcParams["text.parse_math"] else shown
