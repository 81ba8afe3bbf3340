"""What the tests of segmentation share."""

import json

from qd4v_core.storage.tensor_files import encode_tensors
from qd4v_dense.pixels.task.store import load_segmenter, store
from qd4v_tools.scenes import CLASSES

# Points a CamVid config at the generated scenes.
SCENES = {
    "dataset.images": None,
    "dataset.masks": None,
    "dataset.classes": list(CLASSES),
    "dataset.palette": None,
}
# For the folder configs of SGD.
SMALL_CROPS = {
    "model.data_preprocessor.size": (64, 64),
    "train_dataloader.dataset.pipeline.3.crop_size": (64, 64),
}
WHOLE_SCENES = dict.fromkeys(SMALL_CROPS, (75, 100))


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def state_of(run):
    return load_segmenter(run).model.state_dict()


def save_segmenter(segmenter, run):
    """For a test that has changed a loaded one."""
    tensors, header, _ = store(segmenter)
    content = encode_tensors("segmenter", tensors, {**header, "record": segmenter.record})
    (run / "model.safetensors").write_bytes(content)
