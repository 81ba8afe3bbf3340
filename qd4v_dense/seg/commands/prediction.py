"""``qd4v predict`` for a segmenter."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from qd4v_dense.data.masks.files import overlay
from qd4v_dense.data.sources import is_encoded_as_overlay, name_images, overlay_name, write_overlay
from qd4v_dense.probe.tiles import MARGIN, STEP
from qd4v_dense.seg.commands.config import with_bands
from qd4v_dense.seg.commands.mask_files import is_predicted_mask, write_mask, write_png
from qd4v_dense.seg.store import Segmenter, load_segmenter
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.errors import require
from qd4v_pretrain.core.ownership import Outputs
from qd4v_pretrain.core.progress import log, progress
from qd4v_pretrain.data.decoding.bands import Bands
from qd4v_pretrain.data.decoding.images import open_image, read_image
from qd4v_pretrain.data.decoding.survey import check_images

_MAPPED_BACK = "mapped_back"


class Predictor:
    """Gives an image's fused mask, through the same pipeline that scored the run."""

    def __init__(self, segmenter: Segmenter, tile: int | None = None) -> None:
        self.model = segmenter.model.eval()
        self.model.tile = tile or "auto"
        with DefaultScope.overwrite_default_scope("mmseg"):
            self.pipeline = Compose(segmenter.cfg.test_dataloader.dataset.pipeline)

    def pack(self, image: Path) -> dict[str, list[Any]]:
        return {key: [value] for key, value in self.pipeline({"img_path": str(image)}).items()}

    @torch.no_grad()
    def __call__(self, image: Path) -> np.ndarray:
        (sample,) = self.model.test_step(self.pack(image))
        return sample.pred_sem_seg.data[0].byte().cpu().numpy()


def predict_masks(
    run: Path,
    source: Path,
    out: Path,
    device: str,
    tile: int | None,
    map_back: bool,
    bands: Bands | None = None,
) -> list[Path]:
    valid = tile is None or (tile % STEP == 0 and tile >= 3 * MARGIN)
    require(valid, "--tile", tile, f"a multiple of {STEP}, and {3 * MARGIN} or more")
    chosen_device = choose_device(device)
    segmenter = load_segmenter(run)
    segmenter = replace(segmenter, cfg=with_bands(segmenter.cfg, bands))
    bands = segmenter.cfg.dataset.get("bands")
    names = {path: x.with_suffix(".png") for path, x in name_images(source, out).items()}
    outputs = _plan(names, out, map_back)
    check_images(list(names), bands)

    segmenter.model.to(chosen_device)
    predictor, palette = Predictor(segmenter, tile), segmenter.cfg.dataset.palette
    with outputs:
        for image, name in progress(names.items(), "Predicting"):
            mask = predictor(image)
            write_mask(out / name, mask, palette)
            if map_back:
                write_png(out / _MAPPED_BACK / name, segmenter.labels.as_stored(mask))
            drawn = overlay(read_image(image, bands), mask, palette)
            write_overlay(out / overlay_name(name), drawn)
    log.info(f"Wrote {len(names)} masks to {out}, and overlays to {out / 'overlays'}.")
    return [out / name for name in names.values()]


def _plan(names: Mapping[Path, Path], out: Path, map_back: bool) -> Outputs:
    """`names` has each image's mask, within `out`."""
    masks = [name.as_posix() for name in names.values()]
    masks += [f"{_MAPPED_BACK}/{name}" for name in masks if map_back]
    mask_of = {out / overlay_name(name): out / name for name in names.values()}

    def unedited(path: Path) -> bool:
        if path not in mask_of:
            return is_predicted_mask(path)
        with open_image(path) as drawn, open_image(mask_of[path]) as mask:
            alike = drawn.size == mask.size
        return alike and is_predicted_mask(mask_of[path]) and is_encoded_as_overlay(path)

    written = [*masks, *map(overlay_name, names.values())]
    return Outputs(out, written, inputs=names, unedited=unedited)
