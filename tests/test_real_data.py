import pytest
from samples import REAL_DATA

from qd4v_pretrain.folders import read_folder
from qd4v_tools.train_seg import train_seg

pytestmark = pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"no data sets in {REAL_DATA}")


def test_imagenet_labels_follow_the_class_list_though_val_lacks_folders():
    folder = read_folder(REAL_DATA / "imagenet-mini", 1000)
    assert (len(folder.train.paths), len(folder.report.paths)) == (1750, 430)
    pairs = zip(folder.report.paths, folder.report.labels, strict=True)
    assert all(folder.classes[label] == path.parent.name for path, label in pairs)


def test_on_part_of_camvid_the_default_head_clearly_beats_the_published_one(tmp_path):
    for split in ("train", "trainannot", "val", "valannot"):
        (tmp_path / split).mkdir()
        for path in sorted((REAL_DATA / "camvid" / split).iterdir())[::8]:
            (tmp_path / split / path.name).symlink_to(path)
    flags = {"data": tmp_path, "backbone": "resnet18.a1_in1k"}
    default, published = (
        train_seg(f"{name}.py", work_dir=tmp_path / name, **flags)["fused"]
        for name in ("camvid_qd", "camvid_qd_published")
    )
    assert published > 33
    assert default > published + 8
