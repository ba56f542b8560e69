"""The stream's step and its ONNX form against `predict`, for every kind of network."""

import dataclasses
import functools
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import Forecaster, LiquidJaxError, cfc, lora, market
from liquidjax.cfc.equations import ACTIVATIONS
from liquidjax.cfc.spec import HEADS
from liquidjax.cli.main import main
from liquidjax.forecast.forecasting.forecaster import load_model
from liquidjax.market.bars import COLUMNS, PRICES
from liquidjax.market.inputs import Inputs
from liquidjax.market.targets import TARGETS, Column, Quantiles, Return, Volatility
from liquidjax.networks import BUILT_IN, CfC, Network

pytestmark = pytest.mark.filterwarnings("ignore:.*(trained or selected|A history of)")

FIXTURES = Path(__file__).parents[1] / "fixtures"
BARS = market.simulate(1200, seed=4).bars
# A flat spell takes volatility to its floor, and the jump after it takes features to their limit.
IS_FLAT = np.arange(1200) // 100 == 6
BARS = dataclasses.replace(
    BARS,
    **{name: np.where(IS_FLAT, BARS.close[599], getattr(BARS, name)) for name in PRICES},
    extra={
        f"c{i}": np.where(np.roll(IS_FLAT, 20 * i), np.nan, BARS.close.round()) for i in range(51)
    },
)
OWN = Inputs(False, tuple(BARS.extra), (100.0,) * 51)
STORED = functools.cache(load_model)


def a_cfc(width, mode="tau", depth=1, **others):
    spec = cfc.Spec(51, width, 1, mode, backbone_depth=depth, **others)
    return CfC(mode, spec.activation, spec.mixed_memory), spec


def a_cell(name, width):
    return BUILT_IN[name], BUILT_IN[name].spec({"hidden_size": width}, 51, 1)


# Each is an average. Between them, they have every cell, mode and activation.
NETWORKS = {
    "sizes": [
        a_cfc(5, activation="silu", tau_max=9.0),
        a_cfc(9, depth=3, activation="silu", backbone_width=4, tau_min=0.5, tau_max=2.0),
        a_cfc(70, activation="silu"),
        a_cfc(3, depth=2, activation="silu", backbone_width=11),
    ],
    "modes": [
        a_cfc(6, "gated", activation="gelu"),
        a_cfc(4, "no_gate", 2, activation="relu"),
        a_cfc(5, "pure", activation="tanh"),
        a_cfc(3, "pure", 0),
    ],
    "memory": [a_cfc(3, mixed_memory=True), a_cfc(5, mixed_memory=True)],
    **{name: [a_cell(name, 3), a_cell(name, 6)] for name in BUILT_IN if name != "cfc"},
}
SINGLE_BARS = {"sequence_length": 1, "has_memory": False}
MODELS = {name: (name, {}) for name in NETWORKS} | {
    "single bars": ("gru", SINGLE_BARS | {"target": Return(horizon=4, floor_bps=0.5)}),
    "volatility": ("gru", {"target": Volatility(horizon=1, floor_bps=0.5), "thresholds": None}),
    "quantiles": ("gru", {"target": Quantiles(horizon=3, levels=[0.1]), "thresholds": None}),
    "own": ("gru", {"target": Column(horizon=1, name="y", mean=3.0, spread=2.0), "inputs": OWN}),
}


@functools.cache
def predicted(name):
    """A model with random weights, and its forecasts."""
    rng, networks = np.random.default_rng(0), []

    def draw(leaf):
        spread = 1.0 if name == "ltc" else 0.6 / leaf.shape[0] ** 0.5  # An LTC divides by its sums.
        return rng.normal(0, spread, leaf.shape).astype(np.float32)

    for family, spec in NETWORKS[MODELS[name][0]]:
        params = jax.tree.map(draw, family.shapes(spec))
        networks.append(Network(family, spec, params))
    stored = STORED(FIXTURES / "format-2/folds")
    model = dataclasses.replace(stored, networks=tuple(networks), **MODELS[name][1])
    return model, Forecaster(model).predict(BARS)[model.columns[0]].to_numpy()


def assert_equal_in_float32(found, expected):
    assert expected.std() > 1e-3 * abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-6 * abs(expected).max())


def test_no_mode_activation_or_target_is_left_out():
    specs = [spec for each in NETWORKS.values() for family, spec in each if family.name == "cfc"]
    assert {spec.mode for spec in specs} == set(HEADS)
    assert {spec.activation for spec in specs} == set(ACTIVATIONS)
    assert {own["target"].kind for _, own in MODELS.values() if own} == set(TARGETS)


@pytest.mark.parametrize("name", MODELS)
def test_the_stream_equals_predict(name):
    model, expected = predicted(name)
    stream, rows = Forecaster(model).stream(BARS[:1100]), BARS[1100:]
    bars = zip(*(getattr(rows, column) for column in COLUMNS), strict=True)
    extras = ({name: own[row] for name, own in rows.extra.items()} for row in range(len(rows)))
    found = [stream.update(*bar, extra=next(extras))[model.columns[0]] for bar in bars]
    assert_equal_in_float32(found, expected[900:])


