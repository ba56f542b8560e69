import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import pytest

import liquidjax
from liquidjax import LiquidJaxError, market
from liquidjax.runs.folder import RunFolder
from liquidjax.swarm.evaluation import Swarm
from tests.small import SMALL, contents, flags, trials

TWO = SMALL | {"search.generations": 2}


def tune(bars, folder, config=SMALL):
    return liquidjax.tune(bars, config, folder, progress=False)


@pytest.fixture(autouse=True)
def reports_without_charts(monkeypatch):
    """A hundred runs end here, and a chart takes as long as a trial."""
    monkeypatch.setattr(
        reporting,
        "report_html",
        lambda folder, summary, *_: summary["verdict"]["text"] + str(summary["trials"]),
    )


def assert_same_result(folder, run):
    assert trials(folder) == trials(run)
    assert (folder / "holdout.csv").read_bytes() == (run.path / "holdout.csv").read_bytes()
    assert not list(folder.glob("*leader*"))
    assert not list(folder.glob("*.partial"))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_resumes_to_the_same_end(bars, tmp_path, stop):
    market.write_dbn(bars, tmp_path / "bars.dbn")
    folder, config = tmp_path / "killed", SMALL | {"search.generations": 6}

    def command(folder):
        places = ["--data", tmp_path / "bars.dbn", "--workdir", folder]
        return [sys.executable, "-m", "liquidjax", "tune", *places, *flags(config)]

    # Runs repeat exactly on a CPU only.
    options = {
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
        "stderr": subprocess.PIPE,
        "text": True,
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A child inherits being deaf to it.
    with subprocess.Popen(command(folder), **options) as process:
        while not (folder / "trials.jsonl").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    kept = (folder / "trials.jsonl").read_text()
    assert 3 <= kept.count("\n") < 18

    assert "Resuming" in subprocess.run(command(folder), check=True, **options).stderr
    assert (folder / "trials.jsonl").read_text().startswith(kept)
    subprocess.run(command(tmp_path / "unbroken"), check=True, **options)
    assert_same_result(folder, liquidjax.Run(tmp_path / "unbroken"))


@pytest.fixture
def remembered_trials(monkeypatch):
    """Trains each generation once, however often a test comes back to it."""
    evaluate, memory = Swarm.evaluate, {}

    def remembering(self, particles, *rest):
        if (key := tuple(particles)) not in memory:
            memory[key] = evaluate(self, particles, *rest)
        return memory[key]

    monkeypatch.setattr(Swarm, "evaluate", remembering)


def test_a_run_that_dies_at_any_rename_resumes(bars, tmp_path, monkeypatch, remembered_trials):
    """A run folder changes only by renames, so these are all the states a kill can leave."""
    snapshots, replace = [], os.replace

    def snapshot_then_replace(*paths):
        snapshots.append(shutil.copytree(tmp_path / "run", tmp_path / f"died-{len(snapshots)}"))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", snapshot_then_replace)
        first = tune(bars, tmp_path / "run", SMALL | {"search.generations": 1}).summary
        finished = len(snapshots)
        run = tune(bars, tmp_path / "run")
    assert run.summary["best"]["trial"] != first["best"]["trial"]
    assert len(snapshots) >= 14
    for index, folder in enumerate(snapshots):
        if index >= finished:
            liquidjax.load(folder)  # A run that was once finished always has a model.
        tune(bars, folder)
        assert_same_result(folder, run)
        assert (folder / "report.html").read_text() == (run.path / "report.html").read_text()


def test_a_full_disk_is_named_and_loses_nothing(bars, tmp_path, monkeypatch, remembered_trials):
    unbroken, fsync = tune(bars, tmp_path / "unbroken", TWO), os.fsync
    folder, kept = tmp_path / "full", 0
    for failures in itertools.count():
        budget = iter(range(4 * failures))

        def fill_up(descriptor, budget=budget):
            if next(budget, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", fill_up)
        try:
            tune(bars, folder, TWO)
            break
        except LiquidJaxError as error:
            message = str(error)
        assert "No space left on device" in message
        assert kept <= (kept := len(RunFolder(folder).read_trials()))
    assert failures > 3
    assert_same_result(folder, unbroken)


def test_more_generations_extend_a_run_under_its_stored_plan(run, bars, tmp_path, monkeypatch):
    assert tune(bars, tmp_path, TWO).summary["holdout_scored"] == 1
    monkeypatch.setattr(
        "liquidjax.workflows.tuning.manifest.decide", lambda *_: pytest.fail("Replanned.")
    )
    extended = tune(bars, tmp_path)
    assert "scored 2 times" in str(extended)
    if jax.default_backend() == "cpu":
        assert_same_result(tmp_path, run)

    before = contents(tmp_path)
    assert tune(bars, tmp_path).summary == tune(bars, tmp_path, TWO).summary == extended.summary
    assert contents(tmp_path) == before


def test_other_data_settings_or_commands_are_refused_and_touch_nothing(run, bars):
    before = contents(run)
    for attempt, cause in (
        (lambda: tune(bars[:-1], run.path), "other data"),
        (lambda: tune(bars, run.path, SMALL | {"seed": 1}), "seed was 0, not 1"),
        (lambda: liquidjax.train(bars, SMALL, run.path), "of `tune`, not `train`"),
        (lambda: tune(bars, run.path / "model"), "holds other files"),
        (lambda: tune(bars, run.path / "holdout.csv"), "is a file"),
    ):
        with pytest.raises(LiquidJaxError, match=cause):
            attempt()
    assert contents(run) == before


def test_a_second_process_is_refused_and_touches_nothing(run, bars, tmp_path):
    market.write_dbn(bars, tmp_path / "bars.dbn")
    places = ["--data", tmp_path / "bars.dbn", "--workdir", run.path]
    more = flags(SMALL | {"search.generations": 4})
    before = contents(run)
    with RunFolder(run).locked():
        second = subprocess.run(
            [sys.executable, "-m", "liquidjax", "tune", *places, *more],
            capture_output=True,
            text=True,
        )
    assert second.returncode == 2
    assert "Another process" in second.stderr
    assert contents(run) == before


def test_a_lost_holdout_file_is_written_again_and_a_lost_model_is_named(run, bars, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "holdout.csv").unlink()
    assert tune(bars, folder).summary == run.summary
    assert_same_result(folder, run)
    shutil.rmtree(folder / "model")
    with pytest.raises(LiquidJaxError, match="model is missing"):
        tune(bars, folder)
