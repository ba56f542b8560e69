import dataclasses
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, cfc, lora, market
from liquidjax.forecast.adapters import adapting
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.market.bars import COLUMNS, PRICES, elapsed
from liquidjax.market.returns import future_return
from liquidjax.market.times import iso, to_time
from tests import compiling
from tests.small import SMALL, contents

pytestmark = pytest.mark.usefixtures("blank_charts")

FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD_RUN, OLD_ADAPTER = FIXTURES / "format-1/run", FIXTURES / "forecaster-adapter-1/adapter"
FLIP, NEW, LATER = 30_000, 40_000, 60_000
BRIEF = {"adapter.epochs": 2, "adapter.learning_rate": 1e-2}


def adapt(*arguments, **options):
    return liquidjax.adapt(*arguments, progress=False, **options)


def factors(path):
    return jax.tree.leaves(lora.load(path).adapter)


def r2(actual, forecast):
    return 1 - np.sum((actual - forecast) ** 2) / np.sum(actual**2)


@pytest.fixture(scope="module")
def flipped():
    return market.simulate(LATER, flip_at=FLIP, seed=7)


@pytest.fixture(scope="module")
def stale(flipped, tmp_path_factory):
    """A model of the market before the flip."""
    sizes = {"hidden_size": 32, "backbone_depth": 1, "learning_rate": 5e-3, "tau_max": 5.0}
    config = {"hyperparameters": sizes, "train.epochs": 10}
    folder = tmp_path_factory.mktemp("stale")
    return liquidjax.train(flipped.bars[:FLIP], config, folder, progress=False)


@pytest.fixture(scope="module")
def head(stale, flipped, tmp_path_factory):
    before = contents(stale)
    with compiling.optimized():
        adaptation = adapt(stale, flipped.bars[:NEW], tmp_path_factory.mktemp("head"))
    assert contents(stale) == before
    return adaptation


@pytest.fixture(scope="module")
def cell(stale, flipped, tmp_path_factory):
    config = liquidjax.default_config()
    config.adapter.targets = "cell"
    with compiling.optimized():
        return adapt(stale, flipped.bars[:NEW], tmp_path_factory.mktemp("cell"), config)


@pytest.fixture(scope="module")
def few():
    """The format 1 run's cut-off is among the first thousand of these."""
    return market.simulate(1500, strength=0.3, seed=5).bars


def test_the_simulated_signal_reverses_at_the_flip_and_not_before(flipped):
    plain = market.simulate(LATER, seed=7)
    np.testing.assert_array_equal(flipped.bars.close[:FLIP], plain.bars.close[:FLIP])
    assert flipped.bars.close[FLIP] != plain.bars.close[FLIP]
    actual = future_return(flipped.bars, 1)
    push = np.r_[0, actual[:-1]] * np.log(flipped.bars.volume / 1000)
    for rows, sign in ((slice(FLIP - 1), 1), (slice(FLIP, -1), -1)):
        assert sign * np.corrcoef(push[rows], actual[rows])[0, 1] > 0.15
        assert r2(actual[rows], flipped.signal[rows]) == pytest.approx(0.1, abs=0.015)
    with pytest.raises(LiquidJaxError, match="flip_at"):
        market.simulate(100, flip_at=100)


@pytest.mark.parametrize(("which", "targets"), [("head", 1), ("cell", 4)])
def test_default_settings_regain_45_percent_of_a_flipped_signal(
    stale, flipped, request, which, targets
):
    adaptation, bars = request.getfixturevalue(which), flipped.bars[NEW - 1000 :]
    frozen, ours = (
        liquidjax.load(stale, adapter).backtest(bars, start=flipped.bars.time[NEW]).rows
        for adapter in (None, adaptation)
    )
    true = r2(ours["actual"], flipped.signal[NEW:][: len(ours)])
    assert r2(frozen["actual"], frozen["forecast"]) < 0
    assert r2(ours["actual"], ours["forecast"]) >= 0.45 * true
    assert [f.rank for f in lora.load(adaptation).adapter.values()] == [4] * targets
    assert adaptation.summary["helped"]
    assert "Adapting helped" in str(adaptation)


def test_the_report_is_the_backtest_of_the_bars_kept_back(stale, head, flipped):
    bars, summary = flipped.bars[:NEW], head.summary
    spans = [(p["first_time"], p["last_time"]) for p in summary["parts"].values()]
    rows = [(30_000, 36_397), (36_400, 37_997), (38_000, 39_997)]
    assert spans == [tuple(iso(bars.time[list(pair)])) for pair in rows]
    with warnings.catch_warnings(action="error"):
        for name, adapter in (("frozen", None), ("adapted", head)):
            card = liquidjax.load(stale, adapter).backtest(bars, start=bars.time[38_000])
            assert card.figures == summary["holdout"][name]
    assert lora.load(head).metadata == summary
    assert summary["best"]["val_loss"] == min(c["val_loss"] for c in summary["candidates"])
    for candidate in summary["candidates"]:
        assert candidate["positions"] == 6398 * candidate["epochs"]


