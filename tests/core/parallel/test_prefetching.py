import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.parallel.prefetching import ahead


@given(st.lists(st.none() | st.integers() | st.just([])), st.integers(1, 4))
def test_it_gives_what_plain_iteration_does(items, count):
    assert list(ahead(items, count)) == items


def test_an_error_comes_after_the_items_before_it():
    found = []
    with pytest.raises(ZeroDivisionError):
        for item in ahead(6 // x for x in (1, 2, 0, 3)):
            found.append(item)
    assert found == [6, 3]


def test_the_next_item_is_made_meanwhile_and_a_left_iterator_stops():
    made, second = [], threading.Event()

    def items():
        for number in range(100):
            made.append(number)
            if number:
                second.set()
            yield number

    iterator = ahead(items())
    assert next(iterator) == 0
    assert second.wait(60)
    iterator.close()
    assert len(made) <= 3


def test_items_are_made_on_one_core_and_other_threads_keep_theirs():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        inside = [
            (x, torch.get_num_threads()) for x in ahead(torch.get_num_threads() for _ in "ab")
        ]
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
    assert inside == [(1, 3), (1, 3)]
