"""Whether shifted copies flatter the score when no groups are given.

Each of some CamVid scenes is cropped several times, and the crops get names that say nothing of
their scene. This prints how well the groups that are found agree with the scenes, and with
``--train`` the scores with and without the true groups.
"""

import argparse
import itertools
import random
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from few_labels import kept, parser_for, print_table, spaced
from PIL import Image
from suite import SETS, pairs_of

import qd4v
from qd4v_dense.data.masks.layouts import Layout

_, _CLASSES, _IGNORED = SETS["camvid"]


def write_crops(args: argparse.Namespace, shift: int, folder: Path) -> dict[str, str]:
    """Two crops of a scene are up to `shift` pixels apart each way. Gives each one's scene."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    (folder / "classes.txt").write_text("".join(f"class {i}\n" for i in range(_CLASSES)))
    chance, scenes = random.Random(0), {}
    for pair in spaced(pairs_of(args.data, "camvid", "train"), args.scenes):
        image, mask = map(Image.open, pair)
        corners = [(0, 0), (shift, shift)]
        corners += [
            (chance.randint(0, shift), chance.randint(0, shift)) for _ in range(args.copies)
        ]
        for left, top in corners[: args.copies]:
            box = (left, top, left + image.width - shift, top + image.height - shift)
            name = f"{chance.getrandbits(32):08x}"
            image.crop(box).save(folder / f"images/{name}.jpg", quality=90)
            mask.crop(box).save(folder / f"masks/{name}.png")
            scenes[f"{name}.jpg"] = pair[0].stem
    return scenes


def compare_groups(folder: Path, scenes: dict[str, str]) -> list[int]:
    """The groups found, the pairs of one scene that they part, and those of two that they join."""
    found = Layout(str(folder)).read()
    pairs = found.splits["train"]
    groups = found.splitter.groups_of(pairs)
    rows = [(scenes[pair.image.name], group) for pair, group in zip(pairs, groups, strict=True)]
    agreement = [(a[0] == b[0], a[1] == b[1]) for a, b in itertools.combinations(rows, 2)]
    return [len(set(groups)), agreement.count((True, False)), agreement.count((False, True))]


def score(args: argparse.Namespace, shift: int, way: str, cell: Path) -> float:
    scenes = write_crops(args, shift, cell / "data")
    table = cell / "scenes.csv"
    table.write_text("image,group\n" + "".join(f"{a},{b}\n" for a, b in scenes.items()))
    ways: dict[str, dict[str, Any]] = {
        "found": {},
        "given": {"groups": table},
        "none": {"folds": 5, "cfg_options": {"dataset.split_by": "name"}},
    }
    flags = {"data": cell / "data", "work_dir": cell / "run", "overwrite": True, **ways[way]}
    linear = {"config": "folder_qd.py", "backbone": args.backbone}
    model = linear if args.backbone else {"preset": args.preset}
    return qd4v.train_seg(ignore_index=_IGNORED, **model, **flags)["fused"]


def main() -> None:
    parser = parser_for(__doc__, "near-duplicates", ("camvid",))
    parser.add_argument("--scenes", type=int, default=12)
    parser.add_argument("--copies", type=int, default=5)
    parser.add_argument("--shifts", type=int, nargs="+", default=[4, 16, 32, 64, 96])
    parser.add_argument("--train", type=int, metavar="SHIFT", help="also train, at this shift")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--backbone", help="a linear head on this, in place of the preset")
    args = parser.parse_args()
    rows: list[list[Any]] = [["Shift", "Groups found", "Pairs parted", "Pairs wrongly joined"]]
    for shift in args.shifts:
        folder = args.out / f"shift-{shift}"
        rows.append([shift, *compare_groups(folder, write_crops(args, shift, folder))])
    print_table(rows)
    if args.train is not None:
        rows = [["Groups", "mIoU"]]
        for way in ("given", "found", "none"):
            cell = args.out / f"{way}-{args.train}"
            rows.append([way, kept(cell, partial(score, args, args.train, way, cell))])
        print_table(rows)


if __name__ == "__main__":
    main()
