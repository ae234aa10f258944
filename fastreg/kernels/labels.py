"""From a column's objects to codes, and from codes to a chunk's entries."""

from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastreg.kernels.jit import IntMatrix, IntVector, ReadIntVector, kernel
from fastreg.kernels.pack import GOLDEN

Addresses = Annotated[NDArray[np.int64], types.Array(types.int64, 1, "A", readonly=True)]
Codes = Annotated[NDArray[np.int32], types.Array(types.int32, 1, "C", readonly=True)]
ShortVector = Annotated[NDArray[np.int16], types.Array(types.int16, 1, "C")]

MOST_OBJECTS = 2**15 - 1
_TABLE_BITS = 17
TABLE_SIZE = 2**_TABLE_BITS


@kernel
def number_objects(
    addresses: Addresses, table: ShortVector, known: IntVector, firsts: IntVector, out: ShortVector
) -> int:
    """Number each row's object in order of appearance. Return their count, or -1 if too many.

    `table` starts as TABLE_SIZE negative numbers. `known` and `firsts` have room for MOST_OBJECTS,
    and get each one's address and first row.
    """
    count = 0
    for i in range(len(addresses)):
        address = addresses[i]
        place = np.uint64(address * GOLDEN) >> np.uint64(64 - _TABLE_BITS)
        while table[place] >= 0 and known[np.uint64(table[place])] != address:
            place = (place + np.uint64(1)) & np.uint64(TABLE_SIZE - 1)
        if table[place] < 0:
            if count == MOST_OBJECTS:
                return -1
            table[place], known[count], firsts[count] = count, address, i
            count += 1
        out[i] = table[place]
    return count


@kernel
def put_slots(codes: Codes, slot_of_code: ReadIntVector, term: int, slots: IntMatrix) -> None:
    """Fill one term's column of `slots`. The code -1, of a row left out, counts as the last."""
    last = np.uint64(len(slot_of_code) - 1)
    for i in range(len(codes)):
        slots[i, term] = slot_of_code[min(np.uint64(codes[i]), last)] if len(slot_of_code) else -1
