import logging
from logging.handlers import BufferingHandler

import qd4v
from qd4v_core import runs
from qd4v_core.progress import listening, log
from qd4v_core.reporting.reports import write_metrics
from qd4v_core.storage.work_dirs import own_run


def test_importing_gives_the_logger_no_level():
    assert (log.level, log.propagate, log.handlers) == (logging.NOTSET, True, [])


def test_a_runs_log_has_everything_and_the_programs_handlers_only_what_they_asked_for(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(logging.root, "handlers", [handler := BufferingHandler(99)])
    with own_run(tmp_path, "invariance"):
        log.info("a decision")
        log.warning("a warning")
    assert "a decision" in (tmp_path / runs.LOG).read_text()
    assert [record.getMessage() for record in handler.buffer] == ["a warning"]
    assert (log.level, log.propagate, log.handlers) == (logging.NOTSET, True, [])


def test_a_check_from_python_has_its_notes(scenes, tmp_path):
    assert any("classes are" in note for note in qd4v.check(scenes, out=tmp_path)["notes"])
    assert log.level == logging.NOTSET


def test_each_command_has_its_own_warnings_once_and_a_run_keeps_those_of_its_training(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(log, "propagate", False)  # pytest's workers cannot send a lone surrogate
    with listening():
        log.warning("of an earlier command")
        with listening():
            log.warning("before there is a run: caf\udce9.png")
            with own_run(tmp_path, "train-seg") as run:
                log.info("a decision")
                log.warning("while scoring")
                trained = write_metrics(run, {})["warnings"]
    assert trained == ["before there is a run: caf\\udce9.png", "while scoring"]
    assert (tmp_path / runs.LOG).read_text().count("before there is a run") == 1
    with listening():
        log.warning("while scoring")
        log.warning("a new one")
        assert write_metrics(run, {})["warnings"] == [*trained, "a new one"]
