"""What a run remembers of the data that it was trained on, so that pre-labels fit into it."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qd4v_core.storage.tensor_files import open_safetensors

CLASS_NUMBERS = "class_numbers"  # a key of a run's record


class Origin(NamedTuple):
    """`numbering` has the names of the classes by the numbers that YOLO's files gave them."""

    root: Path | None = None
    numbering: Mapping[int, str] = {}


def class_numbers(items: Iterable[object]) -> dict[str, str]:
    """For a run's record: the numbering that most of these labelled images have, if any."""
    numberings = (getattr(item, "numbering", None) for item in items)
    counts = Counter(tuple(own.items()) for own in numberings if own)
    return {str(number): name for own, _ in counts.most_common(1) for number, name in own}


def origin_of(model: Path) -> Origin:
    """Of a model's file that has been loaded, and so is known to be whole."""
    with open_safetensors(model) as file:
        header: dict[str, Any] = json.loads(file.metadata()["qd4v"])
    config, numbers = header.get("config") or {}, header.get("record", {}).get(CLASS_NUMBERS) or {}
    root = config.get("QD4V.DATA.ROOT") or (config.get("dataset") or {}).get("root")
    numbering = {int(number): name for number, name in numbers.items()}
    return Origin(Path(root) if root else None, numbering)
