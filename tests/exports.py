"""The data set of `forms.py` as labelling tools export it, with all that they write beside it.

Each writer follows the tool's own account of its format: CVAT's page "XML annotation format",
VIA's code documentation, Label Studio's "Export annotations" and its pages on each tag, and the
Roboflow pages on its CSV formats.
"""

import csv
import io
from xml.sax.saxutils import quoteattr

import numpy as np
from forms import ITEMS, NAMES, SIZE, SPLITS, put, ring, write_images


def of_split(split):
    return [item for item in ITEMS if item.split == split]


def each_split():
    return [(split, of_split(split)) for split in dict.fromkeys(SPLITS)]


def pairs(corners):
    return np.reshape(ring(corners), (4, 2)).tolist()


def cvat_shape(kind, name, corners):
    x0, y0, x1, y1 = corners
    geometry = {
        "box": f'xtl="{x0}.00" ytl="{y0}.00" xbr="{x1}.00" ybr="{y1}.00"',
        "polygon": 'points="{}"'.format(";".join(f"{x}.00,{y}.00" for x, y in pairs(corners))),
        "mask": f'rle="0, {(x1 - x0) * (y1 - y0)}" left="{x0}" top="{y0}" width="{x1 - x0}" '
        f'height="{y1 - y0}"',
    }[kind]
    return (
        f'<{kind} label={quoteattr(name)} source="manual" occluded="0" {geometry} z_order="0">'
        f'<attribute name="checked">false</attribute></{kind}>'
    )


def as_cvat(items, inside=lambda item: "", subset=False):
    """`inside` gives the elements of an item's <image>."""
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in NAMES[1:])
    images = "".join(
        f'<image id="{number}" name="{item.stem}.png" '
        + f'subset="{item.split.title()}" task_id="4" ' * subset
        + f'width="{SIZE[0]}" height="{SIZE[1]}">{inside(item)}</image>\n'
        for number, item in enumerate(items)
    )
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        f"<meta><task><id>4</id><size>{len(items)}</size><mode>annotation</mode>"
        f"<labels>{labels}</labels></task><dumped>2024-05-02 10:00:00+00:00</dumped></meta>\n"
        f"{images}</annotations>\n"
    )


def cvat_shapes(*kinds):
    return lambda item: "".join(cvat_shape(k, *x) for k, x in zip(kinds, item.boxes, strict=True))


def write_cvat_project(root, inside):
    write_images(root, "images/{S}/{n}.png")
    return put(root / "annotations.xml", as_cvat(ITEMS, inside, subset=True)).parent


def write_cvat_tasks(root, inside):
    write_images(root, "{s}/images/{n}.png")
    for split, items in each_split():
        put(root / split / "annotations.xml", as_cvat(items, inside))
    return root


def via_region(kind, name, corners):
    x0, y0, x1, y1 = corners
    xs, ys = zip(*pairs(corners), strict=True)
    shape = {
        "rect": {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0},
        "polygon": {"all_points_x": xs, "all_points_y": ys},
    }[kind]
    attributes = {"type": name, "image_quality": {"good": True}}
    return {"shape_attributes": {"name": kind, **shape}, "region_attributes": attributes}


def as_via(items, kind="polygon", version=2, project=False):
    entries = {}
    for item in items:
        regions = [via_region(kind, *box) for box in item.boxes]
        entry = {"filename": f"{item.stem}.png", "size": 4321, "file_attributes": {}}
        if version == 1:
            entry |= {"fileref": "", "base64_img_data": ""}
        entry["regions"] = dict(enumerate(regions)) if version == 1 else regions
        entries[f"{item.stem}.png4321"] = entry
    if not project:
        return entries
    return {
        "_via_settings": {"core": {"default_filepath": ""}, "project": {"name": "via_project"}},
        "_via_img_metadata": entries,
        "_via_attributes": {"region": {"type": {"type": "dropdown"}}, "file": {}},
        "_via_data_format_version": "2.0.10",
        "_via_image_id_list": list(entries),
    }


def write_by_split(root, name, convert, encoding="utf-8"):
    write_images(root, "{short}/{n}.png")
    for split, items in each_split():
        put(root / split.replace("val", "valid") / name, convert(items), encoding)
    return root


