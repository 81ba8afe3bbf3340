import json
import subprocess
import sys

import numpy as np
import pytest
from forms import ITEMS, NAMES, as_xml, place, put, write_each, write_images, write_masks
from PIL import Image
from readout_samples import write_colours, write_dots

from qd4v_tools.check import check
from qd4v_tools.scenes import draw_scene


def test_it_counts_and_draws_a_segmentation_set_and_changes_nothing(tmp_path):
    data = write_masks(tmp_path / "data")
    put(data / "classes.txt", "\n".join([*NAMES[:3], "<script>", "unseen"]))
    before = sorted(data.rglob("*"))
    found = check(data, out=tmp_path / "out")
    assert (found["task"], found["images"]) == ("segmentation", {"train": 4, "val": 2, "test": 2})
    pixels = np.bincount(np.ravel([item.mask for item in ITEMS[:4]]), minlength=5)
    assert found["counts"]["train"] == pixels.tolist()
    assert "Absent from val: unseen." in found["notes"]
    assert json.loads((tmp_path / "out" / "check.json").read_text())["counts"] == found["counts"]
    page = (tmp_path / "out" / "check.html").read_text()
    assert (page.count("<img"), page.count("<script>")) == (8, 0)
    assert sorted(data.rglob("*")) == before


@pytest.mark.parametrize(
    ("write", "task", "count"),
    [
        (lambda root: write_each(root, "{n}.xml", "{n}.png", as_xml), "detection", [8, 8, 8]),
        (write_colours, "classification", [8, 8, 8]),
        (write_dots, "regression", [72, 72, 36, 36]),
        (lambda root: write_images(root, "photos/{n}.png"), "pretraining", None),
    ],
)
def test_it_finds_the_task(tmp_path, write, task, count):
    write(tmp_path / "data")
    found = check(tmp_path / "data", out=tmp_path)
    assert (found["task"], found["counts"].get("train")) == (task, count)
    assert "<img" in (tmp_path / "check.html").read_text()


def test_every_problem_is_named_at_once_and_the_page_is_still_written(tmp_path, refused):
    data = write_masks(tmp_path / "data")
    put(data / "classes.txt", "\n".join(NAMES))
    image, mask = "images/{s}/{n}.png", "masks/{s}/{n}.png"
    place(data, mask, ITEMS[0]).unlink()
    put(place(data, image, ITEMS[1]), b"")
    put(place(data, mask, ITEMS[4]), ITEMS[4].mask.T)
    put(place(data, mask, ITEMS[5]), ITEMS[5].mask * 9)
    put(place(data, image, ITEMS[7]).with_suffix(".bmp"), ITEMS[2].pixels)
    place(data, image, ITEMS[7]).unlink()
    message = refused("check", data, "--out", tmp_path)
    for cause in ("no mask", "is empty", "32x48", "the classes are", "(test) is"):
        assert cause in message
        assert cause in (tmp_path / "check.html").read_text()
    assert len(json.loads((tmp_path / "check.json").read_text())["problems"]) == 4


def test_a_copy_that_was_resized_and_saved_again_is_pointed_out(tmp_path):
    for index in range(12):
        put(
            tmp_path / ("train", "test")[index % 2] / f"{index}.png",
            draw_scene((200, 150), index)[0],
        )
    copy = draw_scene((200, 150), 4)[0].resize((160, 120), Image.Resampling.BICUBIC)
    put(tmp_path / "test" / "copy.jpg", copy, quality=80)
    found = check(tmp_path, out=tmp_path / "out")
    (alike,) = found["look_alikes"]
    assert found["classes"] == []
    assert "copy.jpg (test) looks like" in alike
    assert alike.endswith("4.png (train)")


def test_it_takes_the_training_commands_overrides(tmp_path, refused):
    write_masks(tmp_path, "drawn/{n}.png", "shots/{n}.png")
    command = ["check", tmp_path, "--out", tmp_path / "out", "--cfg-options"]
    assert "Did you mean 'dataset.masks'" in refused(*command, "dataset.mask=drawn")
    options = {"dataset.images": "shots", "dataset.masks": "drawn"}
    found = check(tmp_path, out=tmp_path / "out", ignore_index=[0, 3], cfg_options=options)
    assert found["classes"] == ["1", "2"]
    assert "does not exist" in refused("check", tmp_path / "nowhere")


def test_masks_are_checked_without_torch_and_reported_under_runs(scenes, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from qd4v_tools.cli import main; exit(main())"
    )
    command = [sys.executable, "-c", program, "check", scenes]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.endswith("No problems.\n"), result.stderr
    assert (tmp_path / "runs" / "check" / scenes.name / "check.html").is_file()


def test_it_replaces_only_its_own_unedited_report(tmp_path, refused):
    data, out = write_masks(tmp_path / "data"), tmp_path / "out"
    put(out / "check.html", "<p>Mine</p>")
    assert "check.html: is not a result" in refused("check", data, "--out", out)
    (out / "check.html").unlink()
    assert check(data, out=out) == check(data, out=out)
    put(out / "check.json", "{}")
    assert "check.json: has changed" in refused("check", data, "--out", out)
