"""Applies each diff of docs/extending.md to a copy of the package, and checks what the page says.

The test runs this file as a script, in a process that imports the copy. That has one recipe's
change and no other.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import market, swarm
from liquidjax.cli.main import main
from liquidjax.errors import ConfigError

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/extending.md").read_text("utf-8")
RECIPES = {
    title: "".join(re.findall(r"```diff\n(.*?)```", text, re.S))
    for title, text in re.findall(r"^## A ([^\n]*)(.*?)(?=^## |\Z)", PAGE, re.S | re.M)
    if "```diff" in text
}
SMALL = {"train.epochs": 2, "hyperparameters.hidden_size": 8, "hyperparameters.backbone_depth": 1}


def apply(diff, folder):
    """A line `--- PATH` starts a file's changes, and a line `@@` parts one from the next."""
    for change in diff.split("--- ")[1:]:
        name, hunks = change.split("\n", 1)
        text = (folder / name).read_text("utf-8")
        for hunk in hunks.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert text.count(old) == 1, f"{name} must have these lines once:\n{old}"
            text = text.replace(old, new)
        (folder / name).write_text(text, "utf-8")


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_does_what_the_page_says(recipe, tmp_path):
    if recipe in ("cell", "kind of target"):
        pytest.importorskip("onnxruntime", reason="needs the extra `peers`")
    files = re.findall(r"^--- liquidjax/(.*)", diff := RECIPES[recipe], re.M)
    assert len(files) == (2 if recipe == "hyperparameter" else 1)
    assert diff.startswith("--- ")
    assert f"| [A {recipe}](#a-{recipe.replace(' ', '-')}) | `{files[0]}`" in PAGE
    shutil.copytree(ROOT / "liquidjax", tmp_path / "liquidjax")
    apply(diff, tmp_path)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, __file__, recipe],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def classes():
    x = np.random.default_rng(0).normal(size=(96, 4, 2))
    labels = (x[:, -1, 0] > 0.7).astype(int)
    return swarm.Sequences.classes(x, labels), x, labels


def assert_streams_as_predicted(run, bars):
    """Returns the streamed forecasts and positions of the last bars."""
    forecaster = liquidjax.load(run)
    stream, last = forecaster.stream(bars[:-20]), bars[-20:]
    columns = last.time, last.open, last.high, last.low, last.close, last.volume
    streamed = np.array([stream.update(*bar) for bar in zip(*columns, strict=True)])
    predicted = forecaster.predict(bars)[["forecast", "position"]].tail(20)
    np.testing.assert_allclose(streamed, predicted, atol=1e-3)
    return streamed.T


def assert_exports_as_predicted(run, bars):
    """By the loop of docs/export.md."""
    import onnxruntime

    (forecaster := liquidjax.load(run)).export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    features = market.compute_features(bars).astype(np.float32)
    dt = np.float32(np.diff(bars.time) / bars.interval)
    previous = np.where(bars.is_roll[1:], bars.open[1:], bars.close[:-1])
    squares = np.float32(1e4 * np.log(bars.close[1:] / previous)) ** 2
    state, forecasts = np.zeros(session.get_inputs()[3].shape, np.float32), []
    for i in range(200, len(bars)):
        inputs = {"features": features[i], "dt": dt[i - 1 : i], "state": state}
        inputs["volatility"] = np.sqrt(squares[i - 66 : i].mean(keepdims=True))
        [forecast], state = session.run(None, inputs)
        forecasts.append(forecast)
    np.testing.assert_allclose(forecasts, forecaster.predict(bars)["forecast"], atol=1e-3)


def check_the_cell():
    bars = market.simulate(4000).bars
    config = {"model.cell": "mgu", "train.epochs": 2, "space.hidden_size": (5, 8)}
    config |= {"search.particles": 2, "search.generations": 1, "search.ensemble": 2}
    run = liquidjax.tune(bars, config, "run", progress=False)
    assert_streams_as_predicted(run, bars)
    assert_exports_as_predicted(run, bars[:700])

    model, outputs = liquidjax.load(run).model, []
    x = market.compute_features(bars)[200:210]
    for network in model.networks:  # Zhou et al.'s equations, in NumPy.
        w, h = network.params["cell"], np.zeros(network.spec.hidden_size)
        for z in model.scaling.apply(x):
            f = 1 / (1 + np.exp(-(z @ w["if"]["kernel"] + w["if"]["bias"] + h @ w["hf"]["kernel"])))
            goal = np.tanh(z @ w["in"]["kernel"] + w["in"]["bias"] + (f * h) @ w["hn"]["kernel"])
            h = (1 - f) * h + f * goal
        readout = network.params["readout"]
        outputs.append(h @ readout["kernel"] + readout["bias"])
    assert len(outputs) == 2
    found = model.predict(x[None], np.ones((1, len(x))))[0, -1]
    np.testing.assert_allclose(found, np.mean(outputs, axis=0), atol=1e-5)


