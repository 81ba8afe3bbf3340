"""What each labelling tool saves gives the same masks, box corners and classes."""

import base64
import io
import json
from functools import partial

import numpy as np
import pytest
from exports import (
    as_box_table,
    as_csv,
    as_cvat,
    as_studio,
    as_studio_min,
    as_via,
    cvat_shapes,
    pairs,
    studio_task,
    studio_value,
    write_by_split,
    write_cvat_project,
    write_cvat_tasks,
)
from forms import (
    BOXES,
    ITEMS,
    MASKS,
    NAMES,
    SIZE,
    as_coco,
    as_labelme,
    as_xml,
    as_yolo,
    put,
    read_detection,
    read_segmentation,
    ring,
    write_coco,
    write_each,
    write_images,
    write_lists,
)
from PIL import Image

import qd4v
from qd4v_core.errors import InputError
from qd4v_tools.readout.data.sources import Source

FIRST = ITEMS[0]
MIXED, RECTANGLES = cvat_shapes("box", "polygon", "mask"), cvat_shapes("box", "box", "box")


def one_file(name, content, images="images/{s}/{n}.png", encoding="utf-8"):
    def write(root):
        write_images(root, images)
        if "{s}" not in images and "split" not in str(content)[:80]:
            write_lists(root, "{s}.txt")
        put(root / name, content, encoding)

    return write


def by_split(name, convert, **options):
    return partial(write_by_split, name=name, convert=partial(convert, **options))


OUTLINED = {
    "CVAT project": partial(write_cvat_project, inside=MIXED),
    "CVAT tasks": partial(write_cvat_tasks, inside=MIXED),
    "CVAT and lists": one_file("annotations.xml", as_cvat(ITEMS, MIXED), "images/{n}.png"),
    "VIA 2": by_split("via_region_data.json", as_via),
    "VIA 1": by_split("via_region_data.json", as_via, version=1),
    "VIA project": one_file("via_project_2May2024_10h5m.json", as_via(ITEMS, project=True)),
    "Label Studio": one_file("project-1-at-2024-05-02-10-05-9a8b7c6d.json", as_studio(ITEMS)),
    "Label Studio, renamed uploads": one_file(
        "a.json", as_studio(ITEMS, address="/data/upload/1/0a1b2c3d-{u}.png")
    ),
    "Label Studio, local files": one_file(
        "a.json", as_studio(ITEMS, address="/data/local-files/?d=mine%2F{n}.png")
    ),
    "Label Studio, a bucket": one_file(
        "a.json",
        as_studio(ITEMS, address="https://a.example/b/{n}.png?Expires=1"),
        encoding="utf-16",
    ),
    "Label Studio's JSON-MIN": one_file("annotations/a.json", as_studio_min(ITEMS)),
}
BOXES_ONLY = {
    "CVAT": partial(write_cvat_project, inside=RECTANGLES),
    "VIA": by_split("a.json", as_via, kind="rect"),
    "Label Studio": one_file("a.json", as_studio(ITEMS, ["rectangle"] * 3)),
    "Roboflow's TensorFlow CSV": by_split("_annotations.csv", as_box_table),
    "RetinaNet's CSV": by_split(
        "_annotations.csv", as_box_table, header="(filename,x1,y1,x2,y2,class)"
    ),
    **{
        header: one_file("labels.csv", as_box_table(ITEMS, header))
        for header in (
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
            "ImageID,LabelName,XMin,XMax,YMin,YMax",
            "image_id,width,height,bbox,label",
            "filename,label,x_center,y_center,w,h",
        )
    },
    "a spreadsheet's": one_file(
        "Boxes.csv",
        "Survey;;\r\n\r\n" + as_box_table(ITEMS, "split,filename,class,x,y,w,h", ";"),
        "images/{n}.png",
        "cp1252",
    ),
}


def checked(root, **options):
    return qd4v.check(root, out=root.parent / "check", **options)


@pytest.mark.parametrize("form", OUTLINED)
def test_shapes_give_the_masks_and_the_boxes(tmp_path, form):
    OUTLINED[form](data := tmp_path / "data")
    labels, found = read_segmentation(data)
    assert (labels.classes, found) == (NAMES, MASKS)
    assert read_detection(data) == BOXES
    assert checked(data)["unread"] == []


