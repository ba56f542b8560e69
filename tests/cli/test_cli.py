import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import liquidjax
from liquidjax import config, market
from liquidjax.cli.main import main
from liquidjax.cli.overrides import split_overrides, stated_config
from liquidjax.forecast.settings import Settings
from tests.small import SMALL, contents, flags

pytestmark = pytest.mark.usefixtures("blank_charts", "remembered_trees")

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, bars):
    """Runs a command in a scratch folder that holds `bars.dbn`."""
    monkeypatch.chdir(tmp_path)
    market.write_dbn(bars, "bars.dbn")

    def run(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert found == status, output.err
        return output

    return run


@pytest.mark.charts
def test_from_simulating_to_deploying(cli):
    cli("simulate", "--out", "sim.dbn.zst", "--bars=10000", "--strength", 0.3, "--seed=1")
    found = json.loads(cli("inspect", "sim.dbn.zst", "--json").out)
    assert (found["bars"], found["interval_seconds"], found["rolls"]) == (10_000, 60, 0)
    assert "SIM" in cli("inspect", "sim.dbn.zst").out

    tuned = cli("tune", "--data", "sim.dbn.zst", *flags(SMALL), "--config.search.generations", 2)
    assert "Generation 1/2" in tuned.err
    assert all(words in tuned.out for words in ("Winner", "Holdout", "Skill and an edge"))
    run = liquidjax.Run("runs/SIM")

    start = ["--start", run.holdout["time"][0].isoformat()]
    scored = cli("backtest", "runs/SIM", "--data", "sim.dbn.zst", *start, "--json")
    assert json.loads(scored.out) == run.summary["holdout"] | {
        "verdict": run.summary["verdict"],
        "reasons": {},
        "warnings": [],
    }
    assert scored.err == ""
    assert "No verdict" in cli("backtest", "runs/SIM", "--data", "sim.dbn.zst").out

    cli("refit", "runs/SIM", "--data", "sim.dbn.zst", "--out", "live")
    assert "warning:" in cli("predict", "live", "--data", "sim.dbn.zst", "--out", "f.csv").err
    table = pd.read_csv("f.csv")
    assert list(table) == ["time", "forecast", "position", "in_sample", "close"]
    assert len(table) == 9800
    assert table["time"].iloc[-1] == found["last_time"]


def test_train_uses_a_config_file_under_its_overrides_and_says_when_it_simulates(cli):
    Path("mine.py").write_text(
        "import liquidjax\n"
        "def get_config():\n"
        "    config = liquidjax.default_config()\n"
        "    config.hyperparameters.hidden_size = 20\n"
        "    config.train.epochs = 9\n"
        "    return config\n"
    )
    output = cli("train", "--config=mine.py", "--config.train.epochs=1", "--end", "2020-01-20")
    assert "simulated" in output.err
    best = liquidjax.Run("runs/SIM-train").summary["best"]
    assert (best["hyperparameters"]["hidden_size"], best["epochs"]) == (20, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune --data nowhere.dbn", "nowhere.dbn does not exist"),
        ("tune --data empty.dbn", "is empty"),
        ("tune --data cut.dbn", "cut short"),
        ("tune --data two", "--symbol: AAA, BBB"),
        ("tune --data bars.dbn --end 2020-01-06T05:00", "need at least"),
        ("tune --data bars.dbn --config.search.particle=3", "Did you mean 'search.particles'"),
        ("tune --data bars.dbn --config.search.particles=many", "whole number"),
        ("tune --data bars.dbn --config.space.dropout=(0.5,0.1)", "impossible range"),
        ("tune --data bars.dbn --config.space.hidden_size=32", "(low, high)"),
        ("tune --data bars.dbn --config.space.learning_rate=(0,1)", "above 0"),
        ("tune --data bars.dbn --config.space.tau_min=(20,30)", "above space.tau_max"),
        ("tune --data bars.dbn --config.model.mode=lstm", "tau, gated"),
        ("tune --data bars.dbn --config.seed", "needs a value"),
        ("tune --data bars.dbn --config nowhere.py", "does not exist"),
        ("tune --data bars.dbn --config typo.py", "typo.py failed"),
        ("tune --data bars.dbn --workdir bars.dbn/run", "Not a directory"),
        ("tune --symbol ES", "Give --data"),
        ("tune --dta x", "unrecognized arguments"),
        ("predict nowhere --data bars.dbn --out f.csv", "not a run folder"),
        ("predict two --data bars.dbn --out bars.dbn", "would overwrite"),
        ("simulate --out two/AAA.dbn", "would overwrite"),
        ("tune --data=", "path is empty"),
        ("tune --data bars.dbn --interval 30s", "cannot be made"),
        ("tune --data bars.dbn --max-bars 10", "limit of 10 rows"),
        ("tune --data bars.dbn --hosts 2", "need --coordinator"),
        ("tune --data bars.dbn --coordinator nowhere", "HOST:PORT"),
        ("simulate --out s.dbn --strength 1.5", "strength"),
        ("inspect bars.dbn --config.seed=1", "takes no"),
    ],
)
def test_a_mistake_gets_status_2_and_its_cause_and_writes_nothing(cli, arguments, cause):
    Path("empty.dbn").touch()
    Path("cut.dbn").write_bytes(Path("bars.dbn").read_bytes()[:-9])
    Path("typo.py").write_text("import liquidjax\nliquidjax.default_config().sede = 1\n")
    for symbol in ("AAA", "BBB"):
        bars = market.simulate(5).bars
        market.write_dbn(market.Bars(**vars(bars) | {"symbol": symbol}), f"two/{symbol}.dbn")
    before = contents(".")
    output = cli(*arguments.split(), status=2)
    assert cause in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert contents(".") == before
    assert not Path("runs").exists()


