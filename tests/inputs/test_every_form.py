"""One data set, in every supported layout and form, gives the same images and labels."""

import unicodedata
from functools import partial

import numpy as np
import pytest
from forms import (
    BOXES,
    COLOURS,
    ITEMS,
    MASKS,
    NAMES,
    as_coco,
    as_labelme,
    as_xml,
    as_yolo,
    place,
    put,
    read_detection,
    read_segmentation,
    with_palette,
    write_coco,
    write_each,
    write_images,
    write_lists,
    write_masks,
)
from PIL import Image, ImageOps
from samples import turned

from qd4v_core.data.decoding.images import read_image
from qd4v_pretrain.data.folders import read_folder
from qd4v_tools.divisions import find_divisions
from qd4v_tools.readout.data.sources import Source

LISTED = "\n".join(NAMES)
YAML = "names: [café, no, wet floor]\n"


def litter(root):
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._n0.png", "Thumbs.db", ".cache/a.png", "@eaDir/a.png/T.jpg"):
            put(folder / name, b"\0\5\x16\7")
    put(root / "README.txt", "12 images, 3 classes")
    put(root / "old" / ".qd4v-run", "{}")
    put(root / "old" / "invariance.png", ITEMS[0].pixels)


def assert_pretraining_sees_the_images(root):
    found = read_folder(root, 0, find_divisions=partial(find_divisions, seed=0))
    for split, own in (("train", found.train), ("test", found.report)):
        labelled = [path for path in own.paths if path.stem != "only for boxes"]
        images = [np.asarray(read_image(path)).tolist() for path in labelled]
        assert sorted(images) == sorted(x for name, x, _ in MASKS if name == split)


@pytest.mark.parametrize(
    ("images", "masks", "lists"),
    [
        ("images/{s}/{n}.png", "masks/{s}/{n}.png", None),
        ("{s}/images/{n}.BMP", "{s}/labels/{n}.PNG", None),
        ("images/{long}/{n}.tif", "annotations/{long}/{n}.tiff", None),
        ("{short}/Images/{n}.webp", "{short}/Masks/{n}.bmp", None),
        ("img_dir/{s}/{n}.png", "ann_dir/{s}/{n}.png", None),
        ("images/{s}/{n}.png", "masks/{n}.png", None),
        ("images/{n}.png", "masks/{s}/{n}.png", None),
        ("{s}/images/{n}.png", "masks/{s}/{n}.png", None),
        ("{s}/{n}.png", "{s}annot/{n}.png", None),
        ("{s}/{n}.png", "{s}_labels/{n}_L.png", None),
        ("{S}Images/{n}.png", "{S}Masks/{n}_mask.png", None),
        ("{short}/{n}.png", "{short}/{n}_mask.png", None),
        ("{s}/{n}/image.png", "{s}/{n}/mask.png", None),
        ("{s}/{n}/images/a.png", "{s}/{n}/masks/a.png", None),
        ("images/{s}/img_{n}.png", "gt/{s}/mask_{n}.png", None),
        ("images/{s}/{n}.bmp", "masks/{s}/{n}.bmp.png", None),
        ("images/{s}/town/{n}.png", "masks/{s}/{n}.png", None),
        ("my export/data/images/{s}/{n}.png", "my export/data/masks/{s}/{n}.png", None),
        ("images/{n}.png", "masks/{n}.png", ("splits/{s}.txt",)),
        ("images/{n}.png", "masks/{n}.png", ("{s}.txt", "C:\\d\\images\\{n}.png", "\r\n\r\n")),
        ("JPEGImages/{n}.png", "SegmentationClass/{n}.png", ("ImageSets/Segmentation/{s}.txt",)),
        (
            "VOCdevkit/VOC2012/JPEGImages/{n}.png",
            "VOCdevkit/VOC2012/SegmentationClass/{n}.png",
            ("VOCdevkit/VOC2012/ImageSets/Segmentation/{s}.txt", "{n}.png", "\r\n", "utf-8-sig"),
        ),
    ],
)
def test_layouts_of_masks(tmp_path, images, masks, lists):
    write_masks(tmp_path, masks, images)
    put(tmp_path / "classes.txt", LISTED)
    if lists:
        write_lists(tmp_path, *lists)
    if "JPEG" in images:
        write_images(tmp_path, masks.replace("Class", "Object"))
        put(place(tmp_path, images, ITEMS[0]).with_name("only for boxes.png"), ITEMS[0].pixels)
    litter(tmp_path)
    labels, found = read_segmentation(tmp_path)
    assert (labels.classes, found) == (NAMES, MASKS)
    assert_pretraining_sees_the_images(tmp_path)


