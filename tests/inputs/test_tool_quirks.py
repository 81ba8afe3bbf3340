"""What labelling tools write in ways of their own is read as they mean it, or the user is asked."""

import numpy as np
import pytest
from exports import (
    as_csv,
    as_cvat,
    as_studio,
    as_studio_min,
    as_via,
    cvat_shape,
    cvat_shapes,
    studio_result,
    studio_task,
    studio_value,
)
from forms import (
    BOXES,
    ITEMS,
    NAMES,
    SIZE,
    as_coco,
    as_xml,
    as_yolo,
    put,
    read_detection,
    write_images,
)

import qd4v
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.data import read_boxes
from qd4v_tools.readout.data.sources import Source

FIRST, SECOND = ITEMS[:2]
STEMS = [item.stem for item in ITEMS]
RECTANGLES = cvat_shapes("box", "box", "box")
ALL_TRAIN = [("train", *rest) for _, *rest in BOXES]


def with_images(root, files):
    write_images(root, "images/{n}.png")
    for name, content in files.items():
        put(root / name, content)
    return root


def checked(root, options=None, **more):
    return qd4v.check(root, out=root.parent / "check", cfg_options=options, **more)


def boxes_in(root):
    return [boxes for _, _, boxes in read_detection(root)]


def marked(is_crowd, cvat):
    """COCO, in which the annotations that `is_crowd` picks by number are marked run lengths."""
    document, masks = as_coco(ITEMS), as_coco(ITEMS, outline="runs")["annotations"]
    for number, entry in enumerate(document["annotations"]):
        entry["iscrowd"] = int(is_crowd(number))
        if is_crowd(number):
            entry["segmentation"] = masks[number]["segmentation"]
        if cvat:
            entry["attributes"] = {"occluded": False}
    return {"instances_default.json": document}


@pytest.mark.parametrize(
    ("is_crowd", "cvat"),
    [
        (lambda number: number % 3 > 0, True),
        (lambda number: number == 4, True),
        (lambda number: True, True),
        (lambda number: True, False),
        (lambda number: number % 3 == 0, False),
    ],
    ids=["most", "one", "all", "all, by a converter", "one class, by a converter"],
)
def test_brushed_masks_that_are_marked_as_crowds_are_single_objects(tmp_path, is_crowd, cvat):
    root = with_images(tmp_path / "data", marked(is_crowd, cvat))
    found = checked(root, task="detection")
    assert found["counts"]["train"] == [8, 8, 8]
    assert any("iscrowd" in note for note in found["notes"])


def test_cocos_own_crowds_stay_crowds_unless_the_user_says_otherwise(tmp_path):
    root = with_images(tmp_path / "a", marked(lambda number: number in (0, 3, 6), cvat=False))
    assert checked(root, task="detection")["counts"]["train"] == [5, 8, 8]
    assert checked(root, {"QD4V.DATA.CROWDS": "objects"})["counts"]["train"] == [8, 8, 8]
    root = with_images(tmp_path / "b", marked(lambda number: number == 0, cvat=True))
    assert checked(root, {"QD4V.DATA.CROWDS": "crowds"})["counts"]["train"] == [7, 8, 8]


def yolo_rows(root, rows):
    files = {
        f"labels/{x.stem}.txt": " ".join(map(str, [0, *row]))
        for x, row in zip(ITEMS, rows, strict=True)
    }
    return with_images(root, files)


LARGE_POSE = [0.5, 0.5, 0.75, 0.75, 0.8, 0.4, 0.6, 0.3, 0.25, 0.3, 0.2, 0.75]


def test_yolos_rows_that_fit_keypoints_and_polygons_are_refused_until_the_user_chooses(tmp_path):
    root = yolo_rows(tmp_path / "data", [LARGE_POSE] * 8)
    with pytest.raises(InputError, match=r"kpt_shape: \[4, 2\].*COORDINATES keypoints.*=polygons"):
        checked(root)
    assert checked(root, {"dataset.coordinates": "polygons"})["task"] == "segmentation"
    found = checked(root, {"QD4V.DATA.COORDINATES": "keypoints"})
    assert any("The keypoints are 1, 2, 3, 4" in note for note in found["notes"])
    put(root / "data.yaml", "names: [a]\nkpt_shape: [4, 2]")
    assert boxes_in(root)[0] == [("a", (6, 4, 42, 28))]


