import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import ROOT

from qd4v_core.errors import InputError
from qd4v_core.setting_files import read_settings
from qd4v_pretrain.train.recipe import Recipe


def test_options_override_the_file_which_overrides_the_defaults(tmp_path):
    (tmp_path / "r.yaml").write_text("members: 5\nsteps: 7\n")
    assert read_settings(Recipe, tmp_path / "r.yaml", {"steps": "9"}) == Recipe(members=5, steps=9)


def test_a_file_builds_on_its_base_and_a_later_length_replaces_an_earlier_one(tmp_path):
    (tmp_path / "r.yaml").write_text("base: resnet50.yaml\nmembers: 6\n")
    shipped = ROOT / "configs" / "pretrain"
    recipe = read_settings(Recipe, tmp_path / "r.yaml", {}, shipped)
    assert (recipe.members, recipe.lr, recipe.epochs, recipe.steps) == (6, 0.5, 20, None)
    recipe = read_settings(Recipe, tmp_path / "r.yaml", {"steps": "2"}, shipped)
    assert (recipe.epochs, recipe.steps) == (None, 2)


def test_lists_can_be_given_as_text():
    recipe = read_settings(
        Recipe, None, {"transforms": "[flip,grey]", "targets": "[{flip:0.5},{grey: invariant}]"}
    )
    assert recipe.transforms == ["flip", "grey"]
    assert recipe.targets == [{"flip": 0.5}, {"grey": "invariant"}]


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "pretrain").glob("*.yaml")))
def test_each_shipped_recipe_reads_and_is_not_the_default(path):
    assert read_settings(Recipe, path, {}) != Recipe()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("memebrs: 2", "Did you mean 'members'"),
        ("steps: many", "steps is 'many', but must be a whole number"),
        ("steps: 0", "greater than 0"),
        ("members: true", "must be a number"),
        ("closeness: [2]", "a list with each item less than or equal to 1"),
        ("lr: .nan", "lr"),
        ("objective: simclr", "'distill', 'supervised' or 'moco'"),
        ("branch_stage: 1", "greater than or equal to 2"),
        ("transforms: flip", "must be a list"),
        ("targets: {flip: invariant}", "must be a list"),
        ("{targets: [{flip: invariant}], diversity: none}", "targets"),
        ("{objective: moco, min_crop: 1}", "min_crop"),
        ("{steps: 1, epochs: 1}", "or else epochs"),
        ("base: r.yaml", "its own base"),
        ("base: none.yaml", "does not exist"),
        ("- steps", "not a list"),
        ("steps: [", "not valid YAML"),
    ],
)
def test_a_wrong_recipe_is_explained(tmp_path, text, cause):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_settings(Recipe, tmp_path / "r.yaml", {})


@given(st.sampled_from(list(vars(Recipe()))), st.text("019.-e${}?[nai", max_size=6))
def test_any_option_gives_a_value_of_the_right_type_or_a_clear_error(key, text):
    try:
        value = getattr(read_settings(Recipe, None, {key: text}), key)
    except InputError as error:
        assert key in str(error)
    else:
        default = getattr(Recipe(), key)
        assert default is None or type(value) is type(default)


@pytest.mark.parametrize(
    ("options", "rank"), [({}, 32), ({"updates": "plain"}, 0), ({"rank": 0}, 0), ({"rank": 4}, 4)]
)
def test_the_rank_follows_the_updates_unless_it_is_set(options, rank):
    assert read_settings(Recipe, None, options).update_rank == rank
