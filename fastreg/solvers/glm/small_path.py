"""The shortest way along a penalised GLM's path, for rows that take only microseconds to read."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import Rows, kernel_vector
from fastreg.kernels import small_path
from fastreg.kernels.chunk import new_scratch
from fastreg.kernels.newton import N_WORK_LINES, Iterate
from fastreg.kernels.penalty import Penalty
from fastreg.kernels.scoring import INFORMATION, Model, Sums
from fastreg.kernels.support import aligned_lines, new_support
from fastreg.passes.glm import pass_time
from fastreg.solvers.glm.proximal import Follower, Iterates, Loss

_LONGEST_PASS = 1e5  # nanoseconds; beyond this, it pays to share passes among λ and threads
_MOST_COLUMNS = 60


def is_small(rows: Rows) -> bool:
    is_plain = rows.stream is None and rows.device is None and len(rows.slots) <= _MOST_COLUMNS
    return is_plain and rows.n_rows * pass_time(rows, INFORMATION) <= _LONGEST_PASS


def describe_loss(
    rows: Rows, model: Model, shift: Floats, leads: Floats, inverse: Floats, divisor: float,
    intercept: bool,
) -> small_path.Loss:  # fmt: skip
    offset, slots = kernel_vector(rows.offset, 0, rows.n_rows).copy(), rows.slots[1:-1].copy()
    return small_path.Loss(
        model, rows.shift_by_slot(shift), offset, slots, leads, inverse, divisor, intercept
    )


class SmallFollower:
    """Does as a `Follower` does, and leaves to one any λ from the first that needs more care."""

    def __init__(self, loss: Loss, coef: Floats, rows: Rows, described: small_path.Loss) -> None:
        self._loss, self._coef, self._rows, self._described = loss, coef, rows, described
        self._piece, width = rows.piece(0, rows.n_rows), len(coef) - 1
        support, size = new_support(width), rows.n_slots
        work = aligned_lines(N_WORK_LINES, len(support.members))
        self._room = small_path.Room(
            new_scratch(rows.n_dense),
            Sums(np.zeros((size, size)), np.zeros(size), np.zeros(3)),
            np.zeros(size),
            aligned_lines(width, width),
            Iterate(np.zeros(width), np.zeros(width), work),
            support,
        )

    def follow(
        self, penalty: Penalty, lambdas: Floats, advance: Callable[[float], None] | None = None
    ) -> Iterates:
        count, start = len(lambdas), self._coef[None].copy()
        answers = small_path.Answers(*np.empty((2, count, start.size)), *np.empty((2, count)))
        n_solved, checksum = small_path.follow_path(
            self._piece.chunk, self._described, penalty, lambdas / self._loss.unit,
            penalty.slack.min(initial=np.inf), start, self._room, answers,
        )  # fmt: skip
        self._rows.verify(checksum)
        if n_solved < count:
            careful = Follower(self._loss, answers.coefs[n_solved - 1] if n_solved else self._coef)
            for lines, rest in zip(
                answers, careful.follow(penalty, lambdas[n_solved:]), strict=True
            ):
                lines[n_solved:] = rest
        self._coef = answers.coefs[-1].copy()
        if advance is not None:
            advance(1.0)
        return Iterates(*answers)
