import numpy as np
import pytest

from qd4v_dense.data.sizing import are_whole_scenes


def extents(sides, power):
    noise = np.random.default_rng(0).uniform(0.7, 1.4, len(sides))
    return [(side, 0.1 * side**power * own) for side, own in zip(sides, noise, strict=True)]


@pytest.mark.parametrize("sides", [[512] * 3, [512] * 8 + [90], [480, 500, 512, 520, 540]])
def test_images_of_one_size_have_a_fixed_scale(sides):
    assert not are_whole_scenes(sides, extents(sides, 1))


@pytest.mark.parametrize("sides", [[128] * 10 + [1024] * 2, list(range(300, 2000, 150))])
def test_mixed_sizes_are_whole_scenes_unless_the_labels_keep_their_size(sides):
    assert are_whole_scenes(sides, extents(sides, 1))
    assert are_whole_scenes(sides, [])
    assert not are_whole_scenes(sides, extents(sides, 0))
