"""Sets images aside for pre-training's own report, and keeps their near-duplicates out of it."""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from qd4v_core.data.finding.places import File
from qd4v_core.data.groups import find_groups
from qd4v_core.data.learnt import names_under
from qd4v_core.data.relations import Relations
from qd4v_core.data.split_records import AS_PUBLISHED, BY_CONTENT
from qd4v_core.errors import some
from qd4v_core.progress import log

_FRACTION, _FEWEST, _MOST = 0.15, 4, 512  # of the images that are set aside for the report


def set_aside(
    train: Sequence[File], seed: int, root: Path, by: str
) -> tuple[list[File], list[File]]:
    """The rest, and a seeded part to report on, where the data has no other."""
    groups = [[file] for file in train]
    if by == BY_CONTENT:
        relations = _relations(train, root, by)
        keys = relations.keys(list(relations.files))
        members = defaultdict(list)
        for name, file in zip(relations.files, train, strict=True):
            members[keys[name]].append(file)
        groups = list(members.values()) if len(members) > 1 else groups
    count = min(max(_FEWEST, min(int(_FRACTION * len(train)), _MOST)), len(train) // 2)
    chosen = set[Path]()
    random.Random(seed).shuffle(groups)
    for group in sorted(groups, key=lambda group: len(group) > 2 * count):
        if len(chosen) < count:
            chosen.update(file.path for file in group)
    return [x for x in train if x.path not in chosen], [x for x in train if x.path in chosen]


def less_copies(train: Sequence[File], reported: Sequence[File], root: Path, by: str) -> list[File]:
    """Less the images that are related to `reported` ones."""
    if by == AS_PUBLISHED or not reported:
        return list(train)
    relations = _relations([*train, *reported], root, by)
    own = _names(train, root)
    twins = relations.twins(own, _names(reported, root))
    kept = [file for file, name in zip(train, own, strict=True) if name not in twins]
    if not twins:
        return kept
    what = f"related to reported ones, such as {some(list(twins), 3)}"
    if 2 * len(kept) < len(train) and by != BY_CONTENT:
        log.warning(f"Most of the training images are {what}, so the score means little.")
        return list(train)
    if len(kept) >= 2:  # with fewer, all are trained on, and give no score
        log.warning(f"Not training on {len(twins)} images that are {what}.")
    return kept


def _relations(files: Sequence[File], root: Path, by: str) -> Relations:
    names = _names(files, root)
    groups = find_groups(None, root, names) if by == BY_CONTENT else None
    paths = {name: file.path for name, file in zip(names, files, strict=True)}
    return Relations(paths, groups, by == BY_CONTENT)


def _names(files: Sequence[File], root: Path) -> list[str]:
    return names_under(root, (file.path for file in files))
