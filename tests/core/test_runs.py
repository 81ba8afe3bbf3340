import json
import os
import random
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.storage.ownership import atomic_path
from qd4v_core.storage.work_dirs import check_free, own_run


def finish(folder, text, **flags):
    with own_run(folder, "train-seg", **flags) as run:
        run.write(runs.MODEL, text)


def fail(folder, **flags):
    with pytest.raises(ZeroDivisionError), own_run(folder, "train-seg", **flags):
        (folder / runs.CHECKPOINTS).mkdir()
        raise ZeroDivisionError


def test_a_used_directory_is_refused_unless_overwritten_and_the_users_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    finish(tmp_path, "old")
    with pytest.raises(InputError, match="--overwrite"):
        finish(tmp_path, "new")
    assert (tmp_path / runs.MODEL).read_text() == "old"
    finish(tmp_path, "new", overwrite=True)
    assert (tmp_path / runs.MODEL).read_text() == "new"
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / runs.REPLACED).exists()


def test_an_overwritten_run_outlives_any_number_of_failed_attempts(tmp_path):
    finish(tmp_path, "old")
    for _ in range(3):
        fail(tmp_path, overwrite=True)
        assert (tmp_path / runs.REPLACED / runs.MODEL).read_text() == "old"


@pytest.mark.parametrize("name", ["config.py", "metrics.json", "model.safetensors"])
def test_a_users_file_with_a_runs_name_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not part of a run"):
        finish(tmp_path, "new", overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


def test_a_run_may_not_overwrite_its_own_input(tmp_path):
    finish(tmp_path, "old")
    with pytest.raises(InputError, match="is an input"):
        check_free(tmp_path, "train-seg", overwrite=True, inputs=[tmp_path / runs.MODEL])


def test_two_runs_cannot_share_a_directory(tmp_path):
    with own_run(tmp_path, "pretrain"):
        with pytest.raises(InputError, match="Another run"):
            finish(tmp_path, "second")
        with pytest.raises(InputError, match="Another run"):
            check_free(tmp_path, "pretrain", resume=True)


def test_one_command_does_not_resume_anothers_run(tmp_path):
    finish(tmp_path, "old")
    with pytest.raises(InputError, match="holds a run of train-seg"):
        check_free(tmp_path, "linear-eval", resume=True)


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(InputError, match="No space"), atomic_path(path) as partial:
        partial.write_text("ha")
        raise OSError(28, "No space left on device")
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "old")]


def write_run(folder, text, **flags):
    with own_run(folder, "train-seg", **flags) as run:
        for name in (f"{runs.CHECKPOINTS}/iter_2.pth", runs.MODEL, runs.METRICS, runs.REPORT):
            run.write(name, text)


def holding(folder, text):
    return {x.name for x in folder.rglob("[!.]*") if x.is_file() and x.read_text() == text}


class Killed(BaseException):
    pass


def test_a_whole_run_is_left_wherever_two_overwrites_are_killed(tmp_path, monkeypatch):
    left = [-1]

    def dying(function):
        def call(*arguments, **options):
            if left[0] == 0:
                raise Killed
            left[0] -= 1
            return function(*arguments, **options)

        return call

    def attempt(folder, text, changes):
        left[0] = changes
        with suppress(Killed):
            write_run(folder, text, overwrite=True)
        killed, left[0] = left[0] == 0, -1
        return killed

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in ("replace", "rename", "unlink", "rmdir"):
        monkeypatch.setattr(Path, name, dying(getattr(Path, name)))
    monkeypatch.setattr(shutil, "move", dying(shutil.move))
    whole, chance = {"iter_2.pth", runs.MODEL, runs.METRICS, runs.REPORT}, random.Random(0)
    for first in count():
        write_run(folder := tmp_path / str(first), "a")
        (folder / runs.CHECKPOINTS / "my_best.pth").write_text("mine")
        killed = attempt(folder, "b", first)
        for _ in range(2):
            assert any(holding(folder, text) == whole for text in "abc"), first
            attempt(folder, "c", chance.randrange(40))
        write_run(folder, "d", overwrite=True)
        assert [holding(folder, text) for text in "abcd"] == [set(), set(), set(), whole], first
        assert holding(folder, "mine") == {"my_best.pth"}
        assert not list(folder.rglob("*.partial*"))
        if not killed:
            break
    assert first > 20


def test_a_users_own_run_or_file_in_replaced_is_never_removed(tmp_path):
    write_run(tmp_path, "old")
    write_run(tmp_path / runs.REPLACED, "mine")
    write_run(tmp_path, "old", resume=True)
    with pytest.raises(InputError, match="in the way"):
        write_run(tmp_path, "new", overwrite=True)
    assert (tmp_path / runs.REPLACED / runs.MODEL).read_text() == "mine"


def test_the_waiting_run_may_not_be_an_input_of_its_replacement(tmp_path):
    write_run(tmp_path, "old")
    fail(tmp_path, overwrite=True)
    inputs = [tmp_path / runs.REPLACED / runs.MODEL]
    with pytest.raises(InputError, match="is an input"):
        check_free(tmp_path, "train-seg", overwrite=True, inputs=inputs)


def test_a_record_names_nothing_outside_its_run_and_a_newer_one_is_refused(tmp_path):
    run, outside = tmp_path / "run", tmp_path / "mine.txt"
    write_run(run, "old")
    outside.write_text("mine")
    with (run / ".qd4v-files").open("a") as record:
        for name in (str(outside), "checkpoints/../../mine.txt"):
            record.write("\n" + json.dumps({"file": name, "sum": "any"}))
        record.write('\n[1]\n{"file": "cut o')
    write_run(run, "new", overwrite=True)
    assert outside.read_text() == "mine"
    (run / ".qd4v-files").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        write_run(run, "newer", overwrite=True)
