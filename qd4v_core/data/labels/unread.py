"""The one place where label files that nobody read are named, and foreign formats are refused."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from qd4v_core.data.finding.sides import is_preview
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.labels.formats import FORMATS, Format
from qd4v_core.errors import NoLabelsError
from qd4v_core.progress import log

_MASKS = Format("masks", commands="train-seg")
_DERIVED = Format("images that look like depth maps or further masks")
_MOST_NAMES = 5


def name_unread(tree: Tree, read: Iterable[Path], masks: bool = True) -> None:
    """Warns of all that looks like labels and is not in `read`. Every reader ends with this.

    Without `masks`, the reader has taken what might be masks for images.
    """
    for own, paths in _unread(tree, set(read), masks).items():
        log.warning(f"Not read: {_describe(tree, own, paths)}", extra={"unread": paths})


def no_labels(tree: Tree, cause: str) -> NoLabelsError:
    """For a reader that found nothing of its own: `cause`, and the label files that are there."""
    if foreign := foreign_labels(tree):
        return foreign
    others = (_describe(tree, own, paths) for own, paths in _unread(tree, set(), False).items())
    return NoLabelsError("\n".join([cause, *(f"It does hold {other}" for other in others)]))


def foreign_labels(tree: Tree) -> NoLabelsError | None:
    """The refusal, if there are labels in a format known by name, and none that are read."""
    found = _unread(tree, set(), False)
    if any(own.commands and own.title != FORMATS["table"].title for own in found):
        return None
    foreign = [_describe(tree, own, paths) for own, paths in found.items() if own.remedy]
    return NoLabelsError("\n".join(f"{tree.root} holds {x}" for x in foreign)) if foreign else None


def refuse_format(path: Path, key: str | None) -> NoLabelsError:
    """For one file that the user named, and that the command at hand does not read."""
    if key is None or key in ("voc", "yolo", "labelme"):
        return NoLabelsError(f"{path} is one file, and not a data set's labels. Pass its folder.")
    return NoLabelsError(f"{path} is {FORMATS[key].title}. {_advice(FORMATS[key])}")


def _unread(tree: Tree, read: set[Path], masks: bool) -> dict[Format, list[Path]]:
    # Formats that differ only in their signs are one to the user.
    kinds = {key: own._replace(signs=()) for key, own in FORMATS.items()}
    files = [(file.path, kinds[key]) for file, key in tree.label_files.items()]
    files += [
        (file.path, _DERIVED) for file in tree.sides.derived if not is_preview(tree.root, file.path)
    ]
    files += [(file.path, _MASKS) for file in tree.sides.masks if masks]
    found = defaultdict(list)
    for path, own in files:
        if path not in read:
            found[own].append(path)
    return found


def _describe(tree: Tree, own: Format, paths: list[Path]) -> str:
    """A few files are all named. Of many, the first in each of a few folders is."""
    shown = paths
    if len(paths) > _MOST_NAMES:
        first_in = {path.parent: path for path in reversed(paths)}
        shown = list(reversed(first_in.values()))[:_MOST_NAMES]
    names = ", ".join(path.relative_to(tree.root).as_posix() for path in shown)
    count = f"{len(paths):,} files, such as " if len(paths) > len(shown) else ""
    return f"{own.title} ({count}{names}). {_advice(own)}".strip()


def _advice(own: Format) -> str:
    if own.remedy:
        return f"That format is not read: {own.remedy}."
    if own.commands:
        return f"That form can be read by {own.commands}."
    if own is _DERIVED:
        return "If they are the masks, name them with --masks."
    return "If they are labels, export them as PNG masks, COCO's JSON or a CSV file."
