"""Imports Detectron2 without the notices it prints, or says how to install it."""

import logging
import warnings

from qd4v_core.errors import MissingFrameworkError

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import detectron2.engine
        import detectron2.modeling  # noqa: F401
        import torch

        # torch warns of the way in which the anchors call this, but only the first time.
        torch.meshgrid(torch.zeros(1), torch.zeros(1))
except ImportError as error:
    raise MissingFrameworkError(
        f"Detectron2 cannot be imported ({error}). In the checkout, run `make env`, or install "
        "detectron2 from conda-forge."
    ) from None

# iopath 0.1.9 trips over its own usage counter, which sends nothing, and prints the traceback.
logging.getLogger("iopath.common.file_io").addFilter(
    lambda record: "telemetry" not in record.getMessage()
)
