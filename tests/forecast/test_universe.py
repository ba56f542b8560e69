"""One model of many instruments, on invented universes with known answers."""

import dataclasses
import html
import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import DataError, market
from liquidjax.cli.main import main
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning import conclusion, importance
from liquidjax.market.bars import COLUMNS
from liquidjax.market.baselines import trees
from tests import small
from tests.compatibility.searches import FIXTURES
from tests.small import contents, flags, trials
from tests.universes import invent, long_table, replacing, scaled_from

pytestmark = [
    pytest.mark.usefixtures("blank_charts", "remembered_trees"),
    pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning"),
]

TINY = small.TINY | {"target.horizon": 2}
WHOLE = invent(8, 1500, follows=0.5, ragged=True)
KNOWN = WHOLE.between(end=WHOLE.time[1200])
KNOWN = market.Universe([bars for bars in KNOWN if bars.symbol != "S7"])  # It never sees S4 or S7.


def tune(data, folder, **config):
    changes = {key.replace("__", "."): value for key, value in config.items()}
    return liquidjax.tune(data, TINY | changes, folder, progress=False)


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    long_table(KNOWN).to_parquet(folder / "known.parquet")
    long_table(WHOLE).to_parquet(folder / "whole.parquet")
    known = market.read_universe(folder / "known.parquet")
    return tune(known, folder / "run", features__market_wide=True)


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    """With an own column, another market and a volatility target."""
    config = {"backtest__portfolio": "long_short", "backtest__volatility_target": 0.2}
    return tune(
        with_more(KNOWN), tmp_path_factory.mktemp("ranked"), features__columns=("wave",), **config
    )


def with_more(universe):
    also = [dataclasses.replace(invent(1, 1500, seed=9)["S0"], symbol="INDEX")]
    return market.Universe(
        [dataclasses.replace(b, extra={"wave": np.sin(b.volume)}, also=also) for b in universe]
    )


WHOLES = {"pooled": WHOLE, "ranked": with_more(WHOLE)}


def test_a_signal_that_all_share_is_found_by_both_portfolios(pooled, ranked):
    for run in (pooled, ranked):
        assert (run.summary["verdict"]["skill"], run.summary["verdict"]["edge"]) == (True, True)
        assert run.summary["holdout"]["cross_sectional_ic"] > 0.1
        assert [own["symbol"] for own in run.summary["instruments"]] == KNOWN.symbols
    by_time = ranked.holdout.groupby("time")["position"]
    assert by_time.sum().abs().max() < 1e-12 < by_time.max().min()


def test_it_is_found_in_names_that_the_model_never_saw(pooled):
    card = liquidjax.load(pooled).backtest(WHOLE, start=WHOLE.time[1200])
    unseen = card.rows[card.rows["symbol"] == "S7"]
    assert card.verdict["skill"]
    assert unseen["forecast"].corr(unseen["actual"]) > 0.2


def test_correlated_random_walks_seldom_claim_skill(tmp_path, monkeypatch):
    monkeypatch.setattr(conclusion, "report_html", lambda *_: "")
    monkeypatch.setattr(importance, "of_inputs", lambda *_: None)
    monkeypatch.setattr(trees, "why_unavailable", lambda: "It takes time.")
    config = {"search__particles": 1, "target__horizon": 1, "features__market_wide": True}
    runs = (tune(invent(6, 700, seed=n), tmp_path / str(n), **config) for n in range(40))
    assert sum(run.summary["verdict"]["skill"] for run in runs) <= 4


def test_validation_takes_the_market_wide_inputs_where_the_market_leads(tmp_path):
    run = tune(invent(12, 900, leads=0.8), tmp_path, target__horizon=1)
    choice = run.summary["market_wide"]
    assert choice["val_loss_with"] < 0.9 * choice["val_loss_without"]
    assert "market: return" in [each["name"] for each in run.summary["importance"]["inputs"]]


