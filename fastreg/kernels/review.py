"""Sums over a whole path at once: which columns want to enter, and leave-one-out errors."""

from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, reduction


@reduction
def count_violations(
    scores: ReadMatrix, reach: ReadVector, levels: ReadVector, positive: bool, counts: Vector
) -> None:
    """Count, for each line, the scores that times their column's reach exceed the line's level."""
    for k in range(len(scores)):
        count, level = 0.0, levels[k]
        for j in range(len(reach)):
            size = scores[k, j] if positive else abs(scores[k, j])
            count += 1.0 if size * reach[j] > level else 0.0
        counts[k] = count


@reduction
def ridge_sums(
    lines: ReadMatrix, shares: ReadVector, spectrum: ReadMatrix, lambdas: ReadVector, out: Matrix
) -> None:
    """For each line t and λ, add up t * effect / d, and then t * t / d.

    `spectrum` holds the effects, and the base and slope of d = base + λ * share * slope.
    """
    for i in range(len(lines)):
        for k in range(len(lambdas)):
            linear, square, lam = 0.0, 0.0, lambdas[k] * shares[i]
            for j in range(lines.shape[1]):
                ratio = lines[i, j] / (spectrum[1, j] + lam * spectrum[2, j])
                linear += ratio * spectrum[0, j]
                square += ratio * lines[i, j]
            out[i, k], out[len(lines) + i, k] = linear, square
