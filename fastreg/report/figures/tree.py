"""A tree as a diagram: the root on the left, and a line for each leaf."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastreg.report.figures.canvas import DATA, GUIDE, MODEL, literal, new_figure
from fastreg.report.trees import Visit, Wording

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Places are in inches, so that the figure can be made as large as its text.
_FONT_SIZE, _LETTER, _LINE, _MARGIN = 8.5, 0.074, 0.42, 0.25
_LONGEST_TEST, _LONGEST_EQUATION = 34, 72
_MOST_ENDS = 400


def tree_figure(wordings: Sequence[Wording], max_leaves: int) -> Figure:
    """Draw the trees one below the other."""
    walks = [list(words.visits(max_leaves)) for words in wordings]
    if (n_ends := sum(visit.is_end for walk in walks for visit in walk)) > _MOST_ENDS:
        raise ValueError(
            f"A figure has room for {_MOST_ENDS} leaves, not {n_ends:,}; pass a smaller max_leaves."
        )
    figure, (axes,) = new_figure()
    width = height = 0.0
    for words, walk in zip(wordings, walks, strict=True):
        _write(axes, 0, height + _LINE / 2, literal(words.response), weight="bold", size=10)
        reach, height = _draw(axes, words, walk, height + _LINE)
        width = max(width, reach)
    figure.set_layout_engine("none")
    figure.set_size_inches(width + 2 * _MARGIN, height + _MARGIN)
    axes.set(xlim=(-_MARGIN, width + _MARGIN), ylim=(height + _MARGIN, 0), position=(0, 0, 1, 1))
    axes.set_axis_off()
    return figure


def _write(axes: Any, x: float, y: float, text: str, **style: Any) -> None:
    axes.text(x, y, text, **{"size": _FONT_SIZE, "va": "center"} | style)


def _draw(axes: Any, words: Wording, walk: Sequence[Visit], top: float) -> tuple[float, float]:
    """Draw one tree, and return how far right and how far down it reaches."""
    shape, tests = words.shape, {visit.node: visit.test for visit in walk}
    starts, stops, heights = {0: 0.0}, {0: 0.5}, {}
    for node, _, _, is_end in walk:
        if is_end:
            heights[node], top = top + _LINE / 2, top + _LINE
            continue
        children = node + 1, shape.right[node]
        letters = min(max(len(tests[child]) for child in children), _LONGEST_TEST)
        for child in children:
            starts[child], stops[child] = stops[node], stops[node] + _LETTER * letters + _MARGIN
    edge, longest = max(stops.values()), 0
    for visit in reversed(walk):
        node, test, _, is_end = visit
        if not is_end:
            heights[node] = (heights[node + 1] + heights[shape.right[node]]) / 2
        y, share = heights[node], shape.count[node] / shape.count[0]
        style = {"color": DATA, "linewidth": 0.7 + 4 * share, "solid_capstyle": "round"}
        axes.plot([starts[node], edge if is_end else stops[node]], [y, y], **style)
        _write(axes, starts[node] + 0.09, y - 0.1, literal(test, _LONGEST_TEST))
        if is_end:
            longest = max(longest, _label_end(axes, words, visit, edge + 0.1, y))
            continue
        for child in node + 1, shape.right[node]:
            style["linewidth"] = 0.7 + 4 * shape.count[child] / shape.count[0]
            axes.plot([stops[node]] * 2, [y, heights[child]], **style)
    return edge + 0.1 + _LETTER * longest, top


def _label_end(axes: Any, words: Wording, visit: Visit, x: float, y: float) -> int:
    """Write what an end predicts and how many rows it has, and return the longer text's length."""
    node, prediction = visit.node, f"mean {words.mean(visit.node)}"
    if words.shape.right[node] < 0:
        prediction, *others = words.addends(visit, by_importance=True)
        while others and len(prediction) + len(others[0]) < _LONGEST_EQUATION:
            prediction += " " + others.pop(0)
        prediction += f" + {len(others):,} more" * bool(others)
    detail = f"{words.ending(node).removeprefix('... ')}, {words.shape.count[node]:,} rows"
    _write(axes, x, y - 0.07, literal(prediction, 2 * _LONGEST_EQUATION), color=MODEL)
    _write(axes, x, y + 0.08, detail, color=GUIDE, size=_FONT_SIZE - 1)
    return max(len(prediction), len(detail))
