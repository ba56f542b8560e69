"""Nothing beyond `start` and `end` shapes a bar, and a roll keeps the real overnight move."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.forecast.tuning.manifest import reading_options, recorded_bars
from liquidjax.market import returns
from liquidjax.market.bars import PRICES, describe, fingerprint
from tests.market.io.common import BARS, FRAME, TIMES, assert_same, make_ticks

pytestmark = pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning")
HOURS = np.arange(400)
OLD = FRAME.assign(volume=np.where(HOURS < 240, 9, 1), symbol="ZZZ4")
NEW = (1.01 * FRAME).assign(volume=5, symbol="ZZH5")
SOURCES = {
    "bars": (FRAME, None),
    "longer bars": (FRAME, "6h"),
    "two volumes": (FRAME.assign(tickvol=FRAME["volume"], volume=0), None),
    "adjusted": (
        FRAME.mul(np.where(HOURS < 200, 4, 1), axis=0).assign(adj_close=FRAME["close"]),
        "2h",
    ),
    "contracts": (pd.concat([OLD, NEW]).sort_index(kind="stable"), "2h"),
    "trades": (make_ticks()[["price", "size"]], None),
}


def changed(frame, rows, rng):
    """In turn: gone, at other prices and volumes, below zero, much denser, of another symbol."""
    yield frame[~rows]
    for factor in (100, -1):
        other = frame.copy()
        for name in frame.select_dtypes("number"):
            scale = 7 if name == "adj_close" else factor * rng.uniform(0.9, 1.1, len(frame))
            other[name] = np.where(rows, (frame[name] + 1) * scale, frame[name])
        yield other
    beyond, away = frame[rows], 1 if rows[-1] else -1
    yield pd.concat([frame, *(beyond.shift(away * n, "min") for n in range(1, 9))]).sort_index(
        kind="stable"
    )
    if "symbol" in frame:
        yield frame.assign(symbol=frame["symbol"].mask(rows, "OTHER"))


def assert_identical(bars, expected):
    assert_same(bars, expected)
    for name in ("symbol", "roll_gaps", "may_end_unfinished", "columns"):
        assert getattr(bars, name) == getattr(expected, name), name


@pytest.mark.parametrize("name", SOURCES)
def test_changing_anything_from_the_end_on_changes_nothing(name):
    (frame, interval), rng = SOURCES[name], np.random.default_rng(0)
    for end in frame.index[[len(frame) // 3, len(frame) * 5 // 7]]:
        expected = market.read_bars(frame, interval=interval, end=end)
        assert expected.time[-1] + expected.interval <= end.to_datetime64()
        for other in changed(frame, frame.index >= end, rng):
            assert_identical(market.read_bars(other, interval=interval, end=end), expected)


@pytest.mark.parametrize("name", sorted(set(SOURCES) - {"two volumes"}))
def test_changing_anything_before_the_start_changes_nothing(name):
    frame, interval = SOURCES[name]
    start = frame.index[len(frame) * 5 // 8 + 1]
    expected = market.read_bars(frame, interval=interval, start=start)
    assert_same(expected, market.read_bars(frame, interval=interval)[-len(expected) :])
    # The day before has a say in which contract is followed.
    first = start.floor("D") - pd.Timedelta(days=1) if name == "contracts" else start
    for other in changed(frame, frame.index < first, np.random.default_rng(0)):
        assert_identical(market.read_bars(other, interval=interval, start=start), expected)


@pytest.mark.parametrize("name", SOURCES)
def test_what_a_run_records_gives_its_bars_again(name):
    frame, interval = SOURCES[name]
    for start, end in [(None, None), frame.index[[31, 131]], frame.index[[101, -9]]]:
        bars = market.read_bars(frame, interval=interval, start=start, end=end)
        recorded = reading_options(describe(bars) | {"options": dict(bars.options)})
        assert fingerprint(market.read_bars(frame, **recorded)) == fingerprint(bars)


def test_a_run_on_a_slice_of_longer_bars_finds_them_again(tmp_path):
    SOURCES["adjusted"][0].to_csv(path := tmp_path / "split.csv")
    bars = market.read_bars(path)[:150]
    assert fingerprint(bars) != fingerprint(market.read_bars(path, end=TIMES[150]))
    recorded = describe(bars) | {"path": str(path), "fingerprint": fingerprint(bars)}
    assert_same(recorded_bars(recorded | {"options": {}}, None).longest, bars)


def test_a_bad_tick_is_not_known_by_what_follows_the_end():
    table = FRAME.mul(np.where(HOURS == 200, 100, 1), axis=0)
    assert len(market.read_bars(table, end=TIMES[201], splits="keep")) == 201
    assert len(market.read_bars(table, end=TIMES[202])) == 201


def test_a_few_bars_take_their_interval_from_those_before_and_none_is_refused():
    assert_same(
        market.read_bars(FRAME, start=TIMES[9], end=TIMES[10]), market.read_bars(FRAME)[9:10]
    )
    for cuts in ({"end": TIMES[0]}, {"end": TIMES[5], "interval": "1d"}, {"start": "2030-01-01"}):
        with pytest.raises(LiquidJaxError, match=r"No bar lies between.* from 2024-10-28"):
            market.read_bars(FRAME, **cuts)


def test_bars_say_when_their_last_may_be_unfinished():
    bars = market.read_bars(FRAME, interval="1d")
    assert (bars.may_end_unfinished, bars[3:].may_end_unfinished) == (True, True)
    assert not bars[:-1].may_end_unfinished
    assert fingerprint(bars) == fingerprint(dataclasses.replace(bars, may_end_unfinished=False))
    for options in ({}, {"interval": "4h"}, {"interval": "1d", "end": TIMES[-1]}):
        assert not market.read_bars(FRAME, **options).may_end_unfinished
    assert market.read_bars(SOURCES["trades"][0]).may_end_unfinished


@pytest.mark.filterwarnings("error:At .* of the rolls")
@pytest.mark.parametrize("interval", [None, "2h", "1d"])
def test_a_roll_in_the_regular_session_keeps_the_real_overnight_move(interval):
    both = SOURCES["contracts"][0].between_time("14:00", "19:00")
    rolled = market.read_bars(both, interval=interval)
    # The two contracts move alike, so one alone has the true returns.
    alone = market.read_bars(both, "ZZZ4", interval=interval)
    assert returns.gaps(alone)[rolled.is_roll].item() != 0
    for measure in (returns.future_return, returns.tradable_return):
        np.testing.assert_allclose(measure(rolled, 2), measure(alone, 2), atol=1e-8)
        np.testing.assert_allclose(measure(rolled[5:], 2), measure(alone[5:], 2), atol=1e-8)
    without = dataclasses.replace(rolled, roll_gaps={})
    assert fingerprint(rolled) == fingerprint(without)
    np.testing.assert_array_equal(returns.close_to_close(rolled), returns.close_to_close(without))


def test_a_roll_whose_overnight_move_cannot_be_known_gets_a_warning(recwarn):
    continuous = pd.concat([OLD[:240], NEW[240:]])[[*PRICES, "volume", "symbol"]]
    assert len(market.read_bars(continuous)) == len(BARS)
    assert not recwarn
    with pytest.warns(LiquidJaxWarning, match="first 2024-11-07T14:00:00Z.* counts as zero"):
        market.read_bars(continuous.between_time("14:00", "19:00"))


def test_a_run_from_before_splits_were_refused_finds_its_bars_again(tmp_path):
    frame = pd.DataFrame({"close": np.where(np.arange(len(TIMES)) < 100, 200.0, 100.0)}, TIMES)
    frame.assign(**dict.fromkeys(("open", "high", "low"), frame["close"])).to_csv(
        path := tmp_path / "halved.csv", index_label="time"
    )
    other = market.read_bars(path, splits="keep")
    bars = dataclasses.replace(other, also=[dataclasses.replace(other)])
    file = {"path": str(path), "options": {}}
    recorded = describe(bars) | file | {"fingerprint": fingerprint(bars), "also": [file]}
    assert fingerprint(recorded_bars(recorded, None).longest) == fingerprint(bars)
