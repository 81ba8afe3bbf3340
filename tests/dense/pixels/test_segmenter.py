"""The segmenter on tensors in memory, with no run and no config."""

import copy

import numpy as np
import pytest
import torch

from qd4v_core.errors import InputError
from qd4v_dense.pixels.backbone import BackboneSettings
from qd4v_dense.pixels.decoders import Detail, Linear, Pyramid
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import offer_of
from qd4v_dense.pixels.samples import Sample
from qd4v_dense.pixels.scores import summarise, tally
from qd4v_dense.pixels.segmenter import Segmenter, SegmenterSettings
from qd4v_dense.pixels.views import view_of
from qd4v_tools.scenes import CLASSES, draw_scene

FITTED = [Linear(), Detail(channels=16, stride=2)]
each_fitted = pytest.mark.parametrize("head", FITTED, ids=lambda head: type(head).__name__)


def build(backbone, head, **solver):
    torch.manual_seed(0)
    fitting = SolverSettings(**{"steps": 60, "lr": 0.01, "l2": 0.01, **solver})
    source = BackboneSettings(str(backbone), branches="members")
    return Segmenter(SegmenterSettings(len(CLASSES), source, head, solver=fitting)).eval()


def scene(seed):
    image, mask, _ = draw_scene((64, 48), seed)
    return view_of(image).pixels, torch.tensor(np.array(mask))


def sample_of(model, seeds):
    sample = Sample(6000, model.columns().width, model.num_classes, model.device)
    for seed in seeds:
        sample.put(seed, *offer_of(model, *scene(seed), wanted=600))
    return sample


@torch.no_grad()
def accuracy(model, seed=0):
    pixels, mask = scene(seed)
    return summarise(tally(model(pixels[None])[0].argmax(dim=0), mask, len(CLASSES)))["aAcc"]


@pytest.mark.parametrize("head", [*FITTED, Pyramid()], ids=lambda head: type(head).__name__)
@pytest.mark.parametrize("size", [(1, 1), (33, 50)])
def test_every_head_gives_log_probabilities_at_the_images_size(backbone, head, size):
    with torch.no_grad():
        logits = build(backbone, head)(torch.randint(256, (2, 3, *size), dtype=torch.uint8))
    assert logits.shape == (2, len(CLASSES), *size)
    torch.testing.assert_close(logits.exp().sum(dim=1), torch.ones(2, *size))


@each_fitted
@pytest.mark.parametrize("held_out", [None, [8, 9]])
def test_a_fit_learns_and_leaves_its_samples_as_they_were(backbone, head, held_out):
    model = build(backbone, head)
    samples = (sample_of(model, range(8)), held_out and sample_of(model, held_out))
    model.fit(*samples)
    assert accuracy(model, seed=20) > 75
    first = copy.deepcopy(model.state_dict())
    model.fit(*samples)
    torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)


@each_fitted
def test_a_warm_fit_goes_on_from_the_present_heads(backbone, head):
    fitted = build(backbone, head)
    sample = sample_of(fitted, range(8))
    fitted.fit(sample, None)
    sample.drop(7)  # which moves the features' statistics
    scores = []
    for warm in (True, False):
        model = build(backbone, head, steps=1, lr=1e-6, iterations=1)
        model.load_state_dict(fitted.state_dict())
        model.fit(sample, None, warm=warm)
        scores.append(accuracy(model))
    assert scores[0] == pytest.approx(accuracy(fitted), abs=1.5)
    assert abs(scores[0] - accuracy(fitted)) < abs(scores[1] - accuracy(fitted)) / 2


@each_fitted
def test_a_warm_fit_learns_a_class_that_had_no_labels(backbone, head):
    model = build(backbone, head)
    pixels, mask = scene(0)
    sky = mask == 0
    sample = sample_of(model, [])
    for labels, warm in ((mask.masked_fill(sky, 255), False), (mask, True)):
        sample.put("only", *offer_of(model, pixels, labels))
        model.fit(sample, None, warm=warm)
        found = (model(pixels[None])[0].argmax(dim=0) == 0)[sky].float().mean()
        assert found > 0.8 if warm else found == 0


def test_what_cannot_be_fitted_is_refused(backbone):
    model = build(backbone, Linear())
    with pytest.raises(InputError, match="no labelled pixel"):
        model.fit(sample_of(model, []), None)
    with pytest.raises(InputError, match="by SGD"):
        build(backbone, Pyramid()).columns()
