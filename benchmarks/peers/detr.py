"""DETR (Carion et al., 2020) as transformers has it, fine-tuned from its weights for COCO.

It keeps DETR's loss, optimiser and clipping. To suit a CPU and a short run, batches are of two
images at about their own size, in bfloat16 where the processor has it, with a frozen ResNet and
no dropout. The new classifier starts from COCO's row for no object, and from the mean of its other
rows. It learns alone for the first tenth of the time, so that its errors do not undo the rest.
"""

import math
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from detectors import pycocotools_scores
from torch import Tensor, nn
from torchvision.ops import box_convert
from torchvision.transforms import functional as pictures
from transformers import DetrForObjectDetection

from qd4v_core.data.decoding.images import read_image
from qd4v_core.devices import choose_dtype
from qd4v_dense.data.boxes.records import GroundTruth

NAME = "facebook/detr-resnet-50"
_PROBING, _WARM_UP = 0.1, 0.05  # of the time
_PROBING_RATE = 0.01
_BATCH = 2
_ZOOMS = (0.8, 1.2)
_CLASSIFIER, _CLASSIFIER_FACTOR = "class_labels_classifier.", 10
_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def for_classes(count: int) -> Any:
    model: Any = DetrForObjectDetection.from_pretrained(NAME)
    old, new = model.class_labels_classifier, nn.Linear(model.config.d_model, count + 1)
    with torch.no_grad():
        for ours, theirs in ((new.weight, old.weight), (new.bias, old.bias)):
            ours[:-1], ours[-1] = theirs[:-1].mean(dim=0), theirs[-1]
    model.class_labels_classifier, model.config.num_labels = new, count
    model.model.backbone.requires_grad_(False)
    return model.to(memory_format=torch.channels_last)


def _pixels(path: Path, side: int) -> Tensor:
    image = pictures.to_tensor(pictures.resize(read_image(path), side))
    return pictures.normalize(image, _MEAN, _STD)


def _batches(truths: Sequence[GroundTruth], side: int) -> Iterator[dict[str, Any]]:
    """Upright images go with upright ones, so that little is padding."""
    draw = random.Random(0)
    while True:
        order = sorted(draw.sample(truths, len(truths)), key=lambda x: x.size[0] > x.size[1])
        batches = [order[start : start + _BATCH] for start in range(0, len(order), _BATCH)]
        for batch in draw.sample(batches, len(batches)):
            own = 32 * round(side * draw.uniform(*_ZOOMS) / 32)
            yield _padded([_example(truth, own, draw.random() < 0.5) for truth in batch])


def _example(truth: GroundTruth, side: int, mirrored: bool) -> tuple[Tensor, dict[str, Tensor]]:
    pixels = _pixels(truth.image, side)
    boxes = box_convert(torch.tensor(truth.boxes / (2 * truth.size)).float(), "xyxy", "cxcywh")
    if mirrored:
        pixels, boxes[:, 0] = pixels.flip(2), 1 - boxes[:, 0]
    return pixels, {"boxes": boxes, "class_labels": torch.tensor(truth.classes)}


def _padded(examples: Sequence[tuple[Tensor, dict[str, Tensor]]]) -> dict[str, Any]:
    size = [max(pixels.shape[axis] for pixels, _ in examples) for axis in (1, 2)]
    values, mask = torch.zeros(len(examples), 3, *size), torch.zeros(len(examples), *size).long()
    for index, (pixels, _) in enumerate(examples):
        values[index, :, : pixels.shape[1], : pixels.shape[2]] = pixels
        mask[index, : pixels.shape[1], : pixels.shape[2]] = 1
    return {"pixel_values": values, "pixel_mask": mask, "labels": [x for _, x in examples]}


def _optimiser(model: nn.Module) -> torch.optim.Optimizer:
    groups: dict[float, list[Tensor]] = {}
    for name, weight in model.named_parameters():
        factor = _CLASSIFIER_FACTOR if name.startswith(_CLASSIFIER) else 1
        groups.setdefault(factor, []).extend([weight] * weight.requires_grad)
    each = [{"params": own, "factor": factor} for factor, own in groups.items()]
    return torch.optim.AdamW(each, weight_decay=1e-4, fused=True)


def fit_and_score(
    train: Sequence[GroundTruth],
    scored: tuple[Sequence[Path], Any],
    lr: float,
    gone: Iterable[float],
    device: torch.device,
) -> dict[str, float]:
    """Takes a step for each of `gone`. `scored` is some images, and their labels as COCO's JSON
    has them. Scoring costs it no time.
    """
    torch.manual_seed(0)
    (paths, labels), steps = scored, 0
    side = statistics.median_low(min(truth.size) for truth in train)
    model = for_classes(len(labels["categories"])).to(device).eval()  # with no dropout
    optimiser, dtype = _optimiser(model), choose_dtype("auto", device)
    for fraction, batch in zip(gone, _batches(train, side), strict=False):
        probing, rest = fraction < _PROBING, max(0, fraction - _PROBING) / (1 - _PROBING)
        now = lr * min(1, 0.01 + rest / _WARM_UP) * (1 + math.cos(math.pi * rest)) / 2
        for group in optimiser.param_groups:
            group["lr"] = _PROBING_RATE if probing else now * group["factor"]
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16),
            torch.set_grad_enabled(not probing),
        ):
            pixels = batch["pixel_values"].to(device, memory_format=torch.channels_last)
            hidden = model.model(pixels, batch["pixel_mask"].to(device)).last_hidden_state.float()
        # Boxes in bfloat16 would be a pixel off.
        logits = model.class_labels_classifier(hidden)
        with torch.set_grad_enabled(not probing):
            boxes = model.bbox_predictor(hidden).sigmoid()
        wanted = [{key: x.to(device) for key, x in own.items()} for own in batch["labels"]]
        model.loss_function(logits, wanted, device, boxes, model.config)[0].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        optimiser.zero_grad()
        steps += 1

    found = []
    for image, path in zip(labels["images"], paths, strict=True):
        with torch.no_grad():
            output = model(_pixels(path, side)[None].to(device))
        scores, classes = output.logits[0].softmax(dim=1)[:, :-1].max(dim=1)
        sides = torch.tensor([image["width"], image["height"]] * 2)
        boxes = box_convert(output.pred_boxes[0].cpu(), "cxcywh", "xywh") * sides
        found += [
            {"image_id": image["id"], "category_id": int(n), "bbox": x.tolist(), "score": float(s)}
            for x, n, s in zip(boxes, classes, scores, strict=True)
        ]
    score = pycocotools_scores(labels, {**labels, "annotations": found}, "bbox")[0]
    return {"score": score, "steps": steps}
