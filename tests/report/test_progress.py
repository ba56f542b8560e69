import re
import sys

from liquidjax.report import progress
from liquidjax.swarm.training.trainer import Progress

HALF_WAY = Progress(0.5, compiling=False, healthy=5, stopped=2, diverged=1)


def test_a_terminal_shows_how_the_members_stand(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.Display(10) as display:
        display.update(*HALF_WAY)
    assert re.search(
        r"1/10: training.*\n +5 healthy, 2 stopped early, 1 diverged", capsys.readouterr().err
    )


def test_a_notebook_gets_plain_lines_although_it_asks_for_colour(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress.Display(1) as display:
        display.update(*HALF_WAY)
        display.finish_step()
    assert capsys.readouterr().err == "Trained: 5 healthy, 2 stopped early, 1 diverged.\n"


def test_a_log_shows_it_each_generation_and_during_a_long_one(monkeypatch, capsys):
    with progress.Display(2) as display:
        display.update(*HALF_WAY)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
        display.update(*HALF_WAY._replace(flagged=3))
        display.count(4, 3, 1, 0)
        display.finish_step("best so far")
    during, after = capsys.readouterr().err.splitlines()
    assert "1/2: training 50%; 5 healthy, 2 stopped early, 1 diverged, 3 flagged" in during
    assert after.startswith("Generation 1/2: best so far; 4 healthy, 3 stopped early, 1 diverged;")
