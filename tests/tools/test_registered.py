"""Data sets that the user's own module registers with Detectron2 or mmsegmentation."""

import json
import shutil
import uuid

import numpy as np
import pytest
from PIL import Image
from samples import QUICK_DETECTOR, ROOT

import qd4v
from qd4v_tools.cli import main
from qd4v_tools.scenes import CLASSES

pytestmark = pytest.mark.lengthy

DETECTRON2 = """
from detectron2.data.datasets import register_coco_instances

for split in ("train", "val", "test"):
    files = f"{root}/annotations/instances_{{split}}.json", f"{root}/images/{{split}}"
    register_coco_instances(f"{name}_{{split}}", {{}}, *files)
"""
MMSEG = """
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

@DATASETS.register_module()
class {name}(BaseSegDataset):
    METAINFO = dict(classes={classes}, palette=[[9 * i] * 3 for i in range(6)])
"""
CONFIG = """
_base_ = ["{base}"]
train_dataloader, val_dataloader, test_dataloader = [
    dict(dataset=dict(_delete_=True, type="{name}", data_root="{root}", reduce_zero_label={shifted},
                      data_prefix=dict(img_path="images/" + x, seg_map_path="masks/" + x)))
    for x in ("train", "val", "test")
]
"""


@pytest.fixture
def name():
    """The frameworks' catalogues last as long as the process."""
    return f"Set{uuid.uuid4().hex}"


def test_detectron2s_data_sets_give_what_their_folder_does(darts, backbone, name, tmp_path):
    (module := tmp_path / f"{name}.py").write_text(DETECTRON2.format(root=darts, name=name))
    options = {**QUICK_DETECTOR, "QD4V.DATA.CLASSES": ["red", "blue"]}
    expected = qd4v.train_det(
        "boxes_qd.yaml",
        data=darts,
        backbone=backbone,
        work_dir=tmp_path / "folder",
        cfg_options=options,
    )
    words = [
        "train-det",
        "boxes_qd.yaml",
        "--import",
        module,
        "--backbone",
        backbone,
        "--work-dir",
        tmp_path / "run",
    ]
    words += [word for pair in QUICK_DETECTOR.items() for word in pair]
    words += [
        "DATASETS.TRAIN",
        (f"{name}_train",),
        "DATASETS.TEST",
        (f"{name}_val", f"{name}_test"),
    ]
    assert main(list(map(str, words))) == 0
    found = json.loads((tmp_path / "run" / "metrics.json").read_text())
    for key in ("classes", "scores", "images", "split"):
        assert found[key] == expected[key]
    assert qd4v.evaluate(tmp_path / "run", imports=module) == found


def test_a_missing_data_set_or_module_is_named(backbone, tmp_path, refused):
    words = ["train-det", "--backbone", backbone, "--work-dir", tmp_path / "run"]
    assert "--import" in refused(*words, "DATASETS.TRAIN", "('nowhere',)")
    assert "No data is named" in refused(*words)
    assert "does not exist" in refused(*words, "--import", tmp_path / "none.py")
    (tmp_path / "broken.py").write_text("1 / 0")
    assert "ZeroDivisionError" in refused(*words, "--import", tmp_path / "broken.py")
    assert not (tmp_path / "run").exists()


def test_a_folder_takes_the_place_of_the_data_sets_with_a_warning(voc, backbone, tmp_path, caplog):
    options = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 1, "DATASETS.TRAIN": ("coco_2017_train",)}
    qd4v.train_det(data=voc, backbone=backbone, work_dir=tmp_path, cfg_options=options)
    assert "DATASETS (coco_2017_train) is not used" in caplog.text


@pytest.mark.parametrize("shifted", [False, True])
def test_mmsegmentations_data_sets_give_what_their_folder_does(
    scenes, seg_run, backbone, name, tmp_path, refused, shifted
):
    root = shutil.copytree(scenes, tmp_path / "data")
    (root / "classes.txt").unlink()
    for path in root.glob("masks/*/*"):
        Image.fromarray(np.asarray(Image.open(path)) + np.uint8(shifted)).save(path)
    base, config = ROOT / "configs" / "folder_qd.py", tmp_path / "config.py"
    config.write_text(CONFIG.format(base=base, name=name, root=root, shifted=shifted))
    words = ["train-seg", config, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    assert "--import" in refused(*words)
    (module := tmp_path / f"{name}.py").write_text(MMSEG.format(name=name, classes=CLASSES))
    assert main([*map(str, words), "--import", str(module), "--device", "cpu"]) == 0
    found, expected = (
        json.loads((run / "metrics.json").read_text()) for run in (tmp_path / "run", seg_run)
    )
    assert (found["classes"], found["images"]) == (expected["classes"], expected["images"])
    assert found["fused"] == pytest.approx(expected["fused"], abs=0.01)
    assert qd4v.evaluate(tmp_path / "run")["fused"] == found["fused"]
    assert len(qd4v.predict(tmp_path / "run", root / "images/val", out=tmp_path / "out")) == 5
