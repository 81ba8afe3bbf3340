import pytest
from hypothesis import given
from hypothesis import strategies as st

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.reading.texts import read_lines


@given(
    lines=st.lists(st.text(st.characters(categories=["L", "N", "P"]), min_size=1), max_size=5),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_endings_and_encodings_give_the_same_lines(tmp_path_factory, lines, ending, encoding):
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes((ending.join(lines) + ending).encode(encoding))
    assert read_lines(path) == lines


def test_windows_own_encoding_is_read_aloud_and_others_are_not_guessed(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("forêt".encode("cp1252"))
    assert read_lines(tmp_path / "a.txt") == ["forêt"]
    assert "Windows-1252" in caplog.text
    for encoding in ("gbk", "utf-16-le"):
        (tmp_path / "a.txt").write_bytes("森林 1".encode(encoding))
        with pytest.raises(InputError, match="UTF-8"):
            read_lines(tmp_path / "a.txt")
