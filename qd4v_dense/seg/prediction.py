"""``qd4v predict`` for a segmenter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from qd4v_dense.masks.files import is_prediction, overlay, write_mask, write_png
from qd4v_dense.seg.store import Segmenter, load_segmenter
from qd4v_dense.sources import name_pictures
from qd4v_dense.tiles import MARGIN, STEP
from qd4v_pretrain.devices import choose_device
from qd4v_pretrain.errors import raise_problems, require
from qd4v_pretrain.progress import log, progress
from qd4v_pretrain.reading.images import read_picture
from qd4v_pretrain.reading.survey import check_pictures
from qd4v_pretrain.runs import atomic_path, make_folder


class Predictor:
    """Gives a picture's fused mask, through the same pipeline that scored the run."""

    def __init__(self, segmenter: Segmenter, tile: int | None = None) -> None:
        self.model = segmenter.model.eval()
        self.model.tile = tile or "auto"
        with DefaultScope.overwrite_default_scope("mmseg"):
            self.pipeline = Compose(segmenter.cfg.test_dataloader.dataset.pipeline)

    def pack(self, picture: Path) -> dict[str, list[Any]]:
        return {key: [value] for key, value in self.pipeline({"img_path": str(picture)}).items()}

    @torch.no_grad()
    def __call__(self, picture: Path) -> np.ndarray:
        (sample,) = self.model.test_step(self.pack(picture))
        return sample.pred_sem_seg.data[0].byte().cpu().numpy()


def predict_masks(
    run: Path, source: Path, out: Path, device: str, tile: int | None, map_back: bool
) -> list[Path]:
    valid = tile is None or (tile % STEP == 0 and tile >= 3 * MARGIN)
    require(valid, "--tile", tile, f"a multiple of {STEP}, and {3 * MARGIN} or more")
    chosen_device = choose_device(device)
    segmenter = load_segmenter(run)
    targets = _plan(source, out, map_back)
    check_pictures(list(targets))

    segmenter.model.to(chosen_device)
    predictor, palette = Predictor(segmenter, tile), segmenter.cfg.dataset.palette
    for picture, target in progress(targets.items(), "Predicting"):
        drawn = (out / "overlays" / target.relative_to(out)).with_suffix(".jpg")
        make_folder(drawn.parent)
        make_folder(target.parent)
        mask = predictor(picture)
        write_mask(target, mask, palette)
        if map_back:
            make_folder((stored := _mapped_back(target, out)).parent)
            write_png(stored, segmenter.labels.as_stored(mask))
        with atomic_path(drawn) as partial:
            overlay(read_picture(picture), mask, palette).save(partial, quality=90)
    log.info(f"Wrote {len(targets)} masks to {out}, and overlays to {out / 'overlays'}.")
    return list(targets.values())


def _mapped_back(target: Path, out: Path) -> Path:
    return out / "mapped_back" / target.relative_to(out)


def _plan(source: Path, out: Path, map_back: bool) -> dict[Path, Path]:
    """Where each picture's mask goes. Subfolders are mirrored."""
    names = name_pictures(source, out)
    targets = {picture: (out / name).with_suffix(".png") for picture, name in names.items()}
    # Above all, --out must not be allowed to replace a data set's own labels.
    written = [*targets.values(), *(_mapped_back(x, out) for x in targets.values() if map_back)]
    foreign = [str(path) for path in written if path.exists() and not is_prediction(path)]
    raise_problems(
        "These are not predictions, and would be lost. Choose another --out:", foreign, 5
    )
    return targets
