from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from qd4v_pretrain.augment.transforms import PUBLISHED
from qd4v_pretrain.train.order import Order
from qd4v_pretrain.train.recipe import Recipe


@given(st.integers(2, 40), st.integers(1, 6), st.integers(1, 4))
def test_an_epoch_sees_an_image_once_and_a_batch_is_used_at_most_reuse_times(count, epochs, reuse):
    order = Order(count, Recipe(steps=None, epochs=epochs, batch_size=4, reuse=reuse))
    batches = [order.batch_at(step) for step in range(order.steps)]
    assert len(batches) == epochs * max(1, count // 4)
    for start in range(0, len(batches), order.per_epoch):
        seen = [
            index for b in batches[start : start + order.per_epoch] for index, _ in order.keys(b)
        ]
        assert len(set(seen)) == min(count, len(seen))
    assert max(Counter(batches).values()) <= reuse
    assert set(batches) == set(range(order.distinct))
    assert len({key for batch in batches for key in order.keys(batch)}) == 4 * order.distinct


def test_batches_take_the_transforms_in_turn():
    order = Order(100, Recipe(transforms=list(PUBLISHED), transforms_per_step=2))
    assert Counter(k for batch in range(5) for k in order.transforms(batch)) == dict.fromkeys(
        range(5), 2
    )
