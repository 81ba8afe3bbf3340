"""Runs a graph in ONNX Runtime, and writes and opens an exported file with its metadata."""

import importlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from qd4v_core import __version__
from qd4v_core.errors import InputError, MissingFrameworkError
from qd4v_core.storage.upgrades import upgraded_export

FORMAT = 2
INPUT = "picture"
Outputs = Mapping[str, np.ndarray]  # by their names in the graph

_KEY = "qd4v"


def require_packages(*names: str) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise MissingFrameworkError(
                f"{name} cannot be imported ({error}). In the checkout, run `make env`, or "
                '`pip install ".[export]"`.'
            ) from None


def open_session(content: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch runs in turn
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def run_session(session: Any, value: np.ndarray) -> Outputs:
    found = session.run(None, {session.get_inputs()[0].name: value})
    return {output.name: x for output, x in zip(session.get_outputs(), found, strict=True)}


def with_metadata(graph: bytes, kind: str, metadata: Mapping[str, object]) -> bytes:
    """Protobuf merges messages that follow one another, so the `graph` stays as it is, at the start
    of the file, where its checksum can be verified.
    """
    import onnx

    header = {"format": FORMAT, "written_by": __version__, "kind": kind}
    header.update(graph_bytes=len(graph), crc32=zlib.crc32(graph))
    texts = {key: json.dumps(value) for key, value in {_KEY: header, **metadata}.items()}
    appended = onnx.ModelProto()
    onnx.helper.set_model_props(appended, texts)
    return graph + appended.SerializeToString()


class ExportedFile:
    """A file of ``qd4v export``, which gives an image's outputs when it is called."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(
                f"{path} cannot be read: {error.strerror}. Pass a file that `qd4v export` wrote."
            ) from None
        require_packages("onnxruntime")
        try:
            self._session = open_session(content)
        except Exception as error:  # its exceptions share no other base
            raise InputError(
                f"{path} is cut off, damaged or not an ONNX file that this onnxruntime reads "
                f"({str(error)[:200]}). Copy or export it again."
            ) from None
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]
        self.metadata = self._read_metadata(content)
        self.kind: str = self.metadata[_KEY]["kind"]

    def _read_metadata(self, content: bytes) -> dict[str, Any]:
        texts = self._session.get_modelmeta().custom_metadata_map
        if _KEY not in texts:
            raise InputError(
                f"{self.path} was not written by qd4v, so its outputs have no known meaning. Pass "
                "a file of `qd4v export`, or a run."
            )
        try:
            header = json.loads(texts[_KEY])
            if header["format"] > FORMAT:
                raise InputError(
                    f"{self.path} has format {header['format']}, and this qd4v reads up to "
                    f"{FORMAT}. Upgrade qd4v."
                )
            graph = memoryview(content)[: header.get("graph_bytes")]
            if "crc32" in header and zlib.crc32(graph) != header["crc32"]:
                raise self.damaged("it does not match its checksum")
            metadata = upgraded_export({key: _decoded(x) for key, x in texts.items()}, self.outputs)
            metadata[_KEY]["kind"] = str(metadata[_KEY]["kind"])
        except (ValueError, LookupError, TypeError):
            raise self.damaged("its metadata cannot be read") from None
        return metadata

    def damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} is damaged, or another program has changed it: {cause}. Copy or export "
            "it again."
        )

    def __call__(self, image: Image.Image) -> Outputs:
        try:
            return run_session(self._session, np.asarray(image)[None])
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot run {self.path} on an image of {image.width}x{image.height} "
                f"({str(error)[:300]}). Predict it with the run that was exported."
            ) from None


def _decoded(text: str) -> Any:
    """Another program may have added keys of its own, which need not be JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text
