"""Follows Databento's live feed, and prints each bar's time, forecast and position.

    export DATABENTO_API_KEY=...
    python experiments/live.py --run runs/nq --history bars.dbn.zst --symbol NQ.v.0

The first start warms up on the history. The stream is saved after each bar, so a later start goes
on from there, and has the feed replay what it missed. The lines of replayed bars are old news:
trade only on the latest.

This follows the source of databento 0.88, and is tested with that client against a mock gateway.
It has not met the real service.
"""

import contextlib
import queue
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from time import time_ns

import databento
import databento_dbn as dbn
import pandas as pd
from absl import app, flags

import liquidjax
from liquidjax import DataError, RunError, Stream
from liquidjax.cli import as_script

_RUN = flags.DEFINE_string("run", None, "A finished run's folder.", required=True)
_ADAPTER = flags.DEFINE_string("adapter", None, "An adapter from `liquidjax adapt`, to apply.")
_HISTORY = flags.DEFINE_string("history", None, "Recent bars, for the first start.")
_INTERVAL = flags.DEFINE_string("interval", None, "The run's --interval, if it had one.")
_STATE = flags.DEFINE_string("state", "stream.npz", "Where the stream is saved.")
_SYMBOL = flags.DEFINE_string("symbol", None, "Such as NQ.v.0, NQ.FUT or SPY.", required=True)
_STYPE = flags.DEFINE_enum("stype_in", "continuous", ["continuous", "raw_symbol"], "Its kind.")
_DATASET = flags.DEFINE_string("dataset", "GLBX.MDP3", "Databento's dataset.")
_SCHEMA = flags.DEFINE_string("schema", "ohlcv-1m", "The model's bars, finer ones, or trades.")
_SPLITS = flags.DEFINE_enum("splits", None, ["adjust", "keep"], "Settles any in the history.")
_SETTLE = flags.DEFINE_enum(
    "settle", None, ["adjust", "keep"], "For the first jump that is refused."
)
_GATEWAY = flags.DEFINE_string("gateway", None, "Default: Databento's own for the dataset.")
_PORT = flags.DEFINE_integer("port", 13000, "The gateway's.")

_DAY = pd.Timedelta(days=1).value  # The most that the feed replays. At a weekend, it has less.
_MARGIN = pd.Timedelta(minutes=1).value  # A replay goes by `ts_event`, and a bar by `ts_recv`.
_ALL_THERE_IS = 0


class SubscriptionError(RunError):
    """The gateway has refused a subscription, as it does if it cannot replay so far back."""


def live_symbol(symbol: str) -> str:
    """A stream on ES.FUT follows the most traded contract, which the feed calls ES.v.0."""
    return re.sub(r"\.FUT$", ".v.0", symbol)


def session(start: int) -> Iterator[databento.DBNRecord]:
    """The records of one connection, which only an error ends.

    The client's own reconnection does not replay, and its own iterator drops any records that come
    just as it starts, such as the mapping.
    """
    client = databento.Live(gateway=_GATEWAY.value, port=_PORT.value)
    records = queue.SimpleQueue[databento.DBNRecord]()
    client.add_callback(records.put)
    try:
        symbol = live_symbol(_SYMBOL.value)
        client.subscribe(_DATASET.value, _SCHEMA.value, symbol, _STYPE.value, start)
        with contextlib.suppress(ValueError):  # The gateway has hung up, and its records say why.
            client.start()
        while client.is_connected() or not records.empty():
            with contextlib.suppress(queue.Empty):
                yield checked(records.get(timeout=0.1))
        client.block_for_close()  # Raises whatever ended the session.
    except databento.BentoError as error:
        raise RunError(f"The feed has failed: {error}") from error
    finally:
        if client.is_connected():
            client.terminate()
    raise RunError("The feed has closed the connection. Start again, to replay what was missed.")


def checked(record: databento.DBNRecord) -> databento.DBNRecord:
    """After some errors, such as an unknown symbol, the gateway would keep us waiting."""
    if not isinstance(record, dbn.ErrorMsg):
        return record
    about_start = dbn.ErrorCode.INVALID_SUBSCRIPTION, dbn.ErrorCode.REPLAY_DATA_AGED_OUT
    kind = SubscriptionError if record.code in about_start else RunError
    raise kind(f"The feed reports an error: {record.err!r}")


def records_from(start: int) -> Iterator[databento.DBNRecord]:
    """A session from a little before `start`, or else from as early as the feed can."""
    if time_ns() - start < _DAY:
        with contextlib.suppress(SubscriptionError):
            yield from session(start - _MARGIN)
    print(
        f"The feed cannot replay as far back as {pd.Timestamp(start, tz='UTC')}. Unless the market"
        f" was shut, bars are missing: remove {_STATE.value}, and start from newer history.",
        file=sys.stderr,
    )
    yield from session(_ALL_THERE_IS)


class Follower:
    """Gives a stream the feed, and prints and saves after each bar."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._settle = stream, _SETTLE.value

    def run(self) -> None:
        """A subscription never moves to a new contract, so each day in UTC has its own."""
        start = self._stream.next_time.item()
        while True:
            midnight = (time_ns() // _DAY + 1) * _DAY
            with contextlib.closing(records_from(start)) as records:
                for record in records:
                    is_next_day = min(record.ts_index, time_ns()) >= midnight
                    if is_next_day and _STYPE.value == "continuous":
                        break
                    is_priced = isinstance(record, dbn.TradeMsg | dbn.OHLCVMsg)
                    if record.ts_index >= start or not is_priced:  # The replay begins earlier.
                        self._report(self._push(record))
            self._report(self._stream.flush(midnight))
            start = midnight

    def _push(self, record: databento.DBNRecord) -> tuple[float, float] | None:
        try:
            return self._stream.push(record)
        except DataError as error:
            if self._settle is None:
                raise DataError(f"{error} This script takes `settle` as --settle.") from error
        settle, self._settle = self._settle, None
        return self._stream.push(record, settle=settle)

    def _report(self, decision: tuple[float, float] | None) -> None:
        if decision is not None:
            time = pd.Timestamp(self._stream.time, tz="UTC").isoformat()
            print(time, *decision, sep=",", flush=True)
            self._stream.save(_STATE.value)


def read_history(path: str, symbol: str) -> liquidjax.market.Bars:
    """For a feed of ES.v.0 it may hold the contracts of ES.FUT, and the other way round."""
    continuous = live_symbol(symbol)
    options = {"interval": _INTERVAL.value, "splits": _SPLITS.value}
    try:
        return liquidjax.market.read_bars(path, continuous, **options)
    except DataError as error:
        if not (continuous.endswith(".v.0") and "no symbol" in str(error)):
            raise
    product = continuous.removesuffix("v.0") + "FUT"
    return liquidjax.market.read_bars(path, product, **options)


def main(_: list[str]) -> None:
    forecaster = liquidjax.load(_RUN.value, _ADAPTER.value)
    if Path(_STATE.value).expanduser().exists():
        stream = forecaster.resume(_STATE.value)
    elif _HISTORY.value is None:
        raise app.UsageError(f"There is no {_STATE.value} to go on from, so give --history.")
    else:
        bars = read_history(_HISTORY.value, _SYMBOL.value)
        stream = forecaster.stream(bars[:-1] if bars.may_end_unfinished else bars)
    Follower(stream).run()


if __name__ == "__main__":
    with as_script():
        app.run(main)
