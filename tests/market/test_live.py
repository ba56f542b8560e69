"""Records gathered as they come must make the bars that reading a file of them does."""

import dataclasses
import warnings

import databento_dbn as dbn
import numpy as np
import pytest
import zstandard

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.bars import COLUMNS
from liquidjax.market.io.naming import number_for
from liquidjax.market.live import Gatherer, Subscription
from liquidjax.market.times import to_interval
from tests.market.io.records import header, mapping, nanoseconds, ohlcv, trade

pytestmark = pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning")

SECOND, NOON = 10**9, nanoseconds("2024-01-02T12:00")


def history(symbol="ES.v.0", contract=1, interval="1m"):
    interval = to_interval(interval)
    return market.Bars([NOON - int(interval)], *[[100]] * 5, [contract], interval, symbol)


def gather(recent, records):
    """Each bar's time, prices and volume, and whether it rolls."""
    subscription = Subscription.of(recent, recent.symbol)
    gatherer, found = Gatherer(subscription, subscription.instrument), []
    for record in records:
        for bar in gatherer.push(record, recent):
            found.append(bar)
            recent = dataclasses.replace(recent, time=[bar.time])
    found += gatherer.flush(2**62, recent)
    return [(*bar[:-1], bar.contract is not None) for bar in found]


