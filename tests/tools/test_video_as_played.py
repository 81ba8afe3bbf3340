"""A video's frames have the colours, the side up and the times that a player gives them."""

import json
import zlib
from contextlib import nullcontext
from fractions import Fraction
from importlib.metadata import version

import av
import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image
from samples import ROOT

import qd4v
from qd4v_core.prediction.sources import Frames
from qd4v_core.prediction.videos import VideoReader, writing_video
from qd4v_tools.scenes import draw_scene

COLOURS = np.array(
    [[200, 60, 50], [60, 170, 70], [50, 70, 190], [220, 200, 80], [128, 128, 128], [30, 30, 30]]
)
BT709_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
BT2020, BT709 = np.array([0.2627, 0.6780, 0.0593]), np.array([0.2126, 0.7152, 0.0722])


def read(path):
    return [(item.named.seconds, item.read()) for item in Frames(path, None).items()]


def pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(nits):
    scene = nits / 1000 * ((nits / 1000) @ BT2020)[..., None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def write_patches(path, signal, weights, codec, **tags):
    """A square for each row of R'G'B', as 10-bit Y'CbCr in the narrow range of ITU-R BT.2100."""
    luma = signal @ weights
    blue, red = ((signal[:, i] - luma) / (2 - 2 * weights[i]) for i in (2, 0))
    planes = [(64 + 876 * luma, 32), (512 + 896 * blue, 16), (512 + 896 * red, 16)]
    with av.open(str(path), "w") as video:
        options = (
            {"crf": "4", "x265-params": "log-level=none:bframes=0"} if codec == "libx265" else {}
        )
        context = (stream := video.add_stream(codec, 10, options)).codec_context
        context.width, context.height, context.pix_fmt = 32 * len(signal), 32, "yuv420p10le"
        frame = av.VideoFrame(context.width, 32, "yuv420p10le")
        for key, value in {**tags, "color_range": 1}.items():
            setattr(context, key, value)
            setattr(frame, key, value)
        for plane, (values, side) in zip(frame.planes, planes, strict=True):
            rows = np.zeros((side, plane.line_size // 2), "<u2")
            rows[:, : plane.width] = np.rint(values).repeat(side)
            plane.update(rows.tobytes())
        video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return np.asarray(read(path)[0][1], int)[16, 16::32]


@pytest.mark.parametrize(("name", "codec"), [("a.mov", "libx265"), ("a.mkv", "ffv1")])
@pytest.mark.parametrize(("curve", "number"), [(pq, 16), (hlg, 18)])
def test_hdr_is_mapped_to_the_colours_of_an_ordinary_video(tmp_path, name, codec, curve, number):
    nits = 203 * (COLOURS / 255) ** 2.2 @ np.transpose(BT709_TO_BT2020)
    highlights = np.outer([203, 400, 1000], np.ones(3))
    tags = {"color_trc": number, "color_primaries": 9, "colorspace": 9}
    signal = curve(np.concatenate([nits, highlights]))
    found = write_patches(tmp_path / name, signal, BT2020, codec, **tags)
    assert np.abs(found[:-3] - COLOURS).max() <= 4
    assert 240 <= found[-3, 1] < found[-2, 1] < found[-1, 1]


def test_hd_video_has_its_own_colours(tmp_path):
    tags = {"color_trc": 1, "color_primaries": 1, "colorspace": 1}
    found = write_patches(tmp_path / "a.mkv", COLOURS / 255, BT709, "ffv1", **tags)
    assert np.abs(found - COLOURS).max() <= 3


def test_the_releases_of_pyav_that_give_other_colours_are_not_allowed():
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    (wanted,) = [Requirement(x.strip(' ",')) for x in lines if x.strip().startswith('"av>')]
    assert list(wanted.specifier.filter(["14.4", "15.1", "16.1", "17.0", "17.1"])) == ["17.1"]
    assert version("av") in wanted.specifier


def write_video(path, times, codec="libx264", **options):
    with av.open(str(path), "w") as video:
        context = (stream := video.add_stream(codec, 10, options)).codec_context
        context.width, context.height, context.pix_fmt = 96, 64, "yuv420p"
        for time in times:
            frame = av.VideoFrame.from_image(draw_scene((96, 64), 0)[0].rotate(time))
            frame.pts = time
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


@pytest.mark.parametrize("across", [1, -1])
@pytest.mark.parametrize("down", [1, -1])
@pytest.mark.parametrize("exchanged", [False, True])
def test_a_display_matrix_may_turn_and_mirror(tmp_path, across, down, exchanged):
    content = write_video(tmp_path / "a.mp4", [0]).read_bytes()
    # ISO/IEC 14496-12: the track header's a, b, u, c, d take (x, y) to (a x + c y, b x + d y).
    matrix = [0, down, 0, across, 0] if exchanged else [across, 0, 0, 0, down]
    start = content.index(b"tkhd") + 44
    numbers = (np.array(matrix) * 65536).astype(">i4").tobytes()
    (tmp_path / "b.mp4").write_bytes(content[:start] + numbers + content[start + 20 :])
    stored = np.asarray(read(tmp_path / "a.mp4")[0][1])
    expected = (stored.swapaxes(0, 1) if exchanged else stored)[::down, ::across]
    assert np.array_equal(read(tmp_path / "b.mp4")[0][1], expected)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv", "a.ts", "a.flv", "a.wmv"])
@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_b_frames_have_the_times_at_which_they_are_shown(tmp_path, name, codec):
    if (name, codec) == ("a.flv", "mpeg4"):
        codec = "flv"
    options = {"bf": "3", "b_strategy": "0"} if codec != "flv" else {}
    video = write_video(tmp_path / name, range(14), codec, **options)
    assert [seconds for seconds, _ in read(video)] == pytest.approx(np.arange(14) / 10, abs=1e-3)


def test_the_frames_that_an_avi_file_dropped_leave_a_gap(tmp_path):
    video = write_video(tmp_path / "a.avi", [0, 1, 2, 7, 8], "mpeg4")
    assert [seconds for seconds, _ in read(video)] == [0, 0.1, 0.2, 0.7, 0.8]


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_an_animation_is_predicted_as_a_video(det_run, seg_run, tmp_path, name):
    frames = [draw_scene((96, 64), seed)[0].quantize(64) for seed in range(5)]
    first, *rest = frames = [frame.convert("RGB") for frame in frames]
    durations = [100, 100, 500, 100, 100]
    first.save(path := tmp_path / name, save_all=True, append_images=rest, duration=durations)
    masks, model = qd4v.predict(seg_run, path, out=tmp_path / "masks"), qd4v.load(seg_run)
    assert len(masks) == 5
    for mask, frame in zip(masks, frames, strict=True):
        assert (np.asarray(Image.open(mask)) == model(frame).mask).mean() > 0.99
    entries = json.loads(qd4v.predict(det_run, path, out=tmp_path / "boxes")[0].read_text())
    assert sorted({entry["seconds"] for entry in entries}) == [0, 0.1, 0.2, 0.7, 0.8]
    with pytest.raises(qd4v.InputError, match="is an animation"):
        model(path)

    first.save(path)
    assert [x.name for x in qd4v.predict(seg_run, path, out=tmp_path / "still")] == ["a.png"]


def test_the_same_frames_always_make_the_same_file(tmp_path):
    """x264's macroblock tree depended on what lay in memory, on processors with AVX-512."""
    like = VideoReader(write_video(tmp_path / "a.mp4", [0]))
    like.rate = Fraction(30)
    frames = [draw_scene((96, 64), seed)[0] for seed in range(12)]
    chance, checksums = np.random.default_rng(0), set()
    for _ in range(100):
        litter = [chance.bytes(size) for size in chance.integers(10, 60_000, 60)]
        del litter
        with writing_video(nullcontext(tmp_path / "b.mp4"), like, (96, 64)) as add:
            for number, frame in enumerate(frames):
                add(frame, number / 30)
        checksums.add(zlib.crc32((tmp_path / "b.mp4").read_bytes()))
    assert len(checksums) == 1
