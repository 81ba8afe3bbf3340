import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from samples import turned, write_image

from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.decoding.survey import check_images
from qd4v_core.data.finding.files import find_images
from qd4v_core.errors import InputError

GREY = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (8, 1))


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.bmp"), ("LA", "a.png"), ("RGBA", "a.PNG"), ("P", "a.png"), ("CMYK", "a.tif")],
)
def test_every_mode_reads_as_the_same_rgb(tmp_path, mode, name):
    Image.fromarray(GREY).convert(mode).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("values", "name"),
    [(GREY.astype(np.uint16) * 257, "a.png"), (GREY.astype(np.float32) / 255, "a.tif")],
)
def test_deep_images_keep_their_brightness(tmp_path, values, name):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


def test_an_image_is_turned_upright(tmp_path):
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=turned(6))
    assert np.array_equal(np.asarray(read_image(tmp_path / "a.png"))[..., 0], GREY)


def test_hidden_files_and_looping_links_are_skipped(tmp_path):
    wanted = [write_image(tmp_path / name) for name in ("a b.v2.JPG", "sub/é.webp")]
    for name in (".hidden/x.jpg", "._a.jpg", "__MACOSX/a.jpg"):
        write_image(tmp_path / name)
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == wanted


def test_all_broken_images_are_named_at_once(tmp_path):
    whole = write_image(tmp_path / "whole.jpg", (200, 200))
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:1500])
    (tmp_path / "empty.png").touch()
    with pytest.raises(InputError, match=r"(?s)2 of 3.*cut\.jpg.*empty\.png"):
        check_images(find_images(tmp_path))


def test_twelve_bits_in_a_file_of_sixteen_are_pointed_out(tmp_path, caplog):
    Image.fromarray(GREY.astype(np.uint16) * 16).save(tmp_path / "a.png")
    check_images([tmp_path / "a.png"])
    assert "nearly black" in caplog.text


def test_fourteen_bits_are_pointed_out_too_but_a_dim_photo_is_not(tmp_path, caplog):
    Image.fromarray(GREY // 4).save(tmp_path / "a.png")
    check_images([tmp_path / "a.png"])
    assert not caplog.text
    Image.fromarray(GREY.astype(np.uint16) * 64).save(tmp_path / "a.png")
    check_images([tmp_path / "a.png"])
    assert "nearly black" in caplog.text


def test_named_bands_of_an_ordinary_file_are_its_channels(tmp_path):
    values = np.dstack([GREY, GREY // 2, GREY // 3, 255 - GREY])
    Image.fromarray(values).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png", (4, 1, 2)), values[..., [3, 0, 1]])
    with pytest.raises(InputError, match=r"a\.jpg: has 3 bands, but --bands names band 4"):
        check_images([write_image(tmp_path / "a.jpg")], (4, 1, 2))


def test_importing_leaves_pillows_size_warning_to_the_program(tmp_path):
    program = """
import io, warnings
from PIL import Image
warnings.simplefilter("error", Image.DecompressionBombWarning)
limit = Image.MAX_IMAGE_PIXELS
import qd4v_core.data.decoding.images
assert Image.MAX_IMAGE_PIXELS == limit
Image.open(io.BytesIO(b"P4 10000 10000 "))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert "DecompressionBombWarning" in result.stderr


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_an_image_over_pillows_limit_opens_quietly_from_threads(tmp_path, monkeypatch, name):
    path = write_image(tmp_path / name, (40, 40))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with warnings.catch_warnings(), ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("error")
        assert {image.size for image in pool.map(read_image, [path] * 8)} == {(40, 40)}
