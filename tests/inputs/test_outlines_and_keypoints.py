"""Outlines and keypoints, in each tool's own form."""

import json

import numpy as np
import pytest
from forms import put
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from samples import turned, write_image

import qd4v
from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.data.boxes.poses import keypoint_names, mirrored_pairs

SIZE, NAMES = (40, 32), ["nose", "left_ear", "right_ear"]
RING = [8, 4, 24, 4, 24, 12, 16, 12, 16, 28, 8, 28]  # an upside-down L
POINTS = [[12, 20, 2], [10, 6, 2], [0, 0, 0]]
MASK = np.zeros(SIZE[::-1], bool)
MASK[4:12, 8:24] = MASK[12:28, 8:16] = True


def coco(root, outline=(RING,), keypoints=POINTS, size=SIZE):
    keypoints = [x for point in keypoints for x in point]
    entry = {"id": 1, "image_id": 7, "category_id": 3, "bbox": [8, 4, 16, 24], "area": 256}
    entry.update(iscrowd=0, segmentation=outline, keypoints=keypoints, num_keypoints=2)
    category = {"id": 3, "name": "cat", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
    image = {"id": 7, "file_name": "a.png", "width": size[0], "height": size[1]}
    document = {"images": [image], "annotations": [entry], "categories": [category]}
    put(root / "_annotations.coco.json", json.dumps(document))


def compressed(root):
    packed = coco_masks.encode(np.asfortranarray(MASK, np.uint8))
    coco(root, {**packed, "counts": packed["counts"].decode()})


def plain_runs(root):
    edges = np.flatnonzero(np.diff(MASK.T.ravel(), prepend=False))
    coco(root, {"size": [32, 40], "counts": np.diff([0, *edges, MASK.size]).tolist()})


def yolo_outline(root):
    put(root / "classes.txt", "cat")
    put(root / "a.txt", " ".join(map(str, [0, *(np.reshape(RING, (-1, 2)) / SIZE).ravel()])))


def yolo_pose(root, columns=3, row=None):
    names = f"names: {{0: cat}}\nkpt_names: {{0: {NAMES}}}"
    put(root / "data.yaml", f"kpt_shape: [3, {columns}]\nflip_idx: [0, 2, 1]\n{names}")
    points = (np.array(POINTS) / (*SIZE, 1))[:, :columns].ravel()
    put(root / "a.txt", row or " ".join(map(str, [0, 0.4, 0.5, 0.4, 0.75, *points])))


def labelme(root, group=1):
    drawn = [("cat", "polygon", np.reshape(RING, (-1, 2)).tolist())]
    drawn += [(name, "point", [x[:2]]) for name, x in zip(NAMES, POINTS, strict=True) if x[2]]
    shapes = [
        {"label": name, "points": points, "group_id": group, "shape_type": kind, "flags": {}}
        for name, kind, points in drawn
    ]
    about = {"imagePath": "a.png", "imageData": None, "imageHeight": 32, "imageWidth": 40}
    put(root / "a.json", json.dumps({"version": "5.4.1", "flags": {}, "shapes": shapes, **about}))


def cvat(root, brushed=False):
    corners = ";".join(f"{x}.00,{y}.00" for x, y in np.reshape(RING, (-1, 2)))
    shape = f'<polygon label="cat" occluded="0" points="{corners}" z_order="0" group_id="1"/>'
    if brushed:
        runs = ", ".join(map(str, [0, 136, *[8] * 31]))
        shape = f'<mask label="cat" rle="{runs}" left="8" top="4" width="16" height="24"/>'
    points = "".join(
        f'<points label="{name}" outside="{int(not seen)}" occluded="0" points="{x}.00,{y}.00"/>'
        for name, (x, y, seen) in zip(NAMES, POINTS, strict=True)
    )
    group = "" if brushed else ' group_id="1"'
    image = f'{shape}<skeleton label="cat" source="manual" z_order="0"{group}>{points}</skeleton>'
    image = f'<image id="0" name="a.png" width="40" height="32">{image}</image>'
    put(root / "annotations.xml", f"<annotations><version>1.1</version>{image}</annotations>")


def read(root, masks=True, keypoints=NAMES):
    splits = read_boxes(root, keypoints=bool(keypoints)).splits
    ((truth,),) = check_boxes(splits, ["cat"], masks=masks, keypoints=keypoints).truths.values()
    return truth


BOTH = [coco, labelme, lambda x: labelme(x, None), cvat, lambda x: cvat(x, True)]


@pytest.fixture
def root(tmp_path):
    return write_image(tmp_path / "data" / "a.png", SIZE).parent


@pytest.mark.parametrize("write", [*BOTH, compressed, plain_runs, yolo_outline])
def test_each_form_gives_the_same_mask(root, write):
    write(root)
    (mask,) = read(root, keypoints=()).masks
    assert np.array_equal(mask.on(SIZE), MASK)


@pytest.mark.parametrize("write", [*BOTH, yolo_pose, lambda x: yolo_pose(x, 2)])
def test_each_form_gives_the_same_keypoints(root, write):
    write(root)
    truth = read(root, masks=False)
    assert truth.boxes.tolist() == [[8, 4, 24, 28]]
    assert truth.keypoints == pytest.approx(np.array([POINTS]))


@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_labels_that_were_drawn_on_the_stored_image_turn_with_it(root, orientation):
    pixels = np.stack([MASK, MASK & False, MASK & False], axis=2).astype(np.uint8) * 255
    pixels[19:21, 11:13, 1] = 255
    Image.fromarray(pixels).save(root / "a.png", exif=turned(orientation))
    coco(root)
    splits = read_boxes(root, keypoints=True).splits
    ((truth,),) = check_boxes(splits, ["cat"], "stored", None, True, NAMES).truths.values()
    upright = np.asarray(ImageOps.exif_transpose(Image.open(root / "a.png")))
    assert np.array_equal(truth.masks[0].on(truth.size), upright[..., 0] > 0)
    assert truth.keypoints[0, 0, 1::-1] == pytest.approx(np.argwhere(upright[..., 1]).mean(0) + 0.5)


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (NAMES, [("left_ear", "right_ear")]),
        (["LEye", "REye", "Neck"], [("LEye", "REye")]),
        (["head", "tail", "fin"], None),
        (["left hand", "nose", "tail"], None),
    ],
)
def test_pairs_are_found_from_the_names(root, names, pairs):
    coco(root)
    (path,) = root.glob("*.json")
    path.write_text(path.read_text().replace(json.dumps(NAMES), json.dumps(names)))
    items = read_boxes(root, keypoints=True).items
    assert mirrored_pairs(items, keypoint_names(items)) == pairs


