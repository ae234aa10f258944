"""One pass of IRLS, which is Fisher scoring (Nelder and Wedderburn 1972), a block at a time.

With η = Zβ + offset, μ' = dμ/dη and prior weights w, the working weights are W = wμ'²/V(μ) and the
working residuals are e = (y − μ)/μ'. The score is ZᵀWe, and the information is ZᵀWZ.

The block's last dense slot holds the response. For the information it is replaced by e and all
slots are multiplied by √W, so the Gram matrix of least squares gives the score too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fastreg.kernels.elementary import Primitives
from fastreg.kernels.glm.families import DISTRIBUTIONS, KernelFamily
from fastreg.kernels.glm.links import LINKS
from fastreg.kernels.glm.terms import FamilyValues, emit_terms
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    SPARE,
    TILE,
    WEIGHT,
    Chunk,
    Scratch,
    ScratchBuffers,
    entry_at,
    entry_span,
)
from fastreg.kernels.rows.gram import add_dense, add_sparse, emit_tile
from fastreg.kernels.rows.pack import emit_prefetch_share, pack
from fastreg.kernels.rows.project import combine, combine_sparse
from fastreg.kernels.simd import LANES, Buffer, Code, Operand, Register, Value, vectorised

# What a pass adds up: the score alone; the information too; or that at means taken from y.
SCORE, INFORMATION, START = range(3)

# Places in `totals`. The probe is zero unless a predictor is not finite.
DEVIANCE, PRIOR_WEIGHT, PROBE = range(3)

# The block's spare slots, counted back from its end. A result replaces the slot that it is from.
_LINEAR, _MEAN, _REST, _SLOPE = range(SPARE, SPARE - TILE, -1)
_SCORES = _MEAN
_VECTORS = 4  # of rows at once, so that additions need not wait for each other


class Sums(NamedTuple):
    """What a pass adds to, by slot. For SCORE, `gram` has one row, which gets the score."""

    gram: Matrix
    reach: Vector  # the largest size of each shifted column, in the rows that have weight
    totals: Vector


class _SpareSlots:
    """Reads and writes one vector of rows in the block's spare slots."""

    def __init__(self, block: Buffer, row: Value) -> None:
        self._block, self._row = block, row

    def __getitem__(self, slot: int) -> Value:
        return self._block.load((self._block.shape[0] - slot, self._row))

    def __setitem__(self, slot: int, value: Operand) -> None:
        vector = self._row.code.alike(value, self[slot])[0]
        self._block.store((self._block.shape[0] - slot, self._row), vector)