@pytest.mark.usefixtures("optimized")
def test_bars_kept_back_choose_nothing_and_old_bars_only_warm_up(stale, head, flipped, tmp_path):
    """Here the signal flips back for the bars kept back, so the adapter must be seen to fail."""
    other, bars = market.simulate(LATER, seed=7).bars, flipped.bars[:NEW]
    row = np.arange(NEW)
    is_replaced = (row < FLIP - 300) | (row >= 38_000)
    level = np.where(row < FLIP, 1, bars.close[37_999] / other.close[37_999])
    prices = {
        name: np.where(is_replaced, level * getattr(other, name)[:NEW], getattr(bars, name))
        for name in ("open", "high", "low", "close")
    }
    again = adapt(stale, dataclasses.replace(bars, **prices)[FLIP - 250 :], tmp_path)
    jax.tree.map(np.testing.assert_array_equal, factors(again), factors(head))
    assert not again.summary["helped"]
    assert again.summary["text"].startswith("Adapting did not help:")
    assert again.summary["text"].endswith("Keep the frozen model.")


@pytest.mark.parametrize(
    ("p_values", "words"),
    [
        ({"frozen": 0.2}, "did not help reliably"),
        ({"frozen": 0.001, "earlier": 0.7}, "did not help: .* Keep the earlier adapter"),
        ({"frozen": 0.001, "earlier": 0.01}, "helped: .* and the earlier adapter"),
    ],
)
def test_helping_means_beating_every_rival_by_more_than_chance(p_values, words):
    assert pd.Series(adapting.judge(p_values)).str.contains(words).item()


def test_an_adapter_that_has_learnt_nothing_changes_no_weight(stale, flipped, tmp_path):
    model = load_model(stale)
    config = {"adapter.targets": "cell", "adapter.learning_rate": 1e-30, "adapter.epochs": 1}
    adapter = adapt(stale, flipped.bars[: FLIP + 500], tmp_path, config)
    assert all(each.a.any() for each in lora.load(adapter).adapter.values())
    merged = liquidjax.load(stale, adapter).params
    jax.tree.map(np.testing.assert_array_equal, merged, model.params)


def test_merged_unmerged_and_live_forecasts_agree_over_a_long_sequence(stale, cell, flipped):
    model, bars = load_model(stale), flipped.bars[NEW:]
    spec, params = model.networks[0].spec, model.params
    x = model.scaling.apply(market.compute_features(bars))[200:]
    affine = lora.affine(lora.restore(cell, params).adapter)
    hidden, _ = cfc.unroll(spec, params, x, elapsed(bars)[200:], affine=affine)
    outputs = np.asarray(cfc.readout(spec, params, hidden, affine=affine))[:, 0]
    unmerged = model.target.frame(bars).restore(outputs, slice(200, None))

    forecaster = liquidjax.load(stale, adapter=cell)
    np.testing.assert_allclose(forecaster.predict(bars)["forecast"], unmerged, atol=1e-3)
    stream = forecaster.stream(bars[:-1])
    live, _ = stream.update(*(getattr(bars, name)[-1] for name in COLUMNS))
    assert live == pytest.approx(unmerged[-1], abs=1e-3)


def test_bars_that_the_adapter_saw_get_a_warning_and_no_verdict(stale, head, flipped):
    bars, forecaster = flipped.bars[36_000:NEW], liquidjax.load(stale, head)
    assert forecaster.cut_off == to_time(head.summary["last_seen"]) == flipped.bars.time[37_999]
    with pytest.warns(LiquidJaxWarning, match="1,800 of these bars .* model or its adapter"):
        forecaster.predict(bars)
    with pytest.warns(LiquidJaxWarning, match="^1 of these bars"):
        card = forecaster.backtest(bars, start=forecaster.cut_off)
    assert card.verdict["text"].startswith("No verdict")


@pytest.mark.usefixtures("optimized")
def test_continuing_starts_from_the_earlier_factors_and_after_its_bars(
    stale, head, flipped, tmp_path
):
    bars, before = flipped.bars[:48_000], contents(head)
    crawl = {"adapter.learning_rate": (1e-9, 2e-9, 3e-9), "adapter.epochs": 1}
    later = adapt(stale, bars, tmp_path, crawl, adapter=head)
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), factors(later), factors(head)
    )
    assert later.summary["parts"]["train"]["first_time"] == iso(bars.time[38_000])
    assert later.summary["last_seen"] == iso(bars.time[45_999])
    earlier = liquidjax.load(stale, head).backtest(bars, start=bars.time[46_000])
    assert later.summary["holdout"]["earlier"] == earlier.figures
    assert contents(head) == before


