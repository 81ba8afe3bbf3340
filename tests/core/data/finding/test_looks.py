import numpy as np
import pytest
from forms import ITEMS, put
from PIL import Image

from qd4v_core.data.finding import looks
from qd4v_core.data.finding.looks import Look, look_of
from qd4v_core.data.finding.places import File, Place
from qd4v_core.data.finding.sides import sort_images
from qd4v_core.data.finding.tree import Tree

CHANCE = np.random.default_rng(0)
DISC = np.hypot(*np.ogrid[-64:64, -64:64]) < 25
OBJECTS = (1 + CHANCE.permutation(256)).reshape(16, 16).repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize(
    ("values", "look"),
    [
        (ITEMS[0].mask, Look.FLAT),
        (np.eye(64, dtype=bool), Look.FLAT),
        (OBJECTS.astype(np.uint16), Look.FLAT),
        (np.where(DISC, np.nan, 1).astype(np.float32), Look.FLAT),
        (np.zeros((9, 9), np.uint8), Look.BLANK),
        (ITEMS[0].pixels, Look.COLOUR),
        (CHANCE.integers(6, size=(64, 64), dtype=np.uint8), Look.GREY),  # a dark frame
        ((DISC * CHANCE.integers(4096, size=DISC.shape)).astype(np.uint16), Look.GREY),  # a scan
        (np.tile(np.arange(100, dtype=np.uint8).repeat(8), (9, 1)), Look.GREY),  # a depth map
    ],
)
def test_a_mask_is_told_from_an_image(tmp_path, values, look):
    path = put(tmp_path / "a.tif", Image.fromarray(values))
    assert look_of([File(path, Place(tmp_path))]) == look


def test_the_files_that_are_decoded_do_not_grow_with_the_data(tmp_path, monkeypatch):
    photo = put(tmp_path / "photo.png", ITEMS[0].pixels)
    mask = put(tmp_path / "mask.png", ITEMS[0].mask)

    def decoded(count):
        root, opened = tmp_path / str(count), []
        for index in range(count):
            (folder := root / f"class{index % 50}").mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.png").hardlink_to(photo)
            (folder / f"{index}_x.png").hardlink_to(mask)
        files, decode = Tree(root).files(".png"), looks.decode_upright
        with monkeypatch.context() as patch:
            patch.setattr(looks, "decode_upright", lambda x: opened.append(x) or decode(x))
            images, masks, _ = sort_images(root, files)
        assert len(images) == len(masks) == count
        return len(opened)

    assert 0 < decoded(3000) < 1.5 * decoded(300) < 150
