"""Generated images whose labels a tiny random network can read."""

import json

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"=red": (200, 40, 40), "<b>green": (40, 200, 40), "blue": (40, 40, 200)}
COUNTS = {"train": 24, "val": 9, "test": 9}


def write_colours(root, counts=COUNTS, colours=COLOURS, seed=0):
    chance, names = np.random.default_rng(seed), list(colours)
    for split, count in counts.items():
        for index in range(count):
            name = names[index % len(names)]
            pixels = (colours[name] + chance.normal(0, 25, (6, 8, 3))).clip(0, 255).astype(np.uint8)
            (root / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((64, 48)).save(root / split / name / f"{index}.png")
    return root


def write_dots(root):
    """A dot in each image, as COCO keypoints. The second point is seldom visible."""
    chance = np.random.default_rng(0)
    for split, count in COUNTS.items():
        (root / split).mkdir(parents=True)
        images, entries = [], []
        for index in range(3 * count):
            x, y = chance.uniform((15, 15), (145, 65)).tolist()
            image = Image.new("RGB", (160, 80))
            image.putpixel((index, 0), (count, 0, len(split)))  # so that no two are the same
            ImageDraw.Draw(image).ellipse((x - 20, y - 14, x + 20, y + 14), "white")
            image.save(root / split / f"{index}.png")
            images.append({"id": index, "file_name": f"{index}.png"})
            points = [x, y, 2, *([x + 9, y, 2] if index % 2 else [-99, -99, 0])]
            entries.append({"image_id": index, "keypoints": points, "bbox": [0, 0, 160, 80]})
        (root / f"{split}.json").write_text(json.dumps({"images": images, "annotations": entries}))
    return root
