"""`convert`, and what other commands make of the readers."""

import dataclasses
import json
from pathlib import Path

import pandas as pd
import pytest

import liquidjax
from liquidjax import market
from liquidjax.cli import data
from liquidjax.cli.main import main
from liquidjax.cli.parser import build_parser
from liquidjax.market.bars import fingerprint
from liquidjax.market.io.reading import between
from tests.market.io.common import BARS, FRAME, make_ticks
from tests.small import SMALL, flags

pytestmark = pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder with two contracts' sessions, and some thin trades."""
    monkeypatch.chdir(tmp_path)
    old = FRAME.assign(volume=[9] * 240 + [1] * 160, symbol="ZZZ4")
    both = pd.concat([old, (2 * FRAME).assign(volume=5, symbol="ZZH5")])
    both.between_time("14:00", "19:00").to_csv("parent.csv")
    make_ticks()[["price", "size"]][::37].div([1, 8]).to_csv("trades.csv")

    def run(*arguments, status=0):
        assert main(arguments) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("out", ["out.parquet", "out.csv", "out.dbn", "out.dbn.zst"])
@pytest.mark.parametrize("source", ["parent.csv", "trades.csv"])
def test_converted_bars_read_back_the_same_or_the_loss_is_named(cli, source, out):
    bars, said = market.read_bars(source), cli("convert", source, "--out", out)
    assert f"{bars}, to {out}" in said.out
    again = market.read_bars(out)
    if ".dbn" not in out:
        assert (again.symbol, again.roll_gaps) == (bars.symbol, bars.roll_gaps)
    elif source == "trades.csv":
        assert "does not keep fractions of volume" in said.err
        bars = dataclasses.replace(bars, volume=bars.volume.round())
    else:
        assert "does not keep the overnight move" in said.err
    assert fingerprint(again) == fingerprint(bars)


def test_convert_takes_the_reading_flags(cli):
    cli("convert", "parent.csv", "--interval=2h", "--end=2024-11-09", "--out=out.parquet")
    expected = market.read_bars("parent.csv", "ZZ", interval="2h", end="2024-11-09")
    assert fingerprint(market.read_bars("out.parquet", "ZZ")) == fingerprint(expected)
    assert pd.read_parquet("out.parquet")["close"].tolist() == expected.close.tolist()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("parent.csv --out out.xls", "End it in one of .parquet"),
        ("parent.csv --out trades.csv", "would overwrite"),
        (". --out out.csv", "lie in the input"),
        ("parent.csv --interval 2h --out out.dbn", "no schema for 2-hour bars"),
    ],
)
def test_convert_refuses_and_writes_nothing(cli, arguments, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in cli("convert", *arguments.split(), status=2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("symbol", ["日経225", "X" * 71])
def test_a_symbol_that_dbn_cannot_hold_is_refused_with_advice_that_works(cli, symbol):
    command = ("convert", "trades.csv", f"--symbol={symbol}")
    assert "Write Parquet" in cli(*command, "--out=out.dbn", status=2).err
    cli(*command, "--out=out.parquet")
    assert market.read_bars("out.parquet").symbol == symbol


def test_dbn_holds_the_longest_symbol_and_no_time_before_1970(cli):
    cli("convert", "trades.csv", "--symbol", "X" * 70, "--out=out.dbn")
    assert market.read_bars("out.dbn").symbol == "X" * 70
    FRAME.shift(-60 * 365, "D").to_csv("old.csv")
    assert "before 1970" in cli("convert", "old.csv", "--out=old.dbn", status=2).err


@pytest.mark.parametrize("symbol", ["@ES", "=1+1", "-CL", "+CL"])
def test_a_symbol_is_not_written_as_a_formula(cli, symbol):
    cli("convert", "trades.csv", f"--symbol={symbol}", "--out=out.csv")
    assert set(pd.read_csv("out.csv")["symbol"]) == {f"'{symbol}"}
    assert market.read_bars("out.csv").symbol == symbol


def test_convert_warns_of_an_unfinished_bar_with_advice_that_works(cli):
    end = cli("convert", "trades.csv", "--out=all.csv").err.split("--end ")[1].strip()
    assert "unfinished" not in cli("convert", "trades.csv", "--out=out.csv", "--end", end).err
    assert fingerprint(market.read_bars("out.csv")) == fingerprint(market.read_bars("all.csv")[:-1])


def test_inspect_shows_the_total_volume_and_its_column(cli):
    FRAME.rename(columns={"volume": "TOTTRDQTY"}).to_csv("nse.csv")
    found = json.loads(cli("inspect", "nse.csv", "--json").out)
    assert (found["volume"], found["volume_column"]) == (BARS.volume.sum(), "TOTTRDQTY")
    assert f"{BARS.volume.sum():,.0f}" in cli("inspect", "nse.csv").out


def test_a_run_whose_last_bar_reached_past_its_end_still_resumes(cli, bars):
    market.write_dbn(bars, "bars.dbn")
    whole = market.read_bars("bars.dbn", interval="2m")
    end = str(whole.time[-9] + bars.interval)
    config = SMALL | {"train.epochs": 1}
    liquidjax.train(between(whole, None, end), config, "run", progress=False)
    command = ("train", "--data=bars.dbn", "--interval=2m", "--workdir=run", *flags(config))
    assert "keeps the bars that it began with" in cli(*command, "--end", end).err
    assert "on other data" in cli(*command, "--end", str(whole.time[-20]), status=2).err


RAW = FRAME.mul([4] * 250 + [1] * 150, axis=0)


@pytest.mark.parametrize("out", ["out.parquet", "out.csv", "out.dbn"])
@pytest.mark.parametrize("choice", ["adjust", "keep"])
def test_settled_splits_stay_settled(cli, choice, out):
    RAW.to_csv("raw.csv")
    assert "--splits adjust" in cli("convert", "raw.csv", "--out", out, status=2).err
    cli("convert", "raw.csv", "--splits", choice, "--out", out)
    cli("convert", out, "--out", f"again-{out}")
    again = market.read_bars(f"again-{out}")
    assert again.close.tolist() == (RAW if choice == "keep" else FRAME)["close"].tolist()
    assert not again.extra


def test_the_splits_and_the_encoding_reach_other_markets(cli):
    RAW.assign(symbol="Сбер").to_csv("raw.csv", encoding="cp1251")
    command = ["train", "--also=raw.csv:Сбер", "--encoding=cp1251", "--splits=adjust"]
    (other,) = data.other_markets(build_parser().parse_args(command))
    assert other.close.tolist() == BARS.close.tolist()
    assert market.read_bars(other.source, **other.options).close.tolist() == BARS.close.tolist()


@pytest.mark.parametrize("is_stated", [False, True])
def test_a_run_that_took_a_split_for_a_return_still_resumes(cli, bars, is_stated):
    table = pd.DataFrame({name: getattr(bars, name) for name in FRAME}, bars.time)
    table.iloc[:500] *= 4
    (table.assign(split=4 * (bars.time == bars.time[500])) if is_stated else table).to_csv("a.csv")
    begun = dataclasses.replace(market.read_bars(table, splits="keep"), options={})
    config = SMALL | {"train.epochs": 1}
    liquidjax.train(begun, config, "run", progress=False)
    command = ("train", "--data=a.csv", "--workdir=run", *flags(config))
    if is_stated:
        assert "keeps the bars that it began with" in cli(*command).err
    else:
        assert "--splits keep" in cli(*command, status=2).err
        cli(*command, "--splits=keep")
