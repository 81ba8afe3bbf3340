import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.pixels.student.crops import Targets
from qd4v_dense.pixels.student.head import PyramidHead
from qd4v_dense.pixels.student.training import student_loss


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
    targets.add((200 * teacher).byte(), teacher.float(), None)
    images, wanted = targets.batch(0, step, 3, stride)
    sure = wanted.amax(dim=1) > 0.7
    assert sure.sum() > 500
    assert (F.avg_pool2d(images, stride).argmax(dim=1) == wanted.argmax(dim=1))[
        sure
    ].float().mean() > 0.998
    assert torch.equal(images, targets.batch(0, step, 3, stride)[0])


def test_labels_outvote_an_unsure_teacher_but_not_where_they_are_ignored(tmp_path):
    teacher = torch.tensor([0.1, 0.6, 0.2, 0.1]).view(4, 1, 1).repeat(1, 1, 2)
    targets = Targets(tmp_path, 4, flip=False)
    targets.add(torch.zeros(3, 1, 2).byte(), teacher, torch.tensor([[3, 255]]).byte())
    assert np.fromfile(tmp_path / "0", np.uint8).reshape(2, 9)[:, 3].tolist() == [3, 1]


@pytest.mark.parametrize(("stride", "size"), [(1, (38, 50)), (2, (19, 25))])
def test_the_head_gives_logits_at_its_stride(stride, size):
    maps = [torch.rand(1, 8, -(-37 // x), -(-50 // x)) for x in (4, 8, 16, 32)]
    head = PyramidHead([8] * 4, 5, stride).eval()
    assert head([*maps, torch.rand(1, 3, 37, 50)]).shape == (1, 5, *size)
