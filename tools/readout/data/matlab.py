"""Reads MATLAB's ``.mat`` files, in which many published sets keep their labels."""

import faulthandler
import multiprocessing
import sys
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from scipy.io import loadmat

from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.work.shrinking import raise_if_out_of_memory


def read_mat(path: Path, name: str) -> Any:
    """In a process of its own, since a damaged file can crash SciPy's reader."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    try:
        with ProcessPoolExecutor(1, context, faulthandler.disable) as pool:
            return pool.submit(loadmat, str(path), simplify_cells=True).result()[name]
    except Exception as error:  # it fails in many ways
        raise_if_out_of_memory(error, path)
        cause = "the file is damaged" if isinstance(error, BrokenProcessPool) else repr(error)
        raise InputError(f"{path} has no readable '{name}' ({cause}). Copy it again.") from None
