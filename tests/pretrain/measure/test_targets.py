import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.errors import InputError
from qd4v_core.storage.upgrades import upgraded_recipe
from qd4v_pretrain.augment.transforms import PUBLISHED, RADAR, read_transforms
from qd4v_pretrain.measure.targets import read_targets
from qd4v_pretrain.train.recipe import Recipe

USUAL = read_transforms(PUBLISHED)
ROLES = Recipe().roles


@pytest.mark.parametrize("members", [3, 5, 6, 30])
def test_targets_differ_and_spread_over_several_axes(members):
    directions = read_targets([], USUAL, members, ROLES).directions
    assert len(directions.unique(dim=0)) == members
    assert torch.linalg.matrix_rank(directions - directions.mean(dim=0)) >= 2


@given(st.lists(st.sampled_from(RADAR), min_size=2, unique=True), st.integers(1, 4))
def test_any_list_of_transforms_gives_each_member_its_own_targets(names, members):
    directions = read_targets([], read_transforms(names), members, ROLES).directions
    assert directions.shape == (members, len(names))
    assert len(directions.unique(dim=0)) == members


def test_a_stored_recipe_with_no_roles_has_those_of_the_first_release():
    wishes = read_targets([], USUAL, 4, upgraded_recipe({})["roles"]).describe(USUAL)
    noticed = [[name for name, word in wish.items() if word == "sensitive"] for wish in wishes]
    assert noticed == [["jitter", "grey"], ["crop", "blur"], [], ["crop", "flip"]]


def test_a_kind_stands_for_its_transforms_and_the_other_members_take_other_axes():
    wish = {"jitter": 0.9, "colour": "invariant", "flip": "sensitive"}
    first, second = read_targets([wish], USUAL, 2, ROLES).describe(USUAL)
    assert first == {"flip": "sensitive", "jitter": 0.9, "grey": "invariant"}
    assert second["grey"] == "sensitive"


@pytest.mark.parametrize(
    ("wishes", "cause"),
    [
        ([{"color": "invariant"}], "Did you mean 'colour'"),
        ([{"RandomInvert": "invariant"}], "add it to the setting transforms"),
        ([{"flip": "deaf"}], "sensitive, invariant, free or"),
        ([{"flip": 2}], "from -1 to 1"),
        ([{"flip": True}], "from -1 to 1"),
        (["flip"], "Give each member as"),
        ([{}, {}, {}], "Set members to 3"),
    ],
)
def test_a_wrong_target_is_explained(wishes, cause):
    with pytest.raises(InputError, match=cause):
        read_targets(wishes, USUAL, 2)


def test_a_transform_or_a_kind_that_a_target_names_is_added():
    targets = [{"rotation": "invariant", "colour": "sensitive"}, {"surround": 0.5, "flip": "free"}]
    recipe = Recipe(transforms=["grey", "flip"], targets=targets)
    assert recipe.transforms == ["grey", "flip", "rotation", "context"]


def test_roles_that_name_none_of_the_transforms_are_passed_over_and_misspelt_ones_refused():
    roles = [["rotation"], ["flip"], ["detail", "grey"]]
    wishes = read_targets([], USUAL, 2, roles).describe(USUAL)
    noticed = [[name for name, word in wish.items() if word == "sensitive"] for wish in wishes]
    assert noticed == [["flip"], ["grey", "blur"]]
    with pytest.raises(InputError, match=r"roles names 'flop'.*Did you mean 'flip'"):
        read_targets([], USUAL, 2, [["flop"]])