def test_yolos_own_pairs_need_no_names(root):
    yolo_pose(root)
    put(root / "data.yaml", "kpt_shape: [3, 3]\nflip_idx: [2, 1, 0]\nnames: [cat]")
    items = read_boxes(root, keypoints=True).items
    assert mirrored_pairs(items, keypoint_names(items)) == [("1", "3")]


BROKEN = [
    (lambda x: coco(x, [RING[:-1]]), "an x with no y"),
    (lambda x: coco(x, [[1e7, *RING[1:]]]), "far outside the image"),
    (lambda x: coco(x, {"size": [32, 40], "counts": [5, 5]}), "do not add up"),
    (lambda x: coco(x, {"size": [40, 32], "counts": [640, 640]}), "do not add up"),
    (lambda x: coco(x, {"size": [32, 40], "counts": "zz01"}), "do not add up"),
    (lambda x: coco(x, keypoints=POINTS[:2]), "6 numbers, and 3 keypoints take 9"),
    (lambda x: coco(x, keypoints=[[1, 2, 7], *POINTS[1:]]), "visibility"),
    (lambda x: coco(x, keypoints=[[2, "y", 2], *POINTS[1:]]), "not a list of numbers"),
    (lambda x: yolo_pose(x, row="0 .4 .5 .4 .75 .3 .6 2"), "3 numbers, and 3 keypoints take 9"),
]


@pytest.mark.parametrize("task", [[], ["--task", "detection"]], ids=["found", "named"])
@pytest.mark.parametrize(("write", "cause"), BROKEN)
def test_check_names_what_is_broken(root, write, cause, task, refused):
    write(root)
    message = refused("check", root, "--out", root.parent / "out", *task)
    assert cause in message
    assert "a.png" in message


@pytest.mark.parametrize(("write", "cause"), BROKEN)
def test_boxes_are_read_whatever_is_wrong_with_the_rest(root, write, cause):
    write(root)
    assert read(root, False, ()).boxes.tolist() == [[8, 4, 24, 28]]


def test_check_warns_of_labels_that_cannot_be_learnt(own_darts, tmp_path):
    path = own_darts / "annotations" / "instances_train.json"
    first, second, third, *_ = (document := json.loads(path.read_text()))["annotations"]
    first["segmentation"], second["segmentation"] = [], [[1, 1, 5, 5]]
    third["keypoints"][:2] = 95, 63
    path.write_text(json.dumps(document))
    notes = "\n".join(qd4v.check(own_darts, out=tmp_path / "out", task="detection")["notes"])
    for words in ("with no outline", "enclose no pixel", "outside their object's box"):
        assert words in notes
