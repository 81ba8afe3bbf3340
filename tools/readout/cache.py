"""Keeps features between runs, under a key of all that they depend on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import PIL
import torch
from torch import Tensor

from qd4v_core.data import decoding
from qd4v_core.data.decoding.bands import as_settings
from qd4v_core.data.decoding.survey import Seen, check_each, look_at, warn_about
from qd4v_core.data.finding.files import read_bytes
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.limits import DATA_SET_MB
from qd4v_core.errors import InputError
from qd4v_core.models.caching import StageKeys, digest_of_code, key_of, made_by
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.progress import log, progress
from qd4v_core.storage.feature_store import FeatureStore
from qd4v_dense.pixels import grids
from qd4v_tools.readout import features
from qd4v_tools.readout.data import dataset, views
from qd4v_tools.readout.data.dataset import Data, ImageRef, Rows
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import Part, extract_in_shares
from qd4v_tools.readout.settings import Settings

_ALWAYS_CHECKED, _AT_ONCE = 1000, 4096  # images
# An entry's key starts from the image's file, so it also covers the code around the layers.
_CODE = key_of(digest_of_code(decoding, dataset, views, features, grids), PIL.__version__)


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
    reading = "".join(str(value) for value in as_settings(bands).values())
    return f"{len(content)} {box}{reading}".encode() + content


def files_of(images: Sequence[ImageRef]) -> list[Path]:
    return list(dict.fromkeys(x.source for x in images if isinstance(x.source, Path)))


class Contents(NamedTuple):
    """The fingerprint of each split, and of each image."""

    splits: dict[str, str]
    images: list[str]


class FeatureCache:
    """Gives a data set's features. The cache has an entry for each image and member."""

    def __init__(
        self, ensemble: FeatureExtractor, view: View, settings: Settings, device: torch.device
    ) -> None:
        self.ensemble, self.view, self.device = ensemble, view, device
        self.batch_size, self.store = settings.batch_size, FeatureStore.named(settings.cache)
        self.dtype, self.bands = settings.dtype_on(device), settings.bands_in_range
        keys, self._members = StageKeys(ensemble), []
        for number, member in enumerate(ensemble.feature_info):
            source, layers = keys.path_to(member.last)
            pool = keys.of_module(ensemble.pool_of(number))
            made = (asdict(view), ensemble.inputs[source], made_by(device, self.dtype))
            self._members.append(key_of(layers, pool, _CODE, *made))

    def check(self, data: Data, apart: Mapping[str, Rows] | None = None) -> Contents:
        """Decodes the images, and warns of those that the parts in `apart`, or the splits, share.

        Of many images, those whose features are kept have been checked before.
        """
        splits = {x: data.rows(x) for x in SPLITS if x in data.splits}
        digests = [""] * len(data.images)

        def contents(rows: Rows) -> Iterator[bytes]:
            for row in progress(rows, "Reading images"):
                digests[row] = fingerprint([content := _content(data.images[row])])
                yield content

        def is_new(row: int) -> bool:
            kept = self.store.has(key_of(digests[row], self._members[-1]))
            return len(digests) <= _ALWAYS_CHECKED or not kept

        prints = {split: fingerprint(contents(rows)) for split, rows in splits.items()}
        unknown = [
            (part, file)
            for part, rows in (apart or splits).items()
            for file in files_of([data.images[row] for row in rows if is_new(row)])
        ]
        seen: dict[str, list[Seen]] = defaultdict(list)
        looked = check_each(unknown, lambda x: look_at(x[1], self.bands), "Checking images")
        for (part, _), own in looked:
            seen[part].append(own)
        warn_about(seen)
        return Contents(prints, digests)

    def of(self, data: Data, parts: Sequence[Part]) -> dict[Part, Tensor]:
        return self(data, parts, self.check(data))

    def __call__(self, data: Data, parts: Sequence[Part], contents: Contents) -> dict[Part, Tensor]:
        network, count = self.ensemble, len(data.images)
        found = {x: torch.zeros(x.copies(network), count, x.width(network)) for x in parts}
        widths = {part: part.widths(network) for part in parts}

        def places(row: int, member: int) -> dict[str, Tensor]:
            """Views of `found`. A map that the members share is in the entry of each."""
            copies = {part: min(member, len(widths[part]) - 1) for part in parts}
            return {str(tuple(x)): found[x][i, row, : widths[x][i]] for x, i in copies.items()}

        lacking: dict[int, list[int]] = defaultdict(list)
        for row, digest in enumerate(progress(contents.images, "Reading kept features")):
            for member, key in enumerate(self._members):
                kept, own = self.store.get(key_of(digest, key)), places(row, member)
                if kept.keys() >= own.keys():
                    for name, place in own.items():
                        place.copy_(kept[name])
                else:
                    lacking[row].append(member)
        if lacking and self.store.folder is not None:
            log.info(f"The cache lacks the features of {len(lacking)} of {count} images.")
        rows = list(lacking)
        for start in progress(range(0, len(rows), _AT_ONCE), "Extracting lots"):
            lot = rows[start : start + _AT_ONCE]
            members = sorted({member for row in lot for member in lacking[row]})
            machine = (self.device, self.batch_size, self.dtype, members)
            new = extract_in_shares(network, data.take(lot).images, self.view, parts, *machine)
            for part, values in new.items():
                for member in members if len(values) > 1 else [0]:
                    found[part][member, lot] = values[member]
            for row, member in [(x, member) for x in lot for member in lacking[x]]:
                key = key_of(contents.images[row], self._members[member])
                own = {name: place.clone() for name, place in places(row, member).items()}
                self.store.put(key, {**self.store.get(key), **own})
        return found
