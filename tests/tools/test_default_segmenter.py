"""``train-seg`` with unlike members and the non-linear head, on tiny random backbones."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from mmseg.apis import inference_model, init_model
from PIL import Image
from samples import REAL_DATA, assert_same_state, tiny_defaults, write_values
from seg_samples import SMALL_CROPS, metrics_of, save_segmenter, state_of

import qd4v
from qd4v_core.models import windows
from qd4v_core.models.loading import load_extractor
from qd4v_core.pipeline import training
from qd4v_dense.pixels.task.branches import keep_branches
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.report import best_of_each_size
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.cli import main

pytestmark = pytest.mark.lengthy

QUICK = {"train_cfg.steps": 30, "train_cfg.max_locations": 8000, "model.backbone.amp": False}
QUICK_WORDS = ["--cfg-options", *(f"{key}={value}" for key, value in QUICK.items())]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield tiny_defaults(tmp_path_factory.mktemp("weights"), patch)


@pytest.fixture(scope="module")
def default_run(weights, scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp("default") / "run"
    words = ["train-seg", "--data", scenes, "--work-dir", run, *QUICK_WORDS, "model.fusion.price=0"]
    assert main(list(map(str, words))) == 0
    return run


def test_the_default_says_what_it_chose_and_covers_every_member(default_run):
    metrics, log = metrics_of(default_run), (default_run / "log.txt").read_text()
    assert metrics["branches"][-1] == "baseline"
    assert len(metrics["members"]) + 1 == len(metrics["weights"]) == len(metrics["sources"]) > 1
    assert metrics["sources"][-1].startswith("test_vit")
    assert f"Branches: {', '.join(metrics['sources'])}." in log
    assert "The preset 'default' chose for 21 images of about 100x75" in log
    assert "This will take about" in log
    assert all(source in (default_run / "report.html").read_text() for source in metrics["sources"])
    assert min(metrics["fused"], metrics["baseline"], *metrics["members"]) > 25


def test_it_predicts_from_its_own_file_as_it_scored(default_run, scenes, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    shutil.copy(default_run / "model.safetensors", tmp_path / "run")
    monkeypatch.setattr("qd4v_core.models.loading._require_source", None)
    assert qd4v.evaluate(tmp_path / "run")["scores"] == metrics_of(default_run)["scores"]
    image = next((scenes / "images/test").iterdir())
    (mask,) = qd4v.predict(tmp_path / "run", image, out=tmp_path / "out")
    model = init_model(*(str(default_run / x) for x in ("config.py", "model.safetensors")), "cpu")
    stock = inference_model(model, str(image)).pred_sem_seg.data[0].numpy()
    assert (stock == np.asarray(Image.open(mask))).mean() > 0.99


def test_a_stopped_run_ends_as_an_unbroken_one(default_run, scenes, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    options = {**QUICK, "model.fusion.price": 0}
    flags = {"data": scenes, "work_dir": tmp_path, "cfg_options": options}
    for step in ("fit", "predict_reported"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(training, step, stop)
            qd4v.train_seg(**flags, resume=step != "fit")
    monkeypatch.setattr(training, "fit", None)
    assert qd4v.train_seg(**flags, resume=True)["scores"] == metrics_of(default_run)["scores"]
    assert_same_state(state_of(tmp_path), state_of(default_run))


def test_with_no_config_a_run_that_is_started_from_keeps_its_kind_of_head(
    default_run, seg_run, scenes, tmp_path
):
    for start, method in ((default_run, "detail"), (seg_run, "solver")):
        flags = {"data": scenes, "load_from": start, "cfg_options": QUICK}
        metrics = qd4v.train_seg(work_dir=tmp_path / method, **flags)
        assert metrics["fit"]["method"] == method
        assert metrics["sources"] == metrics_of(start)["sources"]


def test_a_member_with_no_weight_is_not_computed(default_run, tmp_path):
    segmenter = load_segmenter(default_run)
    model, ran = segmenter.model, []
    model.fuser.weights[:-1], model.fuser.weights[-1] = 0, 1
    for stage in model.backbone.extractor.stages():
        stage.module.register_forward_hook(lambda *_, name=stage.name: ran.append(name))
    with torch.no_grad():
        model.fused(torch.rand(1, 3, 64, 64))
    assert ran
    assert not [name for name in ran if name.startswith("1@")]  # the ConvNeXt's stages
    assert model.fuser.pruned == model.fuser.names[:-1]
    save_segmenter(segmenter, tmp_path)
    assert qd4v.evaluate(tmp_path)["pruned"] == model.fuser.pruned
    first = model.backbone.sources[0]
    assert f"gives no weight to {first}" in (tmp_path / "report.html").read_text()


def test_pruning_keeps_the_scores_and_drops_the_weights(default_run, tmp_path):
    whole, one = metrics_of(default_run), qd4v.prune(default_run, keep=1, work_dir=tmp_path)
    (name,) = one["branches"]
    assert one["sources"] == [whole["sources"][whole["branches"].index(name)]]
    assert one["fused"] == pytest.approx(whole["scores"][name]["mIoU"], abs=0.01)
    assert qd4v.evaluate(tmp_path)["scores"] == one["scores"]
    assert len(state_of(tmp_path)) < len(state_of(default_run))
    rows = json.loads((default_run / "subsets.json").read_text())["subsets"]
    singles = [row["flops"] for row in rows if len(row["branches"]) == 1]
    assert len(set(singles)) == len(singles)
    assert [len(row["branches"]) for row in best_of_each_size(rows)] == [1, 2, 3][: len(singles)]
    assert best_of_each_size(rows)[0]["branches"] == one["branches"]
    assert max(singles) < rows[-1]["flops"] < sum(singles)


def test_a_decoder_alone_is_kept_by_pruning_or_is_fitted_in_folds(default_run, scenes, tmp_path):
    whole = load_segmenter(default_run)
    (index,) = whole.model.convolutional
    (tmp_path / "one").mkdir()
    subset = {"branches": [whole.model.fuser.names[index]], "weights": [1.0]}
    kept = keep_branches(whole, subset)
    kept.record["fit"]["subsets"] = []
    save_segmenter(kept, tmp_path / "one")
    alone = qd4v.evaluate(tmp_path / "one")
    assert alone["fused"] == pytest.approx(metrics_of(default_run)["members"][index], abs=0.01)
    options = {**QUICK, "model.backbone.twice": "baseline", "model.backbone.branches": [0]}
    flags = {"data": scenes, "preset": "fast", "folds": 2, "cfg_options": options}
    again = qd4v.train_seg(work_dir=tmp_path / "again", **flags)
    assert [x.endswith("(decoder)") for x in (*alone["sources"], *again["sources"])] == [True] * 2
    assert again["fused"] > 20


def test_onnx_agrees_at_any_size_and_in_windows(default_run, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 30)
    session = onnxruntime.InferenceSession(qd4v.export(default_run, out=tmp_path / "model.onnx"))
    predictor = Predictor(load_segmenter(default_run))
    for size in ((100, 75), (47, 61), (290, 133)):
        image = Image.open(next((scenes / "images/test").iterdir())).resize(size)
        (mask,) = session.run(["mask"], {"picture": np.asarray(image)[None]})
        assert (mask[0] == predictor([image])[0].mask).mean() > 0.999


def test_its_student_is_a_small_network_and_a_run_like_any_other(
    default_run, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr("qd4v_dense.pixels.student.crops.SIDE", 64)
    metrics = qd4v.distill(default_run, work_dir=tmp_path / "run", steps=40)
    assert metrics["fit"]["distilled"]["labelled"] == 16 + 5
    assert metrics["fused"] > 0.6 * metrics_of(default_run)["fused"]
    assert "The whole network learnt" in (tmp_path / "run/report.html").read_text()
    assert qd4v.evaluate(tmp_path / "run") == metrics
    session = onnxruntime.InferenceSession(qd4v.export(tmp_path / "run", out=tmp_path / "a.onnx"))
    (student := load_segmenter(tmp_path / "run")).model.backbone.amp = False
    for size in ((100, 75), (47, 61)):
        image = Image.open(next((scenes / "images/test").iterdir())).resize(size)
        (mask,) = session.run(["mask"], {"picture": np.asarray(image)[None]})
        assert (mask[0] == Predictor(student)([image])[0].mask).mean() > 0.999


@pytest.mark.slow
def test_int8_is_smaller_and_says_what_it_cost(default_run, tmp_path, caplog):
    path = qd4v.export(default_run, out=tmp_path / "a.onnx", int8=True)
    report = json.loads(
        onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["int8"]
    )
    assert report["held_out_images"] == 5
    assert report["int8"]["score"] == pytest.approx(report["float32"]["score"], abs=2)
    assert path.stat().st_size < 0.7e6 * report["float32"]["megabytes"]
    assert "On 5 held-out images, int8" in caplog.text


def test_sources_may_be_runs_files_and_scales(weights, backbone, scenes, tmp_path):
    (tmp_path / "qd").mkdir()
    shutil.copy(backbone, tmp_path / "qd")
    sources = ["--backbone", f"{weights[0]}@1.5", "--backbone", tmp_path / "qd"]
    words = ["train-seg", "--data", scenes, "--work-dir", tmp_path / "run", *sources, *QUICK_WORDS]
    assert main([*map(str, words), "train_cfg.steps=4"]) == 0
    found = [x.replace(".r160_in1k", "") for x in metrics_of(tmp_path / "run")["sources"]]
    branches = [f"test_resnet, {x}" for x in ("member 0", "member 1", "baseline")]
    assert found == [*branches, "test_vit@1.5"]


def test_one_source_gets_the_head_that_finds_thin_lines(weights, tmp_path):
    chance = np.random.default_rng(0)
    for number, split in enumerate(["train"] * 6 + ["val", "val", "test", "test"]):
        mask, (y, x) = np.zeros((64, 80), np.uint8), chance.integers(5, 55, 2)
        mask[y : y + 2], mask[:, x : x + 2] = 1, 1
        image = chance.normal(150, 20, (64, 80, 3)) - 50.0 * mask[..., None]
        write_values(tmp_path / f"data/images/{split}/{number}.png", image.clip(0, 255))
        write_values(tmp_path / f"data/masks/{split}/{number}.png", mask)
    flags = {"data": tmp_path / "data", "backbone": weights[0]}
    linear = qd4v.train_seg("folder_qd.py", work_dir=tmp_path / "linear", **flags)
    options = {"train_cfg.steps": 100}
    detail = qd4v.train_seg(work_dir=tmp_path / "detail", cfg_options=options, **flags)
    assert (linear["fit"]["method"], detail["fit"]["method"]) == ("solver", "detail")
    assert linear["fused"] < 60
    assert detail["fused"] > 90


@pytest.mark.parametrize(
    "head",
    [
        {"type": "QDDetailHead"},
        {"type": "UPerHead", "in_index": [0, 1, 2, 3], "channels": 8, "norm_cfg": {"type": "BN"}},
    ],
    ids=lambda head: head["type"],
)
def test_a_vit_is_fine_tuned_under_our_head_and_a_stock_one(head, weights, scenes, tmp_path):
    options = {"model.decode_head": {"_delete_": True, **head}, "model.backbone.frozen_stages": 3}
    options |= {"train_cfg.max_iters": 2, **SMALL_CROPS}
    flags = {"data": scenes, "backbone": weights[0], "cfg_options": options}
    qd4v.train_seg("folder_qd_sgd.py", work_dir=tmp_path, **flags)
    before = load_extractor(weights[0]).select([0]).state_dict()
    after = load_segmenter(tmp_path).model.backbone.state_dict()
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"branches", "readers"}


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        (["vit_small_patch14_dinov.lvd142m"], "Did you mean 'vit_small_patch14_dinov2.lvd142m'"),
        (["resnet18.a1_in1k", "resnet81@2"], "'resnet81' is neither a file"),
        (["resnet18.a1_in1k", "runs/qd/none"], "runs/qd/none does not exist"),
        *(
            (["resnet18.a1_in1k@" + x], "a scale from 0.1 to 4")
            for x in ("", "0", "big", "nan", "9")
        ),
        (["resnet18.a1_in1k@1.0", "resnet18.a1_in1k"], "named twice"),
    ],
)
def test_a_wrong_source_is_named_before_work_starts(sources, cause, scenes, tmp_path, refused):
    flags = [word for source in sources for word in ("--backbone", source)]
    assert cause in refused("train-seg", "--data", scenes, "--work-dir", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_other_mistakes_are_named(default_run, weights, scenes, tmp_path, refused, monkeypatch):
    flags = ["--data", scenes, "--work-dir", tmp_path / "run"]
    assert "A preset is for" in refused("train-seg", "folder_qd.py", "--preset", "fast", *flags)
    for option in ("model.decode_head.type=QDHead", "model.fusion.method=averaged_features"):
        assert "folder_qd.py" in refused("train-seg", *flags, "--cfg-options", option)
    assert "is a ViT" in refused("distill", default_run, *flags, "--backbone", weights[0])
    joint = "model.fusion.method=averaged_features"
    assert "fuses predictions" in refused("train-seg", *flags, "--cfg-options", joint)

    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("timm.create_model", offline)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "nothing cached"))
    both = ["--backbone", "vit_small_patch14_dinov2.lvd142m", "--backbone", "resnet18.a1_in1k"]
    assert "could not be downloaded" in refused("train-seg", *flags, *both)
    assert not (tmp_path / "run").exists()


def test_a_path_with_an_at_sign_is_still_a_path(weights, labelled, tmp_path):
    path = shutil.copy(weights[0], tmp_path / "weights@2")
    flags = {"data": labelled, "work_dir": tmp_path / "run", "size": 48, "images": 4}
    assert qd4v.linear_eval(data=labelled, backbone=path, work_dir=tmp_path / "a")["members"] == []
    assert 0 < qd4v.invariance(backbone=path, **flags)["invariance"]["raw"][0][0] < 1


@pytest.mark.parametrize("method", ["probe", "lp_ft"])
def test_linear_eval_has_default_members(weights, labelled, tmp_path, method):
    flags = {"data": labelled, "work_dir": tmp_path / "run", "method": method}
    metrics = qd4v.linear_eval(**flags, cfg_options={"epochs": 1, "lrs": [1e-4]})
    assert [x.partition(".")[0] for x in metrics["sources"]] == ["test_convnext", "test_vit"]
    assert qd4v.evaluate(tmp_path / "run")["scores"] == metrics["scores"]
    assert qd4v.predict(tmp_path / "run", labelled / "val", out=tmp_path / "out")


@pytest.mark.slow
@pytest.mark.skipif(not (REAL_DATA / "cracks").is_dir(), reason=f"no cracks in {REAL_DATA}")
def test_the_suite_runs_the_real_fast_preset_and_resumes(tmp_path, capfd, monkeypatch):
    import suite

    words = ["--data", REAL_DATA, "--out", tmp_path, "--sets", "cracks", "--methods", "fast"]
    words = [*map(str, words), "--labelled", "5", "--draws", "1", "--most-scored", "5"]
    suite.main(words)
    first = capfd.readouterr().out
    assert float(first.split("mIoU: fast | ")[1].split()[0]) > 65
    monkeypatch.setattr(suite, "run_one", None)
    suite.main(words)
    assert capfd.readouterr().out == first


@pytest.mark.slow
def test_two_processes_give_the_heads_of_one(weights, scenes, tmp_path):
    sources = ["--backbone", weights[0], "--backbone", weights[1]]
    words = ["train-seg", "--data", str(scenes), *sources, *QUICK_WORDS, "--work-dir"]
    assert main([*words, str(tmp_path / "one")]) == 0
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launch, "-m", "qd4v", *words, tmp_path / "two", "--launcher", "pytorch"], check=True
    )
    torch.testing.assert_close(
        state_of(tmp_path / "two"), state_of(tmp_path / "one"), atol=1e-3, rtol=1e-3
    )


def test_three_tiny_images_of_unlike_sizes_are_enough(weights, tmp_path):
    for number, size in enumerate([(9, 40), (30, 20), (1, 25)]):
        mask = np.arange(size[0] * size[1]).reshape(size) % size[1] > 8
        write_values(tmp_path / f"data/images/{number}.png", 200 * mask)
        write_values(tmp_path / f"data/masks/{number}.png", mask)
    metrics = qd4v.train_seg(data=tmp_path / "data", work_dir=tmp_path / "run", cfg_options=QUICK)
    assert metrics["images"] == {"fit": 1, "held_out": 1, "report": 1}
    assert "flip" in metrics["fit"]["families"]
