import itertools
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qd4v
from qd4v_core.parallel.lanes import (
    advance_together,
    lanes_now,
    lanes_on,
    limit_threads,
    rest_idle_threads,
    side_by_side,
)
from qd4v_tools.scenes import draw_scene

CPU = torch.device("cpu")
LARGE = 10**6


@pytest.mark.parametrize(("threads", "lanes"), [(1, 1), (2, 2), (6, 3), (7, 1), (16, 4)])
def test_lanes_share_the_cores_evenly(threads, lanes):
    with limit_threads(threads):
        assert (lanes_on(CPU), lanes_on(torch.device("meta"))) == (lanes, 1)


@given(st.lists(st.sampled_from([1, 2, 3, LARGE]), max_size=12))
def test_the_results_are_maps_and_a_large_item_is_alone_on_all_cores(items):
    busy = set()

    def work(numbered):
        number, item = numbered
        busy.add(number)
        assert len(busy) <= (1 if item == LARGE else 2)
        found = (number, lanes_now(), torch.get_num_threads(), torch.is_grad_enabled())
        busy.remove(number)
        return found

    with limit_threads(2):
        with side_by_side(work, enumerate(items), CPU, lambda x: x[1]) as results:
            found = list(results)
        assert torch.get_num_threads() == 2
    alone = [x == LARGE or len(items) == 1 for x in items]
    assert found == [(i, 1, 2, False) if x else (i, 2, 1, False) for i, x in enumerate(alone)]


def test_two_items_are_at_work_together_and_few_are_read_ahead():
    together, read = threading.Barrier(2, timeout=10), []
    items = (read.append(number) for number in range(100))
    with limit_threads(2), side_by_side(lambda _: together.wait(), items, CPU, lambda _: 1) as done:
        assert sorted([next(done), next(done)]) == [0, 1]
        assert len(read) <= 5
        together.abort()


def test_an_error_comes_in_its_turn_and_the_threads_end():
    before, found = threading.active_count(), []
    with limit_threads(2):
        working = side_by_side(lambda x: 6 // x, [3, 2, 0, 1], CPU, lambda _: 1)
        with pytest.raises(ZeroDivisionError), working as results:
            found.extend(results)
        assert torch.get_num_threads() == 2
    assert (found, threading.active_count()) == ([2, 3], before)


@pytest.mark.lengthy
def test_a_segmenter_is_the_same_in_lanes(scenes, backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("QD4V_PRECISION", "float32")
    monkeypatch.setenv("QD4V_CACHE_GB", "0")
    images = [draw_scene(size, 0)[0] for size in ((100, 75), (60, 90), (900, 700), (80, 80))]
    found = []
    for threads in (1, 2):
        run = tmp_path / str(threads)
        with limit_threads(threads):
            metrics = qd4v.train_seg("folder_qd.py", data=scenes, backbone=backbone, work_dir=run)
            found.append((metrics["fused"], qd4v.load(run)(images)))
    assert found[1][0] == pytest.approx(found[0][0], abs=0.2)
    for one, two in zip(found[0][1], found[1][1], strict=True):
        assert np.mean(one.mask == two.mask) > 0.99


def test_idle_threads_leave_their_cores_to_another_library():
    with limit_threads(2):
        torch.ones(10**6).add_(1)
        rest_idle_threads()
        before = time.process_time()
        time.sleep(0.25)
    assert time.process_time() - before < 0.05  # of the processor's time, so a busy machine passes


@given(st.lists(st.integers(0, 9), max_size=5))
def test_each_run_takes_all_its_steps_and_has_one_core_if_there_are_enough(lengths):
    seen, steps = [[] for _ in lengths], []

    def run(length, own):
        for step in range(length):
            own.append((step, torch.get_num_threads(), torch.is_grad_enabled()))
            yield

    with limit_threads(2):
        advance_together(list(map(run, lengths, seen)), CPU, lambda: steps.append(1))
    threads = 1 if len(lengths) > 1 else 2
    assert seen == [[(step, threads, False) for step in range(length)] for length in lengths]
    assert len(steps) == sum(lengths)


def test_a_run_that_fails_stops_the_others():
    with limit_threads(2), pytest.raises(ZeroDivisionError):
        advance_together([itertools.count(), (1 / x for x in (1, 0))], CPU, lambda: None)
