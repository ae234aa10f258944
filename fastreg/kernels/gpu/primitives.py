"""The few operations that are not plain Python on a GPU, and their twins for the simulator.

Device functions here and elsewhere take the thread's number as an argument and leave barriers to
the kernel, so that in the simulator they are ordinary functions.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir
from numba import cuda
from numpy.typing import NDArray

from fastreg.kernels import internals

Function = TypeVar("Function", bound=Callable[..., Any])
DeviceArray = NDArray[Any]  # as a kernel sees one; in the simulator it is NumPy's

SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
WARP, THREADS = 32, 256
WARPS = THREADS // WARP
_SHARED = 3  # the address space


def device(function: Function) -> Function:
    """Make a function callable from kernels."""
    return function if SIMULATED else cuda.jit(device=True, forceinline=True)(function)


class Launchable(NamedTuple):
    """A kernel for blocks of THREADS, of which `resident` should fit on a processor at once."""

    function: Callable[..., None]
    resident: int
    shared_bytes: int  # beyond its arrays of fixed size, which are limited to 48 kB
    variant: object  # all that the function was made from, whose repr names it in the cache


def launchable(
    resident: int = 2, shared_bytes: int = 0, variant: object = None
) -> Callable[[Callable[..., None]], Launchable]:
    return lambda function: Launchable(function, resident, shared_bytes, variant)


def _address(
    context: internals.Context,
    builder: ir.IRBuilder,
    kind: Any,
    matrix: ir.Value,
    *places: ir.Value,
) -> ir.Value:
    array = internals.unpack_array(context, builder, kind, matrix)
    address = builder.bitcast(array.data, ir.IntType(8).as_pointer())
    for axis, place in enumerate(places):
        stride = builder.extract_value(array.strides, axis)
        address = builder.gep(address, [builder.mul(place, stride)])
    return builder.bitcast(address, array.data.type)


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

    def product_of_halves(a: int, b: int) -> int:
        return (a % 2**32) * (b % 2**32)

    def value_at(X: DeviceArray, row: int, column: int) -> Any:
        return X[row, column]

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
    def product_of_halves(_: object, a: Any, b: Any) -> Any:
        """Multiply the low 32 bits of two numbers, in one instruction."""

        def generate(
            context: internals.Context, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
        ) -> ir.Value:
            word = ir.IntType(32)
            kind = ir.FunctionType(ir.IntType(64), [word, word])
            halves = [builder.trunc(value, word) for value in values]
            return builder.asm(kind, "mul.wide.u32 $0, $1, $2;", "=l,r,r", halves, False)

        return cuda.types.int64(cuda.types.int64, cuda.types.int64), generate

    @cuda.extending.intrinsic  # type: ignore[untyped-decorator]
    def value_at(_: object, X: Any, row: Any, column: Any) -> Any:
        """Index a strided matrix in a way that the compiler can still tell is global memory."""

        def generate(
            context: internals.Context, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
        ) -> ir.Value:
            return internals.load_element(
                context, builder, X.dtype, _address(context, builder, X, *values)
            )

        return X.dtype(X, cuda.types.int64, cuda.types.int64), generate

    @cuda.extending.intrinsic  # type: ignore[untyped-decorator]
    def afresh(_: object, thread: Any) -> Any:
        """Return a thread's number, but stop the compiler from computing ahead with it.

        It would move every address that follows from it out of the loop, and run out of registers.
        """

        def generate(
            context: internals.Context, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
        ) -> ir.Value:
            word = ir.IntType(32)
            same = builder.asm(
                ir.FunctionType(word, [word]), "mov.u32 $0, $1;", "=r,r", values, True
            )
            return builder.zext(builder.and_(same, word(THREADS - 1)), ir.IntType(64))

        return cuda.types.int64(cuda.types.int32), generate

    # Unsigned, which spares each access a check for a negative index.
    index = cuda.types.uint64


def _background_copy(_: object, target: Any, at: Any, X: Any, row: Any, column: Any) -> Any:
    def generate(
        context: internals.Context, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        to = internals.unpack_array(context, builder, target, values[0])
        source = _address(context, builder, X, *values[2:])
        shared = builder.addrspacecast(to.data, ir.PointerType(to.data.type.pointee, _SHARED))
        address = builder.ptrtoint(builder.gep(shared, [values[1]]), ir.IntType(32))
        text = f"cp.async.ca.shared.global [$0], [$1], {target.dtype.bitwidth // 8};"
        kind = ir.FunctionType(ir.VoidType(), [address.type, source.type])
        builder.asm(kind, text, "r,l,~{memory}", [address, source], side_effect=True)
        return internals.no_value(context)

    whole = cuda.types.int64
    return cuda.types.none(target, whole, X, whole, whole), generate


def _wait_for_copies(_: object) -> Any:
    def generate(context: internals.Context, builder: ir.IRBuilder, *_: object) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "cp.async.wait_all;", "~{memory}", [], True)
        return internals.no_value(context)

    return cuda.types.none(), generate


@functools.cache
def copiers(in_background: bool) -> tuple[Any, Any]:
    """Return `copy(target, at, X, row, column)`, for one value, and `wait()`.

    GPUs of compute capability 8 and up can copy 4 or 8 bytes to shared memory in the background.
    """
    if in_background:
        return cuda.extending.intrinsic(_background_copy), cuda.extending.intrinsic(
            _wait_for_copies
        )

    def copy(target: DeviceArray, at: int, X: DeviceArray, row: int, column: int) -> None:
        target[index(at)] = value_at(X, row, column)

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

    def generate(
        context: internals.Context, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
    ) -> ir.Value:
        operands = [builder.extract_value(values[0], i) for i in range(2)] + [values[1]]
        operands += [builder.extract_value(values[2], i) for i in range(4)]
        kind = ir.FunctionType(ir.LiteralStructType([double] * 4), [double] * 7)
        registers = ",".join(["=d"] * 4 + ["d"] * 3 + list("0123"))
        sums = builder.asm(kind, text, registers, operands, side_effect=True)
        return internals.pack_tuple(
            context, builder, result, [builder.extract_value(sums, i) for i in range(4)]
        )

    def write(_: object, left: Any, right: Any, sums: Any) -> Any:
        return result(left, right, sums), generate

    return cuda.extending.intrinsic(write)


@functools.cache
def matrix_steps(capability: int) -> tuple[Any, Any, Any]:
    """Return `read`, `pair` and `step`, by which a warp multiplies matrices four terms at a time.

    `read(array, start, along, across, lane)` takes 8 by 4 values, where `across` is the stride
    between the 8 and `along` that between the terms. `pair(top, bottom, scales, lane)` stacks two
    of those, times the terms' scales: None, or an array and a place in it. `step(pair, right, sums,
    at, lane)` adds a product to `sums[at : at + 4]`, which for a lane are rows lane // 4 and 8
    more, columns 2 * (lane % 4) and the next. From compute capability 8, tensor cores do this.
    """

    @device
    def scaled(value: float, scales: Any, term: int) -> float:
        return value if scales is None else value * scales[0][index(scales[1] + term)]

    if capability >= 8:
        multiply = _tensor_core_step(capability)

        def read(array: DeviceArray, start: int, along: int, across: int, lane: int) -> Any:
            return array[index(start + (lane >> 2) * across + (lane & 3) * along)]

        def pair(top: Any, bottom: Any, scales: Any, lane: int) -> Any:
            return scaled(top, scales, lane & 3), scaled(bottom, scales, lane & 3)

        def step(pair: Any, right: Any, sums: DeviceArray, at: int, lane: int) -> None:
            before = sums[at], sums[at + 1], sums[at + 2], sums[at + 3]
            sums[at], sums[at + 1], sums[at + 2], sums[at + 3] = multiply(pair, right, before)

    else:

        def read(array: DeviceArray, start: int, along: int, across: int, lane: int) -> Any:
            return array, start, along, across

        def pair(top: Any, bottom: Any, scales: Any, lane: int) -> Any:
            return top, bottom, scales

        @device
        def entry(values: Any, i: int, term: int) -> float:
            array, start, along, across = values
            return array[index(start + i * across + term * along)]

        def step(pair: Any, right: Any, sums: DeviceArray, at: int, lane: int) -> None:
            for term in range(4):
                top = scaled(entry(pair[0], lane >> 2, term), pair[2], term)
                bottom = scaled(entry(pair[1], lane >> 2, term), pair[2], term)
                for j in range(2):
                    value = entry(right, 2 * (lane & 3) + j, term)
                    sums[at + j] += top * value
                    sums[at + 2 + j] += bottom * value

    return device(read), device(pair), device(step)
