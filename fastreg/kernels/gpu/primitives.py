"""The few operations that are not plain Python on a GPU, and their twins for the simulator.

Device functions here and elsewhere take the thread's number as an argument and leave barriers to
the kernel, so that in the simulator they are ordinary functions.
"""

import functools
import struct
from collections.abc import Callable
from fractions import Fraction
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir
from numba import cuda

Function = TypeVar("Function", bound=Callable[..., Any])

SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
WARP, THREADS = 32, 256
WARPS = THREADS // WARP


def device(function: Function) -> Function:
    """Make a function callable from kernels."""
    return function if SIMULATED else cuda.jit(device=True, forceinline=True)(function)


class Launchable(NamedTuple):
    """A kernel for blocks of THREADS, of which `resident` should fit on a processor at once."""

    function: Callable[..., None]
    resident: int
    shared_bytes: int  # beyond its arrays of fixed size, which are limited to 48 kB
    variant: Any  # all that the function was made from, whose repr names it in the cache


def launchable(
    resident: int = 2, shared_bytes: int = 0, variant: Any = None
) -> Callable[[Callable[..., None]], Launchable]:
    return lambda function: Launchable(function, resident, shared_bytes, variant)


if SIMULATED:

    def bits_of(value: float) -> int:
        return int(struct.unpack("q", struct.pack("d", value))[0])

    def two_product(a: float, b: float) -> tuple[float, float]:
        product = a * b
        if not np.isfinite(product):
            return product, np.nan
        return product, float(Fraction(a) * Fraction(b) - Fraction(product))

    def wrapped(number: int) -> int:
        return (number + 2**63) % 2**64 - 2**63

    index = afresh = int
else:
    import_module("numba.cuda.extending")

    @device
    def bits_of(value: float) -> int:
        return cuda.libdevice.double_as_longlong(value)

    @device
    def two_product(a: float, b: float) -> tuple[float, float]:
        """Return the rounded product, which the compiler may not fuse into a sum, and its error."""
        product = cuda.libdevice.dmul_rn(a, b)
        return product, cuda.fma(a, b, -product)

    @device
    def wrapped(number: int) -> int:
        """Return the number as 64 bits hold it."""
        return number

    @cuda.extending.intrinsic  # type: ignore[untyped-decorator]
    def afresh(_: Any, thread: Any) -> Any:
        """Return a thread's number, but stop the compiler from computing ahead with it.

        It would move every address that follows from it out of the loop, and run out of registers.
        """

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            word = ir.IntType(32)
            same = builder.asm(
                ir.FunctionType(word, [word]), "mov.u32 $0, $1;", "=r,r", values, True
            )
            return builder.zext(builder.and_(same, word(THREADS - 1)), ir.IntType(64))

        return cuda.types.int64(cuda.types.int32), generate

    # Unsigned, which spares each access a check for a negative index.
    index = cuda.types.uint64


def _background_copy(_: Any, target: Any, at: Any, source: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = (
            context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 2)
        )
        to, of = (
            builder.gep(array.data, [values[i]]) for array, i in zip(arrays, (1, 3), strict=True)
        )
        text = (
            "{ .reg .u64 to; cvta.to.shared.u64 to, $0; "
            f"cp.async.ca.shared.global [to], [$1], {target.dtype.bitwidth // 8}; }}"
        )
        kind = ir.FunctionType(ir.VoidType(), [to.type, of.type])
        builder.asm(kind, text, "l,l,~{memory}", [to, of], side_effect=True)
        return context.get_dummy_value()

    return cuda.types.none(target, cuda.types.int64, source, cuda.types.int64), generate


def _wait_for_copies(_: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "cp.async.wait_all;", "~{memory}", [], True)
        return context.get_dummy_value()

    return cuda.types.none(), generate


