"""Counts over two-class outcomes. They do not branch on a row's class, which is random."""

from fastreg.kernels.jit import ReadVector, Vector, kernel, reduction


@reduction
def count_calls(
    events: ReadVector, others: ReadVector, predicted: ReadVector, threshold: float
) -> tuple[float, float, float, float]:
    """Weigh the events above `threshold` and not above it, and then the other outcomes."""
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
    """Count the pairs in which a value of `first` exceeds one of `second`. Both are sorted."""
    i = j = wins = 0
    while i < len(first) and j < len(second):
        is_above = int(first[i] > second[j])
        wins += (1 - is_above) * j
        i, j = i + 1 - is_above, j + is_above
    return wins + (len(first) - i) * len(second)
