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
import sys
from collections.abc import Iterator
from pathlib import Path

import databento
import pandas as pd
from absl import app, flags

import liquidjax
from liquidjax.cli import as_script

_RUN = flags.DEFINE_string("run", None, "A finished run's folder.", required=True)
_ADAPTER = flags.DEFINE_string("adapter", None, "An adapter from `liquidjax adapt`, to apply.")
_HISTORY = flags.DEFINE_string("history", None, "Recent bars, for the first start.")
_INTERVAL = flags.DEFINE_string("interval", None, "The run's --interval, if it had one.")
_STATE = flags.DEFINE_string("state", "stream.npz", "Where the stream is saved.")
_SYMBOL = flags.DEFINE_string("symbol", None, "Such as NQ.v.0 or SPY.", required=True)
_STYPE = flags.DEFINE_enum("stype_in", "continuous", ["continuous", "raw_symbol"], "Its kind.")
_DATASET = flags.DEFINE_string("dataset", "GLBX.MDP3", "Databento's dataset.")
_SCHEMA = flags.DEFINE_string("schema", "ohlcv-1m", "The model's bars, finer ones, or trades.")
_GATEWAY = flags.DEFINE_string("gateway", None, "Default: Databento's own for the dataset.")
_PORT = flags.DEFINE_integer("port", 13000, "The gateway's.")

_LONGEST_REPLAY = pd.Timedelta(hours=24)


def records_of(client: databento.Live) -> Iterator[databento.DBNRecord]:
    """The client's own iterator drops any that come just as it starts, such as the mapping."""
    records = queue.SimpleQueue[databento.DBNRecord]()
    client.add_callback(records.put)
    client.start()
    while client.is_connected() or not records.empty():
        with contextlib.suppress(queue.Empty):
            yield records.get(timeout=0.1)
    client.block_for_close()  # Raises whatever ended the session.


def main(_: list[str]) -> None:
    forecaster = liquidjax.load(_RUN.value, _ADAPTER.value)
    if Path(_STATE.value).expanduser().exists():
        stream = forecaster.resume(_STATE.value)
    elif _HISTORY.value is None:
        raise app.UsageError(f"There is no {_STATE.value} to go on from, so give --history.")
    else:
        bars = liquidjax.market.read_bars(_HISTORY.value, _SYMBOL.value, interval=_INTERVAL.value)
        stream = forecaster.stream(bars[:-1] if bars.may_end_unfinished else bars)

    start = pd.Timestamp(stream.next_time, tz="UTC")
    if pd.Timestamp.now("UTC") - start > _LONGEST_REPLAY:
        print(
            f"The feed cannot replay as far back as {start}. Unless the market was shut, bars are"
            f" missing: remove {_STATE.value}, and start from newer history.",
            file=sys.stderr,
        )
        start = 0  # All that it has.

    # The client's own reconnection does not replay, so a lost connection ends the script instead.
    client = databento.Live(gateway=_GATEWAY.value, port=_PORT.value)
    client.subscribe(_DATASET.value, _SCHEMA.value, _SYMBOL.value, _STYPE.value, start)
    for record in records_of(client):
        if (decision := stream.push(record)) is not None:
            print(pd.Timestamp(stream.time, tz="UTC").isoformat(), *decision, sep=",", flush=True)
            stream.save(_STATE.value)


if __name__ == "__main__":
    with as_script():
        app.run(main)
