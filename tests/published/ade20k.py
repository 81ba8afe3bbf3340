"""ADE20k: what the scene-parsing challenge's ``ADEChallengeData2016.zip`` unpacks into.

The layout follows "Data" in the README of CSAILVision/sceneparsing, and ``objectInfo150.txt`` is
shaped like the one in that repository, with its synonyms and stray spaces.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from published.files import save_image, write_lines
from qd4v_tools.scenes import draw_scene

SIZE = (64, 64)
_OF_SCENE = np.array([3, 10, 7, 2, 150, 90], np.uint8)  # sky, grass, road, house, tree, ball
# The real names of the classes that the masks hold, and of a few more. The others are generated.
_NAMES = {
    **{1: "wall", 2: "building, edifice", 3: "sky", 7: "road, route", 8: "bed ", 10: "grass"},
    90: "television, television receiver, television set, tv, tv set",
    **{59: "screen door, screen", 131: "screen, silver screen, projection screen", 150: "flag"},
}


@dataclass
class ADE20k:
    """`images` is by split, and `masks` by image. `shown` names the classes that every mask holds,
    in their order, as mmsegmentation calls them. The masks also hold 0, which is ignored.
    """

    root: Path
    images: dict[str, list[Path]] = field(default_factory=dict)
    masks: dict[Path, Path] = field(default_factory=dict)
    shown: tuple[str, ...] = ("building", "sky", "road", "grass", "television receiver", "flag")


def write_ade20k(parent, counts=(6, 2), release_test=False):
    """Writes ``parent/ADEChallengeData2016``, with `counts` images in train and val.

    `release_test` adds what ``release_test.zip`` unpacks into beside it: two images, no masks.
    """
    truth, scenes = ADE20k(parent / "ADEChallengeData2016"), []
    for split, folder, count in zip(
        ("train", "val"), ("training", "validation"), counts, strict=True
    ):
        for index in range(count):
            stem = f"ADE_{split}_{index + 1:08}"
            image, scene, _ = draw_scene(SIZE, len(scenes))
            values = _OF_SCENE[np.asarray(scene)]
            values[:2, :24], values[-3:] = _OF_SCENE.repeat(4), 0
            if len(scenes) == 1:  # a few of the real images are grey
                image = image.convert("L")
            path = save_image(truth.root / "images" / folder / f"{stem}.jpg", image)
            truth.images.setdefault(split, []).append(path)
            truth.masks[path] = save_image(truth.root / f"annotations/{folder}/{stem}.png", values)
            scenes.append(f"{stem} {('airport_terminal', 'bathroom')[index % 2]}")
    write_lines(truth.root / "sceneCategories.txt", scenes)
    rows = (
        f"{value}{' ' * (22 <= value <= 27)}\t0.0067\t40\t4\t{_NAMES.get(value, f'thing {value}')}"
        for value in range(1, 151)
    )
    write_lines(truth.root / "objectInfo150.txt", ["Idx\tRatio\tTrain\tVal\tName", *rows])
    if release_test:
        folder, names = parent / "release_test", [f"ADE_test_{i:08}.jpg" for i in (1, 2)]
        truth.images["test"] = [
            save_image(folder / "testing" / name, draw_scene(SIZE, 100 + index)[0])
            for index, name in enumerate(names)
        ]
        write_lines(folder / "list.txt", names)
    return truth
