"""Tiny random networks of timm's families that are not split, each in its true layout."""

import timm
import torch
from samples import random_model

from qd4v_core.models.ensemble import Ensemble, Preprocessing, Spec, blank_model

FAMILIES = {
    "EfficientNet": ("test_efficientnet", {}),
    "MobileNetV3": ("mobilenetv3_small_050", {}),
    "NFNet": ("test_nfnet", {}),
    "RegNet": ("regnetx_002", {}),
    "PVT v2": ("pvt_v2_b0", {"embed_dims": [16, 16, 32, 32], "num_heads": [1] * 4}),
    "Swin": (
        "swin_tiny_patch4_window7_224",
        {"embed_dim": 8, "depths": [2, 2, 2, 1], "num_heads": [1, 1, 2, 2]},
    ),
    "Hiera": (
        "sam2_hiera_tiny",
        {"embed_dim": 8, "stages": [1, 1, 2, 1], "global_att_blocks": [3]},
    ),
    "EVA": (
        "eva02_tiny_patch14_224",
        {"embed_dim": 32, "depth": 8, "num_heads": 2, "patch_size": 8, "img_size": 48},
    ),
    "Hiera of one size": (
        "hiera_tiny_224",
        {"embed_dim": 8, "stages": [1, 1, 1, 1], "img_size": [64, 64]},
    ),
}


def tiny_of_family(family, licence=None):
    """As an ensemble, and the same weights as timm's own model."""
    name, arguments = FAMILIES[family]
    plain = random_model(name, 0, **arguments)
    with torch.no_grad():
        for weight in plain.parameters():
            weight += 0.02 * torch.randn_like(weight)
    known = timm.get_pretrained_cfg(name)
    steps = Preprocessing(known.mean, known.std, 64, 1.0, "bilinear")
    spec = Spec(name, 0, 0, steps, name, arguments=arguments, licence=licence)
    model = blank_model(spec)
    model.load_state_dict(plain.state_dict())
    return Ensemble(spec, model), plain
