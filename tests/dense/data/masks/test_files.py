import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from samples import turned, write_image, write_values

from qd4v_core.errors import InputError
from qd4v_dense.data.masks.drawing import default_palette, with_palette
from qd4v_dense.data.masks.files import read_mask

VALUES = np.arange(12, dtype=np.uint8).reshape(3, 4)


@pytest.fixture
def image(tmp_path):
    return write_image(tmp_path / "image.png", (4, 3))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "LA", "I;16"])
def test_class_numbers_read_the_same_in_any_mode(tmp_path, image, mode):
    Image.fromarray(VALUES).convert(mode).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", image).codes, VALUES)


def test_black_paint_on_an_empty_layer_is_read_by_its_alpha(tmp_path, image):
    path = write_values(tmp_path / "mask.png", np.dstack([*[0 * VALUES] * 3, VALUES]))
    assert np.array_equal(read_mask(path, image).codes, VALUES)


def test_a_written_mask_has_a_palette_and_reads_back(tmp_path, image):
    with_palette(VALUES, default_palette(12)).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png", image).codes, VALUES)
    with Image.open(tmp_path / "mask.png") as opened:
        assert list(opened.convert("RGB").getpixel((3, 2))) == default_palette(12)[11]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_mask_follows_its_turned_image_whichever_way_it_was_drawn(tmp_path, orientation):
    image = tmp_path / "image.png"
    Image.fromarray(VALUES).save(image, exif=turned(orientation))
    with Image.open(image) as opened:
        upright = np.asarray(ImageOps.exif_transpose(opened))
    for drawn in (VALUES, upright):
        assert np.array_equal(
            read_mask(write_values(tmp_path / "m.png", drawn), image).codes, upright
        )


def test_a_turn_that_cannot_be_told_from_the_sizes_is_not_guessed(tmp_path):
    image = write_image(tmp_path / "picture.jpg", (4, 3), exif=turned(3))
    with pytest.raises(InputError, match="either way up"):
        read_mask(write_values(tmp_path / "mask.png", VALUES), image)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("mask.png", VALUES.T, "of 3x4, but image.png is 4x3"),
        ("mask.jpg", VALUES, "JPEG"),
        ("mask.png", np.dstack([*[VALUES // 2] * 3, VALUES]), "both clear and black"),
    ],
)
def test_a_mask_that_would_be_misread_is_refused(tmp_path, image, name, values, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(write_values(tmp_path / name, values), image)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "u4", "i8", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 3])
def test_a_tiff_mask_keeps_its_numbers_at_any_depth(tmp_path, image, dtype, bands):
    planes = np.stack([VALUES] * bands).squeeze().astype(dtype)
    layout = {"photometric": "rgb", "planarconfig": "separate"} if bands == 3 else {}
    tifffile.imwrite(tmp_path / "mask.tif", planes, compression="zlib", **layout)
    assert np.array_equal(read_mask(tmp_path / "mask.tif", image).codes, VALUES)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_a_tiff_mask_reads_as_the_same_png(tmp_path, image, mode):
    opened = Image.fromarray(np.dstack([VALUES * 20, VALUES, VALUES * 9]))
    opened = (opened.convert("L") if mode == "I;16" else opened).convert(mode)
    opened.save(tmp_path / "mask.png")
    opened.save(tmp_path / "mask.tif", compression="tiff_lzw")
    png, tiff = (read_mask(tmp_path / name, image) for name in ("mask.png", "mask.tif"))
    assert np.array_equal(png.codes, tiff.codes) and np.array_equal(png.colours, tiff.colours)


def test_a_mask_with_a_band_for_each_class_is_refused(tmp_path, image):
    planes = np.stack([k == VALUES % 5 for k in range(5)]).astype(np.uint8)
    tifffile.imwrite(tmp_path / "m.tif", planes, photometric="minisblack", planarconfig="separate")
    with pytest.raises(InputError, match=r"has 5 bands.*one band of class numbers"):
        read_mask(tmp_path / "m.tif", image)