@functools.cache
def copiers(in_background: bool) -> tuple[Any, Any]:
    """Return `copy(target, at, source, start)`, for one value into shared memory, and `wait()`.

    GPUs of compute capability 8 and up can copy 4 or 8 bytes in the background, with no register.
    """
    if in_background:
        return cuda.extending.intrinsic(_background_copy), cuda.extending.intrinsic(
            _wait_for_copies
        )

    def copy(target: Any, at: int, source: Any, start: int) -> None:
        target[index(at)] = source[index(start)]

    return device(copy), device(lambda: None)


def _tensor_core_step(capability: int) -> Any:
    """Return a device function that adds a 16 by 4 times a 4 by 8 matrix, held across a warp."""
    shape = "mma.sync.aligned.{}.row.col.f64.f64.f64.f64 "
    text = shape.format("m16n8k4") + "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10};"
    if capability < 9:
        half = shape.format("m8n8k4")
        text = half + "{$0,$1}, {$4}, {$6}, {$7,$8}; " + half + "{$2,$3}, {$5}, {$6}, {$9,$10};"
    double, float64 = ir.DoubleType(), cuda.types.float64
    result = cuda.types.UniTuple(float64, 4)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        operands = [builder.extract_value(values[0], i) for i in range(2)] + [values[1]]
        operands += [builder.extract_value(values[2], i) for i in range(4)]
        kind = ir.FunctionType(ir.LiteralStructType([double] * 4), [double] * 7)
        registers = ",".join(["=d"] * 4 + ["d"] * 3 + list("0123"))
        sums = builder.asm(kind, text, registers, operands, side_effect=True)
        return context.make_tuple(
            builder, result, [builder.extract_value(sums, i) for i in range(4)]
        )

    def write(_: Any, left: Any, right: Any, sums: Any) -> Any:
        return result(left, right, sums), generate

    return cuda.extending.intrinsic(write)


@functools.cache
def matrix_steps(capability: int) -> tuple[Any, Any, Any]:
    """Return `left`, `right` and `step`, by which a warp multiplies matrices four terms at a time.

    `left(array, start, along, across, lane)` reads 16 by 4 values, where `across` is the stride
    between the 16 and `along` that between the terms. `right` reads 8 by 4 likewise, each term
    times its entry of `scales`. `step(left, right, sums, at)` adds their product to
    `sums[at : at + 4]`, which for a lane are rows lane // 4 and 8 more, columns 2 * (lane % 4) and
    the next. GPUs of compute capability 8 and up do this on tensor cores.
    """
    if capability >= 8:
        multiply = _tensor_core_step(capability)

        def left(array: Any, start: int, along: int, across: int, lane: int) -> Any:
            at = start + (lane >> 2) * across + (lane & 3) * along
            return array[index(at)], array[index(at + 8 * across)]

        def right(array: Any, start: int, along: int, across: int, lane: int, scales: Any) -> Any:
            value = array[index(start + (lane >> 2) * across + (lane & 3) * along)]
            return value if scales is None else value * scales[0][index(scales[1] + (lane & 3))]

        def step(a: Any, b: Any, sums: Any, at: int) -> None:
            before = sums[at], sums[at + 1], sums[at + 2], sums[at + 3]
            sums[at], sums[at + 1], sums[at + 2], sums[at + 3] = multiply(a, b, before)

    else:

        def left(array: Any, start: int, along: int, across: int, lane: int) -> Any:
            return array, start + (lane >> 2) * across, along, 8 * across

        def right(array: Any, start: int, along: int, across: int, lane: int, scales: Any) -> Any:
            return array, start + 2 * (lane & 3) * across, along, across, scales

        @device
        def scale_of(scales: Any, term: int) -> float:
            return 1.0 if scales is None else scales[0][scales[1] + term]

        def step(a: Any, b: Any, sums: Any, at: int) -> None:
            for term in range(4):
                for i in range(2):
                    scaled = a[0][a[1] + term * a[2] + i * a[3]] * scale_of(b[4], term)
                    for j in range(2):
                        sums[at + 2 * i + j] += scaled * b[0][b[1] + term * b[2] + j * b[3]]

    return device(left), device(right), device(step)
