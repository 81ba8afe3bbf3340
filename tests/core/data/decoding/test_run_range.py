import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from qd4v_core.data.decoding.bands import in_range
from qd4v_core.data.decoding.images import read_image, read_unscaled
from qd4v_core.data.decoding.ranges import Levels, choose_range
from qd4v_core.data.decoding.run_range import settings_of, settle_range
from qd4v_core.errors import InputError

RAMP = np.tile(np.arange(256), (24, 1))
COLOURS = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])
TWELVE_BITS = np.rint(COLOURS * (4095 / 255)).astype(np.uint16)


def write(path, values, nodata=None):
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata))]
    kind = "rgb" if values.shape[-1] == 3 else "minisblack"
    tifffile.imwrite(path, values, photometric=kind, planarconfig="contig", extratags=tags)
    return path


def as_trained(path, bands=None):
    return np.asarray(read_image(path, in_range(bands, settle_range([path], bands))), int)


@pytest.mark.parametrize(
    ("white", "dtype"),
    [(1, "f4"), (255, "f4"), (255, "u2"), (1023, "u2"), (4095, "i2"), (16383, "u4"), (65535, "u2")],
)
def test_a_sensors_usual_range_is_found(tmp_path, white, dtype):
    values = RAMP[:, 20:230] * (white / 255)
    path = write(tmp_path / "a.tif", (values if dtype == "f4" else values.round()).astype(dtype))
    assert np.array_equal(as_trained(path)[..., 0], RAMP[:, 20:230])


@pytest.mark.parametrize(
    ("black", "white", "dtype"),
    [
        (100, 1700, "u2"),
        (29_000, 30_000, "u2"),
        (-1000, 1500, "i2"),
        (-25, 0, "f4"),
        (0, 0.3, "f8"),
        (1e9, 1e9 + 510, "i4"),
    ],
)
def test_other_values_fill_the_grey_levels(tmp_path, black, white, dtype):
    path = write(tmp_path / "a.tif", (black + RAMP * (white - black) / 255).astype(dtype))
    assert np.abs(as_trained(path)[..., 0] - RAMP).max() <= 1


@pytest.mark.parametrize("stray", [1.02, -3, 1e6, np.inf, np.nan])
def test_an_outlier_is_clipped_and_moves_nothing(tmp_path, stray):
    values = (RAMP / 255).astype(np.float32)
    values[0, 100] = stray
    path = write(tmp_path / "a.tif", values)
    expected = RAMP.copy()
    expected[0, 100] = 255 if 1 < stray < np.inf else 0
    assert np.array_equal(as_trained(path)[..., 0], expected)
    assert np.array_equal(np.asarray(read_image(path))[..., 0], expected)


@pytest.mark.parametrize(
    ("fill", "dtype", "declared"),
    [
        *((x, "u2", True) for x in (0, 40_000, 65535)),
        *((x, "f4", declared) for x in (-9999, np.nan, -3.4e38) for declared in (True, False)),
    ],
)
def test_nodata_is_black_and_is_not_measured(tmp_path, fill, dtype, declared):
    values = np.concatenate([7000 + 4 * RAMP, np.full((48, 256), fill)]).astype(dtype)
    pixels = as_trained(write(tmp_path / "a.tif", values, fill if declared else None))[..., 0]
    assert np.array_equal(pixels[:24], RAMP)
    assert not pixels[24:].any()


def test_only_the_named_bands_are_measured(tmp_path):
    path = write(tmp_path / "a.tif", np.dstack([TWELVE_BITS * 15, TWELVE_BITS]))
    assert np.array_equal(as_trained(path, (4, 5, 6)), COLOURS)


@pytest.mark.parametrize("name", ["a.png", "alpha.png", "a.jp2", "a.j2k", "a.ppm"])
def test_twelve_bits_of_colour_are_kept_in_any_format(tmp_path, name):
    encoders = {
        "a.png": lambda x: imagecodecs.png_encode(x),
        "alpha.png": lambda x: imagecodecs.png_encode(np.dstack([x, x[..., 0] * 0 + 65535])),
        "a.jp2": lambda x: imagecodecs.jpeg2k_encode(x, codecformat="jp2", bitspersample=15),
        "a.j2k": lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k", bitspersample=12),
        "a.ppm": lambda x: b"P6 256 24 65535\n" + x.astype(">u2").tobytes(),
    }
    (path := tmp_path / name).write_bytes(encoders[name](TWELVE_BITS))
    assert np.abs(as_trained(path) - COLOURS).max() <= 1
    assert np.array_equal(read_unscaled(path), COLOURS)


def test_all_images_share_the_range_and_bytes_are_untouched(tmp_path):
    bright = write(tmp_path / "a.tif", TWELVE_BITS)
    dim = write(tmp_path / "b.tif", TWELVE_BITS // 4)
    plain = write(tmp_path / "c.tif", (COLOURS // 8).astype(np.uint8))
    assert settle_range([plain], None) is None
    bands = in_range(None, settle_range([bright, dim, plain], None))
    assert np.asarray(read_image(dim, bands)).max() == 64
    assert np.array_equal(read_image(plain, bands), COLOURS // 8)


def test_types_may_be_mixed_unless_their_scales_differ(tmp_path):
    floats = write(tmp_path / "a.tif", (RAMP / 255).astype(np.float32))
    Image.fromarray((RAMP * 257).astype(np.uint16)).save(full := tmp_path / "b.png")
    for training in ([floats, full], [floats]):
        bands = in_range(None, settle_range(training, None))
        assert np.array_equal(read_image(floats, bands), read_image(full, bands))
    with pytest.raises(InputError, match=r"a\.tif span 1,.*c\.tif span 4095"):
        settle_range([floats, write(tmp_path / "c.tif", TWELVE_BITS)], None)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("config.yaml", "bands: null", None),
        ("config.yaml", "value_range: [1, 9]", [1, 9]),
        ("config.yaml", "QD4V: {DATA: {VALUE_RANGE: [1, 9]}}", [1, 9]),
        ("config.py", "a = 1\ndataset = {'bands': None}", None),
        ("config.py", "dataset = {'value_range': [1, 9]}", [1, 9]),
        ("log.txt", "", [0, 4095]),
    ],
)
def test_a_resumed_run_reads_images_as_it_began(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert (
        settle_range([write(tmp_path / "a.tif", TWELVE_BITS)], None, settings_of(tmp_path))
        == expected
    )


@pytest.mark.parametrize("value", [[5, 5], [9, 1], [1], "09", [0, np.inf]])
def test_a_range_is_two_rising_numbers(value):
    with pytest.raises(InputError, match="values of black and white"):
        in_range(None, value)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=30))
def test_any_values_get_a_range(values):
    black, white = choose_range([Levels(np.array(values, np.float32), 1)])
    assert -np.inf < black < white < np.inf


def test_a_few_bright_objects_on_an_empty_ground_keep_their_levels():
    values = np.concatenate([np.zeros(100_000), np.linspace(200, 500, 20)])
    assert choose_range([Levels(values, 65535)]) == (0, 500)


def test_many_bands_are_compared_by_those_that_show_something(tmp_path):
    noise = np.random.default_rng(0).integers(4096, size=(*RAMP.shape, 3), dtype=np.uint16)
    path = write(tmp_path / "a.tif", np.dstack([noise, TWELVE_BITS[..., [0, 0]]]))
    assert np.abs(np.asarray(read_unscaled(path))[..., 0] - RAMP).max() <= 1
