import pytest
import torch

import qd4v_dense.seg  # noqa: F401

# isort: split
from mmengine.config import Config
from mmengine.runner import Runner

from qd4v_dense.seg.store import load_segmenter


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stock runner would choose the GPU")
def test_a_runs_config_gives_the_same_heads_in_mmengines_own_runner(seg_run, tmp_path):
    cfg = Config.fromfile(str(seg_run / "config.py"))
    cfg.work_dir = str(tmp_path)
    found = Runner.from_cfg(cfg).train().decode_head.state_dict()
    torch.testing.assert_close(found, load_segmenter(seg_run).model.decode_head.state_dict())
