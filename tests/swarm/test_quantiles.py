"""`swarm.Quantiles`, against scikit-learn's pinball loss and quantiles that are known."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mean_pinball_loss

from liquidjax import ConfigError, DataError, RunError, swarm
from tests.swarm.common import needs_kernel

LEVELS = (0.05, 0.5, 0.95)
LOSS = swarm.Quantiles(*LEVELS)
PARTICLE = {"hidden_size": 12, "learning_rate": 0.01, "dropout": 0.0, "anneal": 1.0}


def fanning(count, seed, columns=1):
    """Normal targets around 500, whose deviation is 20 or 60 as the input says."""
    rng = np.random.default_rng(seed)
    x = rng.choice([-1.0, 1.0], (count, 6, 1))
    units = 10.0 ** np.arange(columns)
    y = (500 + (40 + 20 * x) * rng.standard_normal((count, 6, columns))) * units
    return x, y, 500 + (40 + 20 * x) * stats.norm.ppf(LEVELS)


def peer(y, quantiles):
    is_known = ~np.isnan(y)
    pairs = zip(LEVELS, np.moveaxis(quantiles, -1, 0), strict=True)
    return np.mean([mean_pinball_loss(y[is_known], q[is_known], alpha=level) for level, q in pairs])


@pytest.fixture(scope="module")
def trial():
    data = (swarm.Sequences(*fanning(count, count)[:2]) for count in (1500, 300))
    return swarm.evaluate([PARTICLE], *data, loss=LOSS, epochs=6)[0]


def test_it_learns_the_true_quantiles_in_raw_units(trial):
    x, y, true = fanning(300, 300)
    found = trial.predict(x)
    assert np.abs(found - true).mean() < 3
    assert trial.val_loss == pytest.approx(peer(y[..., 0], found), rel=1e-5)
    assert trial.score(swarm.Sequences(x, y)) == pytest.approx(trial.val_loss, rel=1e-5)


def test_a_saved_model_steps_and_exports_quantiles_that_never_cross(trial, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    params = trial.params | {"readout": {n: -9 * w for n, w in trial.params["readout"].items()}}
    trial.model.with_params(params).save(tmp_path / "model")
    model, x = swarm.load(tmp_path / "model"), fanning(1, 0)[0]
    assert model.loss == LOSS
    [found] = model.predict(x)
    assert (np.diff(found) >= 0).all()
    model.export(tmp_path / "model.onnx")
    session, state = runtime.InferenceSession(tmp_path / "model.onnx"), model.start()
    for now, expected in zip(x[0].astype(np.float32), found, strict=True):
        exported, _ = session.run(None, {"state": state, "x": now, "dt": np.ones(1, np.float32)})
        stepped, state = model.step(state, now)
        np.testing.assert_allclose([exported, stepped], [expected] * 2, rtol=1e-4)


@needs_kernel
def test_the_kernel_trains_as_jax_does_on_several_targets_with_gaps(float64):
    x, y, _ = fanning(64, 1, columns=2)
    y[::3, :, 0] = np.nan
    data, particle = swarm.Sequences(x, y), PARTICLE | {"learning_rate": 0.3}  # So that some cross.
    native, defined = (
        swarm.evaluate([particle], data, data, loss=LOSS, epochs=2, backend=backend)[0]
        for backend in ("native", "jax")
    )
    np.testing.assert_allclose(native.val_losses, defined.val_losses, rtol=1e-9)
    np.testing.assert_allclose(native.predict(x), defined.predict(x), rtol=1e-7)
    assert native.val_loss == pytest.approx(peer(y, native.predict(x).reshape(64, 6, 2, 3)))


def test_a_search_averages_them_and_resumes_only_with_its_own_levels(tmp_path):
    data = [swarm.Sequences(*fanning(100, seed)[:2]) for seed in range(2)]
    settings = {"particles": 2, "generations": 1, "epochs": 2, "ensemble": 2, "progress": False}
    space = {"hidden_size": 8, "learning_rate": (0.003, 0.01)}
    model = swarm.tune(space, *data, tmp_path, loss=LOSS, **settings).model
    assert (len(model.networks), model.predict(data[1]).shape) == (2, (100, 6, 3))
    with pytest.raises(RunError, match="loss"):
        swarm.tune(space, *data, tmp_path, loss=swarm.Quantiles(0.1, 0.5, 0.9), **settings)


def test_an_adapter_moves_them(trial):
    x, y, _ = fanning(300, 2)
    wider = swarm.Sequences(x, 500 + 2 * (y - 500))
    adapted = swarm.adapt(trial, wider, wider, epochs=5)
    assert adapted.val_loss == pytest.approx(adapted.score(wider), rel=1e-4)
    assert adapted.val_loss < 0.95 * trial.score(wider)


@pytest.mark.parametrize("levels", [(), (0,), (0.5, 1), (5, 50), (0.9, 0.1), (0.5, 0.5), ("a",)])
def test_bad_levels_are_refused(levels):
    with pytest.raises(ConfigError, match="level"):
        swarm.Quantiles(*levels)


def test_classes_have_none():
    data = swarm.Sequences.classes(np.zeros((4, 2, 1)), [0, 1, 0, 1])
    with pytest.raises(DataError, match="these targets are classes"):
        swarm.evaluate([{}], data, data, loss=LOSS)
