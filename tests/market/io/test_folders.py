"""A folder of many files gives what its rows in one file would."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.market.io import sources
from liquidjax.store.runs import RunFolder
from tests.market.io.common import BARS, FRAME, assert_bars_of, assert_same_bars, make_ticks
from tests.market.io.records import header

pytestmark = pytest.mark.filterwarnings("error::liquidjax.LiquidJaxWarning", "ignore:Rows left out")
DATABENTO = "glbx-mdp3-{:%Y%m%d}.ohlcv-1h.csv"


def save_days(folder, frame=FRAME, name=DATABENTO, **options):
    for day, rows in frame.groupby(frame.index.floor("D")):
        path = folder / name.format(day)
        if path.suffix == ".dbn":
            market.write_dbn(market.read_bars(rows, "SIM"), path)
        else:
            (rows.to_parquet if path.suffix == ".parquet" else rows.to_csv)(path, **options)
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (DATABENTO, {}),
        ("{:%F}.csv.gz", {"header": False}),
        ("{:%F}.csv", {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}),
        ("{:%F}.parquet", {}),
        ("{:%F}.dbn", {}),
    ],
)
def test_files_of_one_layout_are_parsed_together(tmp_path, monkeypatch, name, options):
    save_days(tmp_path, name=name, **options)
    parts, concatenate = [], sources.concatenate
    monkeypatch.setattr(sources, "concatenate", lambda p: parts.append(len(p)) or concatenate(p))
    assert_same_bars(market.read_bars(tmp_path), BARS)
    assert parts == [1]
    monkeypatch.setattr(sources, "_BATCH_FILES", 5)
    assert_same_bars(market.read_bars(tmp_path), BARS)
    assert parts == [1, 4]
    with pytest.raises(LiquidJaxError, match="limit of 399 rows"):
        market.read_bars(tmp_path, max_bars=399)


def test_what_each_file_decides_for_itself_still_holds(tmp_path):
    export = FRAME.rename_axis("ts_event")
    paths = save_days(tmp_path, export.assign(tickvol=BARS.volume))
    day = export["2024-10-29":"2024-10-29"]
    fixed = (1e9 * day).round().astype(int).assign(volume=day["volume"], tickvol=1)
    for other in (fixed, day.assign(tickvol=day["volume"], volume=0), day[::-1].assign(tickvol=1)):
        other.to_csv(paths[1])
        assert_same_bars(market.read_bars(tmp_path), BARS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda text: text[:-20], "cut short"), (lambda text: text[:-2] + "x5\n", "not a number")],
)
def test_a_fault_is_named_by_its_own_file(tmp_path, damage, cause):
    path = save_days(tmp_path)[5]
    path.write_text(damage(path.read_text()))
    with pytest.raises(LiquidJaxError, match=f"{path.name}.* {cause}"):
        market.read_bars(tmp_path)


@pytest.mark.parametrize("step", [1, -1])
def test_trades_in_overlapping_files_count_once(tmp_path, step):
    ticks = make_ticks()[["price", "size"]]
    ticks = ticks.set_axis(ticks.index.floor("5s"))
    for i, first in enumerate(("13:30", "13:38", "13:44")):
        ticks.between_time(first, f"13:{41 + 7 * i}")[::step].to_csv(tmp_path / f"{i}.csv")
    assert_bars_of(market.read_bars(tmp_path), ticks["price"], ticks["size"])


@pytest.mark.parametrize(("name", "margin"), [(DATABENTO, 0), ("SIM_{:%Y-%m-%d}.csv", 1)])
@pytest.mark.parametrize("is_zip", [False, True])
def test_files_named_outside_the_cuts_are_not_opened(tmp_path, name, margin, is_zip):
    (source := tmp_path / "days").mkdir()
    paths = save_days(source, name=name)
    for path in paths[: 4 - margin] + paths[7 + margin :]:
        path.write_bytes(bytes(range(256)))
    source = shutil.make_archive(source, "zip", source) if is_zip else source
    assert_same_bars(market.read_bars(source, start="2024-11-01", end="2024-11-04"), BARS[96:168])


@pytest.mark.parametrize(
    "files",
    [
        {"2024-10-28": slice(168), "2024-11-04": slice(168, 336), "2024-11-11": slice(336, 400)},
        {"2024-11-03": slice(168), "2024-11-10": slice(168, 336), "2024-11-17": slice(336, 400)},
        {"2024-11-04": slice(100), "2024-12-01": slice(100, 400), "2024-12-02": slice(390, 400)},
        {"2025-01-01": slice(200), "2025-01-02": slice(200, 400)},
    ],
    ids=["first day", "last day", "day of download", "all later"],
)
def test_a_name_that_is_not_the_files_one_day_loses_no_bar(tmp_path, files):
    for day, rows in files.items():
        FRAME[rows].to_csv(tmp_path / f"{day}.csv")
    for first, stop in ((100, 170), (160, 230), (330, 340)):
        bars = market.read_bars(tmp_path, start=BARS.time[first], end=BARS.time[stop])
        assert_same_bars(bars, BARS[first:stop])


def test_the_day_before_the_start_is_read_to_choose_the_contract(tmp_path):
    old = FRAME.assign(volume=np.where(np.arange(400) < 96, 9, 1), symbol="ZZZ4")
    save_days(tmp_path, pd.concat([old, (2 * FRAME).assign(volume=5, symbol="ZZH5")]))
    bars = market.read_bars(tmp_path, start="2024-11-01", end="2024-11-03")
    assert_same_bars(bars, market.read_bars(tmp_path)[96:144])
    assert np.flatnonzero(bars.is_roll).tolist() == [24]


def test_many_files_show_progress_unless_asked_not_to(tmp_path, capsys, monkeypatch):
    save_days(tmp_path)
    market.read_bars(tmp_path)
    monkeypatch.setattr(sources, "_MANY_FILES", 17)
    monkeypatch.setattr(sources, "_SECONDS_BETWEEN_LINES", -1)
    market.read_bars(tmp_path, progress=False)
    assert capsys.readouterr() == ("", "")
    market.read_bars(tmp_path)
    lines = capsys.readouterr().err.splitlines()
    assert (lines[0], lines[-1]) == ("Reading 17 files.", "Read 16 of 17 files.")


def test_side_files_are_passed_over_and_degraded_days_get_a_warning(tmp_path):
    first = save_days(tmp_path)[0]
    (tmp_path / "glbx-mdp3-20241028.definition.csv").write_text("ts_recv,rtype\n1,19\n")
    (tmp_path / "instruments.dbn").write_bytes(header(schema="definition"))
    days = {"2024-10-28": "degraded", "2024-10-29": "available", "2024-11-05": "degraded"}
    conditions = [{"date": day, "condition": condition} for day, condition in days.items()]
    (tmp_path / "condition.json").write_text(json.dumps(conditions))
    with pytest.warns(LiquidJaxWarning, match="marks 2024-10-28, 2024-11-05 as degraded"):
        assert_same_bars(market.read_bars(tmp_path), BARS)
    with pytest.warns(LiquidJaxWarning, match="marks 2024-10-28 as degraded"):
        market.read_bars(first)
    market.read_bars(tmp_path, start="2024-10-29", end="2024-11-05")


@pytest.mark.parametrize("overlap", [slice(0, 400), slice(220, 290)])
def test_a_file_for_each_contract_is_refused_with_advice_that_rolls_them(tmp_path, overlap):
    old = FRAME.assign(volume=np.where(np.arange(400) < 240, 9, 1))
    old[: overlap.stop].to_csv(tmp_path / "zz_202412.csv")
    (1.01 * FRAME).assign(volume=5)[overlap.start :].to_csv(tmp_path / "zz_202503.csv")
    with pytest.raises(LiquidJaxError, match="contract of one future") as refusal:
        market.read_bars(tmp_path)
    bars = market.read_bars(tmp_path, columns=re.search(r"--columns (\S+)", str(refusal.value))[1])
    np.testing.assert_allclose(bars.close, BARS.close * np.where(np.arange(400) < 264, 1, 1.01))
    assert np.flatnonzero(bars.is_roll).tolist() == [264]


def test_a_later_download_still_revises_an_earlier_one(tmp_path):
    FRAME[:220].mul([1.01] * 4 + [1]).to_csv(tmp_path / "SIM-1.csv")
    FRAME[200:].to_csv(tmp_path / "SIM-2.csv")
    assert_same_bars(market.read_bars(tmp_path)[200:], BARS[200:])


def test_files_with_footers_are_still_parsed_together(tmp_path, monkeypatch):
    for day, rows in FRAME.groupby(FRAME.index.date):
        (tmp_path / f"{day}.csv").write_text(f"{rows.to_csv()}Downloaded from a vendor\n")
    monkeypatch.delattr(sources, "from_text")  # It reads a file alone.
    with pytest.warns(LiquidJaxWarning, match="17 for a line that is not a bar"):
        assert_same_bars(market.read_bars(tmp_path), BARS)


def test_a_run_among_the_data_is_passed_over_and_another_config_is_no_run(tmp_path):
    (tmp_path / "prices").mkdir()
    FRAME.to_csv(tmp_path / "prices/bars.csv")
    (tmp_path / "prices/config.json").write_text('{"versions": {"downloader": 2}}')
    run = RunFolder(tmp_path / "runs/SIM")
    run.write_manifest({})
    run.holdout.write_text("time,forecast,position\n2024-01-02,1.5,1\n")
    assert_same_bars(market.read_bars(tmp_path), BARS)


def test_only_the_warnings_that_are_shown_are_kept(tmp_path):
    """At such unlike prices, the files are first tried together and then read one by one."""
    table = FRAME.assign(note=1, volume=0)
    table[:200].to_csv(tmp_path / "bars-1.csv")
    (1e4 * table[200:]).to_csv(tmp_path / "bars-2.csv")
    with pytest.warns(LiquidJaxWarning) as caught:
        bars = market.read_bars(tmp_path, splits="keep")
    assert list(bars.warnings) == [str(warning.message) for warning in caught]
