"""A quant's own inputs, target and trading rules, from the search to the live stream."""

import dataclasses
import html
import json
import shlex
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, market
from liquidjax.cli.data import read_for_model
from liquidjax.cli.main import main
from liquidjax.cli.overrides import split_overrides
from liquidjax.cli.parser import build_parser
from liquidjax.forecast.forecasting import contest
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning import overfitting_checks
from liquidjax.forecast.tuning.conclusion import command_line
from liquidjax.forecast.tuning.manifest import identity, recorded_bars
from liquidjax.forecast.tuning.study import Judge, Study
from liquidjax.market import returns
from liquidjax.market.bars import COLUMNS, PRICES, fingerprint
from liquidjax.market.inputs import BUILTIN
from liquidjax.market.targets import Claim
from liquidjax.market.times import to_time
from liquidjax.market.universe.layout import Layout
from liquidjax.market.universe.panel import Panel
from liquidjax.store import models
from tests.market.io.records import ohlcv
from tests.small import assert_forecasts_as_stored, contents, flags, trials

pytestmark = [
    pytest.mark.usefixtures("blank_charts"),
    pytest.mark.filterwarnings("ignore:.*(trained or selected|warm its features up)"),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
BARS, SIGNAL = market.simulate(12_000, strength=0.15, seed=2)
NOISE = np.random.default_rng(0).normal(size=(3, 12_000))
ODD = "<b>$x_{</b>"
FRAME = pd.DataFrame({name: getattr(BARS, name) for name in COLUMNS}).assign(
    **{"mine": np.where(NOISE[0] > 1.5, np.nan, 1e-9 * SIGNAL), ODD: NOISE[1]}
)
ONE = {
    "hyperparameters.hidden_size": 8,
    "hyperparameters.backbone_depth": 1,
    "hyperparameters.learning_rate": 0.01,
    "hyperparameters.signal_low_bps": 0.5,
    "hyperparameters.signal_high_bps": 2.0,
    "train.epochs": 5,
    "train.schedule": "constant",  # A falling rate would learn too little in these 40 steps.
}
RULES = {
    "backtest.session": "03:00-16:00",
    "backtest.timezone": "America/New_York",
    "backtest.long_only": True,
    "backtest.cost_bps": 0.1,
    "backtest.cost_points": 0.002,
    "backtest.volatility_target": 0.2,
}
OWN = {"features.columns": ("mine", ODD), "features.builtin": False}
EVERYTHING = ONE | OWN | RULES | {"split.holdout_from": "2020-01-15"}
HOLDOUT = int(BARS.time.searchsorted(np.datetime64("2020-01-15")))


def train(bars, config, folder):
    return liquidjax.train(bars, ONE | config, folder, progress=False)


def read(frame):
    return market.read_bars(frame, also=[market.read_bars(frame, interval="5m")])


def importance(run):
    return pd.DataFrame(run.summary["importance"]["inputs"]).set_index("name")["r2_lost"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    FRAME[:10_000].to_csv(folder / "old.csv", index=False)
    FRAME.to_csv(folder / "new.csv", index=False)
    slow = pd.DataFrame({name: getattr(read(FRAME).also[0], name) for name in COLUMNS[:-1]})
    pd.concat([slow.assign(symbol=s) for s in ("A:B", "C")]).to_csv(folder / "5:m.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def own(files):
    data = ["--data", str(files / "old.csv"), "--also", f"{files / '5:m.csv'}:A:B"]
    assert main(["train", *data, "--workdir", str(files / "run"), *flags(EVERYTHING)]) == 0
    return liquidjax.Run(files / "run")


def test_a_signal_in_an_own_column_gives_an_edge_and_is_the_most_important_input(own):
    assert own.summary["verdict"]["edge"]
    lost = importance(own)
    assert list(lost.index[:3]) == ["mine", ODD, "A:B: return"]
    assert lost["mine"] > 5 * lost.drop("mine").max()
    assert own.summary["baselines"]["trees"]["r2"] > 0.08
    assert own.holdout["time"][0] == pd.Timestamp(BARS.time[HOLDOUT], tz="UTC")


def test_the_holdout_keeps_the_rules_as_rebuilt_in_pandas(own):
    rows, b = own.holdout.set_index("time"), FRAME.set_index(FRAME["time"].dt.tz_localize("UTC"))
    years = (BARS.time[HOLDOUT - 1] - BARS.time[0] + BARS.interval) / pd.Timedelta(days=365.25)
    volatility = (np.log(b["close"]).diff() ** 2).rolling(66).mean() ** 0.5 * (
        HOLDOUT / years
    ) ** 0.5
    hour = (rows.index + pd.Timedelta("1min")).tz_convert("America/New_York").hour
    asked = 0.5 * (rows["forecast"] >= 0.5) + 0.5 * (rows["forecast"] >= 2)
    expected = asked * ((hour >= 3) & (hour < 16)) * 0.2 / volatility[rows.index]
    np.testing.assert_allclose(rows["position"], expected, atol=1e-9)
    assert 0 < expected.astype(bool).mean() < 0.4


def test_the_searchs_fitness_keeps_the_rules(own):
    bars, settings = read(FRAME[:10_000]), Settings.parse(EVERYTHING)
    study = Study(bars, settings.splits(bars), settings)
    model, rows = load_model(own), study.folds[0].validation
    forecast = SIGNAL[rows]
    panel = Panel.warm(bars, rows)
    table = panel.table(
        **contest.entry("model", {"forecast": forecast}, model.thresholds, model.rules)
    )
    card = contest.score(model, panel, table)["model"]
    outcome = study.backtester.trade(forecast, model.thresholds)
    np.testing.assert_array_equal(outcome.pnl, card.rows["pnl_bps"])
    assert card.rows["position"].min() == 0 < outcome.trades == card.figures["trades"]


def test_predict_the_stream_and_the_holdout_agree(own, tmp_path):
    bars, forecaster = read(FRAME), liquidjax.load(own)
    predicted = forecaster.predict(bars)
    both = own.holdout.merge(predicted, on="time")
    np.testing.assert_array_equal(
        both[["forecast_x", "position_x"]], both[["forecast_y", "position_y"]]
    )

    first = int(
        bars.time.searchsorted(np.datetime64("2020-01-15T20:20"))
    )  # The session ends at 21.
    stream, live = forecaster.stream(bars[:first]), []
    for row in range(first, first + 60):
        bar, extra = [getattr(bars, name)[row] for name in COLUMNS], FRAME.iloc[row]
        for bad, cause in (({"also": bars.also}, "'mine'"), ({"extra": extra}, "other markets")):
            with pytest.raises(LiquidJaxError, match=cause):
                stream.update(*bar, **bad)
        ends = bars.also[0].time + bars.also[0].interval - bars.interval
        just_closed = bars.also[0][(ends > bars.time[row - 1]) & (ends <= bars.time[row])]
        given = {"extra": extra, "also": bars.also if row % 2 else [just_closed]}
        if row % 3:
            live.append(stream.update(*bar, **given))
        else:
            live.append(stream.push(ohlcv(bar[0], bar[-1], bar[1:5], bar[5]), **given))
            stream.save(tmp_path / "state")
            stream = forecaster.resume(tmp_path / "state")
    expected = predicted[["forecast", "position"]][first - 200 : first - 140]
    np.testing.assert_allclose(live, expected, atol=1e-4)
    assert expected["position"].any()


def test_changing_the_future_of_every_input_changes_nothing_earlier(own, tmp_path):
    def changed(cut):
        later = 1 + 0.01 * (FRAME.index >= cut)
        return FRAME.assign(**{name: FRAME[name] * later for name in (*PRICES, "mine", ODD)})

    forecaster = liquidjax.load(own)
    expected = forecaster.predict(read(FRAME))
    for cut in (4296, 9002, 9003):
        found = forecaster.predict(read(changed(cut)))
        pd.testing.assert_frame_equal(found[: cut - 200], expected[: cut - 200], check_exact=True)
        assert found["forecast"][cut - 200] != expected["forecast"][cut - 200]
    other = train(read(changed(HOLDOUT)[:10_000]), EVERYTHING, tmp_path)
    assert trials(other) == trials(own)
    np.testing.assert_array_equal(importance(other), importance(own))


def test_an_hourly_copy_gives_no_skill_and_no_verdict_if_it_is_shifted_to_leak(tmp_path):
    walk = market.simulate(30_000, strength=0).bars
    frame = pd.DataFrame({name: getattr(walk, name) for name in COLUMNS})
    hourly = market.read_bars(frame, interval="1h")
    early = dataclasses.replace(hourly, time=hourly.time - hourly.interval)
    config = {"features.builtin": False, "target.horizon": 5}
    honest = train(dataclasses.replace(walk, also=[hourly]), config, tmp_path / "honest")
    with pytest.warns(LiquidJaxWarning, match="seems to know the future"):
        leaky = train(dataclasses.replace(walk, also=[early]), config, tmp_path / "leaky")
    assert honest.summary["verdict"]["text"].startswith("No skill")
    assert leaky.summary["holdout"]["p_value"] < 1e-6
    assert leaky.summary["verdict"]["text"].startswith("No verdict: the other market")


def test_every_command_takes_the_inputs_and_names_one_that_is_missing(own, files, tmp_path, capsys):
    also = ["--also", f"{files / '5:m.csv'}:A:B"]
    FRAME.drop(columns="mine").to_csv(tmp_path / "without.csv", index=False)
    for command in ("predict", "refit", "adapt"):
        start = [command, str(own.path), "--out", str(tmp_path / command), "--data"]
        for rest, cause in (
            ([str(tmp_path / "without.csv"), *also], "no column 'mine'"),
            ([str(files / "new.csv")], "other markets are 'A:B', and it was given none"),
            ([str(files / "new.csv"), "--also", str(files / "new.csv")], "reads 5-minute bars"),
        ):
            assert main([*start, *rest]) == 2
            assert cause in capsys.readouterr().err
            assert not (tmp_path / command).exists()
        assert main([*start, str(files / "new.csv"), *also]) == 0
    for model in (liquidjax.load(tmp_path / "refit"), liquidjax.load(own, tmp_path / "adapt")):
        assert model.backtest(read(FRAME), BARS.time[10_000]).figures["r2"] > 0.05


def test_a_run_finds_its_inputs_again_and_refuses_others(own, tmp_path):
    stored = json.loads((own.path / "config.json").read_text())["data"]
    bars = recorded_bars(stored, None).longest
    assert (list(bars.extra), bars.also[0].symbol) == (["mine", ODD], "A:B")
    before = contents(own)
    for other in (
        dataclasses.replace(bars, extra={**bars.extra, ODD: NOISE[2, :10_000]}),
        dataclasses.replace(bars, also=[bars.also[0][1:]]),
    ):
        with pytest.raises(LiquidJaxError, match="on other data"):
            train(other, EVERYTHING, own.path)
    page = (own.path / "report.html").read_text()
    command = html.unescape(page.split("<pre>")[1].split("</pre>")[0]).replace("\\\n", "")
    assert main([*shlex.split(command)[1:], "--workdir", str(own.path)]) == 0
    assert contents(own) == before


def test_the_report_shows_the_rules_and_names_as_text(own):
    page = (own.path / "report.html").read_text()
    assert ODD not in page
    for words in (html.escape(ODD), "03:00-16:00 America/New_York", "by year", "By hour"):
        assert words in page


@pytest.mark.charts
def test_an_own_target_with_gaps_is_forecast_as_it_stands_and_not_traded(tmp_path):
    truth = 500 + 3 * np.tanh(2 * NOISE[1])
    label = np.where(NOISE[0] > 0.5, np.nan, truth + NOISE[2])
    bars = dataclasses.replace(BARS, extra={"x": NOISE[1], "label": label})
    config = {"features.columns": ("x",), "features.builtin": False, "target.column": "label"}
    run = train(bars[:10_000], config | {"target.horizon": 7, "train.epochs": 15}, tmp_path / "run")
    rows, known = run.holdout, ~np.isnan(label[8000:9992])
    np.testing.assert_array_equal(rows["actual"], label[8000:9992][known])
    assert np.std(rows["forecast"] - truth[8000:9992][known]) < 0.5
    assert abs(np.mean(rows["forecast"] - rows["actual"])) < 0.2
    assert rows[["position", "pnl_bps"]].isna().all(axis=None)
    assert (run.summary["verdict"]["skill"], run.summary["verdict"]["edge"]) == (True, False)
    assert "not traded" in run.summary["reasons"]["sharpe"]
    baselines = run.summary["baselines"]
    assert baselines["mean"]["r2"] == 0 < baselines["ridge"]["r2"] < baselines["trees"]["r2"]

    assert (
        len(liquidjax.load(run).predict(dataclasses.replace(bars, extra={"x": NOISE[1]}))) == 11_800
    )
    adapted = liquidjax.adapt(run, bars, tmp_path / "adapter", progress=False)
    assert adapted.summary["holdout"]["adapted"]["r2"] > 0.75


def test_predict_does_not_take_a_target_named_vol_for_the_volume(tmp_path):
    frame = FRAME[:3000].drop(columns="volume")
    frame.to_csv(tmp_path / "without", index=False)
    frame.assign(vol=np.exp(NOISE[2, :3000])).to_csv(tmp_path / "with", index=False)
    run = str(shutil.copytree(FIXTURES / "format-3/column", tmp_path / "run"))
    model = load_model(run)
    target = dataclasses.replace(model.target, name="vol")
    dataclasses.replace(model, inputs=BUILTIN, target=target).save(Path(run, "model"))
    for name in ("with", "without"):
        line = ["predict", run, "--data", str(tmp_path / name), "--out", str(tmp_path / "out")]
        with pytest.warns(LiquidJaxWarning, match="No volume"):
            assert not read_for_model(build_parser().parse_args(line), target=False).volume.any()


def test_a_sparse_target_counts_only_its_known_rows():
    blocks = overfitting_checks.blocks(np.ones(5))
    check = overfitting_checks.overfitting_probability([{"blocks": blocks, "trades": None}] * 2)
    assert check == (None, "it takes at least 16 validation bars with a known target")
    y = np.where(np.arange(10_000) % 100, np.nan, 1.0)
    study = SimpleNamespace(settings=Settings.parse({}), dataset=SimpleNamespace(y=y), rows=...)
    study.layout = Layout.of_series(len(y))
    close = [{"status": "ok", "objective": loss, "val_loss": loss} for loss in (1.0, 1.02, 1.03)]
    assert Judge(study, space=None).members(close) == close[:2]  # Chance allows 0.25 / √100.


def test_a_column_that_ends_before_the_holdout_is_named_before_any_training(tmp_path):
    bars = dataclasses.replace(BARS, extra={"old": np.where(FRAME.index < 9000, SIGNAL, np.nan)})
    with (
        warnings.catch_warnings(action="error", category=LiquidJaxWarning),
        pytest.raises(LiquidJaxWarning, match="no value of 'old'"),
    ):
        train(bars, {"features.columns": ("old",)}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_reports_command_reads_another_market_as_the_run_did(files, tmp_path, monkeypatch):
    other = market.read_bars(files / "old.csv", interval="5m")
    bars = market.read_bars(files / "old.csv", also=[other])
    stored = identity("train", bars, Settings.parse(EVERYTHING))
    convert, command = map(shlex.split, command_line(stored, {}).replace("\\\n", "").splitlines())
    monkeypatch.chdir(tmp_path)
    assert main(convert[1:]) == 0
    assert "--also=other-1.parquet" in command
    assert fingerprint(market.read_bars("other-1.parquet")) == fingerprint(other)


def test_a_flag_may_give_a_year_as_a_date_and_numbers_as_names():
    given = {"split.holdout_from": 2020, "features.columns": "1,2", "target.column": 5, "seed": 3}
    settings = Settings.parse(split_overrides(flags(given))[1])
    assert (settings.features.columns, settings.target.column) == (("1", "2"), "5")
    assert (to_time(settings.split.holdout_from), settings.seed) == (np.datetime64("2020"), 3)


def test_a_better_constant_is_no_skill_at_an_own_target(tmp_path):
    label = NOISE[0] + np.linspace(0, 3, 12_000)
    bars = dataclasses.replace(BARS, extra={"x": NOISE[1], "label": label})
    config = {"features.columns": ("x",), "features.builtin": False, "target.column": "label"}
    model, rows = load_model(train(bars, config, tmp_path)), slice(10_000, 11_000)
    claim = Claim(
        {"forecast": 2.6 + 0.01 * NOISE[2, rows]},
        np.zeros(1000),
        model.target.references(bars, rows),
    )
    card = model.target.score(Panel.of(bars, rows), claim, model.rules)
    assert card.figures["r2"] > 0.5
    assert not card.verdict["skill"]


@pytest.mark.filterwarnings("ignore:.*know the future")
def test_a_leak_means_no_verdict_anywhere_and_the_run_keeps_every_warning(tmp_path):
    hours = FRAME.groupby(FRAME["time"].dt.floor("1h"))
    table = FRAME.assign(body=hours["close"].transform("last") / hours["open"].transform("first"))
    with pytest.warns(LiquidJaxWarning, match="exact duplicate"):
        bars = market.read_bars(pd.concat([table, table[:1]]))
    config = ONE | {"features.columns": ("body",), "features.builtin": False}
    run = train(bars[:9000], config, tmp_path / "run")
    kept = run.summary["warnings"]
    assert "exact duplicate" in kept[0]
    assert kept[-1].startswith("The column 'body' seems to know the future")
    page = html.unescape((run.path / "report.html").read_text()).partition("<h2>")[0]
    for shown in (page, html.unescape(run._repr_html_()), " ".join(str(run).split())):
        assert all(warning in shown for warning in kept)

    forecaster, later = liquidjax.load(run), bars.time[9000]
    assert forecaster.predict(bars, later)["leak"].all()
    search = config | {"search.particles": 1, "search.generations": 1, "space.hidden_size": (8, 8)}
    when = {"first": later, "every": "1y", "progress": False}
    walk = liquidjax.walk_forward(bars, search, tmp_path / "walk", **when)
    adapter = liquidjax.adapt(run, bars, tmp_path / "a", {"adapter.epochs": 1}, progress=False)
    assert walk.summary["warnings"][0] == adapter.summary["warnings"][0] == kept[0]
    verdicts = [each.summary["verdict"] for each in (run, walk, adapter)]
    for verdict in (*verdicts, forecaster.backtest(bars, later).verdict):
        assert (verdict["skill"], verdict["edge"]) == (False, False)
        assert verdict["text"].startswith("No verdict: the column 'body' seems to know the future")


def test_a_leak_is_warned_of_and_absent_trees_are_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    bars = dataclasses.replace(BARS, extra={"next": returns.future_return(BARS, 1)})[:3000]
    with pytest.warns(LiquidJaxWarning, match="'next' seems to know the future"):
        run = train(bars, {"features.columns": ("next",), "features.builtin": False}, tmp_path)
    assert "trees" not in run.summary["baselines"]
    assert "pip install" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"features.columns": ("mien",)}, "no column 'mien'. Did you mean 'mine'"),
        ({"target.column": "label"}, "no column 'label'"),
        ({"target.column": "early"}, "'early' has no number from 2020-01-16"),
        ({"target.column": "mine", "features.columns": ("Mine",)}, "cannot be in features.columns"),
        ({"target.column": "mine", "target.kind": "volatility"}, "not both"),
        ({"target.column": "mine", "backtest.long_only": True}, "long_only needs .* not traded"),
        ({"backtest.session": "23:10-23:50"}, "within backtest.session, 23:10-23:50 UTC"),
        ({"backtest.timezone": "New York"}, "backtest.timezone is 'New York'"),
        ({"backtest.volatility_target": 10}, "backtest.volatility_target must be"),
        ({"split.holdout_from": "15/01/2020"}, "split.holdout_from: '15/01/2020' is not a time"),
        ({"split.holdout_from": "2021-01-01"}, "holdout_from .* too few bars from then on"),
        ({"split.holdout_from": "2020-01-06T05:00"}, "holdout_from .* too few bars before it"),
    ],
)
def test_a_bad_column_session_or_date_is_refused_before_any_training(tmp_path, config, cause):
    bars = market.read_bars(FRAME.assign(early=np.where(FRAME.index < 9000, NOISE[0], np.nan)))
    with pytest.raises(LiquidJaxError, match=cause):
        train(bars, config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_holdout_may_start_at_any_kind_of_time():
    time = BARS.time[9000]
    tokyo = pd.Timestamp(time, tz="UTC").tz_convert("Asia/Tokyo")
    for given in (time, tokyo, tokyo.isoformat(), time - np.timedelta64(1, "s")):
        splits = Settings.parse({"split.holdout_from": given, "target.horizon": 5}).splits(BARS)
        assert (splits.folds[0].validation.stop, splits.holdout.start) == (9000 - 6, 9000)


def test_the_models_file_names_its_columns(own):
    description = models.read(own.path / "model").description
    assert description["notes"]["market"]["inputs"]["columns"] == ["mine", ODD]


@pytest.mark.parametrize("name", ["rules", "column"])
@pytest.mark.charts
def test_a_model_of_format_3_opens_and_forecasts(tmp_path, name):
    folder = shutil.copytree(FIXTURES / "format-3" / name, tmp_path / "run")
    bars = market.read_bars(FIXTURES / "format-1/bars.dbn.zst")
    rows = np.arange(len(bars))
    extra = {"wave": np.where(rows % 7, np.sin(rows), np.nan), "label": np.sin(rows + 1)}
    bars, run = dataclasses.replace(bars, extra=extra, also=[bars[::2]]), liquidjax.Run(folder)
    card = liquidjax.load(run).backtest(bars, start=run.holdout["time"][0])
    assert_forecasts_as_stored(card, run)
    assert "wave" in run.write_report().read_text()
