"""A model: the average of some networks, behind the scaling of their inputs."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from liquidjax import machine
from liquidjax.cells import Cell
from liquidjax.errors import ConfigError, DataError, RunError, check_number
from liquidjax.networks import Network, Steps
from liquidjax.store import exports, models
from liquidjax.store.arrays import Stored
from liquidjax.store.paths import local_path
from liquidjax.swarm import descriptions, losses, metrics
from liquidjax.swarm.forms import label
from liquidjax.swarm.sequences import Sequences, as_floats, as_steps

State = Float[np.ndarray, " state"]

_STEPS_AT_ONCE = 2**15
_CHUNK = 4096
_COMPANION = "companion_"
_EXPORT_FORMAT = 1
_NO_CLIP = float(np.finfo(np.float32).max)  # JSON has no infinity.


class Scaling(NamedTuple):
    """What turns raw inputs into those that the networks take.

    Attributes:
        mean, spread: Each feature's. An infinite spread hides the feature.
        clip: The most spreads from its mean that a value may lie.
    """

    mean: Float[np.ndarray, " features"]
    spread: Float[np.ndarray, " features"]
    clip: float

    def apply(self, x: Any) -> Any:
        """Returns `x`, a NumPy or a JAX array, scaled. A NaN becomes zero, which is the mean."""
        xp = jnp if isinstance(x, jax.Array) else np
        with np.errstate(over="ignore", invalid="ignore"):
            x = (x - self.mean) / self.spread
        return xp.minimum(xp.maximum(xp.where(xp.isnan(x), 0, x), -self.clip), self.clip)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """The average of one or more trained networks, of any cells. For classes, it is of logits.

    Attributes:
        networks: The best first.
        scaling: Is applied to every input, if there is one.
        has_memory: If not, every step starts from a zero state.
        loss, output_weights: Those that it was trained under, which `score` takes by default.
        notes: Any JSON, which is saved with the model.
    """

    networks: tuple[Network, ...]
    scaling: Scaling | None = None
    has_memory: bool = True
    loss: str | losses.Loss = "mse"
    output_weights: tuple[float, ...] | None = None
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(isinstance(network, Network) for network in self.networks):
            raise ConfigError("networks holds swarm.Networks, such as a trial's model.networks.")
        sizes = {(network.spec.input_size, network.spec.output_size) for network in self.networks}
        if len(sizes) != 1:
            raise ConfigError(
                "A model needs one or more networks, all with the same numbers of features and"
                f" outputs; got {sorted(sizes)}."
            )
        if self.scaling is not None:
            scaling = _checked_scaling(self.scaling, self.networks[0].spec.input_size)
            object.__setattr__(self, "scaling", scaling)

    @property
    def params(self) -> PyTree:
        """The first network's layers, and beside them the others' as "companion_0" and so on."""
        first, *others = self.networks
        return first.params | {f"{_COMPANION}{i}": n.params for i, n in enumerate(others)}

    def with_params(self, params: PyTree) -> Self:
        """Returns the same model with other weights, shaped as `params` is."""
        pairs = zip(self.networks, by_network(params), strict=True)
        networks = tuple(dataclasses.replace(network, params=own) for network, own in pairs)
        return dataclasses.replace(self, networks=networks)

    def predict(
        self, x: Sequences | ArrayLike, dt: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Float[np.ndarray, "n *time outputs"]:
        """Runs the model on some sequences, each from a zero state.

        Args:
            x: The inputs, `[n, time, features]`; or `Sequences`, which have their own dt and mask.
            dt: The time since the previous step, `[n, time]`. Default: 1, whatever training had.
            mask: False where a step is hidden, `[n, time]`. Only there may `x` and `dt` be NaN.

        Returns:
            The outputs at every step; for classes, their logits. A hidden step repeats the output
            before it, so `[:, -1]` is the last visible step's. For `Sequences`, they are shaped as
            its targets.
        """
        if isinstance(x, Sequences):
            if dt is not None or mask is not None:
                raise DataError("Sequences have their own dt and mask. Give neither beside them.")
            self.check_sizes(x)
            last = slice(None) if x.has_target_at_each_step else -1
            parts = map(x.steps, _parts(len(x), x.length))
            return np.concatenate([self._outputs(*steps)[:, last] for steps in parts])
        x = self._checked(x, "n", "time")
        steps = as_steps(x, dt, mask, may_have_gaps=self.scaling is not None)
        return np.concatenate([self._outputs(*steps.of(part)) for part in _parts(*x.shape[:2])])

    def score(self, test: Sequences, metric: str | metrics.Function | None = None) -> float:
        """Scores the model on some data.

        Args:
            test: Sequences with as many features and outputs as it was trained on.
            metric: As `evaluate` takes it, or "mse" or "cross_entropy". Default: training's loss.

        Returns:
            That figure, over all the targets.
        """
        self.check_sizes(test)
        if metric is None:
            metric = losses.choose(self.loss, test, output_weights=self.output_weights)
        chosen = metrics.choose(metric, test, self.loss)
        return chosen(self.predict(test).reshape(chosen.y.shape))

    def start(self) -> State:
        """Returns the state before any step: the networks' own, end to end."""
        return np.zeros(sum(network.spec.state_size for network in self.networks), self._dtype)

    def step(
        self, state: State, x: ArrayLike, dt: float = 1.0
    ) -> tuple[Float[np.ndarray, " outputs"], State]:
        """Takes one step of one sequence. The first call compiles it.

        Args:
            state: From `start`, or from the step before.
            x: The step's inputs, `[features]`.
            dt: The time since the step before.

        Returns:
            The outputs, as `predict` gives them, and the next state.
        """
        x, dtype = self._checked(x), self._dtype
        if not isinstance(dt, float):
            dt = _one_number("dt", dt)
        if not (0 <= dt < np.inf and (self.scaling or np.isfinite(x).all())):
            raise DataError("x and dt must be finite, and dt not negative. Skip a hidden step.")
        x = x if self.scaling is None else self.scaling.apply(x)  # Before it is rounded.
        given = self._checked_state(state), x.astype(dtype, copy=False), dtype.type(dt)
        with jax.default_device(machine.host_device()):  # It is over before a GPU would begin.
            outputs, state = self._compiled_step(*given)
        return np.asarray(outputs), np.asarray(state)

    def unroll(
        self, state: State, x: ArrayLike, dt: ArrayLike | None = None
    ) -> tuple[Float[np.ndarray, "time outputs"], State]:
        """Takes many steps of one sequence, which may be of any length.

        An output does not change, even in its last bit, with the number of steps that follow it.

        Args:
            state: As for `step`.
            x: The inputs, `[time, features]`.
            dt: The time since the previous step, `[time]`. Default: 1.

        Returns:
            The outputs at every step, and the state after the last.
        """
        x = self._checked(x, "time")
        dt = np.ones(len(x)) if dt is None else as_floats("dt", dt)
        as_steps(x[None], dt[None], may_have_gaps=self.scaling is not None)
        parts = []
        for first in range(0, len(x), _CHUNK):  # One compiled program then serves any length.
            count = min(_CHUNK, len(x) - first)
            steps = Steps(_chunk(x[first:]), _chunk(dt[first:]), np.arange(_CHUNK) < count)
            outputs, state = self._scan(self._checked_state(state), steps)
            parts.append(outputs[:count])
        return np.concatenate(parts), state

    def as_function(self) -> Callable[[Array, Array, Array], tuple[Array, Array]]:
        """Returns `step` as a pure function of JAX arrays, in the precision of its `state`."""

        def step(state: Array, x: Array, dt: Array) -> tuple[Array, Array]:
            x = x if self.scaling is None else self.scaling.apply(x)
            steps, outputs, after = Steps(x[None], dt.reshape(1)), [], []
            before = state if self.has_memory else jnp.zeros_like(state)
            for network, own in zip(self.networks, jnp.split(before, self._ends[:-1]), strict=True):
                family, spec = network.family, network.spec
                params = jax.tree.map(lambda leaf: np.asarray(leaf, state.dtype), network.params)
                found, own = family.scan(spec, params, family.traced(spec, [spec])[0], own, steps)
                outputs.append(found[0])
                after.append(own)
            mean = jnp.stack(outputs).mean(axis=0)
            return mean, jnp.concatenate(after) if self.has_memory else state

        return step

    def export(self, path: str | os.PathLike) -> None:
        """Writes `step` as ONNX: from `state`, `x` and `dt` to `outputs` and `next_state`.

        Args:
            path: The file. Exporting replaces an earlier export, and refuses any other file.
        """
        sizes = {"state": self._ends[-1], "x": self.networks[0].spec.input_size, "dt": 1}
        inputs = {name: jax.ShapeDtypeStruct((size,), np.float32) for name, size in sizes.items()}
        metadata = {"format": _EXPORT_FORMAT, "kind": "model", "loss": saved_name(self.loss)}
        exports.write(path, self.as_function(), inputs, ["outputs", "next_state"], metadata)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the folder `path`, for `swarm.load`. It replaces an earlier model only."""
        models.save(local_path(path), self.stored())

    def stored(self) -> Stored:
        """The content of its file."""
        try:
            json.dumps(dict(self.notes), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"A model's notes must be strict JSON: {error}.") from error
        arrays = {
            f"network_{number}/{name}": array
            for number, network in enumerate(self.networks)
            for name, array in descriptions.named_weights(network).items()
        }
        if self.scaling is not None:
            arrays |= {"scaling/mean": self.scaling.mean, "scaling/spread": self.scaling.spread}
        description = {
            "networks": list(map(descriptions.describe, self.networks)),
            "scaling": self.scaling and {"clip": min(float(self.scaling.clip), _NO_CLIP)},
            "has_memory": self.has_memory,
            "loss": saved_name(self.loss),
            "output_weights": self.output_weights,
            "notes": dict(self.notes),
        }
        return Stored(arrays, description)

    @staticmethod
    def from_stored(stored: Stored, source: object, cells: Sequence[Cell] = ()) -> "Model":
        """The inverse of `stored`. `source` names the file in an error."""
        arrays, description = stored
        try:
            scaling, weights = description["scaling"], description["output_weights"]
            return Model(
                networks=tuple(
                    descriptions.described(own, models.weights_of(stored, number), cells, source)
                    for number, own in enumerate(description["networks"])
                ),
                scaling=scaling
                and Scaling(arrays["scaling/mean"], arrays["scaling/spread"], scaling["clip"]),
                output_weights=weights and tuple(weights),
                **{name: description[name] for name in ("has_memory", "loss", "notes")},
            )
        except (KeyError, TypeError) as error:
            raise RunError(f"The model {source} is damaged: {error!r}.") from error

    def check_sizes(self, data: Sequences) -> None:
        """Refuses data with other numbers of features or outputs."""
        if not isinstance(data, Sequences):
            raise DataError(f"The data must be a swarm.Sequences(x, y); got {type(data).__name__}.")
        inputs, outputs = self.networks[0].spec.input_size, self.networks[0].spec.output_size
        if (data.input_size, data.output_size) != (inputs, outputs):
            raise DataError(f"This model has {inputs} features and {outputs} outputs; got {data}.")

    def _checked(self, x: ArrayLike, *axes: str) -> np.ndarray:
        x, features = as_floats("x", x), self.networks[0].spec.input_size
        if x.shape[len(axes) :] != (features,) or not x.size:
            shape = ", ".join([*axes, str(features)])
            raise DataError(f"x must have shape [{shape}], none zero; got {x.shape}.")
        return x

    def _checked_state(self, state: State) -> State:
        if np.shape(state) != (size := self._ends[-1],):
            raise DataError(f"state must have shape [{size}], as start() gives it.")
        return np.asarray(state, self._dtype)

    def _outputs(self, x: Any, dt: Any, mask: Any) -> Float[np.ndarray, "n time outputs"]:
        states = np.tile(self.start(), (len(x), 1))
        outputs = self._scan(states, Steps(x, dt, mask))[0].astype(self._dtype)
        if self.has_memory or mask is None:
            return outputs
        last_visible = np.maximum.accumulate(np.where(mask, np.arange(x.shape[1]), 0), axis=1)
        return np.take_along_axis(outputs, last_visible[..., None], axis=1)

    def _scan(
        self, state: Float[np.ndarray, "*n state"], steps: Steps
    ) -> tuple[Float[np.ndarray, "*n time outputs"], Float[np.ndarray, "*n state"]]:
        """The networks' mean output, in float64."""
        x, shape = np.asarray(steps.x), np.shape(steps.x)[:-1]
        x = np.asarray(x if self.scaling is None else self.scaling.apply(x), state.dtype)
        dt = None if steps.dt is None else np.asarray(steps.dt, state.dtype)
        steps, before = Steps(x, dt, steps.mask), state
        if not self.has_memory:  # Each step is a sequence of its own.
            steps = jax.tree.map(lambda a: a.reshape(-1, 1, *a.shape[len(shape) :]), steps)
            before = np.tile(self.start(), (math.prod(shape), 1))
        pairs = zip(self.networks, np.split(before, self._ends[:-1], axis=-1), strict=True)
        outputs, after = zip(*(network.scan(own, steps) for network, own in pairs), strict=True)
        mean = np.mean(outputs, axis=0, dtype=np.float64).reshape(*shape, -1)
        return mean, np.concatenate(after, axis=-1) if self.has_memory else state

    @functools.cached_property
    def _ends(self) -> list[int]:
        return np.cumsum([network.spec.state_size for network in self.networks]).tolist()

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(jax.tree.leaves(self.params)[0].dtype)

    @functools.cached_property
    def _compiled_step(self) -> Callable[..., Any]:
        step = Model(networks=self.networks, has_memory=self.has_memory).as_function()
        return jax.jit(jax.default_matmul_precision("highest")(step))

    def __repr__(self) -> str:
        each = (f"{n.family.name} of {n.spec.hidden_size} units" for n in self.networks)
        return f"{type(self).__name__}({', '.join(each)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled_step"}


