"""A *decoder* is a stock segmentor less its backbone: a neck, a decode head and auxiliary heads."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmseg.models import CascadeEncoderDecoder, EncoderDecoder
from torch import Tensor, nn

from qd4v_dense.pixels.grids import resize
from qd4v_dense.seg.head import READ_THE_IMAGE, QDDetailHead, QDHead, QDPyramidHead, require_stages


def build_decoder(settings: Mapping[str, Any], channels: Sequence[int], fit: bool = False) -> Any:
    """It is given a backbone's maps in place of images.

    A head that names no ``in_channels`` gets those of the maps, and with `fit` every head does.
    """
    settings = copy.deepcopy(dict(settings))
    if settings["neck"] is None:
        for heads in (settings["decode_head"], settings["auxiliary_head"] or []):
            for head in heads if isinstance(heads, list | tuple) else [heads]:
                if fit or head.get("in_channels") is None:
                    head["in_channels"] = _channels_read(head, channels)
    backbone = {"type": nn.Identity}
    if isinstance(settings["decode_head"], list):
        return CascadeEncoderDecoder(len(settings["decode_head"]), backbone, **settings)
    return EncoderDecoder(backbone, **settings)


def _channels_read(head: Mapping[str, Any], channels: Sequence[int]) -> int | list[int]:
    if head["type"] in READ_THE_IMAGE:
        return list(channels)
    if head["type"] == "QDHead":
        index = require_stages(head.get("in_index", (1, 2, 3)))
    else:
        index = head.get("in_index", -1)
    return channels[index] if isinstance(index, int) else [channels[stage] for stage in index]


def last_head(decoder: Any) -> Any:
    heads = decoder.decode_head
    return heads[-1] if isinstance(heads, nn.ModuleList) else heads


def decode(
    decoder: Any, maps: Sequence[Tensor], size: Sequence[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """Logits (B, classes, *size), with two classes for a head that gives one channel.

    `dtype` is the backbone's, which a `QDDetailHead` follows.
    """
    if isinstance(decoder.decode_head, QDDetailHead):
        logits = resize(decoder.decode_head(decoder.extract_feat(maps), dtype), size)
    elif isinstance(decoder.decode_head, QDHead | QDPyramidHead):
        logits = resize(decoder.decode_head(decoder.extract_feat(maps)), size)
    else:
        logits = decoder.encode_decode(maps, [{"img_shape": tuple(size), "ori_shape": tuple(size)}])
    if decoder.out_channels > 1:
        return logits
    threshold = last_head(decoder).threshold
    return torch.cat([torch.full_like(logits, math.log(threshold / (1 - threshold))), logits], 1)
