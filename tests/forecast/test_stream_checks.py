"""The stream on doubtful input: it gives what `predict` does on a sound file, or it refuses."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import Forecaster, LiquidJaxError, LiquidJaxWarning, market
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.market.bars import COLUMNS, PRICES
from tests.market.io.records import as_live, trade

pytestmark = [
    pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning"),
    pytest.mark.filterwarnings("ignore:.*(trained or selected|trained on|A history of|warm its)"),
    pytest.mark.filterwarnings("ignore:.*(left out as bad ticks|dated ahead)"),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
BARS = market.read_bars(FIXTURES / "format-1/bars.dbn.zst")
# The features take the logarithm of one more than the volume, which a split does not quite scale.
BARS = dataclasses.replace(BARS, volume=1e4 * BARS.volume)
ROWS = np.arange(len(BARS))
LATER = ROWS >= 502
MINUTE = np.timedelta64(1, "m")


@pytest.fixture(scope="module")
def forecaster():
    return liquidjax.load(FIXTURES / "format-2/folds")


@pytest.fixture
def restart(tmp_path):
    def saved_and_resumed(forecaster, stream):
        stream.save(tmp_path / "state")
        return forecaster.resume(tmp_path / "state")

    return saved_and_resumed


def bar(bars, row):
    return [getattr(bars, name)[row] for name in COLUMNS]


def table_of(bars):
    return pd.DataFrame({name: getattr(bars, name) for name in COLUMNS})


def scaled(bars, factor, shares=1):
    prices = {name: (getattr(bars, name) * factor).round(9) for name in PRICES}
    return dataclasses.replace(bars, volume=bars.volume * shares, **prices)


def split(bars, shares):
    """As traded, and as the file reader adjusts it."""
    each = np.where(LATER, shares, 1)
    raw = scaled(bars, 1 / each, each)
    return raw, market.read_bars(table_of(raw), raw.symbol, splits="adjust")


def assert_as_predicted(decisions, forecaster, bars):
    """Of the last of `bars`."""
    expected = forecaster.predict(bars)[["forecast", "position"]][-len(decisions) :]
    np.testing.assert_allclose(decisions, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("names", "factor"),
    [(PRICES, 10), (PRICES, 1 / 9), (("high", "close"), 10), (("high",), 100), (("low",), 0.01)],
)
def test_a_bad_tick_is_refused_and_the_stream_goes_on_as_the_file_does(forecaster, names, factor):
    table = table_of(BARS[:505])
    table.loc[500, list(names)] *= factor
    bad, *rest = table[500:].itertuples(index=False)
    stream = forecaster.stream(BARS[:500])
    with pytest.raises(LiquidJaxError, match="bad tick"):
        stream.update(*bad)
    with pytest.warns(LiquidJaxWarning, match="1 for a bad tick"):
        read = market.read_bars(table)
    assert_as_predicted([stream.update(*row) for row in rest], forecaster, read)


@pytest.mark.parametrize("shares", [1.5, 3.5, 4, 20, 1 / 10])
@pytest.mark.parametrize("settle", ["adjust", "keep"])
def test_a_split_is_refused_until_it_is_settled(forecaster, shares, settle):
    raw, adjusted = split(BARS, shares)
    stream = forecaster.stream(raw[:502])
    for row in (502, 503):
        with pytest.raises(LiquidJaxError, match=r"split.*settle='keep'"):
            stream.update(*bar(raw, row))
    found = [stream.update(*bar(raw, 502), settle=settle), stream.update(*bar(raw, 503))]
    assert_as_predicted(found, forecaster, (raw if settle == "keep" else adjusted)[:504])


@pytest.mark.parametrize(("names", "factor"), [(["high", "close"], 4), (["low", "close"], 1 / 7)])
def test_a_close_for_which_a_file_is_refused_is_refused_until_it_is_kept(forecaster, names, factor):
    table = table_of(BARS[:502])
    table.loc[500, names] *= factor
    with pytest.raises(LiquidJaxError, match="--splits"):
        market.read_bars(table)
    kept, stream = market.read_bars(table, splits="keep")[:501], forecaster.stream(BARS[:500])
    with pytest.raises(LiquidJaxError, match=r"bad tick.*settle='keep'"):
        stream.update(*bar(kept, 500))
    assert_as_predicted([stream.update(*bar(kept, 500), settle="keep")], forecaster, kept)


def test_a_crash_of_no_usual_ratio_can_only_be_kept_and_a_roll_is_no_split(forecaster):
    crashed, stream = scaled(BARS, np.where(LATER, 1 / 11, 1)), forecaster.stream(BARS[:502])
    for settle, cause in (("adjust", "no usual ratio"), ("yes", "settle must be")):
        with pytest.raises(LiquidJaxError, match=cause):
            stream.update(*bar(crashed, 502), settle=settle)
    found = stream.update(*bar(crashed, 502), settle="keep")
    assert_as_predicted([found], forecaster, crashed[:503])

    rolled = dataclasses.replace(split(BARS, 2)[0], contract=LATER, symbol="ES.v.0")[:503]
    found = forecaster.stream(rolled[:502]).update(*bar(rolled, 502))
    assert_as_predicted([found], forecaster, rolled)
    found = list(map(forecaster.stream(rolled[:501]).push, as_live(rolled[501:])))
    assert_as_predicted(found[-1:], forecaster, rolled)


def test_the_historys_choice_on_splits_goes_on_but_lets_no_bad_tick_in(forecaster, restart):
    raw, adjusted = split(BARS, 2)
    table = table_of(raw[:502])
    keeping, adjusting = (
        restart(forecaster, forecaster.stream(market.read_bars(table, splits=choice)))
        for choice in ("keep", "adjust")
    )
    for stream in (keeping, adjusting):
        with pytest.raises(LiquidJaxError, match="bad tick"):
            stream.update(*bar(scaled(BARS, 10), 502))
    assert_as_predicted([keeping.update(*bar(raw, 502))], forecaster, raw[:503])
    with pytest.warns(LiquidJaxWarning, match="taken for a split"):
        found = adjusting.update(*bar(raw, 502))
    assert_as_predicted([found], forecaster, adjusted[:503])


@pytest.mark.parametrize("schema", ["trades", "ohlcv-1s", "ohlcv-1m"])
@pytest.mark.parametrize("shares", [2, 10])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_split_in_a_feed_is_refused_once_and_loses_no_record(
    forecaster, restart, schema, shares, restarts
):
    raw, adjusted = split(BARS, shares)
    stream, decisions, refusals = forecaster.stream(raw[:500]), [], []
    for record in as_live(raw[500:509], schema):
        stream = restart(forecaster, stream) if restarts else stream
        try:
            decisions.append(stream.push(record))
        except LiquidJaxError as error:
            refusals.append(str(error))
            decisions.append(stream.push(record, settle="adjust"))
    decisions = list(filter(None, [*decisions, stream.flush(raw.time[509])]))
    assert ["looks like a split" in refusal for refusal in refusals] == [True]
    assert_as_predicted(decisions[-4:], forecaster, adjusted[:509])


def test_one_trade_at_half_the_price_is_refused_and_costs_nothing_else(forecaster):
    stream, records = forecaster.stream(BARS[:500]), as_live(BARS[500:503], "trades")
    decisions = list(map(stream.push, records[:3]))
    with pytest.raises(LiquidJaxError, match="split"):
        stream.push(trade(records[3].ts_recv, BARS.contract[0], BARS.close[500] / 2))
    decisions += map(stream.push, records[3:])
    assert_as_predicted(list(filter(None, decisions)), forecaster, BARS[:502])


def test_a_future_dated_trade_silences_nothing_even_if_it_is_saved(forecaster, restart):
    stream, records = forecaster.stream(BARS[:500]), as_live(BARS[500:505], "trades")
    records.insert(3, trade(records[2].ts_recv + 10**16, BARS.contract[0], BARS.close[500]))
    decisions = []
    for record in records:
        stream = restart(forecaster, stream)
        decisions.append(stream.push(record))
    decisions = list(filter(None, decisions))
    assert len(decisions) == 4
    assert_as_predicted(decisions, forecaster, BARS[:504])


def test_a_bar_from_far_ahead_is_refused_unless_the_pause_is_real(forecaster):
    paused = dataclasses.replace(BARS, time=BARS.time + LATER * np.timedelta64(30, "D"))
    stream = forecaster.stream(BARS[:502])
    with pytest.raises(LiquidJaxError, match="30 days after"):
        stream.update(*bar(paused, 502))
    assert_as_predicted([stream.update(*bar(paused, 502), settle="keep")], forecaster, paused[:503])


def test_uneven_bars_are_taken_however_soon_they_come(forecaster, restart):
    seconds = np.random.default_rng(0).lognormal(4, 0.9, len(BARS)).round().cumsum()
    uneven = dataclasses.replace(BARS, time=BARS.time[0] + seconds.astype("m8[s]"))
    stream = restart(forecaster, forecaster.stream(uneven[:500]))
    assert_as_predicted(
        [stream.update(*bar(uneven, row)) for row in ROWS[500:]], forecaster, uneven
    )


def in_new_york(last):
    """Minute bars whose 501st starts at `last` in UTC, and the times that its clocks showed."""
    times = np.datetime64(last, "ns") + (ROWS - 500) * MINUTE
    bars = dataclasses.replace(BARS, time=times, options={"timezone": "America/New_York"})
    return bars, pd.DatetimeIndex(times, tz="UTC").tz_convert("America/New_York")


@pytest.mark.parametrize(
    "written",
    [
        lambda time: time.tz_localize(None),
        lambda time: time.strftime("%Y-%m-%d %H:%M"),
        lambda time: time.tz_localize(None).to_pydatetime(),
        lambda time: time.tz_convert("Asia/Tokyo").isoformat(),
        lambda time: time.to_datetime64(),
        lambda time: time.value,
    ],
)
def test_times_are_read_in_the_historys_zone_through_its_repeated_hour(
    forecaster, restart, written
):
    bars, local = in_new_york("2024-11-03T05:30")
    stream = restart(forecaster, forecaster.stream(bars[:500]))
    found = [stream.update(written(local[row]), *bar(bars, row)[1:]) for row in ROWS[500:]]
    assert_as_predicted(found, forecaster, bars)


def test_a_time_that_is_meant_the_other_way_or_never_was_is_refused(forecaster):
    bars, local = in_new_york("2024-03-10T06:30")
    stream = forecaster.stream(bars[:500])
    for time, cause in (
        (pd.Timestamp(bars.time[500]), "tz='UTC'"),
        (local[500].tz_localize(None).to_datetime64(), "tz='America/New_York'"),
        ("2024-03-10 02:30", "skipped by a clock change"),
    ):
        with pytest.raises(LiquidJaxError, match=cause):
            stream.update(time, *bar(bars, 500)[1:])
    list(map(stream.push, as_live(bars[500:501], "trades")))
    assert stream.flush("2024-03-10 01:30:59") is None
    assert_as_predicted([stream.flush("2024-03-10 01:31")], forecaster, bars[:501])


@pytest.fixture(scope="module")
def beside():
    """A forecaster that reads another market, and a way to give bars such a market."""
    model = load_model(FIXTURES / "format-3/rules")
    extra = dict.fromkeys(model.inputs.columns, np.zeros(len(BARS)))
    return Forecaster(model), lambda other: dataclasses.replace(BARS, extra=extra, also=[other])


def given(other):
    return {"extra": {"wave": 0}, "also": [other]}


def test_the_wrong_other_market_is_refused(beside):
    forecaster, having = beside
    wrong = dataclasses.replace(BARS, symbol="QQQ")
    stream = forecaster.stream(having(BARS)[:500])
    for use in (
        lambda: forecaster.predict(having(wrong)),
        lambda: forecaster.stream(having(wrong)),
        lambda: stream.update(*bar(BARS, 500), **given(wrong)),
    ):
        with pytest.raises(LiquidJaxError, match="was given 'QQQ'"):
            use()


def test_another_markets_split_is_refused_until_it_is_settled(beside):
    (forecaster, having), (raw, adjusted) = beside, split(BARS, 4)
    stream = forecaster.stream(having(raw)[:502])
    with pytest.raises(LiquidJaxError, match=r"The bar of 'SIM'.*split"):
        stream.update(*bar(BARS, 502), **given(raw))
    found = [stream.update(*bar(BARS, 502), **given(raw), settle="adjust")]
    found.append(stream.update(*bar(BARS, 503), **given(raw)))
    assert_as_predicted(found, forecaster, having(adjusted)[:504])


@pytest.mark.parametrize("schema", ["trades", "ohlcv-1m"])
@pytest.mark.parametrize("is_shut", [False, True])
def test_a_stalled_market_is_refused_until_its_bars_come_or_it_is_said_to_be_shut(
    beside, restart, schema, is_shut
):
    forecaster, having = beside
    stream, decisions, refused = forecaster.stream(having(BARS[:500])[:500]), [], []
    inputs = given(BARS[:0])
    for record in as_live(BARS[500:580], schema):
        try:
            decisions.append(stream.push(record, **inputs))
        except LiquidJaxError as error:
            refused.append((stream.time, "'SIM' has had no bar since" in str(error)))
            inputs = inputs if is_shut else given(BARS)
            decisions.append(stream.push(record, **inputs, settle="keep" if is_shut else None))
            stream = restart(forecaster, stream)
    decisions = list(filter(None, [*decisions, stream.flush(BARS.time[580], **inputs)]))
    assert (refused, len(decisions)) == ([(BARS.time[559], True)], 80)
    if is_shut:  # A later bar shows `predict` that it was.
        assert_as_predicted(decisions, forecaster, having(BARS[(ROWS < 500) | (ROWS > 590)])[:580])
