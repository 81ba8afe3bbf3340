import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.errors import InputError
from qd4v_core.prediction.journal import Journal

FORMAT_1 = (
    b'{"format": 1, "identity": {"--tile": "None"}}\n'
    b'{"name": "a.jpg", "entry": [1], "remarks": [], "stamp": "10-20"}\n'
    b'{"name": "b.jpg", "entry": [2], "remarks": [], "stamp": "30-40"}\n'
)


def recalled(folder, content, resume=False, tile="None"):
    journal = Journal(folder, folder, None, {"--tile": tile})
    journal.path.write_bytes(content)
    journal.recall(resume)
    return journal


@given(st.integers(0, len(FORMAT_1)))
def test_wherever_it_is_cut_it_keeps_its_whole_lines_and_goes_on(tmp_path_factory, length):
    with recalled(tmp_path_factory.mktemp("out"), FORMAT_1[:length]) as journal:
        journal.add({"name": "c.jpg", "entry": [3], "stamp": ""})
        kept = [[1], [2]][: max(0, FORMAT_1[:length].count(b"\n") - 1)]
        assert [journal[name]["entry"] for name in journal.stamps] == [*kept, [3]]
    assert len(list(map(json.loads, journal.path.read_bytes().splitlines()))) == len(kept) + 2


def test_another_job_starts_anew_and_a_finished_one_goes_on_only_if_asked(tmp_path):
    finished = FORMAT_1 + b'{"finished": true}\n'
    assert not recalled(tmp_path, finished).stamps
    assert len(recalled(tmp_path, finished, resume=True).stamps) == 2
    assert not recalled(tmp_path, FORMAT_1, tile="384").stamps
    with pytest.raises(InputError, match=r"--tile was 'None'.*leave out --resume"):
        recalled(tmp_path, FORMAT_1, resume=True, tile="384")
    with pytest.raises(InputError, match="Upgrade"):
        recalled(tmp_path, b'{"format": 2}\n')
