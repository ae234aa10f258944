"""M5 model trees (Quinlan 1992; Wang and Witten 1997): linear models in a grown tree's nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import NO_FLOATS
from fastreg.kernels.ols.orthogonalise import Cholesky
from fastreg.kernels.ols.qr_update import Search
from fastreg.kernels.trees import equations as kernels
from fastreg.kernels.trees.equations import EXTRA_ROWS, PLENTY_OF_ROWS, Bench, Models, Nodes
from fastreg.kernels.trees.grow import Rules
from fastreg.kernels.trees.routing import Terms
from fastreg.kernels.trees.scanning import RISK, WEIGHT
from fastreg.passes.threads import run_in_order
from fastreg.trees.growing import Grown, for_each, grow, root_of, threads_for
from fastreg.trees.sample import TreeSample, check_memory, power_of_two
from fastreg.trees.structure import Equations, Shape, Tree

_LEAST_SPREAD = 0.05  # of the root's standard deviation, below which a node is not split
_MOST_GROUPS = 32  # of a factor's levels, in the equations
_MOST_CHANCE = 0.8  # see `_group_levels`
_LEVEL_SIZE = 0.1  # the parameters that a level which is all chance adds to a split
_FAR = 100  # how many spreads from zero a number may lie before it is centred
_MOST_LOST = 1e-6  # of the response's standard deviation, when a slope takes the data's units
_SAMPLED_ROWS = 1000
_WORK_PER_CALL = 2e7  # products, between which Ctrl-C is heard
_SUBTREES = 16
_ROWS_PER_TASK = 2**15


class ModelTree(NamedTuple):
    tree: Tree
    equations: Equations
    credit: Floats  # the sum of squares that each feature explains


def fit_model_tree(
    sample: TreeSample, rules: Rules, prunes: bool, smooths: bool, extrapolation: float
) -> ModelTree:
    """Grow a tree, fit and prune its nodes' models from the leaves up, and smooth them.

    A leaf predicts within the range of its responses and fitted values, widened on each side by
    `extrapolation` times that range or the response's standard deviation, whichever is greater.
    """
    root = root_of(sample)
    variance = root[RISK] / root[WEIGHT]
    rules = rules._replace(least_variance=_LEAST_SPREAD**2 * variance, doubts_levels=True)
    grown = grow(sample, root, rules)
    terms, scales, nodes = _lay_out(sample, grown, prunes)
    models = _fit_nodes(nodes, grown.shape, threads_for(sample))
    grown, kept = grown.pruned(~models.is_leaf)
    shape, coef = grown.shape, models.coef[kept]
    if smooths:
        above = np.zeros((len(coef), coef.shape[1] + 1))
        above[:, -1] = 1.0
        kernels.smooth(shape.right, shape.count, coef, above)
    coef = coef[shape.leaves]
    ranges, credit = _survey(nodes, shape, coef, sample)
    widths = np.maximum(ranges[:, 1] - ranges[:, 0], np.sqrt(variance) or 1.0)
    with np.errstate(over="ignore"):
        limits = ranges + extrapolation * np.outer(widths, [-1, 1])
        table = np.column_stack([limits, coef[:, -1], coef[:, :-1] * scales])
        table[:, :3] += shape.mean[0]
        table *= sample.unit
        lost = np.abs(table[:, 3:] / sample.unit / scales - coef[:, :-1]).max(initial=0)
    if not np.isfinite(table[:, 2]).all() or not lost <= _MOST_LOST * np.sqrt(variance):
        raise ValueError(
            "The response is too large or too small beside a predictor for a slope. Rescale them."
        )
    used = table[:, 3:].any(axis=0)
    terms = Terms(terms.features[used], terms.centres[used], terms.starts[used], terms.indicators)
    table = np.ascontiguousarray(table[:, np.append([True] * 3, used)])
    return ModelTree(grown.finished(sample), Equations(terms, table, 1 / scales[used]), credit)


def _centre_of(values: Floats) -> float:
    """Return zero, or a round number among values that lie far from zero, such as times."""
    some = np.sort(values[:: len(values) // _SAMPLED_ROWS + 1])
    low, middle, high = (float(some[len(some) * k // 8]) for k in (1, 4, 7))
    if low == high:  # nearly all are the same
        low, high = float(values.min()), float(values.max())
    if not 0 < high - low < abs(middle) / _FAR:
        return 0.0
    return round(middle, -int(np.floor(np.log10(high - low))))


def _group_levels(
    sample: TreeSample, root: Shape, codes: Floats, n_levels: int, is_ordered: bool
) -> tuple[Floats, float]:
    """Order the levels, by mean response if they have no order, and mark those above a few cuts.

    Also return the share of the variation between levels that chance alone would give.
    """
    levels, response = codes.astype(np.int64), sample.of_used(sample.response) - root.mean[0]
    weights = sample.of_used(sample.weights) if len(sample.weights) else np.ones(len(levels))
    totals = np.bincount(levels, weights, n_levels)
    means = np.bincount(levels, weights * response, n_levels) / np.where(totals, totals, 1.0)
    order = np.arange(n_levels) if is_ordered else np.argsort(means, kind="stable")
    n_seen = int(np.count_nonzero(totals))
    between = (totals * means**2).sum()
    expected = (root.risk[0] - between) / max(len(levels) - n_seen, 1) * (n_seen - 1)
    chance = float(expected / between) if 0 <= expected < between and n_seen < len(levels) else 1.0
    ranks = np.empty(n_levels, np.int64)
    ranks[order] = np.cumsum(totals[order] > 0) - 1  # an unseen level joins one of average mean
    n_groups = min(n_seen, _MOST_GROUPS)
    if n_seen > _MOST_GROUPS and chance > _MOST_CHANCE and not is_ordered:
        n_groups = 1  # the order would be mostly noise
    return (ranks * n_groups // n_seen >= np.arange(1, n_groups)[:, None]).astype(float), chance


def _lay_out(sample: TreeSample, grown: Grown, prunes: bool) -> tuple[Terms, Floats, Nodes]:
    """Choose the terms and their scales, and copy the rows in the order of the leaves."""
    columns, shape, features = sample.read(), grown.shape, sample.features
    offered = np.arange(len(features))
    if sample.size < PLENTY_OF_ROWS * (len(features) + 1):  # no node will use the others
        offered = np.unique(shape.feature[shape.splits])
    described, indicators, size = [], [NO_FLOATS], 0
    chances = np.zeros(len(features) + 1)
    for feature in offered.tolist():
        values = sample.of_used(columns[feature])
        if n_levels := len(features.levels[feature]):
            groups, chances[feature] = _group_levels(
                sample, shape, values, n_levels, feature in features.ordered
            )
            for marks in groups:
                described.append((feature, 0.0, size, 1.0))
                indicators.append(marks)
                size += n_levels
        else:
            centre = _centre_of(values)
            unit = power_of_two(max(values.max() - centre, centre - values.min(), 1e-300))
            described.append((feature, centre, -1, 1 / unit))
    owners, centres, starts, scales = np.array(described, float).reshape(-1, 4).T.copy()
    terms = Terms(owners.astype(np.int64), centres, starts.astype(np.int64), np.hstack(indicators))
    width, threads = len(scales) + 1, threads_for(sample)
    n_squares = (shape.depth.max() + 5) * threads + 2 * _SUBTREES
    check_memory(
        columns.nbytes + 8.0 * width * (sample.size + len(shape.right) + n_squares * width),
        f"A model tree of {sample.size:,} rows and {width - 1:,} terms",
        "Use fewer predictors, or a smaller max_depth.",
    )
    rows, places = np.empty((sample.size, width)), np.full(sample.rows.n_rows, -1)
    places[grown.order] = np.arange(sample.size)
    rows[:, -1] = sample.response[grown.order] - shape.mean[0]

    def place(first: int) -> None:
        own = places[first : first + _ROWS_PER_TASK]
        kernels.place_terms(columns, terms, scales, own, first, rows)

    for_each(range(0, len(places), _ROWS_PER_TASK), place, threads)
    weights = sample.weights[grown.order] if len(sample.weights) else NO_FLOATS
    variances = rows[:: len(rows) // (10 * _SAMPLED_ROWS) + 1, :-1].var(axis=0)
    # Choosing among many levels fits more noise than choosing one threshold does.
    n_levels = np.minimum(np.append(features.n_levels, 0)[shape.feature], shape.count)
    sizes = 1 + _LEVEL_SIZE * chances[shape.feature] * np.maximum(n_levels - 2, 0)
    links = shape.right, shape.feature, shape.starts, shape.count, shape.weight, sizes
    return terms, scales, Nodes(*links, rows, weights, terms.features, variances, prunes)


def _new_bench(width: int) -> Bench:
    lower, basis, columns, duals = np.zeros((4, width, width))
    growth, peaks, mirror, sum_sq, tolerance = np.zeros((5, width))
    active, place, rank, candidates, members = np.zeros((5, width), np.int64)
    search = Search(lower, NO_FLOATS, columns, duals, peaks, active, place, rank, mirror)
    return Bench(Cholesky(lower, basis, growth), search, candidates, members, sum_sq, tolerance)


def _fit_nodes(nodes: Nodes, shape: Shape, threads: int) -> Models:
    """Fit some subtrees on separate threads, and then the nodes above them."""
    size, width = len(shape.right), nodes.rows.shape[1]
    height, per_call = width + EXTRA_ROWS, int(_WORK_PER_CALL / width**2) + 1
    models = Models(np.zeros((size, width)), np.empty(size), np.empty(size), np.empty(size, bool))
    summaries: list[Floats] = []

    def calls(numbers: Integers, places: Integers) -> list[Integers]:
        steps = np.stack([numbers, places], axis=1)[::-1].copy()
        return [steps[first : first + per_call] for first in range(0, len(steps), per_call)]

    def work(task: Iterator[Integers], ready: Floats = np.zeros((0, width))) -> Floats:  # noqa: B008
        stack, top = np.empty(((shape.depth.max() + 2) * height, width)), 0
        bench = _new_bench(width)
        for steps in task:
            top = kernels.fit_nodes(nodes, steps, ready, stack, top, bench, models)
        return stack[:height].copy()

    is_large = shape.count > shape.count[0] / (_SUBTREES / 2)
    is_above = shape.survivors(is_large) if threads > 1 else np.ones(size, bool)
    firsts = np.flatnonzero(is_above[:-1] & ~is_above[1:])
    firsts = np.sort(firsts[np.argsort(-shape.count[firsts])[: 2 * _SUBTREES]])
    stops = np.searchsorted(nodes.start, nodes.start[firsts] + nodes.n_rows[firsts])
    places, is_left, tasks = np.full(size, -1), np.ones(size, bool), []
    for place, (first, stop) in enumerate(zip(firsts, stops, strict=True)):
        tasks.append(calls(np.arange(first, stop), np.full(stop - first, -1)))
        places[first], is_left[first + 1 : stop] = place, False
    run_in_order(tasks, work, summaries.append, threads)
    ready = np.reshape(summaries, (-1, width))
    work(iter(calls(np.flatnonzero(is_left), places[is_left])), ready)
    return models


def _survey(nodes: Nodes, shape: Shape, coef: Floats, sample: TreeSample) -> tuple[Floats, Floats]:
    """Return each leaf's range of responses and fitted values, and each feature's credit."""
    starts, width = shape.starts[shape.leaves], len(sample.features)
    spans = np.stack([starts, starts + shape.count[shape.leaves]], axis=1)
    ranges = np.tile([np.inf, -np.inf], (len(starts), 1))
    edges = np.flatnonzero(np.diff(starts // _ROWS_PER_TASK, prepend=-1)).tolist()

    def survey(part: slice) -> Floats:
        work, credit = np.empty((3, width + 1)), np.zeros(width)
        kernels.survey_leaves(nodes, spans[part], coef[part], work, ranges[part], credit)
        return credit

    parts = list(map(slice, edges, [*edges[1:], None]))
    return ranges, np.sum(for_each(parts, survey, threads_for(sample)), axis=0)
