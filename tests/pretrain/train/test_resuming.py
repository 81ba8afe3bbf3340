import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
import yaml
from samples import DEVICES, assert_same_state, contents, tiny_trainer, trained

from qd4v_core.errors import InputError
from qd4v_core.models.loading import load_ensemble
from qd4v_core.runs import empty_record
from qd4v_core.storage.checkpoints import Keeper
from qd4v_core.storage.ownership import Folder
from qd4v_core.storage.tensor_files import FORMATS
from qd4v_pretrain.train import engine, members, resuming
from qd4v_pretrain.train.step_log import read_steps
from qd4v_tools.cli import main
from qd4v_tools.pretrain import pretrain

PLAIN = {"updates": "plain", "rank": 0, "lr": 0.001, "batch_norm": "batch", "average": 0.5}


@pytest.mark.parametrize(
    "changes",
    [
        {"reuse": 2, "rank": 0},
        {"rank": 2, "accumulate": 2},
        {"rank": 2, "name": "test_vit", "feature_weight": 4},
        {**PLAIN, "objective": "supervised", "optimiser": "sgd", "train_classifier": True},
        {**PLAIN, "objective": "moco", "moco_queue": 10, "moco_momentum": 0.5},
    ],
)
def test_a_loaded_state_goes_on_bit_for_bit(images, changes, tmp_path):
    whole, records = trained(images, steps=7, **changes)
    first, second = (tiny_trainer(images, steps=7, **changes) for _ in range(2))
    next(record for record in first.run() if record["step"] == 4)
    resuming.save_state(first, keeper := Keeper(Folder(empty_record(tmp_path)), {}))
    keeper.accept()
    resuming.load_state(second, {}, tmp_path)
    assert list(second.run()) == records[4:]
    assert_same_state(second.ensemble.state_dict(), whole.state_dict())


def test_a_low_rank_state_of_format_1_goes_on_from_its_nudged_weights(
    images, tmp_path, monkeypatch
):
    changes = {"steps": 5, "rank": 2, "nudge": 0.05}
    with monkeypatch.context() as patch:
        patch.setattr(members, "takes_rank", lambda *_: False)
        patch.setitem(FORMATS, "pre-training state", 1)
        steps = (first := tiny_trainer(images, **changes)).run()
        next(record for record in steps if record["step"] == 3)
        resuming.save_state(first, keeper := Keeper(Folder(empty_record(tmp_path)), {}))
        keeper.accept()
    resuming.load_state(second := tiny_trainer(images, **changes), {}, tmp_path)
    assert [x["loss"] for x in second.run()] == pytest.approx([x["loss"] for x in steps], rel=1e-3)
    torch.testing.assert_close(
        *(x.members.state_dict() for x in (first, second)), atol=1e-4, rtol=0
    )


def test_the_config_of_a_first_release_run_repeats_it(backbone, labelled, tmp_path):
    options = {"steps": 2, "batch_size": 4, "size": 32}
    first, again = tmp_path / "first", tmp_path / "again"
    pretrain("dense.yaml", data=labelled, backbone=backbone, work_dir=first, cfg_options=options)
    stored = yaml.safe_load((first / "config.yaml").read_text())
    del stored["roles"], stored["feature_weight"]
    (first / "config.yaml").write_text(yaml.safe_dump(stored))
    pretrain(first / "config.yaml", work_dir=again)
    assert_same_state(*(load_ensemble(run).state_dict() for run in (first, again)))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(
    backbone, labelled, scenes, tmp_path, refused, device
):
    options = {"steps": 20, "batch_size": 4, "size": 32, "save_seconds": 0}
    run, whole = tmp_path / "killed", tmp_path / "whole"
    pretrain(data=labelled, backbone=backbone, work_dir=whole, cfg_options=options, device=device)
    command = ["pretrain", "--data", labelled, "--backbone", backbone, "--work-dir", run]
    command += ["--device", device, "--cfg-options", *(f"{k}={v}" for k, v in options.items())]
    with subprocess.Popen([sys.executable, "-m", "qd4v_tools.cli", *command]) as process:
        while len(read_steps(run)) < 5 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (run / "ensemble.safetensors").exists()

    before = contents(run)
    assert "--resume" in refused(*command)
    assert "steps was 20 and is now 21" in refused(*command, "steps=21", "--resume")
    assert "holds a run of pretrain" in refused(
        "train-seg", "--data", scenes, "--backbone", backbone, "--work-dir", run, "--resume"
    )
    extra = labelled / "train" / "c0" / "extra.jpg"
    extra.write_bytes((labelled / "train" / "c0" / "0.jpg").read_bytes())
    assert "images' digest" in refused(*command, "--resume")
    extra.unlink()
    assert contents(run) == before

    assert main(["pretrain", "--work-dir", str(run), "--device", device, "--resume"]) == 0
    assert "Resuming after step" in (run / "log.txt").read_text()
    assert [record["step"] for record in read_steps(run)] == list(range(1, 21))
    assert not (run / "checkpoints").exists()
    if device == "cpu":  # a GPU's kernels do not repeat themselves bit for bit
        assert_same_state(load_ensemble(run).state_dict(), load_ensemble(whole).state_dict())
        assert read_steps(run) == read_steps(whole)


def test_resuming_a_finished_run_only_writes_its_report_again(backbone, labelled, tmp_path):
    options = {"steps": 2, "batch_size": 4, "size": 32}
    first = pretrain(data=labelled, backbone=backbone, work_dir=tmp_path, cfg_options=options)
    (tmp_path / "metrics.json").unlink()
    written = (tmp_path / "ensemble.safetensors").stat().st_mtime_ns
    pretrain(work_dir=tmp_path, resume=True)
    assert json.loads((tmp_path / "metrics.json").read_text()) == first
    assert (tmp_path / "ensemble.safetensors").stat().st_mtime_ns == written


@pytest.mark.slow
def test_a_nan_leaves_a_checkpoint_from_before_the_step_that_caused_it(
    backbone, labelled, tmp_path, monkeypatch
):
    options = {"steps": 8, "batch_size": 4, "size": 32, "save_seconds": 0}
    flags = {"data": labelled, "backbone": backbone, "cfg_options": options, "device": "cpu"}
    run, whole = tmp_path / "run", tmp_path / "whole"
    with monkeypatch.context() as patch, pytest.raises(InputError, match="at step 6"):
        usual = engine.lr_factor
        patch.setattr(engine, "lr_factor", lambda i, *a: 1e35 if i == 4 else usual(i, *a))
        pretrain(work_dir=run, **flags)
    lowered = shutil.copytree(run, tmp_path / "lowered")
    pretrain(work_dir=run, resume=True, device="cpu")
    pretrain(work_dir=whole, **flags)
    assert "Resuming after step 4" in (run / "log.txt").read_text()
    assert_same_state(load_ensemble(run).state_dict(), load_ensemble(whole).state_dict())

    pretrain(work_dir=lowered, resume=True, cfg_options={"lr": 1e-5})
    assert read_steps(lowered)[3]["lr"] > 1e-5 > read_steps(lowered)[4]["lr"]
