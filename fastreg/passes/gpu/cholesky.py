"""cuSOLVER's Cholesky factorisation, for a summary so wide that the host would take longest."""

from typing import Any

import cupy
import cupyx
from cupyx.scipy.linalg import solve_triangular

from fastreg.data.device import on_callers_stream
from fastreg.data.parts import Floats
from fastreg.passes.gpu.launch import matrix_to_host


def cholesky(products: Floats, device: Any) -> tuple[Floats, Floats]:
    """Return the factor, and its inverse scaled to a unit diagonal. Failure leaves NaN."""
    with on_callers_stream(device), cupyx.errstate(linalg="ignore"):
        lower = cupy.linalg.cholesky(cupy.asarray(products))
        basis = (
            solve_triangular(lower, cupy.eye(len(lower)), lower=True) * lower.diagonal()[:, None]
        )
        return matrix_to_host(lower), matrix_to_host(basis)
