"""Between mmsegmentation's data samples and our views and masks."""

from collections.abc import Iterator
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor

from qd4v_core.errors import InputError
from qd4v_core.parallel.prefetching import ahead
from qd4v_dense.pixels.passes import LabelledViews
from qd4v_dense.pixels.views import View


def as_view(image: Tensor, sample: SegDataSample) -> View:
    """Of what a pipeline packed, which is BGR."""
    return view_in(image.flip(0), sample)


def view_in(inputs: Tensor, sample: SegDataSample) -> View:
    """Less any padding, which a preprocessor adds below and on the right."""
    meta = sample.metainfo
    _, right, _, bottom = meta.get("img_padding_size", meta.get("padding_size", [0] * 4))
    pixels = inputs[:, : inputs.shape[1] - bottom, : inputs.shape[2] - right]
    height, width = meta.get("ori_shape", pixels.shape[1:])[:2]
    flipped = None
    if meta.get("flip"):
        flipped = -1 if meta["flip_direction"] == "horizontal" else -2
    return View(pixels, (height, width), flipped)


def attach(sample: SegDataSample, masks: Tensor, logits: Tensor | None = None) -> SegDataSample:
    """`masks` is the fusion's (1, H, W), or each branch's and then the fusion's."""
    sample.pred_sem_seg = PixelData(data=masks[-1:])
    if len(masks) > 1:
        sample.pred_outputs = PixelData(data=masks)
    if logits is not None:
        sample.seg_logits = PixelData(data=logits)
    return sample


def require_one_pass(dataloader: Any) -> None:
    if isinstance(dataloader.sampler, InfiniteSampler):
        name = type(dataloader.sampler).__name__
        raise InputError(f"One pass over the images needs a DefaultSampler, not {name}.")


def views_in(dataloader: Any) -> LabelledViews:
    require_one_pass(dataloader)

    def own() -> Iterator[tuple[Tensor, Tensor]]:
        for batch in ahead(dataloader):
            for image, sample in zip(batch["inputs"], batch["data_samples"], strict=True):
                yield image.flip(0), sample.gt_sem_seg.data[0]

    return LabelledViews(len(dataloader.dataset), own)
