"""The images that ``qd4v predict`` is given: a file, a folder, or the frames of a video."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.decoding.images import as_rgb, read_image
from qd4v_core.data.decoding.survey import look_at, warn_of_darkness, within_memory
from qd4v_core.data.finding.files import find_files, find_images
from qd4v_core.data.finding.results import OVERLAYS, is_prelabel
from qd4v_core.errors import InputError, raise_problems, some
from qd4v_core.prediction.display import upright
from qd4v_core.prediction.videos import VIDEOS, VideoReader, is_video
from qd4v_core.prediction.writer import Named
from qd4v_core.progress import log

_SAMPLED = 3
_REMEDY = "Pass an image, a folder of images, or a video."


class Item(NamedTuple):
    named: Named
    read: Callable[[], Image.Image]


class Images:
    """`paths` has each image by its name, which is its path within the folder that was given."""

    def __init__(self, paths: dict[str, Path], bands: Bands | None) -> None:
        self.paths = paths
        self.names = list(paths)
        self.bands = bands
        self.size = self._sample()

    def _sample(self) -> tuple[int, int]:
        """A mistake that holds for every image is met before any work."""
        seen, problems = [], []
        for path in self.paths.values():
            try:
                seen.append(look_at(path, self.bands))
            except InputError as error:
                problems.append(str(error))
            if len(seen) == _SAMPLED:
                break
        if not seen:
            raise_problems(f"{len(problems)} of {len(problems)} cannot be used:", problems)
        warn_of_darkness(seen)
        return max((x.size for x in seen), key=lambda size: size[0] * size[1])

    def stamp(self, name: str) -> str:
        return _stamp(self.paths[name])

    def items(self, skipped: Collection[str] = ()) -> Iterator[Item]:
        for name in (name for name in self.names if name not in skipped):
            yield Item(Named(name), partial(self._read, self.paths[name]))

    def _read(self, path: Path) -> Image.Image:
        with within_memory(path):
            return read_image(path, self.bands)


class Frames:
    """They are named as if they were files, after the video and their number."""

    def __init__(self, path: Path, bands: Bands | None) -> None:
        self.video = VideoReader(path)
        self.bands = bands
        self._stamp = _stamp(path)
        self.names = [f"{path.stem}_{number:06}.jpg" for number in range(self.video.most_frames)]
        self.paths = dict.fromkeys(self.names, path)
        self.seconds: dict[str, float] = {}  # of the frames that have been reached
        self.size = next(self.items()).read().size

    def stamp(self, name: str) -> str:
        return self._stamp

    def items(self, skipped: Collection[str] = ()) -> Iterator[Item]:
        frames = zip(self.video.frames(), self.names, strict=False)
        for number, ((frame, seconds), name) in enumerate(frames):
            self.seconds[name] = round(seconds, 6)
            if name not in skipped:
                yield Item(Named(name, number, self.seconds[name]), partial(self._read, frame))

    def _read(self, frame: object) -> Image.Image:
        image = upright(frame)
        return image if self.bands is None else as_rgb(image, self.video.path, self.bands)


def open_source(
    source: Path, out: Path, bands: Bands | None, mirrored: bool, apart: bool, home: Path | None
) -> Images | Frames:
    """`mirrored` results have a file for each image, under another extension. Those that are
    images themselves must lie `apart` from their sources. Images that lie in a data set's `home`
    for them already are named from there.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. {_REMEDY}")
    if source.is_file() and is_video(source):
        return Frames(source, bands)
    if source.is_dir():
        base = source
        images = [x for x in find_images(source) if not (x.suffix == ".png" and is_prelabel(x))]
    else:
        base = source.parent
        images = [source]
    if apart and base.resolve() in (out.resolve(), (out / OVERLAYS).resolve()):
        raise InputError(
            f"The results would be mixed with the images in {base}. Choose another --out."
        )
    if base.resolve() in out.resolve().parents and source.is_dir():
        images = _outside(out, images)
    videos = [path.name for path in find_files(source, VIDEOS)] if source.is_dir() else []
    if not images:
        remedy = f"Pass one of its videos, such as {videos[0]}." if videos else _REMEDY
        raise InputError(f"{source} holds no images. {remedy}")
    if videos:
        log.warning(f"Left out {some(videos, 5)}. A video is predicted by naming its file.")

    claims = defaultdict(list)
    for image in images if mirrored else ():
        claims[image.with_suffix("")].append(str(image))
    clashes = [" and ".join(names) for names in claims.values() if len(names) > 1]
    raise_problems("These images would share one result's file. Rename one of each:", clashes)
    names = [image.relative_to(base) for image in images]
    if home is not None and all((base.resolve() / x).is_relative_to(home.resolve()) for x in names):
        names = [(base.resolve() / name).relative_to(home.resolve()) for name in names]
    return Images({name.as_posix(): x for name, x in zip(names, images, strict=True)}, bands)


def _outside(out: Path, images: list[Path]) -> list[Path]:
    """Predicted masks and overlays are gone from `images` already."""
    home = out.resolve()
    under = {path for path in images if path.parent.resolve().is_relative_to(home)}
    named = some([str(path) for path in sorted(under)], 5)
    if under and len(under) == len(images):
        raise InputError(f"Every image lies under --out: {named}. Choose another --out.")
    if under:
        log.warning(
            f"Left out {len(under)} images that lie under --out: {named}. "
            "To predict them too, choose another --out."
        )
    return [path for path in images if path not in under]


def _stamp(path: Path) -> str:
    with suppress(OSError):  # reading it will say why
        return f"{path.stat().st_size}-{path.stat().st_mtime_ns}"
    return ""
