"""SAM 2 as a member that refines what the detectors found, as far as held-out images allow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.models.features import Compute, FeatureExtractor
from qd4v_dense.boxes.outlines import Rule, refined
from qd4v_dense.boxes.sam import Sam
from qd4v_dense.data.boxes.detections import Detections

_LEAST_SCORE = 0.05  # of a box that prompts
_MASK_LEVEL = -3.0  # where no labelled mask can choose. At 0, SAM's masks are a little too small
_DIVISOR = 32
# In outlining, objects get their outlines and are not changed, so that a rule can be fitted.
Job = Literal["refining", "outlining", "nothing"]


class Refiner(nn.Module):
    """Until it is given a `rule` with some weight, it is never run.

    Args:
        scale: By which the detector's input is enlarged for SAM.
        gives_masks: The detector has no mask heads, and every object gets SAM's mask.
    """

    settings: Tensor

    def __init__(self, sam: Sam, scale: float, gives_masks: bool = False) -> None:
        super().__init__()
        self.sam, self.scale, self.gives_masks = sam, scale, gives_masks
        self.register_buffer("settings", torch.tensor(Rule(), dtype=torch.float64))
        self._job: Job = "refining"

    @property
    def rule(self) -> Rule:
        rule = Rule(*self.settings.tolist())
        return rule._replace(mask_weight=1.0, mask_level=_MASK_LEVEL) if self.gives_masks else rule

    def follow(self, rule: Rule) -> None:
        self.settings.copy_(torch.tensor(rule, dtype=torch.float64))

    @property
    def runs(self) -> bool:
        return self._job == "outlining" or (self._job == "refining" and self.rule.has_weight)

    def forward(
        self,
        image: Tensor,
        size: Sequence[Any],
        found: Detections,
        dtype: torch.dtype = torch.float32,
        compute: Compute = FeatureExtractor.compute,
    ) -> Detections:
        """`image` is the detector's input, as RGB from 0 to 255 in (3, H, W). The objects were
        `found` in the pixels of an image with this width and height.
        """
        # In whole numbers, so that an exported model rounds as torch does.
        steps = (x * round(1000 * self.scale) + 1000 * _DIVISOR - 1 for x in image.shape[1:])
        height, width = (x // (1000 * _DIVISOR) * _DIVISOR for x in steps)
        seen = F.interpolate(image[None] / 255, [height, width], mode="bicubic").clamp(0, 1)
        ones = found.boxes.new_ones(())
        scale = torch.stack([ones * width / size[0], ones * height / size[1]]).repeat(2)
        asked = found.scores >= (0 if self.gives_masks else _LEAST_SCORE)
        embedding = self.sam.embed(seen, dtype, compute)
        outlines, qualities = self.sam.outline(embedding, found.boxes * scale, asked)
        outlined = found._replace(outlines=outlines, qualities=qualities)
        return outlined if self._job == "outlining" else refined(outlined, self.rule)


@contextmanager
def doing(refiner: Refiner | None, job: Job) -> Iterator[None]:
    if refiner is not None:
        refiner._job = job
    try:
        yield
    finally:
        if refiner is not None:
            refiner._job = "refining"
