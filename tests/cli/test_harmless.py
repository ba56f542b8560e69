"""A command loses no file, writes to no place that was not meant, and sends a terminal no code."""

import dataclasses
from pathlib import Path

import pandas as pd
import pytest

import liquidjax
from liquidjax import market, optim
from liquidjax.cli.main import main
from liquidjax.errors import warn
from liquidjax.forecast.adapters import files as adapter_files
from liquidjax.report.progress import Display
from tests.market.io.common import BARS, FRAME

CLEAR = "\x1b[2J\x9b31m"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return command


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("out", ["both.csv", "link.csv", "copy.csv", "notes.csv", "closes.csv"])
def test_predict_loses_no_prices_and_no_other_column(cli, out):
    both = FRAME.assign(forecast=1, position=0)[["forecast", "position", *FRAME]]
    for name in ("both.csv", "copy.csv"):
        both.to_csv(name)
    both[["forecast", "position"]].assign(in_sample=0, note="mine").to_csv("notes.csv")
    both[["forecast", "position", "close"]].to_csv("closes.csv")
    Path("link.csv").symlink_to("both.csv")
    before = files()
    assert "would overwrite" in cli("predict", "run", "--data=both.csv", "--out", out, status=2)
    assert files() == before


@pytest.mark.parametrize("inputs", ["--data=folder", "--data=bars.csv --also=folder:ES"])
def test_predict_does_not_write_among_the_files_that_it_reads(cli, inputs):
    Path("folder").mkdir()
    said = cli("predict", "run", *inputs.split(), "--out=folder/out.csv", status=2)
    assert "lie in the input" in said


@pytest.mark.parametrize("further", ["", ",in_sample", ",in_sample,close,symbol,leak"])
def test_predict_replaces_its_earlier_table(cli, run, bars, further):
    market.write_dbn(bars[-500:], "bars.dbn")
    Path("out.csv").write_text(f"time,forecast,position{further}\n")
    for _ in range(2):
        cli("predict", run.path, "--data=bars.dbn", "--out=out.csv")
    assert len(pd.read_csv("out.csv")) == 300


def test_simulate_replaces_only_a_simulation(cli):
    for seed in (0, 1):
        cli("simulate", "--bars=400", "--seed", seed, "--out=sim.dbn")
    cli("convert", "sim.dbn", "--out=table.csv")
    market.write_dbn(dataclasses.replace(BARS, symbol="SIM"), "real.dbn")
    before = files()
    for out in ("table.csv", "real.dbn"):
        assert "would overwrite" in cli("simulate", "--bars=400", "--out", out, status=2)
    assert files() == before


@pytest.mark.parametrize(
    "command",
    [
        "tune --workdir=gs://bucket/run",
        "simulate --out=s3://bucket/bars.dbn",
        "inspect https://example.invalid/bars.csv",
        "train --also=gs://bucket/other.csv:ES",
        "train --config=gs://bucket/config.py",
        "adapter combine --adapter=gs://bucket/adapter:0.5 --out=out",
    ],
)
def test_an_address_does_not_become_a_folder(cli, command):
    assert "only local paths" in cli(*command.split(), status=2)
    assert not files()


@pytest.mark.parametrize("address", ["gs://bucket/run", Path("gs://bucket/run")])
def test_nor_does_it_from_python(cli, bars, run, address):
    for use in (
        lambda: liquidjax.train(bars, workdir=address),
        lambda: liquidjax.load(address),
        lambda: market.write_dbn(bars, address),
        lambda: market.read_bars(address),
        lambda: liquidjax.load(run.path).export(address),
        lambda: liquidjax.load(run.path).resume(address),
        lambda: liquidjax.adapt(run.path, bars, address),
        lambda: adapter_files.export("adapter", address),
        lambda: optim.Logbook(tensorboard=address),
    ):
        with pytest.raises(liquidjax.LiquidJaxError, match="only local paths"):
            use()
    assert not files()


def test_escape_codes_in_a_file_are_spelled_out(cli, capsys):
    table = FRAME.assign(symbol=f"A{CLEAR}", **{f"note{CLEAR}": 1.5})
    pd.concat([table, table[-1:]]).to_csv(name := f"bars{CLEAR}.csv")
    Display(1).say(str(market.read_bars(table)))
    for said in (
        capsys.readouterr().err,
        cli("inspect", name),
        cli("convert", name, "--out=out.parquet"),
        cli("inspect", name, "--end=2001-01-01", "--columns=open=99", status=2),
    ):
        assert r"\x1b[2J\x9b31m" in said
        assert said.replace("\n", "").isprintable()


def test_they_are_spelled_out_in_python_too():
    with pytest.warns(liquidjax.LiquidJaxWarning) as heard:
        warn(f"A{CLEAR}")
    for said in (str(heard[0].message), repr(dataclasses.replace(BARS, symbol=f"A{CLEAR}"))):
        assert r"A\x1b[2J\x9b31m" in said
