"""Copy a block of rows into scratch space as float64 columns: shifted, weighted and hashed.

This is the only code that knows dtypes and layouts. The hash is a sum over all values, each mixed
with its row and column, so it does not depend on layout, block size or threads.
"""

from __future__ import annotations

from llvmlite import ir
from numba import types

from fastreg.kernels.jit import ReadVector, Vector, anywhere, kernel, shared
from fastreg.kernels.rows import chunk as layout
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    DTYPES,
    KEYS,
    SCALE,
    WEIGHT,
    Chunk,
    ChunkBuffers,
    Scratch,
    ScratchBuffers,
    entry_span,
)
from fastreg.kernels.simd import (
    F64,
    FLOATS,
    I64,
    INTEGERS,
    LANES,
    Buffer,
    Code,
    Operand,
    Register,
    Value,
    transpose,
    vectorised,
)

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_LEFT_OUT = -1.0  # in the SCALE slot; a real scale is a square root
_LOW_HALF = 2**32 - 1
_CACHE_LINE = 64
SHIFT_ROWS = 32
FINE = 8
_EARLY_ROWS = 3 * LANES // 8  # of a square, fetched for the next block lest memory idle as we pack


def scramble(number: Value) -> Value:
    mixed = (number + 1) * GOLDEN
    return (mixed ^ (mixed >> 29)) * GOLDEN


def emit_hash(bits: Value, key: Value) -> Value:
    mixed = bits ^ key
    return (mixed & _LOW_HALF) * (mixed >> 32)


def emit_slot_hash(column_hash: Value, slot: Value) -> Value:
    return column_hash * (slot * (2 * GOLDEN % 2**63) + 1)


def _read_floats(code: Code, address: Value, dtype_code: int, *, vector: bool) -> Value:
    dtype = DTYPES[dtype_code]
    stored: ir.Type = ir.IntType(8 * dtype.itemsize)
    if dtype.kind == "f":
        stored = F64 if dtype.itemsize == 8 else ir.FloatType()
    value = code.read(address, ir.VectorType(stored, LANES) if vector else stored)
    if stored == F64:
        return value
    conversion = {"f": "fpext", "i": "sitofp", "u": "uitofp"}[dtype.kind]
    return value.cast(conversion, FLOATS if vector else F64)


