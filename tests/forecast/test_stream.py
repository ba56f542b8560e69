"""Records in, forecasts out, with restarts between."""

import dataclasses
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest

import liquidjax
from liquidjax import Forecaster, LiquidJaxError, market
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.market.bars import COLUMNS, PRICES
from tests.compiling import compilations
from tests.market.io.records import as_live

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(trained or selected|trained on|A history of|warm its)"
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
BARS = market.read_bars(FIXTURES / "format-1/bars.dbn.zst")
IS_NEW = np.arange(len(BARS)) >= 420
ROLLED = dataclasses.replace(
    BARS,
    **{name: (getattr(BARS, name) * (1 + 0.02 * IS_NEW)).round(6) for name in PRICES},
    contract=7 + IS_NEW,
    symbol="ES.v.0",
)[np.arange(len(BARS)) % 17 != 11]


@pytest.fixture(scope="module")
def model():
    stored = load_model(FIXTURES / "format-2/folds")
    target = dataclasses.replace(stored.target, horizon=3)
    return dataclasses.replace(
        stored, target=target, thresholds=stored.thresholds._make([2.0, 5.0])
    )


def follow(stream, records):
    said = [(stream.push(record), stream.time) for record in records]
    return {time: decision for decision, time in said if decision}


def assert_as_predicted(decisions, forecaster, bars):
    table = forecaster.predict(bars)[["forecast", "position"]].to_numpy()
    expected = table[bars.time.searchsorted(list(decisions)) - 200]
    np.testing.assert_allclose(list(decisions.values()), expected, atol=1e-5)


@pytest.mark.parametrize("schema", ["ohlcv-1m", "ohlcv-1s", "trades"])
def test_a_stream_that_is_stopped_and_one_that_is_not_both_equal_predict(model, tmp_path, schema):
    forecaster, history, records = Forecaster(model), ROLLED[:360], as_live(ROLLED[360:440], schema)
    unbroken = follow(stream := forecaster.stream(history), records)
    if schema == "trades":
        assert stream.flush(ROLLED.time[439] + np.timedelta64(59, "s")) is None
        assert stream.flush(ROLLED.time[439] + ROLLED.interval)
    assert (stream.time, stream.next_time) == (ROLLED.time[439], ROLLED.time[439] + BARS.interval)
    assert len(unbroken) >= 79
    assert len({position for _, position in unbroken.values()}) > 3
    assert_as_predicted(unbroken, forecaster, ROLLED)

    for replayed in (0, 1, 50):
        stream, broken = forecaster.stream(history), {}
        for start in range(0, len(records), 43):
            broken |= follow(stream, records[max(0, start - replayed) : start + 43])
            stream.save(tmp_path / "state")
            stream = forecaster.resume(tmp_path / "state")
        assert broken == unbroken


def test_one_record_can_complete_two_bars_and_update_can_stand_in_for_records(model):
    forecaster, records = Forecaster(model), as_live(ROLLED[360:364], "ohlcv-1s")
    bars = ROLLED[:364]
    flat = {
        name: np.where(np.arange(364) == 361, bars.close, getattr(bars, name)) for name in PRICES
    }
    bars = dataclasses.replace(bars, **flat, volume=bars.volume * (np.arange(364) != 361))
    stream = forecaster.stream(bars[:360])
    decisions = follow(stream, [*records[:5], *records[8:10]])
    stream.update(*(getattr(bars, name)[362] for name in COLUMNS))
    decisions |= follow(stream, records[10:]) | {bars.time[363]: stream.flush("2030-01-01")}
    assert list(decisions) == [bars.time[361], bars.time[363]]
    assert_as_predicted(decisions, forecaster, bars)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_stream_compiles_nothing_once_it_is_created(model, tmp_path, is_resumed):
    Forecaster(model).stream(ROLLED[:360]).save(path := tmp_path / "state")
    forecaster = Forecaster(dataclasses.replace(model))  # A copy has yet to compile its step.
    with compilations() as at_first:
        stream = forecaster.resume(path) if is_resumed else forecaster.stream(ROLLED[:360])
    with compilations() as later:
        for row in range(360, 380):
            stream.update(*(getattr(ROLLED, name)[row] for name in COLUMNS))
        follow(stream, as_live(ROLLED[380:440], "trades"))  # These have gaps and a roll.
        stream.flush("2030-01-01")
        stream.save(path)
    assert stream.time == ROLLED.time[439]
    assert at_first
    assert not later


