"""The live example, with Databento's own client and a mock of its gateway on this machine."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import runpy
import socket
import time
from pathlib import Path

import databento
import databento_dbn as dbn
import numpy as np
import pandas as pd
import pytest
from absl import flags

import liquidjax
from liquidjax import LiquidJaxError, market
from liquidjax.market.bars import COLUMNS, PRICES
from tests.market.io.records import as_live, header, mapping, nanoseconds

pytestmark = pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning")

ROOT = Path(__file__).parents[2]
RUN = ROOT / "tests/fixtures/format-2/folds"
MINUTE, MIDNIGHT = 60 * 10**9, nanoseconds("2024-01-03")
WAIT = object()  # After it, the gateway keeps the connection open.
BARS = market.read_bars(RUN.parents[1] / "format-1/bars.dbn.zst")
TIMES = BARS.time - BARS.time[590] + np.datetime64(MIDNIGHT, "ns")
BARS = dataclasses.replace(BARS, time=TIMES, contract=np.full(600, 7), symbol="ES.v.0")


@pytest.fixture
def script():
    """Runs a script in this process, with flags of its own."""

    def run(name, clock=None, **values):
        own = flags.FlagValues()
        with pytest.MonkeyPatch.context() as patch:
            for kind in ("DEFINE_string", "DEFINE_enum", "DEFINE_integer"):
                patch.setattr(flags, kind, functools.partial(getattr(flags, kind), flag_values=own))
            main = runpy.run_path(str(ROOT / "experiments" / name))["main"]
        main.__globals__["time_ns"] = clock
        main(own([name, *(f"--{flag}={value}" for flag, value in values.items())]))

    return run


def serve(listener, answer):
    """One session. It sends what `answer` makes of the request, and hangs up unless that waits."""
    connection, _ = listener.accept()
    connection.settimeout(60)
    with connection, connection.makefile() as lines:
        connection.sendall(b"lsg_version=0.0.0\ncram=challenge\n")
        assert lines.readline().startswith("auth=")
        connection.sendall(b"success=1|session_id=1\n")
        request = dict(field.split("=") for field in lines.readline().strip().split("|"))
        assert lines.readline().startswith("start_session")
        records = answer(request)
        content = b"".join(bytes(record) for record in records if record is not WAIT)
        connection.sendall(header(schema=None, stype_in=None) + content)
        if records[-1] is WAIT:
            with contextlib.suppress(ConnectionResetError):
                lines.read()
    return request


def replay(bars, unsent=0, more=()):
    """Databento filters by `ts_event`, which for a trade is a little before its `ts_recv`."""

    def answer(request):
        first, *records = as_live(bars, request["schema"])
        for record in records:
            record.ts_event -= 1000 * isinstance(record, dbn.TradeMsg)
        records = [record for record in records if record.ts_event >= int(request["start"])]
        return [first, *records[: len(records) - unsent], *more]

    return answer


def error(code, text):
    return dbn.ErrorMsg(0, text, code=getattr(dbn.ErrorCode, code))


@pytest.fixture
def follow(script, tmp_path, monkeypatch):
    """Runs the script until it fails with `cause`, and gives each session's request."""
    monkeypatch.setenv("DATABENTO_API_KEY", "db-" + "0" * 29)
    market.write_dbn(BARS[:560], history := tmp_path / "history.dbn")
    start = databento.Live.start

    def start_and_fall_behind(client):
        start(client)
        time.sleep(0.05)  # The gateway sends everything before the script goes on.

    monkeypatch.setattr(databento.Live, "start", start_and_fall_behind)

    def run(*answers, cause="closed the connection", clock=lambda: MIDNIGHT - MINUTE, **more):
        given = {"run": RUN, "state": tmp_path / "state", "symbol": "ES.v.0", "schema": "trades"}
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            concurrent.futures.ThreadPoolExecutor(1) as pool,
        ):
            listener.settimeout(60)
            mock = dict(zip(("gateway", "port"), listener.getsockname(), strict=True))
            sessions = [pool.submit(serve, listener, answer) for answer in answers]
            with pytest.raises(LiquidJaxError, match=cause):
                script("live.py", clock, **mock, **given | {"history": history} | more)
            return [session.result() for session in sessions]

    return run


