import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, market
from liquidjax.cli.main import main
from liquidjax.market.bars import COLUMNS, PRICES
from liquidjax.market.io.options import Options
from liquidjax.market.io.tables.dates import Calendar
from liquidjax.market.io.tables.forecasts import read_forecasts
from tests.market.io.test_exports import workbook

BARS, SIGNAL = market.simulate(300)
GAPPY = np.where(np.arange(300) % 4 == 3, np.nan, SIGNAL.round(3))
FRAME = pd.DataFrame({name: getattr(BARS, name) for name in COLUMNS[:-1]}).assign(
    **{"my signal": GAPPY, "flag": SIGNAL > 0, "note": pd.Categorical(["text"] * 300)}
)
WRITERS = {
    "frame": lambda frame, path: frame,
    "plain": lambda frame, path: frame.to_csv(path, index=False),
    "german": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False),
    "excel": lambda frame, path: frame[::-1].to_csv(path, na_rep="#N/A", encoding="utf-16"),
    "parquet": lambda frame, path: frame.set_index("time").to_parquet(path),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("extra", [None, ["my signal", "flag"]])
def test_further_columns_come_with_their_bars(tmp_path, writer, extra):
    frame = WRITERS[writer](FRAME, tmp_path / "bars")
    bars = market.read_bars(tmp_path / "bars" if frame is None else frame, extra=extra)
    assert list(bars.extra) == ["my signal", "flag"]
    np.testing.assert_array_equal(bars[5:].extra["my signal"], GAPPY[5:])
    np.testing.assert_array_equal(bars.extra["flag"], SIGNAL > 0)


@pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")
@pytest.mark.parametrize("interval", [None, "5m"])
def test_many_columns_are_read_without_a_warning(interval):
    many = pd.DataFrame({f"own {i}": SIGNAL + i for i in range(150)})
    bars = market.read_bars(pd.concat([FRAME, many], axis=1), interval=interval, extra=list(many))
    assert bars.extra["own 149"][-1] == SIGNAL[-1] + 149


def test_a_longer_bar_takes_the_last_known_value():
    bars = market.read_bars(FRAME, interval="5m")
    expected = dict.fromkeys(bars.time, np.nan)
    for time, value in zip(BARS.time, GAPPY, strict=True):
        if not np.isnan(value):
            expected[bars.time[bars.time <= time][-1]] = value
    np.testing.assert_array_equal(bars.extra["my signal"], list(expected.values()))


@pytest.mark.filterwarnings("ignore:Rows left out")
def test_across_a_roll_a_column_is_that_of_the_contract_followed():
    time = pd.date_range("2024-03-11", periods=96, freq="h")
    contracts = [
        pd.DataFrame({"time": time, **dict.fromkeys(PRICES, price), "symbol": symbol}).assign(
            high=price + 1, volume=volume, basis=price + np.arange(96)
        )
        for symbol, price, volume in (("ESH4", 100, 50), ("ESM4", 200, np.arange(96) * 2))
    ]
    bars = market.read_bars(pd.concat(contracts, ignore_index=True))
    assert np.flatnonzero(bars.is_roll).tolist() == [48]
    np.testing.assert_array_equal(bars.extra["basis"], bars.close + np.arange(96))


def test_a_named_column_is_never_taken_for_a_price_and_may_be_in_any_case():
    frame = FRAME.assign(Vol_Adjusted=np.abs(SIGNAL))
    bars = market.read_bars(frame, extra=["vol_adjusted", "volume"])
    np.testing.assert_array_equal(bars.close, BARS.close)
    np.testing.assert_array_equal(bars.extra["vol_adjusted"], np.abs(SIGNAL))
    np.testing.assert_array_equal(bars.extra["volume"], bars.volume)


def test_a_column_that_only_sounds_like_an_adjusted_close_leaves_the_prices_alone():
    sounding = {
        "ret_adjusted": SIGNAL,
        "next_adj_close": np.roll(BARS.close, -1),
        "vix_adj_close": market.simulate(300, seed=1).bars.close,
        "is_adjusted": True,
    }
    bars = market.read_bars(frame := FRAME.assign(**sounding))
    np.testing.assert_array_equal(bars.close, BARS.close)
    assert set(sounding) < set(bars.extra)
    sides = [
        frame.assign(symbol=symbol, close_split_adjusted=BARS.close / shares)
        for symbol, shares in (("A", 2), ("B", 7))
    ]
    both = pd.concat(sides).sort_values("time")
    np.testing.assert_allclose(market.read_bars(both, "B").close, BARS.close / 7)


