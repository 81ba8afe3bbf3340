import pytest
import torch

from qd4v_dense.columns import Columns
from qd4v_dense.fusion import JOINT_METHODS, Fuser, Fusion

CHANNELS = (2, 3, 4, 5)


@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.parametrize("shared", [1, 3])
@pytest.mark.parametrize("method", JOINT_METHODS)
def test_each_heads_columns_are_the_maps_that_it_will_be_given(method, shared, baseline):
    fuser = Fuser(Fusion(method, baseline=baseline), ["member 0", "member 1", "baseline"], 2)
    trunk = [torch.randn(1, width) for width in CHANNELS[:shared]]
    pyramids = {i: trunk + [torch.randn(1, width) for width in CHANNELS[shared:]] for i in range(3)}
    columns = Columns(CHANNELS, (0, 2, 3), shared, fuser)
    cell = torch.cat(columns.select(pyramids), dim=1)
    assert cell.shape[1] == columns.width

    joined = fuser.join(pyramids, shared)
    assert [x.shape[1] for x in joined] == fuser.joint_channels(CHANNELS, shared)
    for head, maps in zip(columns.heads, [*pyramids.values(), joined], strict=True):
        read = [torch.stack([cell[:, part] for part in level]).mean(dim=0) for level in head]
        torch.testing.assert_close(read, [maps[0], maps[2], maps[3]])
