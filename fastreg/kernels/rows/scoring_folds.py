"""Predicting each row by its own fold's models, and adding up the errors."""

from fastreg.kernels.jit import (
    Matrix,
    ReadIntVector,
    ReadMatrix,
    ReadVector,
    Vector,
    kernel,
    reduction,
)
from fastreg.kernels.rows.chunk import BLOCK_ROWS, Chunk, Scratch
from fastreg.kernels.rows.fold_gram import Matrices
from fastreg.kernels.rows.pack import pack

# Places in a fold's sums. The last five are taken about its first row, which the two before hold.
WEIGHT, SQUARED, ABSOLUTE, FIRST_OBSERVED, FIRST_PREDICTED = range(5)
OBSERVED, PREDICTED, OBSERVED_SQ, PREDICTED_SQ, PRODUCT, N_SUMS = range(5, 11)


@reduction
def predict_by_fold(
    chunk: Chunk,
    folds: ReadIntVector,
    shift: ReadVector,
    coef: Matrices,
    scratch: Scratch,
    out: Matrix,
) -> int:
    """out[i, m] += zᵢ · coef[folds[i], :, m], and return the chunk's hash.

    `coef` is (folds, slots, models). A negative fold skips its row.
    """
    block, checksum, n_models = scratch.block, 0, coef.shape[2]
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        checksum += pack(chunk, row, shift, False, scratch)
        for i in range(min(chunk.stop - row, BLOCK_ROWS)):
            at = row - chunk.start + i
            if folds[at] < 0:
                continue
            own, result = coef[folds[at]], out[at]
            if n_models == 1:
                total = 0.0
                for slot in range(chunk.n_dense):
                    total += own[slot, 0] * block[slot, i]
                result[0] += total
            else:
                for slot in range(chunk.n_dense):
                    value, slopes = block[slot, i], own[slot]
                    for model in range(n_models):
                        result[model] += slopes[model] * value
            if len(chunk.entry_starts):
                for entry in range(chunk.entry_starts[at], chunk.entry_starts[at + 1]):
                    slot, value = chunk.entry_slots[entry], chunk.entry_values[entry]
                    for model in range(n_models if slot >= 0 else 0):
                        result[model] += own[slot, model] * value
    return checksum


@kernel
def add_errors(
    observed: ReadVector,
    predicted: ReadMatrix,
    weights: ReadVector,
    folds: ReadIntVector,
    sums: Matrices,
) -> None:
    """Add Σw, Σwe², Σw|e| and the sums for cor(y, ŷ), where e = y − ŷ.

    `predicted` is (n, models), and `sums` is (folds, models, N_SUMS). No weights means ones.
    """
    for row in range(len(folds)):
        weight = weights[row] if len(weights) else 1.0
        if folds[row] < 0 or not weight > 0:
            continue
        for model in range(predicted.shape[1]):
            own, actual, guess = sums[folds[row], model], observed[row], predicted[row, model]
            if own[WEIGHT] == 0.0:
                own[FIRST_OBSERVED], own[FIRST_PREDICTED] = actual, guess
            error = actual - guess
            actual, guess = actual - own[FIRST_OBSERVED], guess - own[FIRST_PREDICTED]
            own[WEIGHT] += weight
            own[SQUARED] += weight * error * error
            own[ABSOLUTE] += weight * abs(error)
            own[OBSERVED] += weight * actual
            own[PREDICTED] += weight * guess
            own[OBSERVED_SQ] += weight * actual * actual
            own[PREDICTED_SQ] += weight * guess * guess
            own[PRODUCT] += weight * actual * guess


@reduction
def count_calls(
    events: ReadVector, others: ReadVector, predicted: ReadVector, threshold: float
) -> tuple[float, float, float, float]:
    """Return the weighted confusion matrix: TP, FN, FP and TN.

    A row has weights as an event and as the other outcome. It is called an event above `threshold`.
    """
    hits = misses = false_alarms = rejections = 0.0
    for i in range(len(predicted)):
        called = 1.0 * (predicted[i] > threshold)
        hits += events[i] * called
        misses += events[i] * (1.0 - called)
        false_alarms += others[i] * called
        rejections += others[i] * (1.0 - called)
    return hits, misses, false_alarms, rejections


@kernel
def separate(events: ReadVector, others: ReadVector, predicted: ReadVector, out: Vector) -> int:
    """Put the events' predictions first and the others' last, and return the number of events.

    Returns -1 unless each row is one event or one other outcome.
    """
    n_events, last = 0, len(out) - 1
    for i in range(len(out)):
        if (events[i] * others[i] != 0.0) | (events[i] + others[i] != 1.0):
            return -1
        out[n_events] = out[last - (i - n_events)] = predicted[i]
        n_events += events[i] > 0.0
    return n_events


@kernel
def count_wins(first: ReadVector, second: ReadVector) -> int:
    """Count the pairs in which a value of `first` exceeds one of `second`. Both are sorted.

    This is the Mann-Whitney U with ties left out, from which the AUC follows.
    """
    i = j = wins = 0
    while i < len(first) and j < len(second):
        is_above = int(first[i] > second[j])
        wins += (1 - is_above) * j
        i, j = i + 1 - is_above, j + is_above
    return wins + (len(first) - i) * len(second)