@pytest.mark.parametrize("form", BOXES_ONLY)
def test_rectangles_give_the_boxes_and_are_not_taken_for_masks_or_classes(tmp_path, form):
    BOXES_ONLY[form](data := tmp_path / "data")
    assert read_detection(data) == BOXES
    assert checked(data)["task"] == "detection"
    for read in (read_segmentation, lambda root: Source(root).read()):
        with pytest.raises(InputError, match="train-det"):
            read(data)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.xml", as_cvat(ITEMS, MIXED)), ("a.json", as_via(ITEMS)), ("a.csv", as_box_table(ITEMS))],
)
def test_one_file_may_be_named_and_its_images_keep_their_splits(tmp_path, name, content):
    one_file(name, content)(tmp_path / "data")
    assert read_detection(tmp_path / "data" / name) == BOXES


def test_batches_whose_images_have_the_same_names_are_joined(tmp_path):
    for batch, item in (("monday", ITEMS[0]), ("tuesday", ITEMS[1])):
        put(tmp_path / batch / "images" / "a.png", item.pixels)
        put(tmp_path / batch / "annotations" / "instances_default.json", as_coco([item], "a.png"))
    assert read_detection(tmp_path) == BOXES[:2]


def one_image(root, name, content):
    put(root / f"{FIRST.stem}.png", FIRST.pixels)
    put(root / name, content)
    return root


def corners_in(root):
    return [(name, np.round(corners, 3).tolist()) for name, corners in read_detection(root)[0][2]]


def mask_in(root):
    labels, [(_, _, mask)] = read_segmentation(root)
    return np.array([*labels.classes, *["ignored"] * 255])[np.array(mask)]


def in_cvat(root, *elements):
    return one_image(root, "annotations.xml", as_cvat([FIRST], lambda _: "".join(elements)))


def in_via(root, *shapes, attributes=None):
    regions = [{"shape_attributes": x, "region_attributes": attributes or {}} for x in shapes]
    return one_image(root, "a.json", {"a": {"filename": f"{FIRST.stem}.png", "regions": regions}})


def in_studio(root, *values):
    return one_image(root, "a.json", [studio_task(FIRST, values)])


def in_labelme(root, *shapes):
    return one_image(root, f"{FIRST.stem}.json", {**as_labelme(FIRST), "shapes": list(shapes)})


def in_coco(root, *annotations):
    entries = [{"image_id": 0, "category_id": 1, **entry} for entry in annotations]
    return one_image(root, "a.json", {**as_coco([FIRST]), "annotations": entries})


def drawn(label, corners, **more):
    return {"label": label, "points": pairs(corners), "shape_type": "polygon", **more}


PERCENT = {"x": 100 * 24 / 48, "y": 100 * 16 / 32}
ROTATION = (
    "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
)
# Each is 16 wide and 4 high about (24, 16), and then turned by a quarter.
TURNED = {
    "CVAT's box": lambda x: in_cvat(
        x, '<box label="a" xtl="16" ytl="14" xbr="32" ybr="18" rotation="90.0"/>'
    ),
    "CVAT's ellipse": lambda x: in_cvat(
        x, '<ellipse label="a" cx="24" cy="16" rx="8" ry="2" rotation="90.0"/>'
    ),
    "CVAT's COCO": lambda x: in_coco(
        x, {"bbox": [16, 14, 16, 4], "segmentation": [], "attributes": {"rotation": 90.0}}
    ),
    "CVAT's VOC": lambda x: one_image(
        x,
        f"{FIRST.stem}.xml",
        as_xml(FIRST._replace(boxes=[("a", (16, 14, 32, 18))])).replace(
            "</bndbox>", f"</bndbox>{ROTATION}"
        ),
    ),
    "VIA's ellipse": lambda x: in_via(
        x, {"name": "ellipse", "cx": 24, "cy": 16, "rx": 8, "ry": 2, "theta": np.pi / 2}
    ),
    "Label Studio's rectangle, about its first corner": lambda x: in_studio(
        x, {**studio_value("rectangle", "a", (26, 8, 42, 12)), "rotation": 90}
    ),
    "Label Studio's ellipse": lambda x: in_studio(
        x,
        {
            **PERCENT,
            "radiusX": 800 / 48,
            "radiusY": 200 / 32,
            "rotation": 90,
            "ellipselabels": ["a"],
        },
    ),
}


