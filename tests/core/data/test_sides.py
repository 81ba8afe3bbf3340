import pytest

from qd4v_core.data.sides import has_sides, mirror_names


@pytest.mark.parametrize(
    "pair",
    [
        ("left hand", "right hand"),
        ("Left-arm", "Right-arm"),
        ("turnLeft", "turnRight"),
        ("lefthand", "righthand"),
        ("handleft", "handright"),
        ("l_eye", "r_eye"),
        ("lwrist", "rwrist"),
        ("kidney L", "kidney R"),
        ("LV", "RV"),
        ("main gauche", "main droite"),
        ("linke Hand", "rechte Hand"),
        ("左手", "右手"),
    ],
)
def test_a_mirror_swaps_names_that_differ_in_their_side(pair):
    one, other = pair
    names = ["background", one, other]
    assert has_sides(names)
    assert mirror_names(names) == {"background": "background", one: other, other: one}


def test_a_side_without_its_partner_has_no_mirror_name():
    assert has_sides(["stop", "turn left"])
    assert mirror_names(["stop", "turn left"]) == {"stop": "stop"}


@pytest.mark.parametrize(
    "names",
    [
        ["road", "land", "traffic light", "bright spot", "cleft", "upright piano"],
        ["size L", "size M", "port"],
        ["0", "1", "+", "-"],
        [],
    ],
)
def test_other_names_have_no_side(names):
    assert not has_sides(names)
