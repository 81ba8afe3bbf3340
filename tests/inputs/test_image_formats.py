"""JPEG 2000, DICOM and HEIC are read, and other images are named, in every command."""

import shutil

import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from samples import turned

import qd4v
from qd4v_core.data.decoding.images import read_image

Y, X = np.mgrid[:64, :96]
RGB = np.dstack([2 * X, 3 * Y, 255 - X - Y]).astype(np.uint8)
GREY = RGB[..., 0]


def write_dicom(path, values, kind="MONOCHROME2", bits=8, compression=None, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID, data.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    data.set_pixel_data(values, kind, bits)
    data.update(tags)
    if compression:
        data.compress(compression)
    data.save_as(path, enforce_file_format=True)
    return path


def write(path, pixels):
    if path.suffix == ".dcm":
        write_dicom(path, pixels, "RGB")
    elif path.suffix == ".HEIC":
        pillow_heif.from_pillow(Image.fromarray(pixels)).save(path, quality=-1, chroma=444)
    else:
        Image.fromarray(pixels).save(path)
    return path


@pytest.mark.parametrize("name", ["a.jp2", "a.j2k", "a.dcm", "a.HEIC"])
def test_they_have_their_colours_and_are_refused_if_cut_off(tmp_path, name):
    path = write(tmp_path / name, RGB)
    assert np.abs(np.asarray(read_image(path), int) - RGB).max() <= 2
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(qd4v.InputError, match=name):
        read_image(path)


def test_a_phones_heic_is_turned_once(tmp_path):
    stored = pillow_heif.from_pillow(Image.fromarray(np.rot90(RGB)))
    stored.save(tmp_path / "a.heic", quality=-1, chroma=444, exif=turned(6).tobytes())
    assert np.abs(np.asarray(read_image(tmp_path / "a.heic"), int) - RGB).max() <= 2


@pytest.mark.parametrize("compression", [None, uid.RLELossless])
@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(("bits", "dtype"), [(8, "u1"), (12, "u2")])
def test_a_radiograph_is_shown_as_its_header_says(tmp_path, bits, dtype, kind, compression):
    shown = 255 - GREY if kind == "MONOCHROME1" else GREY
    values = np.rint(shown * ((2**bits - 1) / 255)).astype(dtype)
    path = write_dicom(tmp_path / "a.dcm", values, kind, bits, compression)
    assert np.array_equal(read_image(path), np.dstack([GREY] * 3))


def test_scanners_agree_once_their_values_are_rescaled(tmp_path):
    from qd4v_core.data.decoding.bands import in_range
    from qd4v_core.data.decoding.run_range import settle_range

    units = np.rint(X * (2550 / 95)).astype(np.int16) - 1000
    padded = np.where(Y < 20, np.int16(-2000), units)
    shifted = (units + 1024).astype(np.uint16)
    first = write_dicom(tmp_path / "a.dcm", padded, bits=16, PixelPaddingValue=-2000)
    second = write_dicom(
        tmp_path / "b.dcm", shifted, bits=12, RescaleIntercept=-1024, RescaleSlope=1
    )
    found = settle_range([first, second], None)
    assert found == [-1000, 1550]
    a, b = (np.asarray(read_image(path, in_range(None, found))) for path in (first, second))
    assert np.array_equal(a[20:], b[20:])
    assert not a[:20].any()


def test_a_dicom_file_of_many_frames_is_refused(tmp_path):
    with pytest.raises(qd4v.InputError, match="stack of 2 frames"):
        read_image(write_dicom(tmp_path / "a.dcm", np.stack([GREY, GREY])))


def add_unread(folder):
    """A DNG file is a TIFF whose first page is a preview."""
    tifffile.imwrite(folder / "raw.DNG", RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0))])
    write_dicom(folder / "IM0001", GREY)
    (folder / "brain.nii.gz").write_bytes(bytes(9))
    (folder / "README").write_text("Notes")
    return ["raw.DNG", "IM0001", "brain.nii.gz"]


def test_predict_reads_or_names_every_image(seg_run, tmp_path, caplog):
    (folder := tmp_path / "new").mkdir()
    for name in ("a.png", "b.jp2", "c.dcm", "d.HEIC"):
        write(folder / name, RGB)
    unread = add_unread(folder)
    masks = qd4v.predict(seg_run, folder, out=tmp_path / "out")
    assert [path.stem for path in masks] == ["a", "b", "c", "d"]
    assert masks[0].read_bytes() == masks[1].read_bytes() == masks[2].read_bytes()
    assert [caplog.text.count(name) for name in (*unread, "README")] == [1, 1, 1, 0]
    with pytest.raises(qd4v.InputError, match="Develop them"):
        qd4v.predict(seg_run, folder / "raw.DNG", out=tmp_path / "raw")


@pytest.mark.parametrize("command", ["check", "linear_eval"])
def test_class_folders_count_them_or_name_them(tmp_path, labelled, backbone, caplog, command):
    def run(data, name):
        if command == "check":
            return qd4v.check(data, out=tmp_path / name)["images"]
        return qd4v.linear_eval(data=data, backbone=backbone, work_dir=tmp_path / name)["images"]

    other = shutil.copytree(labelled, tmp_path / "other")
    paths = sorted(x for x in (other / "val").rglob("*.*"))
    for path, ending in zip(paths, (".jp2", ".dcm", ".HEIC"), strict=False):
        write(path.with_suffix(ending), np.asarray(read_image(path)))
        path.unlink()
    unread = add_unread(paths[0].parent)
    assert run(other, "a") == run(labelled, "b")
    assert all(name in caplog.text for name in unread)
