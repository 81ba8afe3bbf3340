"""The command that runs the benchmarks. Nothing here is timed."""

import importlib.metadata
import json
import re
import runpy
import subprocess
import sys

import catalogue
import numpy as np
import pytest
import scaling
import whole_run
from packaging.requirements import Requirement
from PIL import Image
from samples import ROOT

from qd4v_tools.scenes import draw_scene, write_scenes

# scikit-learn and timm come with their own dependencies.
ENOUGH = ("torch", "torchvision", "timm", "scikit-learn", "safetensors")
SCRIPT = """
import json, sys, qd4v_tools
assert sys.argv[1:] == ["--device", "cpu"]
print("a framework's {notice}")
print(json.dumps({"machine": "a tin can", "ratios": {"Adding": 2.5}}, indent=2))
"""


def test_the_pages_table_is_the_stored_results():
    table = catalogue.make_table(catalogue.HERE / "results")
    assert f"<!-- ratios -->\n{table}\n<!-- end -->" in (ROOT / "docs/speed.md").read_text()
    stored = {path.stem for path in (catalogue.HERE / "results/cpu").iterdir()}
    assert stored == set(catalogue.BENCHMARKS)


def test_no_two_images_of_the_larger_set_could_share_cached_features(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        image = draw_scene((64, 48), seed)[0]
        for name, own in ((split, image), (f"{split}annot", image.getchannel(0))):
            (tmp_path / name).mkdir()
            own.save(tmp_path / name / "a.png")
    large = scaling.repeat(tmp_path, 1, 4, tmp_path / "large")
    paths = [x for x in large.glob("*/*") if not x.parent.name.endswith("annot")]
    assert len({Image.open(x).tobytes() for x in paths}) == 12
    for path in paths:
        mask = Image.open(large / f"{path.parent.name}annot" / path.name)
        assert np.array_equal(mask, np.array(Image.open(path))[..., 0])


def test_the_table_says_which_machine_ran_which_benchmark(tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, machine in (("efficiency", "old"), ("solver", "new"), ("readouts", "old")):
        result = {"machine": machine, "ratios": {name: 2}}
        (tmp_path / "cpu" / f"{name}.json").write_text(json.dumps(result))
    _, *where = catalogue.make_table(tmp_path).split("\n\n")
    assert where == ["CPU, `solver`: new.", "CPU, `efficiency`, `readouts`: old."]


def test_one_that_fails_or_lacks_something_does_not_stop_the_rest(tmp_path, monkeypatch, capsys):
    (tmp_path / "adding.py").write_text(SCRIPT)
    (tmp_path / "broken.py").write_text("raise SystemExit(3)")
    benchmarks = {
        "broken": catalogue.Benchmark(str(tmp_path / "broken.py"), "Never"),
        "needy": catalogue.Benchmark("none.py", "Never", ("no_such_package",), ("camvid",)),
        "adding": catalogue.Benchmark(str(tmp_path / "adding.py"), "Times as fast"),
    }
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- ratios -->\nstale\n<!-- end -->\nAfter\n")
    monkeypatch.setattr(catalogue, "BENCHMARKS", benchmarks)
    flags = ["--device", "cpu", "--results", tmp_path / "results", "--page", page]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, flags)])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(catalogue.HERE / "__main__.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert "for want of no_such_package, camvid/ under --data" in printed.out
    assert "Failed: broken" in printed.err
    assert re.fullmatch(
        r"Before\n.*\| Adding \| 2.5 \|.*a tin can.*After\n", page.read_text(), re.S
    )
    assert json.loads((tmp_path / "results/cpu/adding.json").read_text())["format"] == 1


def plain(name):
    return re.sub(r"[-_.]+", "-", name).lower()


@pytest.mark.lengthy
def test_the_device_tests_and_benchmarks_import_with_five_packages():
    allowed, wanted = {"qd4v", "optree"}, list(ENOUGH)  # torch imports optree if it is listed
    while wanted:
        if (name := plain(wanted.pop())) not in allowed:
            allowed.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or [])
            wanted += [
                x.name for x in needs if x.marker is None or x.marker.evaluate({"extra": ""})
            ]
    owners = importlib.metadata.packages_distributions()
    hidden = [x for x, names in owners.items() if not allowed & {plain(name) for name in names}]
    assert {"omegaconf", "matplotlib", "pytest", "mmseg"} <= set(hidden)
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden!r}))\n"
        f"sys.path += {[str(ROOT / 'tests'), str(catalogue.HERE)]!r}\n"
        "import efficiency, pretrain_speed, test_devices"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_whole_run_is_set_against_timms_passes(tmp_path, capfd):
    write_scenes(tmp_path / "nyu", {"train": 4, "val": 2, "test": 2}, (96, 64))
    whole_run.main(["--data", str(tmp_path), "--sets", "nyu", "--methods", "resnet18"])
    seconds = json.loads(capfd.readouterr().out)["seconds"]["`train-seg`, resnet18, nyu, float32"]
    assert seconds.keys() == {"whole", "timm passes", "our passes", "mIoU"}
