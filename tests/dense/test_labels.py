import pytest
from samples import write_picture, write_values

from qd4v_dense.labels import Labels
from qd4v_dense.layouts import Pair
from qd4v_dense.masks import default_palette
from qd4v_pretrain.errors import InputError


def read(folder, values, classes=("a", "b", "c"), **settings):
    picture = write_picture(folder / "p.png", (len(values), 1))
    pair = Pair(picture, write_values(folder / "m.png", [values]))
    return Labels(classes, default_palette(len(classes)), **settings).read(pair)[0].tolist()


def test_any_ignore_value_becomes_255_and_class_zero_stays(tmp_path):
    assert read(tmp_path, [0, 2, 11], ignore_index=11) == [0, 2, 255]


def test_listed_values_are_the_classes_and_the_rest_is_ignored(tmp_path):
    assert read(tmp_path, [7, 255, 0, 33], mask_values=[33, 7, 255]) == [1, 2, 255, 0]


def test_a_value_that_is_no_class_is_named(tmp_path):
    with pytest.raises(InputError, match=r"m\.png: holds \[11\].*--ignore-index"):
        read(tmp_path, [0, 11])


@pytest.mark.parametrize(
    "settings",
    [{"classes": ["a"]}, {"classes": ["a", "a"]}, {"mask_values": [1, 1, 2]}, {"ignore_index": -1}],
)
def test_wrong_settings_are_named(tmp_path, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        read(tmp_path, [0], **settings)
