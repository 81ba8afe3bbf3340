"""Writes the generated scenes that the two tutorials use."""

import argparse
import shutil
from pathlib import Path

from PIL import Image, ImageOps

from qd4v_tools.scenes import write_scenes, write_voc_scenes

LABELLED, UNLABELLED, SPOILT = 20, 12, "scene_0007.png"
SPLITS = {"train": 40, "val": 10, "test": 20}


def for_a_few_labels(folder: Path, size: tuple[int, int]) -> None:
    """`answers` has the masks that a user would draw later on."""
    write_scenes(scratch := folder / "all", {"train": LABELLED + UNLABELLED}, size)
    for name in ("data/images", "data/masks", "unlabelled", "answers"):
        (folder / name).mkdir(parents=True)
    for number, image in enumerate(sorted((scratch / "images/train").iterdir())):
        mask, labelled = scratch / "masks/train" / f"{image.stem}.png", number < LABELLED
        shutil.move(image, folder / ("data/images" if labelled else "unlabelled"))
        shutil.move(mask, folder / ("data/masks" if labelled else "answers"))
    shutil.move(scratch / "classes.txt", folder / "data")
    shutil.rmtree(scratch)
    right = shutil.move(folder / "data/masks" / SPOILT, folder / "answers")
    ImageOps.mirror(Image.open(right)).save(folder / "data/masks" / SPOILT)


def for_the_paper(folder: Path, size: tuple[int, int]) -> None:
    write_scenes(folder / "scenes", SPLITS, size)
    write_voc_scenes(folder / "boxes", SPLITS, size)


if __name__ == "__main__":
    writers = {"few-labels": for_a_few_labels, "paper": for_the_paper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutorial", choices=writers)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--width", type=int, default=256)
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Remove it, or name another folder.")
    writers[args.tutorial](args.folder, (args.width, args.width * 3 // 4))
    print(f"The generated scenes are in {args.folder}.")
