"""A command removes or replaces only what it wrote itself, and a failed write is a failure."""

import csv
import json
import resource
import shutil
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import survival
from PIL import Image
from samples import ROOT, contents, slow, write_image

import qd4v
from qd4v_core.data.finding.files import find_images, subfolders
from qd4v_core.runs import LOGS
from qd4v_tools.cli import main

pytestmark = pytest.mark.lengthy

SHORT = {
    "pretrain": ["steps=3"],
    "sgd": ["train_cfg.max_iters=4"],
    "detection": ["SOLVER.MAX_ITER=4"],
    "lp-ft": ["epochs=1"],
    "distill": ["--steps=2"],
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    survival.write_inputs(folder)
    return folder


def command(name, inputs, run):
    return [*survival.command_for(name, inputs, run), *SHORT.get(name, [])]


@pytest.fixture(scope="module")
def probe_run(inputs):
    assert main(command("probe", inputs, inputs / "probe")) == 0
    return inputs / "probe"


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests" / "formats" / "1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def put(folder, *names):
    """Gives a check that the files are still there."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / x).is_file() and (folder / x).read_text() == "mine" for x in names)


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def visible(folder):
    return {str(path) for path in contents(folder) if not path.name.startswith(".")}


@pytest.mark.parametrize(
    "name", ["pretrain", "sgd", "detection", *map(slow, ("lp-ft", "distill", "few-shot"))]
)
def test_overwriting_removes_all_of_the_runs_files_and_none_of_the_users(inputs, tmp_path, name):
    assert main(command(name, inputs, tmp_path)) == 0
    before = {x: (tmp_path / x).stat().st_mtime_ns for x in visible(tmp_path)}
    mine = [f"{x.relative_to(tmp_path)}/notes.md" for x in tmp_path.rglob("*") if x.is_dir()]
    mine += ["checkpoints/my_best.pth", "checkpoints/iter_1.pth", "evaluations/notes.md"]
    mine += ["replaced/notes.md", "tensorboard/events.out.tfevents.1.other"]
    mine += ["config.yaml" if name in ("sgd", "distill") else "config.py"]
    intact = put(tmp_path, *mine)

    assert main([*command(name, inputs, tmp_path), "--overwrite"]) == 0
    assert intact()
    after = {x: (tmp_path / x).stat().st_mtime_ns for x in visible(tmp_path) - set(mine)}
    assert not before.items() & after.items()
    # mmengine names its logs by the second, so two of its runners may or may not share a folder.
    assert {Path(x).parts[0] for x in after.keys() ^ before.keys()} <= set(LOGS)
    assert [path.name for path in (tmp_path / "replaced").iterdir()] == ["notes.md"]


def test_a_users_checkpoint_outlives_rotation_and_the_end_of_training(first_release):
    run = first_release / "stopped-detection"
    intact = put(run, "checkpoints/my_best.pth", "checkpoints/model_0000001.pth")
    assert main([*json.loads(Path("stopped.json").read_text())["detection"], "--resume"]) == 0
    assert intact()
    assert visible(run / "checkpoints") == {"my_best.pth", "model_0000001.pth"}


def test_a_run_of_the_first_release_is_overwritten_without_the_users_files(first_release):
    run = first_release / "detection"
    intact = put(run, "config.py", "checkpoints/my_best.pth", "evaluations/notes.md")
    put(run, "evaluations/other-0123abcd/metrics.json", "detectron2/events.out.tfevents.1.host")
    assert main([*command("probe", first_release, run), "--overwrite"]) == 0
    assert intact()
    assert visible(run) == {
        *("config.py", "checkpoints/my_best.pth", "evaluations/notes.md", "config.yaml"),
        *("log.txt", "metrics.json", "model.safetensors", "report.html", "resampled.json"),
        "splits.json",
    }


def test_the_finished_run_outlives_attempts_that_are_stopped_while_they_score(
    inputs, probe_run, tmp_path, monkeypatch
):
    def stop(*_, **__):
        raise KeyboardInterrupt

    run = shutil.copytree(probe_run, tmp_path / "run")
    finished, again = contents(run), [*command("probe", inputs, run), "--seed=1", "--overwrite"]
    with monkeypatch.context() as patch:
        patch.setattr("qd4v_core.pipeline.scoring.report", stop)
        for _ in range(2):
            assert main(again) == 130
            for name in ("model.safetensors", "metrics.json", "report.html"):
                assert contents(run / "replaced").get(Path(name)) == finished[Path(name)]
    assert main(again) == 0
    assert not (run / "replaced").exists()


def test_an_edited_file_of_a_run_is_kept_beside_its_replacement(inputs, probe_run, tmp_path):
    run = shutil.copytree(probe_run, tmp_path / "run")
    put(run, "config.yaml")
    assert main([*command("probe", inputs, run), "--overwrite"]) == 0
    put(run, "report.html")
    qd4v.evaluate(run)
    assert [(run / x).read_text() for x in ("config.kept.yaml", "report.kept.html")] == ["mine"] * 2


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("probe", "classes/train/1"),
        ("probe", "classes"),
        ("few-shot", "classes/val"),
        ("pretrain", "masks"),
        ("pretrain", "masks/images/train"),
        ("solver", "masks/masks"),
        ("distill", "masks/images/train"),
        ("detection", "boxes/Annotations"),
        ("detection", "boxes/ImageSets"),
    ],
)
def test_a_work_directory_among_the_data_is_refused(inputs, tmp_path, refused, name, place):
    inputs = shutil.copytree(inputs, tmp_path / "inputs")
    words = command(name, inputs, inputs / place)
    before = set((inputs / place).iterdir())
    assert "Choose a new folder" in refused(*words)
    assert set((inputs / place).iterdir()) == before


def test_a_work_directory_with_other_images_is_warned_of(labelled, tmp_path, backbone, caplog):
    run = shutil.copytree(labelled / "val", tmp_path / "elsewhere")
    before = contents(run)
    qd4v.invariance(data=labelled, backbone=backbone, work_dir=run, images=4)
    assert "a command that reads a folder above will skip them" in caplog.text
    assert before.items() <= contents(run).items()


def test_invariance_and_prune_refuse_the_data_folder(seg_run, own_scenes, backbone, refused):
    flags = ["--data", own_scenes, "--work-dir", own_scenes]
    assert "is the data folder" in refused("invariance", "--backbone", backbone, *flags)
    assert "is the data folder" in refused("prune", seg_run, "--keep", 1, *flags)


def test_runs_and_results_inside_the_data_folder_never_become_data(
    seg_run, labelled, backbone, monkeypatch
):
    monkeypatch.chdir(labelled)
    images, folders = find_images(Path()), subfolders(Path("train"))
    qd4v.invariance(data=".", backbone=backbone, work_dir="runs/test", images=4)
    for out in ("train/predicted", "runs/masks", "."):
        qd4v.predict(seg_run, "val/c0", out=out)
    assert find_images(Path()) == images
    assert subfolders(Path("train")) == folders
    assert subfolders(Path()) == [Path("train"), Path("val")]
    assert find_images(Path("runs/masks")) == [Path("runs/masks/16.png")]


def test_masks_predicted_into_a_data_sets_labels_are_labels(seg_run, own_scenes):
    shutil.rmtree(own_scenes / "masks" / "val")
    masks = qd4v.predict(seg_run, own_scenes / "images" / "val", out=own_scenes / "masks" / "val")
    assert [x for x in find_images(own_scenes) if "masks/val" in str(x)] == masks


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("seg_run", "overlays/a.jpg"),
        ("seg_run", "a.png"),
        ("seg_run", "mapped_back/a.png"),
        ("det_run", "overlays/a.jpg"),
        ("det_run", "detections.json"),
        ("probe_run", "predictions.csv"),
    ],
)
def test_predict_replaces_its_own_results_until_they_are_edited(
    request, tmp_path, refused, run, name
):
    out, image = tmp_path / "out", write_image(tmp_path / "in" / "a.jpg")
    words = ["predict", str(request.getfixturevalue(run)), str(image), "--out", str(out)]
    words += ["--map-back"] * (run == "seg_run")
    assert main(words) == 0
    first = visible(out)
    write_image(image, seed=1)
    assert main(words) == 0
    assert visible(out) == first

    (out / name).write_bytes((out / name).read_bytes() + b"\n")
    before = contents(out)
    assert f"{out / name}: has changed" in refused(*words)
    assert contents(out) == before


@pytest.mark.parametrize("run", ["seg_run", "det_run"])
def test_predict_replaces_neither_a_users_overlay_nor_an_input(request, tmp_path, refused, run):
    run, out = request.getfixturevalue(run), tmp_path / "out"
    write_image(tmp_path / "in" / "a.jpg")
    write_image(out / "overlays" / "a.jpg", quality=90)
    write_image(out / "overlays" / "x" / "b.jpg")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "x").symlink_to(out / "overlays" / "x")
    before = contents(out)
    assert "is not a result" in refused("predict", run, tmp_path / "in", "--out", out)
    assert "is an input" in refused("predict", run, tmp_path / "linked", "--out", out)
    assert contents(out) == before


def test_results_that_have_no_record_are_the_users(first_release, refused):
    for run in ("solver", "detection", "probe"):
        before = contents(Path("predicted", run))
        words = ["predict", run, "masks/images/test", "--out", f"predicted/{run}", "--overwrite"]
        assert "is not a result that qd4v wrote" in refused(*words)
        assert contents(Path("predicted", run)) == before


@pytest.mark.parametrize("run", ["seg_run", "probe_run"])
def test_predict_names_the_users_images_under_out_but_not_its_own(request, tmp_path, capsys, run):
    write_image(tmp_path / "a.jpg")
    mine, run = write_image(tmp_path / "out" / "b.jpg"), request.getfixturevalue(run)
    for _ in range(2):
        assert main(["predict", str(run), str(tmp_path), "--out", str(tmp_path / "out")]) == 0
        assert f"1 images that lie under --out: {mine}." in capsys.readouterr().out


@pytest.mark.parametrize("run", ["seg_run", "det_run", "probe_run"])
def test_predict_fails_on_a_full_disk_and_leaves_no_file_cut_off(request, tmp_path, refused, run):
    run, out = request.getfixturevalue(run), tmp_path / "out"
    for index in range(10):
        write_image(tmp_path / "in" / f"{index:0200}.jpg", (160, 120))
    with files_of_at_most(2048):
        assert "cannot be written" in refused("predict", run, tmp_path / "in", "--out", out)
    for path in out.glob("overlays/*"):
        Image.open(path).load()
    assert not list(out.rglob("*.partial*"))
    assert qd4v.predict(run, tmp_path / "in", out=out)


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ("evaluate {run}", 2048),
        ("compare {run} --out {out}", 64),
        ("convert {backbone} --out {out}/a.safetensors", 2048),
        ("convert {backbone} --member 0 --out {out}/a.pth", 2048),
        ("invariance --data {scenes} --backbone {backbone} --images 4 --work-dir {out}", 20_000),
        ("prune {run} --keep 1 --work-dir {out}", 20_000),
        ("demo --backbone {backbone} --work-dir {out}", 2048),
        slow("export {run} --out {out}/a.onnx", 20_000),
    ],
)
def test_other_commands_fail_on_a_full_disk(
    own_run, scenes, backbone, tmp_path, refused, words, size
):
    places = {"run": own_run, "out": tmp_path / "out", "scenes": scenes, "backbone": backbone}
    before = contents(own_run)
    with files_of_at_most(size):
        assert "cannot be written" in refused(*(word.format(**places) for word in words.split()))
    left = {name: len(content) for name, content in contents(tmp_path / "out").items()}
    assert [x for x in left if left[x] == size and not x.name.startswith(".qd4v")] == []
    for name in ("metrics.json", "report.html"):
        assert (own_run / name).read_bytes() == before[Path(name)]


def test_a_log_that_cannot_be_written_fails_the_run(inputs, probe_run, tmp_path, refused):
    run = shutil.copytree(probe_run, tmp_path / "run")
    size = 2 * max(map(len, contents(run).values()))
    (run / "log.txt").write_bytes(b"\n" * size)
    with files_of_at_most(size):
        assert "log.txt cannot be written" in refused(*command("probe", inputs, run), "--resume")


@pytest.mark.parametrize("run", ["seg_run", "det_run", "probe_run"])
def test_evaluating_with_other_settings_keeps_the_runs_scores(request, tmp_path, run):
    run = shutil.copytree(request.getfixturevalue(run), tmp_path / "run")
    written = (run / "metrics.json").stat().st_ino
    qd4v.evaluate(run, drawn_on="stored")
    assert (run / "metrics.json").stat().st_ino == written
    assert len(list(run.glob("evaluations/*/metrics.json"))) == 1


def test_a_first_releases_scores_are_replaced_only_with_its_own_labels(first_release):
    qd4v.evaluate("probe", data="classes")
    assert not Path("probe/evaluations").exists()
    before = Path("probe/metrics.json").read_text()
    last = sorted(Path("classes/test/0").iterdir())[-1]
    last.rename(f"classes/test/1/0{last.name}")  # the images keep their order
    qd4v.evaluate("probe", data="classes")
    assert Path("probe/metrics.json").read_text() == before


def write_times(folder, shift=0):
    """The target is a timestamp that follows each image's brightness."""
    folder.mkdir(exist_ok=True)
    rows = [["image", "time"]]
    for index in range(40):
        Image.new("RGB", (32, 32), (6 * index,) * 3).save(folder / f"{index}.png")
        rows.append([f"{index}.png", 1_700_000_123 + 5 * index + shift])
    (folder / "labels.csv").write_text("".join(f"{a},{b}\n" for a, b in rows))
    return dict(rows[1:])


def test_a_relabelled_table_of_the_same_images_keeps_the_runs_scores(backbone, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_times(data)
    stored = qd4v.linear_eval(data=data, backbone=backbone, work_dir=run, folds=0)
    for shift in (20, 40):
        write_times(data, shift)
        assert qd4v.evaluate(run)["fused"] < stored["fused"]
    assert json.loads((run / "metrics.json").read_text()) == stored
    assert len(list(run.glob("evaluations/*/metrics.json"))) == 2


def test_a_timestamp_comes_back_to_within_seconds(backbone, tmp_path):
    times, run = write_times(tmp_path / "data"), tmp_path / "run"
    options = {"fusion": "equal"}  # thirds, which float32 rounds
    qd4v.linear_eval(data=tmp_path / "data", backbone=backbone, work_dir=run, cfg_options=options)
    (table,) = qd4v.predict(run, tmp_path / "data", out=tmp_path / "out")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert max(abs(float(row["time"]) - times[row["file_name"]]) for row in rows) < 10


def test_compare_overwrites_only_its_own_tables(seg_run, tmp_path, refused):
    words = ["compare", str(seg_run), "--out", str(tmp_path), "--overwrite"]
    assert main(words) == 0
    assert main(words) == 0
    assert visible(tmp_path) == {"table.md", "table.csv", "table.tex"}
    intact = put(tmp_path, "table.tex")
    assert "would be lost" in refused(*words)
    assert intact()


def test_convert_does_not_overwrite_a_runs_model(own_run, backbone, refused):
    out = own_run / "model.safetensors"
    assert "is part of the run" in refused("convert", backbone, "--out", out, "--overwrite")
