"""Names the groups of images that must stay on one side: a video's frames, or a patient's scans."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from qd4v_pretrain.core.errors import InputError, raise_problems
from qd4v_pretrain.data.finding.finder import Finder
from qd4v_pretrain.data.finding.places import File, Place
from qd4v_pretrain.data.finding.words import GROUPS_FILE
from qd4v_pretrain.data.labels.formats import SHEETS
from qd4v_pretrain.data.labels.tables import read_table

BY_FOLDER = "folder"
_TABLES = (".csv", ".tsv", *SHEETS)


def as_stored(setting: Path | str | None) -> str | None:
    """So that a run finds its table from any folder."""
    if setting is None or not str(setting).lower().endswith(_TABLES):
        return None if setting is None else str(setting)
    return str(Path(setting).expanduser().resolve())


def find_groups(setting: str | None, root: Path, names: Sequence[str]) -> dict[str, str]:
    """For images by their paths under `root`. One that is in no group is left out."""
    if not setting:
        table = root / GROUPS_FILE
        return _from_table(table, root, names) if table.is_file() else {}
    if setting == BY_FOLDER:
        return {name: str(PurePosixPath(name).parent) for name in names}
    if setting.lower().endswith(_TABLES):
        return _from_table(Path(setting), root, names)
    try:
        matches = {name: re.search(setting, name) for name in names}
    except re.error as error:
        raise InputError(f"--groups {setting} is no regular expression: {error}.") from None
    found = {name: x[min(1, x.re.groups)] or "" for name, x in matches.items() if x}
    if names and not found:
        raise InputError(
            f"--groups {setting} matches no image's path, such as {names[0]}. Pass a regular "
            f"expression that finds the group's name in it, a CSV file, or '{BY_FOLDER}'."
        )
    return found


def _from_table(path: Path, root: Path, names: Sequence[str]) -> dict[str, str]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Pass a CSV file of images and their groups.")
    named = {root / name: name for name in names}
    finder = Finder(root, (File(file, Place(root)) for file in named))
    header, rows, key, _ = read_table(path, finder)
    others = [index for index, title in enumerate(header) if title and index != key]
    columns = [index for index in others if header[index].lower() == "group"] or others
    if len(columns) != 1:
        raise InputError(f"{path} has no column of groups. Give one the title 'group'.")
    found: dict[str, str] = {}
    problems = []
    for name, group in ((row[key], row[columns[0]]) for row in rows):
        # A row may well name an image that has not been labelled yet.
        image = finder(name) if group and finder.knows(name) else None
        if image is not None and found.setdefault(named[image], group) != group:
            problems.append(f"{name}: in {found[named[image]]} and again in {group}")
    problems += [x for x in finder.problems if "could be" in x]
    raise_problems(f"{path} does not give each image one group. Correct it:", problems)
    return found
