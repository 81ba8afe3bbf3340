"""Leaves out the blank masks that a labelling tool exports for images that nobody has labelled."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.pairing import Paired
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.empty_images import without_unlabelled
from qd4v_dense.data.boxes.records import Labelled
from qd4v_dense.data.masks.files import read_mask

_CVATS_LIST = r"label_?map\.txt|label_colors\.txt"


def without_unlabelled_masks(
    splits: Mapping[str, Sequence[Paired]], tree: Tree, setting: str
) -> dict[str, list[Paired]]:
    """By the rule for shapes. `setting` is ``dataset.empty_images``.

    Only CVAT's exports are doubted. In other sets of masks, most images may well be negatives.
    """
    if setting == "background" or (setting == "auto" and not tree.named(_CVATS_LIST)):
        return {name: list(pairs) for name, pairs in splits.items()}
    items = {name: list(map(_as_item, pairs)) for name, pairs in splits.items()}
    kept = without_unlabelled(items, setting)
    return {name: [Paired(x.image, x.source) for x in own] for name, own in kept.items()}


def _as_item(pair: Paired) -> Labelled:
    assert pair.labels is not None
    with suppress(InputError, OSError):  # which is reported when the masks are checked
        if _is_blank(pair.labels, pair.image, pair.labels.stat().st_mtime_ns):
            return Labelled(pair.image, pair.labels, None, [])
    return Labelled(pair.image, pair.labels, None, [], unused=["mask"])


@lru_cache(maxsize=100_000)
def _is_blank(mask: Path, image: Path, modified: int) -> bool:
    """A run lists its data several times, and decodes each mask for this once."""
    return not read_mask(mask, image, "auto").codes.any()
