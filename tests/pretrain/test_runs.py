import pytest

from qd4v_pretrain import runs
from qd4v_pretrain.errors import InputError


def finish(folder, text, **flags):
    with runs.own_run(folder, "train-seg", **flags):
        (folder / runs.MODEL).write_text(text)


def fail(folder, **flags):
    with pytest.raises(ZeroDivisionError), runs.own_run(folder, "train-seg", **flags):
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
        runs.check_free(tmp_path, "train-seg", overwrite=True, inputs=[tmp_path / runs.MODEL])


def test_two_runs_cannot_share_a_directory(tmp_path):
    with runs.own_run(tmp_path, "pretrain"):
        with pytest.raises(InputError, match="Another run"):
            finish(tmp_path, "second")
        with pytest.raises(InputError, match="Another run"):
            runs.check_free(tmp_path, "pretrain", resume=True)


def test_one_command_does_not_resume_anothers_run(tmp_path):
    finish(tmp_path, "old")
    with pytest.raises(InputError, match="holds a run of train-seg"):
        runs.check_free(tmp_path, "linear-eval", resume=True)


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(InputError, match="No space"), runs.atomic_path(path) as partial:
        partial.write_text("ha")
        raise OSError(28, "No space left on device")
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "old")]
