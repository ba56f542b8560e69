"""The NumPy step against the JAX networks, for every kind of network that a model can hold."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest

from liquidjax import Forecaster, cfc, market
from liquidjax.cfc.equations import ACTIVATIONS
from liquidjax.cfc.spec import HEADS
from liquidjax.market.bars import COLUMNS
from liquidjax.swarm.models import BUILT_IN
from liquidjax.workflows.forecasting.forecaster import load_model
from liquidjax.workflows.forecasting.model import Network

pytestmark = pytest.mark.filterwarnings("ignore:.*(trained or selected|A history of)")

FIXTURES = Path(__file__).parents[1] / "fixtures"
BARS = market.simulate(1200, seed=4).bars
STORED = functools.cache(load_model)


def a_cfc(width, mode="tau", depth=1, **others):
    return "cfc", cfc.Spec(51, width, 1, mode, backbone_depth=depth, **others)


def a_cell(name, width):
    return name, BUILT_IN[name].spec({"hidden_size": width}, 51, 1)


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
MODELS = {name: (name, {}) for name in NETWORKS} | {
    "single bars": ("gru", {"sequence_length": 1, "horizon": 4}),
    "volatility": ("gru", {"kind": "volatility", "thresholds": None}),
}


@functools.cache
def predicted(name):
    """A model with random weights, and its forecasts."""
    rng, networks = np.random.default_rng(0), []

    def draw(leaf):
        spread = 1.0 if name == "ltc" else 0.6 / leaf.shape[0] ** 0.5  # An LTC divides by its sums.
        return rng.normal(0, spread, leaf.shape).astype(np.float32)

    for cell, spec in NETWORKS[MODELS[name][0]]:
        params = jax.tree.map(draw, BUILT_IN[cell].shapes(spec))
        networks.append(Network(spec, params, {}, 1, cell=cell))
    stored = STORED(FIXTURES / "format-2/folds")
    model = dataclasses.replace(stored, networks=tuple(networks), **MODELS[name][1])
    return model, Forecaster(model).predict(BARS)["forecast"].to_numpy()


def assert_equal_in_float32(found, expected):
    assert expected.std() > 1e-3 * abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-6 * abs(expected).max())


def test_no_mode_or_activation_is_left_out():
    specs = [spec for each in NETWORKS.values() for cell, spec in each if cell == "cfc"]
    assert {spec.mode for spec in specs} == set(HEADS)
    assert {spec.activation for spec in specs} == set(ACTIVATIONS)


@pytest.mark.parametrize("name", MODELS)
def test_the_stream_equals_predict(name):
    model, expected = predicted(name)
    stream, rows = Forecaster(model).stream(BARS[:1100]), BARS[1100:]
    bars = zip(*(getattr(rows, column) for column in COLUMNS), strict=True)
    assert_equal_in_float32([stream.update(*bar)[0] for bar in bars], expected[900:])
