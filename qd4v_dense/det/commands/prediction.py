"""``qd4v predict`` for a detector."""

from collections.abc import Mapping
from pathlib import Path

from detectron2.config import CfgNode

from qd4v_dense.boxes.drawing import draw_detections
from qd4v_dense.boxes.results import CocoListing, Listing
from qd4v_dense.data.sources import is_encoded_as_overlay, name_images, overlay_name, write_overlay
from qd4v_dense.det.commands.crowding import CAP
from qd4v_dense.det.commands.inference import detect
from qd4v_dense.det.commands.store import load_detector
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.errors import require
from qd4v_pretrain.core.ownership import Outputs, write_text
from qd4v_pretrain.core.progress import log, progress
from qd4v_pretrain.core.settings import checked
from qd4v_pretrain.data.decoding.bands import Bands
from qd4v_pretrain.data.decoding.images import open_image, read_image
from qd4v_pretrain.data.decoding.survey import check_images

_LISTINGS = {None: Listing, "coco": CocoListing}
_LEAST_TILE = 64


def predict_boxes(
    run: Path,
    source: Path,
    out: Path,
    device: str,
    bands: Bands | None = None,
    tile: int | None = None,
    form: str | None = None,
    min_score: float | None = None,
) -> list[Path]:
    require(form in _LISTINGS, "--format", form, "coco")
    least = checked("--min-score", min_score or 0, float, ge=0, le=1)
    chosen_device = choose_device(device)
    detector = load_detector(run)
    cfg, classes = detector.cfg, detector.classes
    if tile is not None:
        _use_tiles(cfg, tile)
    listing = _LISTINGS[form](classes, cfg.QD4V.DATA.KEYPOINTS if cfg.MODEL.KEYPOINT_ON else ())
    names, target = name_images(source, out, one_file=form is not None), out / listing.name
    outputs = Outputs(out, [listing.name], inputs=names) if form else _plan(names, out)
    check_images(list(names), bands := bands or bands_of(cfg))

    model, best = detector.model.to(chosen_device), detector.record["fit"]["threshold"]
    threshold = best if min_score is None else least
    cap, full, tiled = cfg.TEST.DETECTIONS_PER_IMAGE, [], 0
    with outputs:
        for path, name in progress(names.items(), "Predicting"):
            image = read_image(path, bands)
            fused = detect(model, cfg, image, each=False).fused
            listing.add(name.as_posix(), image.size, fused.select(fused.scores >= least))
            tiled += (cut := tiling_of(cfg).cuts(image.size))
            full += [name] * (int((fused.scores >= max(best, least)).sum()) >= cap and not cut)
            if form is None:
                drawn = draw_detections(image, fused, classes, threshold)
                write_overlay(out / overlay_name(name), drawn)
        write_text(target, listing.text())
    log.info(f"Wrote {len(listing.objects)} boxes in {len(names)} images to {target}.")
    if form is None:
        log.info(f"Those drawn in {out / 'overlays'} have a score of {threshold:.2f} or more.")
    elif min_score is None:
        log.info(
            f"That is every box that AP counts. For pre-labels, pass --min-score {best:.2f}, "
            "which gave the best F1 on the held-out images."
        )
    if tiled and tile is None:
        log.info(f"{tiled} large images were predicted in tiles. --tile 0 shrinks them instead.")
    if full:
        log.warning(
            f"{len(full)} images, such as {full[0]}, have as many boxes as the detector gives for "
            f"one, {cap}, so some may be missing. Pass --tile, or train with a higher {CAP}."
        )
    return [target]


def _use_tiles(cfg: CfgNode, side: int) -> None:
    """A run that knows how large its objects were sees them so. Others see a tile as an image."""
    valid = type(side) is int and (side == 0 or side >= _LEAST_TILE)
    require(valid, "--tile", side, f"{_LEAST_TILE} or more, or 0 for no tiles")
    tiles = cfg.QD4V.TILES
    if side and not tiles.SIDE:
        tiles.ZOOM = min(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST) / side
    tiles.SIDE, tiles.ABOVE = side, 0


def _plan(names: Mapping[Path, Path], out: Path) -> Outputs:
    target, source_of = out / Listing.name, {out / overlay_name(x): at for at, x in names.items()}
    earlier = target.is_file() and Listing.is_one(target)

    def unedited(path: Path) -> bool:
        if path == target:
            return False
        with open_image(path) as drawn, open_image(source_of[path]) as image:
            alike = sorted(drawn.size) == sorted(image.size)  # the image may be stored on its side
        return earlier and alike and is_encoded_as_overlay(path)

    written = [Listing.name, *map(overlay_name, names.values())]
    return Outputs(out, written, inputs=names, unedited=unedited, familiar=Listing.is_one)
