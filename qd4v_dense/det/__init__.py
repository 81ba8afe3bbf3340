"""The Detectron2 plugin. Importing this package registers its parts."""

from qd4v_dense.det import framework  # noqa: F401

# isort: split
from qd4v_dense.det import box_heads  # noqa: F401
from qd4v_dense.det.backbone import QDBackbone
from qd4v_dense.det.config import add_qd4v_config
from qd4v_dense.det.rcnn import QDRCNN

__all__ = ["QDRCNN", "QDBackbone", "add_qd4v_config"]
