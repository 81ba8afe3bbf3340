"""Reads a video's frames, and writes others at the same times, through PyAV."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from qd4v_core.data.decoding.images import is_animation, open_image
from qd4v_core.data.decoding.kinds import ANIMATIONS
from qd4v_core.data.finding.files import open_file
from qd4v_core.errors import InputError
from qd4v_core.prediction.display import turn_of
from qd4v_core.shrinking import raise_if_out_of_memory

VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".flv", ".ogv", ".3gp"),
)
# Not all that FFmpeg knows: a playlist would have it open other files, or addresses.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg,m4v,gif,apng"
# With AVX-512 and threads, x264's macroblock tree gives the same frames other bytes now and then.
_X264 = {"crf": "20", "preset": "veryfast", "mbtree": "0"}
_TICKS = 20  # of the written video's clock in a frame, for frames that come unevenly
_BT601 = 6  # FFmpeg's number for the colours that RGB is converted to
_SLACK = 0.25  # seconds by which a video may be shorter than its header says


def is_video(path: Path) -> bool:
    """An animated GIF or PNG is one too."""
    if path.suffix.lower() not in ANIMATIONS:
        return path.suffix.lower() in VIDEOS
    with open_image(path) as stored:
        return is_animation(stored) and stored.format in ("GIF", "PNG")


class VideoReader:
    """Once `frames` has ended, `problem` says why that was too early, if it was."""

    def __init__(self, path: Path) -> None:
        import av

        self.path, self.problem, self.most_frames = path, "", 0
        with self._opened() as (container, stream):
            self.rate = Fraction(stream.average_rate or stream.guessed_rate or 25)
            self.rate = self.rate.limit_denominator(1001)
            self.aspect = stream.sample_aspect_ratio
            self._stated = _stated_seconds(container, stream)
            with suppress(av.FFmpegError):  # which decoding meets again
                for packet in container.demux(stream):
                    self.most_frames += bool(packet.size)
        if (first := next(self.frames(), None)) is None:
            raise InputError(f"{path}: has no frame that can be read. Copy or record it again.")
        if self.aspect and turn_of(first[0])[1] in (90, 270):
            self.aspect = 1 / Fraction(self.aspect)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import av

        with open_file(self.path) as file:
            try:
                options = {"format_whitelist": _CONTAINERS}
                # A title that is not UTF-8 stops the older versions.
                older = int(av.__version__.partition(".")[0]) < 19
                lenient: Any = {"metadata_errors": "ignore"} if older else {}
                container = av.open(file, "r", options=options, **lenient)
            except (av.FFmpegError, OSError) as error:
                raise_if_out_of_memory(error, self.path)
                raise InputError(
                    f"{self.path}: is cut off, or is no video ({error.strerror}). An MP4 file "
                    "whose end is missing has no index of its frames. Copy or record it again."
                ) from None
            with container:
                if not container.streams.video:
                    raise InputError(f"{self.path}: has no video in it. Pass a file that does.")
                yield container, container.streams.best("video")

    def frames(self) -> Iterator[tuple[Any, float]]:
        """Each with its time in seconds, from the first one's."""
        step, causes = 1 / float(self.rate), set[str]()
        count, first, seconds, end = 0, None, -step, 0.0
        with self._opened() as (container, stream):
            for frame, time in _decoded(container, stream, causes):
                count += 1
                first = time if first is None else first
                stated = time is not None and time - first > seconds
                seconds = time - first if stated else seconds + step
                end = seconds + max(step, float((frame.duration or 0) * stream.time_base))
                yield frame, seconds
        if end < self._stated - max(_SLACK, 3 * step):
            causes.add(f"its header promises {self._stated:.1f} seconds")
        if causes:
            self.problem = (
                f"{self.path}: is cut off or damaged ({min(causes)}). {count} frames could be read."
            )


def _decoded(container: Any, stream: Any, causes: set[str]) -> Iterator[tuple[Any, Any]]:
    """Each with any time that it has. A damaged packet is passed over, and noted in `causes`.

    AVI and ASF have only the times of packets, which B-frames take out of the order of showing.
    So there the nth frame takes the nth packet's time.
    """
    import av

    def packets() -> Iterator[Any]:
        try:
            yield from container.demux(stream)
        except av.FFmpegError as error:
            causes.add(str(error.strerror))
            yield None  # for the frames that the decoder still holds

    by_packet = container.format.name in ("avi", "asf")
    waiting: deque[float] = deque()
    for packet in packets():
        if packet is not None and packet.is_corrupt:
            causes.add("some of its data is missing")
        try:
            frames = stream.decode(packet)
        except av.FFmpegError as error:
            causes.add(str(error.strerror))
            continue
        if by_packet and packet is not None and packet.dts is not None:
            waiting.append(float(packet.dts * stream.time_base))
        for frame in frames:
            yield frame, waiting.popleft() if waiting else frame.time


def _stated_seconds(container: Any, stream: Any) -> float:
    """0 if the header does not say. The container's own length may be a longer soundtrack's."""
    if not container.format.name.startswith(("mov", "matroska", "avi")):
        return 0
    if container.format.name == "avi":  # FFmpeg shortens its duration to fit the file
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    start = float((stream.start_time or 0) * stream.time_base)
    with suppress(KeyError, ValueError):  # Matroska's
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        return 3600 * hours + 60 * minutes + seconds - start
    return (container.duration or 0) / 1e6 - start if len(container.streams) == 1 else 0


@contextmanager
def writing_video(
    target: AbstractContextManager[Path], like: VideoReader, size: tuple[int, int]
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Gives a function that adds a frame at a time in seconds. If the work is stopped, the frames
    so far still make a whole file. `target` gives the path, and puts the file in place.
    """
    import av

    tick, last, stopped = 1 / (like.rate * _TICKS), -1, None
    with (
        target as partial,
        partial.open("wb") as file,
        av.open(file, "w", "mp4") as video,
    ):
        codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
        stream: Any = video.add_stream(codec, like.rate, dict(_X264))
        context = stream.codec_context
        context.width, context.height = size
        # The usual layout of colours needs even sides.
        context.pix_fmt = "yuv444p" if codec == "libx264" and (size[0] | size[1]) % 2 else "yuv420p"
        context.time_base, context.colorspace = tick, _BT601
        if like.aspect:
            context.sample_aspect_ratio = like.aspect

        def add(image: Image.Image, seconds: float) -> None:
            nonlocal last
            frame, place = av.VideoFrame.from_image(image.resize(size)), seconds * like.rate
            place = round(place) if abs(place - round(place)) < 0.1 else place
            frame.pts = last = max(last + 1, round(place * _TICKS))
            frame.time_base = tick
            write(stream.encode(frame))

        def write(packets: list[Any]) -> None:
            for packet in packets:
                packet.duration = round(1 / (like.rate * packet.time_base))
                video.mux(packet)

        try:
            yield add
        except KeyboardInterrupt as stop:
            if last < 0:
                raise
            stopped = stop
        write(stream.encode())
    if stopped:
        raise stopped