def check_the_trading_rule():
    market.write_dbn(market.simulate(4000).bars, "bars.dbn.zst")
    config = SMALL | {"backtest.max_position": 0.3, "hyperparameters.signal_low_bps": 0.0}
    flags = [f"--config.{key}={value}" for key, value in config.items()]
    assert main(["train", "--data=bars.dbn.zst", "--workdir=run", *flags]) == 0
    run, bars = liquidjax.Run("run"), market.read_bars("bars.dbn.zst")
    assert "Traded with backtest.max_position=0.3." in " ".join(str(run).split())
    assert run.holdout.position.abs().max() == 0.3
    assert liquidjax.load(run).predict(bars).position.abs().max() == 0.3
    assert np.abs(assert_streams_as_predicted(run, bars)[1]).max() == 0.3
    with pytest.raises(ConfigError, match=r"backtest\.max_position"):
        liquidjax.train(bars, {"backtest.max_position": -1}, "refused", progress=False)


def check_the_kind_of_target():
    bars = market.simulate(4000).bars
    run = liquidjax.train(bars, SMALL | {"target.kind": "range"}, "run", progress=False)
    following = bars.time.searchsorted(run.holdout.time.dt.tz_localize(None).to_numpy()) + 1
    expected = 1e4 * np.log(bars.high / bars.low)[following]
    np.testing.assert_allclose(run.holdout.actual, expected, rtol=1e-6)
    assert run.holdout.forecast.mean() == pytest.approx(expected.mean(), rel=0.5)
    assert "'range'" in run.summary["verdict"]["text"]
    assert "the range over the next" in " ".join(Path("run/report.html").read_text("utf-8").split())
    assert_streams_as_predicted(run, bars)
    assert_exports_as_predicted(run, bars[:700])


def check_the_loss():
    x = np.random.default_rng(0).normal(size=(96, 4, 2))
    gappy = np.where(np.arange(x.size).reshape(x.shape) % 5, x, np.nan)
    for y, weights in ((x, np.ones(2)), (gappy, np.array([0.5, 1.5]))):
        data, settings = swarm.Sequences(x, y), {"loss": "mae", "output_weights": weights}
        [trial] = swarm.evaluate([{"hidden_size": 8}], data, data, epochs=1, **settings)
        errors = np.abs(trial.predict(x) - y)
        expected = np.nanmean(weights * errors)
        assert trial.val_loss == pytest.approx(expected, rel=1e-5)
        trial.save("trial")
        assert swarm.load("trial").score(data) == pytest.approx(expected, rel=1e-5)
        assert trial.score(data, "mae") == pytest.approx(np.nanmean(errors), rel=1e-5)


def check_the_metric():
    data, x, labels = classes()
    [trial] = swarm.evaluate([{"hidden_size": 8}], data, data, epochs=1, metric="balanced_accuracy")
    is_right = trial.predict(x)[:, -1].argmax(axis=1) == labels
    expected = np.mean([is_right[labels == k].mean() for k in (0, 1)])
    assert trial.val_metric == pytest.approx(expected)
    assert expected != pytest.approx(is_right.mean())


def check_the_hyperparameter():
    data = classes()[0]

    def train(backend, *penalties):
        network = {"hidden_size": 8, "backbone_depth": 1, "learning_rate": 0.03, "batch_size": 16}
        particles = [network | {"l1_penalty": penalty} for penalty in penalties]
        return swarm.evaluate(particles, data, data, epochs=3, backend=backend)

    def size(trial):
        return sum(np.abs(leaf).sum() for leaf in jax.tree.leaves(trial.params))

    plain, penalized = train("auto", 0.0, 1.0)
    assert size(penalized) < 0.7 * size(plain)
    assert penalized.val_losses == train("jax", 1.0)[0].val_losses
    assert plain.val_losses == train("native", 0.0)[0].val_losses
    with pytest.raises(ConfigError, match="kernel does not implement l1_penalty"):
        train("native", 1.0)
    config = {"space.l1_penalty": (0.5, 1.0), "swarm.backend": "native"}
    with pytest.raises(ConfigError, match="kernel does not implement l1_penalty"):
        liquidjax.tune(market.simulate(4000).bars, config, "refused", progress=False)


def check_the_column_name():
    prices = dict.fromkeys(("open", "high", "low", "close"), (5.0, 5.1, 5.2))
    table = pd.DataFrame({"time": pd.date_range("2024-01-02", periods=3), **prices})
    table.assign(Stueck=[7, 8, 9]).to_csv("bars.csv", index=False)
    assert market.read_bars("bars.csv").volume.tolist() == [7, 8, 9]


if __name__ == "__main__":
    assert Path(liquidjax.__file__).is_relative_to(Path.cwd())
    globals()[f"check_the_{sys.argv[1].replace(' ', '_')}"]()
