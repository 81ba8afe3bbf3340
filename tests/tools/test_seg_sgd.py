"""SGD and fine-tuning: where they start, and how they resume and spread over processes."""

import json
import subprocess
import sys

import pytest
import torch
from samples import DEVICES, assert_same_state, assert_same_update, slow
from seg_samples import SMALL_CROPS, WHOLE_SCENES, metrics_of, state_of

from qd4v_core.errors import InputError
from qd4v_dense.seg.backbone import QDBackbone
from qd4v_dense.seg.data.dataset import QDSegDataset
from qd4v_tools.train_seg import train_seg

TUNED = {"model.backbone.frozen_stages": -1, "model.backbone.norm_eval": False}
FCN = {"_delete_": True, "type": "FCNHead", "channels": 8, "norm_cfg": {"type": "SyncBN"}}


def sgd(run, iterations, options=(), config="folder_qd_sgd.py", device="cpu", **flags):
    options = {**SMALL_CROPS, "train_cfg.max_iters": iterations, **dict(options)}
    return train_seg(config, work_dir=run, cfg_options=options, device=device, **flags)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("amp", [False, slow(True)])
def test_fine_tuning_beats_the_run_that_it_starts_from(scenes, seg_run, tmp_path, device, amp):
    if amp and device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor would emulate bfloat16 very slowly")
    flags = {"data": scenes, "load_from": seg_run, "device": device, "amp": amp}
    metrics = sgd(tmp_path, 60, WHOLE_SCENES, "folder_qd_finetune.py", **flags)
    assert metrics["fused"] > metrics_of(seg_run)["fused"] + 1
    start, end = state_of(seg_run), state_of(tmp_path)
    moved = {name for name in start if not torch.equal(start[name], end[name])}
    assert any(name.startswith("backbone.trunk.stages.1") for name in moved)
    assert not any("stem" in x or "trunk.stages.0" in x or "running" in x for x in moved)


def test_fine_tuning_starts_from_the_solved_heads(scenes, backbone, tmp_path):
    flags = {"data": scenes, "backbone": backbone, "device": "cpu"}
    solved = train_seg(
        "folder_qd.py", work_dir=tmp_path / "a", cfg_options={"train_cfg.refit": False}, **flags
    )
    still = {"optim_wrapper.optimizer.lr": 0}
    tuned = sgd(tmp_path / "b", 2, still, "folder_qd_finetune.py", **flags)
    assert tuned["members"] == pytest.approx(solved["members"], abs=0.3)
    assert tuned["fused"] == pytest.approx(solved["fused"], abs=0.3)


def test_a_start_with_other_heads_or_classes_is_refused(scenes, seg_run, tmp_path):
    for options, cause in [
        ({"model.decode_head.in_index": (3,)}, "has other heads"),
        ({"dataset.classes": list("abcdef")}, "other classes"),
        ({"model.decode_head": {**FCN, "in_channels": 5}}, "model cannot be built"),
    ]:
        with pytest.raises(InputError, match=cause):
            sgd(tmp_path, 2, options, data=scenes, load_from=seg_run)
    assert list(tmp_path.iterdir()) == []


def test_each_output_trains_as_it_would_alone(scenes, backbone, tmp_path):
    flags = {"data": scenes, "backbone": backbone}
    sgd(tmp_path / "all", 4, **flags)
    sgd(tmp_path / "one", 4, {"model.backbone.branches": 0}, **flags)
    together, alone = state_of(tmp_path / "all"), state_of(tmp_path / "one")
    heads = [name for name in alone if name.startswith("decoders.0.")]
    assert_same_state(*({name: x[name] for name in heads} for x in (together, alone)))


