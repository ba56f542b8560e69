"""A model: the average of some networks, between raw inputs and outputs in raw units."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int, PyTree
from numpy.typing import ArrayLike
from scipy import special

from liquidjax import machine
from liquidjax.cells import Cell
from liquidjax.errors import ConfigError, DataError, RunError
from liquidjax.kernel.scanning import Scan, scan_for
from liquidjax.networks import Network, Steps
from liquidjax.networks.adapted import by_network, together
from liquidjax.store import exports, models
from liquidjax.store.arrays import Stored
from liquidjax.store.paths import local_path
from liquidjax.swarm import descriptions, losses, metrics
from liquidjax.swarm.data import scaling as scalings
from liquidjax.swarm.data.arrays import Arrays, spans
from liquidjax.swarm.data.columns import as_floats, clock_of
from liquidjax.swarm.data.encoding import Encoding
from liquidjax.swarm.data.scaling import Scaling
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.forms import label
from liquidjax.swarm.quantiles import Quantiles, in_order

State = Float[np.ndarray, " state"]

_STEPS_AT_ONCE = 2**13
_CHUNK = 4096
_LANES = 16
_EXPORT_FORMATS = {np.float32: 1, np.float64: 2}  # By the precision of `x` and `outputs`.
_NO_CLIP = float(np.finfo(np.float32).max)  # JSON has no infinity.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """The average of one or more trained networks, of any cells. For classes, it is of logits.

    It takes raw data, and applies the scaling and the filling of gaps that it was trained with.

    Attributes:
        networks: The best first. All must have been trained on the same data.
        scaling: One of your own, if any, which is applied to every input first.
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
        if any((network.encoding or Encoding()) != self.encoding for network in self.networks[1:]):
            raise ConfigError(
                "These networks were trained on different data, so they scale their inputs and"
                " outputs differently. Average their predictions instead."
            )
        if self.scaling is not None:
            object.__setattr__(self, "scaling", scalings.checked(self.scaling, self.input_size))

    @property
    def encoding(self) -> Encoding:
        return self.networks[0].encoding or Encoding()

    @property
    def input_size(self) -> int:
        """The raw inputs at each step."""
        return self.encoding.channel_count(self.networks[0].spec.input_size)

    @property
    def output_size(self) -> int:
        """The outputs at each step."""
        return self.networks[0].spec.output_size or 0

    @property
    def channels(self) -> list[str] | None:
        """The inputs' names, if they had any. A category's indicator is "name=category"."""
        schema = self.encoding.schema
        return list(map(str, schema.channels)) if schema and schema.channels else None

    @property
    def classes(self) -> list[Any] | None:
        """What each output is the logit of: its class, or of several labels, that label."""
        schema = self.encoding.schema
        if not (schema and schema.targets) or schema.loss == "mse":
            return None
        is_one_label = schema.loss == "cross_entropy"
        return [column.category if is_one_label else str(column) for column in schema.targets]

    @property
    def params(self) -> PyTree:
        """The first network's layers, and beside them the others' as "companion_0" and so on."""
        return together([network.params for network in self.networks])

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
            x: `Sequences`, which have their own dt and mask; or inputs as `Sequences` takes them.
            dt: The time since the previous step, `[n, time]`. It is needed if training had it.
            mask: False where a step is hidden, `[n, time]`.

        Returns:
            The outputs in the targets' units; for classes, their logits. For `Sequences` they are
            shaped as its targets, or for a table as training's. For arrays they are at every
            step, and a hidden step repeats the output before it. Where the sequences are a table's
            or of unlike lengths, their steps are end to end, as `Sequences.step_ids` has them.

        Examples:
            >>> swarm.load("models/sums").predict(np.ones((5, 10, 2))).shape
            (5, 10, 2)
        """
        by_step, schema = True, self.encoding.schema
        if not isinstance(x, Sequences):
            x = Sequences(x, None, dt, mask)
        elif dt is not None or mask is not None:
            raise DataError("Sequences have their own dt and mask. Give neither beside them.")
        else:
            is_own = x.output_size and not x.schema.is_table  # A table's kind may be a guess.
            by_step = (x.schema if is_own else schema or x.schema).has_step_targets
        features, _ = self.encoding.encoded(self.prescaled(self.matched(x, with_targets=False)))
        return x.shaped(self.outputs_for(features, by_step), by_step)

    def predict_proba(
        self, x: Sequences | ArrayLike, dt: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Float[np.ndarray, "n *time classes"]:
        """Returns what `predict` does for `x`, `dt` and `mask`, as each class's probability."""
        loss, schema = self.loss, self.encoding.schema
        if loss not in tuple(losses.NAMES):  # The user's own loss takes what its labels call for.
            loss = schema.loss if schema and schema.target_size == self.output_size else "mse"
        if loss not in losses.OF_LOGITS:
            raise ConfigError("This model's outputs are quantities, not logits. Use predict.")
        logits = self.predict(x, dt, mask).astype(float)
        are_apart = loss == "binary_cross_entropy" or self.output_size == 1
        return special.expit(logits) if are_apart else special.softmax(logits, axis=-1)

    def score(self, test: Sequences, metric: str | metrics.Function | None = None) -> float:
        """Scores the model on some data.

        Args:
            test: Sequences with the channels and the targets that it was trained on.
            metric: As `evaluate` takes it, or a loss's name. Default: training's loss.

        Returns:
            That figure, over all the targets.
        """
        test, weights, width = self.matched(test), self.output_weights, self.output_size
        if metric is None:
            loss = losses.choose(self.loss, test, output_weights=weights, outputs=width)
            chosen = metrics.of_loss(loss, test)
        else:
            chosen = metrics.choose(metric, test, self.loss, width)
        return chosen(self.predict(test).reshape(-1, width))

    def start(self) -> State:
        """Returns the state before any step: the networks' own, and what is kept of the inputs."""
        return np.zeros(self._ends[-1] + self.encoding.state_size, self._dtype)

    def step(
        self, state: State, x: ArrayLike | Mapping[str, Any], dt: Any = None
    ) -> tuple[Float[np.ndarray, " outputs"], State]:
        """Takes one step of one sequence. The first call compiles it.

        Args:
            state: From `start`, or from the step before.
            x: The step's inputs, `[channels]`, with NaN for any that was not read. If they have
                names, it may be a dictionary or a Series of those that were.
            dt: The time since the step before. It is needed if training had it, and is a duration
                such as `pd.Timedelta("5h")` if training's times were dates.

        Returns:
            The outputs, as `predict` gives them, and the next state.

        Examples:
            >>> model = swarm.load("models/sums")
            >>> outputs, state = model.step(model.start(), [0.5, np.nan])
            >>> outputs, state = model.step(state, [1.0, -0.2])
        """
        encoding, dtype = self.encoding, self._dtype
        is_named = isinstance(x, Mapping | pd.Series) and encoding.schema is not None
        x = encoding.schema.readings(x) if is_named and self.channels else x  # type: ignore[union-attr, arg-type]
        if (x := as_floats("x", x)).shape != (self.input_size,):
            raise DataError(f"x must have shape [{self.input_size}]; got {x.shape}.")
        clock = clock_of(dt)
        dt = dt if isinstance(dt, float) else 1.0 if dt is None else _one_number("dt", dt)
        if encoding.schema is not None and dt != 0:  # Zero is the same in any unit.
            encoding.schema.check_clock(clock)
        x = x if self.scaling is None else self.scaling.apply(x)
        if not 0 <= dt < np.inf or (np.isinf(x) if encoding.filling else ~np.isfinite(x)).any():
            raise DataError("x and dt must be finite, and dt not negative. Skip a hidden step.")
        x = encoding.scaled(x).astype(dtype, copy=False)  # It is scaled before it is rounded.
        with jax.default_device(machine.host_device()):  # It is over before a GPU would begin.
            outputs, state = self._compiled_step(self._checked_state(state), x, dtype.type(dt))
        return self._restored(np.asarray(outputs)), np.asarray(state)

    def unroll(
        self, state: State, x: ArrayLike, dt: ArrayLike | None = None
    ) -> tuple[Float[np.ndarray, "time outputs"], State]:
        """Takes many steps of one sequence, which may be of any length.

        An output does not change, even in its last bit, with the number of steps that follow it.

        Args:
            state: As for `step`.
            x: The inputs, `[time, channels]`.
            dt: The time since the previous step, `[time]`. It is needed if training had it.

        Returns:
            The outputs at every step, and the state after the last.
        """
        own, kept, arrays = self._begun(state, x, dt)
        outputs, own = self._unroll(own, arrays, np.arange(len(arrays.x)))
        return self._restored(outputs), np.concatenate([own, kept])

    def unroll_each(
        self, states: Sequence[State], x: Sequence[ArrayLike], dt: Sequence[ArrayLike | None]
    ) -> list[tuple[Float[np.ndarray, "time outputs"], State]]:
        """Does `unroll` for several sequences side by side, which is quicker than one by one.

        Args:
            states, x, dt: Each sequence's, as for `unroll`. They may be of unlike lengths.

        Returns:
            What `unroll` gives for each, to float32 rounding.
        """
        given = list(zip(states, x, dt, strict=True))
        if len(given) < 2:
            return [self.unroll(*each) for each in given]
        own, kept, arrays = zip(*(self._begun(*each) for each in given), strict=True)
        lanes = np.resize(np.arange(len(given)), len(given) + -len(given) % _LANES)
        lengths, parts, state = [len(each.x) for each in arrays], [], np.stack(own)[lanes]
        ends = np.pad(lengths, (0, len(lanes) - len(given)))  # The spare lanes are all hidden.
        for first in range(0, max(lengths), _CHUNK // _LANES):
            rows = first + np.arange(_CHUNK // _LANES)
            pairs = zip(lanes, ends, strict=True)
            steps = [arrays[i].steps_at(rows % lengths[i], rows < end) for i, end in pairs]
            outputs, state = self._scan(state, jax.tree.map(lambda *a: np.stack(a), *steps))
            parts.append(outputs)
        outputs = np.concatenate(parts, axis=1)
        return [
            (self._restored(outputs[i, :length]), np.concatenate([state[i], kept[i]]))
            for i, length in enumerate(lengths)
        ]

    def as_function(self) -> Callable[[Array, Array, Array], tuple[Array, Array]]:
        """Returns `step` as a pure function of JAX arrays, in the precision of its `state`."""

        def step(state: Array, x: Array, dt: Array) -> tuple[Array, Array]:
            x = x if self.scaling is None else self.scaling.apply(x)
            outputs, state = self._scaled_step(state, self.encoding.scaled(x), dt)
            return self._restored(outputs.astype(x.dtype)), state

        return step

    def export(self, path: str | os.PathLike) -> None:
        """Writes `step` as ONNX: from `state`, `x` and `dt` to `outputs` and `next_state`.

        Args:
            path: The file. Exporting replaces an earlier export, and refuses any other file.
        """
        each = self.scaling, self.encoding.inputs, self.encoding.outputs
        raw: Any = np.float64 if any(own and own.needs_float64 for own in each) else np.float32
        inputs = {
            "state": jax.ShapeDtypeStruct(self.start().shape, np.float32),
            "x": jax.ShapeDtypeStruct((self.input_size,), raw),
            "dt": jax.ShapeDtypeStruct((1,), np.float32),
        }
        metadata = {"format": _EXPORT_FORMATS[raw], "kind": "model", "loss": saved_name(self.loss)}
        metadata |= {"channels": self.channels, "classes": self.classes}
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
        encoding = self.encoding.stored()
        description = {
            **encoding.description,
            "networks": list(map(descriptions.describe, self.networks)),
            "scaling": self.scaling and {"clip": min(float(self.scaling.clip), _NO_CLIP)},
            "has_memory": self.has_memory,
            "loss": saved_name(self.loss),
            "output_weights": self.output_weights,
            "notes": dict(self.notes),
        }
        return Stored({**arrays, **encoding.arrays}, description)

    @staticmethod
    def from_stored(stored: Stored, source: object, cells: Sequence[Cell] = ()) -> "Model":
        """The inverse of `stored`. `source` names the file in an error."""
        arrays, description = stored
        try:
            scaling, loss, weights = (description[n] for n in ("scaling", "loss", "output_weights"))
            encoding = Encoding.from_stored(arrays, description)
            return Model(
                networks=tuple(
                    descriptions.described(
                        own, models.weights_of(stored, number), encoding, cells, source
                    )
                    for number, own in enumerate(description["networks"])
                ),
                scaling=scaling
                and Scaling(arrays["scaling/mean"], arrays["scaling/spread"], scaling["clip"]),
                output_weights=weights and tuple(weights),
                loss=Quantiles(*loss["quantiles"]) if isinstance(loss, dict) else loss,
                **{name: description[name] for name in ("has_memory", "notes")},
            )
        except (KeyError, TypeError) as error:
            raise RunError(f"The model {source} is damaged: {error!r}.") from error

    def matched(self, data: Sequences, with_targets: bool = True) -> Sequences:
        """`data` with training's columns. It refuses any that cannot be given them."""
        data, schema = self.encoding.matched(data, with_targets), self.encoding.schema
        inputs, targets = self.input_size, schema.target_size if schema else self.output_size
        if data.input_size != inputs or (with_targets and data.output_size != targets):
            raise DataError(f"This model has {inputs} features and {targets} outputs; got {data}.")
        return data

    def prescaled(self, data: Sequences) -> Sequences:
        """With the user's own `scaling`, if there is one."""
        return (
            data if self.scaling is None else data.with_arrays(x=self.scaling.apply(data.arrays.x))
        )

    def outputs_for(self, features: Sequences, by_step: bool) -> Float[np.ndarray, "rows outputs"]:
        """For sequences that are encoded already: a row for each step in turn, or each sequence."""
        arrays, lengths = features.arrays, features.arrays.each_length
        places = lengths.cumsum() - lengths
        outputs = np.empty((lengths.sum(), self.output_size), self._dtype)
        length = len(arrays.steps) if len(arrays.steps) <= _CHUNK else 0
        for i in np.flatnonzero(lengths > length):  # A long sequence pads no other.
            rows = arrays.starts[i] + np.arange(lengths[i])
            outputs[places[i] :][: len(rows)], _ = self._unroll(self._zeros(), arrays, rows)
        short = np.flatnonzero(lengths <= length)
        count = max(1, min(len(short), _STEPS_AT_ONCE // max(1, length)))
        for first in range(0, len(short), count):
            part = np.resize(short[first:], count)  # The last part repeats some, for one shape.
            is_step = arrays.steps < lengths[part, None]
            rows = np.where(is_step, arrays.starts[part, None] + arrays.steps, 0)
            found, _ = self._scan(self._zeros(count), arrays.steps_at(rows, is_step))
            outputs[(places[part, None] + arrays.steps)[is_step]] = found[is_step]
        if not self.has_memory and arrays.mask is not None:  # No state holds a hidden step's.
            is_own = arrays.mask[spans(arrays.starts, lengths)]
            is_own[places] = True
            outputs = outputs[np.maximum.accumulate(np.where(is_own, np.arange(len(outputs)), 0))]
        return self._restored(outputs if by_step else outputs[places + lengths - 1])

    def _restored(self, outputs: Any) -> Any:
        """The networks' mean outputs, in the targets' units."""
        outputs = self.encoding.restored(outputs)
        return in_order(self.loss, outputs) if isinstance(self.loss, Quantiles) else outputs

    def _begun(self, state: State, x: Any, dt: Any) -> tuple[State, State, Arrays]:
        """The networks' state before some steps, the inputs' after them, and the steps encoded."""
        if np.ndim(x) != 2 or not np.size(x):
            raise DataError(f"x must have shape [time, {self.input_size}]; got {np.shape(x)}.")
        data = Sequences([x], None, None if dt is None else [dt])
        own, kept = np.split(self._checked_state(state), self._ends[-1:])
        features, kept = self.encoding.encoded(self.prescaled(self.matched(data, False)), kept)
        return own, kept, features.arrays

    def _checked_state(self, state: State) -> State:
        if np.shape(state) != (size := self._ends[-1] + self.encoding.state_size,):
            raise DataError(f"state must have shape [{size}], as start() gives it.")
        return np.asarray(state, self._dtype)

    def _zeros(self, *count: int) -> Float[np.ndarray, "*count state"]:
        """The networks' first states."""
        return np.zeros((*count, self._ends[-1]), self._dtype)

    def _unroll(
        self, state: State, arrays: Arrays, rows: Int[np.ndarray, " time"]
    ) -> tuple[Float[np.ndarray, "time outputs"], State]:
        """In chunks, so that one compiled program, and little memory, serve any length."""
        parts = []
        for own in np.split(rows, range(_CHUNK, len(rows), _CHUNK)):
            steps = arrays.steps_at(np.resize(own, _CHUNK), np.arange(_CHUNK) < len(own))
            outputs, state = self._scan(state, steps)
            parts.append(outputs[: len(own)])
        return np.concatenate(parts), state

    def _scaled_step(self, state: Array, scaled: Array, dt: Array) -> tuple[Array, Array]:
        *states, kept = jnp.split(state, self._ends)
        features, kept = self.encoding.step(kept, scaled.astype(state.dtype), dt.reshape(()))
        features, kept = features.astype(state.dtype), kept.astype(state.dtype)
        steps, outputs, after = Steps(features[None], dt.reshape(1)), [], []
        for network, own in zip(self.networks, states, strict=True):
            family, spec = network.family, network.spec
            params = jax.tree.map(lambda leaf: np.asarray(leaf, state.dtype), network.params)
            before = own if self.has_memory else jnp.zeros_like(own)
            found, last = family.run(spec, params, family.traced(spec, [spec])[0], before, steps)
            outputs.append(found[0])
            after.append(last if self.has_memory else own)
        return jnp.stack(outputs).mean(axis=0), jnp.concatenate([*after, kept])

    def _scan(
        self, state: Float[np.ndarray, "*n state"], steps: Steps
    ) -> tuple[Float[np.ndarray, "*n time outputs"], Float[np.ndarray, "*n state"]]:
        """The networks' mean output, in float64."""
        x, shape = np.asarray(steps.x, state.dtype), np.shape(steps.x)[:-1]
        dt = None if steps.dt is None else np.asarray(steps.dt, state.dtype)
        steps, before = Steps(x, dt, steps.mask), state
        if not self.has_memory:  # Each step is a sequence of its own.
            steps = jax.tree.map(lambda a: a.reshape(-1, 1, *a.shape[len(shape) :]), steps)
            before = self._zeros(math.prod(shape))
        pairs = zip(self._scans, np.split(before, self._ends[:-1], axis=-1), strict=True)
        outputs, after = zip(*(scan(own, steps) for scan, own in pairs), strict=True)
        mean = np.mean(outputs, axis=0, dtype=np.float64).reshape(*shape, -1)
        return mean, np.concatenate(after, axis=-1) if self.has_memory else state

    @functools.cached_property
    def _ends(self) -> list[int]:
        return np.cumsum([network.state_size for network in self.networks]).tolist()

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(jax.tree.leaves(self.params)[0].dtype)

    @functools.cached_property
    def _scans(self) -> list[Scan]:
        """Chosen once, since the CPU kernel and JAX differ in their last bits."""
        return [scan_for(network, self._dtype) for network in self.networks]

    @functools.cached_property
    def _compiled_step(self) -> Callable[..., Any]:
        return jax.jit(jax.default_matmul_precision("highest")(self._scaled_step))

    def __repr__(self) -> str:
        each = (f"{n.family.name} of {n.spec.hidden_size} units" for n in self.networks)
        return f"{type(self).__name__}({', '.join(each)})"

    def __getstate__(self) -> dict[str, Any]:
        compiled = ("_compiled_step", "_scans")
        return {name: value for name, value in vars(self).items() if name not in compiled}


def saved_name(choice: Any) -> str | dict[str, Any]:
    """A function's stand-in is no valid name, so whatever needs it fails and says why."""
    if isinstance(choice, Quantiles):
        return {"quantiles": choice.levels}
    return f"{label(choice)}, a function that was not saved" if callable(choice) else choice


def _one_number(name: str, given: ArrayLike) -> float:
    if (values := as_floats(name, given)).size != 1:
        raise DataError(f"{name} must be one number; got shape {values.shape}.")
    return values.item()