def test_names_that_another_system_spelt_another_way(tmp_path):
    write_masks(tmp_path)
    for path in tmp_path.glob("masks/*/*"):
        path.rename(path.with_name(unicodedata.normalize("NFD", path.name.upper())))
    assert read_segmentation(tmp_path)[1] == MASKS


def valued(*values, dtype=np.uint8):
    return lambda mask: np.array(values, dtype)[mask]


def optimised(mask):
    """As pngquant leaves them: each file has its own order of colours."""
    order = np.random.default_rng(mask.sum()).permutation(4)
    return with_palette(order.argsort().astype(np.uint8)[mask], [COLOURS[i] for i in order])


def table(line, values=COLOURS, head=""):
    rows = zip(NAMES, (x if isinstance(x, tuple) else (x,) for x in values), strict=True)
    return head + "\n".join(line.format(*value, n=name) for name, value in rows)


IN_COLOUR = valued(*COLOURS)
CLEAR = valued(*((*colour, 255 * any(colour)) for colour in COLOURS))


@pytest.mark.parametrize(
    ("change", "ending", "file", "text"),
    [
        (with_palette, "png", "classes.txt", LISTED),
        (with_palette, "gif", "labelmap.txt", table("{n}:{},{},{}::", head="# label:colour\n")),
        (lambda mask: np.dstack([mask] * 3), "png", "class_names.txt", LISTED),
        (lambda mask: Image.fromarray(mask).convert("LA"), "png", "labels.txt", LISTED),
        (valued(0, 1, 2, 3, dtype=np.uint16), "png", "classes.json", NAMES),
        (valued(0, 1, 2, 3, dtype=np.float32), "tif", "classes.csv", "name\n" + LISTED),
        (valued(0, 1, 2, 3, dtype=np.int32), "tif", "id2label.json", dict(enumerate(NAMES))),
        (valued(1, 2, 3, 4), "png", "classes.txt", LISTED),
        (valued(0, 7, 26, 33), "png", "classes.txt", LISTED),
        (valued(0, 85, 170, 255), "png", "classes.txt", LISTED),
        (valued(0, 300, 7000, 9000, dtype=np.uint16), "png", "classes.txt", LISTED),
        (valued(9, 4, 6, 255), "png", "classes.txt", table("{} {n}", [9, 4, 6, 255])),
        (valued(9, 4, 6, 1), "png", "classes.csv", table('"{n}";{}', [9, 4, 6, 1], "Name;Id\n")),
        (None, "png", "_classes.csv", table("{}, {n}", range(4), "Pixel Value, Class\n")),
        (None, "png", "class_dict.csv", table("{n},{},{},{}", head="name,r,g,b\n")),
        (IN_COLOUR, "png", "class_dict.csv", table("{n},{},{},{}", head="name,r,g,b\n")),
        (
            IN_COLOUR,
            "png",
            "classes.csv",
            table("{2}.0;x;{n};{1};{0};", head="Ours\n;;\nB;Note;Class;G;R;\n"),
        ),
        (None, "png", "classes.txt", LISTED.replace(" ", "\xa0")),
        (IN_COLOUR, "bmp", "label_colors.txt", table("{} {} {}\t{n}")),
        (IN_COLOUR, "png", "classes.txt", table("{n} #{:02x}{:02X}{:02x}")),
        (IN_COLOUR, "png", "colors.json", dict(zip(NAMES, COLOURS, strict=True))),
        (CLEAR, "png", "classes.txt", table("{n}: ({}, {}, {})")),
        (optimised, "png", "classes.txt", table("{n},{},{},{}")),
    ],
)
def test_forms_of_masks(tmp_path, change, ending, file, text):
    write_masks(tmp_path, "masks/{s}/{n}." + ending, change=change)
    put(tmp_path / file, text)
    labels, found = read_segmentation(tmp_path)
    assert (labels.classes, found) == (NAMES, MASKS)


@pytest.mark.parametrize("change", [None, valued(0, 85, 170, 255), IN_COLOUR, optimised, CLEAR])
def test_with_no_list_each_value_or_colour_is_a_class(tmp_path, change):
    labels, found = read_segmentation(write_masks(tmp_path, change=change))
    ours, theirs = (np.ravel([entry[2] for entry in side]) for side in (found, MASKS))
    assert len(set(zip(ours, theirs, strict=True))) == len(set(ours) - {255}) == 4
    # Mapped back, a prediction has the file's own values.
    with Image.open(place(tmp_path, "masks/{s}/{n}.png", ITEMS[0])) as stored:
        mapped = labels.as_stored(np.array(found[0][2]))
        assert mapped.tobytes() == stored.convert(mapped.mode).tobytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_text(tmp_path, encoding):
    write_masks(tmp_path, "masks/{n}.png", "images/{n}.png")
    write_lists(tmp_path, "{s}.txt", end="\r\n", encoding=encoding)
    put(tmp_path / "classes.txt", "\r\n".join(NAMES), encoding)
    labels, found = read_segmentation(tmp_path)
    assert (labels.classes, found) == (NAMES, MASKS)


