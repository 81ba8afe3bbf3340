"""The mmsegmentation plugin. Importing this package registers its parts."""

from qd4v_dense.seg import framework  # noqa: F401

# isort: split
from qd4v_dense.seg import (  # noqa: F401
    backbone,
    dataset,
    head,
    hooks,
    loop,
    metric,
    segmentor,
    store,
    transforms,
    tta,
)
