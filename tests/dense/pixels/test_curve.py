import pytest
import torch

from qd4v_dense.pixels.calibration import Calibration
from qd4v_dense.pixels.curve import curve_of
from qd4v_dense.pixels.fusion import Fuser, Fusion


def test_each_point_has_its_held_out_score_and_the_slope_an_interval():
    torch.manual_seed(0)
    counts = torch.eye(3)[torch.multinomial(torch.tensor([8.0, 3, 1]), 3000, True)] * 4
    fuser = Fuser(Fusion(), ["baseline"], 3)
    fuser.class_pixels.copy_(counts.sum(dim=0))
    calibration = Calibration(fuser, counts, 7 * torch.randint(12, (3000,)))
    logits = {images: counts * images / 40 + torch.randn(3000, 3) for images in (5, 10, 20)}
    curve = curve_of(logits, calibration, "a head")
    assert curve["scores"] == pytest.approx([calibration.score(x) for x in logits.values()])
    assert curve["scored_on"] == 12
    assert 0 < curve["gain_interval"][0] < curve["gain_per_doubling"] < curve["gain_interval"][1]
