import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qd4v_pretrain.core.work.prefetching import ahead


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
