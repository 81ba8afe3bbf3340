"""Keeps the config that is stored with a segmenter's weights from running code.

mmengine imports and calls whatever a ``type`` spells, such as ``os.system``, and some of its parts
unpickle a file that a setting names. So a stored config may hold only registered types, numbers
and plain words.
"""

import re
from collections.abc import Mapping
from typing import Any

from qd4v_core.errors import InputError
from qd4v_dense.data.masks.data import SETTINGS
from qd4v_dense.pixels.decoders import HEADS
from qd4v_dense.pixels.task.plugin import STEPS, plugin

SECTIONS = ("model", "dataset", "test_dataloader", "test_evaluator", "tta_pipeline")
OWN_TYPES = {
    "model": "QDSegmentor",
    "model.backbone": "QDBackbone",
    "test_evaluator": "QDMetric",
    "test_dataloader.dataset": "QDSegDataset",
}
# These are known to be registered, so a run that names no other needs no framework.
_MODELS = ("QDSegmentor", "QDBackbone", *HEADS)
_LOADING = (
    "QDMetric",
    "QDSegDataset",
    "DefaultSampler",
    "TestTimeAug",
    "Resize",
    "RandomFlip",
    *STEPS,
)
_ONLY_FOR_TRAINING = ("init_cfg", "pretrained", "loss_decode", "sampler", "source")
_LOADS_WEIGHTS = re.compile("pretrained|init_cfg")
# Stochastic depth is called "drop path".
_NAMES_A_FILE = re.compile(
    "checkpoint|source|(?<!drop)(?<!drop_)path|(?<!pro)file|dir$|url|backend_"
)
_PLAIN = re.compile(r"[\w +-]*")


def for_inference(model: Any) -> Any:
    if isinstance(model, Mapping):
        kept = {k: for_inference(x) for k, x in model.items() if k not in _ONLY_FOR_TRAINING}
        # A backbone's `detail` may name a file, whose weights the run now has.
        return {**kept, "detail": True} if isinstance(kept.get("detail"), str) else kept
    return type(model)(map(for_inference, model)) if isinstance(model, list | tuple) else model


def vet(config: Mapping[str, Any], where: object) -> None:
    """`config` has the `SECTIONS`."""
    for section, kind in OWN_TYPES.items():
        found: Any = config
        for part in section.split("."):
            found = found[part]
        if found["type"] != kind:
            raise InputError(f"{where}: {section}.type must be '{kind}'.")
    for section in SECTIONS:
        _vet(config[section], section, where)


def _is_registered(kind: object, in_model: bool) -> bool:
    if not isinstance(kind, str):
        return False
    return kind in (_MODELS if in_model else _LOADING) or plugin().is_registered(kind, in_model)


def _vet(value: Any, key: str, where: object) -> None:
    parent, _, name = key.rpartition(".")
    of_the_data = parent in ("dataset", "test_dataloader.dataset") and name in SETTINGS
    if of_the_data or key == "model.backbone.spec":  # read by QD4V alone
        return
    if name == "type" and not _is_registered(value, key.startswith("model.")):
        raise InputError(
            f"{where} has a part that is not registered: {value!r}, as {key}. If it is your own, "
            "import its module in Python, and then call this command's function."
        )
    if _could_name_a_file(name, value):
        raise InputError(
            f"{where}: {key} is {value!r:.80}, which could name a file. A run must predict from "
            "its weights alone, so take that setting out and train again."
        )
    if isinstance(value, Mapping):
        for inner, item in value.items():
            if not _PLAIN.fullmatch(str(inner)):
                raise InputError(f"{where}: {key} has the key {inner!r:.80}. Correct it.")
            _vet(item, f"{key}.{inner}", where)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _vet(item, f"{key}.{index}", where)


def _could_name_a_file(name: str, value: Any) -> bool:
    """A number or a switch names none, whatever its setting is called."""
    if name == "_scope_":  # mmengine imports the package of that name
        return value not in (None, "mmseg", "mmengine")
    if isinstance(value, str) and not _PLAIN.fullmatch(value):
        return True
    if _LOADS_WEIGHTS.search(name):
        return bool(value)
    return bool(_NAMES_A_FILE.search(name)) and _holds_text(value)


def _holds_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_text, value))
    return isinstance(value, str) and bool(value)
