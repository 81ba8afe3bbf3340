"""``qd4v export``: a segmenter, with its preprocessing, as one ONNX file."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_dense.onnx_files import require_onnx, run_graph, trace_graph
from qd4v_dense.probe.grids import resize
from qd4v_dense.seg.data.transforms import LOAD_IMAGE
from qd4v_dense.seg.store import load_segmenter
from qd4v_pretrain import __version__
from qd4v_pretrain.core import runs
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.progress import log

FORMAT = 1
_LOADING = (*LOAD_IMAGE, "LoadImageFromFile", "QDLoadMask", "LoadAnnotations", "PackSegInputs")
_AXES = {
    "picture": {0: "batch", 1: "height", 2: "width"},
    "mask": {0: "batch", 1: "height", 2: "width"},
    "probabilities": {0: "batch", 2: "height", 3: "width"},
}
_TOLERANCE = 0.01


class _Whole(nn.Module):
    """RGB bytes (B, H, W, 3) to masks and probabilities. Only for tracing, where a size is a
    tensor, so nothing here may branch on one.
    """

    def __init__(self, model: Any, resizing: Mapping[str, Any] | None) -> None:
        super().__init__()
        self.model, self.resizing = model, resizing

    def forward(self, image: Any) -> tuple[Tensor, Tensor]:
        x, size = image.permute(0, 3, 1, 2).float(), image.shape[1:3]
        if self.resizing is not None:
            sides = _working_size(torch.stack(list(size)).double(), self.resizing).long()
            x = resize(x, [sides[0], sides[1]]).round()
        steps = self.model.data_preprocessor
        logits = self.model.fused((x - steps.mean) / steps.std)
        corners = self.model.align_corners
        logits = F.interpolate(logits, size, mode="bilinear", align_corners=corners)
        return logits.argmax(dim=1).byte(), logits.softmax(dim=1)


def _working_size(sides: Tensor, step: Mapping[str, Any]) -> Any:
    if step["type"] == "QDLimitSize":
        return (sides * (step["max_side"] / sides.max()).clamp(max=1)).float().round().clamp(min=1)
    scale = sides.new_tensor(step["scale"]).expand(2)
    if not step.get("keep_ratio"):
        return scale.flip(0)
    factor = torch.minimum(scale.max() / sides.max(), scale.min() / sides.min())
    return (sides * factor + 0.5).floor()


def export_segmenter(run: Path, out: Path, overwrite: bool) -> Path:
    require_onnx()
    if out.suffix != ".onnx" or out.is_dir():
        raise InputError(f"--out is {out}. Pass a file name that ends with .onnx.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    segmenter = load_segmenter(run)
    model, dataset = segmenter.model, segmenter.cfg.dataset
    steps = [x for x in segmenter.cfg.test_dataloader.dataset.pipeline if x.type not in _LOADING]
    _require_exportable(run, model, steps)
    runs.make_folder(out.parent)
    if model.test_cfg.mode != "whole":
        log.warning("The run slides windows, but the exported model reads images whole.")
    model.test_cfg.mode, model.backbone.amp = "whole", False

    log.info("Tracing the model.")
    graph = trace_graph(
        _Whole(copy.deepcopy(model), steps[0] if steps else None),
        torch.from_numpy(_generated(100, 140)),
        _AXES,
        antialias_first=bool(steps) and steps[0].type == "QDLimitSize",
        metadata={
            "qd4v": json.dumps({"format": FORMAT, "written_by": __version__}),
            "classes": json.dumps(list(dataset.classes)),
            "palette": json.dumps(list(dataset.palette)),
        },
    )
    log.info("Checking it in ONNX Runtime, at two other sizes.")
    images = [_generated(*size) for size in ((64, 96), (171, 133))]
    for image, (_, found) in zip(images, run_graph(graph, images), strict=True):
        expected = _probabilities(model, steps, image[0])
        if found[0].shape != expected.shape or np.abs(found[0] - expected).mean() > _TOLERANCE:
            raise InputError(
                f"{run} gives other results in ONNX Runtime: its {type(model.decode_head).__name__}"
                " cannot be traced for every size. Use `qd4v predict`, or train another head."
            )
    runs.write_bytes(out, graph)
    log.info(f"Wrote {out} ({len(graph) / 1e6:.0f} MB).")
    return out


def _require_exportable(run: Path, model: Any, steps: Sequence[Any]) -> None:
    def known(step: Any) -> bool:
        plain = step.type == "Resize" and step.keys() <= {"type", "scale", "keep_ratio"}
        return plain or step.type == "QDLimitSize"

    if len(steps) > 1 or not all(map(known, steps)) or model.data_preprocessor.test_cfg:
        raise InputError(
            f"{run} prepares images in a way that cannot be exported. Train with no padding at "
            "test time, and at most one QDLimitSize or Resize (to a `scale`) in the test pipeline."
        )


def _generated(height: int, width: int) -> np.ndarray:
    blocks = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return np.array(Image.fromarray(blocks).resize((width, height)))[None]


@torch.no_grad()
def _probabilities(model: Any, steps: Sequence[Any], image: np.ndarray) -> np.ndarray:
    with DefaultScope.overwrite_default_scope("mmseg"):
        pipeline = Compose([{"type": "LoadImageFromNDArray"}, *steps, {"type": "PackSegInputs"}])
    packed = pipeline({"img": image[..., ::-1].copy()})
    (sample,) = model.test_step({key: [value] for key, value in packed.items()})
    return sample.seg_logits.data.softmax(dim=0).numpy()
