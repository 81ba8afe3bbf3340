"""A readout's data set, whatever its layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from qd4v_core.data.carving import Carve
from qd4v_core.data.decoding.bands import Bands, take_bands
from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.finding.files import tidy_name
from qd4v_core.data.finding.tree import folder_of
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.parts import Parts, last_split
from qd4v_core.data.roles import Splitter
from qd4v_core.data.split_records import AS_PUBLISHED, BY_CONTENT, runs_among
from qd4v_core.models.loading import files_of_sources
from qd4v_tools.readout.data.carving import carve
from qd4v_tools.readout.settings import Settings

Rows = Sequence[int] | np.ndarray
METRICS = {"classes": ("top1", "mean_per_class"), "numbers": ("R2",), "keypoints": ("R2", "PCK")}


class ImageRef(NamedTuple):
    """A file or RGB bytes (H, W, 3), or the `box` in one: left, top, right, bottom."""

    name: str
    source: Path | np.ndarray
    box: tuple[int, int, int, int] | None = None
    bands: Bands | None = None

    @classmethod
    def of(cls, path: Path | str) -> ImageRef:
        return cls(Path(path).name, Path(path))

    def read(self) -> Image.Image:
        source = self.source
        if isinstance(source, Path):
            whole = read_image(source, self.bands)
        else:
            whole = Image.fromarray(take_bands(self.name, source, self.bands or (1, 2, 3)))
        return whole if self.box is None else whole.crop(self.box)


@dataclass(frozen=True)
class Data:
    """`kind` is a key of `METRICS`, and `splits` (n,) names each image's split.

    For classes, `targets` (n,) are positions in `names`. Otherwise they are (n, names), with NaN
    where missing. Keypoints are x, y, x, y... as fractions of the image, and `units` (n, 2) is its
    size over the longer side of the object's box. Where keypoints were read on whole images,
    `as_crops` has the same objects, each in a crop around its box.
    """

    kind: str
    names: list[str]
    images: list[ImageRef]
    targets: np.ndarray
    splits: np.ndarray
    units: np.ndarray | None = None
    metric: str | None = None
    as_crops: Data | None = None

    @classmethod
    def of_classes(cls, rows: Iterable[tuple[ImageRef, str, str]]) -> Data:
        """From each image, its class's name and its split. Classes are numbered by name."""
        listed = list(rows)
        names, labels = np.unique([tidy_name(row[1]) for row in listed], return_inverse=True)
        splits = np.array([row[2] for row in listed], dtype=object)
        return cls("classes", names.tolist(), [row[0] for row in listed], labels, splits)

    @classmethod
    def of_numbers(cls, names: Sequence[str], rows: Iterable[tuple[ImageRef, object, str]]) -> Data:
        listed = list(rows)
        targets = np.array([row[1] for row in listed], dtype=float).reshape(-1, len(names))
        splits = np.array([row[2] for row in listed], dtype=object)
        return cls("numbers", list(names), [row[0] for row in listed], targets, splits)

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def take(self, rows: Rows) -> Data:
        return replace(
            self,
            images=[self.images[row] for row in rows],
            targets=self.targets[rows],
            splits=self.splits[rows],
            units=None if self.units is None else self.units[rows],
            as_crops=None,
        )

    def with_bands(self, bands: Bands | None) -> Data:
        return replace(self, images=[image._replace(bands=bands) for image in self.images])

    def labels_differ(self, rows: Rows) -> bool:
        columns = self.targets[rows].reshape(len(rows), -1).T.astype(float)
        return any(len(set(column[~np.isnan(column)])) > 1 for column in columns)

    @property
    def crops(self) -> bool:
        """Whether its images are parts of their files, each around one object."""
        return any(image.box is not None for image in self.images)

    def carve(self, rows: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The rest of `rows`, and `count` of them. Every class keeps an image in the rest."""
        strata = self.targets[rows] if self.kind == "classes" else np.zeros(len(rows))
        chosen = carve(strata, count, seed)
        return rows[~chosen], rows[chosen]

    @property
    def last_split(self) -> str:
        return last_split(self.splits)

    def by_split(self) -> dict[str, list[int]]:
        return {split: self.rows(split).tolist() for split in SPLITS if split in self.splits}

    def by_class(self, fraction: float, seed: int) -> Carve[int]:
        def carve(train: Sequence[int], parts: int) -> list[list[int]]:
            rest = np.array(train, int)
            count = max(1, round(fraction * len(train)))
            pieces: list[list[int]] = []
            for _ in range(parts):
                rest, carved = self.carve(rest, count, seed)
                pieces.insert(0, carved.tolist())
            return [rest.tolist(), *pieces]

        return carve

    def splitter(self, source: Path, settings: Settings) -> Splitter[int]:
        """`source` is the folder or file that it was read from."""
        as_published = settings.published and settings.split_by == BY_CONTENT
        return Splitter(
            root=folder_of(source),
            fraction=settings.held_out,
            seed=settings.seed,
            by=AS_PUBLISHED if as_published else settings.split_by,
            groups=settings.groups,
            folds=settings.folds or 0,
            earlier=runs_among(files_of_sources(settings.backbone)),
            file_of=self._whole_file,
            source_of=self._source,
            label_of=self.targets.item if self.kind == "classes" else None,
            shuffle=self.by_class(settings.held_out, settings.seed),
        )

    def parts(self, source: Path, settings: Settings) -> Parts[int]:
        return self.splitter(source, settings).divide(self.by_split())

    def _source(self, row: int) -> Path | str:
        name, source, _, _ = self.images[row]
        return source if isinstance(source, Path) else name

    def _whole_file(self, row: int) -> Path | None:
        _, source, box, _ = self.images[row]
        return source if isinstance(source, Path) and box is None else None
