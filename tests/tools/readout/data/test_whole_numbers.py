import pytest
from samples import write_image

from qd4v_core.errors import InputError
from qd4v_tools.readout.data.sources import Source


def table(root, title, values):
    rows = [f"{write_image(root / f'a{i}.png', seed=i).name},{x}" for i, x in enumerate(values)]
    (root / "labels.csv").write_text("\n".join([f"file,{title}", *rows]))
    return Source(root)


@pytest.mark.parametrize("values", [range(18, 48), range(0, 3000, 100)])
def test_amounts_are_not_taken_for_classes(tmp_path, values):
    source = table(tmp_path, "target", values)
    with pytest.raises(InputError, match=r"task=regression.*task=classification"):
        source.read()
    assert sorted(source.read(task="regression").targets[:, 0]) == list(values)
    assert len(source.read(task="classification").names) == 30


@pytest.mark.parametrize(("title", "values"), [("target", range(30)), ("class_id", range(18, 48))])
def test_numbered_classes_need_no_setting(tmp_path, title, values):
    assert table(tmp_path, title, values).read().kind == "classes"
