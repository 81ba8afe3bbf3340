"""The endings of image files: those that are read, and those that are only named."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from qd4v_core.errors import some
from qd4v_core.progress import log, warnings_so_far

IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".webp", ".gif"),
    *(".tif", ".tiff", ".btf", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
    *(".dcm", ".dicom", ".ima", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
)
ANIMATIONS = (".gif", ".png", ".apng")  # which may be, and are then read as videos
CAMERA_RAW = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef"),
    *(".srw", ".x3f", ".3fr", ".iiq"),
)
_UNREAD = {
    "cameras' raw files": (CAMERA_RAW, "Develop them to JPEG or TIFF"),
    "slides or microscopes' own files": (
        (".svs", ".ndpi", ".mrxs", ".scn", ".vsi", ".czi", ".lif", ".nd2", ".lsm", ".oib"),
        "Export their tiles or planes as TIFF",
    ),
    "volumes": (
        (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mrc"),
        "Save their slices as TIFF or PNG",
    ),
    "images": (
        (
            *(".jxl", ".jxr", ".jls", ".exr", ".hdr", ".pfm", ".tga", ".pcx", ".dds", ".qoi"),
            *(".psd", ".xcf", ".fits", ".ecw", ".sid", ".ntf"),
        ),
        "Convert them to TIFF, PNG or JPEG",
    ),
}
_UNREAD_IMAGES = tuple(ending for endings, _ in _UNREAD.values() for ending in endings)
_NO_ENDING = re.compile(r"[^.]*|.*\.\d+")  # as scanners name their files: IM0001, or by a UID
_SNIFFED = 3  # of a folder's files with no ending
_RENAME = "DICOM files are found by their ending. Add .dcm to each"
ANY_ENDING = ("",)

Listing = Iterable[tuple[Path, list[str]]]  # folders, each with the names of its files


def why_unread(path: Path | str) -> str | None:
    """The cause and the remedy, if its name is that of an image that cannot be read."""
    for kind, (endings, remedy) in _UNREAD.items():
        if str(path).lower().endswith(endings):
            return f"QD4V reads no {kind} of this format. {remedy}"
    return None


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def sift(listing: Listing, endings: tuple[str, ...]) -> dict[Path, list[str]]:
    """Keeps the files that have such endings, and names the images among the others."""
    kept = {}
    unread = defaultdict(list)
    for folder, names in listing:
        kept[folder] = [name for name in names if name.lower().endswith(endings)]
        for name in names:
            if name.lower().endswith(_UNREAD_IMAGES):
                unread[why_unread(name)].append(str(folder / name))
        bare = [folder / name for name in names if _NO_ENDING.fullmatch(name)]
        bare = [path for path in bare if path.name != "DICOMDIR"]
        if any(map(_holds_dicom, bare[:_SNIFFED])):
            unread[_RENAME] += [str(path) for path in bare if _holds_dicom(path)]
    for cause, paths in unread.items():
        message = f"Left out {some(paths, 5)}. {cause}."
        if message not in warnings_so_far():  # a command may list its folder again
            log.warning(message)
    return kept


def _holds_dicom(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return is_dicom(file.read(132))
    except OSError:
        return False
