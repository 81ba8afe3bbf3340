"""What earlier releases stored is given today's keys, and nothing else of it changes."""

import json
import tarfile
from copy import deepcopy
from pathlib import Path

import pytest
import yaml
from samples import ROOT

from qd4v_core.errors import InputError
from qd4v_core.models.loading import load_ensemble
from qd4v_core.setting_files import read_settings
from qd4v_core.settings import flatten
from qd4v_core.storage.checkpoints import read_checkpoint
from qd4v_core.storage.tensor_files import kind_of, open_safetensors, read_tensors
from qd4v_core.storage.upgrades import upgraded_config, upgraded_header, upgraded_results
from qd4v_pretrain.train.recipe import Recipe

OLD_WORDS = ("icture", 'outputs"', "OUTPUTS", 'rate"', 'rates"', '"share"', "max_cells", "blind")


@pytest.fixture(scope="module", params=[1, 5])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(ROOT, "tests", "formats", f"{request.param}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def old_words_in(content):
    """But for a spec, whose recipe stays as it was."""
    kept = {key: x for key, x in flatten(content).items() if "spec." not in key}
    text = json.dumps(kept)
    return [word for word in OLD_WORDS if word in text]


def test_no_old_key_is_left_in_anything_that_is_opened(stored):
    opened = {x: read_tensors(x, kind_of(x))[1] for x in stored.rglob("*.safetensors")}
    opened |= {x: read_checkpoint(x, "")["qd4v"] for x in stored.rglob("*.pth")}
    for name in ("metrics.json", "invariance.json", "subsets.json"):
        opened |= {x: upgraded_results(json.loads(x.read_text())) for x in stored.rglob(name)}
    for path in stored.rglob("config.yaml"):
        opened[path] = upgraded_config(yaml.safe_load(path.read_text()))
    assert len(opened) > 20
    assert {path: found for path, x in opened.items() if (found := old_words_in(x))} == {}


def test_upgrading_twice_is_upgrading_once(stored):
    for path in stored.rglob("*.safetensors"):
        header = read_tensors(path, kind_of(path))[1]
        assert upgraded_header(header) == header


def test_an_ensemble_keeps_the_recipe_that_its_name_comes_from(stored):
    with open_safetensors(stored / "pretrain" / "ensemble.safetensors") as file:
        recipe = json.loads(file.metadata()["qd4v"])["spec"]["recipe"]
    assert load_ensemble(stored / "pretrain").spec.recipe == recipe


def test_a_runs_config_is_translated_and_a_copy_of_it_is_the_users(stored, tmp_path):
    config = stored / "pretrain" / "config.yaml"
    assert read_settings(Recipe, config, {}).lr == yaml.safe_load(config.read_text())["rate"]
    (tmp_path / "config.yaml").write_text(config.read_text())
    with pytest.raises(InputError, match="Did you mean 'check_images'"):
        read_settings(Recipe, tmp_path / "config.yaml", {})


def test_a_users_classes_and_folders_keep_their_names():
    names = dict.fromkeys(("rate", "pictures", "outputs", "share"), 1.0)
    results = {"scores": {"fused": {"each": names}}, "shift": {"pictures": {"pictures": 3}}}
    before = deepcopy(results)
    assert upgraded_results(results) == {**before, "shift": {"pictures": {"images": 3}}}
    assert results == before


@pytest.mark.parametrize(("branches", "kept"), [("", "members"), ("member1", "member1")])
def test_of_two_stored_spellings_the_one_that_counted_is_kept(branches, kept):
    dotted = {"QD4V.OUTPUTS": "members", "QD4V.BRANCHES": branches}
    assert upgraded_config(dotted) == {"QD4V.BRANCHES": kept}
    nested = {"QD4V": {"OUTPUTS": "members", "BRANCHES": branches}}
    assert upgraded_config(nested) == {"QD4V": {"BRANCHES": kept}}
