"""`swarm.Model`, on networks of every kind with random weights."""

import dataclasses
import functools
import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from liquidjax import LiquidJaxError, cells, cfc, swarm
from liquidjax.kernel import library
from liquidjax.swarm.forms import Parser
from tests.compiling import compilations
from tests.swarm.common import DECAY, needs_kernel, quick_jit

RNG = np.random.default_rng(0)
X, DT = RNG.normal(size=(3, 7, 2)), RNG.uniform(0.2, 2, (3, 7))
MASK = np.tile([True, True, False, True, False, False, True], (3, 1))
SCALING = swarm.Scaling(np.array([1.0, -0.5]), np.array([2.0, 0.25]), 3.0)
PARTICLES = {
    "cfc": {"hidden_size": 5, "backbone_depth": 1},
    "mixed": {"hidden_size": 3, "backbone_depth": 2, "mode": "gated", "mixed_memory": True},
    "gru": {"cell": "gru", "hidden_size": 4},
    "lstm": {"cell": "lstm", "hidden_size": 3},
    "ltc": {"cell": "ltc", "hidden_size": 3},
    "grud": {"cell": "grud", "hidden_size": 3},
    "ssm": {"cell": "ssm", "hidden_size": 3},
    "own": {"cell": DECAY, "hidden_size": 6, "speed": 0.4},
    "stack": {"cell": "gru", "hidden_size": 3, "layers": 2},
    "cfc stack": {"hidden_size": 4, "backbone_depth": 1, "layers": 2},
    "pooled": {"hidden_size": 5, "backbone_depth": 1, "pooling": "mean"},
    "wired": {"wiring": cfc.Wiring.ncp(2, 7, 2)},
}
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def network(given, outputs=2):
    particle, rng = Parser(2).particle(given), np.random.default_rng(1)
    spec = particle.spec(2, outputs)
    shapes = particle.family.shapes(spec)
    params = jax.tree.map(lambda leaf: np.float32(0.5 * rng.normal(size=leaf.shape)), shapes)
    return swarm.Network(particle.family, spec, params, particle.hyperparameters)


def model_of(*names, **fields):
    return swarm.Model(networks=tuple(network(PARTICLES[name]) for name in names), **fields)


UNLIKE = model_of("cfc", "stack", "own")


