import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import turned, write_image
from scipy.io import savemat

from qd4v_core.errors import InputError
from qd4v_tools.readout.data.sources import Source

NAMES = ["a.jpg", "b é.jpg", "c.v2.png"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for name in NAMES:
        write_image(root / "images" / name)
    return root


def read_table(folder, text, encoding="utf-8", **options):
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    return Source(folder).read(**options)


NUMBERS = st.lists(st.floats(-1e9, 1e9) | st.none(), min_size=3, max_size=3)


@given(
    NUMBERS,
    st.sampled_from(",;\t"),
    st.booleans(),
    st.sampled_from(["", "Weights, in grams\n\n", "My survey;;\n;;\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["{}", "images/{}", "C:\\mine\\images\\{}"]),
)
def test_every_dialect_gives_the_same_numbers(
    folder, values, delimiter, comma, title, encoding, end, path
):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator=end)
    writer.writerow(["mass", "File", "x, in m"])
    for index, (name, value) in enumerate(zip(NAMES, values, strict=True)):
        cells = ["" if value is None else repr(value), f"{index}.5"]
        cells = [cell.replace(".", ",") if comma else cell for cell in cells]
        writer.writerows([[cells[0], path.format(name), cells[1]], ["", "", ""]])
    data = read_table(folder, title + file.getvalue(), encoding)
    assert (data.kind, data.names) == ("numbers", ["mass", "x, in m"])
    assert [image.source.name for image in data.images] == NAMES
    np.testing.assert_array_equal(data.targets.T, np.array([values, [0.5, 1.5, 2.5]], dtype=float))


@given(st.text(alphabet='a.jpg,;\t"\n\r\x001e', max_size=40))
def test_any_table_is_read_or_refused_clearly(folder, text):
    try:
        data = read_table(folder, f"file,x\na.jpg{text}")
    except InputError as error:
        assert "labels.csv" in str(error)
    else:
        assert len(data.images) == len(data.targets) > 0


def test_labels_splits_and_names_without_extensions(folder):
    data = read_table(folder, "id,split,kind\na,Train,=cat\nb é,validation,dog\nc.v2,test,\n")
    assert (data.names, data.targets.tolist()) == (["=cat", "dog"], [0, 1])
    assert data.splits.tolist() == ["train", "val"]
    assert read_table(folder, "a.jpg,cat\nc.v2.png,dog\n").names == ["cat", "dog"]
    assert read_table(folder, "file,label,by\na.jpg,3,x\nc.v2.png,5,y\n").names == ["3", "5"]
    assert read_table(folder, "file,age\na.jpg,3\nc.v2.png,5\n").kind == "numbers"
    assert read_table(folder, "file,age\na.jpg,3\n", task="classification").kind == "classes"
    assert read_table(folder, "file,age,by\na.jpg,3,me\n", columns=["age"]).names == ["age"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,x\ngone.jpg,1\na.jpg,1\nlost.jpg,2\n", "gone.jpg: is not in .*\n  lost.jpg"),
        ("file,x\na.jpg,1,5\n", "more cells than the header"),
        ("file,age,by\na.jpg,3,me\n", r"targets=\[age\]"),
        ("file,x\n" + "a.jpg,1\n" * 20 + "a.jpg,l2\n", "'l2' in the row of a.jpg"),
        ("file,x\na.jpg,1.5\na.jpg,2\na.jpg,3 kg\n", "'3 kg' in the row"),
        ("file,x,split\na.jpg,1,dev\n", "not train, val or test"),
        ("file;x\na.jpg;1,234\nc.v2.png;987\n", "thousands or decimals"),
        ("file,x\na.jpg,\n", "no values"),
        ("file,x\n", "No row"),
    ],
)
def test_a_wrong_table_is_explained(folder, text, cause):
    with pytest.raises(InputError, match=cause):
        read_table(folder, text)


def test_a_name_is_found_in_its_own_split_and_refused_if_it_fits_two(tmp_path):
    for name in ("train/1.jpg", "test/1.jpg", "x/2.jpg", "y/2.jpg"):
        write_image(tmp_path / name)
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text("file,v\n1.jpg,0.5\nx/2.jpg,1\n")
    data = Source(tmp_path).read()
    assert [x.source.parent.name for x in data.images] == ["test", "x", "train", "x"]
    (tmp_path / "test.csv").write_text("file,v\n2.jpg,0.5\n")
    with pytest.raises(InputError, match=r"could be .*x/2\.jpg or .*y/2\.jpg"):
        Source(tmp_path).read()


def test_classes_keep_their_numbers_where_a_split_lacks_some(tmp_path):
    for name in (
        "train/a/1.jpg",
        "train/b/deep/1.jpg",
        "train/c/1.jpg",
        "valid/c/1.jpg",
        "train/.x/1.jpg",
    ):
        write_image(tmp_path / name)
    (tmp_path / "val_credits.csv").write_text("file,by\nvalid/c/1.jpg,someone\n")
    data = Source(tmp_path).read()
    assert (data.names, data.targets.tolist()) == (["a", "b", "c"], [0, 1, 2, 2])
    assert data.splits.tolist() == ["train"] * 3 + ["val"]


@pytest.mark.parametrize("original", [False, True])
def test_leeds_joints_in_both_axis_orders(tmp_path, original):
    points = np.random.default_rng(0).uniform(0, 30, (3, 14, 2))
    visible = np.arange(42).reshape(3, 14, 1) % 5 > 0
    joints = np.concatenate([points, visible != original], axis=2)
    savemat(
        tmp_path / "joints.mat", {"joints": joints.transpose((2, 1, 0) if original else (1, 2, 0))}
    )
    for number in (1, 2, 3):
        write_image(tmp_path / "images" / f"im{number:04}.jpg", (40, 32))
    (tmp_path / "train.txt").write_text("im0003.jpg\r\nim0001\r\n")
    (tmp_path / "test.txt").write_text("im0002.jpg")
    data = Source(tmp_path).read()
    expected = np.where(visible, points / (40, 32), np.nan)[[2, 0, 1]].reshape(3, 28)
    np.testing.assert_allclose(data.targets, expected)
    np.testing.assert_allclose(Source(tmp_path / "joints.mat").read().targets, expected)
    assert (data.splits.tolist(), data.names[-1]) == (["train", "train", "test"], "head top y")


def write_coco(root, objects):
    document = {
        "images": [{"id": 7, "file_name": "a.png", "width": 100, "height": 80}],
        "categories": [{"id": 1, "keypoints": ["nose", "tail"]}],
        "annotations": [{"image_id": 7, **own} for own in objects],
    }
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations" / "person_keypoints_val2017.json").write_text(json.dumps(document))
    return Source(root).read()


def test_coco_keypoints_see_the_whole_image_unless_it_has_several_objects(tmp_path):
    write_image(tmp_path / "val2017" / "a.png", (100, 80))
    one = {"keypoints": [30, 20, 2, 0, 0, 0], "bbox": [20, 10, 40, 16]}
    data = write_coco(tmp_path, [one, {"keypoints": [0] * 6}, {**one, "iscrowd": 1}])
    np.testing.assert_allclose(data.targets, [[0.3, 0.25, np.nan, np.nan]])
    assert (data.units.tolist(), data.splits.tolist()) == ([[2.5, 2]], ["val"])
    assert data.names == ["nose x", "nose y", "tail x", "tail y"]
    (file,) = tmp_path.glob("annotations/*")
    np.testing.assert_allclose(Source(file).read().targets, data.targets)

    data = write_coco(tmp_path, [one, one])
    x, y = (data.targets[0, :2] * data.images[0].read().size).round().astype(int)
    whole = data.images[0]._replace(box=None).read()
    assert data.images[0].read().size == (50, 20)
    assert data.images[0].read().getpixel((x, y)) == whole.getpixel((30, 20))

    with pytest.raises(InputError, match="cannot be read"):
        write_coco(tmp_path, [{"keypoints": [1, 2]}])
    write_image(tmp_path / "val2017" / "a.png", (100, 80), exif=turned(3))
    with pytest.raises(InputError, match="EXIF orientation is 3"):
        write_coco(tmp_path, [one])
