import pytest

from qd4v_core.fitting.optimisers import lr_factor
from qd4v_pretrain.train.optimisation import average_decay


def test_the_rate_warms_up_and_then_decays():
    factors = [lr_factor(step, 100, 0.2) for step in (0, 10, 20, 60, 100)]
    assert factors == pytest.approx([0.01, 0.505, 1, 0.5, 0])


def test_the_average_has_the_published_decay_at_the_published_length():
    assert average_decay(0.25, 20 * (1_281_167 // 128)) == pytest.approx(0.99998, abs=1e-7)
    assert average_decay(0.25, 2) == 0