def test_days_that_close_apart_do_not_leak_through_them(pooled, tmp_path):
    zones = invent(8, 1500, early=3)
    run = tune(zones, tmp_path, target__horizon=1)
    assert not run.summary["market_wide"]["is_used"]
    assert "as if they closed earlier" in " ".join(str(run).split())
    assert run.summary["holdout"]["r2"] < 0.01
    card = liquidjax.load(pooled).backtest(zones, start=zones.time[1200])
    assert "market-wide inputs seem to know the future" in card.verdict["text"]


def test_a_search_that_dropped_them_goes_on_without_them(tmp_path, monkeypatch):
    choice = {"is_used": False, "val_loss_with": 2.0, "val_loss_without": 1.0}
    with monkeypatch.context() as patch:
        patch.setattr("liquidjax.forecast.tuning.market_wide.weigh", lambda *_: choice)
        tune(KNOWN, tmp_path / "dropped")
    run = tune(KNOWN, tmp_path / "dropped", search__generations=2)
    never = tune(KNOWN, tmp_path / "never", search__generations=2, features__market_wide=False)
    assert trials(run) == trials(never)
    assert "are not used" in str(run)
    assert len(liquidjax.load(run).predict(WHOLE["S7"])) == 1300


@pytest.mark.parametrize("name", ["pooled", "ranked"])
def test_changing_one_instruments_future_changes_nothing_earlier_of_any(name, request):
    forecaster, whole = liquidjax.load(request.getfixturevalue(name)), WHOLES[name]
    changed = scaled_from(whole["S0"], 1300, np.linspace(1.2, 2, 1500))
    before = forecaster.predict(whole)
    is_earlier = before["time"] < pd.Timestamp(WHOLE.time[1300], tz="UTC")
    for future in (changed, changed[:1300]):
        after = forecaster.predict(replacing(whole, future))
        pd.testing.assert_frame_equal(
            after[: is_earlier.sum()], before[is_earlier], check_exact=True
        )
        others = (table.loc[table["symbol"] == "S5", "position"] for table in (before, after))
        assert not np.array_equal(*others)


def test_the_holdout_has_no_say_in_the_search(pooled, tmp_path):
    changed = (scaled_from(b, b.time.searchsorted(KNOWN.time[960]), 1.3) for b in KNOWN)
    run = tune(market.Universe(list(changed)), tmp_path, features__market_wide=True)
    assert trials(run) == trials(pooled)
    assert run.summary["holdout"]["r2"] != pooled.summary["holdout"]["r2"]


@pytest.mark.parametrize("kind", ["return", "volatility"])
def test_one_instrument_is_a_universe_of_one(tmp_path, kind):
    alone = tune(WHOLE["S0"], tmp_path / "alone", target__kind=kind)
    one = tune(market.Universe([WHOLE["S0"]]), tmp_path / "one", target__kind=kind)
    assert trials(one) == trials(alone)
    pd.testing.assert_frame_equal(
        one.holdout.drop(columns="symbol"), alone.holdout, check_exact=True
    )
    assert alone.summary["holdout"].items() <= one.summary["holdout"].items()
    assert one.summary["intervals"] == alone.summary["intervals"]


def test_volatility_is_judged_against_each_instruments_own_mean(tmp_path):
    run = tune(invent(6, 900, ragged=True), tmp_path, target__kind="volatility")
    assert run.summary["holdout"]["ic"] > 0.3  # Some are calmer than others, and that is all.
    assert run.summary["holdout"]["r2"] < 0.03
    assert not run.summary["verdict"]["skill"]