def brush_bytes(alpha):
    """Label Studio's packing of an RGBA canvas, in runs of one value with 16-bit lengths."""
    values = np.repeat(np.asarray(alpha, np.uint8).ravel(), 4)
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in (3, 4, 8, 16))
    for run in np.split(values, np.flatnonzero(np.diff(values)) + 1):
        bits += f"1{3:02b}{len(run) - 1:016b}{run[0]:08b}"
    bits += "0" * (-len(bits) % 8)
    return [int(bits[start : start + 8], 2) for start in range(0, len(bits), 8)]


def studio_value(kind, name, corners):
    points = (100 * np.divide(pairs(corners), SIZE)).tolist()
    (x0, y0), _, (x1, y1), _ = points
    alpha = np.zeros(SIZE[::-1])
    alpha[corners[1] : corners[3], corners[0] : corners[2]] = 255
    geometry = {
        "rectangle": {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "rotation": 0},
        "polygon": {"points": points, "closed": True},
        "brush": {"format": "rle", "rle": brush_bytes(alpha)},
    }[kind]
    return {**geometry, f"{kind}labels": [name]}


def studio_result(value, key="a"):
    kind = next(name for name in value if name.endswith("labels") or name == "choices")
    sizes = {"original_width": SIZE[0], "original_height": SIZE[1], "image_rotation": 0}
    head = {"id": key, "from_name": "label", "to_name": "image", "type": kind, "origin": "manual"}
    return {**head, **({} if kind == "choices" else sizes), "value": value}


def studio_task(item, values, address="/data/upload/1/0a1b2c3d-{n}.png", **more):
    results = [studio_result(value, f"r{index}") for index, value in enumerate(values)]
    annotation = {"id": 1, "completed_by": 1, "result": results, "was_cancelled": False, **more}
    guess = studio_result(studio_value("rectangle", "a guess", (0, 0, 9, 9)))
    return {
        "id": 1,
        "annotations": [annotation],
        "drafts": [],
        "predictions": [{"model_version": "1", "result": [guess]}],
        "data": {"image": address.format(n=item.stem, u=item.stem.replace(" ", "_"))},
        "meta": {},
    }


def as_studio(items, kinds=("rectangle", "polygon", "brush"), **options):
    return [
        studio_task(
            item, [studio_value(k, *x) for k, x in zip(kinds, item.boxes, strict=True)], **options
        )
        for item in items
    ]


def as_studio_min(items):
    sizes = {"original_width": SIZE[0], "original_height": SIZE[1]}
    return [
        {
            "image": f"/data/upload/1/0a1b2c3d-{item.stem}.png",
            "id": number,
            "label": [{**studio_value("polygon", *box), **sizes} for box in item.boxes],
            "annotator": 1,
            "annotation_id": number,
            "lead_time": 4.2,
        }
        for number, item in enumerate(items)
    ]


def as_csv(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(rows)
    return file.getvalue()


def as_box_table(items, header="filename,width,height,class,xmin,ymin,xmax,ymax", delimiter=","):
    """Each title of `header` says what its column holds, as it does for the tool that writes it."""
    rows = []
    for item in items:
        for name, (x0, y0, x1, y1) in item.boxes:
            meanings = {
                "filename image_name image_id ImageID": f"{item.stem}.png",
                "class label_name label LabelName": name,
                "width image_width": SIZE[0],
                "height image_height": SIZE[1],
                "xmin bbox_x x x1": x0,
                "ymin bbox_y y y1": y0,
                "xmax x2": x1,
                "ymax y2": y1,
                "bbox_width w": x1 - x0,
                "bbox_height h": y1 - y0,
                "x_center": (x0 + x1) / 2,
                "y_center": (y0 + y1) / 2,
                "XMin": x0 / SIZE[0],
                "XMax": x1 / SIZE[0],
                "YMin": y0 / SIZE[1],
                "YMax": y1 / SIZE[1],
                "bbox": f"[{x0}.0, {y0}.0, {x1 - x0}.0, {y1 - y0}.0]",
                "split": item.split,
            }
            cells = {title: x for titles, x in meanings.items() for title in titles.split()}
            rows.append([cells[title] for title in header.strip("()").split(",")])
    titles = [] if header.startswith("(") else [header.split(",")]
    return as_csv(titles + rows, delimiter)
