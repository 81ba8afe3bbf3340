"""Tiny random networks and small files that the tests share."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from qd4v_pretrain.checkpoint import from_timm

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


def random_model(name="test_resnet", num_classes=4, **arguments):
    """Unlike a fresh timm model, none of its batch norms is the identity or zero."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=num_classes, **arguments).eval()
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1.0)
                layer.bias.normal_(0, 0.1)
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 1.5)
    return model


def tiny_ensemble(members=2):
    ensemble = from_timm(random_model())
    steps = replace(ensemble.spec.preprocessing, size=48)
    ensemble.spec = replace(ensemble.spec, preprocessing=steps)
    ensemble.branch(members)
    with torch.no_grad():
        for parameter in ensemble.members.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return ensemble


def write_picture(path, size=(40, 32), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR).save(path, **options)
    return path


def write_values(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(values, dtype=np.uint8)).save(path)
    return path


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name].cpu(), second[name].cpu())] == []
