"""Lets `init_model`, ``load_from`` and mmsegmentation's test script read a run's weights."""

from pathlib import Path
from typing import Any

from mmengine.runner import CheckpointLoader
from mmengine.runner.checkpoint import load_from_local

from qd4v_core.storage.tensor_files import is_ours
from qd4v_dense.pixels.task.store import config_in, read_segmenter


@CheckpointLoader.register_scheme(prefixes=r"(?!\w+://).*\.safetensors$")
def load_from_safetensors(filename: str, map_location: Any) -> dict[str, Any]:
    path = Path(filename).expanduser()
    if not (path.is_file() and is_ours(path)):
        return load_from_local(filename, map_location)
    stored = read_segmenter(path)
    dataset = config_in(stored, path)["dataset"]
    meta = {key: list(dataset[key]) for key in ("classes", "palette")}
    return {"state_dict": stored.tensors, "meta": {"dataset_meta": meta}}
