import json
import re
import shutil

import pytest
import timm
import torch
from PIL import Image
from samples import QUICK_DETECTOR, ROOT, contents, slow, tiny_ensemble, write_image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchvision.transforms import v2

from qd4v_core.models.loading import load_ensemble, save_ensemble
from qd4v_core.setting_files import read_settings
from qd4v_pretrain.train.recipe import Recipe
from qd4v_tools.convert import convert
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.pretrain import pretrain
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg

QUICK = {"steps": 2, "batch_size": 4, "size": 32}


def test_any_folder_of_images_gives_an_ensemble_that_carries_its_recipe(backbone, tmp_path, caplog):
    for index in range(3):
        write_image(tmp_path / "loose" / f"{index}.png", seed=index)
    run, options = tmp_path / "run", {**QUICK, "members": 4, "lr": 1e-6}
    metrics = pretrain(
        data=tmp_path / "loose", backbone=backbone, work_dir=run, cfg_options=options, seed=5
    )

    spec = load_ensemble(run / "ensemble.safetensors").spec
    assert (spec.num_members, spec.recipe["steps"], spec.recipe["seed"]) == (4, 2, 5)
    assert str(tmp_path) not in str(spec)
    assert read_settings(Recipe, run / "config.yaml", {}).members == 4
    assert metrics == json.loads((run / "metrics.json").read_text())
    assert (metrics["baseline"], metrics["agreement"][4]) == (None, 100)
    assert len((run / "steps.jsonl").read_text().splitlines()) == 2
    assert "member 3" in (run / "report.html").read_text()
    assert "collapsed into one" in caplog.text
    assert "still differ, by their dilations. To part them, pre-train with more" in caplog.text
    assert "top1" not in caplog.text
    report = (run / "report.html").read_text()
    assert "collapsed into one" in report
    assert report.count("data:image/png") == 2  # the radar and the loss curves
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("diversity")] == [1, 2]


def test_labelled_images_give_each_outputs_top1(labelled, tmp_path):
    paths = [write_image(tmp_path / f"{index}.png", (70, 60), index) for index in range(60)]
    crop = v2.Compose([v2.Resize(50), v2.CenterCrop(48), v2.ToImage()])
    images = torch.stack([crop(Image.open(path)) for path in paths]) / 255
    # A random classifier picks one class for everything, until its features are centred.
    start = tiny_ensemble(0)
    images, classifier = start.normalise(images), start.baseline.classifier
    classifier.bias -= start.classify(images)[0].mean(dim=0)
    save_ensemble(start, tmp_path / "e.safetensors")
    # The labels are the baseline's classes, but for every fifth image.
    labels = (start.classify(images)[0].argmax(dim=1) + (torch.arange(60) % 5 == 0)) % 4
    shutil.rmtree(labelled / "val")
    for path, label in zip(paths, labels.tolist(), strict=True):
        (labelled / "val" / f"c{label}").mkdir(parents=True, exist_ok=True)
        path.rename(labelled / "val" / f"c{label}" / path.name)

    options = {**QUICK, "nudge": 0.01, "report_images": 4, "precision": "float32"}
    flags = {"data": labelled, "backbone": tmp_path / "e.safetensors", "cfg_options": options}
    metrics = pretrain("configs/pretrain/supervised.yaml", work_dir=tmp_path / "run", **flags)
    probabilities = load_ensemble(tmp_path / "run").classify(images).softmax(dim=2)
    guesses = torch.cat([probabilities, probabilities.mean(dim=0, keepdim=True)]).argmax(dim=2)
    top1, agreement = (100 * (guesses == x).double().mean(dim=1) for x in (labels, guesses[3]))
    assert len(top1.unique()) >= 4, "the outputs must differ, for a mix-up to show"
    assert metrics["baseline"] == pytest.approx(80)
    found = [*metrics["members"], metrics["baseline"], metrics["fused"]]
    assert found == pytest.approx(top1.tolist())
    assert metrics["agreement"] == pytest.approx(agreement.tolist())
    assert (metrics["format"], metrics["split"], metrics["metric"]) == (2, "val", "top1")
    assert metrics["classes"] == ["c0", "c1", "c2", "c3"]
    assert '"quality"' in (tmp_path / "run" / "steps.jsonl").read_text()


