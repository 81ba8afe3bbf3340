"""Test-time augmentation that keeps each branch's own prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmseg.models import SegTTAModel
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from qd4v_dense.pixels.views import mask_of
from qd4v_dense.seg.data.samples import as_view, attach


@MODELS.register_module()
class QDTTAModel(SegTTAModel):
    """Averages each head's probabilities over the views of a `QDSegmentor`, and then fuses them.

    The stock `SegTTAModel` works too, but leaves only the fusion to be scored.
    """

    def test_step(self, data: Mapping[str, Any]) -> list[SegDataSample]:
        # Both are lists over the views, of lists over the batch.
        views = (zip(*data[key], strict=True) for key in ("inputs", "data_samples"))
        return [self._merge(*own) for own in zip(*views, strict=True)]

    @torch.no_grad()
    def _merge(self, views: Sequence[Tensor], samples: Sequence[SegDataSample]) -> SegDataSample:
        model = self.module
        means: dict[int, Tensor] = {}
        for view in map(as_view, views, samples):
            for head, logits in model.logits(model.normalise(view.pixels[None])):
                own = view.restore(logits[0], model.align_corners).softmax(dim=0) / len(views)
                means[head] = means[head].add_(own) if head in means else own
        fused = model.fuser(means.items())
        each = [means[head] for head in range(len(model.fuser.names))]
        return attach(samples[0], torch.stack([mask_of(x) for x in (*each, fused)]), fused)
