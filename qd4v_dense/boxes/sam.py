"""SAM 2 (Ravi et al., 2024), which outlines the object in a box.

Its image encoder is timm's Hiera behind the feature interface, so it is as fast as any frozen
member. Its prompt encoder and its mask decoder are those of transformers.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import mixed
from qd4v_core.errors import InputError, MissingFrameworkError
from qd4v_core.models import hub
from qd4v_core.models.features import Compute, FeatureExtractor
from qd4v_core.models.foreign import read_tensors_of
from qd4v_core.models.loading import load_extractor
from qd4v_core.models.repositories import in_folder
from qd4v_core.storage.tensor_files import load_strictly
from qd4v_dense.boxes.outlines import ABSENT, SIDE, frames_of, resampled

NEEDS = "transformers 5 and torch 2.6 or later"
_STRIDE = 16  # of the embedding. The masks have a quarter of that
_WINDOWS = (6, 12, 24, 1024)  # sides, in locations of the embedding
_CONTEXT = 2  # locations that a window has beyond its box's frame
_AT_ONCE = 8192  # locations, in all the windows of one pass
_PARTS = ("prompt_encoder.", "mask_decoder.", "neck.", "no_memory_embedding")


def can_run_sam() -> bool:
    return find_spec("transformers") is not None and torch.__version__ >= "2.6"


class Embedding(NamedTuple):
    """Of one image, with channels last: (H, W, C) at strides of 16, 8 and 4."""

    coarse: Tensor
    middle: Tensor
    fine: Tensor


class Sam(nn.Module):
    """`spec` is plain data, from which it can be built again with no files."""

    def __init__(self, spec: Mapping[str, Any], encoder: FeatureExtractor | None = None) -> None:
        super().__init__()
        if not can_run_sam():
            raise MissingFrameworkError(f"SAM 2 needs {NEEDS}. Install them with pip.")
        from transformers.models.sam2 import configuration_sam2 as configs
        from transformers.models.sam2.modeling_sam2 import Sam2MaskDecoder, Sam2PromptEncoder

        self.spec = dict(spec)
        self.encoder = load_extractor(None, spec["encoder"]) if encoder is None else encoder
        prompts = configs.Sam2PromptEncoderConfig(**spec["prompt_encoder"])
        masks = configs.Sam2MaskDecoderConfig(**spec["mask_decoder"])
        masks.dynamic_multimask_via_stability = False  # a box leaves no doubt which object is meant
        masks._attn_implementation = "sdpa"
        self.prompt_encoder: Any = Sam2PromptEncoder(prompts)
        self.mask_decoder: Any = Sam2MaskDecoder(masks)
        self.canvas: int = spec["prompt_encoder"]["image_size"]
        self.levels = self.encoder.feature_info[0].levels
        widths = [level.channels for level in reversed(self.levels)]
        self.neck = nn.ModuleList(nn.Conv2d(width, masks.hidden_size, 1) for width in widths)
        self.no_memory_embedding = nn.Parameter(torch.zeros(1, 1, masks.hidden_size))
        self.requires_grad_(False).eval()

    @classmethod
    def load(cls, source: str) -> Sam:
        """From a name on the Hugging Face Hub, or a folder that transformers saved."""
        find = in_folder(Path(source))
        if not Path(source).is_dir() and (repository := hub.repository_in(source)):
            find = partial(hub.fetch, repository)
        path = find(hub.CONFIG)
        config = json.loads(path.read_bytes()) if path else {}
        if not str(config.get("model_type")).startswith("sam2"):
            raise InputError(
                f"'{source}' is not a SAM 2 in the format of transformers. Name one such as "
                "facebook/sam2.1-hiera-tiny, or a folder that holds one."
            )
        encoder = load_extractor(source)
        spec = {part: config[f"{part}_config"] for part in ("prompt_encoder", "mask_decoder")}
        sam = cls({**spec, "encoder": asdict(encoder.spec)}, encoder)
        path = next(filter(None, map(find, hub.WEIGHTS)))
        tensors = {f"encoder.{name}": x for name, x in encoder.state_dict().items()}
        for stored, tensor in read_tensors_of(path).items():
            name = stored.replace("vision_encoder.neck.convs.", "neck.")
            if name.startswith(_PARTS):
                tensors[name] = tensor
        load_strictly(sam, tensors, path)
        return sam

    def train(self, mode: bool = True) -> Sam:
        return super().train(False)

    def embed(
        self, image: Tensor, dtype: torch.dtype, compute: Compute = FeatureExtractor.compute
    ) -> Embedding:
        """`image` is RGB in [0, 1], as (1, 3, H, W) with sides that 32 divides."""
        names = [level.name for level in self.levels]
        maps = compute(self.encoder, self.encoder.prepare(image), names, dtype)
        with mixed(image.device, dtype):
            each = zip(self.neck, reversed(names), strict=True)
            top, coarse, middle, fine = (project(maps[name]) for project, name in each)
            coarse = coarse + F.interpolate(top, scale_factor=2.0)
            coarse = coarse + self.no_memory_embedding.view(1, -1, 1, 1)
            middle, fine = self.mask_decoder.conv_s1(middle), self.mask_decoder.conv_s0(fine)
        return Embedding(*(x[0].permute(1, 2, 0).to(dtype) for x in (coarse, middle, fine)))

    def outline(self, embedding: Embedding, boxes: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
        """For (n, 4) boxes in the embedded image's pixels: logits (n, S, S) over their frames, and
        the IoU that SAM expects each mask to have. Boxes that are not `asked` for get an IoU of -1.

        The decoder's cost grows with the locations that it reads, and those far from a box tell it
        little. So each box is decoded in the smallest of a few square windows that holds it.
        """
        frames = frames_of(boxes)
        longest = (frames[:, 2:] - frames[:, :2]).max(dim=1).values / _STRIDE + _CONTEXT
        windows = (longest[:, None] > boxes.new_tensor(_WINDOWS[:-1])).long().sum(dim=1)
        others = (~asked).nonzero()[:, 0]
        nothing = torch.full_like(boxes[others, 0], -1)
        found = [(others, (ABSENT + 0 * nothing[:, None, None]).expand(-1, SIDE, SIDE), nothing)]
        for number, side in enumerate(_WINDOWS):
            rows = (asked & (windows == number)).nonzero()[:, 0]
            if torch.jit.is_tracing():  # with one box more, so that no layer gets an empty batch
                logits, ious = self._in_windows(embedding, boxes[F.pad(rows, (0, 1))], side)
                found.append((rows, logits[:-1], ious[:-1]))
            elif len(rows):
                locations = embedding.coarse[:side, :side, 0].numel()
                for own in rows.split(max(1, _AT_ONCE // locations)):
                    found.append((own, *self._in_windows(embedding, boxes[own], side)))
        rows, logits, ious = (torch.cat(field) for field in zip(*found, strict=True))
        order = rows.sort().indices
        return logits[order], ious[order]

    def _in_windows(self, embedding: Embedding, boxes: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """Each window is shown as the middle of SAM's usual square of 1,024 pixels."""
        height, width = embedding.coarse.shape[:2]
        centres = (boxes[:, :2] + boxes[:, 2:]) / (2 * _STRIDE)
        left, across = _window(centres[:, 0], width, side)
        top, down = _window(centres[:, 1], height, side)
        coarse, middle, fine = (
            _cut(maps, top, left, down.shape[0], across.shape[0], step)
            for maps, step in zip(embedding, (1, 2, 4), strict=True)
        )
        inside = boxes - _STRIDE * torch.stack([left, top, left, top], dim=1).float()
        xs, ys = ((x + 0.5).float() * _STRIDE for x in (across, down))
        shift = self.canvas / 2 - torch.stack([xs.mean(), ys.mean()])
        places = torch.stack(torch.broadcast_tensors(xs[None], ys[:, None]), dim=2) + shift
        positions = self.prompt_encoder.shared_embedding(places / self.canvas).permute(2, 0, 1)
        corners = inside + shift.repeat(2) - 0.5  # SAM takes the numbers of pixels, not their edges
        sparse, dense = self.prompt_encoder(None, None, corners[:, None], None)
        with mixed(boxes.device, coarse.dtype):
            logits, ious, *_ = self.mask_decoder(
                image_embeddings=coarse,
                image_positional_embeddings=positions.to(coarse.dtype).expand_as(coarse),
                sparse_prompt_embeddings=sparse,
                dense_prompt_embeddings=dense[:, :, :1, :1].to(coarse.dtype),
                multimask_output=False,
                high_resolution_features=[fine, middle],
            )
        window = _STRIDE * F.pad(torch.stack([across[-1], down[-1]]).float() + 1, (2, 0))
        outlines = resampled(logits[:, 0, 0].float(), window[None], frames_of(inside), ABSENT)
        return outlines, ious[:, 0, 0].float()


def _window(centres: Tensor, length: Any, side: int) -> tuple[Tensor, Tensor]:
    """Along one axis: where each window starts, and the numbers of a window's locations."""
    every = torch.arange(length, device=centres.device)
    own = every[:side]
    starts = (centres - (own[-1] + 1).float() / 2).round().long()
    return starts.clamp(min=0).minimum(every[-1] - own[-1]), own


def _cut(maps: Tensor, top: Tensor, left: Tensor, height: Any, width: Any, step: int) -> Tensor:
    """Windows (n, C, step * height, step * width) of maps that have `step` to each location."""
    rows = step * top[:, None] + torch.arange(step * height, device=maps.device)
    columns = step * left[:, None] + torch.arange(step * width, device=maps.device)
    places = rows[:, :, None] * maps.shape[1] + columns[:, None]
    return F.embedding(places, maps.flatten(0, 1)).permute(0, 3, 1, 2)
