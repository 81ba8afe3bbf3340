import gc
import logging
import shutil

import pytest
from darts import write_darts
from hypothesis import settings
from readout_samples import write_colours
from samples import QUICK_DETECTOR, QUICK_SHAPES, tiny_defaults, tiny_ensemble, write_image

from qd4v_core.models.loading import save_ensemble
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_tools.cli import main
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.scenes import write_scenes, write_voc_scenes
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.register_profile("long", deadline=None, max_examples=3000, database=None)
settings.load_profile("seeded")


# These runs are fitted in the processor's own precision, so their weights differ with it.
RUNS_IN_ANY_PRECISION = {"seg_run", "readout_run"}
# So are those that these files' tests fit for themselves.
FILES_IN_ANY_PRECISION = {
    "test_default_detector.py",
    "test_default_segmenter.py",
    "test_distill.py",
    "test_linear_eval.py",
    "test_train_seg.py",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "precision: `.ci/run` runs it in float32 and in bfloat16")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shapes_run" in str((item.fixturenames, item.name)):  # which is long to train
            item.add_marker(pytest.mark.lengthy)
        shares_a_run = any(x in str((item.fixturenames, item.name)) for x in RUNS_IN_ANY_PRECISION)
        if shares_a_run or item.path.name in FILES_IN_ANY_PRECISION:
            item.add_marker(pytest.mark.precision)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the frameworks imported


@pytest.fixture(scope="session", autouse=True)
def own_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QD4V_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "ensemble.safetensors"
    save_ensemble(tiny_ensemble(), path)
    return path


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    paths = [write_image(root / f"{i}.png", seed=i) for i in range(24)]
    return ImageFiles(paths, [i % 4 for i in range(24)])


@pytest.fixture
def labelled(tmp_path):
    for index in range(20):
        split = "val" if index > 15 else "train"
        write_image(tmp_path / "data" / split / f"c{index % 4}" / f"{index}.jpg", seed=index)
    return tmp_path / "data"


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, {"train": 16, "val": 5, "test": 5}, (100, 75))
    return root


@pytest.fixture
def own_scenes(scenes, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(scenes, tmp_path / "scenes")


@pytest.fixture(scope="session")
def seg_run(tmp_path_factory, scenes, backbone):
    run = tmp_path_factory.mktemp("seg") / "run"
    train_seg("folder_qd.py", data=scenes, backbone=backbone, work_dir=run, device="cpu")
    return run


@pytest.fixture
def own_run(seg_run, tmp_path):
    return shutil.copytree(seg_run, tmp_path / "run")


@pytest.fixture(scope="session")
def voc(tmp_path_factory):
    root = tmp_path_factory.mktemp("voc")
    write_voc_scenes(root, {"train": 8, "val": 3, "test": 4}, (128, 96))
    return root


@pytest.fixture
def own_voc(voc, tmp_path):
    return shutil.copytree(voc, tmp_path / "voc")


@pytest.fixture(scope="session")
def det_run(tmp_path_factory, voc, backbone):
    run = tmp_path_factory.mktemp("det") / "run"
    options = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 110, "SOLVER.BASE_LR": 0.003}
    options["MODEL.FPN.NORM"] = "GN"  # a random backbone's maps are faint
    train_det(
        "boxes_qd.yaml",
        data=voc,
        backbone=backbone,
        work_dir=run,
        device="cpu",
        cfg_options=options,
    )
    return run


@pytest.fixture(scope="session")
def darts(tmp_path_factory):
    root = tmp_path_factory.mktemp("darts")
    write_darts(root, {"train": 8, "val": 3, "test": 4}, (96, 64))
    return root


@pytest.fixture
def own_darts(darts, tmp_path):
    return shutil.copytree(darts, tmp_path / "darts")


@pytest.fixture(scope="session")
def shapes_run(tmp_path_factory, darts):
    """A preset's detector, with masks and keypoints, on three tiny members."""
    folder = tmp_path_factory.mktemp("shapes")
    options = {**QUICK_SHAPES, "SOLVER.MAX_ITER": 70, "SOLVER.BASE_LR": 0.01}
    options["QD4V.REFIT"] = 0  # so that resuming fits its fusion again
    options["TEST.KEYPOINT_OKS_SIGMAS"] = [0.3] * 3  # the darts are a few pixels long
    with pytest.MonkeyPatch.context() as patch:
        tiny_defaults(folder, patch)
        train_det(
            data=darts, work_dir=folder / "run", preset="best", device="cpu", cfg_options=options
        )
    return folder / "run"


@pytest.fixture(scope="session")
def readout_run(tmp_path_factory, backbone):
    """Its data lies beside it."""
    folder = tmp_path_factory.mktemp("readout")
    linear_eval(data=write_colours(folder / "data"), backbone=backbone, work_dir=folder / "run")
    return folder / "run"


@pytest.fixture
def caplog(caplog):
    """With the decisions that readers log, as well as their warnings."""
    caplog.set_level(logging.INFO, "qd4v")
    return caplog


@pytest.fixture
def refused(capsys):
    """Runs a command that must end with status 2 and one message, and gives that message."""

    def run(*words):
        capsys.readouterr()
        assert main([str(word) for word in words]) == 2
        message = capsys.readouterr().err
        assert message.count("qd4v: error:") == 1
        assert "Traceback" not in message
        return message

    return run
