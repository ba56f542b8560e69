"""`model.cell` on markets."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import LiquidJaxError, cfc, lora, market
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.market.bars import elapsed
from liquidjax.networks import BUILT_IN, CfC, Network, Steps
from tests.compiling import compilations

FIXTURE = Path(__file__).parents[1] / "fixtures/format-3/lstm"


def in_pieces(model, x, dt):
    """The outputs and the last state, which is handed on every 16 steps."""
    outputs, state = [], model.start()
    for first in range(0, len(x), 16):
        found, state = model.unroll(state, x[first : first + 16], dt[first : first + 16])
        outputs.append(found)
    return np.concatenate(outputs), state


def test_another_cell_is_searched_adapted_and_refitted(bars, tmp_path):
    config = {
        "model.cell": "gru",
        "search": {"particles": 2, "generations": 1, "ensemble": 2},
        "space": {"hidden_size": (9, 16), "batch_size": (17, 32), "learning_rate": (0.01, 0.02)},
        "train.epochs": 3,
    }
    run = liquidjax.tune(bars[:8000], config, tmp_path / "run", progress=False)
    assert not {"backbone_depth", "tau_max"} & set(run.trials)
    assert run.summary["holdout"]["r2"] > 0.01
    assert "hz" in liquidjax.load(run).params["cell"]

    small = {"adapter": {"targets": "cell", "learning_rate": 0.01, "epochs": 1}}
    adapter = liquidjax.adapt(run, bars, tmp_path / "adapter", small, progress=False)
    changes = lora.load(adapter).adapter
    assert all(changes[path].b.any() for path in ("cell.hz.kernel", "companion_0.readout.kernel"))

    refitted = liquidjax.refit(run, bars[:9000], tmp_path / "refit", progress=False)
    assert refitted.backtest(bars, start=bars.time[9000]).figures["r2"] > 0


@pytest.mark.parametrize("cell", ["lstm", "ltc"])
def test_a_stored_cell_forecasts_as_the_swarm_unrolls_it(run, bars, tmp_path, cell):
    model, family = load_model(run), BUILT_IN[cell]
    spec = family.spec({"hidden_size": 3}, len(model.inputs.names), 1)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype("f"), family.shapes(spec))
    dataclasses.replace(model, networks=(Network(family, spec, params),)).save(tmp_path)
    x, dt = model.inputs.compute(bars[:250])[200:], elapsed(bars[:50]) * rng.uniform(1, 3, 50)

    stored = ForecastModel.load(tmp_path)
    found, _ = in_pieces(stored, x, dt)
    steps = Steps(model.scaling.apply(x), dt.astype("f"))
    [traced] = family.traced(spec, [spec])
    expected, _ = jax.jit(family.scan, static_argnums=0)(
        spec, params, traced, stored.start(), steps
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_unlike_cfcs_forecast_as_they_do_alone_and_share_one_program(run, bars):
    model, rng = load_model(run), np.random.default_rng(0)
    x, dt = model.inputs.compute(bars[:250])[200:], rng.uniform(1, 3, 50)
    for units, tau_max in ((3, 2.0), (29, 11.0)):
        spec = cfc.Spec(x.shape[1], units, 1, tau_max=tau_max, mixed_memory=True)
        shapes = (family := CfC(mixed_memory=True)).shapes(spec)
        params = jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype("f"), shapes)
        model = dataclasses.replace(model, networks=(Network(family, spec, params),))

        with compilations() as compiled:
            found, state = in_pieces(model, x, dt)
        hidden, last = cfc.unroll(spec, params, model.scaling.apply(x), dt)
        np.testing.assert_allclose(found, cfc.readout(spec, params, hidden), atol=1e-5)
        np.testing.assert_allclose(state, last, atol=1e-5)
    assert not compiled  # For the second.


def test_a_stored_lstm_opens_and_forecasts():
    bars = market.read_bars(FIXTURE.parents[1] / "format-1/bars.dbn.zst")
    stored = pd.read_csv(FIXTURE / "holdout.csv")
    card = liquidjax.load(FIXTURE / "model").backtest(bars, start=stored["time"][0])
    np.testing.assert_allclose(card.rows["forecast"], stored["forecast"], atol=1e-4)


@pytest.mark.parametrize(
    ("model", "cause"),
    [({"cell": "rnn"}, "cfc, gru, lstm"), ({"cell": "ltc", "mode": "pure"}, "the ltc has none")],
)
def test_an_impossible_cell_is_refused(bars, tmp_path, model, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        liquidjax.tune(bars, {"model": model}, tmp_path)
