"""Databento's data as it really arrives: batches, live recordings, trades and exports."""

import dataclasses
import io
import json
import re
import zipfile
from pathlib import Path

import databento_dbn as dbn
import numpy as np
import pandas as pd
import pytest
import requests

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.io.cleaning import OFF_EXCHANGE
from tests.market.io.common import assert_same, assert_same_bars
from tests.market.io.records import bar, header

pytestmark = pytest.mark.filterwarnings("ignore:Rows left out", "ignore:The inplace keyword")
BARS = market.simulate(300).bars


@pytest.fixture
def read(tmp_path):
    def read(*parts, **options):
        (tmp_path / "bars.dbn").write_bytes(b"".join(parts))
        return market.read_bars(tmp_path / "bars.dbn", **options)

    return read


def test_ids_are_resolved_by_date_and_a_stocks_new_id_is_no_roll(read):
    first, second = ("2024-01-02", "2024-01-03"), ("2024-01-03", "2024-01-04")
    spans = [("AAA", 1, *first), ("BBB", 2, *first), ("AAA", 2, *second), ("BBB", 1, *second)]
    records = [
        bar(first[0], 1, 10),
        bar(first[0], 2, 90),
        bar(second[0], 2, 11),
        bar(second[0], 1, 91),
    ]
    bars = read(header(spans), *records, symbol="AAA")
    assert (bars.close.tolist(), bars.is_roll.any()) == ([10, 11], False)


def test_a_symbol_that_recurs_after_a_decade_is_another_contract(read):
    spans = [("ESZ5", 1, "2015-12-01", "2015-12-19"), ("ESZ5", 9, "2025-12-01", "2025-12-19")]
    bars = read(header(spans), bar("2015-12-17", 1, 2000), bar("2025-12-01", 9, 6000))
    assert bars.is_roll.tolist() == [False, True]


def test_a_product_follows_the_previous_days_volume_and_never_looks_ahead(read):
    names = {"ZZH5": 1, "ZZM5": 2, "ZZH5-ZZM5": 3, "YYH5": 4}
    head = header(
        [(s, i, "2025-03-01", "2025-04-01") for s, i in names.items()], "ohlcv-1h", "parent"
    )
    volumes = {3: (9, 1), 4: (4, 5), 7: (9, 1), 10: (1, 1)}
    records = [
        bar(f"2025-03-{day:02}T{hour:02}", id_, 100 * id_, volume, rtype=34)
        for day, outrights in volumes.items()
        for hour in (0, 1)
        for id_, volume in enumerate([*outrights, 99, 99], 1)
        if (day, hour, id_) != (4, 0, 1)
    ]
    bars = read(head, *records, symbol="ZZ")
    assert (bars.symbol, bars.contract.tolist()) == ("ZZ.FUT", [1, 1, 1, 2, 2, 1, 1])
    assert bars.dropped["a spread"] == 8
    for cut in range(11, len(records), 4):
        earlier = read(head, *records[:cut], symbol="ZZ.FUT")
        assert_same(earlier, bars[: len(earlier)])
    with pytest.raises(LiquidJaxError, match=r"--symbol: YY\.FUT, ZZ\.FUT, YYH5"):
        read(head, *records)


def test_publishers_are_merged(read):
    bars = read(header(), bar("2024-01-02", 1, 10, 5), bar("2024-01-02", 1, 12, 7, publisher=2))
    assert [bars.open, bars.high, bars.low, bars.close, bars.volume] == [12, 13, 9, 12, 12]


def test_the_off_exchange_publishers_are_those_that_databento_lists():
    publishers = pytest.importorskip("databento").Publisher
    assert set(OFF_EXCHANGE) == {p.to_int() for p in publishers if p.value.endswith(".XOFF")}


def test_a_block_off_the_exchange_adds_its_volume_and_no_price(read):
    off = OFF_EXCHANGE[0]
    blocks = [bar(f"2024-01-0{day}", 2, 50, 900, publisher=off) for day in (2, 3)]
    bars = read(
        header([("ZZ.v.0", i, "2024-01-01", "2024-02-01") for i in (1, 2)]),
        *blocks,
        bar("2024-01-02", 1, 10, 5),
    )
    assert [bars.open, bars.high, bars.low, bars.close, bars.volume] == [10, 11, 9, 10, 905]
    assert bars.contract == 1
    assert read(header(), *blocks).close.tolist() == [50, 50]
    trades = pd.DataFrame(
        {"price": [50, 10, 11, 50, 50], "size": 2, "publisher_id": [off, 1, 1, off, off]},
        pd.to_datetime([1, 2, 3, 4, 61], unit="s", origin="2024-01-02").rename("ts_recv"),
    )
    bars = market.read_bars(trades.assign(instrument_id=1))
    assert [bars.open, bars.high, bars.low, bars.close, bars.volume] == [10, 11, 10, 11, 8]


