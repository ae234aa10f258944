"""Tasks are merged in order, and errors come out as they would on one thread."""

import threading
import time

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from fastreg.passes.blas import one_blas_thread
from fastreg.passes.threads import run_in_order

TASKS = [[i, i] for i in range(40)]


def uneven_sum(steps):
    total = sum(steps)
    time.sleep(0.003 * (total % 6 == 0))
    return total


def test_results_are_merged_in_order_by_several_threads():
    merged, workers = [], set()

    def work(steps):
        workers.add(threading.get_ident())
        return uneven_sum(steps)

    run_in_order(TASKS, work, merged.append, threads=4)
    assert merged == list(range(0, 80, 2))
    assert 1 < len(workers) <= 4


@pytest.mark.parametrize("threads", [1, 5])
def test_the_earliest_error_is_raised(threads):
    def work(steps):
        if (total := uneven_sum(steps)) >= 12:
            raise ValueError(f"task {total // 2}.")

    with pytest.raises(ValueError, match=r"task 6\."):
        run_in_order(TASKS, work, lambda _: None, threads)


def test_the_blas_limit_lasts_until_the_last_user_leaves():
    def counts():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    with threadpool_limits(2):
        before = counts()
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert min(counts()) == 1
        second.__exit__(None, None, None)
        assert counts() == before