@pytest.mark.parametrize("name", ["pooled", "ranked"])
def test_the_stream_equals_predict_as_members_come_and_go(name, request, tmp_path):
    forecaster, whole = liquidjax.load(request.getfixturevalue(name)), WHOLES[name]
    whole = replacing(whole, whole["S6"][1095:], whole["S2"][:1275])  # S4 lists at 1270.
    first, table, found = 1265, long_table(whole), []
    stream = forecaster.stream(whole.between(end=WHOLE.time[first]))
    for time in WHOLE.time[first:1480]:
        found.append(stream.update_all(time, table[table["time"] == time], also=whole.also))
        if len(found) % 100 == 10:
            stream.save(tmp_path / "stream")
            stream = forecaster.resume(tmp_path / "stream")
    expected = forecaster.predict(whole.between(end=WHOLE.time[1480]), start=WHOLE.time[first])
    found = pd.concat(found).reset_index()
    assert {"S4", "S6"} <= set(found["symbol"])
    pd.testing.assert_frame_equal(found, expected[found.columns], atol=2e-3, rtol=0)
    np.testing.assert_allclose(found["position"], expected["position"], atol=1e-9)


def test_a_time_that_is_refused_names_its_instrument_and_changes_nothing(pooled):
    stream, time = liquidjax.load(pooled).stream(KNOWN), WHOLE.time[1200]
    table = long_table(WHOLE.between(time, WHOLE.time[1201])).set_index("symbol")
    halved = table.copy()
    halved.loc["S5", ["open", "high", "low", "close", "volume"]] *= [0.5, 0.5, 0.5, 0.5, 2]
    for given, cause in [
        (halved, "S5: .* looks like a split"),
        (pd.concat([table, table]), "several bars of S0"),
        (table.drop(columns="low"), "no column 'low'"),
        (table.reset_index(drop=True), "no column `symbol`"),
        (table.rename({"S0": None}), "has no symbol"),
    ]:
        with pytest.raises(DataError, match=cause):
            stream.update_all(time, given)
    with pytest.raises(DataError, match="update_all"):
        stream.update(time, 1, 1, 1, 1, 1)
    expected = liquidjax.load(pooled).stream(KNOWN).update_all(time, table)["forecast"]
    found = stream.update_all(time, halved, settle={"S5": "adjust"})["forecast"]
    np.testing.assert_allclose(found, expected, atol=0.1)
    with pytest.raises(DataError, match="not after the last"):
        stream.update_all(time, table[:1].rename({"S0": "NEW"}))


def test_one_instrument_gets_an_adapter_of_its_own(pooled, tmp_path):
    contrary = dataclasses.replace(invent(1, 1500, follows=-0.6, seed=5)["S0"], symbol="S7")
    universe, config = replacing(WHOLE, contrary), {"adapter.learning_rate": 0.03}
    adapter = liquidjax.adapt(
        pooled, universe, tmp_path / "own", config, symbol="S7", progress=False
    )
    assert (adapter.summary["helped"], adapter.summary["symbol"]) == (True, "S7")
    forecaster = liquidjax.load(pooled, adapter)
    expected, time = forecaster.predict(universe), WHOLE.time[-1]
    assert set(expected["symbol"]) == {"S7"}
    found = forecaster.stream(universe.between(end=time)).update_all(
        time, long_table(universe.between(time))
    )
    np.testing.assert_allclose(found, expected[["forecast", "position"]][-1:], atol=1e-3)
    with pytest.raises(DataError, match="market-wide inputs"):
        forecaster.predict(contrary)


@pytest.mark.parametrize("update", ["none", "adapt", "refit"])
def test_a_walk_takes_members_that_come_and_go(tmp_path, update):
    config = TINY | {
        "features.market_wide": True,
        "adapter.epochs": 2,
        "adapter.learning_rate": 0.01,
    }
    schedule = {"first": WHOLE.time[1100], "every": "1y", "update": update, "progress": False}
    if update == "none":  # It is extended, by a file in which a new name has become long enough.
        shorter = market.read_universe(long_table(WHOLE), end=WHOLE.time[1400])
        liquidjax.walk_forward(shorter, config, tmp_path, **schedule)
    walk = liquidjax.walk_forward(
        market.read_universe(long_table(WHOLE)), config, tmp_path, **schedule
    )
    assert list(walk.periods["update"]) == ["tune", update]
    assert walk.summary["verdict"]["skill"]
    assert walk.periods["model.total_pnl_bps"].sum() == pytest.approx(walk.holdout["pnl_bps"].sum())
    frozen = liquidjax.load(tmp_path / "periods/0000/run").backtest(WHOLE, start=schedule["first"])
    figures = walk.summary["baselines"].get("frozen", walk.summary["holdout"])
    assert figures == pytest.approx(frozen.figures, rel=1e-3)


