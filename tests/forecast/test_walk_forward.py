"""A walk-forward: its joined record, what each period may know, and stopping and going on."""

import dataclasses
import html
import json
import os
import shlex
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, market, swarm
from liquidjax.cli.main import main
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning import conclusion
from liquidjax.forecast.walk_forward import joining
from liquidjax.forecast.walk_forward.result import Walk
from liquidjax.forecast.walk_forward.schedule import Schedule
from liquidjax.market.bars import COLUMNS
from liquidjax.report import drawing
from liquidjax.swarm import engine
from liquidjax.swarm.data import sequences
from tests.small import blank_chart, contents, flags

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(data is short|warm its features up|know the future)"),
    pytest.mark.usefixtures("remembered_trees"),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The networks are all of one form, so they share their compiled programs.
TINY = {
    "search.particles": 2,
    "search.generations": 1,
    "search.ensemble": 1,
    "space.hidden_size": (16, 16),
    "space.backbone_depth": (1, 1),
    "space.tau_min": (1.0, 1.0),
    "space.tau_max": (4.0, 4.0),
    "space.dropout": (0.0, 0.0),
    "space.learning_rate": (0.01, 0.02),
    "space.batch_size": (16, 16),
    "train.epochs": 2,
}
AVERAGE = TINY | {"search.ensemble": 2, "train.epochs": 10}
AVERAGE |= {"adapter.learning_rate": 0.03, "adapter.epochs": 10}
AVERAGE |= {"space.signal_low_bps": (0.01, 0.01)}  # So that a position is nearly always open.
MODEL = "run/model/model.safetensors"
DAYS = {"first": "2020-01-14", "every": "1d"}
FLIPPED = market.simulate(11_300, strength=0.3, flip_at=6740, seed=2).bars[:10_100]
SHORT, SIGNAL = market.simulate(1500, strength=0.3)
HOURS = {"first": SHORT.time[1000], "every": "6h"}


def walk(bars, config, folder, update, schedule=HOURS):
    return liquidjax.walk_forward(bars, config, folder, update=update, progress=False, **schedule)


def results(folder):
    """All that a walk found, but for its timings and the sizes that they alter."""
    summary = json.loads((folder / "summary.json").read_text())
    periods = [period | {"seconds": None, "bytes": None} for period in summary["periods"]]
    return summary | {"periods": periods, "data": summary["data"]["fingerprint"]}


def assert_starts_alike(short, long, columns=("time", "forecast", "position")):
    early = short.holdout[list(columns)]
    pd.testing.assert_frame_equal(
        early, long.holdout[list(columns)][: len(early)], check_exact=True
    )


