"""The mmsegmentation plugin. Importing this package registers its parts."""

from qd4v_dense.seg import framework  # noqa: F401

# isort: split
from qd4v_dense.seg import backbone, decoders, hooks, metric, segmentor, tta, weights  # noqa: F401
from qd4v_dense.seg.data import dataset, transforms  # noqa: F401