def rows(bars):
    columns = [*(getattr(bars, name) for name in COLUMNS[:-1]), bars.is_roll]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def read(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return market.read_bars(*arguments, **options)


def at(second, price, size=1, id_=1, **options):
    return trade(NOON + second * SECOND, id_, price, size, **options)


def minute(index, price, volume=1, id_=1, **options):
    return ohlcv(NOON + 60 * index * SECOND, id_, [price] * 4, volume, **options)


def again(record):
    """An equal record, as a feed would decode it a second time."""
    return dbn.DBNDecoder(has_metadata=False, input_version=3).write_and_decode(bytes(record))[0]


def closes(recent, records):
    return [(bar[4], bar[-1]) for bar in gather(recent, records)]


@pytest.mark.parametrize(
    ("schema", "interval"), [("trades", "5m"), ("ohlcv-1s", "5m"), ("ohlcv-1m", "1h")]
)
def test_four_real_symbols_in_one_feed_give_the_bars_of_their_file(data, schema, interval):
    path = data / f"dbn/livestock/continuous.{schema}.dbn"
    content = path.read_bytes()
    if content[:3] != b"DBN":
        content = zstandard.ZstdDecompressor().stream_reader(content).read()
    metadata, *records = dbn.DBNDecoder().write_and_decode(content)
    for symbol, spans in metadata.mappings.items():
        for span in spans:
            start = nanoseconds(span["start_date"])
            records.insert(0, mapping(symbol, span["symbol"], start))
    records.sort(key=lambda record: record.ts_index)
    bars = read(path, "HE.v.0", interval=interval)
    assert bars.is_roll.sum() == 1
    assert gather(bars[:1], records) == rows(bars)[1:]


@pytest.mark.parametrize("schema", ["trades", "ohlcv-1m"])
def test_random_feeds_with_replays_give_the_bars_of_their_recording(tmp_path, schema):
    """They have several publishers, blocks, equal trades, and a roll within a bar."""
    rng, records, id_ = np.random.default_rng(0), [mapping("ES.v.0", 1)], 1
    for step in np.flatnonzero(rng.random(400) < 0.6):
        if step > 202 and id_ == 1:
            records.append(mapping("ES.v.0", id_ := 2, sent=5))
        for publisher in [1, 2, 84][: 2 + (step % 7 == 3)]:
            price, size = 100 + rng.integers(20) / 4, 3 * rng.integers(1, 99) + publisher % 3
            if schema == "trades":
                made = at(20 * step, price, size, id_, publisher=publisher)
                records += [again(made) for _ in range(rng.integers(1, 3))]
            else:
                records.append(minute(step, price, size, id_, publisher=publisher))
    path = tmp_path / "recording.dbn"
    path.write_bytes(header(schema=None, stype_in=None) + b"".join(map(bytes, records)))
    bars = read(path, "ES.v.0", interval="5m")
    assert bars.is_roll.sum() == 1

    noisy = []
    for index, record in enumerate(records):
        noisy.append(record)
        if index > 30 and rng.random() < 0.1:
            noisy += map(again, records[index - rng.integers(8, 30) : index + 1])
    for feed in (records, noisy):
        assert gather(bars[:1], feed) == rows(bars)[1:]


def test_a_late_record_counts_only_while_its_bar_is_open():
    feed = [at(5, 101), at(2, 99, 3), at(61, 102), at(30, 150), at(-1, 150)]
    first, second = gather(history(), feed)
    assert (first[1:6], second[1:6]) == ((99, 101, 99, 101, 4), (102, 102, 102, 102, 1))


def test_an_equal_trade_counts_unless_it_is_the_same_object_or_opens_a_session():
    same, session = at(1, 100), mapping("ES.v.0", 1)
    for feed, volume in (([same, at(1, 100)], 2), ([same, same], 1), ([same, session, same], 1)):
        assert gather(history(), feed)[0][5] == volume


def test_a_second_schema_does_not_count_again_and_the_models_own_bars_win():
    second = ohlcv(NOON + SECOND, 1, [100] * 4, 5, rtype=32)
    assert gather(history(), [at(1, 100, 5), second])[0][5] == 5
    assert closes(history(), [at(1, 100, 5), second, minute(0, 101)]) == [(101, False)]


def test_mappings_choose_the_instrument_and_tell_of_a_roll():
    feed = [
        *(mapping("ES.v.0", 1, 10), mapping("ES.c.0", 1, 10), mapping("NQ.v.0", 2, 10)),
        *(minute(0, 500, id_=2), minute(0, 101)),
        *(mapping("ES.v.0", 3, 20), minute(1, 600), minute(1, 102, id_=3)),
        *(mapping("ES.v.0", 1, 10), minute(2, 700), minute(2, 103, id_=3)),  # It is a repeat.
        *(mapping("ES.v.0", 1, 30), minute(3, 104)),
    ]
    expected = [(101, False), (102, True), (103, False), (104, True)]
    assert closes(history(), feed) == closes(history("ES.FUT"), feed) == expected
    assert closes(history(contract=0), feed) == expected


def test_a_table_that_names_its_contracts_rolls_only_if_the_feed_names_another():
    for name, is_roll in (("ESH4", False), ("ESM4", True)):
        feed = [mapping("ES.v.0", 5, name=name), minute(0, 101, id_=5)]
        assert closes(history("ES.FUT", number_for("ESH4")), feed) == [(101, is_roll)]


def test_a_feed_of_another_symbol_is_not_followed_or_passed_over_in_silence():
    feed = [mapping("ES.c.0", 1), minute(0, 101), mapping("ES.c.0", 2), minute(1, 102, id_=2)]
    with pytest.warns(LiquidJaxWarning, match="No symbol mapping has named ES.v.0") as caught:
        assert closes(history(), feed) == [(101, False)]
    early, late = (str(warning.message) for warning in caught)
    assert "would miss a roll" in early
    assert "instrument 2" in late


def test_a_shares_new_id_is_no_roll_and_its_old_one_may_be_anothers():
    feed = [mapping("SPY", 7, name="SPY"), minute(0, 101, id_=7), mapping("QQQ", 7, name="QQQ")]
    feed += [mapping("SPY", 8, name="SPY"), minute(1, 500, id_=7), minute(1, 102, id_=8)]
    assert closes(history("SPY"), feed) == [(101, False), (102, False)]
    with pytest.warns(LiquidJaxWarning, match="No symbol mapping has named SPY"):
        assert closes(history("SPY"), [*feed[:3], feed[4]]) == [(101, False)]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (at(9, 101, id_=2), "No symbol mapping has named ES.v.0"),
        (minute(0, 101, rtype=34), "cannot make 1-minute bars"),
        (at(9, -1), "not positive"),
        (at(9, 1e7), "other units"),
        (dbn.OHLCVMsg(32, 1, 1, NOON, *[dbn.UNDEF_PRICE] * 4, 1), "undefined price"),
        (trade(dbn.UNDEF_TIMESTAMP, 1, 100), "no time"),
    ],
)
def test_an_unusable_record_is_passed_over_with_one_warning(record, cause):
    feed = [at(1, 100), record, dbn.SystemMsg(NOON, "Heartbeat"), again(record)]
    with pytest.warns(LiquidJaxWarning, match=cause) as caught:
        assert gather(history(), feed) == [(NOON, 100, 100, 100, 100, 1, False)]
    assert len(caught) == 1


def test_what_is_no_record_is_refused():
    with pytest.raises(LiquidJaxError, match="got tuple"):
        gather(history(), [(NOON, 100)])


def ended(second, schema="ohlcv-1m"):
    text, code = f"End of interval for {schema}", dbn.SystemCode.END_OF_INTERVAL
    return dbn.SystemMsg(NOON + second * SECOND, text, code)


def answers(records):
    """By the place of the record that completes it, each bar's close and volume."""
    recent = history()
    gatherer, found = Gatherer(Subscription.of(recent, recent.symbol), 1), {}
    for place, record in enumerate(records):
        for bar in gatherer.push(record, recent):
            found[place] = bar.close, bar.volume
            recent = dataclasses.replace(recent, time=[bar.time])
    return found


def test_the_end_of_an_interval_completes_a_bar_with_every_publishers_volume():
    feed = [dbn.SystemMsg(NOON, "Subscribed", dbn.SystemCode.SUBSCRIPTION_ACK)]
    for index in (0, 1, 900):
        feed += [minute(index, 101, 2), minute(index, 102, 5, publisher=2), ended(60 * index + 60)]
    assert answers(feed) == {3: (102, 7), 6: (102, 7), 9: (102, 7)}


