"""The ``qd4v`` command. It imports only the script that is asked for."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from qd4v_core import __version__

COMMANDS = {
    "check": "say what a data set holds, and name all its problems",
    "pretrain": "branch a backbone into an ensemble whose members differ",
    "invariance": "measure and plot the invariances of a backbone or an ensemble",
    "convert": "foreign weights to an ensemble, or one member to a timm state dict",
    "train-seg": "fit a fused segmenter on images and masks",
    "train-det": "train a fused detector on images and boxes",
    "linear-eval": "fit a fused linear classifier or regressor on labelled images",
    "few-shot": "score few-shot episodes, or low-shot regression",
    "evaluate": "score a run again, or on other data",
    "predict": "write masks, boxes, a table or pre-labels for images or a video",
    "audit": "rank the images whose labels look wrong",
    "suggest": "choose the images to label first, or next",
    "compare": "make a table of methods by tasks from runs",
    "prune": "keep only a segmenter's or a detector's best branches",
    "distill": "teach one small network to predict as a fused segmenter does",
    "export": "write a run as an ONNX file, perhaps in int8",
    "cache": "say how much the feature cache holds, or empty it",
    "demo": "train the default segmenter, or a detector, on small generated scenes",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="qd4v",
        description="Segmenters, detectors and classifiers from a few labels, on frozen backbones.",
        epilog="`qd4v COMMAND --help` gives a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"qd4v {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(words[:1]).command
    return importlib.import_module("qd4v_tools." + command.replace("-", "_")).main(words[1:])


if __name__ == "__main__":
    sys.exit(main())
