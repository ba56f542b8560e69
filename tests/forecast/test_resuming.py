import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import jax
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, machine, market
from liquidjax.forecast.tuning import conclusion, searching
from liquidjax.store import atomic
from liquidjax.store.runs import RunFolder
from liquidjax.swarm.engine import Swarm
from tests.processes import COMMAND, Fork, finish
from tests.small import SMALL, contents, flags, trials

pytestmark = pytest.mark.usefixtures("remembered_trees")

TWO = SMALL | {"search.generations": 2}
MODEL = "model/model.safetensors"
LATE = SMALL | {"seed": 5}  # Its winner comes in the last generation.


def tune(bars, folder, config=SMALL):
    return liquidjax.tune(bars, config, folder, progress=False)


@pytest.fixture(autouse=True)
def reports_without_charts(monkeypatch):
    """A hundred runs end here, and a chart takes as long as a trial."""
    monkeypatch.setattr(
        conclusion,
        "report_html",
        lambda folder, summary, *_: summary["verdict"]["text"] + str(summary["trials"]),
    )


def assert_same_result(folder, run):
    assert trials(folder) == trials(run)
    assert (folder / "holdout.csv").read_bytes() == (run.path / "holdout.csv").read_bytes()
    assert (folder / MODEL).read_bytes() == (run.path / MODEL).read_bytes()
    assert not list(folder.glob("*leader*"))
    assert not list(folder.glob("*.partial"))


@pytest.fixture(scope="module")
def start(bars, tmp_path_factory):
    """Starts the command on a folder."""
    market.write_dbn(bars, data := tmp_path_factory.mktemp("data") / "bars.dbn")

    def start(folder, as_fork=True):
        arguments = ["--data", data, "--workdir", folder, *flags(SMALL | {"search.generations": 6})]
        env = os.environ | {"JAX_PLATFORMS": "cpu"}  # Runs repeat exactly on a CPU only.
        if as_fork:
            return Fork(COMMAND, "tune", *arguments, env=env)
        command = [sys.executable, "-m", "liquidjax", "tune", *arguments]
        return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)

    return start


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    finish(start(folder := tmp_path_factory.mktemp("unbroken")))
    run = liquidjax.Run(folder)
    assert "pruned" in set(run.trials["status"]), "Halving is at work."
    assert len(run.summary["ensemble"]) > 1
    return run


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_resumes_to_the_same_end(start, unbroken, tmp_path, stop):
    folder = tmp_path / "killed"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A child inherits being deaf to it.
    process = start(folder, as_fork=stop == signal.SIGKILL)  # After Ctrl-C, Python has to exit.
    while not (folder / "trials.jsonl").exists():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    os.kill(process.pid, stop)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    kept = (folder / "trials.jsonl").read_text()
    assert 3 <= kept.count("\n") < 18

    assert "Resuming" in finish(start(folder))[1]
    assert (folder / "trials.jsonl").read_text().startswith(kept)
    assert_same_result(folder, unbroken)


@pytest.fixture
def remembered_trials(monkeypatch):
    """Trains each generation once. It is not for tests of whether training repeats itself."""
    evaluate, memory = Swarm.evaluate, {}

    def remembering(self, particles, budget, *rest):
        if (key := (*particles, budget.prune_above)) not in memory:
            memory[key] = evaluate(self, particles, budget, *rest)
        return memory[key]

    monkeypatch.setattr(Swarm, "evaluate", remembering)


