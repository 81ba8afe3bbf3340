import logging
from logging.handlers import BufferingHandler

import qd4v
from qd4v_pretrain.core import runs
from qd4v_pretrain.core.progress import log


def test_importing_gives_the_logger_no_level():
    assert (log.level, log.propagate, log.handlers) == (logging.NOTSET, True, [])


def test_a_runs_log_has_everything_and_the_programs_handlers_only_what_they_asked_for(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(logging.root, "handlers", [handler := BufferingHandler(99)])
    with runs.own_run(tmp_path, "invariance"):
        log.info("a decision")
        log.warning("a warning")
    assert "a decision" in (tmp_path / runs.LOG).read_text()
    assert [record.getMessage() for record in handler.buffer] == ["a warning"]
    assert (log.level, log.propagate, log.handlers) == (logging.NOTSET, True, [])


def test_a_check_from_python_has_its_notes(scenes, tmp_path):
    assert any("classes are" in note for note in qd4v.check(scenes, out=tmp_path)["notes"])
    assert log.level == logging.NOTSET
