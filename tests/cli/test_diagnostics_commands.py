import json
import re
import shutil

import pytest

import liquidjax
from liquidjax import market
from liquidjax.cli.main import main
from liquidjax.swarm.diagnostics import race
from tests.small import SMALL, contents, flags
from tests.swarm.common import task

FEW = "--seeds=2", "--points=2", "--leave-out=momentum,weight_decay,tau_min,tau_max,gradient_clip"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, run, bars):
    """Runs a command in a scratch folder that holds a finished `run` and its `bars.dbn`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run")
    market.write_dbn(bars, "bars.dbn")

    def command(*arguments, status=0):
        found, output = main(arguments), capsys.readouterr()
        assert found == status, output.err
        return output

    return command


def test_sensitivity_of_a_run_on_the_default_market_is_printed_saved_and_reported(cli, tmp_path):
    brief = SMALL | {"search.generations": 1, "train.epochs": 1}
    cli("tune", "--start=2020-01-07", "--end=2020-01-14", "--workdir=sim", *flags(brief))
    found = json.loads(cli("sensitivity", "sim", "--json", *FEW).out)
    importances = [d["importance"] for d in found["dimensions"]]
    assert importances == sorted(importances, reverse=True)
    assert sum(importances) + found["noise_floor"] == pytest.approx(1)
    names = {"learning_rate", "epsilon", "hidden_size", "dropout", "batch_size"}
    assert {d["name"] for d in found["dimensions"] if d["sensitivity"] is not None} == names

    text, page = cli("sensitivity", "sim", *FEW).out, (tmp_path / "sim/report.html").read_text()
    assert re.search(rf"\(noise floor\) +{found['noise_floor']:.2f}\n", text)
    for d in found["dimensions"]:
        low, high = d["interval"]
        assert re.search(rf"{d['name']} +{d['importance']:.2f} +{low:.2f} to {high:.2f}", text)
        assert d["recommendation"] in " ".join(text.split())
        assert d["recommendation"] in page
    assert "Chart: Importance" in page
    for trial in liquidjax.Run("sim").trials.itertuples():
        for flag in trial.health:
            assert re.search(rf">{flag}</b>: .*Raised by trial.*\b{trial.Index}\b", page)


def test_optimizers_races_the_built_in_task_at_the_size_and_for_the_needs_given(cli, monkeypatch):
    monkeypatch.setattr(race, "built_in_task", task)
    monkeypatch.setattr(race, "_TIMING_SECONDS", 0)  # Time has too little weight to matter here.
    train_at_rates, ladders = race._train_at_rates, {}

    def train_once(swarm, particle, *rest):  # Only the needs differ between the two races.
        if particle not in ladders:
            ladders[particle] = train_at_rates(swarm, particle, *rest)
        return {name: dict(ladder) for name, ladder in ladders[particle].items()}

    monkeypatch.setattr(race, "_train_at_rates", train_once)
    size = "--hidden-size=8", "--backbone-depth=1", "--batch-size=16", "--steps=60"
    found = json.loads(cli("optimizers", *size, "--memory", "--json").out)
    assert (found["weights"], found["steps"]) == (3 * 8 + 8 * 8 + 9 * 16 + 9, 60)
    assert found["ranking"][0]["name"] == "sgd"
    text = cli("optimizers", *size, "--adaptive", "3", "--time", "0.1").out
    assert text.startswith("Ranked for time (weight 0.1), adaptive (weight 3)")
    assert re.search("optimizer=(hn|bge)_adam$", text, re.MULTILINE)
    assert all(e["good_for"] in text for e in found["ranking"])


def test_optimizers_races_a_runs_winner_on_its_bars_before_the_holdout(cli, run, bars, monkeypatch):
    raced = []

    def note(swarm, particle, *_):
        raced.append((len(swarm.train.arrays.x), particle["hidden_size"], particle["batch_size"]))
        raise liquidjax.LiquidJaxError("Noted.")

    monkeypatch.setattr(race, "_train_at_rates", note)
    cli("optimizers", "run", "--data=bars.dbn", "--batch-size=5", status=2)
    cli("optimizers", "--data=bars.dbn", status=2)
    with pytest.raises(liquidjax.LiquidJaxError, match="Noted"):
        run.rank_optimizers(bars)
    best = run.summary["best"]["hyperparameters"]
    width, batch = best["hidden_size"], best["batch_size"]
    assert [size for _, *size in raced] == [[width, 5], [32, 32], [width, batch]]
    assert all(rows <= 0.8 * len(bars) for rows, *_ in raced)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sensitivity nowhere", "not a run folder"),
        ("sensitivity run", "came from no file"),
        ("sensitivity run --data nowhere.dbn", "does not exist"),
        ("sensitivity run --data bars.dbn --end 2020-01-08", "does not match the fingerprint"),
        ("sensitivity run --data bars.dbn --leave-out dropot", "Did you mean 'dropout'"),
        ("sensitivity run --data bars.dbn --seeds 1", "at least 2"),
        ("sensitivity run --data bars.dbn --epochs 0", "at least 1"),
        ("optimizers --memory run", "put it before the flags"),
        ("optimizers --memory 0", "above zero"),
        ("optimizers --time nan", "weight of time"),
        ("optimizers --hidden-size 0", "hidden_size"),
        ("optimizers --symbol ES", "Give --data"),
        ("optimizers run --data bars.dbn --interval 5m", "does not match the fingerprint"),
        ("train --data bars.dbn --config.train.optimizer=lion", "adamw, adam, sgd"),
        ("train --data bars.dbn --config.monitor.metrics=los", "Did you mean 'loss'"),
        ("train --data bars.dbn --config.monitor.exploding=0", "monitor.exploding must be"),
        ("train --data bars.dbn --config.monitor.tensorboard=logs", "True or False"),
        ("train --data bars.dbn --config.sensitivity.dimensions=3", "list of names"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_mistake_gets_status_2_and_its_cause_and_writes_nothing(cli, arguments, cause):
    before = contents(".")
    output = cli(*arguments.split(), status=2)
    assert cause in output.err.splitlines()[-1]
    assert (output.out, contents(".")) == ("", before)