def test_bars_of_the_old_record_type_are_read_as_databento_reads_them(read):
    databento = pytest.importorskip("databento")
    parts = [header(), *(bar(f"2024-01-0{day}", 1, 10 + day, rtype=0x11) for day in (2, 3))]
    theirs = databento.DBNStore.from_bytes(b"".join(parts)).to_df()
    assert read(*parts).close.tolist() == theirs["close"].tolist() == [12, 13]
    assert market.read_bars(theirs).close.tolist() == [12, 13]


@pytest.mark.parametrize(
    "names",
    [
        ("FZZX SI 20250321 CS", "FZZX SI 20250620 CS", "FZZX.S.MAR25.JUN25.SPD"),
        ("ZX/H5", "ZX/J5", "ZX/H5:1:S - ZX/J5:1:B"),
    ],
)
def test_other_exchanges_contracts_roll_and_their_spreads_are_left_out(read, names):
    head = header([(name, i, "2025-03-01", "2025-04-01") for i, name in enumerate(names, 1)])
    records = [
        bar(f"2025-03-0{day}", id_, 100 * id_, volume)
        for day in (3, 4, 5, 6)
        for id_, volume in enumerate([9 if day < 4 else 1, 5, 99], 1)
    ]
    bars = read(head, *records)
    assert (bars.close.tolist(), bars.dropped["a spread"]) == ([100, 100, 200, 200], 4)
    assert_same(read(head, *records, symbol=bars.symbol.removesuffix(".FUT")), bars)


def test_ts_out_and_system_messages_do_not_become_bars(read):
    def stamped(record):
        return bytes([record[0] + 2]) + record[1:] + (10**18).to_bytes(8, "little")

    records = [
        bar("2024-01-02", 1, 10),
        bytes(dbn.SystemMsg(1, "Heartbeat")),
        bar("2024-01-03", 1, 11),
    ]
    assert read(header(), *records).close.tolist() == [10, 11]
    assert read(header(ts_out=True), *map(stamped, records)).close.tolist() == [10, 11]
    assert read(header(ts_out=True), *map(stamped, records[::2])).close.tolist() == [10, 11]


def test_a_live_recording_is_named_by_its_mapping_messages(read):
    def mapping(id_, asked, contract):
        kinds = dbn.SType("continuous"), dbn.SType("raw_symbol")
        return bytes(dbn.SymbolMappingMsg(1, id_, 0, kinds[0], asked, kinds[1], contract, 0, 0))

    recording = [
        header(schema=None, stype_in=None),
        *(mapping(1, "ES.v.0", "ESH4"), mapping(2, "ES.v.1", "ESM4")),
        *(bar("2024-03-11", 1, 100), bar("2024-03-11", 2, 200)),
        *(mapping(2, "ES.v.0", "ESM4"), mapping(1, "ES.v.1", "ESH4")),
        *(bar("2024-03-12", 1, 101), bar("2024-03-12", 2, 201)),
    ]
    bars = read(*recording, symbol="ES.v.0")
    assert (bars.close.tolist(), bars.is_roll.tolist()) == ([100, 201], [False, True])


def test_daily_bars_with_sunday_stubs_get_a_warning(read):
    days = [day for day in pd.date_range("2024-01-01", periods=15) if day.weekday() != 5]
    with pytest.warns(LiquidJaxWarning, match="2 of these daily bars are Sundays"):
        read(header(), *(bar(day, 1, 10) for day in days))


