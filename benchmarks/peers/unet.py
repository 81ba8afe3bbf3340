"""A U-Net from segmentation_models_pytorch, fine-tuned as that library's examples do it.

That is Adam with a cosine schedule, on random crops with flips, zooms, noise, blur and changes of
colour. Three things suit it to the few steps that a CPU can take: a ResNet-18 encoder, small
batches, and cross-entropy beside the Dice loss.
"""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import segmentation_models_pytorch as smp
import torch
from PIL import Image
from suite import Pairs, miou_of
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.devices import choose_dtype
from qd4v_core.models.defaults import RESNET

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks the network
import albumentations as A

USUAL_LR = 1e-3
_BATCH, _CROP, _IGNORED, _WARM_UP = 4, 256, 255, 0.05


def augmentations() -> Any:
    return A.Compose(
        [
            A.HorizontalFlip(),
            A.RandomScale(0.5, p=1),
            A.RandomCrop(_CROP, _CROP, pad_if_needed=True, fill_mask=_IGNORED),
            A.GaussNoise((0.01, 0.03), p=0.2),
            A.Perspective(fill_mask=_IGNORED),
            A.OneOf([A.CLAHE(), A.RandomBrightnessContrast(), A.RandomGamma()], p=0.9),
            A.OneOf([A.Sharpen(), A.Blur(3), A.MotionBlur(3)], p=0.9),
            A.OneOf([A.RandomBrightnessContrast(), A.HueSaturationValue()], p=0.9),
        ],
        seed=0,
    )


def _read(pair: Any, classes: int) -> tuple[np.ndarray, np.ndarray]:
    image, mask = np.array(Image.open(pair[0]).convert("RGB")), np.array(Image.open(pair[1]))
    return image, np.where(mask < classes, mask, _IGNORED).astype(np.uint8)


def _batches(images: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[tuple[np.ndarray, ...]]:
    augment, order, waiting = augmentations(), np.random.default_rng(0), list[int]()
    while True:
        while len(waiting) < _BATCH:
            waiting = [*order.permutation(len(images)), *waiting]
        chosen = (images[waiting.pop()] for _ in range(_BATCH))
        views = [augment(image=image, mask=mask) for image, mask in chosen]
        yield tuple(np.stack([view[key] for view in views]) for key in ("image", "mask"))


def fit_and_score(
    train: Pairs,
    scored: Pairs,
    classes: int,
    lr: float,
    gone: Iterable[float],
    device: torch.device,
) -> dict[str, float]:
    """Takes a step for each of `gone`. Reading the images and scoring cost it no time."""
    torch.manual_seed(0)
    model = smp.Unet(f"tu-{RESNET}", encoder_weights=True, classes=classes)
    model.to(device, memory_format=torch.channels_last)
    known, dtype = model.encoder.model.pretrained_cfg, choose_dtype("auto", device)
    mean, std = (255 * torch.tensor(known[key], device=device) for key in ("mean", "std"))

    def segment(images: np.ndarray) -> Tensor:
        x = ((torch.from_numpy(images).to(device) - mean) / std).permute(0, 3, 1, 2)
        padded = F.pad(x, (0, -x.shape[3] % 32, 0, -x.shape[2] % 32))
        with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16):
            return model(padded)[..., : x.shape[2], : x.shape[3]].float()

    optimiser = torch.optim.Adam(model.parameters(), lr, fused=True)
    dice, steps = smp.losses.DiceLoss("multiclass", ignore_index=_IGNORED), 0
    batches = _batches([_read(pair, classes) for pair in train])
    for fraction in gone:
        factor = min(0.1 + fraction / _WARM_UP, (1 + math.cos(math.pi * fraction)) / 2)
        optimiser.param_groups[0]["lr"], (images, masks) = lr * factor, next(batches)
        logits, truth = segment(images).contiguous(), torch.from_numpy(masks).to(device).long()
        (F.cross_entropy(logits, truth, ignore_index=_IGNORED) + dice(logits, truth)).backward()
        optimiser.step()
        optimiser.zero_grad()
        steps += 1

    model.eval()
    with torch.no_grad():
        read = (_read(pair, classes) for pair in scored)
        both = ((mask, segment(x[None])[0].max(dim=0).indices.cpu().numpy()) for x, mask in read)
        return {"score": miou_of(both, classes), "steps": steps}
