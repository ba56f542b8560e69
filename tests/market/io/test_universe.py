"""Reading many instruments: each is what it would be if it were read alone."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from liquidjax import DataError, LiquidJaxWarning, market
from liquidjax.cli.main import main
from liquidjax.market.bars import COLUMNS
from tests.universes import invent, long_table, replacing, scaled_from

UNIVERSE = invent(5, 400, ragged=True)
TABLE = long_table(UNIVERSE)


def assert_same(found, expected):
    assert found.symbols == expected.symbols
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.time, theirs.time)
        for name in COLUMNS[1:-1]:
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-12)


def test_a_long_table_in_any_order_gives_each_instruments_own_calendar():
    assert_same(market.read_universe(TABLE.sample(frac=1, random_state=0)), UNIVERSE)
    assert market.read_universe(TABLE, "S3, S0").symbols == ["S0", "S3"]


@pytest.mark.parametrize("path", ["{}.csv", "{}_2024-01-31.csv", "{}/daily.csv"])
def test_a_folder_has_a_file_for_each(tmp_path, path):
    for symbol, own in TABLE.groupby("symbol"):
        (file := tmp_path / path.format(symbol)).parent.mkdir(exist_ok=True)
        own.drop(columns="symbol").to_csv(file, index=False)
    assert_same(market.read_universe(tmp_path), UNIVERSE)


@pytest.mark.parametrize("path", ["{}_{}.csv", "{}/{}.csv", "{}/part-{}01.csv"])
def test_files_of_single_years_are_joined(tmp_path, path):
    for names, own in TABLE.groupby(["symbol", TABLE["time"].dt.year]):
        (file := tmp_path / path.format(*names)).parent.mkdir(exist_ok=True)
        own.drop(columns="symbol").to_csv(file, index=False)
    assert_same(market.read_universe(tmp_path), UNIVERSE)


@pytest.mark.parametrize("names", ["SYM1 SYM2 SYM3", "BN2 BN4 SIX2-DE", "2002 2010 2330"])
def test_numbered_names_are_neither_contracts_nor_years(tmp_path, names):
    for name, bars in zip(names.split(), invent(3, 400), strict=True):
        long_table([bars]).drop(columns="symbol").to_csv(tmp_path / f"{name}.csv", index=False)
    assert market.read_universe(tmp_path).symbols == names.split()


def test_a_long_absence_is_named():
    is_away = (TABLE["symbol"] == "S0") & TABLE["time"].between("2010-06-02", "2010-09-01")
    with pytest.warns(LiquidJaxWarning, match="S0 after 2010-06-01.*having left"):
        market.read_universe(TABLE[~is_away])


def test_a_fall_on_the_last_bar_is_real_only_in_one_that_is_delisted():
    def fallen(symbol):
        bars = UNIVERSE[symbol]
        return long_table(replacing(UNIVERSE, scaled_from(bars, len(bars) - 1, 0.1)))

    with pytest.warns(LiquidJaxWarning, match="kept as real moves.*S2"):
        market.read_universe(fallen("S2"))
    with pytest.raises(DataError, match="S0 10-for-1"):
        market.read_universe(fallen("S0"))


def test_each_product_is_rolled_as_it_is_alone_and_shares_are_not_taken_for_contracts():
    def named(symbol, name, volume=1e4):
        return TABLE[TABLE["symbol"] == symbol].assign(symbol=name, volume=volume)

    rising = np.linspace(1, 2e4, 400)
    parts = [named("S0", "ESH1"), named("S0", "ESM1", rising), named("S0", "ESH1-ESM1")]
    table = pd.concat([*parts, named("S0", "ABEV3"), named("S3", "TSE:7203"), named("S1", "NA")])
    with pytest.warns(LiquidJaxWarning, match="not the most traded"):
        universe, alone = market.read_universe(table), market.read_bars(table, "ES")
    assert universe.symbols == ["ABEV3", "ES.FUT", "NA", "TSE:7203"]
    assert np.flatnonzero(universe["ES"].is_roll) == np.flatnonzero(alone.is_roll) == [201]


def test_one_that_is_too_short_is_left_out_by_name():
    with pytest.warns(LiquidJaxWarning, match=r"fewer than 201 bars: S4 \(180\)"):
        universe = market.read_universe(TABLE, end=UNIVERSE.time[350])
    assert ("S4" in universe, [bars.symbol for bars in universe.too_short]) == (False, ["S4"])
    with pytest.raises(DataError, match="No instrument has the 201 bars"):
        market.read_universe(TABLE, start=UNIVERSE.time[300])


def crashed(bars, row):
    bars = scaled_from(bars, row, 0.5)
    bars.low[row] *= 0.8
    return dataclasses.replace(bars, volume=np.where(np.arange(len(bars)) == row, 2e5, bars.volume))


def test_a_crash_is_kept_and_one_refusal_names_every_suspected_split():
    real = replacing(UNIVERSE, crashed(UNIVERSE["S0"], 300))
    with pytest.warns(LiquidJaxWarning, match="kept as real moves.*S0"):
        assert_same(market.read_universe(long_table(real)), real)

    splits = scaled_from(UNIVERSE["S1"], 50, 0.25), scaled_from(UNIVERSE["S3"], 90, 10)
    table = long_table(replacing(real, *splits))
    with pytest.raises(DataError, match=r"S1 4-for-1 at .*; S3 1-for-10 at .*real moves: S0"):
        market.read_universe(table)
    adjusted = market.read_universe(table, "S1,S3", splits="adjust")
    np.testing.assert_allclose(adjusted["S1"].close, UNIVERSE["S1"].close / 4)


@pytest.mark.parametrize(
    ("table", "symbols", "cause"),
    [
        (TABLE, "S0,s1", "no symbol 's1'.*Did you mean 'S1'"),
        (TABLE, ",", "names no symbol"),
        (TABLE.drop(columns="symbol"), None, "says whose each row is"),
        (pd.concat([TABLE, TABLE[TABLE.symbol == "S3"].assign(volume=1)]), None, "^S3: Most times"),
        (
            TABLE.assign(time=TABLE.time.mask(TABLE.symbol == "S0", pd.Series(
                pd.Timestamp("2010-01-04") + pd.to_timedelta((TABLE.symbol == "S0").cumsum(), "h")
            ))),
            None,
            "1-hour bars of S0; 1-day bars of S1",
        ),
    ],
)  # fmt: skip
def test_what_is_no_universe_is_refused_by_name(table, symbols, cause):
    with pytest.raises(DataError, match=cause):
        market.read_universe(table, symbols)


@pytest.mark.parametrize("name", ["saved.csv", "saved.parquet"])
def test_convert_saves_a_universe_with_its_settled_jumps(tmp_path, capsys, name):
    jumping = replacing(UNIVERSE, scaled_from(UNIVERSE["S1"], 50, 0.5))
    long_table(jumping).to_csv(source := tmp_path / "long.csv", index=False)
    out = str(tmp_path / name)
    assert main(["convert", str(source), "--universe=all", "--splits=keep", "--out", out]) == 0
    assert_same(market.read_universe(out), jumping)
    assert main(["inspect", out, "--universe=S0,S2"]) == 0
    assert "S0, S2" in capsys.readouterr().out


def test_real_shares_need_no_option(data):
    with pytest.warns(LiquidJaxWarning, match="real moves.*APA.*XEL"):
        universe = market.read_universe(data / "universes/shares_daily.parquet")
    assert (len(universe), sum(map(len, universe))) == (100, 520_199)