def test_yolos_keypoints_are_never_taken_for_polygons_nor_polygons_for_keypoints(tmp_path):
    """Either may be refused, but polygons of many corners seldom are."""
    refusals = 0
    for seed in range(40):
        chance, posed, rows = np.random.default_rng(seed), seed % 2, []
        largest, count = chance.uniform(0.2, 0.9), chance.integers(3, 9)
        for _ in ITEMS:
            size = chance.uniform(0.6, 1, 2) * largest
            centre = chance.uniform(size / 2, 1 - size / 2)
            angles = np.sort(chance.uniform(0, 2 * np.pi, count))
            points = centre + size / 2 * np.c_[np.cos(angles), np.sin(angles)]
            rows.append(np.round([*centre, *size, *points.ravel()][4 * (1 - posed) :], 6))
        try:
            items = read_boxes(yolo_rows(tmp_path / str(seed), rows)).items
        except InputError as error:
            assert "kpt_shape" in str(error)
            refusals += not posed
            continue
        assert bool(items[0].boxes[0].keypoints) == posed, seed
    assert refusals <= 4


def table(header, centred):
    rows = [header.split(",")]
    for item in ITEMS:
        for name, (x0, y0, x1, y1) in item.boxes:
            x, y = ((x0 + x1) / 2, (y0 + y1) / 2) if centred else (x0, y0)
            numbers = np.divide([x, y, x1 - x0, y1 - y0], SIZE * 2).tolist()
            rows.append(
                [f"{item.stem}.png", name, *([str(numbers)] if "bbox" in header else numbers)]
            )
    return {"boxes.csv": as_csv(rows)}


@pytest.mark.parametrize("header", ["file,class,x,y,w,h", "file,class,bbox"])
@pytest.mark.parametrize("answer", ["corner", "centre"])
def test_normalised_x_and_y_in_a_table_are_refused_until_the_user_chooses(tmp_path, header, answer):
    root = with_images(tmp_path / "data", table(header, answer == "centre"))
    with pytest.raises(InputError, match=r"boxes\.csv.*QD4V.DATA.COORDINATES corner.*centre"):
        checked(root)
    assert checked(root, {"QD4V.DATA.COORDINATES": answer})["counts"]["train"] == [8, 8, 8]

    from qd4v_dense.data.boxes.read_as import ReadAs

    box = read_boxes(root, read_as=ReadAs(coordinates=answer)).items[0].boxes[0]
    assert np.multiply(box.corners, SIZE * 2) == pytest.approx(FIRST.boxes[0][1])


def test_normalised_columns_that_say_corner_need_no_answer(tmp_path):
    assert (
        read_detection(with_images(tmp_path, table("file,class,xmin,ymin,w,h", False))) == ALL_TRAIN
    )


def two_images(data, names):
    """A task with each of the first two items' boxes on the tag of that name."""
    results = [
        {**studio_result(studio_value("rectangle", *box), f"{item.stem}{box[0]}"), **name}
        for item, name in zip((FIRST, SECOND), names, strict=True)
        for box in item.boxes
    ]
    return {"export.json": [{"data": data, "annotations": [{"result": results}]}]}


PAIR = {"left": f"/data/upload/1/0a1b2c3d-{FIRST.stem}.png", "right": f"{SECOND.stem}.png"}


@pytest.mark.parametrize(
    "files",
    [
        two_images(PAIR, [{"to_name": "left"}, {"to_name": "right"}]),
        two_images({"pages": [*PAIR.values()]}, [{"item_index": 0}, {"item_index": 1}]),
    ],
    ids=["two tags", "a list"],
)
def test_label_studios_boxes_go_to_the_image_that_they_were_drawn_on(tmp_path, files):
    assert read_detection(with_images(tmp_path, files)) == BOXES[:2]


