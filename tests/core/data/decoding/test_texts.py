import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.data.decoding.texts import read_json, read_lines, read_text, read_xml, read_yaml
from qd4v_core.errors import InputError


@pytest.fixture
def written(tmp_path):
    def write(raw):
        (tmp_path / "file").write_bytes(raw)
        return tmp_path / "file"

    return write


@given(
    lines=st.lists(st.text(st.characters(categories=["L", "N", "P"]), min_size=1), max_size=5),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_endings_and_encodings_give_the_same_lines(tmp_path_factory, lines, ending, encoding):
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes((ending.join(lines) + ending).encode(encoding))
    assert read_lines(path) == lines


@pytest.mark.parametrize("form", ["{}", "sky\r\n{}\r\nroad\r\n", "file,label\na.png,{}\n"])
def test_one_western_accent_is_read_as_windows_1252(written, caplog, form):
    words = "forêt café bâtiment bœuf Straße Tür Öl señal río maçã chão sjø blåbær jää più m² 5€"
    for word in words.split():
        assert read_text(written(form.format(word).encode("cp1252"))) == form.format(word)
    assert "windows-1252" in caplog.text.lower()


@pytest.mark.parametrize("names", ["piña", "château", "água", "forêt río", "Straße río"])
def test_western_names_are_read_rightly_or_refused(written, names):
    """chardet takes some of these for Cyrillic."""
    try:
        assert read_text(written(names.encode("cp1252"))) == names
    except InputError as error:
        assert "Save it again as UTF-8" in str(error)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gb18030", "背景 道路 建筑 森林"),
        ("windows-1251", "фон дорога здание лес"),
        ("cp949", "배경 도로 건물 나무"),
        ("shift_jis", "背景 りんご バス"),
        ("big5", "背景 道路 建築 森林"),
    ],
)
def test_a_class_list_in_another_script_is_read_and_the_guess_is_shown(
    written, caplog, encoding, names
):
    assert read_lines(written("\r\n".join(names.split()).encode(encoding))) == names.split()
    assert f"{encoding}, which gives '{names.split()[0]}'" in caplog.text


@pytest.mark.parametrize(
    ("read", "text", "encoding"),
    [
        (read_text, "řeka", "cp1250"),
        (read_xml, '<?xml version="1.0" encoding="UTF-8"?><a>forêt</a>', "cp1252"),
        (read_text, "猫,狗", "gbk"),
    ],
)
def test_a_guess_that_may_be_wrong_is_never_silent(written, caplog, read, text, encoding):
    path = written(text.encode(encoding))
    read(path)
    assert f"{path} is not UTF-8" in caplog.text


@given(
    start=st.sampled_from(["", "BM", "%PDF-", "\x1a", "+ZeVnLIqe-", "# coding: latin-1\n"]),
    text=st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
)
def test_valid_utf_8_is_always_read_as_utf_8(tmp_path_factory, start, text):
    path = tmp_path_factory.getbasetemp() / "valid.txt"
    path.write_bytes((start + text).encode())
    assert read_text(path) == start + text


@pytest.mark.parametrize(
    ("encoding", "names"), [("cp1252", ["forêt", "route"]), ("cp1251", ["лес", "дорога"])]
)
def test_a_few_names_among_many_keys_and_numbers_are_read(written, encoding, names):
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(2000)]
    document = {"images": images, "categories": [{"name": name} for name in names]}
    assert read_json(written(json.dumps(document, ensure_ascii=False).encode(encoding))) == document


def test_utf_8_is_no_guess_even_if_its_only_accent_comes_last(written, caplog):
    document = {"images": ["a.png"] * 300_000, "name": "é"}
    assert read_json(written(json.dumps(document, ensure_ascii=False).encode())) == document
    assert not caplog.text


@pytest.mark.parametrize("raw", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_is_empty_text(written, caplog, raw):
    assert read_text(written(raw)) == ""
    assert not caplog.text


@pytest.mark.parametrize("raw", ["森林 1".encode("utf-16-le"), b"PK\3\4\x14\0\0\0"])
def test_what_is_not_text_is_refused(written, raw):
    with pytest.raises(InputError, match="Save it again as UTF-8"):
        read_text(written(raw))


@pytest.mark.parametrize(
    ("start", "declared", "encoding", "name"),
    [
        ("", "GBK", "gbk", "狗"),
        ("", "GBK", "utf-8", "森林"),
        ("", "ISO-8859-1", "utf-8", "forêt"),
        ("", "GB2312", "gb2312", "狗"),
        ("", "windows-1251", "cp1251", "машина"),
        ("", "Shift_JIS", "shift_jis", "犬"),
        ("", "ISO-8859-2", "iso-8859-2", "łąka"),
        ("", "windows-1250", "cp1250", "řeka"),
        ("", "windows-1254", "cp1254", "ağaç"),
        ("", "EUC-JP", "euc-jp", "自動車"),
        ("", "nonsense", "utf-8", "forêt"),
        ("", None, "utf-8", "+ZeVnLIqe-"),
        ("\r\n", "ISO-8859-1", "iso-8859-1", "forêt"),
        ("", "EUC-KR", "euc-kr", "도로"),
        ("", "UTF-16", "utf-16", "猫"),
        ("", "utf-16", "utf-8", "cat"),
        ("", "utf-16", "utf-8", "cats"),
        ("", "GBK", "utf-8-sig", "猫"),
        ("", "utf-8", "cp1252", "forêt"),
        ("", "no-such", "utf-8", "forêt"),
        ("", None, "cp1252", "forêt"),
        ("\n", None, "utf-16", "forêt"),
    ],
)
def test_xml_is_read_whatever_it_declares(written, start, declared, encoding, name):
    start += f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
    assert read_xml(written(f"{start}<a>{name}</a>".encode(encoding))).text == name


@pytest.mark.parametrize("value", ['"c"', 'SYSTEM "other.txt"'])
def test_xml_entities_are_not_expanded(written, value):
    with pytest.raises(InputError, match="defines entities"):
        read_xml(written(f"<!DOCTYPE a [<!ENTITY b {value}>]><a>&b;</a>".encode()))


def test_the_caller_sets_how_large_xml_may_be(written):
    path = written(b"<a>" + b" " * 1_100_000 + b"</a>")
    assert read_xml(path, most_mb=2).tag == "a"
    with pytest.raises(InputError, match="limit for such a file is 1 MB"):
        read_xml(path, most_mb=1)


@pytest.mark.parametrize(("read", "level"), [(read_json, b"["), (read_yaml, b"- ")])
def test_nesting_that_the_parser_cannot_follow_is_a_clear_error(written, read, level):
    with pytest.raises(InputError, match=r"nested.*the right file"):
        read(written(level * 200_000))