@pytest.fixture(scope="module", autouse=True)
def reports_without_charts():
    """A chart takes as long as a period."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conclusion, "report_html", lambda *_: "")
        patch.setattr(drawing, "draw", blank_chart)
        yield


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """By the command. The signal reverses where the first period begins."""
    folder = tmp_path_factory.mktemp("walk")
    market.write_dbn(FLIPPED, folder / "bars.dbn")
    places = ["--data", str(folder / "bars.dbn"), "--workdir", str(folder / "walk")]
    schedule = [f"--{name}={value}" for name, value in DAYS.items()]
    assert main(["walk-forward", *places, *schedule, "--update=adapt", *flags(AVERAGE)]) == 0
    return Walk(folder / "walk")


@pytest.fixture(scope="module")
def refitted(tmp_path_factory):
    return walk(SHORT, TINY, tmp_path_factory.mktemp("walk"), "refit")


def test_after_the_signal_flips_adapt_regains_a_positive_r2_and_none_does_not(adapted, tmp_path):
    folder = shutil.copytree(adapted.path, tmp_path / "walk")
    for later in sorted(folder.glob("periods/*"))[1:]:
        shutil.rmtree(later)
    left = walk(FLIPPED, AVERAGE, folder, "none", DAYS)

    assert list(adapted.periods["update"]) == ["tune", "adapt", "adapt"]
    assert list(left.periods["update"]) == ["tune", "none", "none"]
    assert left.periods["model.r2"].max() < 0 < adapted.periods["model.r2"][1:].min()
    assert list(left.periods["model.r2"]) == list(adapted.periods["frozen.r2"])
    assert left.summary["holdout"].items() >= adapted.summary["baselines"]["frozen"].items()
    assert adapted.summary["against_frozen"]["helped"]
    assert left.summary["against_frozen"] is None


def test_each_period_is_what_its_saved_model_predicts(adapted):
    table, run = adapted.holdout.set_index("time"), adapted.latest[0]
    assert len(liquidjax.Run(run).summary["ensemble"]) == 2
    for number, start in enumerate(adapted.periods["start"]):
        adapter = adapted.path / f"periods/{number:04}/adapter" if number else None
        model = liquidjax.load(run, adapter)
        assert model.cut_off < start.to_datetime64()
        own = table[start : start + pd.Timedelta("23h59min")]
        expected = model.predict(FLIPPED, start)[: len(own)]
        np.testing.assert_allclose(own["forecast"], expected["forecast"], atol=1e-4)
        np.testing.assert_array_equal(own["position"], expected["position"])
    assert adapted.latest[1] == adapter


def test_positions_and_costs_carry_across_the_joins(adapted):
    table, first = adapted.holdout, FLIPPED.time.searchsorted(np.datetime64(DAYS["first"]))
    assert table["time"].dt.tz_localize(None).tolist() == list(FLIPPED.time[first:-2])
    earned = 1e4 * (FLIPPED.open[first + 2 :] / FLIPPED.open[first + 1 : -1] - 1)
    paid = np.abs(np.diff(table["position"], prepend=0))
    np.testing.assert_allclose(table["pnl_bps"], table["position"] * earned - paid, atol=1e-9)
    ends = np.cumsum(adapted.periods["bars"])[:-1]
    assert table["position"][ends - 1].any(), "A position is open at some join."
    by_day = table.groupby(table["time"].dt.date)["pnl_bps"].sum()
    np.testing.assert_allclose(adapted.periods["model.total_pnl_bps"], by_day)


def test_a_shorter_file_has_the_same_forecasts_and_a_longer_one_adds_only_periods(
    adapted, tmp_path
):
    short = walk(FLIPPED[:8500], AVERAGE, tmp_path, "adapt", DAYS)
    assert len(short.periods) == 2
    assert_starts_alike(short, adapted)
    kept = [tmp_path / "periods/0000", tmp_path / "periods/0001/adapter"]
    before, compiled = list(map(contents, kept)), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compiled.append(name)
    )

    walk(FLIPPED, AVERAGE, tmp_path, "adapt", DAYS)
    assert list(map(contents, kept)) == before
    assert results(tmp_path) == results(adapted.path)
    assert not [name for name in compiled if "backend_compile" in name]
    finished = contents(tmp_path)
    walk(FLIPPED, AVERAGE, tmp_path, "adapt", DAYS)
    assert contents(tmp_path) == finished


def test_the_report_has_the_periods_and_a_command_that_finds_them_done(adapted, capsys):
    assert main(["report", str(adapted.path)]) == 0
    page = html.unescape((adapted.path / "report.html").read_text())
    for period in adapted.summary["periods"]:
        for side in ("model", "frozen"):
            assert f"{period[side]['r2']:.4f}" in page
        assert f">{period['seconds']:.1f}<" in page
    assert adapted.summary["against_frozen"]["text"] in page
    assert "updated by <code>adapt</code>" in page

    command = page[page.index("liquidjax walk-forward") :].partition("<")[0].replace("\\\n", "")
    assert main([*shlex.split(command)[1:], f"--workdir={adapted.path}"]) == 0
    said = capsys.readouterr()
    assert "Periods to forecast: 0 of 3" in said.err
    assert "--adapter" in said.out


def test_a_walk_that_is_killed_resumes_to_the_same_result(refitted, tmp_path, monkeypatch):
    """The folder changes only by renames, so a copy made before one is what a kill there leaves."""
    snapshots, folder, replace = [], tmp_path / "walk", os.replace
    before = [f"000{n}/{name}" for n in "01" for name in (MODEL, "period.json")]

    def snapshot_then_replace(source, target):
        if Path(target).as_posix().endswith((*before, "walk/summary.json")):
            snapshots.append(shutil.copytree(folder, tmp_path / f"died-{len(snapshots)}"))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", snapshot_then_replace)
        short = walk(SHORT[:1300], TINY, folder, "refit")
    assert_starts_alike(short, refitted)
    assert len(snapshots) == 7
    for died in snapshots:
        walk(SHORT[:1300], TINY, died, "refit")
        assert results(died) == results(folder), died.name


def test_own_columns_other_markets_and_rules_use_nothing_later(tmp_path):
    frame = pd.DataFrame({name: getattr(SHORT, name) for name in COLUMNS})
    frame["mine"] = SIGNAL
    other = market.simulate(1500, seed=1).bars
    config = TINY | {"features.columns": ("mine",), "features.builtin": False, "target.horizon": 3}
    config |= {"backtest.long_only": True, "backtest.session": "03:00-21:00"}
    config |= {"backtest.volatility_target": 0.2, "backtest.cost_points": 0.001}

    whole = walk(market.read_bars(frame, also=other), config, tmp_path / "whole", "tune")
    cut = market.read_bars(frame[:1300], also=other[other.time <= SHORT.time[1299]])
    assert_starts_alike(walk(cut, config, tmp_path / "cut", "tune"), whole)

    table = whole.holdout
    is_closed = ~(table["time"] + pd.Timedelta("1min")).dt.hour.between(3, 20)
    assert is_closed.any()
    assert table["position"].min() == table["position"][is_closed].max() == 0
    assert table["position"].nunique() > 20, "Its size follows the volatility."
    assert whole.summary["rules"]["long_only"]
    latest = liquidjax.Run(whole.latest[0])
    assert {"mine", "SIM: return"} <= {i["name"] for i in latest.summary["importance"]["inputs"]}
    assert latest.path.parent.name == "0001"


def test_an_own_target_is_not_learnt_before_it_is_known(tmp_path):
    target, config = np.roll(SHORT.volume, -3), TINY | {"target.column": "y", "target.horizon": 3}
    whole = walk(dataclasses.replace(SHORT, extra={"y": target}), config, tmp_path / "a", "refit")

    # The file as it stood one bar into the second period, and then as it is now.
    count = 1001 + whole.periods["bars"][0]
    then = dataclasses.replace(SHORT[:count], extra={"y": np.r_[target[: count - 3], [np.nan] * 3]})
    walk(then, config, tmp_path / "b", "refit")
    walk(dataclasses.replace(SHORT, extra={"y": target}), config, tmp_path / "b", "refit")
    assert results(tmp_path / "b") == results(tmp_path / "a")


def test_volatility_is_judged_against_a_har_that_is_refitted_too(tmp_path):
    found = walk(
        SHORT, TINY | {"target.kind": "volatility", "target.horizon": 5}, tmp_path, "refit"
    )
    table, rivals = found.holdout, pd.read_csv(tmp_path / "baselines.csv")
    assert rivals["mean_forecast"].nunique() == len(found.periods) == 2
    errors = [
        np.sum((table["actual"] - forecast) ** 2)
        for forecast in (table["forecast"], rivals["har_forecast"], rivals["mean_forecast"])
    ]
    assert found.summary["holdout"]["r2"] == pytest.approx(1 - errors[0] / errors[2])
    assert found.summary["baselines"]["har"]["r2"] == pytest.approx(1 - errors[1] / errors[2])


def test_an_adapter_waits_until_there_are_bars_enough(tmp_path):
    with pytest.warns(LiquidJaxWarning, match="stays as it was") as caught:
        found = walk(
            SHORT[:900], AVERAGE, tmp_path, "adapt", {"first": SHORT.time[700], "every": "70min"}
        )
    assert len([w for w in caught if "stays as it was" in str(w.message)]) == 1
    assert list(found.periods["update"]) == ["tune", "none", "none", "adapt"]
    assert "2 skipped" in str(found)


def test_an_update_that_diverges_is_skipped(adapted, tmp_path):
    folder = shutil.copytree(adapted.path, tmp_path / "walk")
    for later in sorted(folder.glob("periods/*"))[1:]:
        shutil.rmtree(later)
    with pytest.warns(LiquidJaxWarning, match="stays as it was.*diverged"):
        found = walk(FLIPPED, AVERAGE | {"adapter.learning_rate": 1e30}, folder, "adapt", DAYS)
    assert list(found.periods["update"]) == ["tune", "none", "none"]
    assert list(found.periods["model.r2"]) == list(adapted.periods["frozen.r2"])
    assert found.latest[1] is None


def test_a_lost_adapter_is_an_error_whose_remedy_works_even_if_interrupted(
    adapted, tmp_path, monkeypatch
):
    folder = shutil.copytree(adapted.path, tmp_path / "walk")
    shutil.rmtree(folder / "periods/0002/adapter")
    with pytest.raises(LiquidJaxError, match=r"remove \S*0002 and the later"):
        walk(FLIPPED, AVERAGE, folder, "adapt", DAYS)

    shutil.rmtree(folder / "periods/0002")
    with monkeypatch.context() as patch:
        patch.setattr(joining, "join", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            walk(FLIPPED, AVERAGE, folder, "adapt", DAYS)
    found = walk(FLIPPED, AVERAGE, folder, "adapt", DAYS)
    assert results(folder) == results(adapted.path)
    record = json.loads((folder / "periods/0002/period.json").read_text())
    assert found.summary["periods"][2]["seconds"] == record["seconds"], "It is not the old summary."


def test_a_refit_is_padded_to_a_shared_shape_which_changes_no_weight(monkeypatch):
    settings, shapes = Settings.parse(TINY), []
    dataset = Dataset.build(SHORT, slice(200, 1400), settings)

    def weights(stop, pad):
        def watched(windows):
            shapes.append(jax.tree.map(np.shape, (padded := pad(windows)).arrays))
            return padded

        monkeypatch.setattr(engine, "padded", watched)
        particle, windows = (
            settings.particle({"hidden_size": 4}),
            dataset.training(slice(200, stop)),
        )
        return swarm.evaluate([particle], windows, None, **settings.keywords)[0].params

    ours, _ = (weights(stop, sequences.padded) for stop in (1300, 1400))
    jax.tree.map(np.testing.assert_array_equal, ours, weights(1300, lambda windows: windows))
    assert shapes[0] == shapes[1] != shapes[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"update": "adapt"}, "update was refit, not adapt"),
        ({"schedule": HOURS | {"every": "5h"}}, "every was 6h, not 5h"),
        ({"schedule": HOURS | {"every": "3m"}}, "Write 3mo for months"),
        ({"schedule": HOURS | {"every": "30s"}}, "less than one of these"),
        ({"schedule": HOURS | {"first": "2021-01-01"}}, "no bar from then on"),
        ({"schedule": HOURS | {"first": SHORT.time[250]}}, "Cannot tune on the bars before"),
        ({"config": TINY | {"seed": 1}}, "seed was 0, not 1"),
        ({"config": TINY | {"search.generations": 2}}, "generations was 1, not 2"),
        ({"bars": SHORT[:1400]}, "already goes on to"),
        ({"bars": SHORT[np.arange(1500) != 1100]}, "are not those that"),
    ],
)
def test_what_would_not_continue_a_walk_is_refused_and_changes_nothing(refitted, change, cause):
    before, same = contents(refitted.path), {"bars": SHORT, "config": TINY, "update": "refit"}
    with pytest.raises(LiquidJaxError, match=cause):
        walk(folder=refitted.path, **same | change)
    assert contents(refitted.path) == before


def test_months_follow_the_calendar_and_an_empty_period_is_left_out():
    days = np.r_[0:70, 130:160] * np.timedelta64(1, "D") + np.datetime64("2020-01-01")
    periods = Schedule.parse("2020-01-31", "1mo", "none").periods(
        dataclasses.replace(SHORT[:100], time=days), 1
    )
    starts = [str(period.start)[5:10] for period in periods]
    assert starts == ["01-31", "02-29", "04-30", "05-31"]
    assert [period.rows.stop for period in periods] == [59, 70, 91, 100]


def test_a_stored_walk_opens_and_goes_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "walk-1", tmp_path / "walk")
    stored = json.loads((folder / "walk.json").read_text())
    old, bars = Walk(folder).holdout, market.read_bars(FIXTURES / "format-1/bars.dbn.zst")
    found = liquidjax.walk_forward(bars, stored["config"], folder, **stored["walk"], progress=False)
    assert list(found.periods["update"]) == ["tune", "refit", "refit"]
    pd.testing.assert_frame_equal(found.holdout[: len(old)], old, atol=1e-4)

    (folder / "walk.json").write_text(json.dumps(stored | {"format": 5}))
    with pytest.raises(LiquidJaxError, match="Upgrade"):
        Walk(folder)
