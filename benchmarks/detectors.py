"""The detector's presets on four data sets, against the plain detector on a ResNet-18.

Each run's result is kept in --out as it finishes, so the same command goes on where it stopped.
The scores are pycocotools', of what ``qd4v predict --format coco --min-score 0`` writes.
"""

import argparse
import contextlib
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from machine import cold_cache, describe_machine
from pages import markdown_table
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from suite import qd4v

from qd4v_core.models.defaults import RESNET
from qd4v_core.storage.ownership import write_text
from qd4v_dense.data.boxes.data import check_boxes, read_boxes

# Each set's COCO file, if it has one, and the key and pycocotools' name for its other labels.
SETS = {
    "aquarium": (None, None, None),
    "bccd": (None, None, None),
    "nuclei": ("instances_{}.json", "MASK_ON", "segm"),
    "tubes": ("keypoints_{}.json", "KEYPOINT_ON", "keypoints"),
}
METHODS = {
    "resnet18": ["--config-file", "boxes_qd.yaml", "--backbone", RESNET],
    "fast": ["--preset", "fast"],
    "default": [],
    "best": ["--preset", "best"],
    "from-boxes": [],
    "twenty": [],
    "for-small": ["--preset", "fast"],
}
_OF_OUTLINES = ("from-boxes", "twenty")  # the default, with no outlines or with twenty images
_FOR_SMALL = ("SOLVER.MAX_ITER", 1500, "QD4V.VIEWS", 2, "QD4V.REFINER.SOURCE", "")
_ACROSS = 4  # images in a mosaic's row


def labels_of(root: Path, split: str, file: str | None) -> tuple[list[Path], Any]:
    """The split's images, and its labels as COCO's JSON has them."""
    data = read_boxes(root, [split])
    truths = check_boxes(data.splits, names := data.class_names()).truths[split]
    paths = [truth.image for truth in truths]
    if file:
        return paths, json.loads((root / "annotations" / file.format(split)).read_text())
    images = [
        {"id": i, "file_name": x.image.name, "width": x.size[0], "height": x.size[1]}
        for i, x in enumerate(truths)
    ]
    boxes: list[Any] = [
        {"image_id": i, "category_id": int(n), "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0}
        for i, truth in enumerate(truths)
        for (x0, y0, x1, y1), n in zip(truth.boxes.tolist(), truth.classes, strict=True)
    ]
    annotations = [{**x, "id": i, "area": np.prod(x["bbox"][2:])} for i, x in enumerate(boxes, 1)]
    categories = [{"id": i, "name": name} for i, name in enumerate(names)]
    return paths, {"images": images, "annotations": annotations, "categories": categories}


def pycocotools_scores(
    labels: Any, predicted: Any, kind: str, most: int = 0, sigma: float = 0.05
) -> list[float]:
    """AP and AP50 of one COCO data set against another, which are joined by their names."""
    ids = {}
    for part, key in (("images", "file_name"), ("categories", "name")):
        known = {Path(x[key]).name: x["id"] for x in labels[part]}
        ids[part] = {x["id"]: known.get(x[key], -1) for x in predicted[part]}
    field = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}[kind]
    results = [
        {
            "image_id": ids["images"][x["image_id"]],
            "category_id": ids["categories"][x["category_id"]],
            **{key: x[key] for key in ("score", field)},
        }
        for x in predicted["annotations"]
    ]
    with contextlib.redirect_stdout(sys.stderr):
        truth = COCO()
        truth.dataset = {"info": {}, **json.loads(json.dumps(labels))}
        truth.createIndex()
        evaluation: Any = COCOeval(truth, truth.loadRes(results), kind)
        count = len(labels["categories"][0].get("keypoints", ()))
        evaluation.params.kpt_oks_sigmas = np.full(count, sigma)
        evaluation.params.maxDets = [most or evaluation.params.maxDets[-1]]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]
    return [100 * float(x[x >= 0].mean()) for x in (precision, precision[0])]