def affine(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def plain_gru(p, x):
    h, states = np.zeros((len(x), len(p["hn"]["kernel"]))), []
    for row in x.swapaxes(0, 1):
        reset, keep = (expit(affine(p[f"i{g}"], row) + affine(p[f"h{g}"], h)) for g in "rz")
        new = np.tanh(affine(p["in"], row) + reset * affine(p["hn"], h))
        states.append(h := (1 - keep) * new + keep * h)
    return np.stack(states, axis=1)


def plain_decay(p, x, dt):
    h, states = np.zeros((len(x), len(p["bias"]))), []
    for row, gap in zip(x.swapaxes(0, 1), dt.T, strict=True):
        goal = np.tanh(row @ p["input"] + h @ p["loop"][0] + p["bias"])
        states.append(h := goal + (h - goal) * np.exp(-0.4 * gap[:, None]))
    return np.stack(states, axis=1)


@quick_jit
def plain_cfc(x, dt):
    spec, params = UNLIKE.networks[0].spec, UNLIKE.networks[0].params
    return jax.vmap(lambda x, dt: cfc.unroll(spec, params, x, dt)[0])(x, dt)


def plain_average(x, dt):
    """What `UNLIKE` should give, from the equations."""
    liquid, stack, own = (each.params for each in UNLIKE.networks)
    first, second = stack.values()
    outputs = [
        affine(liquid["readout"], np.asarray(plain_cfc(x, dt))),
        affine(second["readout"], plain_gru(second["cell"], plain_gru(first["cell"], x))),
        affine(own["readout"], plain_decay(own["cell"], x, dt)),
    ]
    return np.mean(outputs, axis=0)


def stepped(step, state, x, dt):
    outputs = []
    for row, gap in zip(x, dt, strict=True):
        found, state = step(state, row, gap)
        outputs.append(found)
    return np.array(outputs), state


def test_an_average_of_unlike_cells_is_the_mean_of_their_equations():
    close(UNLIKE.predict(X, DT), expected := plain_average(X, DT))
    y = RNG.normal(size=expected.shape)
    assert UNLIKE.score(swarm.Sequences(X, y, DT)) == pytest.approx(np.mean((expected - y) ** 2))
    close(UNLIKE.predict(swarm.Sequences(X, y[:, -1], DT)), expected[:, -1])


def test_steps_one_by_one_and_in_any_pieces_give_what_predict_does():
    model = model_of("mixed", "lstm", "pooled", "own", "cfc stack")
    expected = model.predict(X, DT)[0]
    outputs, last = stepped(model.step, model.start(), X[0], DT[0])
    close(outputs, expected)
    first, state = model.unroll(model.start(), X[0, :3], DT[0, :3])
    rest, state = model.unroll(state, X[0, 3:], DT[0, 3:])
    close(np.concatenate([first, rest]), expected)
    close(state, last)


def test_a_pooled_readout_is_the_mean_over_the_visible_steps_so_far():
    each = model_of("cfc").predict(X, DT, MASK) * MASK[..., None]
    close(model_of("pooled").predict(X, DT, MASK), each.cumsum(1) / MASK.cumsum(1)[..., None])


def test_a_long_sequence_carries_its_state_from_chunk_to_chunk():
    model, x = model_of("gru"), RNG.normal(size=(4100, 2))
    outputs, _ = model.unroll(model.start(), x)
    close(outputs, affine(model.params["readout"], plain_gru(model.params["cell"], x[None])[0]))
    np.testing.assert_array_equal(model.unroll(model.start(), x[:4097])[0], outputs[:4097])


@pytest.mark.parametrize("has_memory", [True, False])
@pytest.mark.parametrize("name", ["mixed", "lstm", "grud", "ssm", "stack", "pooled"])
def test_an_output_does_not_change_in_its_last_bit_with_the_steps_that_follow(name, has_memory):
    model, x = model_of(name, has_memory=has_memory), np.random.default_rng(2).normal(size=(40, 2))
    whole, _ = model.unroll(model.start(), x)
    for length in (1, 2, 9, 17, 33):
        np.testing.assert_array_equal(model.unroll(model.start(), x[:length])[0], whole[:length])


@needs_kernel
@pytest.mark.parametrize("compiler", ["c++ -DNEVER_BUILT", "no-such-compiler", "'c++"])
def test_without_a_built_kernel_jax_forecasts_and_nothing_is_built_or_said(
    compiler, monkeypatch, recwarn
):
    with compilations() as compiled:
        expected = model_of("cfc").predict(X, DT, MASK)
    assert not compiled
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(library, "_build", None)
    model = model_of("cfc")
    close(model.predict(X, DT, MASK), expected)
    assert model._scans == [model.networks[0].scan]
    assert not recwarn


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_hidden_step_repeats_the_output_before_it(has_memory):
    model = dataclasses.replace(UNLIKE, has_memory=has_memory)
    found = model.predict(np.where(MASK[..., None], X, np.nan), DT, MASK)
    seen = np.argsort(~MASK[0], kind="stable")  # The visible steps first.
    visible = model.predict(X[:, seen], DT[:, seen])
    close(found, visible[:, MASK[0].cumsum() - 1])


def test_inputs_are_scaled_and_clipped_and_a_gap_is_the_mean():
    model, raw = dataclasses.replace(UNLIKE, scaling=SCALING), X.copy()
    raw[0, 1, 0], raw[0, 2, 1], raw[0, 4, 0] = np.nan, 1e30, -np.inf
    scaled = np.clip(np.nan_to_num((raw - [1, -0.5]) / [2, 0.25]), -3, 3)
    expected = plain_average(scaled, DT)
    close(model.predict(raw, DT), expected)
    close(model.unroll(model.start(), raw[0], DT[0])[0], expected[0])
    close(stepped(model.step, model.start(), raw[0], DT[0])[0], expected[0])


def test_a_step_scales_large_inputs_before_it_rounds_them():
    far = swarm.Scaling(np.full(2, 1e8), np.ones(2), 10.0)
    model = dataclasses.replace(UNLIKE, scaling=far)
    close(stepped(model.step, model.start(), X[0] + 1e8, DT[0])[0], plain_average(X, DT)[0])


def test_without_memory_each_step_is_a_sequence_of_its_own():
    model = dataclasses.replace(UNLIKE, has_memory=False)
    expected = plain_average(X.reshape(-1, 1, 2), DT.reshape(-1, 1)).reshape(3, 7, 2)
    close(model.predict(X, DT), expected)
    for outputs, state in (
        model.unroll(model.start(), X[0], DT[0]),
        stepped(model.step, model.start(), X[0], DT[0]),
    ):
        close(outputs, expected[0])
        assert not state.any()


def test_a_saved_model_comes_back_whole(tmp_path):
    fields = {"notes": {"by": ["me", 1]}, "loss": "cross_entropy", "output_weights": (1.0, 3.0)}
    model = model_of(*PARTICLES, scaling=SCALING, **fields)
    model.save(tmp_path / "model")
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["model.safetensors"]
    loaded = swarm.load(tmp_path / "model", DECAY)
    np.testing.assert_array_equal(loaded.predict(X, DT), model.predict(X, DT))
    assert {name: getattr(loaded, name) for name in fields} == fields
    for ours, theirs in zip(loaded.networks, model.networks, strict=True):
        assert (ours.spec, ours.hyperparameters) == (theirs.spec, theirs.hyperparameters)

    model_of("gru", has_memory=False).save(tmp_path / "model")
    assert not swarm.load(tmp_path / "model").has_memory


def test_a_scaling_may_clip_nothing_and_hide_a_feature(tmp_path):
    scaling = swarm.Scaling(np.zeros(2), np.array([0.01, np.inf]), np.inf)
    model_of("gru", scaling=scaling).save(tmp_path)
    close(swarm.load(tmp_path).predict(X), model_of("gru").predict(X * [100, 0]))


def test_a_scaling_may_be_given_as_pandas_or_numpy_computes_it():
    expected = model_of("gru", scaling=SCALING)
    for kind in (list, pd.Series, lambda values: values[None, None]):
        model = model_of("gru", scaling=swarm.Scaling(kind(SCALING.mean), kind(SCALING.spread), 3))
        np.testing.assert_array_equal(model.predict(X), expected.predict(X))
        close(model.step(model.start(), X[0, 0], np.ones(1))[0], expected.predict(X)[0, 0])


def test_each_of_several_own_cells_is_found_by_its_name(tmp_path):
    other = cells.Cell("other", DECAY.init, lambda p, h, x, dt: DECAY.step(p, h, x, dt, 2.0))
    networks = network(PARTICLES["own"]), network({"cell": other, "hidden_size": 3})
    (model := swarm.Model(networks=networks)).save(tmp_path)
    np.testing.assert_array_equal(swarm.load(tmp_path, [other, DECAY]).predict(X), model.predict(X))
    with pytest.raises(LiquidJaxError, match="'other', but not its code"):
        swarm.load(tmp_path, DECAY)


def test_a_changed_byte_or_a_cut_file_is_refused(tmp_path):
    model_of("gru", scaling=SCALING).save(tmp_path)
    file = tmp_path / "model.safetensors"
    whole = file.read_bytes()
    for place in (0, whole.index(b"3.0"), *range(11, len(whole), 97), len(whole) - 1):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(LiquidJaxError, match="damaged"):
            swarm.load(tmp_path)
    for length in (0, 20, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(LiquidJaxError, match="damaged"):
            swarm.load(tmp_path)


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors"])
def test_saving_and_exporting_replace_nothing_of_the_users(tmp_path, name):
    pytest.importorskip("onnx")
    (file := tmp_path / name).write_text("mine")
    for write, path in ((UNLIKE.save, tmp_path), (UNLIKE.save, file), (UNLIKE.export, file)):
        with pytest.raises(LiquidJaxError, match=r"would destroy|would be lost"):
            write(path)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "mine")


def test_a_model_that_has_stepped_is_pickled_and_can_still_be_saved(tmp_path):
    expected, _ = UNLIKE.step(UNLIKE.start(), X[0, 0])
    copy = pickle.loads(pickle.dumps(UNLIKE))
    np.testing.assert_array_equal(copy.step(copy.start(), X[0, 0])[0], expected)
    copy.save(tmp_path)
    np.testing.assert_array_equal(swarm.load(tmp_path, DECAY).predict(X, DT), UNLIKE.predict(X, DT))


@pytest.mark.parametrize(
    "model",
    [
        *(pytest.param(model_of(name), id=name) for name in PARTICLES),
        pytest.param(dataclasses.replace(UNLIKE, scaling=SCALING), id="scaled average"),
        pytest.param(dataclasses.replace(UNLIKE, has_memory=False), id="no memory"),
    ],
)
def test_an_export_steps_in_onnxruntime_as_the_model_predicts(model, tmp_path):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    for _ in range(2):
        model.export(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    session, x = runtime.InferenceSession(path), X.copy()
    if model.scaling:
        x[0, 2, 0] = np.nan

    def step(state, x, dt):
        given = {"state": state, "x": np.float32(x), "dt": np.float32([dt])}
        return session.run(["outputs", "next_state"], given)

    close(stepped(step, model.start(), x[0], DT[0])[0], model.predict(x, DT)[0])
    assert json.loads(session.get_modelmeta().custom_metadata_map["kind"]) == "model"


ONE_OUTPUT, START = network(PARTICLES["gru"], outputs=1), UNLIKE.start()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda _: swarm.Model(networks=()), "one or more networks"),
        (lambda _: swarm.Model(networks=(UNLIKE,)), "swarm.Networks"),
        (lambda _: swarm.Model(networks=(*UNLIKE.networks, ONE_OUTPUT)), "same numbers"),
        (lambda _: model_of("gru", scaling=(0, 1, 6)), "swarm.Scaling"),
        (lambda _: model_of("gru", scaling=swarm.Scaling(np.ones(3), 1, 6)), "mean has 3"),
        (lambda _: model_of("gru", scaling=swarm.Scaling([0, np.nan], 1, 6)), "nanmean"),
        (lambda _: model_of("gru", scaling=swarm.Scaling(0, [1, np.nan], 6)), "nanstd"),
        (lambda _: model_of("gru", scaling=swarm.Scaling(0, 1, None)), "clip"),
        (lambda _: model_of("gru", scaling=swarm.Scaling(0, 1, -1)), "clip"),
        (lambda _: UNLIKE.step(START, X[0, 0], DT[0]), "one number"),
        (lambda _: UNLIKE.step(START, X[0, 0], np.nan), "finite"),
        (lambda _: UNLIKE.predict(X[0]), r"\[n, time, features\]"),
        (lambda _: UNLIKE.predict(swarm.Sequences(X, X), DT), "their own dt"),
        (lambda _: UNLIKE.score(swarm.Sequences(X, X[..., :1])), "2 outputs"),
        (lambda _: UNLIKE.step(START[1:], X[0, 0]), "as start"),
        (lambda _: UNLIKE.step(START, X[0]), r"\[2\]"),
        (lambda _: UNLIKE.step(START, [0, np.nan]), "finite"),
        (lambda _: UNLIKE.step(START, X[0, 0], -1), "negative"),
        (lambda _: UNLIKE.unroll(START, X[0], DT[0, 1:]), "dt must have shape"),
        (lambda _: UNLIKE.unroll(START, X[0] * np.nan), "not finite"),
        (lambda path: model_of("gru", notes={"at": object()}).save(path), "JSON"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(call, cause, tmp_path):
    with pytest.raises(LiquidJaxError, match=cause):
        call(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_sequences_side_by_side_give_what_each_gives_alone():
    rng = np.random.default_rng(0)
    data = swarm.Sequences(rng.normal(5, 2, (8, 6, 2)), rng.normal(size=(8, 6, 1)))
    model = swarm.evaluate([{"hidden_size": 4}], data, data, epochs=1)[0].model
    x = [rng.normal(5, 2, (length, 2)) for length in (3, 300, 40)]
    states = [model.unroll(model.start(), own[:2])[1] for own in x]
    for found, state, own in zip(model.unroll_each(states, x, [None] * 3), states, x, strict=True):
        for ours, theirs in zip(found, model.unroll(state, own), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
