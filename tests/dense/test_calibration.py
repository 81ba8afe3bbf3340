import pytest
import torch

from qd4v_dense.calibration import Calibration, Fusion
from qd4v_dense.heads import FusedHeads

NAMES = ["member 0", "baseline"]
# A rare class that is never the likelier one, though it fills 40% of its cells.
COUNTS = torch.tensor([[100.0, 0, 0]] * 20 + [[60, 40, 0]])


def calibrated(balance, fusion=None, names=NAMES):
    heads = FusedHeads([1], len(names), 3)
    heads.class_pixels.copy_(COUNTS.sum(dim=0))
    calibration = Calibration(heads, fusion or Fusion(), names, balance)
    logits = (COUNTS + 0.01).log()
    for rows in (slice(10), slice(10, None)):
        calibration.add(torch.stack([logits[rows]] * len(names)), COUNTS[rows])
    return calibration.apply(), heads, logits + heads.heads[0].bias


def test_the_automatic_balance_rescues_a_rare_class_but_not_an_unseen_one():
    balance, heads, logits = calibrated("auto")
    assert balance == 0.2
    assert logits.argmax(dim=1).tolist() == [0] * 20 + [1]
    assert heads.heads[0].bias[2] == 0


def test_no_balance_leaves_the_heads_alone():
    assert not calibrated(0)[1].heads[0].bias.any()


def test_the_published_fusion_leaves_out_the_baseline_unless_it_is_alone():
    published = Fusion("least_squares", baseline=False)
    three = ["member 0", *NAMES]
    assert calibrated(0, published, three)[1].weights.tolist() == pytest.approx(
        [0.5, 0.5, 0], abs=0.01
    )
    assert calibrated(0, published, ["baseline"])[1].weights.tolist() == [1]