def write_mosaics(paths: Sequence[Path], labels: Any, folder: Path) -> Any:
    """Sixteen images in each, at their own size in square cells. Gives the labels."""
    cell = max(max(x["width"], x["height"]) for x in labels["images"])
    by_name, side = {path.name: path for path in paths}, _ACROSS * cell
    images, places = list[Any](), {}
    for first in range(0, len(paths), _ACROSS**2):
        mosaic = Image.new("RGB", (side, side))
        for index, image in enumerate(labels["images"][first : first + _ACROSS**2]):
            corner = (cell * (index % _ACROSS), cell * (index // _ACROSS))
            mosaic.paste(Image.open(by_name[image["file_name"]]), corner)
            places[image["id"]] = (first, [*corner, 0, 0])
        images.append({"id": first, "file_name": f"{first}.png", "width": side, "height": side})
        mosaic.save(folder / images[-1]["file_name"])
    moved = [
        {**x, "image_id": mosaic_id, "bbox": np.add(x["bbox"], shift).tolist()}
        for x in labels["annotations"]
        for mosaic_id, shift in [places[x["image_id"]]]
    ]
    return {**labels, "images": images, "annotations": moved}


def write_less(root: Path, method: str, copy: Path) -> Path:
    """A set of outlines without them, or with twenty training images and no val."""
    shutil.rmtree(copy, ignore_errors=True)
    (copy / "annotations").mkdir(parents=True)
    for split in ("train", "test") if method == "twenty" else ("train", "val", "test"):
        name = f"annotations/instances_{split}.json"
        labels = json.loads((root / name).read_text())
        if (method, split) == ("twenty", "train"):
            labels["images"] = labels["images"][:: len(labels["images"]) // 20][:20]
        kept = {image["id"] for image in labels["images"]}
        labels["annotations"] = [x for x in labels["annotations"] if x["image_id"] in kept]
        for entry in labels["annotations"] if method == "from-boxes" else ():
            del entry["segmentation"]
        (copy / name).write_text(json.dumps(labels))
        (copy / "images" / split).mkdir(parents=True)
        for image in labels["images"]:
            shutil.copy(root / "images" / split / image["file_name"], copy / "images" / split)
    return copy


def run_one(args: argparse.Namespace, name: str, method: str, cell: Path) -> Any:
    (file, key, kind), run = SETS[name], cell / "run"
    shapes = key is not None and method != "resnet18"  # which the plain detectors do not find
    options = [f"MODEL.{key}", "True"] * shapes
    options += ["QD4V.DATA.SPLITS", "[train,val]"] * (args.split == "val")
    options += map(str, _FOR_SMALL * (method == "for-small"))
    data = args.data / name
    if method in _OF_OUTLINES:
        data = write_less(data, method, cell / "data")
    flags = ["--data", data, "--work-dir", run, "--overwrite", "--device", args.device]
    with cold_cache():
        result: dict[str, Any] = qd4v("train-det", *flags, *METHODS[method], *options)
    metrics = json.loads((run / "metrics.json").read_text())
    heaviest = metrics["branches"][np.argmax(metrics["weights"])]
    result.update({key: metrics[key] for key in ("sources", "weights")})
    result["gain"] = metrics["fused"] - metrics["scores"][heaviest]["AP"]
    result["refiner"] = metrics["fit"].get("refiner")

    def predicted(folder: Path) -> Any:
        out = folder.with_name(f"{folder.name}-found")
        shutil.rmtree(out, ignore_errors=True)
        every_box = ("--format", "coco", "--min-score", 0)
        qd4v("predict", run, folder, "--out", out, *every_box, "--device", args.device)
        return json.loads((out / "annotations.json").read_text())

    paths, labels = labels_of(args.data / name, args.split, file)
    for path in paths:
        (cell / "images").mkdir(exist_ok=True)
        shutil.copyfile(path, cell / "images" / path.name)
    found = predicted(cell / "images")
    result["AP"], result["AP50"] = pycocotools_scores(labels, found, "bbox")
    if shapes and kind:
        result["shape_AP"] = pycocotools_scores(labels, found, kind)[0]
    if (name, method) == ("aquarium", "default"):
        (cell / "mosaics").mkdir(exist_ok=True)
        joined = write_mosaics(paths, labels, cell / "mosaics")
        found = predicted(cell / "mosaics")
        result["mosaic_AP"] = pycocotools_scores(joined, found, "bbox", 100 * _ACROSS**2)[0]
    return {**result, "machine": describe_machine()}


def table(results: dict[tuple[str, str], Any]) -> str:
    titles = {"AP": "AP", "AP50": "AP50", "shape_AP": "Mask or keypoint AP"}
    titles |= {"gain": "Gain on the heaviest member", "mosaic_AP": "AP on mosaics"}
    titles |= {"time": "Time over resnet18's", "seconds": "Seconds", "peak_gb": "Peak GB"}
    rows = []
    for (name, method), own in results.items():
        shown = {**own, "gain": own["gain"] if len(own["weights"]) > 1 else None}
        if peer := results.get((name, "resnet18")):
            shown["time"] = own["seconds"] / peer["seconds"]
        cells = [f"{x:.{key != 'seconds':d}f}" if (x := shown.get(key)) else "" for key in titles]
        rows.append([name, method, *cells])
    return markdown_table(["Data", "Method", *titles.values()], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds aquarium/, bccd/ and so on")
    parser.add_argument("--out", type=Path, default=Path("runs/detectors"))
    parser.add_argument("--split", choices=("val", "test"), default="val", help="to score on")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:3])
    parser.add_argument("--device", default="auto")
    args, results = parser.parse_args(argv), {}
    for name, method in ((x, y) for x in args.sets for y in args.methods):
        if method in _OF_OUTLINES and (SETS[name][2], args.split) != ("segm", "test"):
            continue
        cell = args.out / args.split / f"{name}-{method}"
        if not (path := cell / "result.json").is_file():
            write_text(path, json.dumps(run_one(args, name, method, cell), indent=2))
        results[name, method] = json.loads(path.read_text())
    print(table(results))


if __name__ == "__main__":
    main()
