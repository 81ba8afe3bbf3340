import pytest
import torch
from samples import REAL_DATA

from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_pretrain.data.folders import read_folder
from qd4v_tools.readout.data.sources import Source

pytestmark = pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"no data sets in {REAL_DATA}")


def test_imagenet_labels_follow_the_class_list_though_val_lacks_folders():
    folder = read_folder(REAL_DATA / "imagenet-mini", 1000)
    assert (len(folder.train.paths), len(folder.report.paths)) == (1750, 430)
    pairs = zip(folder.report.paths, folder.report.labels, strict=True)
    assert all(folder.classes[label] == path.parent.name for path, label in pairs)


def test_bccd_keeps_every_box_but_its_two_points():
    data = read_boxes(REAL_DATA / "bccd")
    splits = check_boxes(data.splits, data.class_names()).truths
    assert (data.class_names(), data.rule) == (["Platelets", "RBC", "WBC"], "coco")
    assert [len(truths) for truths in splits.values()] == [205, 87, 72]
    assert sum(len(x.classes) for truths in splits.values() for x in truths) == 4888 - 2


def test_leeds_has_its_known_number_of_hidden_joints_and_imagenet_is_read_as_folders():
    leeds = Source(REAL_DATA / "lspet").read()
    assert [len(leeds.rows(split)) for split in ("train", "val", "test")] == [600, 150, 250]
    assert torch.tensor(leeds.targets).isnan().sum() == 2 * 1713
    assert len(Source(REAL_DATA / "imagenet-mini").read().names) == 1000