def test_label_studios_two_images_are_refused_where_nothing_says_which(tmp_path):
    root = with_images(tmp_path, two_images(PAIR, [{"to_name": "a"}, {"to_name": "b"}]))
    with pytest.raises(InputError, match=r"more than one image \(left, right\).*to_name \(a, b\)"):
        read_detection(root)
    put(root / "export.json", [{**as_studio_min([FIRST])[0], "other": PAIR["right"]}])
    with pytest.raises(InputError, match=r"more than one image.*Export it as JSON"):
        read_detection(root)


def test_label_studios_preview_beside_an_image_is_passed_over(tmp_path):
    [task] = as_studio([FIRST], ["rectangle"] * 3)
    task["data"] = {"small": "https://a.example/gone.png", "url": task["data"]["image"]}
    assert read_detection(with_images(tmp_path, {"export.json": [task]})) == BOXES[:1]


UPWARDS = FIRST._replace(boxes=[(name, (x0, y1, x1, y0)) for name, (x0, y0, x1, y1) in FIRST.boxes])


@pytest.mark.parametrize(
    "files",
    [
        {"export.json": as_studio([UPWARDS], ["rectangle"] * 3)},
        {"result.json": as_coco([UPWARDS], outline="none")},
        {"via.json": as_via([UPWARDS], "rect")},
        {f"labels/{FIRST.stem}.txt": as_yolo(UPWARDS), "classes.txt": "\n".join(NAMES[1:])},
    ],
    ids=["Label Studio", "COCO", "VIA", "YOLO"],
)
def test_a_box_with_a_negative_height_is_read_as_drawn(tmp_path, files):
    assert read_detection(with_images(tmp_path, files))[0] == BOXES[0]


def uploaded(item, joint="-"):
    return f"{STEMS.index(item.stem):02}1b2c3d{joint}{item.stem.replace(' ', '_')}"


@pytest.mark.parametrize(
    "files",
    [
        {f"labels/{uploaded(x)}.txt": as_yolo(x) for x in ITEMS},
        {f"labels/{uploaded(x, '__')}.txt": as_yolo(x) for x in ITEMS},
        {f"Annotations/{uploaded(x)}.xml": as_xml(x) for x in ITEMS},
        {"result.json": as_coco([x._replace(stem=uploaded(x)) for x in ITEMS], "images/1/{n}.png")},
    ],
    ids=["YOLO", "YOLO, of fetched files", "VOC", "COCO"],
)
def test_label_studios_other_exports_find_the_original_images(tmp_path, files):
    root = with_images(tmp_path, {**files, "classes.txt": "\n".join(NAMES[1:])})
    assert read_detection(root) == ALL_TRAIN


def test_a_date_before_a_name_is_not_taken_for_label_studios_prefix(tmp_path):
    root = with_images(tmp_path, {"a.json": as_coco([FIRST], "20240502-{n}.png")})
    with pytest.raises(InputError, match=r"20240502-.*is not in"):
        read_detection(root)


def test_label_studios_choice_for_each_region_is_its_class(tmp_path):
    task = studio_task(FIRST, [])
    for name, corners in FIRST.boxes:
        result = studio_result(studio_value("rectangle", name, corners), name)
        del result["value"]["rectanglelabels"]
        choice = {**result, "type": "choices", "value": {**result["value"], "choices": [name]}}
        task["annotations"][0]["result"] += [{**result, "type": "rectangle"}, choice]
    assert read_detection(with_images(tmp_path, {"export.json": [task]})) == BOXES[:1]


@pytest.mark.parametrize("dated", [True, False])
def test_json_mins_newest_annotation_is_read_though_it_comes_first(tmp_path, dated):
    new, old = as_studio_min([FIRST, FIRST._replace(boxes=SECOND.boxes)])
    for row, number in ((new, 10), (old, 9)):
        row.update(id=1, annotation_id=number)
        if dated:
            row["created_at"] = row["updated_at"] = f"2024-05-{number:02}T10:00:00.000000Z"
    assert read_detection(with_images(tmp_path, {"export.json": [new, old]})) == BOXES[:1]


def class_of(item):
    return NAMES[1 + STEMS.index(item.stem) % 2]


def assert_classes(root):
    data = Source(root).read()
    found = {x.source.stem: data.names[n] for x, n in zip(data.images, data.targets, strict=True)}
    assert found == {item.stem: class_of(item) for item in ITEMS}