def test_a_bad_column_is_refused_by_name(tmp_path):
    market.write_dbn(BARS, tmp_path / "bars.dbn")
    for source, name, cause in (
        (FRAME, "my signa", "no column 'my signa'. Did you mean 'my signal'"),
        (FRAME, "note", "'note' has no numbers"),
        (FRAME.assign(odd="12 lots"), "odd", "'odd' '12 lots' is not a number"),
        (pd.concat([FRAME, FRAME["flag"]], axis=1), "flag", "several columns named 'flag'"),
        (tmp_path / "bars.dbn", "flag", "no column 'flag'"),
    ):
        with pytest.raises(LiquidJaxError, match=cause):
            market.read_bars(source, extra=[name])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_convert_keeps_them_and_a_name_stays_text(tmp_path, suffix):
    FRAME.rename(columns={"my signal": "=1+2"}).to_csv(tmp_path / "in.csv", index=False)
    out = tmp_path / f"out.{suffix}"
    assert main(["convert", str(tmp_path / "in.csv"), "--out", str(out)]) == 0
    np.testing.assert_array_equal(market.read_bars(out, extra=["=1+2"]).extra["=1+2"], GAPPY)
    assert b",=1+2" not in out.read_bytes()


def test_convert_leaves_out_a_column_that_would_become_the_time(tmp_path, capsys):
    FRAME.rename(columns={"time": "timestamp"}).assign(day=6).to_csv(
        tmp_path / "in.csv", index=False
    )
    assert main(["convert", str(tmp_path / "in.csv"), "--out", str(tmp_path / "out.csv")]) == 0
    assert "'day'" in capsys.readouterr().err
    np.testing.assert_array_equal(market.read_bars(tmp_path / "out.csv").time, BARS.time)


@pytest.mark.parametrize("writer", list(WRITERS)[1:])
def test_forecasts_are_read_as_bars_are(tmp_path, writer):
    WRITERS[writer](pd.DataFrame({"time": BARS.time, "Forecast": GAPPY}), tmp_path / "f")
    table = read_forecasts(tmp_path / "f", Options(Calendar(None)))
    np.testing.assert_array_equal(table["time"], BARS.time[~np.isnan(GAPPY)])
    np.testing.assert_array_equal(table["forecast"], GAPPY[~np.isnan(GAPPY)])


def test_forecasts_in_feather_or_a_workbook_need_no_encoding(tmp_path):
    day = pd.Timestamp("2024-07-01")
    pd.DataFrame({"time": [day], "forecast": [-1.5]}).to_feather(tmp_path / "feather")
    (tmp_path / "workbook").write_bytes(workbook({"Mine": [["time", "forecast"], [day, -1.5]]}))
    for path in tmp_path.iterdir():
        table = read_forecasts(path, Options(Calendar(None), "UTC", encoding="utf-16"))
        assert table.to_numpy().tolist() == [[day, -1.5]]


def test_forecasts_under_a_title_or_beside_an_unnamed_index_are_read_in_their_zone(tmp_path):
    (tmp_path / "f").write_text("My model\n\n,forecast\n2024-07-01 09:30,-1.5\n\nTotal,-1.5\n")
    table = read_forecasts(tmp_path / "f", Options(Calendar(None), "America/New_York"))
    assert table.to_numpy().tolist() == [[pd.Timestamp("2024-07-01 13:30"), -1.5]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,signal\n2024-01-02,1\n2024-01-03,2\n", "no column 'forecast'"),
        ("forecast,size\n1,2\n2,2\n", "no column of times"),
        ("time,forecast\n2024-01-02,1\n2024-01-02,2\n", "different forecasts .* 2024-01-02"),
        ("time,forecast\n2024-01-02,buy\n", "no numbers, but 'buy'"),
        ("time,forecast\n2024-01-02,NaN\n", "No row"),
        ("time,forecast\n01/02/2024,1\n03/04/2024,1\n", "--date-order"),
    ],
)
def test_bad_forecasts_are_refused(tmp_path, text, cause):
    (tmp_path / "f").write_text(text)
    with pytest.raises(LiquidJaxError, match=cause):
        read_forecasts(tmp_path / "f", Options(Calendar(None)))