@pytest.mark.usefixtures("run")  # It has built the kernel, which renames a file too.
def test_a_run_that_dies_at_any_write_resumes(bars, tmp_path, monkeypatch, remembered_trials):
    """A run folder changes only by renames and appends, so a kill leaves one of these states."""
    snapshots, replace = [], os.replace

    def snapshot():
        snapshots.append(shutil.copytree(tmp_path / "run", tmp_path / f"died-{len(snapshots)}"))

    def snapshot_then_replace(*paths):
        snapshot()
        replace(*paths)

    def append_in_halves(path, data):
        atomic.append(path, data[: len(data) // 2])
        snapshot()
        atomic.append(path, data[len(data) // 2 :])

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", snapshot_then_replace)
        patch.setattr("liquidjax.store.trials.append", append_in_halves)
        first = tune(bars, tmp_path / "run", LATE | {"search.generations": 1}).summary
        finished = len(snapshots)
        run = tune(bars, tmp_path / "run", LATE)
    assert run.summary["best"]["trial"] != first["best"]["trial"]
    assert len(snapshots) >= 14
    for index, folder in enumerate(snapshots):
        if index >= finished:
            liquidjax.load(folder)  # A run that was once finished always has a model.
        tune(bars, folder, LATE)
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


def test_more_generations_extend_a_run_under_its_stored_budget(run, bars, tmp_path, monkeypatch):
    assert tune(bars, tmp_path, TWO).summary["holdout_scored"] == 1
    budget = RunFolder(tmp_path).require_manifest()["memory_mb"]
    monkeypatch.setattr(machine, "usual_budget", lambda: 1)  # Nothing would fit.
    monkeypatch.setattr(machine, "total_megabytes", lambda: pytest.fail("Narrowed again."))
    extended = tune(bars, tmp_path)
    assert RunFolder(tmp_path).require_manifest()["memory_mb"] == budget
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
        _, said = finish(Fork(COMMAND, "tune", *places, *more), status=2)
    assert "Another process" in said
    assert contents(run) == before


def cut(path, lines, more=0):
    """Keeps that many lines, and `more` bytes."""
    content = path.read_bytes()
    path.write_bytes(content[: len(b"".join(content.splitlines(True)[:lines])) + more])


@pytest.fixture
def folder(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.mark.parametrize("name", ["holdout.csv", "baselines.csv"])
def test_a_cut_or_lost_table_is_refused_and_written_again(run, bars, folder, name):
    path = folder / name
    for damage in (lambda: cut(path, 100), lambda: cut(path, None, -2), path.unlink):
        damage()
        with pytest.raises(LiquidJaxError, match=f"{name} is (missing|damaged: it has)"):
            RunFolder(folder).read_table(path)
        assert tune(bars, folder).summary == run.summary
        assert path.read_bytes() == (run.path / name).read_bytes()


@pytest.mark.parametrize("name", ["holdout.csv", "baselines.csv"])
def test_a_changed_digit_in_a_table_is_refused_and_written_again(run, bars, folder, name):
    path, whole = folder / name, (folder / name).read_bytes()
    path.write_bytes(whole.replace(b"\n", b"\r\n"))
    assert RunFolder(folder).has_tables()
    path.write_bytes(whole.replace(b".1", b".7", 1))
    with pytest.raises(LiquidJaxError, match=f"{name} is damaged: it does not match"):
        RunFolder(folder).read_table(path)
    assert tune(bars, folder).summary == run.summary
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("config.json", "ranges"),
        ("config.json", "memory_mb"),
        ("config.json", "data.last_time"),
        ("summary.json", "verdict.text"),
    ],
)
def test_a_lost_key_is_named_with_its_file(bars, folder, name, key):
    text = (folder / name).read_text()
    (folder / name).write_text(text.replace(f'"{key.rpartition(".")[2]}"', '"other"'))
    with pytest.raises(LiquidJaxError, match=f"{name} is damaged: it has no '{key}'"):
        tune(bars, folder)


def test_a_damaged_summary_says_how_to_get_it_back(run, bars, folder):
    cut(folder / "summary.json", 20)
    with pytest.raises(LiquidJaxError, match=r"summary\.json.*Remove it, and run"):
        tune(bars, folder)
    (folder / "summary.json").unlink()
    assert tune(bars, folder).summary == run.summary


def test_cut_trials_are_refused_and_trained_again(run, bars, folder, remembered_trials):
    for lines, more in ((6, 0), (7, 0), (4, 50), (0, 0)):
        cut(folder / "trials.jsonl", lines, more)
        with pytest.raises(LiquidJaxError, match=f"was cut: it has {lines} of the run's 9"):
            _ = liquidjax.Run(folder).trials
        with pytest.warns(LiquidJaxWarning, match="trials.jsonl was cut"):
            assert tune(bars, folder, TWO).summary["holdout_scored"] == 1
        assert_same_result(folder, run)


@pytest.mark.parametrize(
    "damage",
    [lambda file: os.truncate(file, 5000), lambda file: shutil.rmtree(file.parent)],
    ids=["cut", "lost"],
)
def test_a_cut_or_lost_model_is_trained_again(run, bars, folder, damage):
    damage(folder / MODEL)
    with pytest.raises(LiquidJaxError, match=r"model(.safetensors)? is (missing|damaged)"):
        liquidjax.load(folder)
    with pytest.warns(LiquidJaxWarning, match="trained again"):
        assert tune(bars, folder).summary == run.summary
    assert_same_result(folder, run)


def test_an_extension_that_loses_its_leader_never_passes_off_the_earlier_model(
    bars, tmp_path, tmp_path_factory, monkeypatch
):
    run = tune(bars, tmp_path_factory.mktemp("whole"), LATE)
    winner = run.summary["best"]["trial"]
    assert tune(bars, tmp_path, LATE | {"search.generations": 1}).summary["best"]["trial"] < winner
    with monkeypatch.context() as patch:
        patch.setattr(searching, "conclude", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            tune(bars, tmp_path, LATE)
    shutil.rmtree(tmp_path / f"leader-{winner}")

    recorded = (tmp_path / "trials.jsonl").read_text()
    loss = run.summary["best"]["val_loss"]
    (tmp_path / "trials.jsonl").write_text(recorded.replace(repr(loss), repr(0.99 * loss)))
    before = contents(tmp_path)
    refusal = f"trial {winner} has a validation loss of .* Put its weights back"
    with pytest.raises(LiquidJaxError, match=refusal), pytest.warns(match="again"):
        tune(bars, tmp_path, LATE)
    assert contents(tmp_path) == before

    (tmp_path / "trials.jsonl").write_text(recorded)
    with pytest.warns(LiquidJaxWarning, match=f"weights of trial {winner} are missing"):
        tune(bars, tmp_path, LATE)
    assert_same_result(tmp_path, run)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"objective"', b'"objectiv"', "Line 5 of .* has no 'objective'"),
        (b'"curves": {"train_loss"', b'"curves": {"x"', "Line 5 of .* has no 'curves.train_loss'"),
        (b'"status": ', b'"status": 1, "was": ', "Line 5 of .* its 'status' is 1"),
        (b'"trial": 4', b'"trial": 5', "Line 5 of .* holds trial 5, not 4"),
        (b'"status"', b"status", r"trials.jsonl: .*\(line 5, "),
        (b'"status"', b'"st\xfftus"', "line 5 is not UTF-8"),
    ],
)
def test_a_damaged_trial_is_named_by_its_line(bars, folder, old, new, cause):
    lines = (folder / "trials.jsonl").read_bytes().splitlines(True)
    lines[4] = lines[4].replace(old, new)
    (folder / "trials.jsonl").write_bytes(b"".join(lines))
    before = contents(folder)
    with pytest.raises(LiquidJaxError, match=cause):
        tune(bars, folder)
    assert contents(folder) == before


def test_each_trial_is_written_once_and_a_failed_write_leaves_no_part(run, tmp_path, monkeypatch):
    folder, record = RunFolder(tmp_path), RunFolder(run).read_trials()[0]
    records = [record | {"trial": i} for i in range(42)]
    dumps = mock.Mock(wraps=json.dumps)
    monkeypatch.setattr(json, "dumps", dumps)
    for count in range(0, 40, 2):
        folder.commit(records[count : count + 2], {}, [])
    assert dumps.call_count == 40

    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    with pytest.raises(LiquidJaxError, match="No space"):
        folder.commit(records[40:], {}, [])
    assert folder.read_trials() == records[:40]


def test_a_run_keeps_a_default_that_has_changed_since_it_began(bars, folder, capsys):
    stored = json.loads((folder / "config.json").read_text())
    stored["config"]["target"]["clip"] = 5.0
    (folder / "config.json").write_text(json.dumps(stored))
    for _ in range(2):  # The first extension writes the file again.
        extended = liquidjax.tune(bars, SMALL | {"search.generations": 4}, folder)
        assert extended.config.target.clip == 5
        assert "keeps target.clip=5.0, with which it began" in capsys.readouterr().err
    with pytest.raises(LiquidJaxError, match=r"target\.clip was 5\.0, not 6"):
        tune(bars, folder, SMALL | {"target.clip": 6})
