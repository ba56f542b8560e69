"""One step of a model's networks in NumPy, which the stream runs and `export` traces into ONNX.

A call into JAX costs more than a small network's whole step, and must first be compiled. So the
equations of `cfc` and `cells` are written here once more. Each NumPy call has a cost too, so like
networks are padded with zeros and stacked: their arrays are [networks, 1, units].
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree
from scipy.special import erf
from scipy.special import expit as sigmoid

from liquidjax import cfc
from liquidjax.cells import ltc
from liquidjax.cfc.equations import LECUN_GAIN, LECUN_SLOPE
from liquidjax.cfc.spec import HEADS
from liquidjax.forecast.forecasting.model import ForecastModel, Network

Units = Float[np.ndarray, "networks 1 units"]
Inputs = Float[np.ndarray, "1 inputs"]
Time = Float[np.ndarray, " 1"]
Cell = Callable[[Units, Inputs, Time], Units]  # From a state to the next.

_NARROW = 64  # Up to this width, padding costs less than another stack would.
_ACTIVATIONS: dict[str, Callable[[Units], Units]] = {
    "lecun_tanh": lambda z: LECUN_GAIN * np.tanh(LECUN_SLOPE * z),
    "silu": lambda z: z * sigmoid(z),
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "gelu": lambda z: 0.5 * z * (1 + erf(z * math.sqrt(0.5))),
}


class Step:
    """Its state is the networks' states end to end, without padding."""

    def __init__(self, model: ForecastModel, dtype: Any) -> None:
        self._networks, self._carries_state = model.networks, model.sequence_length > 1
        ends = np.cumsum([network.spec.state_size for network in model.networks])
        places = np.split(np.arange(ends[-1]), ends[:-1])
        alike: dict[Hashable, list[int]] = {}
        for index, network in sorted(enumerate(model.networks), key=lambda n: -_depth(n[1].spec)):
            alike.setdefault(_form(network), []).append(index)
        self.state_size = int(ends[-1])
        self._stacks = [
            _Stack([model.networks[i] for i in members], [places[i] for i in members], dtype)
            for members in alike.values()
        ]
        padded = np.concatenate([stack.places.ravel() for stack in self._stacks])
        self._unpadded = np.argsort(padded)[-self.state_size :]
        self._readout = np.concatenate([_readout(n) for n in model.networks]).astype(dtype)[:, None]
        biases = [network.params["readout"]["bias"] for network in model.networks]
        self._bias = np.sum(biases, axis=0).astype(dtype)

    def __call__(
        self, x: Float[np.ndarray, " inputs"], dt: Time, state: Float[np.ndarray, " state"]
    ) -> tuple[Float[np.ndarray, " 1"], Float[np.ndarray, " state"]]:
        """The networks' mean output for one row of scaled inputs, and their next state."""
        if not self._carries_state:  # A network trained on single bars has only started from zero.
            state = 0 * state
        x = x.reshape(1, -1)
        stacked = [s.cell(state.take(s.places), x, dt).reshape(-1) for s in self._stacks]
        after = np.concatenate(stacked).take(self._unpadded)
        output = (after @ self._readout + self._bias) / len(self._networks)
        return output, after if self._carries_state else state


