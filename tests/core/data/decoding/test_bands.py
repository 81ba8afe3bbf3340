import pytest

from qd4v_core.data.decoding.bands import require_bands
from qd4v_core.errors import InputError


@pytest.mark.parametrize("value", ["432", (1, 2), (0, 1, 2), (1, 2, 3.0), (True, 2, 3), 4])
def test_bands_are_three_numbers_counted_from_one(value):
    for valid in (None, [4, 3, 2], (1, 1, 1)):
        require_bands("bands", valid)
    with pytest.raises(InputError, match="counted from 1"):
        require_bands("bands", value)
