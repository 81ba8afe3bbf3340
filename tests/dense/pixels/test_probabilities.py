import pytest
import torch
from torch.nn import functional as F

from qd4v_dense.pixels.probabilities import Calibrator, confidence_of, fit_calibrator

PRIORS = torch.tensor([0.9, 0.09, 0.01])


def pixels(seed, count=60_000):
    """Labels, and the logarithms of their true probabilities."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(PRIORS, count, True, generator=generator)
    evidence = 2 * F.one_hot(labels, 3) + torch.randn(count, 3, generator=generator)
    return labels, (2 * evidence + PRIORS.log()).log_softmax(dim=1)


@pytest.mark.parametrize(("sharpness", "balance"), [(1, 0.5), (2, 0), (0.6, 0.25)])
def test_a_rare_class_is_right_as_often_as_its_confidence_says(sharpness, balance):
    offsets = balance * (PRIORS.max() / PRIORS).log()
    (labels, held_out), (truth, reported) = pixels(0), pixels(1)
    held_out, reported = (
        (sharpness * x + offsets).log_softmax(dim=1) for x in (held_out, reported)
    )
    calibrator = fit_calibrator(held_out, F.one_hot(labels).float(), offsets, 10)

    def gap(calibrator):
        mask, probabilities = calibrator.classify(reported.T[:, None])
        assert torch.equal(mask[0].long(), reported.argmax(dim=1))
        rare = mask[0] == 2
        return (
            confidence_of(mask, probabilities)[0, rare].mean() - (truth[rare] == 2).float().mean()
        )

    assert gap(calibrator).abs() < 0.04 < gap(Calibrator()).abs()


def test_a_class_that_no_held_out_image_shows_keeps_its_probability():
    labels, logits = pixels(0)
    clear = (labels != 2) & (logits[:, 2] < -7)
    counts = F.one_hot(labels[clear], 3).float()
    calibrator = fit_calibrator(logits[clear], counts, torch.zeros(3), 2)
    sure = torch.tensor([0.05, 0.05, 0.9]).log()[:, None, None]
    assert calibrator.classify(sure)[1][2] > 0.7


def test_a_sample_with_no_mistake_gives_finite_numbers():
    counts = torch.eye(2).repeat(50, 1)
    found = fit_calibrator((9 * counts).log_softmax(dim=1), counts, torch.zeros(2), 1)
    assert torch.tensor(found).abs().max() < 10
