"""Keeps features between runs, under a key of all that they depend on."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qd4v_pretrain.core import runs
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.progress import log, progress
from qd4v_pretrain.core.storage.tensor_files import FORMATS, read_tensors, write_tensors
from qd4v_pretrain.data.decoding.survey import Seen, check_each, look_at, warn_about
from qd4v_pretrain.data.finding.files import read_bytes
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.fingerprints import fingerprint
from qd4v_pretrain.data.limits import DATA_SET_MB
from qd4v_pretrain.models.features import FeatureExtractor
from qd4v_tools.readout.data.dataset import Data, ImageRef
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import Part, extract
from qd4v_tools.readout.settings import Settings


def fingerprint_images(images: Sequence[ImageRef]) -> str:
    """Of their contents, so that a file changed in place has another, and a moved one the same."""
    return fingerprint(map(_content, progress(images, "Reading images")))


def _content(image: ImageRef) -> bytes:
    _, source, box, bands = image
    if not isinstance(source, Path):
        content = str(source.shape).encode() + source.tobytes()
    else:
        try:
            content = read_bytes(source, DATA_SET_MB)
        except InputError as error:
            content = str(error).encode()  # decoding will name it, with all others like it
    return f"{len(content)} {box}{list(bands) if bands else ''}".encode() + content


def files_of(images: Sequence[ImageRef]) -> list[Path]:
    return list(dict.fromkeys(x.source for x in images if isinstance(x.source, Path)))


class FeatureCache:
    """Gives a data set's features. Each split and `Part` is a file of its own in the cache.

    The cache only ever saves time: a damaged file is made anew, and a full disk is a warning.
    """

    def __init__(
        self, ensemble: FeatureExtractor, view: View, settings: Settings, device: torch.device
    ) -> None:
        self.ensemble, self.view, self.device = ensemble, view, device
        self.batch_size, self.folder = settings.batch_size, _folder(settings.cache)
        self.dtype, self.bands = settings.dtype_on(device), settings.bands
        spec, tensors = ensemble.spec, ensemble.state_dict().items()
        digest = fingerprint(x for name, own in tensors for x in (name, own.cpu().numpy()))
        made_by = [FORMATS["features"], spec.architecture, asdict(spec.preprocessing), asdict(view)]
        # A GPU's convolutions round to fewer bits.
        self._key = json.dumps([*made_by, device.type, str(self.dtype), digest])

    def check(self, data: Data, parts: Sequence[Part]) -> dict[str, str]:
        """Decode every image whose features are not kept. Gives each split's fingerprint."""
        splits = {x: data.take(data.rows(x)).images for x in SPLITS if x in data.splits}
        prints = {split: fingerprint_images(images) for split, images in splits.items()}
        unknown = [
            (split, file)
            for split, images in splits.items()
            if not all((x := self._path(prints[split], part)) and x.is_file() for part in parts)
            for file in files_of(images)
        ]
        seen: dict[str, list[Seen]] = {split: [] for split in splits}
        looked = check_each(unknown, lambda x: look_at(x[1], self.bands), "Checking images")
        for (split, _), own in looked:
            seen[split].append(own)
        warn_about(seen)
        return prints

    def of(self, data: Data, parts: Sequence[Part]) -> dict[Part, Tensor]:
        return self(data, parts, self.check(data, parts))

    def __call__(
        self, data: Data, parts: Sequence[Part], prints: dict[str, str]
    ) -> dict[Part, Tensor]:
        shapes = {
            x: (x.copies(self.ensemble), len(data.images), x.width(self.ensemble)) for x in parts
        }
        found = {part: torch.empty(shape) for part, shape in shapes.items()}
        for split, digest in prints.items():
            rows = data.rows(split)
            for part, values in self._of_split(data, rows, parts, digest).items():
                found[part][:, rows] = values
        return found

    def _of_split(
        self, data: Data, rows: np.ndarray, parts: Sequence[Part], digest: str
    ) -> dict[Part, Tensor]:
        paths, found = {part: self._path(digest, part) for part in parts}, {}
        for part, path in paths.items():
            if path and path.is_file():
                try:
                    found[part] = read_tensors(path, "features")[0]["features"]
                except InputError:
                    log.warning(f"{path} is damaged, and will be made again.")
        if missing := [part for part in parts if part not in found]:
            images = data.take(rows).images
            machine = (self.device, self.batch_size, self.dtype)
            found.update(extract(self.ensemble, images, self.view, missing, *machine))
            for part in missing:
                self._keep(paths[part], found[part])
        return found

    def _keep(self, path: Path | None, values: Tensor) -> None:
        if path is None or self.folder is None:
            return
        try:
            runs.make_folder(path.parent)
            write_tensors(path, "features", {"features": values}, {})
        except InputError as error:
            log.warning(f"Features are not being kept: {error}")
            self.folder = None

    def _path(self, digest: str, part: Part) -> Path | None:
        name = fingerprint([f"{self._key} {digest} {tuple(part)}"])[:40]
        return self.folder and self.folder / f"{name}.safetensors"


def _folder(setting: str | None) -> Path | None:
    if setting != "auto":
        return None if setting is None else Path(setting).expanduser()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qd4v"
    return Path(os.environ.get("QD4V_CACHE") or usual) / "features"