@vectorised()
def _predict(
    code: Code, scratch: ScratchBuffers, count: Value, coef: Buffer, last: Value, fetch: Value
) -> None:
    """Combine the slots before `last`. If `fetch`, also prefetch half of the next block."""
    block, step = scratch.block, _VECTORS * LANES
    with code.loop(0, count, step) as row:
        with code.when(fetch):
            emit_prefetch_share(code, scratch.ahead, row / step, code.value(2 * BLOCK_ROWS // step))
        sums = [Register(code.splat(0.0)) for _ in range(_VECTORS)]
        with code.loop(0, last) as slot:
            for v, total in enumerate(sums):
                values = block.load((slot, row + v * LANES))
                total.value = code.math("fmuladd", coef[slot], values, total.value)
        for v, total in enumerate(sums):
            _SpareSlots(block, row + v * LANES)[_LINEAR] = total.value


@inner
def add_offset(offset: ReadVector, count: int, present: ReadVector, linear: Vector) -> None:
    for i in range(count):
        linear[i] += offset[i] if present[i] else 0.0


@inner
def _predict_rest(
    chunk: Chunk, first: int, count: int, coef: ReadVector, offset: ReadVector, block: Matrix
) -> None:
    """Add the offset and the sparse slots, for the chunk's rows from `first` on."""
    linear, present = block[len(block) - _LINEAR], block[0]
    if len(offset):
        add_offset(offset[first:], count, present, linear)
    if len(chunk.entry_starts):
        for i in range(count):
            total = 0.0
            for at in range(*entry_span(chunk, first + i)):
                slot, value = entry_at(chunk, at)
                total += coef[slot] * value
            linear[i] += total if present[i] else 0.0


@vectorised()
def _start_from_response(
    code: Code, block: Buffer, count: Value, model: FamilyValues, last: Value
) -> None:
    """Put a predictor that suits y alone in the MEAN slot."""
    xp = Primitives(code)
    for case in code.cases(model.distribution, len(DISTRIBUTIONS)):
        with code.loop(0, count, LANES) as row:
            y = block.load((last, row))
            _SpareSlots(block, row)[_MEAN] = DISTRIBUTIONS[case].start(xp, y, model.centre)
    for case in code.cases(model.link, len(LINKS)):
        with code.loop(0, count, LANES) as row:
            spare = _SpareSlots(block, row)
            spare[_MEAN] = LINKS[case].forward(xp, spare[_MEAN])


@vectorised()
def _invert_link(
    code: Code, block: Buffer, count: Value, link: Value, starting: Value, totals: Buffer
) -> None:
    """Fill MEAN, REST and SLOPE, and leave in LINEAR how far the start is from the predictor."""
    xp, probe = Primitives(code), Register(code.splat(0.0))
    source = block.shape[0] - code.select(starting, _MEAN, _LINEAR)
    for case in code.cases(link, len(LINKS)):
        with code.loop(0, count, LANES) as row:
            spare, eta = _SpareSlots(block, row), block.load((source, row))
            probe.value += 0.0 * spare[_LINEAR]
            spare[_LINEAR] = eta - spare[_LINEAR]
            mean, spare[_REST], slope = LINKS[case].inverse(xp, eta)
            if LINKS[case].above > -math.inf:
                slope = xp.where(eta > LINKS[case].above, slope, math.nan)
            spare[_MEAN], spare[_SLOPE] = mean, slope
    totals[PROBE] += probe.value.fold()


def _emit_score(
    xp: Primitives, case: int, y: Value, spare: _SpareSlots, parameter: Value
) -> tuple[Value, Value]:
    """Return wμ'/V(μ), which is NaN at an invalid mean, and y − μ."""
    residual, variance = DISTRIBUTIONS[case].error(xp, y, spare[_MEAN], spare[_REST], parameter)
    variance = y.code.alike(variance, y)[0]
    return spare[WEIGHT] * xp.where(variance > 0.0, spare[_SLOPE] / variance, math.nan), residual


@vectorised()
def _score_rows(code: Code, block: Buffer, count: Value, model: FamilyValues, last: Value) -> None:
    xp = Primitives(code)
    for case in code.cases(model.distribution, len(DISTRIBUTIONS)):
        with code.loop(0, count, LANES) as row:
            spare = _SpareSlots(block, row)
            ratio, residual = _emit_score(xp, case, block.load((last, row)), spare, model.parameter)
            spare[_SCORES] = xp.where(spare[WEIGHT] > 0.0, ratio * residual, 0.0)


@vectorised()
def _add_dense_score(
    code: Code, scratch: ScratchBuffers, count: Value, last: Value, score: Buffer
) -> None:
    """Add each slot's product with the scores, and prefetch the other half of the next block."""
    block, n_tiles = scratch.block, (last + (TILE - 1)) / TILE
    with code.loop(0, last, TILE) as first:
        emit_prefetch_share(code, scratch.ahead, n_tiles + first / TILE, 2 * n_tiles)
        sums = [Register(code.splat(0.0)) for _ in range(TILE)]
        with code.loop(0, count, LANES) as row:
            scores = _SpareSlots(block, row)[_SCORES]
            for j, total in enumerate(sums):
                values = block.load((first + j, row))
                total.value = code.math("fmuladd", scores, values, total.value)
        added = code.vector([total.value.fold() for total in sums])
        score.store(first, score.load(first, TILE) + added)


@inner
def add_sparse_score(
    chunk: Chunk, first: int, count: int, factors: ReadVector, score: Vector
) -> None:
    """score[j] += Σᵢ factors[i] xᵢⱼ for the sparse slots, over `count` rows from `first` on."""
    for i in range(count):
        factor = factors[i]
        if factor != 0.0:
            for at in range(*entry_span(chunk, first + i)):
                slot, value = entry_at(chunk, at)
                score[slot] += factor * value


@vectorised()
def _weigh_rows(
    code: Code, block: Buffer, count: Value, model: FamilyValues, last: Value, totals: Buffer
) -> None:
    """Put the root of the working weight in slot 0, and the weighted working residual in `last`."""
    xp = Primitives(code)
    deviance, prior_weight = Register(code.splat(0.0)), Register(code.splat(0.0))
    for case in code.cases(model.distribution, len(DISTRIBUTIONS)):
        with code.loop(0, count, LANES) as row:
            spare, y = _SpareSlots(block, row), block.load((last, row))
            weight, slope = spare[WEIGHT], spare[_SLOPE]
            own = DISTRIBUTIONS[case].deviance(xp, y, spare[_MEAN], spare[_REST], model.parameter)
            deviance.value += xp.where(weight > 0.0, weight * own, 0.0)
            prior_weight.value += weight
            ratio, residual = _emit_score(xp, case, y, spare, model.parameter)
            root = xp.where(weight > 0.0, xp.sqrt(ratio * slope), 0.0)
            working = xp.where(root > 0.0, residual / slope + spare[_LINEAR], 0.0)
            block.store((0, row), root)
            block.store((last, row), root * working)
    totals[DEVIANCE] += deviance.value.fold()
    totals[PRIOR_WEIGHT] += prior_weight.value.fold()


@vectorised()
def _weigh_slots(code: Code, block: Buffer, count: Value, last: Value, reach: Buffer) -> None:
    xp = Primitives(code)
    with code.loop(1, last, TILE) as first:
        # Past the last predictor, work on a spare slot.
        slots = [
            code.select(first + j < last, first + j, block.shape[0] - _REST) for j in range(TILE)
        ]
        largest = [Register(code.splat(0.0)) for _ in slots]
        with code.loop(0, count, LANES) as row:
            root = block.load((0, row))
            columns = [block.load((slot, row)) for slot in slots]
            for slot, values, size in zip(slots, columns, largest, strict=True):
                size.value = xp.where(root > 0.0, xp.maximum(size.value, abs(values)), size.value)
                block.store((slot, row), values * root)
        for j, size in enumerate(largest):
            with code.when(first + j < last):
                reach[first + j] = xp.maximum(reach[first + j], size.value.fold(xp.maximum))


@inner
def _extend_sparse_reach(
    chunk: Chunk, first: int, count: int, block: Matrix, reach: Vector
) -> None:
    for i in range(count):
        if block[0, i] > 0.0:
            for at in range(*entry_span(chunk, first + i)):
                slot, value = entry_at(chunk, at)
                if abs(value) > reach[slot]:
                    reach[slot] = abs(value)


@kernel
def add_scoring(
    chunk: Chunk,
    shift: ReadVector,
    coef: ReadVector,
    offset: ReadVector,
    model: KernelFamily,
    wanted: int,
    scratch: Scratch,
    sums: Sums,
    working: Matrix,
) -> int:
    """Add the chunk's part of what is `wanted` at β = `coef`, and return the chunk's hash.

    - SCORE adds ZᵀWe to `sums.gram[0]`.
    - INFORMATION adds the lower triangle of [Z, e]ᵀW[Z, e], and the deviance.
    - START does the same at a predictor η₀ taken from y, with e + η₀ − η in the place of e.

    `coef` multiplies the shifted slots. `offset` is for the chunk's rows, or empty. A mean outside
    the family's range makes the score NaN. Unless `working` is empty, the last two also put each
    row's W and e in it.
    """
    block, last, checksum = scratch.block, chunk.n_dense - 1, 0
    has_sparse = len(chunk.entry_starts) > 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, first = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, False, scratch)
        _predict(scratch, count, coef, last, wanted == SCORE)
        _predict_rest(chunk, first, count, coef, offset, block)
        if wanted == START:
            _start_from_response(block, count, model, last)
        _invert_link(block, count, model.link, wanted == START, sums.totals)
        if wanted == SCORE:
            _score_rows(block, count, model, last)
            _add_dense_score(scratch, count, last, sums.gram[0])
            if has_sparse:
                add_sparse_score(chunk, first, count, block[len(block) - _SCORES], sums.gram[0])
            continue
        _weigh_rows(block, count, model, last, sums.totals)
        if len(working):
            weights, residuals = working[0, row:], working[1, row:]
            for i in range(count):
                root = block[0, i]
                weights[i], residuals[i] = root * root, block[last, i] / root if root else 0.0
        _weigh_slots(block, count, last, sums.reach)
        add_dense(scratch, count, sums.gram)
        if has_sparse:
            add_sparse(chunk, first, 0, count, block, sums.gram)
            _extend_sparse_reach(chunk, first, count, block, sums.reach)
    return checksum


@kernel
def tally_counts(y: ReadVector, weights: ReadVector, sums: Matrix) -> bool:
    """Add each weight, or 1, to the column of `sums` that y names, and say whether all y do.

    Values take the four rows of `sums` in turn: one would make each wait for the last.
    """
    for i in range(len(y)):
        if not 0.0 <= y[i] < sums.shape[1] or int(y[i]) != y[i]:
            return False
        sums[i & 3, int(y[i])] += weights[i] if len(weights) else 1.0
    return True


@vectorised()
def _respond(
    code: Code, block: Buffer, count: Value, model: FamilyValues, last: Value, deviances: Buffer
) -> None:
    """Turn a tile of predictors in the spare slots into the rows' scores, adding up deviances."""
    height = block.shape[0]
    with code.loop(0, TILE) as k:
        total = Register(code.splat(0.0))
        with code.loop(0, count, LANES) as row:
            given = (
                block.load((slot, row)) for slot in (height - SPARE + k, last, height - WEIGHT)
            )
            scores, _, deviance = emit_terms(code, model, *given)
            total.value += deviance
            block.store((height - SPARE + k, row), scores)
        deviances[k] += total.value.fold()


@vectorised()
def add_dense_scores(code: Code, block: Buffer, count: Value, last: Value, scores: Buffer) -> None:
    with code.loop(0, last, TILE) as left:
        emit_tile(code, block, count, scores, block.shape[0] - SPARE, left, code.value(0))


@kernel
def add_scores(
    chunk: Chunk,
    shift: ReadVector,
    coefs: ReadMatrix,
    offset: ReadVector,
    model: KernelFamily,
    scratch: Scratch,
    scores: Matrix,
    deviances: Vector,
) -> int:
    """Add the score ZᵀWe and the deviance at each row of `coefs`, and return the chunk's hash.

    `coefs` and `scores` are (a multiple of TILE, slots).
    """
    block, last, checksum = scratch.block, chunk.n_dense - 1, 0
    spare, has_sparse = len(block) - SPARE, len(chunk.entry_starts) > 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, first = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, False, scratch)
        for top in range(0, len(coefs), TILE):
            combine(scratch, count, coefs, top, 0, last)
            if has_sparse:
                combine_sparse(chunk, first, count, coefs, top, block)
            for k in range(TILE if len(offset) else 0):
                add_offset(offset[first:], count, block[0], block[spare + k])
            _respond(block, count, model, last, deviances[top:])
            add_dense_scores(block, count, last, scores[top:])
            for k in range(TILE if has_sparse else 0):
                add_sparse_score(chunk, first, count, block[spare + k], scores[top + k])
    return checksum
