import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.pixels.student.crops import Batch, Targets
from qd4v_dense.pixels.student.head import PyramidHead
from qd4v_dense.pixels.student.training import feature_loss, steps_for, student_loss


def test_the_loss_is_weighted_cross_entropy_and_soft_iou_within_the_image():
    torch.manual_seed(0)
    logits, wanted = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 4, 5).softmax(dim=1)
    wanted[..., -1], weights = 0, torch.tensor([1.0, 2, 3])
    found, soft = (x[..., :-1].permute(0, 2, 3, 1).reshape(-1, 3) for x in (logits, wanted))
    best, chances = soft.argmax(dim=1), found.softmax(dim=1)
    entropy = F.cross_entropy(found, soft, reduction="none") @ weights[best] / weights[best].sum()
    ious = [
        chances[best == k, k].sum() / ((best == k).sum() + chances[best != k, k].sum() + 1)
        for k in range(3)
    ]
    expected = entropy + 1 - sum(ious) / 3
    assert student_loss(logits, wanted, weights) == pytest.approx(expected.item(), abs=1e-5)


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([(40, 50), (300, 220)]), st.sampled_from([1, 2]))
def test_a_crops_target_lies_on_its_image(tmp_path_factory, step, size, stride):
    """Each class is a primary colour, which no change of colour turns into another."""
    blocks = torch.randint(3, (1, 1, 5, 5), generator=torch.Generator().manual_seed(step))
    teacher = F.one_hot(F.interpolate(blocks.float(), size)[0, 0].long(), 3).permute(2, 0, 1)
    targets = Targets(tmp_path_factory.mktemp("targets"), 3, flip=True)
    targets.add((200 * teacher).byte(), teacher.float(), F.avg_pool2d(teacher.float(), 2), None)
    images, wanted, features = targets.batch(0, step, 3, stride)
    sure = wanted.amax(dim=1) > 0.7
    assert sure.sum() > 500
    assert (F.avg_pool2d(images, stride).argmax(dim=1) == wanted.argmax(dim=1))[
        sure
    ].float().mean() > 0.998
    cells = F.avg_pool2d(wanted, 16 // stride)
    pure = cells.amax(dim=1) > 0.9
    assert torch.equal(cells.argmax(dim=1)[pure], features.argmax(dim=1)[pure])
    assert pure.any() or size == (40, 50)
    assert torch.equal(images, targets.batch(0, step, 3, stride)[0])


def test_labels_outvote_an_unsure_teacher_but_not_where_they_are_ignored(tmp_path):
    teacher = torch.tensor([0.1, 0.6, 0.2, 0.1]).view(4, 1, 1).repeat(1, 1, 2)
    targets = Targets(tmp_path, 4, flip=False)
    targets.add(torch.zeros(3, 1, 2).byte(), teacher, teacher, torch.tensor([[3, 255]]).byte())
    assert np.fromfile(tmp_path / "0", np.uint8).reshape(2, 9)[:, 3].tolist() == [3, 1]


def test_features_are_centred_over_all_images_and_share_one_scale(tmp_path):
    targets = Targets(tmp_path, 2, flip=False)
    for own in ([10.0, 1], [16.0, 9]):  # these lie 3 and 4 from their means
        features = torch.tensor(own).view(2, 1, 1).expand(2, 3, 3)
        targets.add(torch.zeros(3, 40, 40).byte(), torch.ones(2, 40, 40) / 2, features, None)
    found = targets.batch(0, 0, 2, 2).features.abs().movedim(1, 3)
    torch.testing.assert_close(found, (torch.tensor([3, 4]) / 12.5**0.5).expand_as(found))


def test_features_beyond_an_images_edge_do_not_count():
    chances, guess = torch.full((1, 2, 4, 8), 0.5), torch.tensor([[[[2.0, 50]], [[4, 50]]]])
    chances[..., 4:] = 0
    assert feature_loss(guess, Batch(None, chances, torch.zeros(1, 2, 1, 2))) == 10


def test_more_images_get_more_steps_up_to_a_limit():
    assert [steps_for([(480, 360)] * count) for count in (5, 200, 9000)] == [800, 1250, 3000]


@pytest.mark.parametrize(("stride", "size"), [(1, (38, 50)), (2, (19, 25))])
def test_the_head_gives_logits_at_its_stride(stride, size):
    maps = [torch.rand(1, 8, -(-37 // x), -(-50 // x)) for x in (4, 8, 16, 32)]
    head = PyramidHead([8] * 4, 5, stride).eval()
    assert head([*maps, torch.rand(1, 3, 37, 50)]).shape == (1, 5, *size)