def test_a_mistake_leaves_the_earlier_run_alone(backbone, labelled, scenes, tmp_path, refused):
    run, cut = tmp_path / "run", tmp_path / "cut.safetensors"
    pretrain(data=labelled, backbone=backbone, work_dir=run, cfg_options=QUICK)
    cut.write_bytes(backbone.read_bytes()[:5000])
    (tmp_path / "empty").mkdir()
    torch.save({"x": torch.zeros(1)}, tmp_path / "wrong.pth")
    before = contents(run)
    command = ["pretrain", "--data", labelled, "--backbone", backbone, "--work-dir", run]
    assert "already holds a run" in refused(*command)
    for flags, cause in [
        (["--data", tmp_path / "nowhere"], "nowhere does not exist"),
        (["--backbone", "resnet19"], "Did you mean"),
        (["--backbone", cut], "cut off"),
        (["--backbone", run], "is an input"),
        (["--data", scenes, "--cfg-options", "objective=supervised"], "objective=distill"),
        (["--cfg-options", "step=1"], "Did you mean 'steps'"),
        (["--cfg-options", "steps"], "KEY=VALUE"),
        (["--data", tmp_path / "empty"], "holds 0 images"),
        (["--data", labelled, "--cfg-options", "accumulate=3"], "multiple of 3"),
        (["--cfg-options", "classes=3", "objective=supervised"], "the backbone has 4"),
        (
            ["--cfg-options", "map_weight=0", "logit_weight=0", "feature_weight=0"],
            "Nothing would keep",
        ),
        (["--cfg-options", "transforms=[flop]"], "Did you mean 'flip'"),
        (["--backbone", tmp_path / "wrong.pth"], "holds no ResNet, ConvNeXt or ViT"),
        (["--device", "cuda:99"], "does not exist"),
    ]:
        assert cause in refused(*command, "--overwrite", *flags)
    (labelled / "train" / "c0" / "empty.jpg").touch()
    assert "empty.jpg" in refused(*command, "--overwrite")
    assert contents(run) == before


def test_a_users_targets_and_transforms_are_trained_measured_and_shown(
    backbone, labelled, tmp_path
):
    flags = {"data": labelled, "backbone": backbone, "work_dir": tmp_path / "run"}
    metrics = pretrain("targets.yaml", cfg_options=QUICK, **flags)
    assert metrics["targets"] == [
        {"grey": "invariant", "jitter": "invariant"},
        {"flip": "sensitive", "rotation": 0.5},
    ]
    assert metrics["invariance"]["transforms"][:4] == ["flip", "grey", "jitter", "rotation"]
    assert "→0." in (tmp_path / "run" / "report.html").read_text()


def test_the_report_gives_the_default_targets_that_the_manual_does(backbone, labelled, tmp_path):
    options = {**QUICK, "steps": 1, "members": 4, "report_images": 4}
    run = tmp_path / "run"
    metrics = pretrain(data=labelled, backbone=backbone, work_dir=run, cfg_options=options)
    manual = (ROOT / "docs" / "pretraining.md").read_text()
    rows = re.findall(r"^\| \d \|.*", manual, re.MULTILINE)
    for member, (row, asked) in enumerate(zip(rows, metrics["targets"], strict=True)):
        stated = row.split("|")[3].strip()
        assert stated == ", ".join(name for name, word in asked.items() if word == "sensitive")
        sentence = (
            f"Member {member} was asked to be sensitive to {stated or 'none of the transforms'}."
        )
        assert sentence in (run / "report.html").read_text()