def run_exported(path, bars):
    """As the manual does it, with `dt` and the volatility from pandas. Also gives the metadata."""
    runtime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    said = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    table = pd.DataFrame(market.compute_features(bars), columns=market.FEATURE_NAMES)
    precision = {1: np.float32, 2: np.float64}[said["format"]]
    features = table.assign(**bars.extra)[said["features"]].to_numpy(precision)
    dt = (pd.Series(bars.time).diff().dt.total_seconds() / said["interval_seconds"]).to_numpy("f")
    squares = (1e4 * pd.Series(np.log(bars.close)).diff()) ** 2
    volatility = (squares.rolling(66).mean() ** 0.5).to_numpy("f")
    state, forecasts = np.zeros(session.get_inputs()[-1].shape, "f"), []
    column = "q0.1" if said["kind"] == "quantiles" else "forecast"
    for row in range(200, len(bars)):
        given = {"features": features[row], "dt": dt[[row]], "volatility": volatility[[row]]}
        [forecast], state = session.run([column, "next_state"], given | {"state": state})
        forecasts.append(forecast)
    return forecasts, said


@pytest.mark.parametrize("name", MODELS)
def test_a_thousand_exported_steps_equal_predict(name, tmp_path):
    onnx = pytest.importorskip("onnx", reason="needs onnx")
    model, expected = predicted(name)
    Forecaster(model).export(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    found, said = run_exported(path, BARS)
    assert len(found) == 1000
    assert_equal_in_float32(found, expected)
    assert (said["kind"], said["horizon"], said["format"]) == (model.target.kind, model.horizon, 1)


@pytest.mark.parametrize("level", [1.7e9, -3e5])
def test_an_own_column_far_from_zero_is_exported_without_loss(level, tmp_path):
    pytest.importorskip("onnx", reason="needs onnx")
    model, expected = predicted("own")
    inputs = dataclasses.replace(OWN, origins=(100 + level,) * 51)
    Forecaster(dataclasses.replace(model, inputs=inputs)).export(path := tmp_path / "model.onnx")
    far = dataclasses.replace(BARS, extra={name: own + level for name, own in BARS.extra.items()})
    found, said = run_exported(path, far)
    assert_equal_in_float32(found, expected)
    assert said["format"] == 2


def test_the_manuals_loop_equals_predict_after_a_roll(tmp_path, monkeypatch):
    for name in ("onnx", "onnxruntime"):
        pytest.importorskip(name, reason=f"needs {name}")
    is_new = np.arange(1200) > 1180
    prices = {name: getattr(BARS, name) * (1 + 0.02 * is_new) for name in PRICES}
    rolled = dataclasses.replace(BARS, contract=is_new, **prices)
    forecaster = Forecaster(predicted("gru")[0])
    monkeypatch.chdir(tmp_path)
    forecaster.export("model.onnx")
    page = (FIXTURES.parents[1] / "docs/export.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [loop] = (block for block in blocks if "market.simulate(1200).bars" in block)
    exec(loop.replace("market.simulate(1200).bars", "rolled"), names := {"rolled": rolled})
    expected = forecaster.predict(rolled)["forecast"].iloc[-1]
    assert names["forecast"].item() == pytest.approx(expected, rel=1e-4)


def test_the_command_folds_an_adapter_in_and_replaces_only_its_own_files(tmp_path, capsys):
    pytest.importorskip("onnx", reason="needs onnx")
    run, out, adapter = FIXTURES / "format-2/folds", tmp_path / "model.onnx", tmp_path / "adapter"
    weights = STORED(run).params
    factors = lora.init(jax.random.key(0), weights, targets=["readout"], rank=1)
    factors = jax.tree.map(lambda factor: np.full_like(factor, 0.1), factors)
    base, seen = lora.fingerprint(weights, "run"), {"last_seen": "2021-01-01T00:00:00Z"}
    lora.save(adapter, lora.capture(factors, weights, base, seen))

    command = ["export", str(run), "--out", str(out)]
    assert main(command) == 0
    plain, _ = run_exported(out, BARS)
    assert main([*command, "--adapter", str(adapter)]) == 0
    found, said = run_exported(out, BARS)
    assert_equal_in_float32(found, liquidjax.load(run, adapter).predict(BARS)["forecast"])
    assert not np.allclose(found, plain, atol=1e-2)
    assert said["features"] == list(market.FEATURE_NAMES)
    assert said["thresholds_bps"] == STORED(run).thresholds._asdict()
    assert (said["format"], said["last_seen"]) == (1, seen["last_seen"])

    out.write_bytes(b"time,close\n")
    assert main(command) == 2
    assert "would be lost" in capsys.readouterr().err
    assert out.read_bytes() == b"time,close\n"


def test_without_onnx_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "liquidjax.store.onnx_graph", raising=False)
    with pytest.raises(LiquidJaxError, match="pip install onnx"):
        Forecaster(STORED(FIXTURES / "format-2/folds")).export(tmp_path / "model.onnx")
