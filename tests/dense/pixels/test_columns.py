import pytest
import torch
from samples import levels_of

from qd4v_dense.pixels.columns import Columns, as_one
from qd4v_dense.pixels.fusion import JOINT_METHODS, Fuser, Fusion

CHANNELS = (2, 3, 4, 5)


@pytest.mark.parametrize("baseline", [True, False])
@pytest.mark.parametrize("shared", [1, 3])
@pytest.mark.parametrize("method", JOINT_METHODS)
def test_each_heads_columns_are_the_maps_that_it_will_be_given(method, shared, baseline):
    fuser = Fuser(Fusion(method, baseline=baseline), ["member 0", "member 1", "baseline"], 2)
    trunk = [torch.randn(1, width, 2, 2) for width in CHANNELS[:shared]]
    pyramids = {
        i: trunk + [torch.randn(1, width, 2, 2) for width in CHANNELS[shared:]] for i in range(3)
    }
    levels = levels_of(CHANNELS, shared, 3)
    columns = Columns(levels, (0, 2, 3), fuser)
    cell = torch.cat(columns.select(pyramids), dim=1)
    assert cell.shape[1] == columns.width

    joined = fuser.join(pyramids, levels)
    assert [x.shape[1] for x in joined] == [x.channels for x in fuser.joint_levels(levels)]
    for head, maps in zip(columns.heads, [*pyramids.values(), joined], strict=True):
        read = [torch.stack([cell[:, part] for part in level]).mean(dim=0) for level in head]
        torch.testing.assert_close(read, [maps[0], maps[2], maps[3]])


def test_only_single_slices_that_touch_are_read_as_one():
    a, b, c = slice(2, 4), slice(4, 7), slice(7, 9)
    assert as_one([[a], [b], [c]]) == slice(2, 9)
    assert as_one([[a], [c]]) is None
    assert as_one([[a], [b, c]]) is None