class _Stack:
    """Networks of one form, the deepest first.

    `places` is where each unit lies in the model's state. Nothing reads the padding, at -1.
    """

    def __init__(
        self, networks: Sequence[Network], places: Sequence[np.ndarray], dtype: Any
    ) -> None:
        family, spec = networks[0].family, networks[0].spec
        widest = np.max([family.widths(network.spec) for network in networks], axis=0).tolist()
        sizes = dict(zip(("hidden_size", "backbone_width"), widest, strict=False))
        envelope = dataclasses.replace(spec, **sizes)
        params = jax.tree.map(
            lambda *each: np.array(each, dtype).reshape(len(each), -1, each[0].shape[-1]),
            *(family.padded(n.params, n.spec, envelope) for n in networks),
        )
        self.cell = _CELLS[family.name]([network.spec for network in networks], params)

        parts = spec.state_size // spec.hidden_size
        padded = np.full((len(networks), parts, envelope.hidden_size), -1)
        for row, own in zip(padded, places, strict=True):
            row[:, : len(own) // parts] = own.reshape(parts, -1)
        self.places = padded.reshape(len(networks), 1, -1)


def _form(network: Network) -> Hashable:
    spec, widths = network.spec, network.family.widths(network.spec)
    size = math.ceil(math.log2(max(*widths, _NARROW)))
    if isinstance(spec, cfc.Spec):
        return size, spec.mode, spec.activation, spec.backbone_depth > 0, spec.mixed_memory
    return size, network.cell


def _depth(spec: Any) -> int:
    return spec.backbone_depth if isinstance(spec, cfc.Spec) else 0


def _readout(network: Network) -> Float[np.ndarray, " state"]:
    kernel = np.ravel(network.params["readout"]["kernel"])
    return np.pad(kernel, (0, network.spec.state_size - len(kernel)))


def _dense(layer: PyTree, z: Units) -> Units:
    y = z @ layer["kernel"]
    return y + layer["bias"] if "bias" in layer else y


def _split(z: Units, count: int, units: int) -> list[Units]:
    return [z[..., i * units : (i + 1) * units] for i in range(count)]


def _cfc(specs: Sequence[cfc.Spec], params: PyTree) -> Cell:
    spec, units = specs[0], params["recurrent"]["kernel"].shape[1]
    taus = np.array([(s.tau_min, s.tau_max - s.tau_min) for s in specs]).T[..., None, None]
    tau_min, tau_range = taus.astype(params["input"]["kernel"].dtype)
    activate = _ACTIVATIONS[spec.activation]
    counts = {i: sum(s.backbone_depth > i for s in specs) for i in range(1, spec.backbone_depth)}
    later = [(n, {k: v[:n] for k, v in params[f"backbone_{i}"].items()}) for i, n in counts.items()]

    def update(h: Units, x: Inputs, dt: Time) -> Units:
        z = _dense(params["input"], x) + _dense(params["recurrent"], h)
        for count, layer in later:  # Only the first `count` networks are this deep.
            deeper = _dense(layer, activate(z[:count]))
            z = deeper if count == len(specs) else np.concatenate([deeper, z[count:]])
        if spec.backbone_depth:
            z = _dense(params["heads"], activate(z))
        heads = _split(z, HEADS[spec.mode], units)
        if spec.mode == "tau":
            goal, tau = np.tanh(heads[0]), tau_min + tau_range * sigmoid(heads[1])
            return goal + (h - goal) * np.exp(-dt / tau)
        if spec.mode == "pure":
            level, leak, [u] = params["level"]["bias"], params["leak"]["bias"], heads
            return level - level * u * np.exp(-dt * (abs(leak) + abs(u)))
        u, v, share = np.tanh(heads[0]), np.tanh(heads[1]), sigmoid(heads[2] * dt + heads[3])
        return (u if spec.mode == "no_gate" else (1 - share) * u) + share * v

    def remember_and_update(state: Units, x: Inputs, dt: Time) -> Units:
        h, c = _split(state, 2, units)
        maps = _dense(params["memory_input"], x) + _dense(params["memory"], h)
        candidate, write, forget, read = _split(maps, 4, units)
        c = c * sigmoid(forget + 1) + np.tanh(candidate) * sigmoid(write)
        return np.concatenate([update(np.tanh(c) * sigmoid(read), x, dt), c], axis=-1)

    return remember_and_update if spec.mixed_memory else update


def _gru(specs: Sequence[Any], params: PyTree) -> Cell:
    def step(h: Units, x: Inputs, dt: Time) -> Units:
        xr, xz, xn = (_dense(params["cell"][f"i{gate}"], x) for gate in "rzn")
        hr, hz, hn = (_dense(params["cell"][f"h{gate}"], h) for gate in "rzn")
        kept = sigmoid(xz + hz)
        return (1 - kept) * np.tanh(xn + sigmoid(xr + hr) * hn) + kept * h

    return step


def _lstm(specs: Sequence[Any], params: PyTree) -> Cell:
    layers, units = params["cell"], max(spec.hidden_size for spec in specs)

    def step(state: Units, x: Inputs, dt: Time) -> Units:
        h, c = _split(state, 2, units)
        i, f, g, o = (_dense(layers[f"i{n}"], x) + _dense(layers[f"h{n}"], h) for n in "ifgo")
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return np.concatenate([sigmoid(o) * np.tanh(c), c], axis=-1)

    return step


def _ltc(specs: Sequence[Any], params: PyTree) -> Cell:
    p, softplus = params["cell"], functools.partial(np.logaddexp, 0)
    cm, gleak = softplus(p["cm"]), softplus(p["gleak"])

    def synapses(prefix: str) -> Callable[[Units], tuple[Units, Units]]:
        w, sigma, mu, erev = (p[prefix + name] for name in ("w", "sigma", "mu", "erev"))
        w, every = np.where(erev != 0, softplus(w), 0), np.ones((1, w.shape[1]), w.dtype)

        def inflow(source: Units) -> tuple[Units, Units]:
            conductance = w * sigmoid(sigma * (source.reshape(len(w), -1, 1) - mu))
            return every @ conductance, every @ (conductance * erev)

        return inflow

    sensory, recurrent = synapses("sensory_"), synapses("")

    def step(v: Units, x: Inputs, dt: Time) -> Units:
        sensed, sensed_drive = sensory(x * p["input_w"] + p["input_b"])
        steady, steady_drive = gleak + sensed + ltc.EPSILON, gleak * p["vleak"] + sensed_drive
        span = dt / ltc.UNFOLDS
        for _ in range(ltc.UNFOLDS):
            conductance, drive = recurrent(v)
            v = (cm * v + span * (steady_drive + drive)) / (cm + span * (steady + conductance))
        return v

    return step


_CELLS: dict[str, Callable[[Sequence[Any], PyTree], Cell]] = {
    "cfc": _cfc,
    "gru": _gru,
    "lstm": _lstm,
    "ltc": _ltc,
}
