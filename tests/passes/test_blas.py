from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.linalg  # noqa: F401
from threadpoolctl import threadpool_info, threadpool_limits

from fastreg.passes.blas import one_blas_thread


def counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def threads():
    """Two live threads, while the main one has set BLAS to three."""
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        if counts() != {3}:
            pytest.skip("this BLAS has no threads to set")
        yield one, two


def test_the_limit_holds_in_any_thread_and_the_last_to_leave_lifts_it(threads):
    uses = [(thread, one_blas_thread()) for thread in threads]
    before = [thread.submit(counts).result() for thread in threads]
    for thread, use in uses:
        thread.submit(use.__enter__).result()
    for thread, use in uses:
        assert thread.submit(counts).result() == {1}
        thread.submit(use.__exit__, None, None, None).result()
    assert [thread.submit(counts).result() for thread in threads] == before


def test_the_user_can_still_set_a_limit_from_another_thread():
    def limited():
        with threadpool_limits(3, "blas"):
            return counts()

    with ThreadPoolExecutor(1) as thread:
        before = thread.submit(limited).result()
        with one_blas_thread():
            pass
        assert thread.submit(limited).result() == before


def test_a_setting_made_meanwhile_is_kept(threads):
    with one_blas_thread():
        threadpool_limits(2, "blas")
    assert counts() == {2}


def test_a_thread_that_holds_a_limit_stays_in_charge_of_it(threads):
    def limited():
        with threadpool_limits(2, "blas"):
            return counts()

    before = threads[0].submit(limited).result()
    with one_blas_thread():
        assert counts() == {1}
    assert threads[0].submit(limited).result() == before