def chosen(**controls):
    """JSON-MIN, whose tasks have a field of their own. Each control is a function of the item."""
    rows = [
        {"image": f"{item.stem}.png", "site": "north", "id": number}
        | {name: control(item) for name, control in controls.items()}
        | {"annotator": 1, "annotation_id": number + 1, "lead_time": 2.5}
        for number, item in enumerate(ITEMS)
    ]
    return {"export.json": rows}


def test_json_mins_control_may_have_any_name(tmp_path):
    assert_classes(with_images(tmp_path, chosen(species=class_of)))
    with pytest.raises(InputError, match="any of species, weather could be"):
        assert_classes(with_images(tmp_path, chosen(species=class_of, weather=lambda _: "wet")))


def test_cvats_tags_are_read_beside_a_table_that_lists_the_files(tmp_path):
    tags = as_cvat(ITEMS, lambda item: f'<tag label="{class_of(item)}"/>')
    listed = as_csv([["file", "width"], *([f"images/{x.stem}.png", 48] for x in ITEMS)])
    assert_classes(with_images(tmp_path, {"annotations.xml": tags, "shots.csv": listed}))


def skeleton(label, *points):
    each = (f'<points label="p{i}" points="{x},{y}"/>' for i, (x, y) in enumerate(points))
    return f'<skeleton label="{label}">{"".join(each)}</skeleton>'


def objects_in(root, inside):
    items = read_boxes(with_images(root, {"a.xml": as_cvat(ITEMS, inside)}), keypoints=True).items
    return [[(x.name, bool(x.keypoints)) for x in item.boxes] for item in items]


def test_cvats_skeleton_in_a_box_of_another_label_is_that_objects_keypoints(tmp_path):
    def inside(item):
        box = "" if item is FIRST else cvat_shape("box", "fish", (4, 4, 30, 30))
        return box + skeleton("pose", (8, 8), (31, 20))

    assert objects_in(tmp_path, inside) == [[("fish", True)]] * 8


def test_cvats_skeleton_that_only_sometimes_lies_in_a_box_is_an_object(tmp_path):
    def inside(item):
        car = cvat_shape("box", "car", (4, 4, 30, 30) if item is FIRST else (32, 4, 44, 30))
        return car + skeleton("person", (8, 8), (20, 20))

    assert objects_in(tmp_path, inside) == [[("car", False), ("person", True)]] * 8


@pytest.mark.parametrize("task", [None, "segmentation", "detection"])
def test_points_alone_are_refused_with_what_to_draw(tmp_path, task):
    points = as_cvat(ITEMS, lambda _: '<points label="mark" points="5,6"/>' * 2)
    with pytest.raises(InputError, match=r"only points or lines\. For keypoints, draw a box"):
        checked(with_images(tmp_path / "data", {"annotations.xml": points}), task=task)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{}/images", "{}/annotations.xml"),
        ("{}/images/default", "{}/annotations.xml"),
        ("{}", "{}.xml"),
    ],
)
def test_cvats_tasks_with_the_same_frame_names_each_label_their_own(tmp_path, images, labels):
    for task, item in (("first", FIRST), ("second", SECOND)):
        put(tmp_path / images.format(task) / "frame_000000.PNG", item.pixels, format="PNG")
        text = as_cvat([item._replace(stem="frame_000000")], RECTANGLES)
        put(tmp_path / labels.format(task), text.replace(".png", ""))
    assert read_detection(tmp_path) == BOXES[:2]


def test_vias_coco_repeats_its_categories_and_writes_ids_as_text(tmp_path):
    document = as_coco(ITEMS)
    document["categories"] *= len(ITEMS)
    for entry in document["annotations"]:
        entry.update(image_id=str(entry["image_id"]), segmentation=entry["segmentation"][0])
    for entry in document["images"]:
        entry["id"] = float(entry["id"])
    assert read_detection(with_images(tmp_path, {"via_export_coco.json": document})) == ALL_TRAIN
    document["categories"].append({"id": 1, "name": "another"})
    with pytest.raises(InputError, match="share an id"):
        read_detection(with_images(tmp_path, {"via_export_coco.json": document}))
