"""``qd4v predict`` for a readout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from qd4v_dense.data.sources import name_pictures
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.ownership import Outputs, write_text
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.core.reports import as_csv
from qd4v_pretrain.data.decoding.bands import Bands
from qd4v_pretrain.data.decoding.survey import check_pictures
from qd4v_tools.readout.data.dataset import Picture
from qd4v_tools.readout.features import extract
from qd4v_tools.readout.store import Readout, load_readout

_FIRST = ["file_name", "prediction"]
_CHUNK = 2048


def predict_table(
    run: Path, source: Path, out: Path, device: str, bands: Bands | None = None
) -> list[Path]:
    chosen_device, readout, path = choose_device(device), load_readout(run), out / "predictions.csv"
    named = name_pictures(source, out, one_file=True)
    bands = bands or readout.settings.bands
    pictures = [Picture(name.as_posix(), file, bands=bands) for file, name in named.items()]
    outputs = Outputs(out, [path.name], familiar=_is_prediction)
    check_pictures(list(named), bands)

    more = ["probability"] if readout.kind == "classes" else readout.names
    rows: list[Sequence[object]] = [[*_FIRST, *more]]
    with outputs:
        for start in range(0, len(pictures), _CHUNK):
            some = pictures[start : start + _CHUNK]
            seen = (readout.ensemble, some, readout.view, readout.pooling.parts)
            features = extract(*seen, chosen_device, dtype=readout.settings.dtype_on(chosen_device))
            rows += _rows(readout, some, readout.predict(features)[-1])
        write_text(path, as_csv(rows))
    log.info(f"Wrote {len(pictures)} predictions to {path}.")
    return [path]


def _is_prediction(path: Path) -> bool:
    return path.read_bytes().startswith(",".join([*_FIRST, ""]).encode())


def _rows(
    readout: Readout, pictures: Sequence[Picture], predictions: Tensor
) -> Iterator[list[object]]:
    for picture, own in zip(pictures, predictions, strict=True):
        if readout.kind == "classes":
            yield [picture.name, readout.names[int(own.argmax())], own.max().item()]
            continue
        if readout.kind == "keypoints":
            own = (own.view(-1, 2) * own.new_tensor(picture.read().size)).flatten()
        values = own.tolist()
        yield [picture.name, values[0] if len(values) == 1 else str(values), *values]
