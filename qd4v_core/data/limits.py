"""What is refused for its size. docs/images-and-text.md states each figure."""

from qd4v_core.errors import InputError

MEGAPIXELS = 175
DECODED_MB = 3000  # all the bands of one TIFF
CLASSES = {"segmentation": 255, "detection": 10_000, "classification": 50_000}
DATA_SET_MB = 2000  # a file for a whole data set: JSON, CSV or a list
SMALL_FILE_MB = 32  # one image's XML or text, or a list of classes


def require_classes(count: int, task: str, where: object) -> None:
    if count > CLASSES[task]:
        raise InputError(
            f"{where} has {count:,} classes, and {task} takes up to {CLASSES[task]:,}. "
            "Check that these are classes and not ids, or merge some."
        )
