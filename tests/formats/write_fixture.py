"""Writes ``<number>.tar.xz``: a tiny run of each kind, finished or stopped, on generated data.

Run it with the next number when a stored format changes, and keep the earlier archives as they are.
All but a few channels of the network are zero, and stay so, which is why the archive is small.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from itertools import count
from pathlib import Path

import timm
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "benchmarks"))

import survival  # noqa: E402

from qd4v_core.models.loading import load_ensemble, save_ensemble  # noqa: E402
from qd4v_core.models.named import from_timm  # noqa: E402
from qd4v_tools.cli import main as qd4v  # noqa: E402

ALIVE = 6
_PRETRAIN = "members=1 nudge=0 updates=plain steps=6 precision=float32"
_SEGMENT = "model.backbone.amp=False"
_DETECT = (
    "MODEL.FPN.OUT_CHANNELS=4 MODEL.ROI_BOX_HEAD.FC_DIM=4 MODEL.RPN.POST_NMS_TOPK_TEST=5 "
    "SOLVER.MAX_ITER=6"
)
_PRESET = f"{_DETECT} QD4V.PRECISION=float32 MODEL.RPN.CONV_DIMS=[4] QD4V.DATA.FOLDS=0"
FINISHED = {
    "pretrain": _PRETRAIN,
    "solver": _SEGMENT,
    "detection": _DETECT,
    "probe": "precision=float32 cache=cache",
}
UNLIKE = {
    "detail": f"train-seg --data masks : {_SEGMENT} model.decode_head.channels=6 "
    "model.backbone.context=True train_cfg.steps=200",
    "decoder": f"train-seg --data masks : {_SEGMENT} model.decode_head.channels=6 "
    "model.backbone.twice=baseline model.second_head.stride=2 model.fusion.method=equal "
    "model.fusion.price=0 train_cfg.steps=50 train_cfg.decoder_steps=100",
    "unlike-probe": "linear-eval --data classes : precision=float32 cache=null size=48 grid=1",
}
STOPPED = {
    "pretrain": _PRETRAIN,
    "sgd": f"{_SEGMENT} train_cfg.max_iters=6",
    "distill": "",
    "detection": _DETECT,
    "lp-ft": "cache=null",
}


def thin_out(path):
    ensemble = load_ensemble(path)
    with torch.no_grad():
        for weight in ensemble.parameters():
            weight[ALIVE:] = 0
            if weight.ndim > 1:
                weight[:, ALIVE:] = 0
                weight *= 3
    save_ensemble(ensemble, path)


def stop_at(step):
    steps = count(1)
    return register_optimizer_step_post_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGTERM) if next(steps) == step else None
    )


def write_unlike_runs():
    save_ensemble(from_timm(timm.create_model("test_vit", num_classes=0)), "vit.safetensors")
    thin_out(Path("vit.safetensors"))
    sources = "--backbone vit.safetensors@1.5 --backbone backbone.safetensors --cfg-options"
    for name, words in UNLIKE.items():
        command, _, options = words.partition(" : ")
        assert qd4v(f"{command} --work-dir {name} {sources} {options}".split()) == 0
        assert qd4v(["predict", name, "masks/images/test", "--out", f"predicted/{name}"]) == 0


def write_instance_runs():
    """Unlike members with masks and keypoints: one run that is finished, and one that is not."""
    options = _PRESET.split()
    finished, stopped = (
        [*survival.command_for("instances", Path(), Path(x)), *options]
        for x in ("instances", "stopped-instances")
    )
    assert qd4v([*finished, "--backbone", "vit.safetensors"]) == 0
    assert qd4v(["predict", "instances", "darts/images/test", "--out", "predicted/instances"]) == 0
    with stop_at(4):
        assert qd4v(stopped) == 128 + signal.SIGTERM
    return stopped


def write_refined_run():
    """Its masks are those of a tiny, random SAM 2."""
    widths = [8, 16, 32, 64]
    encoder = {"hidden_size": 8, "embed_dim_per_stage": widths, "blocks_per_stage": [1, 1, 2, 1]}
    encoder["global_attention_blocks"] = [3]
    config = transformers.Sam2Config(
        vision_config={
            "backbone_config": {"model_type": "sam2_hiera_det_model", **encoder},
            "backbone_channel_list": widths[::-1],
            "fpn_hidden_size": 16,
        },
        prompt_encoder_config={"hidden_size": 16},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 8, "iou_head_hidden_dim": 8},
    )
    torch.manual_seed(0)  # With most seeds, every mask fills its box.
    sam = transformers.Sam2Model(config)
    with torch.no_grad():
        for weight in sam.parameters():
            weight.copy_(torch.randint_like(weight, -1, 2) * weight[0].numel() ** -0.5)
    words = [*survival.command_for("refined", Path(), Path("refined")), *_PRESET.split()]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        sam.save_pretrained(folder)
        assert qd4v([*words, f"QD4V.REFINER.SOURCE={folder}"]) == 0
    assert qd4v(["predict", "refined", "boxes/JPEGImages", "--out", "predicted/refined"]) == 0


def write_low_rank_run():
    """With the features that its members gave when it was written."""
    options = "members=2 rank=2 nudge=0 steps=4 batch_size=4 size=32 report_images=4 lr=0.1"
    command = "pretrain --data classes --backbone backbone.safetensors --work-dir low-rank"
    assert qd4v(f"{command} --cfg-options {options}".split()) == 0
    images = torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    Path("low-rank.json").write_text(json.dumps(load_ensemble("low-rank").embed(images).tolist()))


def write_runs():
    here, stopped = Path(), {}
    survival.write_inputs(here)
    thin_out(here / "backbone.safetensors")
    for name, options in FINISHED.items():
        assert qd4v([*survival.command_for(name, here, Path(name)), *options.split()]) == 0
        if name != "pretrain":
            assert qd4v(["predict", name, "masks/images/test", "--out", f"predicted/{name}"]) == 0
    carved = [*survival.command_for("solver", here, Path("carved")), _SEGMENT]
    assert qd4v([*carved, "dataset.splits=[train]", "dataset.folds=0"]) == 0
    write_unlike_runs()
    stopped["instances"] = write_instance_runs()
    write_refined_run()
    write_low_rank_run()
    shutil.copytree("solver", "teacher")
    for name, options in STOPPED.items():
        words = [*survival.command_for(name, here, Path(f"stopped-{name}")), *options.split()]
        with stop_at(4):
            assert qd4v(words) == 128 + signal.SIGTERM
        stopped[name] = words
    Path("stopped.json").write_text(json.dumps(stopped, indent=1))


def without_logs(entry):
    """They name the machine that wrote them, and nothing reads them. Reports are only large."""
    logs = {"log.txt", "mmengine", "detectron2", "tensorboard", "overlays", "report.html"}
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if Path(entry.name).name in logs else entry


if __name__ == "__main__":
    target = HERE / f"{int(sys.argv[1])}.tar.xz"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_runs()
        with tarfile.open(target, "x:xz") as archive:
            archive.add(".", filter=without_logs)