@pytest.mark.parametrize("form", TURNED)
def test_a_rotated_shape_gives_the_upright_box_around_it(tmp_path, form):
    assert corners_in(TURNED[form](tmp_path))[0][1] == [22, 8, 26, 24]


def test_angles_turn_clockwise(tmp_path):
    box = '<box label="a" xtl="12" ytl="15" xbr="36" ybr="17" rotation="45"/>'
    mask = mask_in(in_cvat(tmp_path, box, '<polygon label="b" points="0,0;3,0;3,3"/>'))
    assert (mask[21, 29], mask[10, 29]) == ("a", "background")


def test_cvats_masks_run_along_rows_and_its_z_order_says_what_is_on_top(tmp_path, caplog):
    root = in_cvat(
        tmp_path,
        '<mask label="a" rle="1, 2, 2, 1" left="4" top="2" width="3" height="2" z_order="1"/>',
        '<polygon label="b" points="4,2;6,2;6,4;4,4" z_order="0"/>',
        '<polyline label="c" points="0,0;9,9"/>',
    )
    assert mask_in(root)[2:4, 4:7].tolist() == [["b", "a", "a"], ["b", "b", "a"]]
    assert "polyline (1)" in caplog.text
    assert ("a", [5, 2, 7, 4]) in corners_in(root)


def test_vias_class_is_its_only_attribute_or_one_so_named(tmp_path):
    circle = {"name": "circle", "cx": 20, "cy": 15, "r": 5}
    assert corners_in(in_via(tmp_path, circle)) == [("object", [15, 10, 25, 20])]
    ticked = {"animal": {"cat": True, "dog": False}, "note": ""}
    assert corners_in(in_via(tmp_path, circle, attributes=ticked))[0][0] == "cat"
    with pytest.raises(InputError, match="animal, colour could be the class"):
        corners_in(in_via(tmp_path, circle, attributes={"animal": "cat", "colour": "red"}))


def test_label_studios_unfinished_tasks_are_not_background(tmp_path, caplog):
    tasks = as_studio(ITEMS[:4])
    tasks[0]["annotations"] = []
    tasks[1]["annotations"][0]["was_cancelled"] = True
    tasks[2]["annotations"][0]["result"] = []
    tasks[3]["annotations"][0]["ground_truth"] = True
    tasks[3]["annotations"].append({"result": []})
    one_file("a.json", tasks)(tmp_path)
    assert read_detection(tmp_path) == [(*BOXES[2][:2], []), BOXES[3]]
    assert "more than once" in caplog.text


def test_label_studios_shape_and_label_may_be_two_results(tmp_path):
    value = studio_value("rectangle", "a", (6, 8, 12, 16))
    task = studio_task(FIRST, [value, value])
    for result, kind in zip(task["annotations"][0]["result"], ("rectangle", "labels"), strict=True):
        result.update(id="same", type=kind, value={k: value[k] for k in list(value)[:-1]})
    result["value"]["labels"] = ["a"]
    assert corners_in(one_image(tmp_path, "a.json", [task])) == [("a", [6, 8, 12, 16])]


def test_labelmes_reserved_names_are_no_classes(tmp_path):
    shapes = [drawn("a", (0, 0, 20, 20)), drawn("_background_", (0, 0, 4, 4))]
    root = in_labelme(tmp_path, *shapes, drawn("__ignore__", (10, 10, 30, 30)))
    assert mask_in(root)[[2, 6, 15, 31], [2, 6, 15, 31]].tolist() == [
        *("background", "a", "ignored", "background")
    ]
    assert corners_in(root) == [("a", [0, 0, 20, 20])]


