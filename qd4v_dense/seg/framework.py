"""Imports mmsegmentation without the notices it prints, or says how to install it."""

import contextlib
import io
import warnings

from qd4v_core.errors import MissingFrameworkError

try:
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        import mmseg.datasets
        import mmseg.evaluation
        import mmseg.models  # noqa: F401
except ImportError as error:
    remedy = (
        "Run `pip uninstall -y opencv-python opencv-python-headless`, and then "
        "`pip install opencv-python-headless`, which needs no display's libraries."
        if any(name in str(error) for name in ("libGL", "libxcb", "libglib", "libgthread"))
        else 'In the checkout, run `make env`, or `pip install ".[seg]"`.'
    )
    raise MissingFrameworkError(f"mmsegmentation cannot be imported ({error}). {remedy}") from None
