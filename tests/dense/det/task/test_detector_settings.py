"""A detector's config is made in one file, and is frozen wherever else it is seen."""

import ast
import re
import shutil

import pytest
import torch
import yaml
from box_samples import load_detector
from detectron2.config import get_cfg
from samples import ROOT

import qd4v
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.training import prepare
from qd4v_dense.det import QDRCNN, add_qd4v_config
from qd4v_dense.det.config import sources_of
from qd4v_dense.det.task.detection import Detection
from qd4v_dense.det.task.settings import read_config, variant
from qd4v_tools.scenes import write_voc_scenes

CPU = torch.device("cpu")
PLAIN = ROOT / "configs" / "boxes_qd.yaml"
# Detectron2 writes a config's keys in capitals, and nothing else in the plugin is an attribute so.
A_KEY = re.compile(r"\.[A-Z][A-Z0-9_]+\b")
CHANGING = re.compile(r"\.(defrost|merge_from_\w+)$|(cfg|\.[A-Z][A-Z0-9_]+)\.(clone|update|pop)$")


def changes_in(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = ast.unparse(node if isinstance(node, ast.Attribute) else node.value)
            if A_KEY.search(target) or re.search(r"\bcfg$", ast.unparse(node.value)):
                found.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and CHANGING.search(ast.unparse(node.func)):
            found.append(ast.unparse(node))
    return found


def test_only_one_file_changes_a_config():
    examples = (
        "cfg.SEED = 1; own.MAX_ITER += 1; cfg.MODEL['x'] = 1; cfg.INPUT.update(); x.defrost()"
    )
    assert len(changes_in(examples)) == 5
    paths = [*(ROOT / "qd4v_dense" / "det").rglob("*.py"), ROOT / "tools" / "train_det.py"]
    changes = {path.name: changes_in(path.read_text()) for path in paths}
    assert changes.pop("config.py") == ["cfg.QD4V"]  # `add_qd4v_config`
    assert [name for name, found in changes.items() if found] == ["settings.py"]


def test_every_config_is_frozen_and_a_variant_is_a_copy(det_run, voc, backbone):
    task = Detection()
    settings = task.configure(None, {"QD4V.DATA.ROOT": voc, "QD4V.BACKBONE": backbone}, CPU)
    before = settings.cfg.dump()
    prepared = prepare(task, settings, Processes(CPU))
    stored = load_detector(det_run)
    pruned = task.keep(stored, task.subsets(stored)[0])
    other = variant(stored.cfg, {"SOLVER.MAX_ITER": 7})
    for cfg in (settings.cfg, prepared.data.cfg, prepared.model.cfg, stored.cfg, pruned.cfg, other):
        with pytest.raises(AttributeError, match="immutable"):
            cfg.QD4V.TILES.SIDE = 1
    assert settings.cfg.dump() == before
    assert (stored.cfg.SOLVER.MAX_ITER, stored.cfg.QD4V.BRANCHES) == (110, "all")


@pytest.mark.parametrize("in_file", ["BACKBONE: old", "BACKBONES: [old, older]"])
@pytest.mark.parametrize(
    ("flag", "sources"), [("a@2", ["a@2"]), (["a", "b"], ["a", "b"]), ("[a,b]", ["a", "b"])]
)
def test_named_backbones_replace_the_configs(tmp_path, in_file, flag, sources):
    (tmp_path / "mine.yaml").write_text(f"QD4V: {{{in_file}}}")
    assert sources_of(read_config(tmp_path / "mine.yaml", {"QD4V.BACKBONES": flag})) == sources


@pytest.mark.parametrize(
    ("config", "options", "grows"),
    [
        (f"_BASE_: {PLAIN}", {}, True),
        (f"_BASE_: {PLAIN}", {"INPUT.MAX_SIZE_TEST": 600}, False),
        (f"_BASE_: {PLAIN}\nINPUT: {{MIN_SIZE_TEST: 288}}", {}, False),
        (f"_BASE_: {PLAIN.with_name('bccd_qd.yaml')}", {}, False),
    ],
)
def test_the_plain_detectors_size_grows_for_small_boxes_unless_one_is_set(
    backbone, tmp_path, config, options, grows
):
    write_voc_scenes(tmp_path / "data", {"train": 2, "val": 1, "test": 1}, (352, 352))
    (tmp_path / "mine.yaml").write_text(config)
    named = {"QD4V.DATA.ROOT": tmp_path / "data", "QD4V.BACKBONES": str(backbone)}
    anchors = {"MODEL.ANCHOR_GENERATOR.SIZES": [[300]]}  # against which the boxes are small
    settings = Detection().configure(tmp_path / "mine.yaml", named | anchors | options, CPU)
    cfg = prepare(Detection(), settings, Processes(CPU)).model.cfg
    assert (352 if grows else 288) == cfg.INPUT.MIN_SIZE_TEST


@pytest.mark.parametrize("later", [{}, {"BRANCHES": ""}])
def test_the_config_of_an_earlier_releases_run_still_chooses_its_branches(det_run, tmp_path, later):
    path = shutil.copy(det_run / "config.yaml", tmp_path)
    stored = yaml.safe_load((det_run / "config.yaml").read_text())
    del stored["QD4V"]["BRANCHES"]
    stored["QD4V"].update(OUTPUTS="member1", **later)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    add_qd4v_config(cfg := get_cfg())
    cfg.merge_from_file(path)
    for own in (cfg, read_config(tmp_path / "config.yaml", {})):
        assert QDRCNN(own).backbone.branch_names == ["member 1"]


@pytest.mark.parametrize("key", ["OUTPUTS", "BRANCHS"])
def test_an_unknown_key_in_a_stock_config_is_refused(backbone, tmp_path, key):
    text = f"_BASE_: {PLAIN}\nQD4V: {{BACKBONE: {backbone}, {key}: members}}"
    (tmp_path / "mine.yaml").write_text(text)
    add_qd4v_config(cfg := get_cfg())
    cfg.merge_from_file(str(tmp_path / "mine.yaml"))
    with pytest.raises(qd4v.InputError, match=r"Did you mean 'QD4V\.BRANCHES'"):
        QDRCNN(cfg)
