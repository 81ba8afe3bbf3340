"""``qd4v predict`` for a detector."""

import json
from collections.abc import Mapping
from pathlib import Path

from qd4v_dense.boxes.drawing import draw_detections
from qd4v_dense.data.sources import is_encoded_as_overlay, name_images, overlay_name, write_overlay
from qd4v_dense.det.commands.crowding import CAP
from qd4v_dense.det.commands.inference import detect
from qd4v_dense.det.commands.store import load_detector
from qd4v_dense.det.config import bands_of
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.ownership import Outputs, write_text
from qd4v_pretrain.core.progress import log, progress
from qd4v_pretrain.data.decoding.bands import Bands
from qd4v_pretrain.data.decoding.images import open_image, read_image
from qd4v_pretrain.data.decoding.survey import check_images

DETECTIONS = "detections.json"
_KEYS = {"file_name", "category", "bbox", "score"}


def predict_boxes(
    run: Path, source: Path, out: Path, device: str, bands: Bands | None = None
) -> list[Path]:
    chosen_device = choose_device(device)
    detector = load_detector(run)
    names, target = name_images(source, out), out / DETECTIONS
    outputs = _plan(names, out)
    check_images(list(names), bands := bands or bands_of(detector.cfg))

    model, classes = detector.model.to(chosen_device), detector.classes
    threshold, lines = detector.record["fit"]["threshold"], []
    cap, full = detector.cfg.TEST.DETECTIONS_PER_IMAGE, []
    with outputs:
        for path, name in progress(names.items(), "Predicting"):
            image = read_image(path, bands)
            fused, _ = detect(model, detector.cfg, image)
            for (x0, y0, x1, y1), score, number in zip(*(x.tolist() for x in fused), strict=True):
                entry = {"file_name": name.as_posix(), "category": classes[number]}
                box = [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)]
                # Nine digits bring a float32 back exactly.
                lines.append(json.dumps({**entry, "bbox": box, "score": float(f"{score:.9g}")}))
            full += [name] * (int((fused.scores >= threshold).sum()) >= cap)
            drawn = draw_detections(image, fused, classes, threshold)
            write_overlay(out / overlay_name(name), drawn)
        write_text(target, "[\n" + ",\n".join(lines) + "\n]\n")
    log.info(
        f"Wrote {len(lines)} boxes in {len(names)} images to {target}. The overlays in "
        f"{out / 'overlays'} show those with a score of {threshold:.2f} or more."
    )
    if full:
        log.warning(
            f"{len(full)} images, such as {full[0]}, have as many boxes as the detector gives for "
            f"one, {cap}, so some may be missing. Cut them into tiles, or train with a higher "
            f"{CAP}."
        )
    return [target]


def _plan(names: Mapping[Path, Path], out: Path) -> Outputs:
    target, source_of = out / DETECTIONS, {out / overlay_name(x): path for path, x in names.items()}
    earlier = target.is_file() and _is_prediction(target)

    def unedited(path: Path) -> bool:
        if path == target:
            return False
        with open_image(path) as drawn, open_image(source_of[path]) as image:
            alike = sorted(drawn.size) == sorted(image.size)  # the image may be stored on its side
        return earlier and alike and is_encoded_as_overlay(path)

    written = [DETECTIONS, *map(overlay_name, names.values())]
    return Outputs(out, written, inputs=names, unedited=unedited, familiar=_is_prediction)


def _is_prediction(path: Path) -> bool:
    try:
        entries = json.loads(path.read_bytes())
        return isinstance(entries, list) and all(set(entry) == _KEYS for entry in entries)
    except (OSError, ValueError, TypeError):
        return False
