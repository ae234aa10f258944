"""Putting a feature's rows in order.

NumPy sorts integers several times faster than it finds the order of floats. So each row becomes
one integer, the leading bits of its value and then its number, and the few rows that those bits
do not tell apart are put right afterwards.
"""

from __future__ import annotations

from numba import types

from fastreg.kernels.internals import count_leading_zeros
from fastreg.kernels.jit import IntVector, ReadIntVector, ReadVector, Vector, inner, kernel
from fastreg.kernels.simd import I64, Buffer, Code, Value, vectorised

ROW_BITS = 32  # a finished key is the value's rank, then the row's number
ROW_MASK = 2**ROW_BITS - 1
MOST_ROWS = 2**31 - 1
_BATCH = 256
_GATHERED_AHEAD = 256  # rows; fewer leave a large response's reads waiting for each other
_LARGEST = 2**63 - 1


@vectorised(types.int64)
def ordinal(code: Code, value: Value) -> Value:
    """Return an integer that sorts as the float does. Both zeros give zero."""
    bits = value.cast("bitcast", I64)
    return code.select(bits < 0, -(bits & _LARGEST), bits)


@vectorised(types.int64)
def _shifted_down(code: Code, number: Value, bits: Value) -> Value:
    """Shift as though unsigned, since the distance between two ordinals may take 64 bits."""
    return number >> bits


@inner
def bit_length(number: int) -> int:
    return 64 - count_leading_zeros(number)


@inner
def heap_sort(keys: IntVector) -> None:
    size, next_root = len(keys), len(keys) // 2
    while size > 1:
        if next_root:
            next_root -= 1
        else:
            size -= 1
            keys[0], keys[size] = keys[size], keys[0]
        at, key = next_root, keys[next_root]
        while 2 * at + 1 < size:
            first, second = 2 * at + 1, min(2 * at + 2, size - 1)
            child = second if keys[second] > keys[first] else first
            if keys[child] <= key:
                break
            keys[at], at = keys[child], child
        keys[at] = key


@kernel
def make_keys(values: ReadVector, used: ReadIntVector, keys: IntVector) -> tuple[int, int]:
    """Write a key for each row that is `used`, or for all rows if that is empty.

    Returns the least ordinal, and how many bits of the distances from it had to be dropped.
    """
    first = least = most = ordinal(values[used[0] if len(used) else 0])
    varying, row_bits = 0, bit_length(len(values))
    for i in range(len(keys)):
        key = ordinal(values[used[i] if len(used) else i])
        least, most, varying = min(least, key), max(most, key), varying | key - first
    dropped = max(bit_length(most - least) + row_bits - 63, 0)
    for i in range(len(keys)):
        row = used[i] if len(used) else i
        keys[i] = _shifted_down(ordinal(values[row]) - least, dropped) << row_bits | row
    return least, dropped if varying & (1 << dropped) - 1 else 0


@inner
def _rank_distinct(keys: IntVector, row_bits: int, rank: int) -> bool:
    """Finish all but the last of these keys, if their leading bits all differ. Say if they do."""
    has_ties = False
    for i in range(len(keys) - 1):
        has_ties |= keys[i] >> row_bits == keys[i + 1] >> row_bits
    for i in range(0 if has_ties else len(keys) - 1):
        keys[i] = rank + i << ROW_BITS | keys[i] & (1 << row_bits) - 1
    return not has_ties


@inner
def _rank_run(values: ReadVector, least: int, dropped: int, keys: IntVector, rank: int) -> int:
    """Finish the keys of rows whose leading bits agree, and return the next rank."""
    row_mask, is_sorted = (1 << bit_length(len(values))) - 1, True
    for i in range(len(keys)):
        row = keys[i] & row_mask
        rest = (ordinal(values[row]) - least) & (1 << dropped) - 1
        keys[i] = (rest << ROW_BITS | row) ^ ~_LARGEST  # so that 64 bits sort as signed
        is_sorted &= i == 0 or keys[i] > keys[i - 1]
    if not is_sorted:
        heap_sort(keys)
    previous = keys[0] >> ROW_BITS
    for i in range(len(keys)):
        rank += keys[i] >> ROW_BITS != previous
        previous = keys[i] >> ROW_BITS
        keys[i] = rank << ROW_BITS | keys[i] & ROW_MASK
    return rank + 1


@kernel
def finish_keys(values: ReadVector, least: int, dropped: int, keys: IntVector) -> None:
    """Turn sorted keys into ranks and rows, in the exact order of the values."""
    row_bits, start, rank, next_try = bit_length(len(values)), 0, 0, 0
    while start < len(keys):
        if next_try <= start < len(keys) - _BATCH:
            next_try = start + _BATCH
            if _rank_distinct(keys[start : next_try + 1], row_bits, rank):
                start, rank = next_try, rank + _BATCH
                continue
        stop, leading = start + 1, keys[start] >> row_bits
        while stop < len(keys) and keys[stop] >> row_bits == leading:
            stop += 1
        if dropped and stop > start + 1:
            rank = _rank_run(values, least, dropped, keys[start:stop], rank)
        else:
            for i in range(start, stop):
                keys[i] = rank << ROW_BITS | keys[i] & (1 << row_bits) - 1
            rank += 1
        start = stop


@vectorised()
def _fetch(code: Code, source: Buffer, key: Value) -> None:
    code.prefetch(source.address(key & ROW_MASK))


@kernel
def gather(source: ReadVector, keys: ReadIntVector, out: Vector) -> None:
    """out[i] = source[the row of keys[i]]."""
    for i in range(len(keys)):
        _fetch(source, keys[min(i + _GATHERED_AHEAD, len(keys) - 1)])
        out[i] = source[keys[i] & ROW_MASK]
