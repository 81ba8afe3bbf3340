"""How each training command would divide a data set, found by running that command's own reader.

Pre-training keeps to these, so that it never learns from an image that another command reports on.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qd4v_core.data.finding.tree import Tree, unwrap
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.labels.unread import foreign_labels
from qd4v_core.data.roles import Splitter
from qd4v_core.data.selection import Division
from qd4v_core.data.split_records import BY_CONTENT
from qd4v_core.errors import InputError, NoLabelsError, apart
from qd4v_core.progress import log, quietly
from qd4v_core.reporting.reports import CARVED
from qd4v_dense.data.boxes.layouts import FORMATS, OUTLINED, TAGGED, read_annotations
from qd4v_dense.data.masks.layouts import Layout
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.data.tables import find_tables, read_rows
from qd4v_tools.readout.settings import Settings


def find_divisions(tree: Tree, seed: int, by: str = BY_CONTENT) -> list[Division]:
    """With those commands' default settings, but no folds: they make none after pre-training.

    Mistakes in the labels are theirs to report.
    """
    found: list[Division] = []
    splitter = Splitter[Any](tree.root, seed=seed, by=by)
    for read in (_of_masks, _of_boxes, _of_readout):
        if read is _of_readout and found and not tree.in_format("table", "keypoints", *TAGGED):
            break
        try:
            with quietly(), apart() as problems:
                if (division := read(tree, splitter)) is not None:
                    found.append(division)
                problems.clear()
        except NoLabelsError:
            pass
        except InputError as error:
            if read is not _of_readout or tree.in_format("table", "keypoints"):
                log.warning(f"Any splits that the labels give are not known here: {error}")
    if not found and (foreign := foreign_labels(tree)):
        log.warning(f"{foreign} Any splits that it gives are not known here.")
    return found


def _of_masks(tree: Tree, splitter: Splitter[Any]) -> Division | None:
    if not tree.sides.masks:
        return None
    found = Layout(str(tree.root), layout="masks").read(tree)
    return _of_items("train-seg", found.splits, splitter)


def _of_boxes(tree: Tree, splitter: Splitter[Any]) -> Division | None:
    if (data := read_annotations(tree, tree.root, FORMATS, SPLITS, parse=False)) is None:
        return None
    command = "train-det or train-seg" if data.layout in OUTLINED else "train-det"
    return _of_items(command, data.splits, splitter)


def _of_items(
    command: str, found: Mapping[str, Sequence[Any]], splitter: Splitter[Any]
) -> Division:
    splits = {item.image: split for split, items in found.items() for item in items}
    with suppress(InputError):  # too few to train on
        parts = splitter.divide(found)
        return _division(command, splits, [x.image for x in parts.report], parts.report_split)
    return Division(command, splits, [], "")


def _of_readout(tree: Tree, splitter: Splitter[Any]) -> Division | None:
    has_files = bool(tree.in_format("table", "keypoints", "leeds", *TAGGED))
    if not has_files and len({x.place.split for x in tree.images()} - {None}) > 1:
        return None  # the folders say all, and there may be millions of images
    try:
        data = Source(tree.root).read(tree=tree)
    except InputError:
        # Which columns are predicted may need a setting, and does not change the splits.
        if not (tables := find_tables(tree, unwrap(tree.root))):
            raise
        rows = read_rows(tree, tables).rows
        data = Data.of_numbers(["any"], ((row.image, 0, row.split) for row in rows))
    if data.kind == "classes" and len(data.names) < 2:
        return None
    paths = [Path(str(image.source)) for image in data.images]
    splits = dict(zip(paths, data.splits, strict=True))
    with suppress(InputError):
        roles = data.parts(tree.root, Settings(seed=splitter.seed, split_by=splitter.by, folds=0))
        return _division(
            "linear-eval", splits, [paths[x] for x in roles.report], roles.report_split
        )
    return Division("linear-eval", splits, [], "")


def _division(
    command: str, splits: Mapping[Path, str], reported: Sequence[Path], report_split: str
) -> Division:
    """A command that carves what it reports on has no use for the data's own splits."""
    if report_split == CARVED:
        splits = dict.fromkeys(splits, "train")
    return Division(command, splits, reported, report_split)