def test_ranks_and_rates_train_together_as_they_would_alone(few, tmp_path):
    config = BRIEF | {"adapter.targets": "input, head", "adapter.alpha": 2.0}
    several = {"adapter.rank": (1, 3), "adapter.learning_rate": (1e-2, 1e30)}
    together = adapt(OLD_RUN, few, tmp_path / "together", config | several).summary["candidates"]
    alone = adapt(OLD_RUN, few, tmp_path / "alone", config | {"adapter.rank": 1})
    best = alone.summary["best"]
    assert [(c["rank"], c["status"]) for c in together] == [
        (rank, status) for rank in (1, 3) for status in ("ok", "diverged")
    ]
    assert together[0] == best | {"val_loss": pytest.approx(best["val_loss"], rel=1e-5)}
    assert together[2]["val_loss"] != pytest.approx(together[0]["val_loss"], rel=1e-4)
    found = {path: f.scale for path, f in lora.load(alone).adapter.items()}
    assert found == {"input.kernel": 2, "readout.kernel": 2}

    with pytest.raises(LiquidJaxError, match="diverged, so nothing was saved"):
        adapt(
            OLD_RUN,
            few,
            tmp_path / "no",
            config | {"adapter.rank": 1, "adapter.learning_rate": 1e30},
        )
    assert not (tmp_path / "no").exists()


