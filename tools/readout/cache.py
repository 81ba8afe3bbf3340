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
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.limits import DATA_SET_MB
from qd4v_core.errors import InputError
from qd4v_core.models import grid_pooling
from qd4v_core.models.digests import digest_of_code, digest_of_module, key_of, made_by
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log, progress
from qd4v_core.storage.feature_store import FeatureStore
from qd4v_tools.readout import features
from qd4v_tools.readout.data import dataset, views
from qd4v_tools.readout.data.dataset import Data, ImageRef, Rows
from qd4v_tools.readout.data.views import View
from qd4v_tools.readout.features import Part, extract
from qd4v_tools.readout.settings import Settings

_ALWAYS_CHECKED = 1000  # images
_AT_ONCE = 4096  # images
# An entry's key starts from the image's file, so it also covers the code around the layers.
_CODE = key_of(digest_of_code(decoding, dataset, views, features, grid_pooling), PIL.__version__)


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


def contents_of(data: Data) -> Contents:
    digests = [""] * len(data.images)

    def read(rows: Rows) -> Iterator[bytes]:
        for row in progress(rows, "Reading images"):
            content = _content(data.images[row])
            digests[row] = fingerprint([content])
            yield content

    splits = {split: fingerprint(read(rows)) for split, rows in data.by_split().items()}
    return Contents(splits, digests)


class FeatureCache:
    """Gives a data set's features. The cache has an entry for each image and member."""

    def __init__(
        self, ensemble: FeatureExtractor, view: View, settings: Settings, processes: Processes
    ) -> None:
        self.ensemble = ensemble
        self.view = view
        self.settings = settings
        self.processes = processes
        self.dtype = settings.dtype_on(processes.device)
        self.store = FeatureStore.named(settings.cache)
        self._members = []
        for number, member in enumerate(ensemble.feature_info):
            source, layers = ensemble.path_to(member.last)
            pool = digest_of_module(ensemble.poolers[number])
            made = (asdict(view), ensemble.inputs[source], made_by(processes.device, self.dtype))
            self._members.append(key_of(layers, pool, _CODE, *made))

    def check(
        self, data: Data, contents: Contents, apart: Mapping[str, Rows] | None = None
    ) -> None:
        """Decodes the images, and warns of those that the parts in `apart`, or the splits, share.

        Of many images, those whose features are kept have been checked before.
        """

        def is_new(row: int) -> bool:
            key = key_of(contents.images[row], self._members[-1])
            return len(data.images) <= _ALWAYS_CHECKED or not self.store.has(key)

        unknown = [
            (part, file)
            for part, rows in (apart or data.by_split()).items()
            for file in files_of([data.images[row] for row in rows if is_new(row)])
        ]
        bands = self.settings.bands_in_range
        looked = check_each(unknown, lambda x: look_at(x[1], bands), "Checking images")
        seen: dict[str, list[Seen]] = defaultdict(list)
        for (part, _), own in looked:
            seen[part].append(own)
        warn_about(seen)

    def of(self, data: Data, parts: Sequence[Part]) -> dict[Part, Tensor]:
        """As `get`, for images that have not been checked."""
        contents = contents_of(data)
        with self.processes.together():
            if self.processes.main:
                self.check(data, contents)
        return self.get(data, parts, contents)

    def get(self, data: Data, parts: Sequence[Part], contents: Contents) -> dict[Part, Tensor]:
        """All processes extract what the cache lacks. Only the first gets any images' features."""
        network, processes = self.ensemble, self.processes
        digests = contents.images if processes.main else []
        found = {x: torch.zeros(x.copies(network), len(digests), x.width(network)) for x in parts}
        widths = {part: part.widths(network) for part in parts}

        def places(row: int, member: int) -> dict[str, Tensor]:
            """Views of `found`. A map that the members share is in the entry of each."""
            copies = {part: min(member, len(widths[part]) - 1) for part in parts}
            return {str(tuple(x)): found[x][i, row, : widths[x][i]] for x, i in copies.items()}

        lacking: dict[int, list[int]] = defaultdict(list)  # each row's members
        for row, digest in enumerate(progress(digests, "Reading kept features")):
            for member, key in enumerate(self._members):
                kept, own = self.store.get(key_of(digest, key)), places(row, member)
                if kept.keys() >= own.keys():
                    for name, place in own.items():
                        place.copy_(kept[name])
                else:
                    lacking[row].append(member)
        lacking = processes.collect(lacking)[0]
        if lacking and self.store.folder is not None:
            log.info(f"The cache lacks the features of {len(lacking)} of {len(digests)} images.")

        rows = list(lacking)
        for start in progress(range(0, len(rows), _AT_ONCE), "Extracting lots"):
            lot = rows[start : start + _AT_ONCE]
            members = sorted({member for row in lot for member in lacking[row]})
            shares = self._extract(data.take(lot).images, parts, members)
            if not processes.main:
                continue
            for part in parts:
                values = torch.cat([share[part] for share in shares], dim=1)
                for member in members if len(values) > 1 else [0]:
                    found[part][member, lot] = values[member]
            for row in lot:
                for member in lacking[row]:
                    key = key_of(digests[row], self._members[member])
                    own = {name: place.clone() for name, place in places(row, member).items()}
                    self.store.put(key, {**self.store.get(key), **own})
        return found

    def _extract(
        self,
        images: Sequence[ImageRef],
        parts: Sequence[Part],
        members: Sequence[int],
    ) -> list[dict[Part, Tensor]]:
        """Each process takes a stretch of the `images`, and the first gets all their features."""
        processes = self.processes
        with processes.together():
            share = extract(
                self.ensemble,
                processes.share_of(images),
                self.view,
                parts,
                processes.device,
                self.settings.batch_size,
                self.dtype,
                members,
            )
        return processes.send_to_first(share)
