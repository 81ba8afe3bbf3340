import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import jpeg8_encode
from PIL import Image, ImageOps

from qd4v_core.data.decoding.frames import find_frame
from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.decoding.survey import check_images, look_at, within_memory
from qd4v_core.errors import InputError

Y, X = np.mgrid[:32, :48]
FIVE = np.dstack([5 * X, 8 * Y, 2 * X + 4 * Y, 255 - 3 * X, 200 - 6 * Y]).astype(np.uint8)
RGB, GREY = FIVE[..., :3], FIVE[..., [0, 0, 0]]
WHITE = {"u1": 255, "u2": 65535, "u4": 65535, "f4": 1, "f8": 1}


def write(path, values, dtype="u1", planar=False, photometric="minisblack", **options):
    """With no description, as GDAL writes it: the tags alone say what the file holds."""
    values = values * (WHITE[dtype] / 255)
    if values.ndim == 3:
        values = np.moveaxis(values, 2, 0) if planar else values
        options["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(path, values.astype(dtype), photometric=photometric, metadata=None, **options)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", WHITE)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_three_bands_are_rgb_in_any_layout(path, compression, dtype, planar, photometric):
    write(path, RGB, dtype, planar, photometric, compression=compression)
    assert np.array_equal(read_image(path), RGB)


@given(
    bands=st.tuples(*[st.integers(1, 5)] * 3),
    dtype=st.sampled_from(list(WHITE)),
    planar=st.booleans(),
    bigtiff=st.booleans(),
    byteorder=st.sampled_from("<>"),
    tile=st.sampled_from([None, (16, 16)]),
    compression=st.sampled_from([None, "lzw", "zstd", "packbits"]),
)
def test_named_bands_are_red_green_and_blue(
    tmp_path_factory, bands, dtype, planar, bigtiff, byteorder, tile, compression
):
    options = {"bigtiff": bigtiff, "byteorder": byteorder, "tile": tile, "compression": compression}
    path = write(tmp_path_factory.getbasetemp() / "five.tif", FIVE, dtype, planar, **options)
    assert np.array_equal(read_image(path, bands), FIVE[..., np.subtract(bands, 1)])


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_white_is_zero_at_any_depth(path, dtype):
    write(path, 255 - GREY[..., 0], dtype, photometric="miniswhite")
    assert np.array_equal(read_image(path), GREY)


@pytest.mark.parametrize(("count", "photometric"), [(2, "minisblack"), (4, "rgb"), (5, "rgb")])
def test_no_band_is_dropped_without_a_word(path, count, photometric):
    extras = ["unspecified"] * (count - (3 if photometric == "rgb" else 1))
    write(path, FIVE[..., :count], photometric=photometric, extrasamples=extras)
    with pytest.raises(InputError, match=f"has {count} bands. Pass --bands R,G,B"):
        check_images([path])
    assert look_at(path, (1, 2, count)).size == (48, 32)
    with pytest.raises(InputError, match=f"has {count} bands, but --bands names band 6"):
        read_image(path, (1, 2, 6))


def test_alpha_is_dropped_unless_it_is_named(path):
    write(path, FIVE[..., :4], photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(read_image(path), RGB)
    assert np.array_equal(read_image(path, (4, 1, 2)), FIVE[..., [3, 0, 1]])


def test_the_header_of_many_bands_is_read_without_naming_any(path):
    write(path, FIVE, extratags=[(274, "H", 1, 6)])
    with within_memory(path):
        assert find_frame(path, "labels", (48, 32), "auto").upright == (32, 48)


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *(("1", x) for x in (None, "group4")),
        *((x, "tiff_lzw") for x in ("P", "LA", "CMYK", "YCbCr")),
        *((x, "jpeg") for x in ("L", "RGB", "YCbCr")),
    ],
)
def test_what_pillow_writes_reads_as_pillow_reads_it(path, mode, compression, orientation):
    image = Image.fromarray(RGB).convert(mode)
    image.save(path, compression=compression, tiffinfo={274: orientation})
    with path.open("rb") as file, Image.open(file) as theirs:
        assert np.array_equal(read_image(path), ImageOps.exif_transpose(theirs).convert("RGB"))


@pytest.mark.parametrize(("layout", "photometric"), [("separate", "rgb"), ("contig", "minisblack")])
def test_jpeg_bands_that_are_not_ycbcr_keep_their_colours(path, layout, photometric):
    if layout == "separate":
        strips, shape = [jpeg8_encode(RGB[..., i].copy(), 95) for i in range(3)], (3, 32, 48)
    else:  # as in GDAL's files, nothing in the stream says that its bands are not YCbCr
        strips = [jpeg8_encode(RGB.copy(), 95, colorspace="unknown", outcolorspace="unknown")]
        shape = RGB.shape
    options = {"planarconfig": layout, "photometric": photometric, "rowsperstrip": 32}
    tifffile.imwrite(path, iter(strips), shape=shape, dtype="u1", compression="zlib", **options)
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.JPEG)
    assert np.abs(np.asarray(read_image(path), int) - RGB).mean() < 2


def test_uncompressed_ycbcr_is_converted(path):
    Image.fromarray(RGB).convert("YCbCr").save(path)
    assert np.abs(np.asarray(read_image(path), int) - RGB).max() < 4


def test_previews_and_maps_of_valid_pixels_are_passed_over(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB[::4, ::4], subfiletype=1, metadata=None)
        file.write(RGB, metadata=None)
        file.write(X > 3, subfiletype=4, photometric="mask", metadata=None)
        file.write(RGB[::2, ::2], metadata=None)
    assert np.array_equal(read_image(path), RGB)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_pages_are_bands_only_if_the_file_calls_them_channels(path, kind):
    pages, options = np.moveaxis(FIVE, 2, 0), {kind: True, "photometric": "minisblack"}
    tifffile.imwrite(path, pages, metadata={"axes": "CYX"}, **options)
    assert np.array_equal(read_image(path, (5, 1, 2)), FIVE[..., [4, 0, 1]])
    tifffile.imwrite(path, pages, metadata={"axes": "ZYX"}, **options)
    with pytest.raises(InputError, match="stack of pages"):
        read_image(path, (5, 1, 2))


@pytest.mark.parametrize("nodata", ["-9999", "nan", "-3.4028234663852886e+38"])
def test_declared_nodata_is_black_and_other_strays_are_refused(path, caplog, nodata):
    values = np.where(X < 4, float(nodata), GREY[..., 0] / 255).astype(np.float32)
    tifffile.imwrite(path, values, extratags=[(42113, "s", 0, nodata)])
    assert np.array_equal(read_image(path), GREY * (X >= 4)[..., None])
    assert not caplog.text
    tifffile.imwrite(path, values)
    with pytest.raises(InputError, match="white is unknown"):
        read_image(path)


@pytest.mark.parametrize(("side", "cause"), [(13_300, "175 megapixels"), (13_000, "3,000 MB")])
def test_the_size_is_refused_from_the_header(path, side, cause):
    with tifffile.TiffFile(write(path, FIVE, "f4"), mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(side)
    with pytest.raises(InputError, match=cause):
        read_image(path, (1, 2, 3))


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_a_file_that_is_cut_off_is_refused(path, compression):
    write(path, RGB, photometric="rgb", compression=compression)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="Replace or remove"):
        read_image(path)
