import fcntl
import logging
import os
import pty
import struct
import sys
import termios

from amago_like.engine.logging.reporting import Console, describe_scores
from amago_like.engine.logging.tracking import History
from amago_like.envs.vector.histories import OVERALL_RETURN


def test_success_by_attempt_is_charted_in_the_order_of_the_attempts():
    metrics = {OVERALL_RETURN: 3, "Average Total Return in Lake": 3, "Episodes": 100}
    metrics |= {"Average Try 10 Success in Lake": 0.1, "Average Try 2 Success in Lake": 0.05}
    assert describe_scores(metrics).splitlines() == [
        "  Try 2 Success      0.05 ##",
        "  Try 10 Success     0.10 ####",
    ]


def test_one_plain_env_has_no_chart_and_many_envs_have_a_short_one():
    assert describe_scores({OVERALL_RETURN: 3, "Average Total Return in A": 3}) == ""
    lines = describe_scores({f"Average Total Return in E{n}": 5 for n in range(25)}).splitlines()
    assert lines[0].split()[-2:] == ["E0", "5.00"]
    assert lines[20:] == ["  and 5 more in summary.json"]


def test_a_history_leaves_out_a_line_that_is_still_being_written(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"Epoch": 0}\n{"Epo')
    assert list(History(tmp_path / "metrics.jsonl")) == [{"Epoch": 0}]


def test_a_script_can_silence_the_messages(capsys, caplog):
    Console(True).say("100% shown")
    with caplog.at_level(logging.WARNING, "amago_like"):
        Console(True).say("hidden")
    assert capsys.readouterr().out == "100% shown\n"


def test_a_terminal_gets_a_bar_that_is_redrawn(monkeypatch):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        shares = iter([0.25, 1.0])
        with Console(True).showing_progress(lambda: next(shares)):
            pass
        drawn = b""
        while not drawn.endswith(b"\n"):
            drawn += os.read(screen, 4096)
    os.close(screen)
    assert b"\r 25%|" in drawn and b"\r100%|" in drawn