def test_a_model_without_memory_is_trained_on_the_forecasts_that_it_makes(few, tmp_path):
    model = dataclasses.replace(load_model(OLD_RUN), sequence_length=1, has_memory=False)
    model.save(tmp_path / "model")
    summary = adapt(tmp_path / "model", few, tmp_path / "adapter", BRIEF).summary
    part = summary["parts"]["validation"]
    rows = slice(first := few.time.searchsorted(to_time(part["first_time"])), first + part["bars"])
    with pytest.warns(LiquidJaxWarning):
        table = liquidjax.load(tmp_path, tmp_path / "adapter").predict(
            few[: rows.stop], part["first_time"]
        )
    errors = (future_return(few, 1)[rows] - table["forecast"]) / model.target.frame(few).unit[rows]
    assert summary["best"]["val_loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)


@pytest.mark.parametrize("clip", [0.0, 0.5])
def test_an_adapter_learns_under_its_runs_clip(few, tmp_path, clip):
    """A jump follows a flat spell, both in training and in validation."""
    prices = {name: getattr(few, name).copy() for name in PRICES}
    for row in (1150, 1370):
        level = prices["close"][row - 71]
        jump = 1.001 * level / prices["open"][row]
        for price in prices.values():
            price[row - 70 : row] = level
            price[row:] *= jump
    bars = dataclasses.replace(few, **prices)
    sizes = {"hidden_size": 20, "backbone_depth": 1, "signal_low_bps": 0.5}
    config = {"hyperparameters": sizes, "train": {"epochs": 1, "sequence_length": 1}}
    run = liquidjax.train(
        bars[:1000], config | {"target.clip": clip}, tmp_path / "run", progress=False
    )
    adaptation = adapt(run, bars, tmp_path / "adapter", BRIEF)

    rows = slice(1320, 1398)
    assert adaptation.summary["parts"]["validation"]["first_time"] == iso(bars.time[rows.start])
    with pytest.warns(LiquidJaxWarning, match="trained or selected"):
        table = liquidjax.load(run, adaptation).predict(bars[: rows.stop], bars.time[rows.start])
    unit = load_model(run).target.frame(bars).unit[rows]
    scaled = future_return(bars, 1)[rows] / unit
    assert abs(scaled).max() > 10  # Beyond the default clip.
    errors = (scaled.clip(-clip, clip) if clip else scaled) - table["forecast"] / unit
    assert adaptation.summary["best"]["val_loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)


def test_a_refitted_ensemble_of_volatility_models_adapts(bars, tmp_path):
    """After the refit's bars, volatility comes in bursts, which gives the adapter much to learn."""
    row, log = np.arange(len(bars)), np.log(bars.close)
    gain = np.where((row >= 7000) & (row % 80 < 40), 4, 1)
    close = np.exp(log[0] + np.cumsum(gain * np.diff(log, prepend=log[0])))
    prices = {name: close * (getattr(bars, name) / bars.close) ** gain for name in PRICES}
    bars = dataclasses.replace(bars, **prices)
    config = SMALL | {"search.generations": 1, "search.ensemble": 2, "train.epochs": 1}
    config |= {"target.kind": "volatility", "target.horizon": 5}
    run = liquidjax.tune(bars[:6000], config, tmp_path / "run", progress=False)
    liquidjax.refit(run, bars[:7000], tmp_path / "refit", progress=False)
    adaptation = adapt(tmp_path / "refit", bars, tmp_path / "adapter", {"adapter.epochs": 10})
    updates = lora.analyse(lora.load(adaptation).adapter)
    assert {path for path in updates if updates[path].norm > 0} == {
        "readout.kernel",
        "companion_0.readout.kernel",
    }
    summary = adaptation.summary
    assert summary["parts"]["train"]["first_time"] == iso(bars.time[7000])
    assert summary["holdout"]["adapted"]["r2"] > summary["holdout"]["frozen"]["r2"]
    assert summary["helped"]
    card = liquidjax.load(tmp_path / "refit", adaptation).backtest(bars, start=bars.time[9400])
    assert card.figures == summary["holdout"]["adapted"]
    assert "R² against the mean" in str(adaptation)


@pytest.mark.filterwarnings("ignore:.* of these bars")
def test_a_stored_adapter_of_a_format_1_run_still_forecasts_and_continues(few, tmp_path):
    bars = market.read_bars(FIXTURES / "format-1/bars.dbn.zst")
    stored = pd.read_csv(OLD_ADAPTER.with_name("forecasts.csv"))["forecast"]
    frozen, ours = (
        liquidjax.load(OLD_RUN, adapter).predict(bars, bars.time[-20])["forecast"]
        for adapter in (None, OLD_ADAPTER)
    )
    np.testing.assert_allclose(ours, stored, atol=1e-4)
    assert abs(frozen - stored).mean() > 0.01
    later = adapt(OLD_RUN, few, tmp_path, BRIEF | {"adapter.rank": (2, 8)}, adapter=OLD_ADAPTER)
    assert {(f.rank, f.alpha) for f in lora.load(later).adapter.values()} == {(2, 3)}
    assert "earlier" in str(later)


def test_a_float32_model_adapts_in_64_bit_mode_and_stays_float32(few, tmp_path, float64):
    adaptation = adapt(OLD_RUN, few, tmp_path, BRIEF | {"adapter.targets": "cell"})
    assert {leaf.dtype.name for leaf in factors(adaptation)} == {"float32"}
    assert all(leaf.any() for leaf in factors(adaptation))


def test_adapter_keys_never_stop_a_run_from_resuming(run, bars, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    config = run.config
    config.adapter.rank, config.adapter.targets = 8, "cell"
    assert liquidjax.tune(bars, config, tmp_path / "run", progress=False).summary == run.summary


def test_an_adapter_made_by_hand_loads_with_a_warning(tmp_path):
    params = liquidjax.load(OLD_RUN).params
    record = lora.capture(lora.load(OLD_ADAPTER).adapter, params, lora.fingerprint(params, "mine"))
    lora.save(tmp_path, record)
    with pytest.warns(LiquidJaxWarning, match="does not say which bars"):
        assert liquidjax.load(OLD_RUN, tmp_path).cut_off == liquidjax.load(OLD_RUN).cut_off


def test_the_fewest_new_bars_are_as_the_refusal_says(few, tmp_path):
    with pytest.raises(LiquidJaxError, match=r"Too few new bars: 157 .* at least 158"):
        adapt(OLD_RUN, few, tmp_path, start=few.time[-157])
    summary = adapt(OLD_RUN, few, tmp_path, BRIEF, start=few.time[-158]).summary
    assert [part["bars"] for part in summary["parts"].values()] == [99, 23, 30]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"config": {"adapter.rank": 0}}, "adapter.rank must be a whole number, at least 1"),
        ({"config": {"adapter.rank": ()}}, "adapter.rank is empty"),
        ({"config": {"adapter.learning_rate": (0.1, -1)}}, "adapter.learning_rate"),
        ({"config": {"adapter.holdout": 0}}, "adapter.holdout"),
        ({"config": {"adapter.targets": "reedout"}}, "Did you mean 'readout'"),
        ({"config": {"adapter.targets": 3}}, "adapter.targets must be a name or other text; got 3"),
        ({"config": {"adapter.window": 1}}, "one bar cannot train"),
        ({"config": {"adapter.rank": 4}, "adapter": OLD_ADAPTER}, "has rank 2, not 4"),
        ({"config": {"adapter.alpha": 1}, "adapter": OLD_ADAPTER}, "has alpha 3.0, not 1"),
        ({"config": {"adapter.targets": "head"}, "adapter": OLD_ADAPTER}, "has targets"),
        ({"adapter": FIXTURES / "adapter-1"}, "belongs to another base"),
        ({"bars": market.simulate(500).bars}, "No bar is after the cut-off"),
        ({"bars": "bars.csv"}, "Expected bars"),
        ({"start": "2030-01-01"}, "No bar is left"),
    ],
)
def test_mistakes_are_named_and_write_nothing(few, tmp_path, change, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        adapt(**{"run": OLD_RUN, "bars": few, "out": tmp_path / "new" / "out"} | change)
    assert not list(tmp_path.iterdir())
