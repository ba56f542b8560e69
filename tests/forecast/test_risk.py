"""Models of volatility and of quantiles, on a GARCH process whose answers are known."""

import html
import json

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import ConfigError
from liquidjax.cli.main import main
from liquidjax.market.bars import COLUMNS
from tests import garches, small
from tests.universes import long_table, replacing, scaled_from

pytestmark = [
    pytest.mark.usefixtures("blank_charts", "remembered_trees"),
    pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning"),
]

TINY = small.TINY | {"features.market_wide": False}
WHOLE, DEVIATIONS = garches.simulate(6000, 3)
KNOWN, BARS = WHOLE.between(end=WHOLE.time[5000]), WHOLE["G0"]
NAMES = {"quantiles": [f"q{level}" for level in garches.LEVELS]}
NAMES["volatility"] = ["forecast", "volatility_bps"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def tune(kind):
        folder = tmp_path_factory.mktemp(kind)
        return liquidjax.tune(KNOWN, TINY | {"target.kind": kind}, folder, progress=False)

    return {kind: tune(kind) for kind in NAMES}


def test_the_quantiles_are_near_the_true_ones_and_never_cross(runs):
    run, names = runs["quantiles"], NAMES["quantiles"]
    truth = garches.truth(WHOLE, DEVIATIONS)
    truth["time"] = truth["time"].dt.tz_localize("UTC")
    ours, true = run.holdout[names], run.holdout[["time", "symbol"]].merge(truth)[names]
    assert (np.diff(ours) >= 0).all()
    assert (np.abs(ours / true - 1)[["q0.01", "q0.05", "q0.95", "q0.99"]].median() < 0.12).all()
    assert run.summary["against_garch"]["share"] < 1.01
    below = [own["below"] for own in run.summary["holdout"]["coverage"]]
    np.testing.assert_allclose(below, true.gt(run.holdout["actual"], axis=0).mean(), 0.04, 0.005)
    assert set(run.summary["baselines"]) == {"history", "har", "garch"}


def test_the_square_of_the_volatility_is_unbiased_where_the_logs_is_not(runs):
    run = runs["volatility"]
    rows = run.holdout
    true = [DEVIATIONS[symbol] for symbol in KNOWN.symbols]
    true = np.transpose(true)[WHOLE.time.searchsorted(rows["time"].dt.tz_localize(None).unique())]
    assert np.mean((true.ravel() / rows["volatility_bps"]) ** 2) == pytest.approx(1, abs=0.1)
    assert np.mean((true.ravel() / np.exp(rows["forecast"])) ** 2) > 2
    assert run.summary["against_garch"]["share"] < 1.05


def test_the_move_while_an_instrument_was_away_is_no_part_of_its_risk(runs):
    forecaster, is_there = liquidjax.load(runs["volatility"]), np.arange(500) // 80 != 4
    calm, jumped = (scaled_from(BARS[:500], 400, factor)[is_there] for factor in (1, 1.45))
    universes = [replacing(WHOLE.between(end=WHOLE.time[500]), bars) for bars in (calm, jumped)]
    expected, found = (forecaster.predict(universe) for universe in universes)
    np.testing.assert_allclose(found["volatility_bps"], expected["volatility_bps"], rtol=1e-5)
    back = WHOLE.time[400]
    stream = forecaster.stream(universes[1].between(end=back))
    live = stream.update_all(back, long_table(universes[1].between(back))[:3], settle="keep")
    then = found[found["time"].dt.tz_localize(None) == back]
    np.testing.assert_allclose(live["volatility_bps"], then["volatility_bps"], rtol=1e-4)


def test_the_clip_does_not_cut_the_tails(tmp_path):
    config = TINY | {"target.kind": "quantiles", "target.quantiles": (0.99, 0.01), "target.clip": 1}
    run = liquidjax.train(
        BARS, config | {"hyperparameters.hidden_size": 8}, tmp_path, progress=False
    )
    assert list(run.holdout.columns[:3]) == ["time", "q0.01", "q0.99"]
    assert run.summary["holdout"]["coverage"][0]["below"] < 0.025


@pytest.mark.parametrize("kind", NAMES)
def test_predict_the_stream_and_the_export_give_the_holdouts(runs, kind, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    forecaster, names, holdout = liquidjax.load(runs[kind]), NAMES[kind], runs[kind].holdout
    table = forecaster.predict(KNOWN, start=holdout["time"][0])
    np.testing.assert_allclose(table[names][: len(holdout)], holdout[names], atol=1e-3)

    bars = BARS[:260]
    expected = forecaster.predict(bars)[names].to_numpy()
    forecaster.stream(bars[:230]).save(tmp_path / "stream")
    stream = forecaster.resume(tmp_path / "stream")
    for row in range(230, 240):
        decision = stream.update(*(getattr(bars, name)[row] for name in COLUMNS[:-1]))
        np.testing.assert_allclose([decision[n] for n in names], expected[row - 200], atol=1e-3)
    forecast, position = decision
    assert np.isnan(position)
    assert np.ravel(forecast)[0] == decision[names[0]]
    last = long_table(WHOLE.between(WHOLE.time[240], WHOLE.time[241]))
    decisions = forecaster.stream(WHOLE.between(end=WHOLE.time[240])).update_all(
        bars.time[240], last
    )
    np.testing.assert_allclose(decisions.loc["G0", names], expected[40], atol=1e-3)

    forecaster.export(tmp_path / "model.onnx")
    session, state = runtime.InferenceSession(tmp_path / "model.onnx"), forecaster.model.start()
    squares = (1e4 * np.log(bars.close / bars.open)) ** 2
    for row, features in enumerate(liquidjax.market.compute_features(bars)[200:], 200):
        dt = (bars.time[row] - bars.time[row - 1]) / bars.interval
        given = {"dt": dt, "volatility": squares[row - 65 : row + 1].mean() ** 0.5}
        given = {name: np.float32([value]) for name, value in given.items()}
        state, *found = session.run(
            ["next_state", *names], given | {"features": features, "state": state}
        )
        np.testing.assert_allclose(np.ravel(found), expected[row - 200], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "loss"), [("quantiles", "pinball"), ("volatility", "variance_ratio")]
)
def test_they_backtest_score_refit_and_adapt(runs, kind, loss, tmp_path, capsys):
    run, data, out = runs[kind], tmp_path / "bars.parquet", tmp_path / "forecasts.csv"
    long_table(WHOLE).to_parquet(data)
    given = [str(run.path), f"--data={data}", f"--start={WHOLE.time[5000]}"]
    for _ in range(2):  # It replaces its own output.
        assert main(["predict", *given, f"--out={out}"]) == 0
    assert main(["backtest", *given, "--json"]) == 0
    tested = json.loads(capsys.readouterr().out)
    assert main(["score", str(out), f"--data={data}", "--universe=all", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[loss] == pytest.approx(tested[loss])

    refitted = liquidjax.refit(run, WHOLE, tmp_path / "refit", progress=False)
    again = refitted.backtest(WHOLE, WHOLE.time[5000]).figures
    assert again[loss] == pytest.approx(tested[loss], rel=0.05)
    config = {"adapter.learning_rate": 0.01, "adapter.epochs": 2}
    adapted = liquidjax.adapt(run, WHOLE, tmp_path / "adapter", config, progress=False)
    figures = {name: own[loss] for name, own in adapted.summary["holdout"].items()}
    assert figures["adapted"] != figures["frozen"] == pytest.approx(figures["adapted"], rel=0.05)
    assert "Adapting" in str(adapted)


@pytest.mark.charts
def test_quantiles_walk_forward_and_the_report_draws_them(tmp_path):
    config = TINY | {"target.kind": "quantiles", "target.horizon": 3}
    schedule = {"first": BARS.time[4000], "every": "4y", "update": "refit"}
    walk = liquidjax.walk_forward(BARS, config, tmp_path, **schedule, progress=False)
    assert set(walk.summary["baselines"]) == {"frozen", "history", "har", "garch"}
    assert walk.periods["model.d2"].notna().all()
    assert "Kupiec" in str(walk)
    page = html.unescape((tmp_path / "report.html").read_text())
    for title in ("The quantiles and the returns", "Returns below the 1% quantile", "Calibration"):
        assert f"Chart: {title}" in page


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"target.kind": "quantiles", "target.quantiles": (1, 5)}, "below 1"),
        ({"target.kind": "quantiles", "target.quantiles": 0}, "above 0"),
        ({"target.quantiles": (0.1, 0.9)}, "without target.kind=quantiles"),
    ],
)
def test_bad_levels_are_refused(config, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        liquidjax.tune(BARS, config, tmp_path)


def test_compare_corrects_for_the_runs_of_one_holdout(runs, tmp_path, capsys):
    bars = liquidjax.market.simulate(3000, strength=0.1).bars
    config = TINY | {"hyperparameters.hidden_size": 8}
    seeds = [
        liquidjax.train(bars, config | {"seed": seed}, tmp_path / str(seed), progress=False)
        for seed in range(3)
    ]
    stored = seeds[0].summary | {"verdict": {"skill": True, "edge": False, "text": "Skill"}}
    stored["holdout"] |= {"p_value": 0.001, "hodrick_p_value": 0.04}
    (tmp_path / "0/summary.json").write_text(json.dumps(stored))
    folders = [str(run.path) for run in (*seeds, seeds[0], *runs.values())]
    assert main(["compare", *folders, "--json"]) == 0
    returns, risk = json.loads(capsys.readouterr().out)["holdouts"]

    assert (returns["looks"], risk["looks"], risk["seeds"]) == (3, 2, [])
    p_values = [run["p_value"] for run in returns["runs"]]
    best = returns["runs"][np.argmin(p_values)]
    assert best["corrected_p_value"] == pytest.approx(3 * min(p_values))
    assert returns["runs"][0]["skill"] == (returns["runs"][0]["corrected_p_value"] < 0.05)
    r2 = pd.Series([run.summary["holdout"]["r2"] for run in seeds])
    spread = returns["seeds"][0]["figures"]["r2"]
    assert spread == pytest.approx(r2.agg(["mean", "std", "min", "max"]).to_dict())
    assert "Over 3 seeds" in str(liquidjax.compare(*folders))
    assert main(["compare", str(tmp_path)]) == 2
