"""The live example, with Databento's own client and a mock of its gateway on this machine."""

import concurrent.futures
import dataclasses
import functools
import runpy
import socket
from pathlib import Path

import databento
import numpy as np
import pandas as pd
import pytest
from absl import flags

import liquidjax
from liquidjax import market
from tests.market.io.records import as_live, header

pytestmark = pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning")

ROOT = Path(__file__).parents[2]
RUN = ROOT / "tests/fixtures/format-2/folds"


@pytest.fixture
def script():
    """Runs a script in this process, with flags of its own."""

    def run(name, **values):
        own = flags.FlagValues()
        with pytest.MonkeyPatch.context() as patch:
            for kind in ("DEFINE_string", "DEFINE_enum", "DEFINE_integer"):
                patch.setattr(flags, kind, functools.partial(getattr(flags, kind), flag_values=own))
            main = runpy.run_path(str(ROOT / "experiments" / name))["main"]
        main(own([name, *(f"--{flag}={value}" for flag, value in values.items())]))

    return run


def serve(listener, bars, unsent):
    """One session: it replays from the time asked for, and hangs up before the last records."""
    connection, _ = listener.accept()
    connection.settimeout(60)
    with connection, connection.makefile() as lines:
        connection.sendall(b"lsg_version=0.0.0\ncram=challenge\n")
        assert lines.readline().startswith("auth=")
        connection.sendall(b"success=1|session_id=1\n")
        request = dict(field.split("=") for field in lines.readline().strip().split("|"))
        assert lines.readline().startswith("start_session")
        records = as_live(bars[bars.time.astype(int) >= int(request["start"])], request["schema"])
        content = b"".join(map(bytes, records[:-unsent]))
        connection.sendall(header(schema=None, stype_in=None) + content)
    return request


@pytest.mark.parametrize("days_ago", [0, 3])
def test_it_warms_up_follows_and_replays_after_a_restart(
    script, tmp_path, monkeypatch, capsys, days_ago
):
    bars = market.read_bars(RUN.parents[1] / "format-1/bars.dbn.zst")
    shift = np.datetime64("now", "m") - np.timedelta64(days_ago, "D") - bars.time[-1]
    rolled = {"contract": 7 + (np.arange(600) > 580), "symbol": "ES.v.0"}
    bars = dataclasses.replace(bars, time=bars.time + shift, **rolled)
    market.write_dbn(bars[:560], history := tmp_path / "history.dbn")
    monkeypatch.setenv("DATABENTO_API_KEY", "db-" + "0" * 29)
    start = databento.Live.start

    def start_and_fall_behind(client):
        start(client)
        session.result()  # The gateway has sent everything before the script goes on.

    monkeypatch.setattr(databento.Live, "start", start_and_fall_behind)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        listener.settimeout(60)
        mock = dict(zip(("gateway", "port"), listener.getsockname(), strict=True))
        given = {"run": RUN, "state": tmp_path / "state", "symbol": "ES.v.0", "schema": "trades"}
        for end, first, more in ((575, 560, {"history": history}), (600, 574, {})):
            session = pool.submit(serve, listener, bars[:end], unsent=2)
            script("live.py", **mock, **given, **more)
            request = session.result()
            assert (request["symbols"], request["stype_in"]) == ("ES.v.0", "continuous")
            assert int(request["start"]) == (0 if days_ago else int(bars.time[first - 1]) + 60e9)

    printed = capsys.readouterr()
    assert ("cannot replay" in printed.err) == bool(days_ago)
    times, *decisions = zip(*(line.split(",") for line in printed.out.splitlines()), strict=True)
    expected = liquidjax.load(RUN).predict(bars[:-1], start=bars.time[560])
    assert list(pd.to_datetime(times)) == list(expected["time"])
    np.testing.assert_allclose(
        np.array(decisions, float).T, expected[["forecast", "position"]], atol=1e-5
    )


def test_the_benchmark_gives_a_median_and_a_99th_percentile(script, capsys):
    script("benchmarks/stream_latency.py", run=RUN, bars=100)
    title, _, *rows = capsys.readouterr().out.splitlines()
    assert "2 networks" in title
    assert [row.split()[0] for row in rows] == ["update", "push", "save"]
    assert all(0 < float(row.split()[2]) <= float(row.split()[3]) for row in rows)
