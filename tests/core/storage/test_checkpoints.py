import shutil
import zipfile

import pytest
from samples import ROOT, contents, zero_inside

from qd4v_core.errors import InputError
from qd4v_core.storage.checkpoints import read_checkpoint


def test_a_detector_neither_resumes_nor_starts_from_a_file_with_a_zeroed_stretch(
    det_run, voc, backbone, tmp_path, refused
):
    run = shutil.copytree(det_run, tmp_path / "run")
    path = run / "model_final.pth"
    with zipfile.ZipFile(path) as archive:  # inside one tensor, where only its checksum can tell
        largest = max(archive.infolist(), key=lambda entry: entry.file_size)
    zero_inside(path, (largest.header_offset + 1000) / (path.stat().st_size - 65536))
    before = contents(run)
    assert "is damaged" in refused("train-det", "--work-dir", run, "--resume")
    flags = ["--data", voc, "--backbone", backbone, "--work-dir", tmp_path / "new"]
    weights = ["MODEL.WEIGHTS", run / "model_final.pth"]
    assert "is damaged" in refused("train-det", run / "config.yaml", *flags, *weights)
    assert contents(run) == before


@pytest.mark.parametrize("at", [0, 0.3, 0.6, 1])
def test_damage_is_noticed_anywhere_in_the_first_formats_checkpoints(at, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "formats" / "1.tar.xz", tmp_path, filter="data")
    paths = list(tmp_path.rglob("*.pth"))
    assert len(paths) > 1
    for path in paths:
        zero_inside(path, at, byte=1)  # most of their weights are zero, to pack small
        with pytest.raises(InputError, match="damaged"):
            read_checkpoint(path, "train-seg")
