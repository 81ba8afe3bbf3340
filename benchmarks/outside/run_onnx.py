"""Runs an ONNX file on a folder of images with only ONNX Runtime, NumPy and Pillow."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1])
    names = [x.name for x in session.get_outputs() if x.name != "probabilities"]
    for path in Path(sys.argv[2]).glob("*.png"):
        found = session.run(names, {"picture": np.asarray(Image.open(path))[None]})
        np.savez_compressed(path.with_suffix(".npz"), **dict(zip(names, found, strict=True)))