def yolo(root, labels, images, file="data.yaml", text=YAML, convert=as_yolo):
    put(root / file, text)
    return write_each(root, labels, images, partial(convert, polygons=True))


def coco_and_lists(root):
    write_images(root, "images/{n}.png")
    write_lists(root, "{s}.txt")
    put(root / "annotations" / "instances_default.json", as_coco(ITEMS))


OUTLINED = [
    partial(write_coco, pattern="annotations/instances_{s}2017.json", images="{s}2017/{n}.png"),
    partial(
        write_coco, pattern="{short}/_annotations.coco.json", images="{short}/{n}.png", first=0
    ),
    partial(write_coco, first=7, gap=5, outline="runs", encoding="utf-8-sig"),
    partial(write_coco, name="D:\\work\\images\\{n}.PNG", outline="packed", encoding="utf-16"),
    partial(write_coco, pattern="x/{s}.json", images="x/images/{s}/{n}.png", name="{s}/{n}.png"),
    coco_and_lists,
    partial(write_each, pattern="{s}/{n}.json", images="{s}/{n}.png", convert=as_labelme),
    partial(yolo, labels="labels/{s}/{n}.txt", images="images/{s}/{n}.png"),
]


@pytest.mark.parametrize("write", OUTLINED)
def test_outlines_give_the_masks_and_the_boxes(tmp_path, write):
    write(tmp_path)
    litter(tmp_path)
    labels, found = read_segmentation(tmp_path)
    assert (labels.classes, found) == (NAMES, MASKS)
    assert read_detection(tmp_path) == BOXES
    assert_pretraining_sees_the_images(tmp_path)


def declared(encoding):
    return lambda item: f'<?xml version="1.0" encoding="{encoding}"?>\n{as_xml(item)}'.encode(
        encoding
    )


@pytest.mark.parametrize(
    ("images", "labels", "convert", "extra"),
    [
        ("JPEGImages/{n}.png", "Annotations/{n}.xml", as_xml, ("ImageSets/Main/{s}.txt",)),
        ("{n}.png", "{n}.XML", as_xml, ("{s}.txt", "{n}.xml", "\r\n")),
        ("{short}/{n}.png", "{short}/{n}.xml", declared("gbk"), None),
        ("images/{s}/{n}.png", "annotations/{s}/{n}.xml", declared("utf-16"), None),
        ("{s}/images/{n}.png", "{s}/xmls/{n}.xml", lambda x: as_xml(x).encode("cp1252"), None),
        ("images/{s}/{n}.png", "labels/{s}/{n}.txt", as_yolo, {"data.yaml": YAML}),
        (
            "{short}/images/{n}.png",
            "{short}/labels/{n}.txt",
            lambda item: as_yolo(item).replace(".", ",").replace("\n", " \r\n\r\n"),
            {
                "mine.yml": "train: ../train/images\nval: ../valid/images\n"
                "names:\n  2: wet floor\n  0: café\n  1: no"
            },
        ),
        (
            "images/of {long} days/{n}.png",
            "labels/of {long} days/{n}.txt",
            as_yolo,
            {
                "data.yaml": YAML
                + "train: [/mnt/images/of training days]\nval: images/of validation days\n"
                "test: images\\of testing days"
            },
        ),
        ("{s}/{n}.png", "{s}/{n}.txt", as_yolo, {"train/classes.txt": "café\nno\nwet floor\n"}),
        (
            "obj_{s}_data/{n}.png",
            "obj_{s}_data/{n}.txt",
            as_yolo,
            {"obj.names": "café\nno\nwet floor"},
        ),
    ],
)
def test_layouts_of_boxes(tmp_path, images, labels, convert, extra):
    write_each(tmp_path, labels, images, convert)
    if isinstance(extra, tuple):
        write_lists(tmp_path, *extra)
    for name, text in extra.items() if isinstance(extra, dict) else ():
        put(tmp_path / name, text)
    litter(tmp_path)
    assert read_detection(tmp_path) == BOXES
    assert_pretraining_sees_the_images(tmp_path)


