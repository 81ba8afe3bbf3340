"""The user's answers where a file of labels can be read in two ways."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from qd4v_core.errors import require

EMPTY_IMAGES = ("auto", "background", "unlabelled")
COORDINATES = ("auto", "corner", "centre", "polygons", "keypoints")
CROWDS = ("auto", "crowds", "objects")
DETECTOR_CHOICES = {
    "QD4V.DATA.EMPTY_IMAGES": EMPTY_IMAGES,
    "QD4V.DATA.COORDINATES": COORDINATES,
    "QD4V.DATA.CROWDS": CROWDS,
}
KEYS = {
    **DETECTOR_CHOICES,
    "dataset.empty_images": EMPTY_IMAGES,
    "dataset.coordinates": COORDINATES,
}
EITHER = "either"  # as `coordinates`, for callers that need only the images and their splits


class ReadAs(NamedTuple):
    """`empty_images` is what images with no shape are, `coordinates` what a row's numbers are, and
    `crowds` what COCO's ``iscrowd`` means.
    """

    empty_images: str = "auto"
    coordinates: str = "auto"
    crowds: str = "auto"

    @classmethod
    def of_options(cls, options: Mapping[str, Any]) -> ReadAs:
        """From a segmenter's or a detector's keys. Other options are passed over."""
        given = {}
        for key in KEYS.keys() & options.keys():
            require(options[key] in KEYS[key], key, options[key], " or ".join(KEYS[key]))
            given[key.rpartition(".")[2].lower()] = options[key]
        return cls(**given)


AUTO = ReadAs()


def for_detector(name: str, value: str) -> str:
    """How to give a setting, for messages."""
    key = f"QD4V.DATA.{name.upper()}"
    return f"`{key} {value}` to train-det, or `--cfg-options {key}={value}` to check"


def for_either(name: str, value: str) -> str:
    """As `for_detector`, of a setting that a segmenter has too."""
    return (
        f"`--cfg-options dataset.{name}={value}` to check or train-seg, or "
        f"`QD4V.DATA.{name.upper()} {value}` to train-det"
    )