def test_a_symbol_stays_text(cli, bars):
    symbol = "../[bold]x[/]"
    market.write_dbn(market.Bars(**vars(bars) | {"symbol": symbol}), "odd.dbn")
    assert symbol in cli("inspect", "odd.dbn").out
    assert symbol in cli("tune", "--data", "odd.dbn", *flags(SMALL | {"search.generations": 1})).err
    assert [path.parts[0] for path in Path().rglob("summary.json")] == ["runs"]


MARKET_CONFIGS = [file for file in sorted(ROOT.glob("configs/*.py")) if file.stem != "arrays"]


@pytest.mark.parametrize("file", MARKET_CONFIGS, ids=lambda file: file.name)
def test_each_config_file_is_valid_and_differs_from_the_default(file):
    values = Settings.parse(stated_config(str(file), {})).values
    assert (values == config.flatten(None)) == (file.stem == "default")


def test_help_config_lists_every_key_with_a_default_that_works_as_a_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["walk-forward", "--help-config"])  # Its required flags are not asked for.
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("--")]
    assert list(split_overrides(listed)[1]) == list(config.flatten(None))
    _, given = split_overrides([line for line in listed if not line.endswith("=unset")])
    for key, value in given.items():
        row = config.KEYS[key]
        assert row.parse(key, value) == row.parse(key, row.default)


def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import sys, liquidjax
assert "jax" not in sys.modules
import os, jax
before = dict(jax.config.values), dict(os.environ)
for name in liquidjax.__all__:
    getattr(liquidjax, name)
assert before == (dict(jax.config.values), dict(os.environ))
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
"""
    result = subprocess.run([sys.executable, "-c", script, "--no-such-flag"], capture_output=True)
    assert result.returncode == 0, result.stderr


def test_backtest_shows_warnings_beside_its_verdict(cli, run, bars):
    market.write_dbn(bars[:1000], "bars.dbn")
    cli("convert", "bars.dbn", "--out", "bars.csv")
    table = pd.read_csv("bars.csv")
    table.loc[500, ["open", "high", "low", "close"]] *= 10
    table.to_csv("bars.csv", index=False)
    command = ("backtest", run.path, "--data", "bars.csv")
    warnings = json.loads(cli(*command, "--json").out)["warnings"]
    assert "1 for a bad tick" in warnings[0]
    assert "trained or selected the model" in warnings[1]
    shown = " ".join(cli(*command).out.split())
    assert all(f"Warning: {text[:20]}" in shown for text in warnings)
