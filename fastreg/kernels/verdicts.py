"""Judging the columns of a factorisation that was made elsewhere."""

from fastreg.kernels.factor import Factor, orthogonalise
from fastreg.kernels.jit import ReadVector, kernel


@kernel
def judge_columns(factor: Factor, sum_sq: ReadVector, tolerance: ReadVector) -> None:
    """Fill in `loss`, and zero the diagonal of each column that is aliased or unresolved."""
    for j in range(len(sum_sq)):
        factor.lower[j, j] *= factor.lower[j, j]
        orthogonalise(factor, sum_sq, tolerance, j, j + 1)
