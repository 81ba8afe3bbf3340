"""Lists the images and masks of data sets that are registered with mmsegmentation.

Only the list and the classes are theirs. The files are then checked and read as any others.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from qd4v_core.data.finding.tree import Tree
from qd4v_core.errors import InputError, did_you_mean
from qd4v_core.progress import log
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.data.masks.layouts import Found, Layout, Pair


def read_registered(layout: Layout) -> Found:
    splits = {
        split: [pair for section in sections for pair in _pairs(_build(section))]
        for split, sections in layout.registered.items()
        if split in layout.splits
    }
    log.info(f"Reading the registered data set {layout.registered['train'][0]['type']}.")
    return Found(layout, Tree(splits["train"][0].mask.parent), splits, None)


def labels_of(sections: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For a config's ``dataset`` section: what ``LoadAnnotations`` makes of each mask value."""
    first, *others = (_build(section) for section in sections)
    if not (names := list(first.metainfo.get("classes") or ())):
        return {}
    keys = ("classes", "label_map", "reduce_zero_label")
    if any(own.metainfo.get(key) != first.metainfo.get(key) for own in others for key in keys):
        raise InputError(
            "The data loaders' data sets differ in their classes or in reduce_zero_label. "
            "Give all of them the same."
        )
    positions = first.label_map or {value: value for value in range(len(names))}
    shift, void = int(first.reduce_zero_label), {IGNORE, first.ignore_index}
    kept = {
        position: value + shift for value, position in positions.items() if position not in void
    }
    ignored = {*range(len(positions) + shift), *void} - {*kept.values()}
    return {
        "classes": [names[position] for position in sorted(kept)],
        "palette": [list(first.metainfo["palette"][position]) for position in sorted(kept)],
        "mask_values": [kept[position] for position in sorted(kept)],
        "ignore_index": sorted(ignored),
    }


def _build(section: Mapping[str, Any]) -> Any:
    name, arguments = section.get("type"), {k: x for k, x in section.items() if k != "type"}
    # Looked up by name alone, since a stored run's config must not import or call anything else.
    if (kind := DATASETS.module_dict.get(name) if isinstance(name, str) else None) is None:
        raise InputError(
            f"No data set {name!r} is registered with mmsegmentation."
            f"{did_you_mean(str(name), DATASETS.module_dict)} Pass the module that registers it as "
            "--import, or a folder as --data."
        )
    if not issubclass(kind, BaseSegDataset):
        raise InputError(f"The data set {name} is no BaseSegDataset. Derive it from that.")
    try:
        return kind(**{**arguments, "serialize_data": False, "backend_args": None})
    except Exception as error:  # the user's own class
        raise InputError(
            f"The data set {name} under {section['data_root']} cannot be listed: {error!r}. "
            "Check its data_root and data_prefix."
        ) from None


def _pairs(dataset: Any) -> list[Pair]:
    items, name = [dataset.get_data_info(i) for i in range(len(dataset))], type(dataset).__name__
    if not items or not all("seg_map_path" in item for item in items):
        raise InputError(
            f"The data set {name} under {dataset.data_root} lists no images with masks. Check its "
            "data_prefix and img_suffix."
        )
    return [Pair(Path(item["img_path"]), Path(item["seg_map_path"])) for item in items]
