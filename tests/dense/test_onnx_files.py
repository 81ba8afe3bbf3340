import numpy as np
import torch

from qd4v_dense.onnx_files import run_graph, trace_graph


def test_adaptive_pooling_is_exported_for_every_size():
    axes = {"x": {2: "height", 3: "width"}, "y": {}}
    pool = torch.nn.AdaptiveAvgPool2d((6, 2))
    graph = trace_graph(
        torch.nn.Sequential(pool),
        torch.rand(1, 2, 12, 12),
        axes,
        antialias_first=False,
        metadata={},
    )
    inputs = [torch.rand(1, 2, height, 40 - height) for height in range(1, 40)]
    for x, (found,) in zip(inputs, run_graph(graph, [x.numpy() for x in inputs]), strict=True):
        np.testing.assert_allclose(found, pool(x), atol=1e-6)
