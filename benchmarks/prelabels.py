"""What each format of ``qd4v predict --format`` loses, as QD4V and as other programs read it."""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

import qd4v
from qd4v_core.data.finding.files import find_images
from qd4v_core.data.finding.tree import Tree
from qd4v_dense.data.boxes.layouts import FORMATS, read_annotations
from qd4v_dense.data.boxes.outlines import is_outlined, paint_outline
from qd4v_dense.data.masks.files import read_mask
from qd4v_tools import predict

Shapes = dict[str, list[tuple[str, Any]]]  # by an image's stem: a class, and a box or a mask


def by_qd4v(out: Path, results: Mapping[str, Any], classes: list[str]) -> Shapes:
    if masks := sorted(out.glob("SegmentationClass/*")):
        codes = {
            x.stem: read_mask(x, next(out.glob(f"JPEGImages/{x.stem}.*"))).codes for x in masks
        }
        return {k: [(name, x == i) for i, name in enumerate(classes)] for k, x in codes.items()}
    data, found = read_annotations(Tree(out), out, FORMATS, ["train"]), Shapes()
    assert data is not None
    for item in data.items:
        size, found[item.image.stem] = results[item.image.stem].image.size, []
        for box in (x for x in item.boxes if x.drawn != "stroke"):
            own = np.multiply(box.corners, size * 2 if item.relative else 1)
            own = (
                paint_outline(box.outline, size, item.relative).on(size)
                if is_outlined(box)
                else own
            )
            found[item.image.stem].append((box.name, own))
    return found


def by_pycocotools(out: Path) -> Shapes:
    coco: Any = COCO(out / "annotations.json")

    def shape(x: Any) -> tuple[str, Any]:
        box = np.add(x["bbox"], [0, 0, *x["bbox"][:2]])
        return coco.cats[x["category_id"]]["name"], coco.annToMask(x) if x["segmentation"] else box

    return {
        Path(x["file_name"]).stem: list(map(shape, coco.imgToAnns[i])) for i, x in coco.imgs.items()
    }


def by_another(python: Path, key: str, out: Path) -> Shapes | None:
    script = Path(__file__).with_name("outside") / "read_labels.py"
    ended = subprocess.run([python, script, key, out], stdout=subprocess.PIPE)
    if ended.returncode:
        return None
    return {
        stem: [
            (name, coco_masks.decode(x) if isinstance(x, dict) else np.array(x)) for name, x in own
        ]
        for stem, own in json.loads(ended.stdout).items()
    }


def errors(read: Shapes, results: Mapping[str, Any], classes: list[str]) -> dict[str, float]:
    """The worst image's percentage of changed pixels, or the worst corner's distance."""
    changed, moved = [], []
    for stem, result in results.items():
        shapes = [(classes.index(name), x) for name, x in read[stem] if name in classes]
        if isinstance(result, qd4v.DetectionResult) and result.masks is None:
            assert [label for label, _ in shapes] == result.labels.tolist()
            moved.append(
                np.abs(np.reshape([x for _, x in shapes], (-1, 4)) - result.boxes).max(initial=0)
            )
            continue
        found = np.zeros(result.image.size[::-1], int)  # which leaves a background as class 0
        if isinstance(result, qd4v.SegmentationResult):
            for label, mask in shapes:
                found[mask > 0] = label
            changed.append(100 * (found != result.mask).mean())
        else:
            changed.append(
                100 * (sum((x for _, x in shapes), found) != result.masks.sum(axis=0)).mean()
            )
    key, own = ("percent_changed", changed) if changed else ("pixels_moved", moved)
    return {f"{key}_mean": round(float(np.mean(own)), 2), f"{key}_most": round(float(max(own)), 2)}


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Any]]:
    (images := scratch / "images").mkdir()
    paths = [Path(shutil.copy(x, images)) for x in find_images(args.images)[:: args.every]]
    least = qd4v.load(args.run).threshold or None
    model = qd4v.load(args.run, min_score=least)
    results = {path.stem: model(path) for path in paths}
    for key in predict.FORMATS:
        try:
            qd4v.predict(args.run, images, out=(out := scratch / key), format=key, min_score=least)
        except qd4v.InputError as refusal:
            yield key, str(refusal)
            continue
        home = out / {"voc": "JPEGImages", "labelme": ""}.get(key, "images")
        shutil.copytree(images, home, dirs_exist_ok=True)
        task = "detection" if least else "segmentation"
        assert qd4v.check(out, out=scratch / "checked", task=task)["images"] == {
            "train": len(paths)
        }
        read = {"qd4v": by_qd4v(out, results, model.classes)}
        other = (
            by_pycocotools(out)
            if key == "coco"
            else args.readers and by_another(args.readers, key, out)
        )
        read |= {"other": other} if other else {}
        yield key, {name: errors(own, results, model.classes) for name, own in read.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every n-th image")
    parser.add_argument("--readers", type=Path, help="a Python that has datumaro and labelme")
    with tempfile.TemporaryDirectory() as scratch:
        for key, found in measure(parser.parse_args(), Path(scratch)):
            print(key, json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
