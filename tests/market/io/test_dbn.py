import csv
import dataclasses
import gzip

import numpy as np
import pytest
import zstandard

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.bars import PRICES, describe
from liquidjax.market.io import compression
from tests.market.io.common import assert_same

BARS = market.simulate(300).bars


@pytest.fixture
def plain(tmp_path):
    market.write_dbn(BARS, tmp_path / "plain.dbn")
    return (tmp_path / "plain.dbn").read_bytes()


def read(tmp_path, content, **options):
    (tmp_path / "bars.dbn").write_bytes(content)
    return market.read_bars(tmp_path / "bars.dbn", **options)


@pytest.mark.parametrize("name", ["bars.dbn", "bars.dbn.zst"])
def test_databento_and_we_both_read_what_we_write(tmp_path, name):
    databento = pytest.importorskip("databento")
    market.write_dbn(BARS, tmp_path / name)
    assert_same(market.read_bars(tmp_path / name), BARS)
    theirs = databento.DBNStore.from_file(tmp_path / name).to_df()
    assert set(theirs["symbol"]) == {"SIM"}
    np.testing.assert_array_equal(theirs.index.tz_localize(None), BARS.time)
    for column in (*PRICES, "volume"):
        np.testing.assert_allclose(theirs[column], getattr(BARS, column), rtol=1e-15)


def test_rolls_survive_writing(tmp_path):
    rolling = dataclasses.replace(BARS, contract=np.arange(300) // 120 + 1)
    market.write_dbn(rolling, tmp_path / "bars.dbn")
    assert_same(market.read_bars(tmp_path / "bars.dbn"), rolling)


def test_a_folder_of_overlapping_files_is_one_series(tmp_path):
    market.write_dbn(BARS[180:], tmp_path / "a.dbn.zst")
    market.write_dbn(BARS[:200], tmp_path / "b.dbn")
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.warns(LiquidJaxWarning, match="20 for an exact duplicate"):
        assert_same(market.read_bars(tmp_path), BARS)


def test_start_is_included_and_end_is_not(tmp_path, plain):
    start, end = (str(time) for time in BARS.time[[10, 20]])
    assert_same(read(tmp_path, plain, start=start, end=end), BARS[10:20])
    with pytest.raises(LiquidJaxError, match="No bar lies between"):
        read(tmp_path, plain, start="2030-01-01")
    with pytest.raises(LiquidJaxError, match="not a time"):
        read(tmp_path, plain, start="01/02/2020")


def test_a_compressed_file_cut_inside_a_frame_is_always_refused(tmp_path, plain):
    frames = [zstandard.compress(part) for part in (plain[:5000], plain[5000:9001], plain[9001:])]
    whole = b"".join(frames)
    assert_same(read(tmp_path, whole), BARS)
    cuts = np.random.default_rng(0).integers(4, len(whole), 200).tolist()
    for cut in [*cuts, len(frames[0]) + 1, len(whole) - 1]:
        with pytest.raises(LiquidJaxError, match="cut short"):
            read(tmp_path, whole[:cut])


@pytest.mark.parametrize("pack", [zstandard.compress, gzip.compress])
@pytest.mark.parametrize("ratio", [1, 30], ids=["counted first", "kept at once"])
def test_large_content_is_whole_however_it_expands(tmp_path, plain, monkeypatch, pack, ratio):
    monkeypatch.setattr(compression, "_ALWAYS_KEPT", 1000)
    monkeypatch.setattr(compression, "_PLAUSIBLE_RATIO", ratio)
    assert_same(read(tmp_path, pack(plain[:500]) + pack(plain[500:])), BARS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b: b"", "is empty"),
        (lambda b: b[:-7], "cut short, inside a record"),
        (lambda b: b[:50], "cut short, inside its header"),
        (lambda b: b[: -56 * 300], "empty after its header"),
        (lambda b: b"DBN\x04" + b[4:], "version 4"),
        (lambda b: b[:-56] + b"\0" * 56, "damaged"),
        (lambda b: b[:8] + b"\xff" * 100 + b[108:], "damaged header"),
    ],
)
def test_damage_is_named(tmp_path, plain, damage, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        read(tmp_path, damage(plain))


def test_an_undefined_price_is_dropped_and_counted(tmp_path, plain):
    undefined = np.iinfo(np.int64).max.to_bytes(8, "little")
    with pytest.warns(LiquidJaxWarning, match="1 for a missing or undefined price"):
        assert_same(read(tmp_path, plain[:-16] + undefined + plain[-8:]), BARS[:-1])


@pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning")
def test_real_files_give_their_known_bars(data):
    with (data / "expected.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) >= 26
    for row in rows:
        found = describe(market.read_bars(data / row["file"], row["symbol"] or None))
        expected = (int(row["bars"]), row["first_time"] + "Z", float(row["last_close"]))
        assert (found["bars"], found["first_time"], found["last_close"]) == expected, row


def test_real_continuous_symbols_agree_with_databento_and_roll_once(data):
    databento = pytest.importorskip("databento")
    path = data / "dbn/livestock/continuous.ohlcv-1m.dbn"
    for symbol, theirs in databento.DBNStore.from_file(path).to_df().groupby("symbol"):
        bars = market.read_bars(path, symbol)
        np.testing.assert_allclose(bars.close, theirs["close"], rtol=1e-15)
        np.testing.assert_array_equal(bars.contract, theirs["instrument_id"])
        assert bars.is_roll.sum() == 1


@pytest.mark.parametrize(
    ("file", "symbol", "cause"),
    [
        ("livestock/continuous.ohlcv-1m.dbn", None, "--symbol: HE.v.0, HE.v.1, LE.v.0, LE.v.1"),
        ("livestock/continuous.ohlcv-1m.dbn", "ES.v.0", "no symbol 'ES.v.0'.*LE.v.1"),
        ("official/mbo.v3.dbn.zst", None, "no bars: its schema is mbo"),
        ("official/ohlcv-1d.v3.dbn.zst", None, "empty"),
    ],
)
def test_real_files_that_cannot_be_used_say_why(data, file, symbol, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        market.read_bars(data / "dbn" / file, symbol)