def test_the_commands_take_a_universe(pooled, tmp_path, capsys):
    run, whole = str(pooled.path), str(pooled.path.parent / "whole.parquet")
    later, out = ["--data", whole, "--start", str(WHOLE.time[1200])[:10]], str(tmp_path / "out.csv")

    def figures(*arguments):
        capsys.readouterr()
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert main(["predict", run, *later, "--out", out, "--symbol=S7"]) == 0
    assert set(pd.read_csv(out)["symbol"]) == {"S7"}
    assert main(["predict", run, *later, "--out", out]) == 0
    tested = figures("backtest", run, *later)
    scored = figures("score", out, "--data", whole, "--universe=all", "--config.target.horizon=2")
    for name in ("bars", "r2", "cross_sectional_ic", "total_pnl_bps", "turnover", "sharpe"):
        assert scored[name] == pytest.approx(tested[name])
    assert main(["refit", run, "--data", whole, "--out", str(tmp_path / "refit")]) == 0
    assert liquidjax.load(tmp_path / "refit").cut_off == WHOLE.time[-1]
    adapting = ["--symbol=S5", "--out", str(tmp_path / "own"), *flags({"adapter.epochs": 1})]
    assert main(["adapt", run, "--data", whole, *adapting]) == 0
    assert main(["sensitivity", run, "--symbol=S9"]) == 2


@pytest.mark.charts
def test_the_report_has_a_row_for_each_and_its_command_resumes_the_run(pooled, tmp_path):
    folder = shutil.copytree(pooled.path, tmp_path / "run")
    page = liquidjax.Run(folder).write_report().read_text()
    assert all(f'<th scope="row">{symbol}</th>' in page for symbol in KNOWN.symbols)
    command = html.unescape(page.split("<pre>")[1].split("</pre>")[0]).replace("\\\n", "")
    before = contents(folder)
    assert main([*shlex.split(command)[1:], "--workdir", str(folder)]) == 0
    assert contents(folder) == before


def test_a_large_universe_changes_only_the_defaults_that_were_not_chosen():
    large = market.Universe([dataclasses.replace(WHOLE["S0"], symbol=str(n)) for n in range(70)])
    chosen = Settings.parse({"train.windows_per_epoch": 7})
    assert chosen.suited_to(large).train.windows_per_epoch == 7
    assert Settings.parse(None).suited_to(large) != Settings.parse(None)
    assert Settings.parse(None).suited_to(KNOWN) == Settings.parse(None)


def test_what_was_stored_before_universes_forecasts_as_it_did_and_goes_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "5ebf5ed/market", tmp_path / "stored")
    bars, expected = (
        market.read_bars(FIXTURES / "40c9f3c/bars.dbn.zst"),
        pd.read_csv(folder / "forecasts.csv"),
    )
    stream = liquidjax.load(folder / "walk/periods/0000/run").resume(folder / "stream.npz")
    found = [
        stream.update(*bar) for bar in zip(*(getattr(bars, n)[-50:] for n in COLUMNS), strict=True)
    ]
    np.testing.assert_allclose(found, expected[["forecast", "position"]], atol=1e-4)

    stored, old = (
        json.loads((folder / "walk" / n).read_text()) for n in ("walk.json", "summary.json")
    )
    for stop in (-100, None):
        walk = liquidjax.walk_forward(
            bars[:stop], stored["config"], folder / "walk", **stored["walk"], progress=False
        )
        if stop:  # It has no report, so it is scored again.
            assert walk.summary["holdout"] == pytest.approx(old["holdout"], rel=1e-12)
            assert walk.summary["intervals"] == old["intervals"]
    assert walk.summary["holdout"]["bars"] == old["holdout"]["bars"] + 100
