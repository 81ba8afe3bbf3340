"""Our reading of configs and options, against mmengine's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config, DictAction
from samples import ROOT

from qd4v_dense.pixels.task.config import read_config
from qd4v_dense.pixels.task.config_files import as_python, read_plainly, read_value, with_value
from qd4v_dense.pixels.task.plugin import needs_plugin

CONFIGS = ROOT / "configs"
SHIPPED = [path for path in sorted(CONFIGS.rglob("*.py")) if path.stem != "__init__"]


def by_mmengine(path):
    return Config.fromfile(str(path), import_custom_modules=False)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_every_shipped_config_is_read_as_mmengine_reads_it(path):
    assert read_plainly(path) == by_mmengine(path).to_dict()


def test_a_written_config_is_read_back(tmp_path):
    cfg = read_plainly(CONFIGS / "folder_detail.py")
    (tmp_path / "config.py").write_text(as_python(cfg))
    assert read_plainly(tmp_path / "config.py") == cfg


@pytest.mark.parametrize(
    "lines",
    [
        "import math\ntrain_cfg = dict(l2=math.sqrt(4))",
        "_base_.train_cfg.l2 = 2",
        "train_cfg = dict(l2=_base_.model.fusion.shrinkage * 200)",
        "own = dict(l2=1)\nown['l2'] = 2\n_base_.train_cfg.update(own)",
        "name = '{{ fileBasenameNoExtension }}'\ntrain_cfg = dict(l2=2)",
    ],
)
def test_more_than_assignments_is_left_to_mmengine_and_may_still_train_plainly(tmp_path, lines):
    path = tmp_path / "mine.py"
    path.write_text(f"_base_ = [{str(CONFIGS / 'folder_qd.py')!r}]\n{lines}\n")
    assert read_plainly(path) is None
    cfg = read_config(path, {})
    assert cfg["train_cfg"]["l2"] == 2
    assert not needs_plugin(cfg)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train_cfg.l2", 1),
        ("model.decode_head", {"_delete_": True, "type": "FCNHead"}),
        ("model.decode_head", {"in_index": (3,)}),
        ("model.neck.type", "FPN"),
        ("val_dataloader.dataset.pipeline.1.max_side", 64),
        ("param_scheduler", None),
    ],
)
def test_an_option_is_merged_as_mmengine_merges_it(key, value):
    ours = with_value(read_plainly(CONFIGS / "folder_qd.py"), key, value)
    theirs = by_mmengine(CONFIGS / "folder_qd.py")
    theirs.merge_from_dict({key: value})
    assert ours == theirs.to_dict()


WORDS = [*"()[],,' ", "1", "-2.5", "1e-3", "true", "False", "None", "a", "#0a"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=9).map("".join))
def test_a_value_is_read_as_mmengine_reads_it(text):
    try:
        theirs = DictAction._parse_iterable(text)
    except (AssertionError, RecursionError):
        with pytest.raises((ValueError, RecursionError)):
            read_value(text)
    else:
        assert repr(read_value(text)) == repr(theirs)
