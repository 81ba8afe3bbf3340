"""The endings of image files: those that are read, and those that are only named."""

from collections.abc import Iterable
from pathlib import Path

from qd4v_pretrain.core.errors import some
from qd4v_pretrain.core.progress import log, warnings_so_far

JPEG_2000 = (".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx")
IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".webp", ".gif"),
    *(".tif", ".tiff", ".btf", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
    *(".dcm", ".dicom", ".ima", *JPEG_2000),
)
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
UNREAD_IMAGES = tuple(ending for endings, _ in _UNREAD.values() for ending in endings)


def why_unread(path: Path | str) -> str | None:
    """The cause and the remedy, if its name is that of an image that cannot be read."""
    for kind, (endings, remedy) in _UNREAD.items():
        if str(path).lower().endswith(endings):
            return f"QD4V reads no {kind} of this format. {remedy}"
    return None


def name_unread_images(paths: Iterable[Path]) -> None:
    """Once, however often a command lists their folder."""
    by_cause: dict[str, list[str]] = {}
    for path in sorted(paths):
        if (cause := why_unread(path)) is not None:
            by_cause.setdefault(cause, []).append(str(path))
    for cause, names in by_cause.items():
        message = f"Left out {some(names, 5)}. {cause}."
        if message not in warnings_so_far():
            log.warning(message)
