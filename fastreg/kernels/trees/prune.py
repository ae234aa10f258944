"""Cost-complexity pruning (Breiman et al. 1984).

Nodes are in preorder, so a node's left child is the next one.
"""

from __future__ import annotations

from fastreg.kernels.jit import IntMatrix, Matrix, ReadIntVector, ReadVector, Vector, inner, kernel


@inner
def _merged(first: int, second: int, keys: ReadVector, heaps: IntMatrix) -> int:
    """Merge two skew heaps that have their greatest key on top. An empty heap is -1."""
    top = tail = -1
    while first >= 0 or second >= 0:
        if first < 0 or (second >= 0 and keys[second] > keys[first]):
            first, second = second, first
        if tail < 0:
            top = first
        else:
            heaps[tail, 0] = first
        if second < 0:
            break
        tail, first = first, heaps[first, 1]
        heaps[tail, 1] = heaps[tail, 0]
    return top


@kernel
def weakest_links(
    right: ReadIntVector, falls: Vector, counts: Vector, heaps: IntMatrix, out: Vector
) -> None:
    """Write the price α of a leaf at which each split is pruned, to minimise risk + α·leaves.

    α is the fall in risk over the number of splits, for a split together with those below it whose
    own α is greater. It is then capped by its parent's. `falls` comes as each split's own fall in
    risk, `counts` as ones and `heaps`, which is (nodes, 2), as -1.
    """
    for node in range(len(right) - 1, -1, -1):
        if right[node] < 0:
            continue
        left, other = node + 1, right[node]
        below = _merged(
            left if right[left] >= 0 else -1, other if right[other] >= 0 else -1, out, heaps
        )
        while below >= 0 and out[below] * counts[node] > falls[node]:
            falls[node] += falls[below]
            counts[node] += counts[below]
            below = _merged(heaps[below, 0], heaps[below, 1], out, heaps)
        out[node], heaps[node, 0] = falls[node] / counts[node], below
    for node in range(len(right)):
        if right[node] >= 0:
            out[node + 1] = min(out[node + 1], out[node])
            out[right[node]] = min(out[right[node]], out[node])


@kernel
def add_losses(
    nodes: ReadIntVector,
    response: ReadVector,
    weights: ReadVector,
    parents: ReadIntVector,
    means: ReadVector,
    out: Matrix,
) -> None:
    """Add e = w(y − a node's mean)² and e² to the (nodes, 2) `out`, from each row's leaf up."""
    for i in range(len(nodes)):
        node = nodes[i]
        while node >= 0:
            error = weights[i] * (response[i] - means[node]) ** 2
            out[node, 0] += error
            out[node, 1] += error * error
            node = parents[node]
