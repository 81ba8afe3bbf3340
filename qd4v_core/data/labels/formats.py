"""The formats of label files: those that are read, and those that are only known by name."""

from typing import NamedTuple

_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_BOXES = "export the labels as COCO's JSON or VOC's XML"
_SHAPES = "export the labels as COCO's JSON, or as PNG masks"


class Format(NamedTuple):
    """A file with one of `suffixes` is in this format if its text has all of `signs`.

    A format that is read has the `commands` that read it, and any other has a `remedy`.
    """

    title: str
    suffixes: tuple[str, ...] = ()
    signs: tuple[str, ...] = ()
    commands: str = ""
    remedy: str = ""


def _json(title: str, *keys: str, commands: str = "", remedy: str = _SHAPES) -> Format:
    signs = tuple(rf'"(?:{key})"\s*:' for key in keys)
    suffixes = (".json",) if commands else (".json", ".jsonl", ".ndjson", ".manifest")
    return Format(title, suffixes, signs, commands, "" if commands else remedy)


def _lines(title: str, line: str) -> Format:
    return Format(title, (".txt",), (rf"\A\s*(?:{line})[ \t]*(?:[\r\n]|\Z)",), remedy=_BOXES)


_DENSE = "train-seg and train-det"
_TABLES = (".csv", ".tsv")

