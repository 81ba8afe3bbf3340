import json
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from samples import slow

import qd4v
from qd4v_dense.inference.segmenters import Segmenting
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_tools.scenes import draw_scene

NTSC = Fraction(30000, 1001)


def write_video(path, count=12, rate=NTSC, size=(96, 64), codec="libx264", times=None, **options):
    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream(codec, rate, {"g": "5"})
        context = stream.codec_context
        context.width, context.height = size
        context.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "bgr0"}.get(codec, "yuv420p")
        for index in range(count):
            frame = av.VideoFrame.from_image(draw_scene(size, index)[0])
            frame.pts = times[index] if times else index
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def frames_of(path):
    with av.open(str(path)) as video:
        return [(x.time, x.to_image()) for x in video.decode(video=0)], video.streams[
            0
        ].average_rate


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("à b.MP4", {}),
        ("odd.mkv", {"codec": "ffv1", "size": (95, 63), "rate": Fraction(25)}),
        ("old.avi", {"codec": "mjpeg", "rate": Fraction(7)}),
    ],
)
def test_each_frame_gets_a_mask_and_a_place_in_the_overlay(seg_run, tmp_path, name, flags):
    video = write_video(tmp_path / name, **flags)
    masks, model = qd4v.predict(seg_run, video, out=tmp_path), qd4v.load(seg_run)
    assert [x.name for x in masks] == [f"{video.stem}_{i:06}.png" for i in range(12)]
    drawn, rate = frames_of(tmp_path / "overlays" / f"{video.stem}.mp4")
    assert rate == flags.get("rate", NTSC)
    for mask, (_, frame), (_, shown) in zip(masks, frames_of(video)[0], drawn, strict=True):
        result = model(frame)
        assert (np.asarray(Image.open(mask)) == result.mask).mean() > 0.999
        assert np.abs(np.asarray(shown, int) - result.plot()).mean() < 12


def test_uneven_frames_keep_their_times(det_run, tmp_path):
    video = write_video(tmp_path / "a.mp4", 5, Fraction(10), times=[0, 1, 2, 7, 8])
    entries = json.loads(qd4v.predict(det_run, video, out=tmp_path / "out")[0].read_text())
    times = [0, 0.1, 0.2, 0.7, 0.8]
    assert dict.fromkeys((x["frame"], x["seconds"]) for x in entries) == dict.fromkeys(
        enumerate(times)
    )
    assert [x for x, _ in frames_of(tmp_path / "out/overlays/a.mp4")[0]] == pytest.approx(
        times, abs=0.01
    )


def test_a_phones_video_is_turned_upright(readout_run, seg_run, tmp_path):
    content = write_video(tmp_path / "a.mp4", 2).read_bytes()
    # A track's header has a matrix of 16.16 numbers, 44 bytes after its name. This turns clockwise.
    at, turn = content.index(b"tkhd") + 44, np.array([0, 1, 0, -1, 0], ">i4") * 65536
    (tmp_path / "b.mp4").write_bytes(
        content[:at] + turn.astype(">i4").tobytes() + content[at + 20 :]
    )
    first, _ = qd4v.predict(seg_run, tmp_path / "b.mp4", out=tmp_path / "out")
    upright = frames_of(tmp_path / "a.mp4")[0][0][1].transpose(Image.Transpose.ROTATE_270)
    assert (np.asarray(Image.open(first)) == qd4v.load(seg_run)(upright).mask).mean() > 0.999
    (table,) = qd4v.predict(readout_run, tmp_path / "b.mp4", out=tmp_path / "rows")
    assert table.read_text().count("b_00000") == 2


@pytest.mark.parametrize("key", ["yolo", slow("voc"), slow("labelme"), "cvat"])
def test_pre_labels_come_with_the_frames(det_run, tmp_path, key):
    video = write_video(tmp_path / "a.mp4", 24, Fraction(1))  # long enough to cut into stretches
    qd4v.predict(det_run, video, out=tmp_path / "out", format=key)
    assert qd4v.check(tmp_path / "out", out=tmp_path / "checked")["images"] == {"train": 24}


@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {"codec": "mjpeg"})],
)
def test_a_cut_off_video_keeps_its_first_frames(seg_run, tmp_path, refused, name, flags):
    video = write_video(tmp_path / name, 40, Fraction(10), **flags)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "is cut off" in refused("predict", seg_run, video, "--out", tmp_path / "out")
    masks = list((tmp_path / "out").glob("*.png"))
    assert 5 < len(masks) == len(frames_of(tmp_path / "out/overlays/a.mp4")[0]) < 40


def test_what_is_no_video_is_named(seg_run, tmp_path, refused):
    video, out = write_video(tmp_path / "a.mp4", 3), ["--out", tmp_path / "out"]
    assert "such as a.mp4" in refused("predict", seg_run, tmp_path, *out)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:900])
    (tmp_path / "empty.avi").touch()
    for name in ("list.mp4", "cut.mp4", "empty.avi"):
        assert f"{name}: is cut off, or is no video" in refused(
            "predict", seg_run, tmp_path / name, *out
        )
    assert not (tmp_path / "out").exists()


def test_a_stopped_video_is_whole_and_goes_on(seg_run, tmp_path, monkeypatch):
    video, seen, predict = write_video(tmp_path / "a.mp4"), [], Segmenting.__call__
    monkeypatch.setattr(Predictor, "batch_size", lambda *_: 2)

    def counted(self, images):
        seen.extend(images)
        if len(seen) == 8:
            raise KeyboardInterrupt
        return predict(self, images)

    def checksums(out):
        return {x.name: zlib.crc32(x.read_bytes()) for x in out.rglob("a*.*")}

    qd4v.predict(seg_run, video, out=tmp_path / "whole")
    monkeypatch.setattr(Segmenting, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        qd4v.predict(seg_run, video, out=tmp_path / "out")
    assert len(frames_of(tmp_path / "out/overlays/a.mp4")[0]) == 4
    qd4v.predict(seg_run, video, out=tmp_path / "out")
    assert len(seen) == 8 + 8
    assert checksums(tmp_path / "out") == checksums(tmp_path / "whole")


def test_the_frames_after_a_damaged_one_are_kept(seg_run, tmp_path, refused):
    video = write_video(tmp_path / "a.mp4", 20)
    with av.open(str(video)) as opened:
        spoilt = list(opened.demux(video=0))[6]
    with video.open("r+b") as file:
        file.seek(spoilt.pos)
        file.write(b"\xff" * spoilt.size)
    assert "or damaged" in refused("predict", seg_run, video, "--out", tmp_path / "out")
    assert 15 <= len(list((tmp_path / "out").glob("*.png"))) < 20