def assert_printed(out, bars):
    times, *decisions = zip(*(line.split(",") for line in out.splitlines()), strict=True)
    expected = liquidjax.load(RUN).predict(bars, start=bars.time[560])
    assert list(pd.to_datetime(times)) == list(expected["time"])
    np.testing.assert_allclose(
        np.array(decisions, float).T, expected[["forecast", "position"]], atol=1e-5
    )


def test_it_warms_up_follows_and_replays_after_a_lost_connection(follow, capsys):
    for end, first in ((575, 560), (590, 574)):
        [request] = follow(replay(BARS[:end], unsent=2))
        assert (request["symbols"], request["stype_in"]) == ("ES.v.0", "continuous")
        assert 0 <= int(BARS.time[first - 1]) + MINUTE - int(request["start"]) <= MINUTE
    printed = capsys.readouterr()
    assert "cannot replay" not in printed.err
    assert_printed(printed.out, BARS[:589])


@pytest.mark.parametrize("days_ago", [0, 3])
def test_it_asks_for_all_there_is_if_the_feed_cannot_go_back_so_far(follow, capsys, days_ago):
    refusals = [] if days_ago else [lambda _: [error("INVALID_SUBSCRIPTION", "Invalid start time")]]
    now = MIDNIGHT + (1440 * days_ago - 1) * MINUTE
    *_, request = follow(*refusals, replay(BARS[:570]), clock=lambda: now)
    printed = capsys.readouterr()
    assert (request["start"], "cannot replay" in printed.err) == ("0", True)
    assert_printed(printed.out, BARS[:569])


def test_a_symbol_that_the_feed_does_not_know_ends_it(follow):
    follow(lambda _: [error("SYMBOL_RESOLUTION_FAILED", "No EZ.v.0"), WAIT], cause="No EZ.v.0")


def test_it_subscribes_again_at_midnight_and_so_rolls_as_predict_does(follow, capsys):
    now, is_traded = [MIDNIGHT - MINUTE], np.arange(600) != 589

    def old_contract(request):
        now[0] = MIDNIGHT
        return replay(BARS[is_traded], more=[WAIT])(request)

    prices = {name: (1.02 * getattr(BARS, name)).round(6) for name in PRICES}
    new = dataclasses.replace(BARS, contract=np.full(600, 8), **prices)
    follow(old_contract, replay(new), clock=lambda: now[0])
    both = {n: np.r_[getattr(BARS, n)[:590], getattr(new, n)[590:]] for n in (*PRICES, "contract")}
    assert_printed(capsys.readouterr().out, dataclasses.replace(BARS, **both)[is_traded][:-1])


@pytest.mark.parametrize("symbol", ["ES.v.0", "ES.FUT"])
def test_a_history_of_contracts_goes_with_a_continuous_feed(follow, tmp_path, capsys, symbol):
    table = pd.DataFrame({name: getattr(BARS, name)[:560] for name in COLUMNS[:-1]})
    contracts = [table.assign(symbol="ESH0"), table.assign(symbol="ESM0", volume=0)]
    pd.concat(contracts).to_csv(path := tmp_path / "parent.csv", index=False)

    def answer(request):
        return [mapping("ES.v.0", 7, name="ESH0"), *replay(BARS[:570])(request)[1:]]

    [request] = follow(answer, history=path, symbol=symbol)
    assert request["symbols"] == "ES.v.0"
    assert_printed(capsys.readouterr().out, BARS[:569])


def test_a_split_ends_it_until_a_flag_settles_it(follow, capsys):
    shares = np.where(np.arange(600) >= 565, 2, 1)
    prices = {name: getattr(BARS, name) / shares for name in PRICES}
    raw = dataclasses.replace(BARS, volume=BARS.volume * shares, **prices)
    follow(replay(raw[:570]), cause="looks like a split.*--settle")
    follow(replay(raw[:570]), settle="adjust")
    times = [line.split(",")[0] for line in capsys.readouterr().out.splitlines()]
    assert list(pd.to_datetime(times).tz_convert(None)) == list(BARS.time[560:569])


def test_the_benchmark_gives_a_median_and_a_99th_percentile(script, capsys):
    script("benchmarks/stream_latency.py", run=RUN, bars=100)
    title, _, *rows = capsys.readouterr().out.splitlines()
    assert "2 networks" in title
    assert [row.split()[0] for row in rows] == ["update", "push", "save"]
    assert all(0 < float(row.split()[2]) <= float(row.split()[3]) for row in rows)
