import ast
import subprocess
import sys

import pytest
from samples import ROOT

from qd4v_tools.cli import COMMANDS

MM = ("mmcv", "mmengine", "mmseg")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


# Each package may import those before it. Pre-training and the dense tasks do not know each other.
PACKAGES = {
    "qd4v_core": [],
    "qd4v_pretrain": ["qd4v_core"],
    "qd4v_dense": ["qd4v_core"],
    "tools": ["qd4v_core", "qd4v_pretrain", "qd4v_dense"],
}
OURS = ["qd4v_core", "qd4v_pretrain", "qd4v_dense", "qd4v_tools", "qd4v"]
SOURCE = [path.relative_to(ROOT) for x in PACKAGES for path in (ROOT / x).rglob("*.py")]
# Tasks reach a backbone through `features` and `loading`. These know how one is built.
INSIDES = [
    "timm",
    *(f"qd4v_core.models.{x}" for x in ("families", "ensemble.Ensemble", "branched")),
]
SEG, DET = [*MM, "qd4v_dense.seg"], ["detectron2", "qd4v_dense.det"]
# The one file that hands a segmenter to mmsegmentation, where its config asks for that.
BRIDGE = "qd4v_dense/pixels/task/plugin.py"


def forbidden_in(path):
    package, folder = path.parts[:2]
    own = "qd4v_tools" if package == "tools" else package
    later = [name for name in OURS if name not in (own, *PACKAGES[package])]
    if package == "qd4v_core":
        return [*later, *SEG, *DET, *([] if folder == "models" else INSIDES[:2])]
    if package == "qd4v_pretrain":
        return [*later, *SEG, *DET]
    if package == "tools":
        return [*later, *INSIDES, *SEG, *DET, "qd4v_pretrain"] if folder == "readout" else later
    if path.as_posix() == BRIDGE:
        return [*later, *INSIDES, *DET, *MM]
    commands = [] if "task" in path.parts else ["qd4v_dense.det.task"]
    return [*later, *INSIDES, *commands, *{"seg": DET, "det": SEG}.get(folder, SEG + DET)]


def test_imports_run_one_way_and_each_framework_stays_in_its_folder():
    wrong = []
    for path in SOURCE:
        banned = tuple(f"{name}." for name in forbidden_in(path))
        wrong += [f"{path}: {x}" for x in imports_of(ROOT / path) if f"{x}.".startswith(banned)]
    assert wrong == []


def test_the_pretraining_package_holds_only_pretraining():
    found = {path.parts[1] for path in SOURCE if path.parts[0] == "qd4v_pretrain"}
    assert found == {"__init__.py", "augment", "data", "measure", "train"}


def run_without(modules, *words):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
        "from qd4v_tools.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_needs_no_torch(command):
    result = run_without(["torch"], *command.split(), "--help")
    assert result.returncode == 0
    assert f"usage: qd4v {command}" in result.stdout


@pytest.mark.lengthy
def test_pretraining_needs_neither_framework(scenes, backbone, tmp_path):
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", tmp_path]
    options = ["--cfg-options", "steps=1", "size=32", "batch_size=4"]
    result = run_without([*MM, "detectron2", "tensorboard"], "pretrain", *flags, *options)
    assert result.returncode == 0, result.stderr


@pytest.mark.lengthy
def test_readouts_need_neither_framework(labelled, backbone, tmp_path):
    flags = ["--data", labelled, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    result = run_without([*MM, "detectron2"], "linear-eval", *flags)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("command", "missing", "remedy"),
    [
        ("train-seg folder_qd_sgd.py", MM, 'pip install ".[seg]"'),
        ("train-det", ["detectron2"], "conda-forge"),
    ],
)
def test_a_missing_framework_says_how_to_add_it(
    scenes, backbone, tmp_path, command, missing, remedy
):
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    result = run_without(missing, *command.split(), *flags)
    assert result.returncode == 2
    assert remedy in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.lengthy
def test_a_detector_predicts_without_mmsegmentation(det_run, voc, tmp_path):
    image = voc / "JPEGImages" / "scene_0000.jpg"
    result = run_without(MM, "predict", det_run, image, "--out", tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.lengthy
def test_a_segmenter_is_fitted_on_arrays_and_loads_with_neither_framework(backbone, tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys({[*MM, "detectron2"]!r}))
import numpy as np, qd4v
images = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
options = {{"train_cfg.steps": 2}}
model = qd4v.fit_segmenter(images, images[..., 0] > 127, backbone=sys.argv[1], cfg_options=options)
stored = qd4v.load(model.save(sys.argv[2]))
assert np.array_equal(stored(images[0]).probabilities, model(images[0]).probabilities)
"""
    command = [sys.executable, "-c", program, backbone, tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_public_module_loads_no_torch():
    program = "import sys, qd4v; sys.exit('torch' in sys.modules or hasattr(qd4v, 'private'))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_opencv_without_a_displays_libraries_gets_the_remedy(scenes, backbone, tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    command = [sys.executable, "-m", "qd4v", "train-seg", "folder_qd_sgd.py"]
    command += ["--data", scenes, "--backbone", backbone]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "`pip install opencv-python-headless`" in result.stderr