def test_labelmes_group_joins_the_parts_of_one_class(tmp_path):
    parts = [("a", (0, 0, 4, 4), 0), ("a", (9, 9, 12, 12), 0), ("b", (5, 5, 7, 7), 0)]
    parts += [("a", (20, 0, 24, 4), None), ("a", (30, 0, 34, 4), None)]
    root = in_labelme(tmp_path, *(drawn(*part[:2], group_id=part[2]) for part in parts))
    assert [corners for _, corners in corners_in(root)] == [
        *([0, 0, 12, 12], [5, 5, 7, 7], [20, 0, 24, 4], [30, 0, 34, 4])
    ]
    assert mask_in(root)[8, 8] == "background"


def test_labelmes_masks_lines_and_points_are_painted_as_it_paints_them(tmp_path):
    png = io.BytesIO()
    Image.fromarray(np.array([[1, 0, 1], [1, 1, 0]], np.uint8)).save(png, "PNG")
    patch = {"label": "a", "shape_type": "mask", "points": [[2, 1], [4, 2]]}
    root = in_labelme(
        tmp_path,
        {**patch, "mask": base64.b64encode(png.getvalue()).decode()},
        {"label": "b", "shape_type": "line", "points": [[10, 20], [30, 20]]},
        {"label": "c", "shape_type": "point", "points": [[40, 8]]},
    )
    mask = mask_in(root)
    assert np.argwhere(mask == "a").tolist() == [[1, 2], [1, 4], [2, 2], [2, 3]]
    assert (mask == "b").sum() == (mask[15:25, 10:30] == "b").sum() == 200
    assert (mask == "c").sum() == pytest.approx(np.pi * 25, abs=5)
    assert corners_in(root) == [("a", [2, 1, 5, 3])]


def test_a_labelme_file_under_another_name_says_which_image_it_is_for(tmp_path):
    document = {**as_labelme(FIRST), "imagePath": f"..\\{FIRST.stem}.png"}
    assert read_detection(one_image(tmp_path, "saved/first.json", document)) == BOXES[:1]


def test_labelmes_rectangles_alone_are_checked_as_boxes(tmp_path):
    def rectangles(item):
        shapes = [drawn(*box, shape_type="rectangle") for box in item.boxes]
        return {"shapes": [{**shape, "points": shape["points"][::2]} for shape in shapes]}

    write_each(tmp_path / "data", "{s}/{n}.json", "{s}/{n}.png", rectangles)
    assert checked(tmp_path / "data")["task"] == "detection"
    assert read_segmentation(tmp_path / "data")[1] == MASKS


