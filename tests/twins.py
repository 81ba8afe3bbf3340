"""Generated images that are related to each other: copies, crops and a video's frames."""

import numpy as np
from PIL import Image, ImageEnhance


def texture(seed, size=(160, 120)):
    """Blobs of a few sizes, as a photo has."""
    chance, pixels = np.random.default_rng(seed), 0
    for grain in (6, 14, 40):
        blocks = chance.integers(0, 256, (size[1] // grain, size[0] // grain, 3), dtype=np.uint8)
        pixels = pixels + np.asarray(Image.fromarray(blocks).resize(size), float) / 3
    return Image.fromarray(pixels.astype(np.uint8))


def frames(count, step, seed=0, size=(96, 72)):
    """A camera pans over one wide scene, by `step` pixels for each frame."""
    scene = texture(seed, (size[0] + count * step, size[1]))
    return [scene.crop((i * step, 0, i * step + size[0], size[1])) for i in range(count)]


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=85)
    return path


CHANGES = {
    "the same": lambda x: x,
    "a quarter of the size": lambda x: x.reduce(4),
    "stretched": lambda x: x.resize((200, 200)),
    "shifted a little": lambda x: x.crop((4, 3, x.width, x.height)),
    "cropped to a corner": lambda x: x.crop((0, 0, 0.8 * x.width, 0.8 * x.height)),
    "mirrored": lambda x: x.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "on its side": lambda x: x.transpose(Image.Transpose.ROTATE_90),
    "tilted": lambda x: x.rotate(8, Image.Resampling.BILINEAR).crop((12, 9, 148, 111)),
    "darker": lambda x: ImageEnhance.Brightness(x).enhance(0.6),
    "recoloured": lambda x: Image.merge("RGB", x.split()[::-1]),
    "grey": lambda x: x.convert("L"),
}
