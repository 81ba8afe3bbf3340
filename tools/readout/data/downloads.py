"""Finds the parts of a published data set, wherever its archives were unpacked."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from qd4v_core.data.finding.files import is_hidden
from qd4v_core.errors import some
from qd4v_core.progress import log

_DEPTH = 4  # as of imagenet/ILSVRC/Data/CLS-LOC/train, from the folder above it
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".zip.001")

# An image, its labels, and its split.
Row = TypeVar("Row", bound=tuple[Any, ...])


def find(
    root: Path, *names: str, depth: int = _DEPTH, wanted: Callable[[Path], bool] = Path.exists
) -> Path | None:
    """The file or folder with one of these names that is nearest to `root`, or else beside it.

    Beside it, since most sets come as several archives, and `root` may be what one unpacked into.
    """
    places = [(root, "*/" * level) for level in range(depth + 1)] + [(root.resolve().parent, "")]
    for top, above in places:
        for name in names:
            paths = sorted(
                path
                for path in top.glob(above + name)
                if not any(map(is_hidden, path.relative_to(top).parts)) and wanted(path)
            )
            if len(paths) > 1:
                raise ValueError(f"it has both {paths[0]} and {paths[1]}, so pass a deeper folder")
            if paths:
                return _innermost(paths[0])
    return None


def locate(root: Path, *names: str, near: Path | None = None) -> Path:
    """As `find`, for a part that must be there. It is first looked for `near` another part."""
    found = (near and find(near.parent, *names)) or find(root, *names)
    if found is None:
        raise ValueError(f"it has no {names[0]}")
    return found


def _innermost(path: Path) -> Path:
    """An archive is often unpacked into a folder of its own name."""
    return _innermost(path / path.name) if (path / path.name).is_dir() else path


def archives_in(root: Path) -> list[Path]:
    paths = (path for pattern in ("*", "*/*") for path in sorted(root.glob(pattern)))
    return [x for x in paths if x.name.endswith(_ARCHIVES) and not is_hidden(x.name)]


def present(rows: Iterable[Row]) -> list[Row]:
    """Less those whose image is absent, as a few of MPII's are from its own archive.

    A split that lacks most of its images has not been unpacked, or is elsewhere, so it is refused.
    """
    listed: Sequence[Row] = list(rows)
    splits = {row[0].source: row[2] for row in listed}
    absent = {path: split for path, split in splits.items() if not path.is_file()}
    totals = Counter(splits.values())
    for split, count in Counter(absent.values()).items():
        if 2 * count > totals[split]:
            example = next(path for path, own in absent.items() if own == split)
            raise ValueError(f"{count} of {totals[split]} images are absent, such as {example}")
    if absent:
        log.warning(
            f"Skipped {len(absent)} of the {len(splits)} images that the annotations name, as "
            f"they are absent: {some([str(path) for path in absent], 3)}."
        )
    return [row for row in listed if row[0].source not in absent]