@pytest.mark.parametrize("by_epoch", [False, slow(True)])
def test_a_resumed_run_ends_as_an_unbroken_one_and_reads_no_image_again(
    scenes, backbone, tmp_path, monkeypatch, by_epoch
):
    options = {**TUNED, "model.decode_head": FCN, "optim_wrapper.accumulative_counts": 2}
    options["param_scheduler"] = [{"type": "StepLR", "step_size": 1, "by_epoch": by_epoch}]
    flags, run = {"data": scenes, "backbone": backbone, "device": "cpu"}, tmp_path / "run"

    def train(folder, rounds, changes=(), **more):
        own = {**SMALL_CROPS, **options, "train_cfg.max_iters": 4 * rounds, **dict(changes)}
        if by_epoch:  # whose views are not seeded, so these are whole images
            del own["train_cfg.max_iters"]
            own["train_cfg"] = {"_delete_": True, "by_epoch": True, "max_epochs": rounds}
            own.update({**WHOLE_SCENES, "train_dataloader.sampler.type": "DefaultSampler"})
            own["train_dataloader.dataset.pipeline.4.prob"] = 0.0
        return train_seg("folder_qd_sgd.py", work_dir=folder, cfg_options=own, **{**flags, **more})

    unbroken = train(tmp_path / "unbroken", 2)
    train(run, 1)
    with pytest.raises(InputError, match=r"backbone\.branches was 'all'"):
        train(run, 2, {"model.backbone.branches": "members"}, resume=True)
    read, prepare = [], QDSegDataset.prepare_data
    monkeypatch.setattr(
        QDSegDataset, "prepare_data", lambda own, x: read.append(own.part) or prepare(own, x)
    )
    assert {**train(run, 2, resume=True), "warnings": []} == unbroken  # it says what changed
    assert read.count("fit") == 16
    assert_same_state(state_of(run), state_of(tmp_path / "unbroken"))


def test_a_diverging_loss_stops_and_a_lower_rate_resumes(scenes, backbone, tmp_path):
    flags = {"data": scenes, "backbone": backbone}
    sgd(tmp_path, 2, **flags)
    options = {"optim_wrapper.optimizer.lr": 1e30, "default_hooks.checkpoint.interval": 1}
    with pytest.raises(InputError, match=r"Lower optim_wrapper\.optimizer\.lr"):
        sgd(tmp_path, 50, options, resume=True, **flags)
    assert sgd(tmp_path, 5, resume=True, **flags)["fit"]["iterations"] == 5


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(scenes, backbone, tmp_path):
    tuned = {**SMALL_CROPS, **TUNED, "train_cfg.max_iters": 3, "optim_wrapper.optimizer.lr": 0.003}
    cases = {
        "solver": ("folder_qd.py", {"train_cfg.max_locations": 3000}),
        "tuned": ("folder_qd_sgd.py", tuned),
        "joint": (
            "folder_qd_sgd.py",
            {**tuned, "model.fusion.method": "averaged_features", "model.fusion.baseline": False},
        ),
        "odd": ("folder_qd_sgd.py", {"train_dataloader.batch_size": 3}),
    }

    def command(name, run):
        config, options = cases[name]
        options["model.backbone.amp"] = False  # bfloat16's rounding depends on the batch
        words = [config, "--data", scenes, "--backbone", backbone, "--work-dir", run, "--device"]
        words += ["cpu", "--cfg-options", *(f"{key}={value}" for key, value in options.items())]
        return [str(word).replace(" ", "") for word in words]

    # One launch for all, since starting is most of the time.
    commands = [[*command(name, tmp_path / name), "--launcher", "pytorch"] for name in cases]
    (tmp_path / "each.py").write_text(
        "from qd4v_core.parallel.processes import process_group\n"
        "from qd4v_tools.train_seg import main\n"
        "with process_group('gloo'):\n"
        f"    for words in {json.dumps(commands)}: main(words)\n"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    words = [sys.executable, *launcher, "--nproc-per-node", "2", tmp_path / "each.py"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=600, cwd=tmp_path)
    assert result.stdout.count("on 2 processes") == result.stdout.count("Report:") == 3, (
        result.stderr
    )
    assert result.stderr.count("qd4v: error:") == result.stderr.count("multiple of the 2") == 1

    start = {f"backbone.{k}": v for k, v in QDBackbone(str(backbone)).state_dict().items()}
    for name, (config, options) in list(cases.items())[:3]:
        flags = {"data": scenes, "backbone": backbone, "device": "cpu", "cfg_options": options}
        one = train_seg(config, work_dir=tmp_path / f"{name}1", **flags)
        two = metrics_of(tmp_path / name)
        for key in ("fused", "members", "baseline", "weights"):
            assert two[key] == pytest.approx(one[key], abs=0.02), name
        states = state_of(tmp_path / f"{name}1"), state_of(tmp_path / name)
        assert torch.equal(*(state["fuser.class_pixels"] for state in states))
        if name != "solver":
            weights = {k: v for k, v in start.items() if k.endswith("weight")}
            assert_same_update(*states, weights, tolerance=0.02)