def test_in_yolo_an_image_with_no_file_is_background(tmp_path):
    yolo(tmp_path, "labels/{s}/{n}.txt", "images/{s}/{n}.png")
    place(tmp_path, "labels/{s}/{n}.txt", ITEMS[0]).unlink()
    put(place(tmp_path, "labels/{s}/{n}.txt", ITEMS[1]), "")
    assert read_detection(tmp_path) == [(*x[:2], []) for x in BOXES[:2]] + BOXES[2:]


@pytest.mark.parametrize("ending", ["png", "tif"])
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_all_labels_stay_on_their_objects_in_a_turned_image(
    tmp_path, orientation, drawn_on, ending
):
    def upright(values):
        tagged = Image.fromarray(values)
        tagged.getexif()[0x0112] = orientation
        return np.asarray(ImageOps.exif_transpose(tagged))

    item = ITEMS[0]
    shown = item._replace(pixels=upright(item.pixels), mask=upright(item.mask))
    boxes = [(NAMES[k], Image.fromarray(shown.mask == k).getbbox()) for k in (1, 2, 3)]
    drawn = item if drawn_on == "stored" else shown._replace(boxes=boxes)
    size = dict(zip(("width", "height"), drawn.mask.shape[::-1], strict=True))
    document = as_coco([drawn], "{n}." + ending)
    document["images"][0].update(size)
    x, y = np.argwhere(drawn.mask == 1)[0, ::-1] + 0.5
    posed = {**document, "annotations": [{"image_id": 0, "keypoints": [x, y, 2]}]}
    files = {"masks/masks/n0 é.v2.png": drawn.mask, "coco/a.json": document, "pose/a.json": posed}
    for name, content in files.items():
        put(tmp_path / name, content)
        image = tmp_path / name.split("/")[0] / "images" / f"{item.stem}.{ending}"
        put(image, item.pixels, exif=turned(orientation))

    told = drawn_on if orientation < 5 else "auto"  # otherwise the sizes tell
    expected = [("train", shown.pixels.tolist(), shown.mask.tolist())]
    assert read_segmentation(tmp_path / "masks", drawn_on=told)[1] == expected
    assert read_segmentation(tmp_path / "coco", drawn_on=told)[1] == expected
    assert read_detection(tmp_path / "coco", told) == [(*expected[0][:2], boxes)]
    point = Source(tmp_path / "pose").read(drawn_on=told).targets[0] * shown.mask.shape[::-1]
    assert shown.mask[int(point[1]), int(point[0])] == 1


CLASS_OF = {item.stem: NAMES[1 + index % 2] for index, item in enumerate(ITEMS)}


def in_classes(pattern):
    def write(root):
        for item in ITEMS:
            put(place(root, pattern.replace("{c}", CLASS_OF[item.stem]), item), item.pixels)
        if "{s" not in pattern:
            write_lists(root, "{s}.txt", "{n}.png")

    return write


def in_table(name, line, head, encoding="utf-8"):
    def write(root):
        write_images(root, "photos/{n}.png")
        rows = (line.format(n=x.stem, s=x.split, c=CLASS_OF[x.stem]) for x in ITEMS)
        put(root / name, "\r\n".join([head, *rows]), encoding)

    return write


@pytest.mark.parametrize(
    "write",
    [
        in_classes("{s}/{c}/{n}.png"),
        in_classes("{short}/{c}/a/{n}.png"),
        in_classes("archive/{s}/{c}/{n}.png"),
        in_classes("seg_{s}/seg_{s}/{c}/{n}.png"),
        in_classes("images/{s}/{c}/{n}.png"),
        in_classes("{c}/{s}/{n}.png"),
        in_classes("{c}/{n}.png"),
        in_table("labels.csv", "{n}.png,{c},{s}", "file,label,split"),
        in_table("Book1.csv", "{s};{n};{c};", "sep=;\r\nSplit;Photo;Kind;", "cp1252"),
        in_table("a.tsv", "{c}\tphotos/{n}.PNG\t{s}", "Survey\r\n\r\nkind\tpath\tsplit", "utf-16"),
    ],
)
def test_layouts_of_classes(tmp_path, write):
    write(tmp_path)
    litter(tmp_path)
    data = Source(tmp_path).read()
    rows = zip(data.splits, data.images, data.targets, strict=True)
    found = [(split, np.asarray(x.read()).tolist(), data.names[label]) for split, x, label in rows]
    assert sorted(found) == sorted((x.split, x.pixels.tolist(), CLASS_OF[x.stem]) for x in ITEMS)
    assert_pretraining_sees_the_images(tmp_path)
