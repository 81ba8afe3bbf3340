"""What `qd4v.load` adds to a forward pass, how well ONNX agrees, and `predict`'s memory."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import suite
import torch
from detectors import SETS, labels_of, pycocotools_scores
from machine import describe_machine, seconds
from PIL import Image
from pycocotools import mask as coco_masks

import qd4v
from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.finding.files import find_images
from qd4v_core.progress import progress

LARGE = (6000, 4000)
_FEW = 30


def large_image(args: argparse.Namespace, paths: list[Path], scratch: Path) -> Any:
    """A mosaic of the images, through the command."""
    mosaic, (width, height) = Image.new("RGB", LARGE), read_image(paths[0]).size
    corners = [(x, y) for y in range(0, LARGE[1], height) for x in range(0, LARGE[0], width)]
    for index, corner in enumerate(corners):
        mosaic.paste(read_image(paths[index % len(paths)]), corner)
    mosaic.save(scratch / "large.jpg", quality=95)
    return suite.qd4v("predict", args.run, scratch / "large.jpg", "--out", scratch / "out")


def scale(args: argparse.Namespace, paths: list[Path], scratch: Path) -> Any:
    """The command on a folder and on a video, and on ten times as much of each."""
    found: dict[str, Any] = {}
    size = [side // 2 * 2 for side in read_image(paths[0]).size]
    for count in (_FEW, 10 * _FEW):
        (folder := scratch / str(count)).mkdir()
        with av.open(str(video := scratch / f"{count}.mp4"), "w") as file:
            stream: Any = file.add_stream("mpeg4", 25, width=size[0], height=size[1])
            for index, path in enumerate((paths * count)[:count]):
                (folder / f"{index}{path.suffix}").symlink_to(path.resolve())
                file.mux(stream.encode(av.VideoFrame.from_image(read_image(path))))
            file.mux(stream.encode())
        for name, source in ((f"{count} images", folder), (f"{count} frames", video)):
            found[name] = suite.qd4v("predict", args.run, source, "--out", scratch / name)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = ["-m", "qd4v", "predict", args.run, scratch / str(_FEW), "--out", scratch / "two"]
    subprocess.run([*launch, "--local-addr=127.0.0.1", *words], stdout=sys.stderr, check=True)
    one = scratch / f"{_FEW} images"
    files = [x.relative_to(one) for x in one.rglob("[!.]*.*")]
    same = sum((one / x).read_bytes() == (scratch / "two" / x).read_bytes() for x in files)
    return {**found, "files_that_two_processes_write_alike": f"{same} of {len(files)}"}


def bare_pass(model: Any, image: Image.Image) -> Callable[[], object]:
    """The network alone, on an input that is ready for it."""
    own = model._predictor
    if hasattr(own, "view"):
        return partial(own.model.fused, own.model.normalise(own.view(image).pixels[None]))
    from qd4v_dense.det.data.views import model_input
    from qd4v_dense.det.task.inference import working_size

    ready = model_input(image, working_size(own.cfg, image.size), own.cfg.INPUT.FORMAT)
    return partial(own.model.detect, [ready], each=False)


def load(args: argparse.Namespace, paths: list[Path], scratch: Path) -> Any:
    model, ratios, cpu = qd4v.load(args.run, "cpu"), [], torch.device("cpu")
    for image in map(read_image, progress((paths * 24)[:24], "Timing")):
        call, bare = partial(model, np.asarray(image)), torch.no_grad()(bare_pass(model, image))
        first, ours, second = (seconds(work, cpu) for work in (bare, call, bare))
        ratios.append(2 * ours / (first + second))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(model, paths))
    (folder := scratch / "images").mkdir()
    for path in paths:
        (folder / path.name).symlink_to(path.resolve())
    written = qd4v.predict(args.run, folder, out=scratch / "predicted", device="cpu")
    if isinstance(results[0], qd4v.SegmentationResult):
        same = [
            (x.mask == Image.open(file)).mean() for x, file in zip(results, written, strict=True)
        ]
    else:
        listed = [x["bbox"][:2] for x in json.loads(written[0].read_text())]
        same = np.abs(np.concatenate([x.boxes[:, :2] for x in results]) - listed).max(axis=1) < 0.01
    return {
        "call_over_bare_pass": statistics.median(ratios),
        "percent_agreeing_from_four_threads": 100 * np.mean(same),
    }


def onnx(args: argparse.Namespace, paths: list[Path], scratch: Path) -> Any:
    model, found = qd4v.load(args.run, "cpu"), dict[str, Any]()
    network: Any = model._predictor.model  # type: ignore[attr-defined]
    network.precision, network.backbone.amp = "float32", False
    file = qd4v.export(args.run, out=scratch / "model.onnx")
    for factor in args.scales:
        (folder := scratch / f"x{factor}").mkdir()
        resized = [folder / f"{path.stem}.png" for path in paths]
        for path, target in zip(paths, resized, strict=True):
            image = read_image(path)
            image.resize((round(factor * image.width), round(factor * image.height))).save(target)
        script = Path(__file__).with_name("outside") / "run_onnx.py"
        subprocess.run([args.runtime, script, file, folder], check=True)
        theirs = [np.load(path.with_suffix(".npz")) for path in resized]
        ours = [model(path) for path in progress(resized, "Predicting")]
        if isinstance(ours[0], qd4v.SegmentationResult):
            same = [(a.mask == b["mask"][0]).mean() for a, b in zip(ours, theirs, strict=True)]
            found[folder.name] = {"percent_agreeing": 100 * np.mean(same)}
        else:
            names = [key for key in theirs[0] if key != "box_masks"]
            each = [{key: getattr(x, key) for key in names} for x in ours]
            found[folder.name] = {
                name: _average_precisions(args, paths, own, factor, model.classes)
                for name, own in (("torch", each), ("onnx", theirs))
            }
    return {**found, "megabytes": file.stat().st_size / 1e6}


def _average_precisions(
    args: argparse.Namespace,
    paths: list[Path],
    found: Sequence[Any],
    factor: float,
    classes: list[str],
) -> Any:
    """By pycocotools, with the objects brought back to the images' own size."""
    file, _, kind = SETS[args.images.name]
    labels, annotations = labels_of(args.images, args.split, file)[1], []
    labels["images"] = [
        x for x in labels["images"] if Path(x["file_name"]).name in {p.name for p in paths}
    ]
    for index, (path, own) in enumerate(zip(paths, map(dict, found), strict=True)):
        size = read_image(path).size
        factors = size / np.round(np.multiply(factor, size))
        for row, box in enumerate(own["boxes"] * np.tile(factors, 2)):
            entry: dict[str, Any] = {
                "image_id": index,
                "category_id": int(own["labels"][row]),
                "score": float(own["scores"][row]),
            }
            entry["bbox"] = [*box[:2], *(box[2:] - box[:2])]
            if kind == "segm":
                mask = Image.fromarray(own["masks"][row]).resize(size)
                entry["segmentation"] = coco_masks.encode(np.asfortranarray(mask, np.uint8))
            if kind == "keypoints":
                entry["keypoints"] = (own["keypoints"][row] * [*factors, 1]).ravel().tolist()
            annotations.append(entry)
    images = [{"id": index, "file_name": path.name} for index, path in enumerate(paths)]
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    predicted = {"images": images, "categories": categories, "annotations": annotations}
    return {x: pycocotools_scores(labels, predicted, x)[0] for x in filter(None, ("bbox", kind))}


# In this order, since a child's peak memory starts from its parent's size.
PARTS = {"large": large_image, "scale": scale, "load": load, "onnx": onnx}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="of train-seg, distill or train-det")
    parser.add_argument("images", type=Path, help=f"a folder of them, or one of {list(SETS)}")
    parser.add_argument("--split", default="val", help="of such a data set")
    parser.add_argument("--every", type=int, default=1, help="take every n-th image")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 0.7], help="for ONNX")
    parser.add_argument("--runtime", default=sys.executable, help="a Python that has onnxruntime")
    args = parser.parse_args()
    labelled = args.images.name in SETS
    paths = labels_of(args.images, args.split, None)[0] if labelled else find_images(args.images)
    result: dict[str, Any] = {"machine": describe_machine(), "images": len(paths[:: args.every])}
    for name in (name for name in PARTS if name in args.only):
        with tempfile.TemporaryDirectory() as scratch:
            result[name] = PARTS[name](args, paths[:: args.every], Path(scratch))
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