def test_a_batch_zip_or_folder_is_read_past_its_side_files_and_checked_by_its_manifest(tmp_path):
    folder = tmp_path / "GLBX-20240101-ABC"
    for name, part in {"1.dbn.zst": BARS[:200], "2.dbn": BARS[150:]}.items():
        market.write_dbn(part, folder / name)
    files = [{"filename": path.name, "size": path.stat().st_size} for path in folder.iterdir()]
    (folder / "manifest.json").write_text(json.dumps({"files": files}))
    (folder / "condition.json").write_text("[]")
    (folder / "symbology.csv").write_text("raw_symbol,instrument_id,date\nSIM,1,2020-01-06\n")
    with zipfile.ZipFile(tmp_path / "batch.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.iterdir():
            archive.write(path, path.name)
        archive.writestr("__MACOSX/._2.dbn", "resource fork")
    for path in (folder, tmp_path / "batch.zip"):
        assert_same(market.read_bars(path), BARS)
    (folder / "2.dbn").write_bytes((folder / "2.dbn").read_bytes()[:-56])
    with pytest.raises(LiquidJaxError, match=r"2\.dbn is cut short"):
        market.read_bars(folder)


@pytest.mark.parametrize("symbol", ["HE.v.0", "HE.v.1", "LE.v.0", "LE.v.1"])
def test_bars_from_trades_and_from_shorter_bars_equal_databentos_own(data, symbol):
    def read(schema, **options):
        return market.read_bars(data / f"dbn/livestock/continuous.{schema}.dbn", symbol, **options)

    assert_same(read("trades", interval="1s"), read("ohlcv-1s"))
    assert_same(read("trades"), read("ohlcv-1m"))
    assert_same(read("ohlcv-1s", interval="1m"), read("ohlcv-1m"))


def test_overlapping_downloads_of_trades_count_each_trade_once(data, tmp_path):
    trades = data / "dbn/livestock/continuous.trades.dbn"
    for name in ("a.dbn", "b.dbn"):
        (tmp_path / name).write_bytes(trades.read_bytes())
    assert_same(market.read_bars(tmp_path, "HE.v.0"), market.read_bars(trades, "HE.v.0"))


@pytest.mark.parametrize("schema", ["ohlcv-1m", "trades"])
@pytest.mark.parametrize("pretty", [True, False])
def test_databentos_exports_equal_their_dbn(data, tmp_path, schema, pretty):
    databento = pytest.importorskip("databento")
    source = data / f"dbn/livestock/continuous.{schema}.dbn"
    store, expected = databento.DBNStore.from_file(source), market.read_bars(source, "LE.v.0")
    price_type = "float" if pretty else "fixed"
    store.to_csv(tmp_path / "named.csv", pretty_px=pretty, pretty_ts=pretty)
    store.to_parquet(tmp_path / "named.parquet", price_type=price_type, pretty_ts=pretty)
    (tmp_path / "batch").mkdir()
    store.to_csv(tmp_path / "batch/ids.csv", pretty_px=pretty, pretty_ts=pretty, map_symbols=False)
    result = {
        symbol: [
            {"d0": str(s["start_date"]), "d1": str(s["end_date"]), "s": s["symbol"]} for s in spans
        ]
        for symbol, spans in store.mappings.items()
    }
    (tmp_path / "batch/symbology.json").write_text(json.dumps({"result": result}))
    exports = [tmp_path / name for name in ("named.csv", "named.parquet", "batch", "batch/ids.csv")]
    for export in [*exports, store.to_df(price_type=price_type, pretty_ts=pretty)]:
        assert_same(market.read_bars(export, "LE.v.0"), expected)


@pytest.mark.parametrize("name", ["instruments.csv", "instruments.parquet"])
def test_definitions_in_a_table_beside_the_bars_are_passed_over(data, tmp_path, name):
    databento = pytest.importorskip("databento")
    definitions = databento.DBNStore.from_file(data / "dbn/official/definition.v3.dbn.zst")
    (definitions.to_csv if name.endswith(".csv") else definitions.to_parquet)(tmp_path / name)
    with pytest.raises(LiquidJaxError, match="holds no bars"):
        market.read_bars(tmp_path)
    source = data / "dbn/official/GLBX.MDP3.ohlcv-1m.dbn.zst"
    databento.DBNStore.from_file(source).to_csv(tmp_path / "bars.csv")
    assert_same(market.read_bars(tmp_path), market.read_bars(source))


def test_the_official_live_recording_and_the_publishers_file(data):
    live = data / "dbn/official/live.dbn.zst"
    assert market.read_bars(live, interval="1m").close.tolist() == [4756, 4756]
    assert market.read_bars(live).symbol == "ESZ4"
    assert len(market.read_bars(data / "dbn/official/OPRA.PILLAR.ohlcv-1m.dbn.zst")) == 1


@pytest.mark.parametrize("interval", ["5m", "1h", "1d"])
def test_resampling_agrees_with_pandas(tmp_path, interval):
    bars = market.simulate(5000).bars
    market.write_dbn(bars, tmp_path / "bars.dbn")
    rules = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
    frame = pd.DataFrame({name: getattr(bars, name) for name in rules}, bars.time)
    expected = frame.resample({"5m": "5min", "1h": "1h", "1d": "1D"}[interval]).agg(rules).dropna()
    found = market.read_bars(tmp_path / "bars.dbn", interval=interval)
    assert_same_bars(found, market.read_bars(expected))
    np.testing.assert_array_equal(found.close, expected["close"])
    with pytest.raises(LiquidJaxError, match="multiple"):
        market.read_bars(tmp_path / "bars.dbn", interval="90s")


def test_the_manuals_download_runs_with_databentos_client(tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[3] / "docs/data.md").read_text()
    example = re.search(r"```python\n(import databento.*?)```", manual, re.DOTALL)[1]
    rolling = dataclasses.replace(BARS, symbol="NQ.v.0", contract=np.arange(300) // 200 + 1)
    market.write_dbn(rolling, served := tmp_path / "served.dbn.zst")
    replies = {"metadata.get_cost": b"1.25", "timeseries.get_range": served.read_bytes()}
    asked = []

    def reply(adapter, request, **options):
        asked.append(f"{request.url}&{request.body}")
        response = requests.Response()
        response.status_code = 200
        response.raw = io.BytesIO(replies[request.path_url.split("?")[0].removeprefix("/v0/")])
        return response

    monkeypatch.setattr(
        requests.adapters.HTTPAdapter, "send", reply
    )  # Nothing reaches the network.
    monkeypatch.setenv("DATABENTO_API_KEY", "db-made-up")
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert "1.25" in capsys.readouterr().out
    for field in ("symbols=NQ.v.0", "stype_in=continuous", "schema=ohlcv-1m"):
        assert [field in request for request in asked] == [True, True]
    assert_same(market.read_bars("nq.dbn.zst"), rolling)
