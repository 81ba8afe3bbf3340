"""Names the groups of images that must stay on one side: a video's frames, or a patient's scans."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from qd4v_core.data.decoding.texts import read_text
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.places import File, Place
from qd4v_core.data.labels.formats import SHEETS
from qd4v_core.data.labels.tables import read_table
from qd4v_core.errors import InputError, raise_problems

BY_FOLDER = "folder"
_TABLES = (".csv", ".tsv", *SHEETS)
_TABLE = re.compile(r"groups(_\d+)?\.csv")
_SECONDS = "seconds"  # a table with this column lists videos


@dataclass(frozen=True)
class Groups:
    """`of` has the group of each image that has one, by its path under the data folder.

    The groups in `videos` may be cut into stretches.
    """

    of: dict[str, str] = field(default_factory=dict)
    videos: set[str] = field(default_factory=set)


def as_stored(setting: Path | str | None) -> str | None:
    """So that a run finds its table from any folder."""
    if setting is None or not str(setting).lower().endswith(_TABLES):
        return None if setting is None else str(setting)
    return str(Path(setting).expanduser().resolve())


def find_groups(setting: str | None, root: Path, names: Sequence[str]) -> Groups:
    """With no `setting`, from the tables in `root` and its subfolders."""
    if not setting:
        return _from_tables_in(root, names)
    if setting == BY_FOLDER:
        return Groups({name: str(PurePosixPath(name).parent) for name in names})
    if setting.lower().endswith(_TABLES):
        if not Path(setting).is_file():
            raise InputError(
                f"{setting} does not exist. Pass a CSV file of images and their groups."
            )
        return _from_table(Path(setting), root, {root / name: name for name in names})
    try:
        matches = {name: re.search(setting, name) for name in names}
    except re.error as error:
        raise InputError(f"--groups {setting} is no regular expression: {error}.") from None
    found = {name: x[1 if x.re.groups else 0] or "" for name, x in matches.items() if x}
    if names and not found:
        raise InputError(
            f"--groups {setting} matches no image's path, such as {names[0]}. Pass a regular "
            f"expression that finds the group's name in it, a CSV file, or '{BY_FOLDER}'."
        )
    return Groups(found)


def _from_tables_in(root: Path, names: Sequence[str]) -> Groups:
    """Each table is for the images under its own folder, and the nearest one counts."""
    by_folder = defaultdict(list)
    for name in names:
        by_folder[name.rpartition("/")[0]].append(name)
    under: dict[Path, list[str]] = defaultdict(list)
    for folder, own in by_folder.items():
        for above in (Path(folder), *Path(folder).parents):
            if ".." not in above.parts:
                under[root / above] += own
    groups = Groups()
    for home in sorted(under):
        for path in sorted(x for x in home.glob("groups*.csv") if _TABLE.fullmatch(x.name)):
            named = {root / name: name for name in under[home]}
            # None of a video's frames may have been labelled yet, or all may have been deleted.
            text = read_text(path)
            if _SECONDS in text and not any(file.stem in text for file in named):
                continue
            found = _from_table(path, home, named)
            groups.of.update(found.of)
            groups.videos.update(found.videos)
    return groups


def _from_table(path: Path, root: Path, named: Mapping[Path, str]) -> Groups:
    """`named` has the images' files under `root`, with their names."""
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
    return Groups(found, set(found.values()) if _SECONDS in header else set())
