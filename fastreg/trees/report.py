"""A tree in words: its tests, its rules and its leaves' equations."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.core.canvas import DATA, GUIDE, MODEL, literal, new_figure
from fastreg.core.document import Table, number
from fastreg.data.parts import Floats, Integers
from fastreg.trees.features import Features
from fastreg.trees.structure import Equations, Tree, lighter_children

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEVELS_WIDTH = 40  # letters for the levels of a test or a term, except in a table of rules
_MOST_INDENTS = 30
_MOST_STEPS, _MOST_PREDICTORS = 12, 20
_WIDTH = 96
GAP_SHARE = 0.1  # how far rounding may move a threshold toward the nearest row
_SLOPE_SLACK = 2  # what rounding a slope may cost, beside the rounding of a response


class Condition(NamedTuple):
    """What is known of a feature in a node: its limits as text, or its possible levels."""

    lower: str = ""
    upper: str = ""
    levels: Integers | None = None


class Visit(NamedTuple):
    node: int
    test: str  # that leads to it from its parent
    known: Mapping[int, Condition]
    is_end: bool


def precise(value: float, tolerance: float, digits: int = 3) -> str:
    """Write a number with as few digits as bring it within `tolerance`."""
    digits = max(digits, len(f"{value:.0f}".lstrip("-")) if abs(value) < 1e16 else 0)
    while digits < 17 and abs(float(f"{value:.{digits}g}") - value) > tolerance:
        digits += 1
    return f"{value + 0.0:.{digits}g}"


class Wording:
    def __init__(
        self, tree: Tree, equations: Equations, features: Features, shares: Floats, response: str
    ) -> None:
        self.tree, self.shape, self.response = tree, tree.shape, response
        self._equations, self._features, self._shares = equations, features, shares
        self._leaves_before: Integers = np.cumsum(self.shape.right < 0) - (self.shape.right < 0)
        self._starts = self.shape.starts
        self._tolerance = math.sqrt(self.shape.risk[0] / self.shape.weight[0]) * tree.unit / 1000

    def value(self, response: float) -> str:
        """Write a response with enough digits to tell the leaves apart."""
        return precise(response, self._tolerance or abs(response) * 1e-12, 4)

    def mean(self, node: int) -> str:
        return self.value(self.shape.mean[node] * self.tree.unit)

    def n_leaves(self, node: int) -> int:
        stop = np.searchsorted(self._starts, self._starts[node] + self.shape.count[node])
        return int(stop - node + 1) // 2

    def _condition(self, feature: int, known: Condition, room: float = _LEVELS_WIDTH) -> str:
        name, labels = self._features.names[feature], self._features.levels[feature]
        if known.levels is None:
            if known.lower and known.upper:
                return f"{known.lower} <= {name} < {known.upper}"
            return f"{name} >= {known.lower}" if known.lower else f"{name} < {known.upper}"
        if len(known.levels) == 1:
            return f"{name} = {labels[known.levels[0]]}"
        shown: list[str] = []
        for level in known.levels:
            room -= len(label := str(labels[level])) + 2
            if shown and room < 0:
                break
            shown.append(label)
        if more := len(known.levels) - len(shown):
            shown.append(f"and {more:,} more")
        return f"{name} in {{{', '.join(shown)}}}"

    def _possible(self, feature: int, known: Condition) -> Integers:
        every = np.arange(len(self._features.levels[feature]))
        return every if known.levels is None else known.levels

    def _sides(self, node: int, known: Condition) -> list[tuple[Condition, Condition]]:
        """Return each child's own test, and what is then known of the feature."""
        tree, labels = self.tree, self._features.levels[self.shape.feature[node]]
        if not labels:
            limit = precise(tree.thresholds[node], GAP_SHARE * tree.gaps[node])
            return [
                (Condition(upper=limit), known._replace(upper=limit)),
                (Condition(lower=limit), known._replace(lower=limit)),
            ]
        possible = self._possible(self.shape.feature[node], known)
        listed = np.intersect1d(tree.levels[slice(*tree.spans[node])], possible, True)
        sides = [Condition(levels=listed), Condition(levels=np.setdiff1d(possible, listed, True))]
        lists_left = lighter_children(self.shape, np.array([node]))[0] == node + 1
        return [(side, side) for side in sides[:: 1 if lists_left else -1]]

    def _opened(self, max_leaves: int) -> set[int]:
        """Choose the splits to show, those with the most rows first."""
        shape, opened, waiting = self.shape, set[int](), [(0, 0)]
        while waiting and len(opened) + 1 < max_leaves:
            node = heapq.heappop(waiting)[1]
            if shape.right[node] >= 0:
                opened.add(node)
                for child in node + 1, int(shape.right[node]):
                    heapq.heappush(waiting, (-int(shape.count[child]), child))
        return opened

    def visits(self, max_leaves: int) -> Iterator[Visit]:
        """Walk the part of the tree that is shown, in preorder."""
        opened = self._opened(max_leaves)
        waiting = [Visit(0, "all", {}, 0 not in opened)]
        while waiting:
            node, _, known, is_end = visit = waiting.pop()
            yield visit
            if is_end:
                continue
            feature, children = int(self.shape.feature[node]), (node + 1, self.shape.right[node])
            sides = self._sides(node, known.get(feature, Condition()))
            for child, (own, whole) in list(zip(children, sides, strict=True))[::-1]:
                test = self._condition(feature, own)
                waiting.append(Visit(child, test, {**known, feature: whole}, child not in opened))

    def leaf_rules(self) -> list[str]:
        return [
            " and ".join(self._condition(*pair, math.inf) for pair in visit.known.items()) or "all"
            for visit in self.visits(len(self.shape.right))
            if visit.is_end
        ]

    def ending(self, node: int) -> str:
        """Name a leaf, or say how many a closed node has."""
        count = self.n_leaves(node)
        return f"leaf {self._leaves_before[node]}" if count == 1 else f"... {count:,} leaves"

    def outline(self, max_leaves: int) -> list[str | Table]:
        lines = []
        for node, test, _, is_end in self.visits(max_leaves):
            indent = "|  " * min(self.shape.depth[node], _MOST_INDENTS)
            ending = self.ending(node) if is_end else ""
            lines.append([indent + test, f"{self.shape.count[node]:,}", self.mean(node), ending])
        return [Table(["Rule", "Rows", f"Mean {self.response}", ""], lines, left=(0, 3))]

    def _number_term(self, feature: int, centre: float) -> str:
        name = self._features.names[feature]
        return f"({name} {'-+'[int(centre < 0)]} {precise(abs(centre), 0)})" if centre else name

    def addends(self, visit: Visit, by_importance: bool = False) -> list[str]:
        """Write a leaf's constant, and then each of its terms with its sign.

        An indicator is cut down to the levels that can reach the leaf, and may become a constant.
        """
        leaf, terms = int(self._leaves_before[visit.node]), self._equations.terms
        constant, coef = self._equations.constants[leaf], self._equations.coef[leaf]
        slopes: defaultdict[tuple[int, Any], float] = defaultdict(float)
        sizes, used = {}, np.flatnonzero(coef)
        if by_importance:
            used = used[np.argsort(-self._shares[terms.features[used]], kind="stable")]
        for term in used:
            feature, start = int(terms.features[term]), terms.starts[term]
            if start < 0:
                slopes[feature, terms.centres[term]] = coef[term]
                sizes[feature] = float(self._equations.sizes[term])
                continue
            possible = self._possible(feature, visit.known.get(feature, Condition()))
            marked = possible[terms.indicators[start + possible] > 0]
            if len(marked) == len(possible):
                constant += coef[term]
            elif len(marked):
                slopes[feature, tuple(marked.tolist())] += coef[term]
        result = [self.value(constant)]
        for (feature, detail), slope in slopes.items():
            if isinstance(detail, tuple):
                label = f"[{self._condition(feature, Condition(levels=np.array(detail)))}]"
            else:
                label = self._number_term(feature, detail)
            # A predictor far from zero magnifies the rounding of its slope.
            written = precise(abs(slope), _SLOPE_SLACK * self._tolerance / sizes.get(feature, 1), 4)
            result.append(f"{'-+'[int(slope > 0)]} {written} {label}")
        return result

    def equations(self, max_leaves: int, with_limits: bool) -> list[str | Table]:
        lines: list[str | Table] = []
        for visit in self.visits(max_leaves):
            if self.shape.right[visit.node] >= 0:
                continue
            leaf = int(self._leaves_before[visit.node])
            addends, limits = self.addends(visit), self._equations.limits[leaf]
            if with_limits and len(addends) > 1 and np.isfinite(limits).all():
                addends.append("(kept from {} to {})".format(*map(self.value, limits)))
            line = f"Leaf {leaf}: {self.response} ="
            for addend in addends:
                if len(line) + len(addend) >= _WIDTH:
                    lines.append(line)
                    line = "   "
                line += " " + addend
            lines.append(line)
        return lines


def importance_section(names: Sequence[str], shares: Floats) -> list[str | Table]:
    used = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    lines = [[names[j], f"{shares[j]:.1%}"] for j in used[:_MOST_PREDICTORS]]
    more = [f"... and {len(used) - len(lines):,} more"] * (len(used) > len(lines))
    return [Table(["Predictor", "Importance"], lines), *more] if lines else []


def cp_section(columns: Mapping[str, Any], n_leaves: int) -> list[str | Table]:
    """Show the steps of pruning around the one that has `n_leaves`."""
    sizes = columns["n_leaves"]
    place = int(np.searchsorted(sizes, n_leaves))
    stop = min(max(place + _MOST_STEPS // 2, _MOST_STEPS), len(sizes))
    lines = [
        [f"{v[i]:,}" if v is sizes else number(v[i]) for v in columns.values()]
        + ["<" * int(sizes[i] == n_leaves)]
        for i in range(max(stop - _MOST_STEPS, 0), stop)
    ]
    more = [f"... of {len(sizes):,} steps; cp_table has them all"] * (len(sizes) > len(lines))
    return [Table([*columns, ""], lines, left=()), *more]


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
