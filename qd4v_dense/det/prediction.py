"""``qd4v predict`` for a detector."""

from __future__ import annotations

import json
from pathlib import Path

from qd4v_dense.boxes.drawing import draw_detections
from qd4v_dense.det.inference import detect
from qd4v_dense.det.store import load_detector
from qd4v_dense.sources import name_pictures
from qd4v_pretrain.devices import choose_device
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log, progress
from qd4v_pretrain.reading.images import read_picture
from qd4v_pretrain.reading.survey import check_pictures
from qd4v_pretrain.runs import atomic_path, make_folder, write_text

DETECTIONS = "detections.json"
_KEYS = {"file_name", "category", "bbox", "score"}


def predict_boxes(run: Path, source: Path, out: Path, device: str) -> list[Path]:
    chosen_device = choose_device(device)
    detector = load_detector(run)
    names, target = name_pictures(source, out), out / DETECTIONS
    if target.exists() and not _is_prediction(target):
        raise InputError(f"{target} is not a prediction, and would be lost. Choose another --out.")
    check_pictures(list(names))

    model, classes = detector.model.to(chosen_device), detector.classes
    threshold, lines = detector.record["fit"]["threshold"], []
    for path, name in progress(names.items(), "Predicting"):
        picture, drawn = read_picture(path), (out / "overlays" / name).with_suffix(".jpg")
        fused, _ = detect(model, detector.cfg, picture)
        for (x0, y0, x1, y1), score, number in zip(*(x.tolist() for x in fused), strict=True):
            entry = {"file_name": name.as_posix(), "category": classes[number]}
            box = [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)]
            lines.append(json.dumps({**entry, "bbox": box, "score": float(f"{score:.7g}")}))
        make_folder(drawn.parent)
        with atomic_path(drawn) as partial:
            draw_detections(picture, fused, classes, threshold).save(partial, quality=90)
    write_text(target, "[\n" + ",\n".join(lines) + "\n]\n")
    log.info(
        f"Wrote {len(lines)} boxes in {len(names)} pictures to {target}. The overlays in "
        f"{out / 'overlays'} show those with a score of {threshold:.2f} or more."
    )
    return [target]


def _is_prediction(path: Path) -> bool:
    try:
        entries = json.loads(path.read_bytes())
        return isinstance(entries, list) and all(set(entry) == _KEYS for entry in entries)
    except (OSError, ValueError, TypeError):
        return False
