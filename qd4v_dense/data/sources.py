"""The images that ``qd4v predict`` is given, and where what is made of each one goes."""

import io
from collections import defaultdict
from pathlib import Path

from PIL import Image

from qd4v_pretrain.core.errors import InputError, raise_problems, some
from qd4v_pretrain.core.ownership import encode_image, write_bytes
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.data.decoding.images import open_image
from qd4v_pretrain.data.finding.files import find_images
from qd4v_pretrain.data.finding.results import OVERLAYS

_QUALITY = 90


def name_images(source: Path, out: Path, one_file: bool = False) -> dict[Path, Path]:
    """Each image's path within `source`, which results mirror under another extension, unless
    they all go in `one_file`.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass an image, or a folder of images.")
    base, images = (source.parent, [source]) if source.is_file() else (source, find_images(source))
    if not one_file and base.resolve() in (out.resolve(), (out / OVERLAYS).resolve()):
        raise InputError(
            f"The results would be mixed with the images in {base}. Choose another --out."
        )
    if base.resolve() in out.resolve().parents and source.is_dir():
        images = _outside(out, images)
    if not images:
        raise InputError(f"{source} holds no images. Pass an image, or a folder of images.")

    claims = defaultdict(list)
    for image in () if one_file else images:
        claims[image.with_suffix("")].append(str(image))
    clashes = [" and ".join(names) for names in claims.values() if len(names) > 1]
    raise_problems("These images would share one result's file. Rename one of each:", clashes)
    return {image: image.relative_to(base) for image in images}


def _outside(out: Path, images: list[Path]) -> list[Path]:
    """Recorded results are gone from `images` already, so those under `out` are the user's."""
    home = out.resolve()
    under = {path for path in images if path.parent.resolve().is_relative_to(home)}
    named = some([str(path) for path in sorted(under)], 5)
    if under and len(under) == len(images):
        raise InputError(f"Every image lies under --out: {named}. Choose another --out.")
    if under:
        log.warning(
            f"Left out {len(under)} images that lie under --out: {named}. "
            "To predict them too, choose another --out."
        )
    return [path for path in images if path not in under]


def overlay_name(name: Path) -> str:
    return (OVERLAYS / name).with_suffix(".jpg").as_posix()


def write_overlay(path: Path, image: Image.Image) -> None:
    write_bytes(path, encode_image(image, "JPEG", quality=_QUALITY))


def is_encoded_as_overlay(path: Path) -> bool:
    """With no metadata, and at our quality. A camera's or an editor's file differs in one."""
    sample = encode_image(Image.new("RGB", (8, 8)), "JPEG", quality=_QUALITY)
    with open_image(path) as found, Image.open(io.BytesIO(sample)) as ours:
        keys = ("format", "info", "quantization")
        return all(getattr(found, key, None) == getattr(ours, key) for key in keys)
