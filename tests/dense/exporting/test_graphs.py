import numpy as np
import pytest
import torch
from box_samples import noisy_detections, random_truth
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from qd4v_core.exporting.resizing import bicubic, bilinear
from qd4v_core.exporting.tracing import trace_graph
from qd4v_core.models.accel.runtime import _openvino
from qd4v_dense.boxes.fusion import BoxFusion
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.exporting.boxes import fused

SIZES = {"x": {2: "height", 3: "width"}, "y": {2: "rows", 3: "columns"}}
SIDES = st.integers(1, 200)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def noise(width, height):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(image), image.transpose(2, 0, 1)[None].astype(np.float32)


def assert_pillows(found, image):
    errors = np.abs(found[0].transpose(1, 2, 0) - np.asarray(image))
    assert errors.max() <= 1.5
    assert (errors > 0).sum() <= 3 + 0.06 * errors.size  # at ties, Pillow rounds in fixed point


def test_adaptive_pooling_is_exported_for_every_size():
    pool = nn.AdaptiveAvgPool2d((6, 2))
    graph = trace_graph(nn.Sequential(pool), torch.rand(1, 2, 12, 12), SIZES)
    for x in (torch.rand(1, 2, height, 40 - height) for height in range(1, 40)):
        np.testing.assert_allclose(graph(x.numpy())["y"], pool(x), atol=1e-6)


@pytest.fixture(scope="module")
def resizers():
    def whole(x):
        return bilinear(x.permute(0, 2, 3, 1).byte(), torch.tensor([37, 53])).permute(0, 3, 1, 2)

    def part(x):
        width, height = x.shape[3].double(), x.shape[2].double()
        return bicubic(x, [0.13 * width, 0.21 * height, 0.9 * width, height], 31)

    return [trace_graph(Function(x), torch.zeros(1, 3, 20, 20), SIZES) for x in (whole, part)]


@pytest.mark.parametrize("size", [(58, 41), (40, 30), (53, 37)])
def test_openvino_resizes_alike_and_keeps_white_pixels_white(size):
    def resized(x):
        return bilinear(x, torch.tensor([37, 53])).permute(0, 3, 1, 2).float() / 2

    axes = {"x": {1: "height", 2: "width"}, "y": {}}
    graph = trace_graph(Function(resized), torch.zeros(1, 20, 20, 3, dtype=torch.uint8), axes)
    core, settings = _openvino().Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(graph.whole.SerializeToString()), "CPU", settings)
    x = np.array(noise(*size)[0])[None]
    x[:, :15] = 255
    difference = 2 * np.abs(compiled(x)["y"] - graph(x)["y"])
    assert difference.max() <= 1 and difference.mean() < 0.02


@given(SIDES, SIDES)
@example(53, 74)
@example(106, 37)
def test_a_graph_resizes_as_pillow_does(resizers, width, height):
    (image, x), box = noise(width, height), (0.13 * width, 0.21 * height, 0.9 * width, height)
    wanted = image.resize((53, 37), Image.Resampling.BILINEAR)
    assert np.array_equal(resizers[0](x)["y"][0].transpose(1, 2, 0), wanted)
    assert_pillows(resizers[1](x)["y"], image.resize((31, 31), Image.Resampling.BICUBIC, box))


def by_detector(rows):
    found = Detections(rows[:, :4], rows[:, 4], rows[:, 5].long())
    return [found.select(rows[:, 6] == index) for index in range(3)]


@pytest.fixture(scope="module")
def fusions():
    fusion = BoxFusion(3, 0.55, most=20)
    fusion.weights.copy_(torch.tensor([0.7, 0, 0.3]))
    fusion.calibration.copy_(torch.tensor([[1.2, -0.3], [1, 0], [0.8, 0.5]]))

    def fuse(rows):
        return tuple(fused(fusion, list(enumerate(by_detector(rows)))[::2])[:3])

    axes = {"rows": {0: "found"}, **{name: {0: "objects"} for name in ("b", "s", "c")}}
    return fusion, trace_graph(Function(fuse), torch.tensor([[0, 0, 5, 5, 0.5, 0, 0]]), axes)


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 14, 36]))
def test_a_graph_fuses_any_number_of_boxes_as_torch_does(fusions, seed, count):
    generator = np.random.default_rng(seed)
    truth = random_truth(generator)
    each = [noisy_detections(generator, truth, 2.0) for _ in range(3)]
    columns = [(*x[:3], torch.full_like(x.classes, i)) for i, x in enumerate(each)]
    rows = torch.cat([torch.column_stack(own) for own in columns]).float()[:count]
    wanted, found = fusions[0](by_detector(rows)), fusions[1](rows.numpy())
    for ours, theirs in zip(found.values(), wanted, strict=False):
        np.testing.assert_allclose(ours[:-1], theirs, atol=1e-3)
