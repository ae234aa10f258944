"""Writing vector instructions in Python.

A function marked `@vectorised` runs while a kernel is being compiled. It computes with `Value`
objects, whose operators emit LLVM instructions, so Python's own loops unroll and `Code.loop`
makes real ones. The vector width comes from the CPU being compiled for.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from fastreg.kernels import internals

_FEATURES = internals.cpu_features()
_IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))

LANES = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2
REGISTERS = 32 if LANES == 8 or _IS_ARM else 16

F64, I64, I32 = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
FLOATS, INTEGERS = ir.VectorType(F64, LANES), ir.VectorType(I64, LANES)

Operand: TypeAlias = "Value | float"  # a Python int or float becomes a constant
Index: TypeAlias = "Operand | tuple[Operand, Operand]"  # flat, or a row and a column


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(for_floats: str | None, for_integers: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.code.alike(self, other)
        name = for_floats if left.is_float else for_integers
        return Value(self.code, getattr(self.code.builder, str(name))(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.code.alike(self, other)
        builder = self.code.builder
        compare = builder.fcmp_ordered if left.is_float else builder.icmp_signed
        return Value(self.code, compare(symbol, left.ir, right.ir))

    return apply


class Value:
    """A scalar or a vector. Scalars and Python numbers are broadcast where they meet a vector."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self.ir = code, value
        self.is_float = _element(value.type) == F64

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __truediv__ = _operator("fdiv", "sdiv")
    __and__, __or__ = _operator(None, "and_"), _operator(None, "or_")
    __xor__ = _operator(None, "xor")
    __lshift__, __rshift__ = _operator(None, "shl"), _operator(None, "lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __rsub__(self, other: Operand) -> Value:
        return self.code.value(other) - self

    def __rtruediv__(self, other: Operand) -> Value:
        return self.code.value(other) / self

    def __abs__(self) -> Value:
        return self.code.math("fabs", self)

    def __neg__(self) -> Value:
        builder = self.code.builder
        return Value(self.code, (builder.fneg if self.is_float else builder.neg)(self.ir))

    def __invert__(self) -> Value:
        return Value(self.code, self.code.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only when the kernel runs; use Code.when.")

    def cast(self, instruction: str, kind: ir.Type) -> Value:
        return Value(self.code, getattr(self.code.builder, instruction)(self.ir, kind))

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """Pick lanes from this vector followed by the other."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, other.ir, mask))

    def fold(self, combine: Callable[[Value, Value], Value] = __add__) -> Value:
        """Combine the lanes into a scalar, pairwise."""
        value, half = self, self.ir.type.count // 2
        while half:
            low, high = range(half), range(half, 2 * half)
            value = combine(value.shuffle(value, low), value.shuffle(value, high))
            half //= 2
        return value.lane(0)

    def lane(self, index: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.ir, I32(index)))


class Register:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = internals.stack_slot(self._code.builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.ir, self._slot)


class Buffer:
    """A C-contiguous array: indexing reaches scalars, `load` and `store` reach vectors."""

    def __init__(self, code: Code, kind: types.Array, value: ir.Value) -> None:
        array = internals.unpack_array(code.context, code.builder, kind, value)
        self._code, self._data = code, array.data
        self.shape = [
            Value(code, size) for size in internals.unpack_tuple(code.builder, array.shape)
        ]

    def _pointer(self, index: Index, lanes: int = 0) -> ir.Value:
        offset = index[0] * self.shape[1] + index[1] if isinstance(index, tuple) else index
        pointer = self._code.builder.gep(self._data, [self._code.value(offset).ir], inbounds=True)
        if not lanes:
            return pointer
        vector = ir.VectorType(self._data.type.pointee, lanes)
        return self._code.builder.bitcast(pointer, vector.as_pointer())

    def address(self, index: Index) -> Value:
        return Value(self._code, self._code.builder.ptrtoint(self._pointer(index), I64))

    def __getitem__(self, index: Index) -> Value:
        return Value(self._code, self._code.builder.load(self._pointer(index)))

    def __setitem__(self, index: Index, value: Operand) -> None:
        self._code.builder.store(self._code.value(value).ir, self._pointer(index))

    def load(self, index: Index, lanes: int = LANES) -> Value:
        return Value(self._code, self._code.builder.load(self._pointer(index, lanes), align=1))

    def store(self, index: Index, value: Value) -> None:
        self._code.builder.store(value.ir, self._pointer(index, value.ir.type.count), align=1)


class Code:
    """The function being written."""

    def __init__(self, context: internals.Context, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def value(self, number: Operand) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self, ir.Constant(F64 if isinstance(number, float) else I64, number))

    def splat(self, scalar: Operand, lanes: int = LANES) -> Value:
        first = self.vector([self.value(scalar)])
        return first.shuffle(first, [0] * lanes)

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = ir.Constant(ir.VectorType(scalars[0].ir.type, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            result = self.builder.insert_element(result, scalar.ir, I32(lane))
        return Value(self, result)

    def lane_numbers(self) -> Value:
        return Value(self, ir.Constant(INTEGERS, list(range(LANES))))

    def alike(self, *operands: Operand) -> list[Value]:
        values = [self.value(operand) for operand in operands]
        counts = [getattr(value.ir.type, "count", 0) for value in values]
        return [
            value if count == max(counts) else self.splat(value, max(counts))
            for value, count in zip(values, counts, strict=True)
        ]

    def math(self, name: str, *operands: Operand) -> Value:
        """Call an LLVM intrinsic such as sqrt, fma, fmuladd or smin."""
        values = [value.ir for value in self.alike(*operands)]
        kind = values[0].type
        suffix = _element(kind).intrinsic_name
        if isinstance(kind, ir.VectorType):
            suffix = f"v{kind.count}{suffix}"
        return Value(
            self, internals.call_function(self.builder, f"llvm.{name}.{suffix}", kind, values)
        )

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        operands = self.alike(condition, if_true, if_false)
        return Value(self, self.builder.select(*(operand.ir for operand in operands)))

    def read(self, address: Value, kind: ir.Type) -> Value:
        """Load from a raw address, which need not be aligned."""
        pointer = self.builder.inttoptr(address.ir, kind.as_pointer())
        return Value(self, self.builder.load(pointer, align=1))

    def prefetch(self, address: Value) -> None:
        """Start fetching a cache line. Any address is safe."""
        pointer = self.builder.inttoptr(address.ir, ir.IntType(8).as_pointer())
        internals.call_function(
            self.builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), I32(3), I32(1)]
        )

    @contextlib.contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        builder = self.builder
        test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().ir, body, done)
        builder.position_at_end(body)
        yield
        builder.branch(test).set_metadata("llvm.loop", self._leave_loop_alone())
        builder.position_at_end(done)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = Register(self.value(start))
        with self.loop_while(lambda: index.value < stop):
            yield index.value
            index.value += step

    def _leave_loop_alone(self) -> ir.MDValue:
        """Unrolling or vectorising these loops again would only slow the compiler."""
        module = self.builder.module
        hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", I32(1)]]
        nodes = [module.add_metadata(hint) for hint in hints]
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, *nodes)  # LLVM identifies a loop by a node that names itself
        return node

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)

    def either(
        self, condition: Value
    ) -> AbstractContextManager[tuple[AbstractContextManager[None], ...]]:
        """Give two context managers: for when the condition holds, and for when it does not."""
        return self.builder.if_else(condition.ir)

    def cases(self, selector: Value, count: int) -> Iterator[int]:
        """Write the loop's body once for each value, 0 to `count` - 1, of the selector."""
        done = self.builder.append_basic_block("done")
        switch = self.builder.switch(selector.ir, done)
        for case in range(count):
            block = self.builder.append_basic_block("case")
            switch.add_case(I64(case), block)
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(done)
        self.builder.position_at_end(done)


def bits(lanes: Value) -> Value:
    """Return an integer with a bit for each lane's condition."""
    return lanes.cast("bitcast", ir.IntType(lanes.ir.type.count)).cast("zext", I64)


def interleave(first: Value, second: Value, run: int) -> tuple[Value, Value]:
    """Return the even and the odd runs of lanes, taken from the two vectors in turn."""
    lanes = first.ir.type.count
    even = [lane + (lanes - run if lane & run else 0) for lane in range(lanes)]
    return first.shuffle(second, even), first.shuffle(second, [lane + run for lane in even])


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of `LANES` vectors."""
    result, run = list(vectors), 1
    while run < LANES:
        for i in range(LANES):
            if not i & run:
                result[i], result[i + run] = interleave(result[i], result[i + run], run)
        run *= 2
    return result


def lane_sums(vectors: Sequence[Value]) -> list[Value]:
    """Sum the lanes of each of a multiple of `LANES` vectors, packing the sums in order."""
    result, run = list(vectors), 1
    while run < LANES:
        pairs = (interleave(result[i], result[i + 1], run) for i in range(0, len(result), 2))
        result = [even + odd for even, odd in pairs]
        run *= 2
    return result


def _wrap(code: Code, kind: types.Type, value: ir.Value) -> Buffer | Value | tuple[object, ...]:
    if isinstance(kind, types.Array):
        return Buffer(code, kind, value)
    if isinstance(kind, types.BaseNamedTuple):
        fields = zip(kind, internals.unpack_tuple(code.builder, value), strict=True)
        return kind.instance_class(*(_wrap(code, *field) for field in fields))
    return Value(code, value)


def vectorised(
    returns: types.Type = types.none,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let kernels call a code generator, leaving out its first argument, the `Code`.

    Arrays reach it as `Buffer`s and numbers as `Value`s, also inside a NamedTuple.
    """

    def decorate(write: Callable[..., Any]) -> Any:
        def generate(
            context: internals.Context,
            builder: ir.IRBuilder,
            signature: Any,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            code = Code(context, builder)
            result = write(
                code, *(_wrap(code, *pair) for pair in zip(signature.args, values, strict=True))
            )
            if isinstance(result, tuple):
                return internals.pack_tuple(context, builder, returns, [part.ir for part in result])
            return internals.no_value(context) if result is None else result.ir

        def infer(_: object, *kinds: types.Type) -> Any:
            return returns(*map(types.unliteral, kinds)), generate

        infer.__name__ = write.__name__
        infer.__signature__ = inspect.signature(write)  # type: ignore[attr-defined]
        return intrinsic(infer)

    return decorate