# The first that fits is taken, so a format comes before those that it could be mistaken for.
FORMATS = {
    "cvat backup": _json(
        "a CVAT backup", "tracks", "shapes", remedy="export it as CVAT for images"
    ),
    "labelme": _json("LabelMe's JSON", "shapes", commands=_DENSE),
    "panoptic": _json(
        "COCO's panoptic format, whose PNG files hold segment ids",
        "segments_info",
        remedy="export COCO's instances, or PNG masks of classes",
    ),
    "via 3": _json("a project of VIA 3", "vid_list|fid_list", remedy="export it as COCO's JSON"),
    "via": _json("VIA's JSON", "shape_attributes|file_attributes|_via_\\w+", commands=_DENSE),
    "label_studio": _json(
        "Label Studio's JSON", "from_name|lead_time|completed_by|file_upload", commands=_DENSE
    ),
    "supervisely": _json("Supervisely's JSON", "classTitle|projectType|geometryType"),
    "supervisely, empty": _json("Supervisely's JSON", "description", "tags", "size", "objects"),
    "vott": _json("VoTT's JSON", "asset", "regions", remedy="export it as Pascal VOC or as CSV"),
    "datumaro": _json("Datumaro's JSON", "items", "label_id|dm_format_version"),
    "createml": _json("Create ML's JSON", "annotations?", "coordinates", "label", remedy=_BOXES),
    "darwin": _json("V7 Darwin's JSON", "schema_ref|slot_names|workview_url"),
    "labelbox": _json("Labelbox's JSON", "data_row|Labeled Data"),
    "scalabel": _json("Scalabel's (BDD100K's) JSON", "box2d|poly2d"),
    "sagemaker": _json("a SageMaker Ground Truth manifest", "source-ref"),
    "cityscapes": _json("Cityscapes' polygons", "imgHeight", "objects"),
    "geojson": Format(
        "GeoJSON", (".json", ".geojson"), ('"FeatureCollection"|"Feature"',), remedy=_SHAPES
    ),
    "captions": Format(
        "COCO's captions",
        (".json",),
        (r'"caption"\s*:', r'"image_id"\s*:', r'\A(?![\s\S]*"category_id")'),
        remedy="pass the instances",
    ),
    "results": Format(
        "a model's results in COCO's form",
        (".json",),
        (r"\A\W{0,9}\[", r'"category(_id)?"\s*:', r'"score"\s*:'),
        remedy="pass labels, with their images and categories",
    ),
    "sam": Format(
        "Segment Anything's JSON",
        (".json",),
        (r'\A\s*\{\s*"image"\s*:\s*\{', '"annotations"'),
        remedy=_SHAPES,
    ),
    "coco tags": Format(
        "COCO's JSON with classes for whole images",
        (".json",),
        (r'"category_id"\s*:', r'\A(?![\s\S]*"(bbox|segmentation|keypoints)")'),
        remedy="save the classes as a CSV file",
    ),
    "keypoints": Format(
        "COCO's keypoints",
        (".json",),
        (r'"keypoints"\s*:\s*\[[\s\[]*[-\d]', '"image_id"'),
        "linear-eval",
    ),
    "coco": _json(
        "COCO's JSON", "images|annotations", "file_name|image_id|categories", commands=_DENSE
    ),
    "cvat video": Format(
        "CVAT's XML for video",
        (".xml",),
        ("<annotations", r"<track\s"),
        remedy="export it as CVAT for images",
    ),
    "cvat": Format("CVAT's XML", (".xml",), ("<annotations", r"<image\s|<meta>"), _DENSE),
    "rolabelimg": Format("roLabelImg's oriented boxes", (".xml",), ("<robndbox",), remedy=_BOXES),
    "labelme xml": Format(
        "the XML of MIT's LabelMe",
        (".xml",),
        ("<annotation", "<pt>", r"\A(?![\s\S]*<bndbox)"),
        remedy=_SHAPES,
    ),
    "dlib": Format("dlib's XML", (".xml",), ("<dataset", r"<box\s+top"), remedy=_BOXES),
    "voc": Format("VOC's XML", (".xml",), (r"<annotation[\s>]",), "train-det"),
    "dota": _lines(
        "DOTA's or ICDAR's oriented boxes",
        rf"imagesource:.*|(?:{_NUMBER}[ ,]+){{8}}[^\d\s.,-].*|(?:[1-9][\d.]*[ ,]+){{8}}\d+ +\d",
    ),
    "kitti": _lines("KITTI's text", rf"[A-Za-z]\S*(?: +{_NUMBER}){{14,15}}"),
    "visdrone": _lines("VisDrone's or MOT's text", rf"(?:{_NUMBER},){{5}}(?:{_NUMBER},?){{3,5}}"),
    "corners": _lines(
        "text with corners in pixels",
        r"[A-Za-z][^\d\r\n]*(?: +\d{1,5}(?:\.\d+)?){3} +[1-9]\d+(?:\.\d+)?",
    ),
    "keras": _lines("Keras-YOLO's list of boxes", r"[^\r\n]+\.\w{3,4}(?: +(?:\d+,){4}\d+)+"),
    "wider": _lines("WIDER FACE's text", r"[^\r\n]+\.jpe?g\s+\d+\s+(?:[\d.]+ +){3}\d[^\r\n]*"),
    "listed": Format("a list of images with their labels", remedy="save it as a CSV file"),
    "yolo": Format("YOLO's text files", commands=_DENSE),
    "via csv": Format(
        "VIA's CSV", _TABLES, ("region_shape_attributes",), remedy="export it as VIA's JSON"
    ),
    "label studio csv": Format(
        "Label Studio's CSV", _TABLES, ("original_width", "labels"), remedy="export it as JSON"
    ),
    "run lengths": Format(
        "a table of run lengths",
        _TABLES,
        (r"(?i)\A.*(EncodedPixels|\brle(_mask)?\b)",),
        remedy=_SHAPES,
    ),
    "csv": Format("a CSV file of boxes", commands="train-det"),
    "table": Format("a table", commands="linear-eval"),
    "leeds": Format("Leeds Sports Pose's joints", commands="linear-eval"),
    "tfrecord": Format("TFRecords", (".tfrecord", ".tfrecords", ".record"), remedy=_BOXES),
    "vott project": Format(
        "a VoTT project", (".vott",), remedy="export it as Pascal VOC or as CSV"
    ),
    "shapefile": Format("a shapefile or GeoPackage", (".shp", ".gpkg"), remedy=_SHAPES),
    "imagej": Format("ImageJ's regions", (".roi",), remedy="save PNG masks"),
    "arrays": Format("files of arrays", remedy="save one PNG mask for each image"),
    "sheet": Format("a spreadsheet", remedy="save it as CSV"),
    "unknown": Format("files in no format that is known"),
}
ARRAYS = (".npy", ".npz", ".mat", ".nii", ".nii.gz", ".nrrd", ".h5")
SHEETS = (".xlsx", ".xls", ".ods", ".numbers")
SUFFIXES = (
    *dict.fromkeys(suffix for own in FORMATS.values() for suffix in own.suffixes),
    *ARRAYS,
    *SHEETS,
    ".pts",
)
