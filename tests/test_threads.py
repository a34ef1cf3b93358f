import multiprocessing
import threading
from functools import partial

import pytest
import torch as th

from sb3_ais.threads import allowed_threads, few_threads, share_out


@pytest.fixture(autouse=True)
def two_threads():
    threads = th.get_num_threads()
    th.set_num_threads(2)
    yield
    th.set_num_threads(threads)


def meet():
    """Run two tasks that can end only if they run at once. Return what each found."""
    barrier = threading.Barrier(2, timeout=60)

    def task():
        barrier.wait()
        return th.get_num_threads(), th.is_grad_enabled(), th.is_inference_mode_enabled()

    return share_out([task, task])


def test_tasks_run_at_once_on_one_of_torchs_threads_each():
    assert meet() == [(1, False, False)] * 2 and th.get_num_threads() == 2
    with few_threads(True), th.inference_mode():
        assert meet() == [(1, False, True)] * 2 and allowed_threads() == 2


def test_the_users_limit_holds():
    th.set_num_threads(1)
    assert set(share_out([threading.get_ident] * 50)) == {threading.get_ident()}


def test_results_come_in_order_and_errors_reach_the_caller():
    assert share_out([partial(int, number) for number in range(100)]) == list(range(100))
    barrier, caller = threading.Barrier(2, timeout=60), threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        share_out([lambda: barrier.wait() / (threading.get_ident() == caller)] * 2)
    assert th.get_num_threads() == 2


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="No fork here")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_process_has_threads_of_its_own():
    expected = meet()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(meet).get(120) == expected