def test_a_backbone_with_no_classifier_is_distilled_by_its_maps(labelled, tmp_path):
    ensemble = tiny_ensemble(0)
    ensemble.use_projector((8,))
    save_ensemble(ensemble, tmp_path / "e.safetensors")
    flags = {"data": labelled, "backbone": tmp_path / "e.safetensors", "cfg_options": QUICK}
    metrics = pretrain(work_dir=tmp_path / "run", **flags)
    assert (metrics["baseline"], metrics["agreement"][0]) == (None, None)
    record = json.loads((tmp_path / "run" / "steps.jsonl").read_text().splitlines()[0])
    assert set(record) == {"step", "lr", "loss", "diversity", "maps", "features"}


@pytest.mark.slow
@pytest.mark.parametrize("family", [slow("test_resnet"), "test_convnext"])
def test_an_early_branch_point_reaches_a_segmenter(family, scenes, tmp_path):
    save_ensemble(tiny_ensemble(0, family), tmp_path / "e.safetensors")
    options = {**QUICK, "members": 1, "branch_stage": 3}
    flags = {"backbone": tmp_path / "e.safetensors", "cfg_options": options}
    pretrain(data=scenes, work_dir=tmp_path / "qd", **flags)
    metrics = train_seg(data=scenes, backbone=tmp_path / "qd", work_dir=tmp_path / "seg")
    alone = train_seg(data=scenes, backbone=tmp_path / "e.safetensors", work_dir=tmp_path / "one")
    assert metrics["baseline"] == pytest.approx(alone["baseline"], abs=3)
    assert metrics["members"][0] != metrics["baseline"]


@pytest.mark.parametrize(
    ("family", "setting", "ending"),
    [
        ("test_resnet", "frozen", "px. Batch-norm statistics are frozen."),
        ("test_resnet", "batch", "px. Batch-norm statistics follow the batches."),
        ("test_vit", "frozen", "px."),
    ],
)
def test_batch_norms_are_announced_only_where_there_are_some(
    family, setting, ending, scenes, tmp_path, caplog
):
    caplog.set_level("INFO", logger="qd4v")
    save_ensemble(tiny_ensemble(0, family), backbone := tmp_path / "e.safetensors")
    options = {**QUICK, "batch_norm": setting, "report_images": 4}
    pretrain(data=scenes, backbone=backbone, work_dir=tmp_path / "qd", cfg_options=options)
    (line,) = (x for x in caplog.messages if x.startswith("Training 3 members"))
    assert line.endswith(ending)


@pytest.mark.lengthy
def test_a_vits_low_rank_members_are_small_and_serve_every_task(labelled, scenes, voc, tmp_path):
    save_ensemble(tiny_ensemble(0, "test_vit", num_classes=0), vit := tmp_path / "vit.safetensors")
    run, options = tmp_path / "qd", {**QUICK, "members": 2, "rank": 2, "lr": 0.1}
    metrics = pretrain(data=labelled, backbone=vit, work_dir=run, cfg_options=options)
    *members, baseline = metrics["invariance"]["similarity"]
    assert max(members) < 0.999 < baseline
    assert "Similarity" in (run / "report.html").read_text()

    ensemble = load_ensemble(run)
    whole = sum(x.nbytes for x in ensemble.members.parameters())
    assert (run / "ensemble.safetensors").stat().st_size - vit.stat().st_size < 0.15 * whole
    assert ensemble.spec.dilations == ()
    convert(run, member=1, out=tmp_path / "one.safetensors")
    model = timm.create_model(
        "test_vit", num_classes=0, checkpoint_path=tmp_path / "one.safetensors"
    )
    images = torch.rand(2, 3, 160, 160)
    torch.testing.assert_close(model.eval()(images), ensemble.embed(images)[1], atol=1e-4, rtol=0)

    for command, data, own in (
        (train_seg, scenes, {}),
        (linear_eval, labelled, {"cache": None}),
        (train_det, voc, QUICK_DETECTOR),
    ):
        flags = {"data": data, "work_dir": tmp_path / command.__name__, "cfg_options": own}
        assert len(command(backbone=run, **flags)["members"]) == 2
