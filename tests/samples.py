"""Tiny random networks and small files that the tests share."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from PIL import Image, ImageDraw

from qd4v_core.models.features import Level
from qd4v_core.models.loading import save_ensemble
from qd4v_core.models.named import from_timm
from qd4v_core.parallel.processes import Processes
from qd4v_pretrain.augment.transforms import PUBLISHED
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.preparation import branch_backbone
from qd4v_pretrain.train.recipe import Recipe

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
DENSE = Recipe(**yaml.safe_load((ROOT / "configs" / "pretrain" / "dense.yaml").read_text()))
POOLED = replace(
    DENSE,
    **{"members": 2, "steps": 3, "batch_size": 8, "size": 32, "precision": "float32"},
    **{"phenotype": "pooled", "transforms": list(PUBLISHED), "dilations": [], "closeness": []},
)
QUICK_SEGMENTER = {"train_cfg.steps": 60}
QUICK_DETECTOR = {
    "SOLVER.MAX_ITER": 4,
    "SOLVER.WARMUP_ITERS": 1,
    "QD4V.DATA.FOLDS": 0,
    "QD4V.REFINER.SOURCE": "",
    "INPUT.MIN_SIZE_TRAIN": (96,),
    "INPUT.MIN_SIZE_TEST": 96,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 24,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 30,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
}
QUICK_SHAPES = {
    **QUICK_DETECTOR,
    **{"INPUT.MIN_SIZE_TRAIN": (64,), "INPUT.MIN_SIZE_TEST": 64, "QD4V.PRECISION": "float32"},
    **{
        "MODEL.MASK_ON": True,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
        "MODEL.ROI_MASK_HEAD.NUM_CONV": 1,
    },
    **{"MODEL.KEYPOINT_ON": True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (32, 32)},
    **{"QD4V.VIEWS": 2, "QD4V.SHAPES_PER_IMAGE": 3, "TEST.DETECTIONS_PER_IMAGE": 10},
}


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
            if getattr(layer, "gamma", None) is not None:  # ConvNeXt's layer scale
                layer.gamma.uniform_(0.5, 1.0)
    return model


TINY_VITS = {
    "plain": "vit_tiny_patch16_224",
    "CLIP's": "vit_base_patch16_clip_224",
    "no class token": "vit_base_patch16_siglip_224",
    "dinov2": "vit_small_patch14_dinov2",
    "registers": "vit_small_patch14_reg4_dinov2",
    "dinov3": "vit_small_patch16_dinov3_qkvb",
}


def random_vit(kind):
    """In its true layout, but narrow and shallow, and with no layer scale or token near zero."""
    model = random_model(TINY_VITS[kind], embed_dim=32, depth=4, num_heads=2, dynamic_img_size=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def tiny_ensemble(members=2, name="test_resnet", stage=4, num_classes=4):
    ensemble = from_timm(random_model(name, num_classes))
    steps = replace(ensemble.spec.preprocessing, size=48)
    ensemble.spec = replace(ensemble.spec, preprocessing=steps)
    ensemble.branch(members, stage)
    with torch.no_grad():
        for parameter in ensemble.members.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return ensemble


def _with_brief_decoders(*arguments):
    from qd4v_dense.pixels.task.presets import choose

    return {key: 25 if "decoder_steps" in key else x for key, x in choose(*arguments).items()}


def tiny_defaults(folder, patch):
    """Files of tiny random networks take the place of the default ViT, ConvNeXt and ResNet."""
    paths = [str(folder / f"test_{name}.safetensors") for name in ("vit", "convnext", "resnet")]
    for path, name in zip(paths, ("DINOV2", "CONVNEXT", "RESNET"), strict=True):
        save_ensemble(tiny_ensemble(0, Path(path).stem), path)
        if name != "CONVNEXT":
            patch.setattr(f"qd4v_tools.demo.{name}", path)
        for task in ("pixels", "det"):
            patch.setattr(f"qd4v_dense.{task}.task.presets.{name}", path)
    for name, index in (("DINOV2_B", 0), ("DINOV2_L", 0), ("SAM2", 1)):
        patch.setattr(f"qd4v_dense.pixels.task.presets.{name}", paths[index])
    patch.setattr("qd4v_dense.det.task.presets.DINOV2_B", paths[0])
    patch.setattr("qd4v_core.pipeline.suggesting.DINOV2", paths[0])
    patch.setattr("qd4v_dense.pixels.task.building.choose", _with_brief_decoders)
    patch.setattr("qd4v_dense.pixels.preferences._STEPS", 10)
    patch.setattr("qd4v_dense.pixels.student.distilling.STUDENT", paths[1])
    patch.setattr("qd4v_tools.readout.model._DEFAULT", paths[:2])
    return paths


def tiny_trainer(images, recipe=None, device="cpu", name="test_resnet", **changes):
    recipe = replace(recipe or POOLED, **changes)
    ensemble = branch_backbone(tiny_ensemble(0, name), recipe)
    return Trainer(ensemble, images, recipe, Processes(torch.device(device)))


def trained(*arguments, **changes):
    """The ensemble, and each step's record."""
    trainer = tiny_trainer(*arguments, **changes)
    return trainer.ensemble, list(trainer.run())


def assert_same_update(first, second, start, tolerance=1e-3):
    """Of state dicts: the two moved from `start` alike, relative to how far they moved."""
    names = [name for name in start if start[name].is_floating_point()]
    a, b = (torch.cat([(x[n].cpu() - start[n]).flatten() for n in names]) for x in (first, second))
    assert a.norm() > 0
    assert (a - b).norm() < tolerance * a.norm(), f"{(a - b).norm()} apart, {a.norm()} moved"


def write_image(path, size=(40, 32), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR).save(path, **options)
    return path


def write_discs(root, images, seed=0):
    """Generated images with 0 to 8 bright discs on noise."""
    root.mkdir(parents=True)
    generator, rows = np.random.default_rng(seed), []
    for number in range(images):
        image = Image.fromarray(generator.integers(0, 60, (64, 64, 3), np.uint8))
        count = int(generator.integers(9))
        for cell in generator.choice(16, count, replace=False):
            left, top = 16 * np.array(divmod(cell, 4)) + generator.integers(0, 5, 2)
            ImageDraw.Draw(image).ellipse((left, top, left + 11, top + 11), "white")
        image.save(root / f"{number}.png")
        rows.append((f"{number}.png", count))
    with (root / "counts.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return dict(rows)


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


def slow(*values):
    """A case that only `make test SLOW=1` runs."""
    import pytest  # the device tests use this file without it

    return pytest.param(*values, marks=pytest.mark.slow)


def zero_inside(path, at=0.5, length=65536, byte=0):
    """As a failed disk or a broken download leaves a file: of the right size, with a hole."""
    content = bytearray(path.read_bytes())
    start = int(at * (len(content) - length))
    content[start : start + length] = bytes([byte]) * length
    path.write_bytes(content)


def levels_of(channels, shared, branches):
    """As an ensemble's feature_info has them, with the first `shared` in the trunk."""
    return [
        [Level(f"{branch * (i >= shared)}/{i}", width, 1) for i, width in enumerate(channels)]
        for branch in range(branches)
    ]
