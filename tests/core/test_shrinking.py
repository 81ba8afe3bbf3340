import errno
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import write_image
from scipy.io import savemat

import qd4v
from qd4v_core.data.decoding.images import open_image
from qd4v_core.errors import InputError
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.shrinking import Shrinking
from qd4v_core.storage import torch_files
from qd4v_tools.console import run_command
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.predict import predict
from qd4v_tools.readout.data.matlab import read_mat

TOO_MUCH = 2**60  # bytes


@pytest.fixture
def room_for(monkeypatch):
    """A pass over more images than this makes torch's own allocator fail."""

    def limit(most):
        def prepare(self, images, *others):
            torch.empty(TOO_MUCH * (len(images) > most), dtype=torch.uint8)
            return real(self, images, *others)

        monkeypatch.setattr(FeatureExtractor, "prepare", prepare)

    real = FeatureExtractor.prepare
    return limit


@given(st.integers(0, 40), st.integers(1, 9), st.sampled_from([torch.empty, np.empty]))
def test_every_item_is_done_once_and_in_order(count, fits, allocate):
    def work(batch):
        allocate(2**57 * (len(batch) > fits))
        return batch

    items = list(range(count))
    assert [x for batch in Shrinking().map(work, items) for x in batch] == items


def test_another_error_is_not_tried_again():
    calls = []
    with pytest.raises(RuntimeError, match="size of tensor"):
        list(Shrinking().map(lambda x: calls.append(x) or torch.ones(2) + torch.ones(3), [1, 2]))
    assert len(calls) == 1


def test_a_prediction_goes_on_in_smaller_batches(seg_run, scenes, tmp_path, room_for, caplog):
    images = sorted((scenes / "images/test").iterdir())
    expected = qd4v.load(seg_run)(images)
    room_for(1)
    for ours, theirs in zip(qd4v.load(seg_run)(images), expected, strict=True):
        assert (ours.mask == theirs.mask).mean() > 0.999
    assert len(predict(seg_run, images[0].parent, out=tmp_path)) == len(images)
    assert "do not fit in memory, so trying 1" in caplog.text


def test_extraction_goes_on_in_smaller_batches(readout_run, backbone, tmp_path, room_for):
    given = {"data": readout_run.parent / "data", "backbone": backbone}
    expected = linear_eval(work_dir=tmp_path / "a", cfg_options={"cache": None}, **given)
    room_for(3)
    found = linear_eval(work_dir=tmp_path / "b", cfg_options={"cache": None}, **given)
    assert found["fused"] == expected["fused"]
    assert found["weights"] == pytest.approx(expected["weights"], abs=0.01)


def test_where_one_image_does_not_fit_the_message_has_a_remedy(
    seg_run, scenes, voc, backbone, tmp_path, room_for, refused
):
    room_for(0)
    training = ("--backbone", backbone, "--work-dir", tmp_path / "run", "--overwrite")
    for remedy, *words in (
        ("--tile", "predict", seg_run, scenes / "images/test", "--out", tmp_path / "out"),
        ("SOLVER.IMS_PER_BATCH", "train-det", "--data", voc, *training),
        ("--max-side", "train-seg", "--data", scenes, *training),
    ):
        message = refused(*words)
        assert "The machine ran out of memory." in message
        assert remedy in message


def test_a_full_gpu_is_named(seg_run, scenes, tmp_path, refused, monkeypatch):
    def prepare(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(FeatureExtractor, "prepare", prepare)
    message = refused("predict", seg_run, scenes / "images/test", "--out", tmp_path)
    assert "The GPU ran out of memory" in message
    assert "--device cpu" in message


def no_room_to_fork():
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def allocate_too_much(*_, **__):
    np.empty(TOO_MUCH, np.uint8)


def test_a_process_that_cannot_be_started_is_a_lack_of_memory(capsys):
    assert run_command(no_room_to_fork) == 2
    assert "The machine ran out of memory." in capsys.readouterr().err


def test_a_good_mat_file_is_not_blamed(tmp_path, monkeypatch):
    savemat(path := tmp_path / "joints.mat", {"joints": np.ones((3, 14, 2))})
    assert read_mat(path, "joints").shape == (3, 14, 2)
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: no_room_to_fork())
    with pytest.raises(InputError, match=r"ran out of memory while reading .*joints"):
        read_mat(path, "joints")


def test_a_good_image_is_not_blamed(tmp_path):
    path = write_image(tmp_path / "a.png")
    with pytest.raises(InputError, match="ran out of memory while reading"), open_image(path):
        allocate_too_much()


def test_good_weights_are_not_blamed(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(2)}, tmp_path / "a.pth")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"weight": np.ones(2)}))
    monkeypatch.setattr(zipfile.ZipFile, "testzip", allocate_too_much)
    monkeypatch.setattr(torch_files.pickles, "load", allocate_too_much)
    for name in ("a.pth", "a.pkl"):
        with pytest.raises(InputError, match="ran out of memory while reading"):
            torch_files.read_torch_file(tmp_path / name)
