"""The kernel's cells in NumPy, each as a function from its state, `x` and `dt` to the next state.

They take complex numbers, whose imaginary part then carries an exact derivative.
"""

import functools

import numpy as np
from scipy.special import erf

from liquidjax.cells.grud import layout_of
from liquidjax.networks import Stack


def sigmoid(x):
    is_low = x.real < 0
    small = np.exp(np.where(is_low, x, -x))
    return np.where(is_low, small, 1) / (1 + small)


def magnitude(x):
    return np.where(x.real < 0, -x, x)


ACTIVATIONS = {
    "lecun_tanh": lambda x: 1.7159 * np.tanh(0.666 * x),
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.where(x.real > 0, x, 0),
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
}


def update(spec, p, h, dt, maps):
    dt = (
        np.where(dt < spec.dt_zero / 1000, spec.dt_zero, dt)
        if spec.mode == "tau"
        else dt / spec.time_scale
    )
    if spec.mode == "pure":
        level, leak = p["level"]["bias"], p["leak"]["bias"]
        return level - level * maps * np.exp(-dt * (magnitude(leak) + magnitude(maps)))
    if spec.mode == "tau":
        u, a = np.split(maps, 2, axis=-1)
        tau = spec.tau_min + (spec.tau_max - spec.tau_min) * sigmoid(a)
        return np.tanh(u) + (h - np.tanh(u)) * np.exp(-dt / tau)
    u, v, a, b = np.split(maps, 4, axis=-1)
    s = sigmoid(a * dt + b)
    return (1 - s if spec.mode == "gated" else 1) * np.tanh(u) + s * np.tanh(v)


def affine(p, name, z):
    return z @ p[name]["kernel"] + p[name].get("bias", 0)


def time_passed(spec, dt):
    constants = {"dt_zero": 0} | dict(spec.constants)
    dt = np.where(dt < constants["dt_zero"] / 1000, constants["dt_zero"], dt)
    return dt / constants["time_scale"]


def cfc(spec, p, gains, state, x, dt):
    h, *memory = state
    if spec.mixed_memory:
        maps = affine(p, "memory_input", x) + affine(p, "memory", h)
        candidate, write, forget, show = np.split(maps, 4, axis=-1)
        memory = [memory[0] * sigmoid(forget + 1) + np.tanh(candidate) * sigmoid(write)]
        h = np.tanh(memory[0]) * sigmoid(show)
    maps = affine(p, "input", x) + affine(p, "recurrent", h)
    for i in range(spec.backbone_depth):
        name = "heads" if i + 1 == spec.backbone_depth else f"backbone_{i + 1}"
        maps = affine(p, name, gains[:, i] * ACTIVATIONS[spec.activation](maps))
    return [update(spec, p, h, dt, maps), *memory]


def gru(spec, p, state, x, dt):
    [h] = state
    reset, kept = (sigmoid(affine(p, f"i{g}", x) + affine(p, f"h{g}", h)) for g in "rz")
    return [(1 - kept) * np.tanh(affine(p, "in", x) + reset * affine(p, "hn", h)) + kept * h]


def lstm(spec, p, state, x, dt):
    h, c = state
    i, f, g, o = (affine(p, f"i{g}", x) + affine(p, f"h{g}", h) for g in "ifgo")
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def grud(spec, p, state, x, dt):
    def left_after(exposure):
        return np.exp(-ACTIVATIONS["relu"](exposure))

    layout, dt = layout_of(spec.cell), time_passed(spec, dt)
    x, h, ages = x[:, : layout.features(spec.input_size)], state[0], state[1] + dt
    clocks = np.hstack([ages, dt]) if layout.has_complete_channel else ages
    h = h * left_after(affine(p, "state_decay", clocks / clocks.shape[1]))
    if gappy := layout.gappy:
        is_read, decay = x[:, -gappy:] > 0, p["input_decay"]
        left = np.where(is_read, 1, left_after(decay["rate"] * ages + decay["bias"]))
        x, ages = np.hstack([left * x[:, :gappy], x[:, gappy:]]), np.where(is_read, 0, ages)
    reset, new = (sigmoid(affine(p, f"i{g}", x) + affine(p, f"h{g}", h)) for g in "rz")
    return [(1 - new) * h + new * np.tanh(affine(p, "in", x) + affine(p, "hn", reset * h)), ages]


def ssm(spec, p, state, x, dt):
    def times(a, b):
        return np.stack([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]])

    place, modes = np.arange(spec.hidden_size), p["modes"]
    decay = 0.5 * np.exp(modes["log_decay"])
    frequency = modes["frequency"] + np.pi * (place * 2**0.5 % 1)
    step = 0.003 ** (place * (5**0.5 - 1) / 2 % 1) * np.exp(modes["log_step"])
    span = step * time_passed(spec, dt)
    turn = np.exp(-decay * span) * np.stack([np.cos(frequency * span), np.sin(frequency * span)])
    inverse = np.stack([-decay, -frequency]) / (decay**2 + frequency**2)
    drive = affine(p, "b_real", x), affine(p, "b_imag", x)
    real, imag = times(turn, state[1:]) + times(times((turn[0] - 1, turn[1]), inverse), drive)
    y = affine(p, "c_real", real) - affine(p, "c_imag", imag) + affine(p, "d", x)
    y = y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
    return [y * sigmoid(affine(p, "gate", y)), real, imag]


CELLS = {"gru": gru, "lstm": lstm, "grud": grud, "ssm": ssm}


def layer_outputs(name, spec, p, x, dt, mask, draws):
    """A CfC drops its backbone's units, by the draws after the first, and any other its outputs."""
    gains = np.where(np.isnan(draws), 1, (draws >= spec.dropout) / (1 - spec.dropout))
    if name == "cfc":
        step, shown = functools.partial(cfc, spec, p, gains[:, 1:, : spec.backbone_size]), 1
    else:
        step = functools.partial(CELLS[name], spec, p["cell"])
        shown = gains[:, 0, : spec.hidden_size]
    edges = [spec.hidden_size] if name == "grud" else spec.state_size // spec.hidden_size
    state, outputs = np.split(np.zeros((len(x), spec.state_size)), edges, axis=1), []
    for t in range(x.shape[1]):
        after = step(state, x[:, t], dt[:, t, None])
        state = [np.where(mask[:, t, None], *pair) for pair in zip(after, state, strict=True)]
        outputs.append(shown * state[0])
    return np.stack(outputs, axis=1)


def outputs_of(family, spec, params, x, dt, mask, draws):
    """`draws` are for dropout, or NaN for none: a lone layer's, and then each of a stack's."""
    layers = [(0, spec, params)]
    if isinstance(family, Stack):
        layers = [(i, own, params[name]) for i, (name, own) in enumerate(spec.layers.items(), 1)]
    x, dt = np.nan_to_num(x), np.nan_to_num(dt)
    for i, own, p in layers:
        x = layer_outputs(family.name, own, p, x, dt, mask, draws[i])
    if family.is_pooled:
        x = (mask[..., None] * x).cumsum(1) / mask[..., None].cumsum(1).clip(min=1)
    return affine(p, "readout", x)
