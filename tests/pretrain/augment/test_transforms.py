import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import DEVICES
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from qd4v_core.errors import InputError
from qd4v_pretrain.augment.transforms import DRAWS, PUBLISHED, RADAR, crop_boxes, read_transforms

OTHERS = ["vflip", "shift", "saturation", "hue", "RandomPerspective(0.6, p=1)"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("text", [*dict.fromkeys(PUBLISHED + RADAR), *OTHERS])
def test_a_transform_always_applies_and_a_view_depends_on_its_own_draws_alone(text, device):
    torch.manual_seed(0)
    (transform,) = read_transforms([text])
    images, draws = (
        torch.rand(4, 3, 32, 32).to(device),
        (0.1 + 0.8 * torch.rand(4, DRAWS)).to(device),
    )
    views = transform.apply(images, draws)
    assert (views - images).flatten(1).abs().amax(dim=1).min() > 1e-3
    assert 0 <= views.min() <= views.max() <= 1.001
    torch.testing.assert_close(transform.apply(images[2:], draws[2:]), views[2:], atol=2e-3, rtol=0)


def test_crop_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    left, top, width, height = crop_boxes(torch.rand(2000, DRAWS), 0.08, 1)
    image = torch.empty(1, 500, 500)
    theirs = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    for found, expected in zip((top, left, height, width), torch.tensor(theirs).T, strict=True):
        assert ks_2samp(found, expected / 500).statistic < 0.06


def test_a_range_given_in_brackets_replaces_the_usual_one():
    (turn,) = read_transforms(["rotation(90, 90)"])
    images = torch.rand(1, 3, 8, 8)
    turned = turn.apply(images, torch.rand(1, DRAWS))
    torch.testing.assert_close(turned, images.rot90(1, (2, 3)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["gray"], "Did you mean 'grey'"),
        (["rotation(-10", "10)"], "put quotes"),
        (["crop(0.5, 2)"], "from 0.001 to 1"),
        (["crop(0.9, 0.5)"], "numbers like"),
        (["flip(1)"], "no values"),
        (["flip", "flip"], "each once"),
        ([], "one or more"),
        (["Resize(8)"], "changes an image's shape"),
        (["RandomInvert(q=1)"], "fails on"),
        (["blur(print(1), 2)"], "plain values"),
    ],
)
def test_a_wrong_transform_is_explained(texts, cause):
    with pytest.raises(InputError, match=cause):
        read_transforms(texts)


@given(st.sampled_from(["blur", "scale", "jitter", ""]), st.text("0129.,-e()[]*=x ", max_size=9))
def test_any_text_gives_a_working_transform_or_a_clear_error(name, rest):
    try:
        (transform,) = read_transforms([name + rest])
    except InputError as error:
        assert "transforms" in str(error)
    else:
        assert transform.apply(torch.rand(1, 3, 32, 32), torch.rand(1, DRAWS)).isfinite().all()