def test_labelmes_converted_folders_have_their_own_names_and_previews(tmp_path):
    for item, order in zip(ITEMS[:2], ([0, 1, 2, 3], [0, 3, 1, 2]), strict=True):
        folder, names = tmp_path / f"{item.stem}_json", ["_background_", *NAMES[1:]]
        put(folder / "img.png", item.pixels)
        put(folder / "label.png", np.argsort(order).astype(np.uint8)[item.mask])
        put(folder / "label_viz.png", item.pixels // 2)
        put(folder / "label_names.txt", "\n".join(names[number] for number in order))
    labels, found = read_segmentation(tmp_path)
    assert (labels.classes, found) == (NAMES, MASKS[:2])


@pytest.mark.parametrize("outline", ["runs", "packed"])
def test_cocos_run_lengths_stand_in_for_an_empty_bbox(tmp_path, outline):
    document = as_coco([FIRST], outline=outline)
    for entry, empty in zip(document["annotations"], ([], [0, 0, 0, 0], None), strict=True):
        entry["bbox"] = empty
    assert read_detection(one_image(tmp_path, "a.json", document)) == BOXES[:1]


def test_a_class_of_nothing_but_crowds_is_warned_of_and_not_counted(tmp_path):
    document = as_coco(ITEMS)
    for entry in document["annotations"]:
        entry["iscrowd"] = int(entry["category_id"] == 1)
    one_file("a.json", document)(tmp_path / "data")
    found = checked(tmp_path / "data", task="detection")
    assert found["counts"]["train"] == [4, 4, 0]
    assert any("wet floor has iscrowd 1" in warning for warning in found["warnings"])


def test_a_small_polygon_under_a_large_one_survives_and_a_hidden_one_is_counted(tmp_path, caplog):
    small, large = (
        {"segmentation": [ring((8, 8, 12, 12))]},
        {"segmentation": [ring((4, 4, 20, 20))]},
    )
    mask = mask_in(in_coco(tmp_path, {**small, "category_id": 2}, large))
    assert ((mask == "no").sum(), (mask == "wet floor").sum()) == (16, 240)
    mask = mask_in(in_coco(tmp_path, {**large, "category_id": 2}, large))
    assert (mask == "no").sum() == 0
    assert "mostly hidden under later ones of other classes: 1" in caplog.text


def test_boxes_with_a_few_polygons_among_them_are_checked_as_boxes(tmp_path):
    def mostly_boxes(item):
        return as_yolo(item._replace(boxes=item.boxes[:2])) + as_yolo(
            item._replace(boxes=item.boxes[2:]), polygons=True
        )

    write_each(tmp_path / "data", "labels/{s}/{n}.txt", "images/{s}/{n}.png", mostly_boxes)
    assert checked(tmp_path / "data")["task"] == "detection"


@pytest.mark.parametrize("visible", [" 2", ""])
def test_yolos_keypoints_are_not_taken_for_a_polygon(tmp_path, visible):
    def posed(item):
        rows = zip(as_yolo(item).splitlines(), item.boxes, strict=True)
        points = (np.divide(pairs(box[1]), SIZE)[:2] for box in item.boxes)
        ends = ("".join(f" {x:.6f} {y:.6f}{visible}" for x, y in own) for own in points)
        return "".join(f"{row}{end}\n" for (row, _), end in zip(rows, ends, strict=True))

    write_each(tmp_path, "labels/{s}/{n}.txt", "images/{s}/{n}.png", posed)
    put(tmp_path / "classes.txt", "\n".join(NAMES[1:]))
    assert read_detection(tmp_path) == BOXES


@pytest.mark.parametrize(
    ("name", "form"), [("classes.txt", "{}\n{}\n{}"), ("data.yaml", "names: [{}, {}, {}]")]
)
def test_each_of_yolos_lists_of_names_is_for_its_own_folder(tmp_path, name, form):
    def numbered(item):
        rows = as_yolo(item).splitlines()
        return "\n".join(
            rows if item.split == "train" else [f"{2 - int(x[0])}{x[1:]}" for x in rows]
        )

    write_each(tmp_path, "{s}/{n}.txt", "{s}/{n}.png", numbered)
    for split, names in (("train", NAMES[1:]), ("val", NAMES[:0:-1]), ("test", NAMES[:0:-1])):
        put(tmp_path / split / name, form.format(*names))
    assert read_detection(tmp_path) == BOXES


def test_two_lists_for_the_same_labels_must_agree(tmp_path):
    write_each(tmp_path / "a", "labels/{s}/{n}.txt", "images/{s}/{n}.png", as_yolo)
    put(tmp_path / "a" / "data.yaml", "names: [x, y, z]")
    put(tmp_path / "a" / "labels" / "train" / "classes.txt", "z\ny\nx")
    with pytest.raises(InputError, match=r"data\.yaml and .*classes\.txt give the classes"):
        read_detection(tmp_path / "a")
    write_coco(tmp_path / "b")
    put(tmp_path / "b" / "classes.txt", "\n".join(NAMES))
    put(tmp_path / "b" / "labels.txt", "\n".join(NAMES[::-1]))
    with pytest.raises(InputError, match=r"classes\.txt and .*labels\.txt disagree"):
        read_segmentation(tmp_path / "b")


def class_of(item):
    return NAMES[1 + ITEMS.index(item) % 2]


def one_hot(items, unlabelled=False):
    titles = NAMES[1:3] if items[0].split == "train" else NAMES[2:0:-1]
    titles = [*titles, *["Unlabeled"] * unlabelled]
    rows = [[f"{x.stem}.png", *(f" {int(name == class_of(x))}" for name in titles)] for x in items]
    return as_csv([["filename", *(f" {name}" for name in titles)], *rows])


def flags(item):
    return {"shapes": [], "flags": {name: name == class_of(item) for name in NAMES[1:]}}


TAGGED = {
    "one-hot _classes.csv": by_split("_classes.csv", one_hot, unlabelled=True),
    "one-hot labels.csv": by_split("labels.csv", one_hot),
    "ticks and empty cells": by_split("labels.csv", lambda x: one_hot(x).replace(", 0", ",")),
    "decimal ticks": by_split("labels.csv", lambda x: one_hot(x).replace(", 1", ",1.00")),
    "a row of units": by_split("labels.csv", lambda x: one_hot(x).replace("\n", "\n,-,\n", 1)),
    "CVAT's tags": partial(write_cvat_project, inside=lambda x: f'<tag label="{class_of(x)}"/>'),
    "Label Studio's choices": one_file(
        "a.json", [studio_task(item, [{"choices": [class_of(item)]}]) for item in ITEMS]
    ),
    "LabelMe's flags": partial(
        write_each, pattern="{s}/{n}.json", images="{s}/{n}.png", convert=flags
    ),
    "VIA's file attributes": one_file(
        "a.json",
        {
            x.stem: {
                "filename": f"{x.stem}.png",
                "regions": [],
                "file_attributes": {"a": class_of(x)},
            }
            for x in ITEMS
        },
    ),
}


@pytest.mark.parametrize("form", TAGGED)
def test_tags_give_the_classes(tmp_path, form):
    TAGGED[form](tmp_path / "data")
    data = Source(tmp_path / "data").read()
    rows = zip(data.images, data.splits, data.targets, strict=True)
    found = {image.source.stem: (split, data.names[label]) for image, split, label in rows}
    assert found == {item.stem: (item.split, class_of(item)) for item in ITEMS}
    assert checked(tmp_path / "data")["task"] == "classification"


def test_a_first_row_that_names_no_image_is_not_taken_for_the_header(tmp_path):
    write_by_split(tmp_path, "_classes.csv", lambda x: one_hot(x).replace("\n", "\ngone,1,0\n", 1))
    with pytest.raises(InputError, match="gone: is not in"):
        Source(tmp_path).read()


def test_whole_numbers_may_be_written_with_a_point(tmp_path):
    tasks = json.loads(json.dumps(as_studio(ITEMS)), parse_int=float)
    one_file("tasks.json", tasks)(tmp_path)
    assert read_detection(tmp_path) == BOXES


def test_several_classes_for_an_image_are_refused_or_predicted_as_numbers(tmp_path):
    write_by_split(tmp_path, "_classes.csv", lambda items: one_hot(items).replace(" 0", " 1", 1))
    with pytest.raises(InputError, match=r"more than one class.*task=regression"):
        Source(tmp_path).read()
    assert Source(tmp_path).read(task="regression").targets.shape == (8, 2)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("file,class,xmin,ymin,xmax,ymax\n{n},a,1,2,wide,4", "'wide' is not a number.*row of"),
        ("file,class,xmin,ymin,xmax,ymax\n{n},,1,2,3,4", "has no name"),
        ("file,class,x,y,w,h,angle\n{n},a,1,2,3,4,30", "rotated"),
        ("file,class,x,y,w,h,width,height\n{n},a,1,2,3,4,96,64", "96x64"),
        ("file,class,x,y,w,h\n{n},a,1,2,3,4\ngone.png,a,1,2,3,4", "gone.png: is not in"),
    ],
)
def test_a_wrong_table_of_boxes_is_explained(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_detection(one_image(tmp_path, "a.csv", rows.format(n=f"{FIRST.stem}.png")))


def test_in_a_table_of_boxes_an_empty_row_is_background_and_no_row_is_no_label(tmp_path, caplog):
    rows = as_box_table(ITEMS[:1], "(filename,x1,y1,x2,y2,class)") + f"{ITEMS[1].stem}.png,,,,,\n"
    one_file("a.csv", rows)(tmp_path)
    assert read_detection(tmp_path) == [BOXES[0], (*BOXES[1][:2], [])]
    assert "Left out 6 images that have no entry" in caplog.text
