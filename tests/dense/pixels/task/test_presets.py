import numpy as np
import pytest
import seg_samples  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.models.defaults import PRESETS
from qd4v_core.models.loading import parse_sources
from qd4v_core.progress import in_words
from qd4v_dense.pixels.task.presets import Profile, choose, thinness


def members(preset, images=100, size=(360, 480), thin=0.0):
    return parse_sources(choose(preset, Profile(images, size, thin))["model.backbone.source"])


@given(
    st.sampled_from(PRESETS),
    st.integers(2, 10**6),
    st.tuples(st.integers(1, 8000), st.integers(1, 8000)),
    st.floats(0, 1),
)
def test_any_data_gets_valid_members_with_dinov2_first(preset, images, size, thin):
    found = members(preset, images, size, thin)
    assert "dinov2" in found[0][0]
    assert (len(found) == 1) == (preset == "fast" or (preset == "default" and images >= 128))


def test_smaller_images_are_seen_larger():
    def scale(*arguments, **changes):
        return members(*arguments, **changes)[0][1]

    assert scale("default", size=(180, 240)) > 1.3 > 0.7 > scale("default", size=(1000, 1000))
    assert scale("fast") < scale("default") < scale("best")


def test_thin_labels_do_not_pay_for_the_larger_vit():
    assert "base" in members("default")[0][0]
    assert "small" in members("default", thin=0.5)[0][0]


@pytest.mark.parametrize(("thin", "added"), [(0, "vit_large"), (0.5, "sam2")])
@pytest.mark.parametrize("images", [10, 500])
def test_best_has_the_defaults_networks_and_one_more(thin, added, images):
    default, best = ({x for x, _ in members(own, images, thin=thin)} for own in ("default", "best"))
    (more,) = best - default
    assert default < best
    assert added in more


def test_named_backbones_get_only_a_schedule():
    chosen = choose("default", Profile(50, (400, 400), 0.5), named=True)
    assert not [key for key in chosen if key.startswith("model.backbone")]


def test_thin_labels_get_heads_at_full_resolution():
    line, block = np.zeros((2, 100, 100), np.uint8)
    line[:, 50:54], block[20:80, 20:80] = 1, 1
    assert thinness([line], 2) == 0.5
    assert thinness([np.where(line, 1, 255).astype(np.uint8), block * 0], 2) == 0
    strides = [
        choose("default", Profile(50, (400, 400), thinness([x], 2)))["model.decode_head.stride"]
        for x in (line, block)
    ]
    assert strides == [1, 2]


@pytest.mark.parametrize(
    ("seconds", "words"), [(2, "10 seconds"), (200, "3 minutes"), (9000, "2.5 hours")]
)
def test_times_are_rounded(seconds, words):
    assert in_words(seconds) == words


@pytest.mark.parametrize(
    ("preset", "images", "thin", "flip", "turns"),
    [
        ("default", 16, 0.1, "auto", "auto"),
        ("default", 16, 0.5, True, None),
        ("default", 17, 0.1, False, None),
        ("best", 17, 0.5, True, None),
        ("fast", 5, 0.1, False, None),
    ],
)
def test_only_a_few_broad_labels_pay_for_a_trial_of_views(preset, images, thin, flip, turns):
    chosen = choose(preset, Profile(images, (400, 400), thin))
    assert (chosen["train_cfg.flip"], chosen.get("train_cfg.turns")) == (flip, turns)