def test_only_its_own_schemas_end_of_interval_completes_a_bar_with_a_quiet_last_second():
    feed = [ohlcv(NOON, 1, [101] * 4, 5, rtype=32), ended(1, "ohlcv-1s")]
    feed += [ended(60, "bbo-1s"), ended(60, "ohlcv-1m"), ended(60, "ohlcv-1s")]
    assert answers(feed) == {4: (101, 5)}


def test_an_error_that_leaves_the_session_open_is_refused_if_it_costs_our_records():
    def error(text, code):
        return [dbn.ErrorMsg(NOON, text, code=getattr(dbn.ErrorCode, code))]

    assert not gather(history(), error("Failed to resolve: MES.v.0", "SYMBOL_RESOLUTION_FAILED"))
    with pytest.raises(LiquidJaxError, match="does not know this series"):
        gather(history(), error("Failed to resolve: ES.v.0", "SYMBOL_RESOLUTION_FAILED"))
    with pytest.raises(LiquidJaxError, match="skipped records"):
        gather(history(), error("Skipped", "SKIPPED_RECORDS_AFTER_SLOW_READING"))


TRADES = [at(20 * step, 100 + step / 4, step + 1) for step in range(12)]


@pytest.mark.parametrize("price", [1000, 10, 5000])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("place", [1, 3])
def test_bad_ticks_are_left_out_as_they_are_from_a_file(tmp_path, price, count, place):
    ticks = [at(20 * place - 1 - tick, price) for tick in reversed(range(count))]
    feed = [mapping("ES.v.0", 1), at(-1, 100), *TRADES[:place], *ticks, *TRADES[place:]]
    path = tmp_path / "recording.dbn"
    path.write_bytes(header(schema=None, stype_in=None) + b"".join(map(bytes, feed)))
    with pytest.warns(LiquidJaxWarning, match="bad ticks"):
        assert gather(history(), feed) == rows(read(path))[1:] == gather(history(), TRADES)


def test_a_price_that_stays_far_off_is_no_bad_tick_and_none_of_it_is_lost():
    feed = [at(0, 100), *(at(second, 9) for second in (1, 2, 61, 62))]
    with pytest.warns(LiquidJaxWarning), pytest.raises(LiquidJaxError, match="like a split"):
        gather(history(), feed)
    with pytest.warns(LiquidJaxWarning, match="bad ticks"):
        found = gather(dataclasses.replace(history(), options={"splits": "keep"}), feed)
    assert [bar[1:6] for bar in found] == [(100, 100, 9, 9, 3), (9, 9, 9, 9, 2)]


@pytest.mark.parametrize("seconds", [600, 86_400, 10**9])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_a_future_dated_trade_changes_no_bar(seconds, place):
    feed = [*TRADES[:place], at(seconds, 107), *TRADES[place:]]
    with pytest.warns(LiquidJaxWarning, match="dated ahead"):
        assert gather(history(), feed) == gather(history(), TRADES)


def test_a_trade_dated_a_day_ahead_changes_no_bar_though_there_has_been_a_weekend():
    times = [NOON - 3 * 86_400 * SECOND, NOON - 60 * SECOND]
    recent = market.Bars(times, *[[100] * 2] * 5, [1, 1], to_interval("1m"), "ES.v.0")
    gatherer = Gatherer(Subscription.of(recent, recent.symbol), 1)
    with pytest.warns(LiquidJaxWarning, match="dated ahead"):
        found = [gatherer.push(each, recent) for each in (TRADES[0], at(86_400, 107), *TRADES[1:4])]
    assert [[bar.volume for bar in bars] for bars in found] == [[], [], [], [], [1 + 2 + 3]]


def test_trades_go_on_after_a_burst_of_future_dated_ones():
    feed = [*TRADES[:3], *(at(10**6 + second, 107) for second in range(5)), *TRADES[3:]]
    with pytest.warns(LiquidJaxWarning, match="dated ahead"):
        assert gather(history(), feed) == gather(history(), TRADES)


def test_a_future_dated_bar_is_left_out():
    with pytest.warns(LiquidJaxWarning, match="dated ahead"):
        assert answers([minute(10**5, 107), minute(0, 101)]) == {1: (101, 1)}
    with pytest.warns(LiquidJaxWarning, match="dated ahead"):
        found = answers([ended(0), minute(30, 107), minute(0, 101), ended(60)])
    assert found == {3: (101, 1)}


def test_a_real_pause_loses_no_trade():
    feed = [at(0, 100), at(10**6, 101, 2), at(2 * 10**6, 102, 3), at(3 * 10**6, 103, 4)]
    assert [bar[4:6] for bar in gather(history(), feed)] == [(100, 1), (101, 2), (102, 3), (103, 4)]
