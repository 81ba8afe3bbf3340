"""The default ``train-seg`` with each runtime that could run its frozen networks, side by side.

Each stands in for OpenVINO behind the same conversion and check, so its time to convert counts.
They are compared in float32, which all of them have, and beside the default's own precision.
"""

from __future__ import annotations

import argparse
import io
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from machine import describe_machine
from suite import SETS, lay_out, pairs_of
from torch import Tensor, nn
from turns import Command, seconds_of

from qd4v_core.models.accel.runtime import Program

_CONVERTING = "qd4v_core.models.accel.converting"


def _as_program(file: io.BytesIO) -> Program:
    return {"file": torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)}


def to_onnx(module: nn.Module, examples: Sequence[Sequence[Tensor]]) -> Program:
    (small,), (large,) = examples
    free = [axis for axis in range(small.dim()) if small.shape[axis] != large.shape[axis]]
    file: Any = io.BytesIO()
    torch.onnx.export(
        module, (small,), file, input_names=["x"], dynamic_axes={"x": free}, dynamo=False
    )
    return _as_program(file)


class InOnnxRuntime(nn.Module):
    """It has a session for each number of threads."""

    def __init__(self, program: Program, dtype: torch.dtype) -> None:
        super().__init__()
        self._graph = program["file"].numpy().tobytes()
        self._sessions: dict[int, Any] = {}

    def forward(self, x: Tensor) -> Tensor:
        import onnxruntime

        threads = torch.get_num_threads()
        if threads not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            options.add_session_config_entry("session.force_spinning_stop", "1")
            self._sessions[threads] = onnxruntime.InferenceSession(self._graph, options)
        found = self._sessions[threads].run(None, {"x": x.contiguous().numpy()})
        return torch.from_numpy(found[0])


def to_script(module: nn.Module, examples: Sequence[Sequence[Tensor]]) -> Program:
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, tuple(examples[0]), check_trace=False), file)
    return _as_program(file)


class Prepacked(nn.Module):
    """torch's frozen graph, with its weights in oneDNN's own layout."""

    def __init__(self, program: Program, dtype: torch.dtype) -> None:
        super().__init__()
        script = torch.jit.load(io.BytesIO(program["file"].numpy().tobytes()))
        # Not a child, since a frozen graph refuses what a parent asks of its children.
        self._run = torch.jit.optimize_for_inference(script).forward

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)


def replacing(convert: str, run: str) -> dict[str, str]:
    names = {"convert": convert, "Converted": run}
    return {f"{_CONVERTING}.{ours}": f"resolve('runtimes.{x}')" for ours, x in names.items()}


# For each, its value of QD4V_RUNTIME, and what it replaces.
CANDIDATES = {
    "torch": ("torch", {}),
    "torch, prepacked": ("openvino", replacing("to_script", "Prepacked")),
    "ONNX Runtime": ("openvino", replacing("to_onnx", "InOnnxRuntime")),
    "OpenVINO": ("openvino", {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th image")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        splits = {
            x: pairs_of(args.data, "camvid", x)[:: args.every] for x in ("train", "val", "test")
        }
        _, classes, ignored = SETS["camvid"]
        lay_out(splits, classes, data := Path(scratch, "data"))
        words = ["train-seg", "--data", data, "--ignore-index", ignored, "--work-dir"]
        commands = {"the default": Command([*words, Path(scratch, "default")])}
        for name, (runtime, replaced) in CANDIDATES.items():
            environment = {"QD4V_RUNTIME": runtime, "QD4V_PRECISION": "float32"}
            commands[name] = Command([*words, Path(scratch, name)], environment, replaced)
        times = dict(zip(commands, seconds_of(list(commands.values())), strict=True))
    seconds = {name: round(x, 1) for name, x in times.items()}
    ratios = {name: round(x / times["torch"], 2) for name, x in times.items()}
    print(
        json.dumps({"machine": describe_machine(), "seconds": seconds, "ratios": ratios}, indent=2)
    )


if __name__ == "__main__":
    main()
