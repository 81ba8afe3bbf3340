"""``qd4v predict`` for a readout."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from qd4v_dense.data.sources import name_images
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.ownership import Outputs, write_text
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.core.reports import as_csv
from qd4v_pretrain.data.decoding.bands import Bands
from qd4v_pretrain.data.decoding.survey import check_images
from qd4v_tools.readout.data.dataset import ImageRef
from qd4v_tools.readout.features import extract
from qd4v_tools.readout.store import Readout, load_readout

_FIRST = ["file_name", "prediction"]
_CHUNK = 2048


def predict_table(
    run: Path, source: Path, out: Path, device: str, bands: Bands | None = None
) -> list[Path]:
    chosen_device, readout, path = choose_device(device), load_readout(run), out / "predictions.csv"
    named = name_images(source, out, one_file=True)
    bands = bands or readout.settings.bands
    images = [ImageRef(name.as_posix(), file, bands=bands) for file, name in named.items()]
    outputs = Outputs(out, [path.name], familiar=_is_prediction)
    check_images(list(named), bands)

    more = ["probability"] if readout.kind == "classes" else readout.names
    rows: list[Sequence[object]] = [[*_FIRST, *more]]
    with outputs:
        for start in range(0, len(images), _CHUNK):
            some = images[start : start + _CHUNK]
            seen = (readout.ensemble, some, readout.view, readout.pooling.parts)
            features = extract(*seen, chosen_device, dtype=readout.settings.dtype_on(chosen_device))
            rows += _rows(readout, some, readout.predict(features)[-1])
        write_text(path, as_csv(rows))
    log.info(f"Wrote {len(images)} predictions to {path}.")
    return [path]


def _is_prediction(path: Path) -> bool:
    return path.read_bytes().startswith(",".join([*_FIRST, ""]).encode())


def _rows(
    readout: Readout, images: Sequence[ImageRef], predictions: Tensor
) -> Iterator[list[object]]:
    for image, own in zip(images, predictions, strict=True):
        if readout.kind == "classes":
            yield [image.name, readout.names[int(own.argmax())], own.max().item()]
            continue
        if readout.kind == "keypoints":
            own = (own.view(-1, 2) * own.new_tensor(image.read().size)).flatten()
        values = own.tolist()
        yield [image.name, values[0] if len(values) == 1 else str(values), *values]
