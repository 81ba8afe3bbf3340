"""Networks of segmentation_models_pytorch, fine-tuned whole as that library's examples do it.

That is Adam with a cosine schedule, on random crops with flips, zooms, noise, blur and changes of
colour. Three things suit it to the few steps that a CPU can take: small networks, small batches,
and cross-entropy beside the Dice loss.
"""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import segmentation_models_pytorch as smp
import torch
from segmentation_models_pytorch.decoders.segformer.decoder import SegformerDecoder
from segmentation_models_pytorch.encoders.timm_vit import TimmViTEncoder
from suite import Pairs, miou_of, read_pair
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import choose_dtype
from qd4v_core.models.defaults import DINOV2, RESNET

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks the network
import albumentations as A

_BATCH, _IGNORED, _WARM_UP = 4, 255, 0.05
_WIDTH = 128


class UNet(nn.Module):
    """On a ResNet-18. An input's sides are multiples of `divisor`."""

    crop, divisor, encoder_lr = 256, 32, 1.0

    def __init__(self, classes: int) -> None:
        super().__init__()
        whole = smp.Unet(f"tu-{RESNET}", encoder_weights=True, classes=classes)
        self.encoder, self.decoder, self.head = (
            whole.encoder,
            whole.decoder,
            whole.segmentation_head,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.decoder(self.encoder(x)))


class DinoSegformer(nn.Module):
    """DINOv2-S under SegFormer's decoder. DPT's is too deep to learn in a CPU's few steps."""

    crop, divisor, encoder_lr = 252, 14, 1 / 500

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = TimmViTEncoder(DINOV2, dynamic_img_size=True)
        self.decoder = SegformerDecoder([3, *self.encoder.out_channels], 4, _WIDTH)
        self.head = nn.Conv2d(_WIDTH, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        # The library's encoder leaves out the final norm, which DINOv2's own decoders read through.
        maps = self.encoder.model.get_intermediate_layers(x, [2, 5, 8, 11], True, norm=True)
        logits = self.head(self.decoder([x, *maps])).float()
        return F.interpolate(logits, x.shape[2:], mode="bilinear")


def augmentations(crop: int) -> Any:
    return A.Compose(
        [
            A.HorizontalFlip(),
            A.RandomScale(0.5, p=1),
            A.RandomCrop(crop, crop, pad_if_needed=True, fill_mask=_IGNORED),
            A.GaussNoise((0.01, 0.03), p=0.2),
            A.Perspective(fill_mask=_IGNORED),
            A.OneOf([A.CLAHE(), A.RandomBrightnessContrast(), A.RandomGamma()], p=0.9),
            A.OneOf([A.Sharpen(), A.Blur(3), A.MotionBlur(3)], p=0.9),
            A.OneOf([A.RandomBrightnessContrast(), A.HueSaturationValue()], p=0.9),
        ],
        seed=0,
    )


def _batches(images: list[Any], crop: int) -> Iterator[tuple[np.ndarray, ...]]:
    augment, order, waiting = augmentations(crop), np.random.default_rng(0), list[int]()
    while True:
        while len(waiting) < _BATCH:
            waiting = [*order.permutation(len(images)), *waiting]
        chosen = (images[waiting.pop()] for _ in range(_BATCH))
        views = [augment(image=image, mask=mask) for image, mask in chosen]
        yield tuple(np.stack([view[key] for view in views]) for key in ("image", "mask"))


def fit_and_score(
    network: type[UNet | DinoSegformer],
    train: Pairs,
    scored: Pairs,
    classes: int,
    lr: float,
    gone: Iterable[float],
    device: torch.device,
) -> dict[str, float]:
    """Takes a step for each of `gone`. Reading the images and scoring cost it no time."""
    torch.manual_seed(0)
    model: Any = network(classes)
    model.to(device, memory_format=torch.channels_last)
    known, dtype = model.encoder.model.pretrained_cfg, choose_dtype("auto", device)
    mean, std = (255 * torch.tensor(known[key], device=device) for key in ("mean", "std"))

    def segment(images: np.ndarray) -> Tensor:
        x = ((torch.from_numpy(images).to(device) - mean) / std).permute(0, 3, 1, 2)
        padded = F.pad(x, (0, -x.shape[3] % model.divisor, 0, -x.shape[2] % model.divisor))
        with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16):
            return model(padded)[..., : x.shape[2], : x.shape[3]].float()

    above = [*model.decoder.parameters(), *model.head.parameters()]
    groups = [{"params": model.encoder.parameters()}, {"params": above}]
    optimiser = torch.optim.Adam(groups, lr, fused=True)
    dice, steps = smp.losses.DiceLoss("multiclass", ignore_index=_IGNORED), 0
    batches = _batches([read_pair(pair, classes) for pair in train], model.crop)
    for fraction in gone:
        factor = min(0.1 + fraction / _WARM_UP, (1 + math.cos(math.pi * fraction)) / 2)
        for group, share in zip(optimiser.param_groups, (model.encoder_lr, 1), strict=True):
            group["lr"] = lr * factor * share
        images, masks = next(batches)
        logits, truth = segment(images).contiguous(), torch.from_numpy(masks).to(device).long()
        (F.cross_entropy(logits, truth, ignore_index=_IGNORED) + dice(logits, truth)).backward()
        optimiser.step()
        optimiser.zero_grad()
        steps += 1

    model.eval()
    with torch.no_grad():
        read = (read_pair(pair, classes) for pair in scored)
        both = ((mask, segment(x[None])[0].max(dim=0).indices.cpu().numpy()) for x, mask in read)
        return {"score": miou_of(both, classes), "steps": steps}
