"""What the commands do with a segmenter."""

import qd4v_dense.seg  # noqa: F401
