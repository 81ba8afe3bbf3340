from itertools import combinations

import numpy as np
import pytest
import torch
from samples import DEVICES
from sklearn.metrics import jaccard_score
from torch.nn import functional as F

from qd4v_dense.pixels.calibration import Calibration
from qd4v_dense.pixels.fusion import Fuser, Fusion

# A rare class that is never the likelier one, though it fills 40% of its cells.
COUNTS = torch.tensor([[100.0, 0, 0]] * 20 + [[60, 40, 0]])


def calibrated(logits, counts, device="cpu", **settings):
    names = [*(f"member {i}" for i in range(len(logits) - 1)), "baseline"]
    fuser = Fuser(Fusion(**settings), names, counts.shape[1]).to(device)
    fuser.class_pixels.copy_(counts.sum(dim=0))
    calibration = Calibration(fuser, counts.to(device), torch.arange(len(counts), device=device))
    record = calibration.apply([own.to(device) for own in logits])
    return fuser.cpu(), record


def noisy(outputs, seed=0, cells=3000):
    torch.manual_seed(seed)
    counts = F.one_hot(torch.randint(4, (cells,))).float()
    return [2 * counts + (1 + i / 4) * torch.randn(cells, 4) for i in range(outputs)], counts


def test_the_automatic_balance_rescues_a_rare_class_but_not_an_unseen_one():
    logits = (COUNTS + 0.01).log()
    fuser, record = calibrated([logits] * 2, COUNTS)
    assert record["balance"] == 0.2
    assert (logits + fuser.offsets).argmax(dim=1).tolist() == [0] * 20 + [1]
    assert fuser.offsets[2] == 0
    assert not calibrated([logits] * 2, COUNTS, balance=0)[0].offsets.any()


def test_the_published_fusion_is_least_squares_on_the_members_unless_there_are_none():
    logits, counts = noisy(3)
    published = {"method": "least_squares", "baseline": False, "per_class": False}
    design = torch.stack([own.softmax(dim=1).flatten() for own in logits[:2]], dim=1)
    literal = np.linalg.lstsq(design.numpy(), counts.flatten().numpy(), rcond=None)[0]
    found = calibrated(logits, counts, **published)[0].branch_weights()
    assert found == pytest.approx([*literal, 0], abs=1e-4)
    assert calibrated(logits[:1], counts, **published)[0].branch_weights() == [1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_class_gets_its_own_weights_where_one_output_knows_it_better(device):
    logits, counts = noisy(1)
    logits = [logits[0] + 0.5 * torch.randn_like(logits[0]) for _ in range(2)]
    logits[0][:, 3] = 8 * counts[:, 3] - 3
    logits[1][:, 0] = 8 * counts[:, 0] - 3
    fuser, record = calibrated(logits, counts, device, per_class=True)
    assert {0, 3} <= set(record["own_weights"])
    assert fuser.weights[0, 3] > 0.6 > 0.4 > fuser.weights[0, 0]
    torch.testing.assert_close(fuser.weights.sum(dim=0), torch.ones(4))
    assert calibrated(logits, counts, per_class=False)[0].weights.std(dim=1).max() == 0


def test_noise_seldom_gives_a_class_its_own_weights():
    found = [calibrated(*noisy(3, seed, 300), per_class=True)[1] for seed in range(10)]
    assert sum(len(record["own_weights"]) for record in found) <= 4  # of 40


def test_every_subset_has_the_score_of_its_weights_and_the_best_of_a_size_comes_first():
    logits, counts = noisy(3)
    fuser, record = calibrated(logits, counts, balance=0)
    rows = record["subsets"]
    every = {subset for size in (1, 2, 3) for subset in combinations(fuser.names, size)}
    assert {tuple(row["branches"]) for row in rows} == every
    assert rows == sorted(rows, key=lambda row: (len(row["branches"]), -row["mIoU"]))
    for row in rows:
        pairs = zip(row["branches"], row["weights"], strict=True)
        fused = sum(w * logits[fuser.names.index(name)].softmax(dim=1) for name, w in pairs)
        literal = jaccard_score(counts.argmax(dim=1), fused.argmax(dim=1), average="macro")
        assert row["mIoU"] == pytest.approx(100 * literal)


def test_among_many_outputs_subsets_grow_from_the_best():
    rows = calibrated(*noisy(9))[1]["subsets"]
    assert len(rows) == sum(range(10))
    assert all("member 0" in row["branches"] for row in rows[9:])