class _Group:
    """Writes the code that packs one group of a chunk's table into consecutive slots."""

    def __init__(
        self, code: Code, chunk: ChunkBuffers, entry: Value, row: Value, scratch: ScratchBuffers
    ) -> None:
        self.code, self.block, self.ahead = code, scratch.block, scratch.ahead
        self.row_stride = chunk.table[entry, layout.ROW_STRIDE]
        self.column_stride = chunk.table[entry, layout.COLUMN_STRIDE]
        self.width = chunk.table[entry, layout.WIDTH]
        self.dtype = chunk.table[entry, layout.DTYPE]
        self.address = chunk.table[entry, layout.ADDRESS] + row * self.row_stride
        following = code.math("smin", entry + 1, chunk.table.shape[0] - 1)
        self.next_stride = chunk.table[following, layout.ROW_STRIDE]
        self.next_address = chunk.table[following, layout.ADDRESS] + row * self.next_stride
        self.rows_left = chunk.stop - row
        self.count = code.math("smin", self.rows_left, BLOCK_ROWS)
        self.item_size = code.value(0)
        for dtype_code, dtype in enumerate(DTYPES):
            is_this = self.dtype.equals(dtype_code)
            self.item_size = code.select(is_this, dtype.itemsize, self.item_size)
        self.checksum = Register(code.splat(0))

    def address_of(self, row: Operand, column: Operand) -> Value:
        return self.address + row * self.row_stride + column * self.column_stride

    def finish(self, raw: Value, slot: Value, row: Value, shift: Value) -> Value:
        """Store a vector of one column's rows, and return its hash."""
        height = self.block.shape[0]
        scale = self.block.load((height - SCALE, row))
        value = self.code.select(scale.equals(_LEFT_OUT), 0.0, (raw - shift) * scale)
        key = self.block.load((height - KEYS, row)).cast("bitcast", INTEGERS)
        self.block.store((slot, row), value)
        return emit_hash(raw.cast("bitcast", INTEGERS), key)

    def add_hash(self, column_hash: Value, slot: Value) -> None:
        self.checksum.value += emit_slot_hash(column_hash, slot)

    def pack_column(self, column: Value, slot: Value, shift: Value, done: Value) -> None:
        """Pack a column's rows from `done` on."""
        code, column_hash = self.code, Register(self.code.splat(0))
        target = code.select(slot.equals(0), self.block.shape[0] - WEIGHT, slot)
        whole = code.select(self.row_stride.equals(self.item_size), self.count & -LANES, done)
        # Equally aligned columns push each other out of the near caches, so fetch the next again.
        is_last = (column + 1).equals(self.width)
        following = code.select(is_last, self.next_address, self.address_of(0, column + 1))
        for dtype in code.cases(self.dtype, len(DTYPES)):
            base = self.address_of(0, column)
            with code.loop(done, whole, LANES) as row:
                code.prefetch(following + row * DTYPES[dtype].itemsize)
                code.prefetch(base + ((row >> 1) + BLOCK_ROWS) * DTYPES[dtype].itemsize)
                raw = _read_floats(code, base + row * DTYPES[dtype].itemsize, dtype, vector=True)
                column_hash.value += self.finish(raw, target, row, shift)
            with code.loop(whole, self.count & -LANES, LANES) as row:
                addresses = [base + (row + i) * self.row_stride for i in range(LANES)]
                raw = code.vector([_read_floats(code, at, dtype, vector=False) for at in addresses])
                column_hash.value += self.finish(raw, target, row, shift)
            with code.loop(self.count & -LANES, self.count) as row:
                address = base + row * self.row_stride
                self.block[target, row] = _read_floats(code, address, dtype, vector=False)
        with code.loop(self.count & -LANES, self.count, LANES) as row:
            exists = code.lane_numbers() + row < self.count
            raw = code.select(exists, self.block.load((target, row)), 0.0)
            column_hash.value += self.finish(raw, target, row, shift)
        self.add_hash(column_hash.value, slot)

    def pack_across(self, first_slot: Value, shifts: Buffer, stop: Value) -> None:
        """Pack rows up to `stop` of a row-major group, by transposing squares in registers."""
        code = self.code
        with code.loop(0, self.width, LANES) as column:
            hashes = [Register(code.splat(0)) for _ in range(LANES)]
            loaded = [Register(code.splat(0.0)) for _ in range(LANES)]
            with code.loop(0, stop, LANES) as row:
                for i in range(_EARLY_ROWS):
                    code.prefetch(self.address_of(row + (BLOCK_ROWS + i), column))
                for dtype in code.cases(self.dtype, len(DTYPES)):
                    for i, vector in enumerate(loaded):
                        address = self.address_of(row + i, column)
                        vector.value = _read_floats(code, address, dtype, vector=True)
                for j, raw in enumerate(transpose([vector.value for vector in loaded])):
                    slot = first_slot + column + j
                    with code.when(column + j < self.width):
                        hashes[j].value += self.finish(raw, slot, row, shifts[slot])
            for j, column_hash in enumerate(hashes):
                self.add_hash(column_hash.value, first_slot + column + j)

    def plan_prefetch(self, column: Value, slot: Value) -> None:
        """Give this column its share of the cache lines of the next block."""
        code = self.code
        stride = code.math("smax", self.row_stride, -self.row_stride)
        span = self.width * self.column_stride
        is_one_run = (span > 0) & (span <= stride) & (stride <= 2 * span + _CACHE_LINE)
        sharers = code.select(is_one_run, self.width, 1)
        n_fetches = (stride * (BLOCK_ROWS // _CACHE_LINE) + sharers - 1) / sharers
        n_fetches = code.select(is_one_run, n_fetches, code.math("smin", n_fetches, BLOCK_ROWS))
        # Of a slice of wide rows, one column in each cache line is enough.
        into_line = column * self.column_stride & (_CACHE_LINE - 1)
        shares_line = self.column_stride.equals(self.item_size) & (into_line > 0)
        n_fetches = code.select(~is_one_run & shares_line & (column + 1 < self.width), 0, n_fetches)
        step = code.select(is_one_run, _CACHE_LINE, code.math("smax", stride, _CACHE_LINE))
        step = code.select(self.row_stride < 0, -step, step)
        offset = column * code.select(is_one_run, n_fetches * step, self.column_stride)
        self.ahead[slot, 0] = self.address_of(BLOCK_ROWS, 0) + offset
        self.ahead[slot, 1] = step
        self.ahead[slot, 2] = code.select(self.rows_left > BLOCK_ROWS, n_fetches, 0)


@vectorised(types.int64)
def _pack_group(
    code: Code,
    chunk: ChunkBuffers,
    entry: Value,
    row: Value,
    shifts: Buffer,
    scratch: ScratchBuffers,
    slot: Value,
) -> Value:
    """Pack a group of columns into the block from `slot` on; slot 0 stands for the weights."""
    group = _Group(code, chunk, entry, row, scratch)
    is_row_major = group.column_stride.equals(group.item_size) & (group.width > 1)
    is_row_major &= group.row_stride > group.item_size
    # A square may read past its row's end, so the last rows are packed one value at a time.
    safe_rows = code.math("smin", group.count, code.math("smax", group.rows_left - LANES + 1, 0))
    done = code.select(is_row_major, safe_rows & -LANES, 0)
    with code.when(is_row_major):
        group.pack_across(slot, shifts, done)
    with code.loop(0, group.width) as column:
        with code.when(done < group.count):
            group.pack_column(column, slot + column, shifts[slot + column], done)
        with code.when(row.equals(chunk.start) | (group.rows_left <= BLOCK_ROWS)):
            group.plan_prefetch(column, slot + column)
        with code.when((row > chunk.start) & (group.rows_left > BLOCK_ROWS)):
            scratch.ahead[slot + column, 0] += group.row_stride * BLOCK_ROWS
    return group.checksum.value.fold()


@vectorised()
def _start_block(code: Code, block: Buffer, first_row: Value, count: Value) -> None:
    height = block.shape[0]
    with code.loop(0, count, LANES) as row:
        rows = code.lane_numbers() + row
        keys = code.select(rows < count, scramble(rows + first_row), 0)
        block.store((height - KEYS, row), keys.cast("bitcast", FLOATS))
        block.store((height - SCALE, row), code.select(rows < count, 1.0, _LEFT_OUT))


@vectorised()
def _set_scales(code: Code, block: Buffer, count: Value, weighted: Value, weigh: Value) -> None:
    """Fill the constant's slot. A negative weight becomes NaN, which the results reveal."""
    height = block.shape[0]
    with code.loop(0, count, LANES) as row:
        scale = Register(block.load((height - SCALE, row)))
        with code.when(weighted & weigh):
            root = code.math("sqrt", block.load((height - WEIGHT, row)))
            scale.value = code.select(scale.value.equals(_LEFT_OUT), _LEFT_OUT, root)
            block.store((height - SCALE, row), scale.value)
        constant = code.select(scale.value.equals(_LEFT_OUT), 0.0, scale.value)
        block.store((0, row), constant)
        with code.when(~weighted):
            block.store((height - WEIGHT, row), constant)


@vectorised(types.int64)
def hash_entry(code: Code, row: Value, slot: Value, value: Value) -> Value:
    return emit_hash(value.cast("bitcast", I64), scramble(row * GOLDEN + slot))


@shared
def pack(chunk: Chunk, row: int, shift: ReadVector, weigh: bool, scratch: Scratch) -> int:
    """Fill the block with the rows from `row` on, and return their hash.

    Dense slot j gets xⱼ − shift[j], times √w if `weigh`, and the WEIGHT slot gets w. Rows left out,
    or past the end, are zero in every slot. `shift[0]` must be zero.
    """
    block = scratch.block
    count = min(chunk.stop - row, BLOCK_ROWS)
    offset = row - chunk.start
    _start_block(block, row, count)
    if len(chunk.keep):
        for i in range(count):
            block[len(block) - SCALE, i] = 1.0 if chunk.keep[offset + i] else _LEFT_OUT
    checksum, slot = 0, 0
    for turn in range(-1, len(chunk.table) - chunk.weighted):
        if turn >= 0 or chunk.weighted:
            entry = turn if turn >= 0 else len(chunk.table) - 1
            checksum += _pack_group(chunk, entry, row, shift, scratch, slot)
        if turn < 0:
            _set_scales(block, count, chunk.weighted, weigh)
        slot += chunk.table[turn, layout.WIDTH] if turn >= 0 else 1
    if len(chunk.entry_starts):
        for i in range(count):
            for at in range(*entry_span(chunk, offset + i)):
                checksum += hash_entry(row + i, chunk.entry_slots[at], chunk.entry_values[at])
    return checksum


def emit_prefetch(code: Code, ahead: Buffer, start: Value, stop: Value) -> None:
    """Fetch a stretch of the next block, measured in slots with FINE binary places."""
    with code.loop(start >> FINE, (stop + (2**FINE - 1)) >> FINE) as slot:
        address, step, n_fetches = ahead[slot, 0], ahead[slot, 1], ahead[slot, 2]
        low = code.math("smax", start - (slot << FINE), 0)
        high = code.math("smin", stop - (slot << FINE), 2**FINE)
        with code.loop((low * n_fetches) >> FINE, (high * n_fetches) >> FINE) as fetch:
            code.prefetch(address + fetch * step)


def emit_prefetch_share(code: Code, ahead: Buffer, turn: Value, n_turns: Value) -> None:
    """Fetch this turn's part of the next block, so that memory is busy while we compute."""
    whole = ahead.shape[0] << FINE
    emit_prefetch(code, ahead, turn * whole / n_turns, (turn + 1) * whole / n_turns)


@vectorised()
def _find_middles(code: Code, block: Buffer, count: Value, n_dense: Value, middles: Buffer) -> None:
    def lesser(a: Value, b: Value) -> Value:
        return code.select(a < b, a, b)

    with code.loop(1, n_dense) as slot:
        total, total_weight = Register(code.splat(0.0)), Register(code.splat(0.0))
        with code.loop(0, count, LANES) as row:
            weight = block.load((block.shape[0] - WEIGHT, row))
            total.value += weight * block.load((slot, row))
            total_weight.value += weight
        mean = total.value.fold() / total_weight.value.fold()
        gap, middle = Register(code.splat(1e308)), Register(code.splat(0.0))
        with code.loop(0, count, LANES) as row:
            value, weight = block.load((slot, row)), block.load((block.shape[0] - WEIGHT, row))
            is_nearer = (weight > 0.0) & (abs(value - mean) < gap.value)
            middle.value = code.select(is_nearer, value, middle.value)
            gap.value = code.select(is_nearer, abs(value - mean), gap.value)
        is_nearest = gap.value.equals(gap.value.fold(lesser))
        middles[slot] = code.select(is_nearest, middle.value, 1e308).fold(lesser)


@anywhere
def up_to(chunk: Chunk, stop: int) -> Chunk:
    return Chunk(
        chunk.table, chunk.start, stop, chunk.n_dense, chunk.weighted, chunk.keep,
        chunk.entry_starts, chunk.entry_slots, chunk.entry_values,
    )  # fmt: skip


@kernel
def choose_shift(chunk: Chunk, scratch: Scratch, shift: Vector) -> None:
    """Replace a zero shift by each column's value nearest to the mean of the first rows.

    Unlike the mean itself, that leaves a constant column exactly zero and integers exact.
    """
    stop = min(chunk.stop, chunk.start + SHIFT_ROWS)
    pack(up_to(chunk, stop), chunk.start, shift, False, scratch)
    _find_middles(scratch.block, stop - chunk.start, chunk.n_dense, shift)
