"""Generated JPEG files of ImageNet's usual size, for benchmarks that need no real data."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from qd4v_pretrain.data.folders import ImageFiles


def generate_images(folder: Path, count: int) -> ImageFiles:
    """Files recur after the first 256, since each takes longer to write than to read."""
    random = np.random.default_rng(0)
    paths = [folder / f"{index % 256}.jpg" for index in range(count)]
    for path in dict.fromkeys(paths):
        blocks = Image.fromarray(random.integers(0, 256, (24, 32, 3), dtype=np.uint8))
        blocks.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)
    return ImageFiles(paths, random.integers(1000, size=count).tolist())
