"""Lays out the part of a data set that a cell may see, and generates its shifted images."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from PIL import Image, ImageFilter
from torchvision.transforms.v2 import functional as F


def _shrink(image: Image.Image) -> Image.Image:
    canvas = Image.new("RGB", image.size, "grey")
    small = image.reduce(3)
    canvas.paste(small, ((image.width - small.width) // 2, (image.height - small.height) // 2))
    return canvas


SHIFTS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "colour": lambda image: F.adjust_hue(image, 1 / 3),
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
    "scale": _shrink,
}


def lay_out(
    source: Path, target: Path, split: str, every: Mapping[str, int], shift: str | None = None
) -> None:
    """Links to the files, less the test split unless that is the reported `split`. Of a split in
    `every`, each folder gives only every n-th file. With a `shift`, which is for class folders,
    the reported images are changed copies.
    """
    partial = target.with_name(f".{target.name}")
    shutil.rmtree(partial, ignore_errors=True)
    for folder in (source, *(path for path in source.rglob("*") if path.is_dir())):
        names = folder.relative_to(source).parts
        own = next((x for x in ("train", "val", "test") for y in names if y.startswith(x)), "")
        files = sorted(path for path in folder.iterdir() if path.is_file())
        for path in files[:: every.get(own, 1)]:
            if split == "test" or not (own == "test" or path.stem == "test"):
                link = partial / path.relative_to(source)
                link.parent.mkdir(parents=True, exist_ok=True)
                if shift and own == split:
                    SHIFTS[shift](Image.open(path).convert("RGB")).save(link.with_suffix(".png"))
                else:
                    link.symlink_to(path)
    partial.rename(target)
