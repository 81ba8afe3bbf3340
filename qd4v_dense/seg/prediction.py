"""``qd4v predict`` for a segmenter."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from qd4v_dense.masks import is_prediction, overlay, write_mask
from qd4v_dense.seg.store import Segmenter, load_segmenter
from qd4v_pretrain.devices import choose_device
from qd4v_pretrain.errors import InputError, raise_problems
from qd4v_pretrain.images import check_each, find_pictures, read_picture
from qd4v_pretrain.progress import log, progress
from qd4v_pretrain.runs import atomic_path, make_folder


class Predictor:
    """Gives a picture's fused mask, through the same pipeline that scored the run."""

    def __init__(self, segmenter: Segmenter) -> None:
        self.model = segmenter.model.eval()
        with DefaultScope.overwrite_default_scope("mmseg"):
            self.pipeline = Compose(segmenter.cfg.test_dataloader.dataset.pipeline)

    @torch.no_grad()
    def __call__(self, picture: Path) -> np.ndarray:
        packed = self.pipeline({"img_path": str(picture)})
        (sample,) = self.model.test_step({key: [value] for key, value in packed.items()})
        return sample.pred_sem_seg.data[0].byte().cpu().numpy()


def predict_masks(run: Path, source: Path, out: Path, device: str) -> list[Path]:
    chosen_device = choose_device(device)
    segmenter = load_segmenter(run)
    targets = _plan(source, out)
    check_each(list(targets), read_picture, "Checking pictures")

    segmenter.model.to(chosen_device)
    predictor, palette = Predictor(segmenter), segmenter.cfg.dataset.palette
    for picture, target in progress(targets.items(), "Predicting"):
        drawn = (out / "overlays" / target.relative_to(out)).with_suffix(".jpg")
        make_folder(drawn.parent)
        make_folder(target.parent)
        mask = predictor(picture)
        write_mask(target, mask, palette)
        with atomic_path(drawn) as partial:
            overlay(read_picture(picture), mask, palette).save(partial, quality=90)
    log.info(f"Wrote {len(targets)} masks to {out}, and overlays to {out / 'overlays'}.")
    return list(targets.values())


def _plan(source: Path, out: Path) -> dict[Path, Path]:
    """Where each picture's mask goes. Subfolders are mirrored."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass a picture, or a folder of pictures.")
    base, pictures = (
        (source.parent, [source]) if source.is_file() else (source, find_pictures(source))
    )
    if out.resolve() == base.resolve():
        raise InputError(
            f"The masks would be mixed with the pictures in {out}. Choose another --out."
        )
    if base.resolve() in out.resolve().parents and source.is_dir():
        pictures = [path for path in pictures if out.resolve() not in path.resolve().parents]
    if not pictures:
        raise InputError(f"{source} holds no pictures. Pass a picture, or a folder of pictures.")

    targets = {path: (out / path.relative_to(base)).with_suffix(".png") for path in pictures}
    claims = defaultdict(list)
    for picture, target in targets.items():
        claims[target].append(str(picture))
    clashes = [" and ".join(names) for names in claims.values() if len(names) > 1]
    raise_problems("These pictures would share one mask file. Rename one of each:", clashes)
    # Above all, --out must not be allowed to replace a data set's own labels.
    foreign = [str(path) for path in targets.values() if path.exists() and not is_prediction(path)]
    raise_problems(
        "These are not predictions, and would be lost. Choose another --out:", foreign, 5
    )
    return targets
