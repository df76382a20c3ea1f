"""Notices and progress messages go through `logging`."""

import logging

from megatron_lite.launch.supervise.ending import tell
from megatron_lite.utils.notices import notice, say


def test_by_default_messages_go_to_stderr_once_whatever_the_root_logger_does(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    say("100%s done")
    notice("careful")
    notice("careful")
    assert tuple(capsys.readouterr()) == ("", "100%s done\nnotice: careful\n")


def test_a_host_program_can_route_them(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("megatron_lite"), "handlers", [caplog.handler])
    say("step 1")
    notice("careful")
    tell("restarting")
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "step 1"),
        ("WARNING", "notice: careful"),
        ("WARNING", "restarting"),
    ]
    assert capsys.readouterr().err == ""
