"""Refuses images and masks that go together in several ways or in none, with the flags for each."""

import glob
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.patterns import fits
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.results import is_unedited
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.twins import Twin, find_twins
from qd4v_core.data.finding.words import shared_ends, without_splits
from qd4v_core.errors import InputError

_MOST_READINGS = 6

Reading = dict[File, File]  # each image's mask


def require_one_reading(tree: Tree) -> None:
    """A single file too many is left to pairing, which names it."""
    families = _families(_less_corrected(find_twins(*tree.images_and_masks())))
    uses = Counter(file.path for own in families for pair in own.items() for file in pair)
    contested = {path for path, count in uses.items() if count > 1}
    if len(contested) < 2:
        return
    seeds = [own for own in families if _paths(own) & contested]
    readings: list[Reading] = []
    for seed in seeds:
        if len(readings) < _MOST_READINGS and not any(seed.items() <= x.items() for x in readings):
            readings.append(_with_all_that_agree(seed, families))
    of_images = not contested.isdisjoint(file.path for file in tree.sides.masks)
    rivals = "Several images go with each mask" if of_images else "Several masks go with each image"
    trainable = [x for x in readings if any(file.place.split in (None, "train") for file in x)]
    lines = (_describe(tree, reading, of_images) for reading in trainable or readings)
    raise InputError(
        "\n".join([f"{rivals} in {tree.root}. Add the flags of the pairs that you mean:", *lines])
    )


def how_to_pair(tree: Tree) -> str:
    """For masks that have no image's name: the flags that would pair them."""
    families = _families(find_twins(*tree.images_and_masks()))
    if not families:
        return (
            "Rename them, or spell out the parts that differ, as in --images 'scans/*_raw.jpg' "
            "--masks 'drawn/*_final.png'."
        )
    reading = _with_all_that_agree(families[0], families)
    return f"If they go together like this, add these flags:\n{_describe(tree, reading, False)}"


def flag_for(tree: Tree, flag: str, files: Collection[File]) -> str:
    """Such as ``--images 'scans/*.jpg'``, which names these files of the tree."""
    paths = [file.path.relative_to(tree.root) for file in files]
    wanted = {file.path for file in files}
    others = [x.path.relative_to(tree.root) for x in tree.files(*IMAGES) if x.path not in wanted]
    names = _name_patterns(paths)
    patterns = [folders + name for folders in _folder_patterns(paths) for name in names]
    exact = (x for x in patterns if not any(fits(x, path) for path in others))
    pattern = next(exact, patterns[-1])
    return f"{flag} {shlex.quote(pattern)}"


def _less_corrected(twins: Sequence[Twin]) -> list[Twin]:
    """A pre-label gives way to any other mask of its image."""
    counts = Counter(twin.images[0].path for twin in twins)
    return [x for x in twins if counts[x.images[0].path] == 1 or not is_unedited(x.mask.path)]


def _families(twins: Sequence[Twin]) -> list[Reading]:
    """Pairs whose two paths differ in the same way, the most numerous first."""
    families: dict[object, Reading] = defaultdict(dict)
    for twin in twins:
        for image in twin.images:
            folders = set(image.path.parts[:-1]) ^ set(twin.mask.path.parts[:-1])
            words = frozenset(map(without_splits, folders))
            affix = _words_of(twin.mask.path.stem) - _words_of(image.path.stem)
            way = (words, frozenset(affix.items()), image.path.suffix, twin.mask.path.suffix)
            families[way][image] = twin.mask
    return sorted(families.values(), key=len, reverse=True)


def _words_of(stem: str) -> Counter[str]:
    return Counter(re.findall(r"[^\W\d_]+|\d+", without_splits(stem)))


def _paths(reading: Reading) -> set[Path]:
    return {file.path for pair in reading.items() for file in pair}


def _with_all_that_agree(seed: Reading, families: Sequence[Reading]) -> Reading:
    reading = dict(seed)
    taken = _paths(seed)
    for family in families:
        if taken.isdisjoint(paths := _paths(family)):
            reading.update(family)
            taken |= paths
    return reading


def _describe(tree: Tree, reading: Reading, with_images: bool) -> str:
    flags = flag_for(tree, "--masks", reading.values())
    if with_images:
        flags = f"{flag_for(tree, '--images', reading)} {flags}"
    image, mask = (x.path.relative_to(tree.root).as_posix() for x in next(iter(reading.items())))
    return f"  {len(reading):,} pairs, such as {image} and {mask}:\n    {flags}"


def _folder_patterns(paths: Sequence[Path]) -> tuple[str, str]:
    """One with stars for the folders that differ, and one that spells them out."""
    folders = sorted({tuple(f"{glob.escape(x)}/" for x in path.parts[:-1]) for path in paths})
    if len({len(parts) for parts in folders}) > 1:
        return "**/", "{" + ",".join(map("".join, folders)) + "}"
    starred = spelt = ""
    for level in zip(*folders, strict=True):
        words = sorted({word.removesuffix("/") for word in level})
        starred += level[0] if len(words) == 1 else "*/"
        spelt += level[0] if len(words) == 1 else "{" + ",".join(words) + "}/"
    return starred, spelt


def _name_patterns(paths: Sequence[Path]) -> list[str]:
    """The loosest first, and then with more of the words that all the names share."""
    stems = sorted({path.stem for path in paths})
    extensions = {path.suffix.lower() for path in paths}
    extension = extensions.pop() if len(extensions) == 1 else ".*"
    start, end = shared_ends(stems)
    names = ["*"]
    if len(stems) == 1:
        names.append(glob.escape(stems[0]))
    else:
        gaps = [gap.start() for gap in re.finditer(r"[-_. ]", end)]
        names += [f"*{glob.escape(end[gap:])}" for gap in reversed(gaps)]
        names += [f"{word}*" for word in re.findall(r"^[^\W\d_]+[-_. ]?", start)]
        if (last := "".join(sorted({stem[-1] for stem in stems}))).isalnum():
            names.append("*[0-9]" if last.isdigit() else f"*[{last}]")
    return [name + extension for name in names]