def test_a_stored_stream_goes_on_from_the_middle_of_a_bar():
    """It was saved after `BARS[:500]` and the first 7 of these records."""
    forecaster = liquidjax.load(FIXTURES / "format-2/folds")
    stream = forecaster.resume(FIXTURES / "stream-1/stream.npz")
    decisions = follow(stream, as_live(BARS[500:520], "trades")[7:])
    assert list(decisions) == list(BARS.time[501:519])
    assert_as_predicted(decisions, forecaster, BARS)


def test_a_stream_of_format_1_with_another_market_goes_on():
    """It was saved after `BARS[:500]`, with zeros as its column and `BARS[:400]` beside it."""
    forecaster = liquidjax.load(FIXTURES / "format-3/rules")
    stream = forecaster.resume(FIXTURES / "stream-1/beside.npz")
    bars = dataclasses.replace(BARS, extra={"wave": np.zeros(600)}, also=[BARS[np.r_[:400, 599]]])
    bar = [getattr(BARS, name)[500] for name in COLUMNS]
    decision = stream.update(*bar, extra={"wave": 0}, also=[BARS[:0]])
    assert_as_predicted({BARS.time[500]: decision}, forecaster, bars[:501])


def test_another_models_state_is_refused(model, tmp_path):
    Forecaster(model).stream(BARS[:200]).save(path := tmp_path / "state")
    weights = model.params
    readout = weights["readout"] | {"bias": weights["readout"]["bias"] + 1e-3}
    for other, cause in (
        (model.with_params(weights | {"readout": readout}), "weights"),
        (dataclasses.replace(model, networks=model.networks[:1]), "weights"),
        (
            dataclasses.replace(model, target=dataclasses.replace(model.target, horizon=1)),
            "horizon",
        ),
    ):
        with pytest.raises(LiquidJaxError, match=f"another model.*{cause}"):
            Forecaster(other).resume(path)


def test_a_damaged_newer_foreign_or_missing_file_is_refused(model, tmp_path):
    forecaster, path = Forecaster(model), tmp_path / "state"
    with pytest.raises(LiquidJaxError, match="no saved stream"):
        forecaster.resume(path)
    (stream := forecaster.stream(BARS[:200])).save(path)
    whole, arrays = path.read_bytes(), dict(np.load(io.BytesIO(path.read_bytes())))
    newer = json.dumps(json.loads(arrays["liquidjax_stream"].item()) | {"format": 99})
    np.savez(later := io.BytesIO(), **arrays | {"liquidjax_stream": newer})
    place = whole.index(BARS.close[100].tobytes())
    for content, cause in (
        (whole[: len(whole) // 2], "damaged"),
        (whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :], "damaged"),
        (later.getvalue(), "format 99"),
        (b"time,close\n", "not a stream"),
    ):
        path.write_bytes(content)
        with pytest.raises(LiquidJaxError, match=cause):
            forecaster.resume(path)
    with pytest.raises(LiquidJaxError, match="would be lost"):
        stream.save(path)
    assert path.read_bytes() == b"time,close\n"


def test_a_save_that_fails_leaves_the_last_one(model, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    (stream := Forecaster(model).stream(ROLLED[:200])).save(path := tmp_path / "state")
    follow(stream, as_live(ROLLED[200:203]))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(LiquidJaxError, match="No space"):
        stream.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert Forecaster(model).resume(path).time == ROLLED.time[199] < stream.time