def by_network(params: PyTree) -> list[PyTree]:
    """Each network's weights, from a model's."""
    first = {name: layer for name, layer in params.items() if not name.startswith(_COMPANION)}
    return [first, *(params[f"{_COMPANION}{i}"] for i in range(len(params) - len(first)))]


def saved_name(choice: Any) -> str:
    """A function's stand-in is no valid name, so whatever needs it fails and says why."""
    return f"{label(choice)}, a function that was not saved" if callable(choice) else choice


def _checked_scaling(scaling: Scaling, features: int) -> Scaling:
    """With a NumPy vector for each of its mean and spread, however they were given."""
    if not isinstance(scaling, Scaling):
        raise ConfigError(f"scaling is a swarm.Scaling; got {type(scaling).__name__}.")

    def vector(name: str) -> Float[np.ndarray, " features"]:
        values = as_floats(name, getattr(scaling, name)).ravel()
        if len(values) not in (1, features):
            raise ConfigError(f"This model has {features} features, and {name} has {len(values)}.")
        return np.resize(values, features)

    mean, spread = vector("mean"), vector("spread")
    if not (np.isfinite(mean).all() and (spread >= 0).all()):  # A NaN would hide its feature.
        raise ConfigError(
            "A scaling's mean must be finite, and its spread neither NaN nor negative. For data"
            " with gaps, use np.nanmean and np.nanstd."
        )
    if scaling.clip != math.inf:
        check_number("clip", scaling.clip, above=0)
    return Scaling(mean, spread, float(scaling.clip))


def _one_number(name: str, given: ArrayLike) -> float:
    if (values := as_floats(name, given)).size != 1:
        raise DataError(f"{name} must be one number; got shape {values.shape}.")
    return values.item()


def _parts(count: int, length: int) -> list[slice]:
    size = max(1, _STEPS_AT_ONCE // length)
    return [slice(first, first + size) for first in range(0, count, size)]


def _chunk(rows: np.ndarray) -> np.ndarray:
    """The first `_CHUNK` of them, padded with zeros."""
    rows = rows[:_CHUNK]
    return np.pad(rows, [(0, _CHUNK - len(rows)), (0, 0)][: rows.ndim])
