"""Any `cells.Cell` as a family: the cell, dropout on its outputs, and a linear readout."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from liquidjax.cells.cell import Cell, first_weights, is_built_in, next_state, state_size, uniform
from liquidjax.cells.dense import constant
from liquidjax.cfc.cell import dense
from liquidjax.draws import BlankKey, HostKey
from liquidjax.errors import ConfigError
from liquidjax.hyperparameters import HYPERPARAMETERS, Catalogue, Hyperparameter
from liquidjax.networks.family import Family, Steps
from liquidjax.networks.scans import over_time

_COMMON = {
    "hidden_size": HYPERPARAMETERS["hidden_size"],
    "dropout": dataclasses.replace(HYPERPARAMETERS["dropout"], default=0.0),
}
# Tracing a cell for each width can take longer than the CPU kernel takes to train it. So these
# draw their weights from a `HostKey` too, and state their `step_floats` for each input and unit.
_UNTRACED = {"gru": (4, 22), "lstm": (4, 30), "grud": (12, 30), "ssm": (4, 58)}


@dataclasses.dataclass(frozen=True)
class CellSpec:
    """A network of one cell. Its weights are the cell's own, as "cell", and a "readout"."""

    cell: Cell
    input_size: int
    hidden_size: int
    output_size: int | None
    dropout: float
    constants: tuple[tuple[str, float], ...]  # The cell's own hyperparameters.

    @property
    def state_size(self) -> int:
        return state_size(self.cell, self.input_size, self.hidden_size)


class Traced(NamedTuple):
    """What sets a member apart. Only a cell that pads has the last two."""

    dropout: Float[Array, ""] | float
    constants: dict[str, Any]
    units: Int[Array, ""] | int | None = None
    shapes: PyTree = None  # Each tensor's true shape, as an array.


@dataclasses.dataclass(frozen=True)
class Recurrent(Family[CellSpec]):
    """The networks of one `Cell`.

    `digest` keeps a cell whose outside values have changed from its old compiled programs.
    """

    cell: Cell
    digest: str = ""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.cell.name

    @property
    def hyperparameters(self) -> Catalogue:  # type: ignore[override]
        return _COMMON | {
            name: dataclasses.replace(HYPERPARAMETERS[name], default=default)
            if is_built_in(self.cell) and name in HYPERPARAMETERS
            else Hyperparameter(default, "log", {}, "cell", sweep=_around)
            for name, default in self.cell.hyperparameters.items()
        }

    @property
    def cell_form(self) -> dict[str, Any]:
        return {"cell": self.cell}

    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int | None) -> CellSpec:
        values = {name: row.default for name, row in self.hyperparameters.items()} | dict(values)
        constants = tuple((name, float(values[name])) for name in self.cell.hyperparameters)
        hidden, dropout = values["hidden_size"], float(values["dropout"])
        return CellSpec(self.cell, inputs, hidden, outputs, dropout, constants)

    def init(self, key: PRNGKeyArray, spec: CellSpec, traced: Traced) -> PyTree:
        own, last = jax.random.split(key)
        sizes = spec.input_size, spec.hidden_size
        params = {"cell": first_weights(self.cell, own, *sizes, traced.units)}
        params |= _first_readout(last, spec, traced.units)
        return params if traced.shapes is None else jax.tree.map(_zeroed, params, traced.shapes)

    def init_on_host(self, key: HostKey, spec: CellSpec) -> PyTree:
        """What `init` gives at the true size, in NumPy, for a cell that is never traced for it."""
        own, last = key.split()
        params = {"cell": self.cell.init(own, spec.input_size, spec.hidden_size)}
        return params | _first_readout(last, spec)

    def unroll(
        self,
        spec: CellSpec,
        params: PyTree,
        traced: Traced,
        x: Float[Array, "time tile features"],
        dt: Float[Array, "time tile"] | None,
        mask: Bool[Array, "time tile"] | None,
        keys: Array | None,
    ) -> Float[Array, "time tile hidden"]:
        start = jnp.zeros((x.shape[1], spec.state_size))
        outputs, _ = self._run(spec, params, traced.constants, start, x, dt, mask)
        if keys is None:
            return outputs
        # One mask a sequence. The first values of a 1-D draw are the same however far it is padded.
        kept = jax.vmap(lambda key: uniform(key, (spec.hidden_size,)))(keys) >= traced.dropout
        return outputs * jnp.where(kept, 1 / (1 - traced.dropout), 0)[None]

    def _run(
        self,
        spec: CellSpec,
        params: PyTree,
        constants: Mapping[str, Any],
        start: Float[Array, "tile state"],
        x: Float[Array, "time tile features"],
        dt: Float[Array, "time tile"] | None,
        mask: Bool[Array, "time tile"] | None,
    ) -> tuple[Float[Array, "time tile hidden"], Float[Array, "tile state"]]:
        """The cell's output after each step from `start`, and its last state."""
        step = jax.vmap(functools.partial(next_state, self.cell, params["cell"], constants))
        x, dt = x.astype(start.dtype), jnp.ones(x.shape[:2]) if dt is None else dt
        if mask is not None:  # A discarded NaN would poison gradients, and a cell may divide by dt.
            mask = mask.astype(bool)
            x, dt = jnp.where(mask[..., None], x, 0), jnp.where(mask, dt, 1)

        def advance(state: Array, inputs: tuple) -> tuple[Array, Array]:
            x, dt, visible = inputs
            after = step(state, x, dt)
            after = after if visible is None else jnp.where(visible[:, None], after, state)
            return after, after[:, : spec.hidden_size]

        last, outputs = over_time(advance, start, (x, dt, mask))
        return outputs, last

    def readout(self, spec: CellSpec, params: PyTree, states: Array) -> Array:
        return states if spec.output_size is None else dense("readout", params["readout"], states)

    def scan(
        self, spec: CellSpec, params: PyTree, traced: Traced, state: Array, steps: Steps
    ) -> tuple[Array, Array]:
        x, dt, mask = jax.tree.map(lambda array: array[:, None], steps)
        hidden, last = self._run(spec, params, traced.constants, state[None], x, dt, mask)
        return self.readout(spec, params, hidden[:, 0]), last[0]

    def to_json(self, spec: CellSpec) -> dict[str, Any]:
        return vars(spec) | {"cell": self.name, "constants": dict(spec.constants)}

    def from_json(self, record: Mapping[str, Any]) -> CellSpec:
        values = {name: record[name] for name in _COMMON} | record["constants"]
        return self.spec(values, record["input_size"], record["output_size"])

    def kind(self, spec: CellSpec) -> Hashable:
        return None if self.cell.pads else spec.hidden_size

    def envelope(self, specs: Sequence[CellSpec], round_up: Callable[[int], int]) -> CellSpec:
        hidden = max(spec.hidden_size for spec in specs)
        sizes = {"hidden_size": round_up(hidden) if self.cell.pads else hidden}
        return self.spec(sizes, specs[0].input_size, specs[0].output_size)

    def traced(self, envelope: CellSpec, specs: Sequence[CellSpec]) -> list[Traced]:
        def own(spec: CellSpec) -> Traced:
            traced = Traced(spec.dropout, dict(spec.constants))
            if not self.cell.pads:
                return traced
            shapes = jax.tree.map(lambda leaf: np.array(leaf.shape, np.int32), self.shapes(spec))
            return traced._replace(units=spec.hidden_size, shapes=shapes)

        return list(map(own, specs))

    def sizes(self, envelope: CellSpec, traced: Traced) -> PyTree | None:
        return jax.tree.map(jnp.prod, traced.shapes)

    def trim(self, params: PyTree, spec: CellSpec) -> PyTree:
        def cut(array: Array, true: jax.ShapeDtypeStruct) -> np.ndarray:
            return np.array(array[tuple(map(slice, true.shape))])

        return jax.tree.map(cut, params, self.shapes(spec))

    def input_weights(self, spec: CellSpec) -> PyTree:
        """The matrices that have a row for each of something other than the units."""
        wider = self.shapes(dataclasses.replace(spec, hidden_size=2 * spec.hidden_size))

        def reads_inputs(own: jax.ShapeDtypeStruct, other: jax.ShapeDtypeStruct) -> bool:
            return own.ndim == 2 and own.shape[0] == other.shape[0]

        return jax.tree.map(reads_inputs, self.shapes(spec), wider)

    def shapes(self, spec: CellSpec) -> PyTree:
        sizes = self.spec({"hidden_size": spec.hidden_size}, spec.input_size, spec.output_size)
        return _shapes(self, sizes, jax.dtypes.canonicalize_dtype(float))

    def step_floats(self, spec: CellSpec) -> int:
        if _is_traced(self.cell):
            return super().step_floats(spec)
        for_input, for_unit = _UNTRACED[self.name]
        return for_input * spec.input_size + for_unit * spec.hidden_size


@functools.lru_cache(maxsize=1024)
def _shapes(family: Recurrent, spec: CellSpec, dtype: np.dtype) -> PyTree:
    if _is_traced(family.cell):
        return jax.eval_shape(lambda: family.init(jax.random.key(0), spec, Traced(0.0, {})))
    blank = family.init_on_host(BlankKey(), spec)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), blank)


def _is_traced(cell: Cell) -> bool:
    return cell.name not in _UNTRACED or not is_built_in(cell)


def _first_readout(key: Any, spec: CellSpec, units: Any = None) -> dict[str, PyTree]:
    if spec.output_size is None:
        return {}
    limit = (3 / (spec.hidden_size if units is None else units)) ** 0.5
    kernel = uniform(key, (spec.hidden_size, spec.output_size), -limit, limit)
    return {"readout": {"kernel": kernel, "bias": constant(key, spec.output_size)}}


def _zeroed(tensor: Float[Array, "*shape"], true: Int[Array, " axes"]) -> Float[Array, "*shape"]:
    for axis in range(tensor.ndim):
        is_real = jax.lax.broadcasted_iota(true.dtype, tensor.shape, axis) < true[axis]
        tensor = jnp.where(is_real, tensor, 0)
    return tensor


def _around(value: float) -> tuple[float, float]:
    """Half to double, since nothing is known of what a cell's own number means."""
    return (min(value / 2, 2 * value), max(value / 2, 2 * value)) if value else (0.0, 1.0)


@functools.lru_cache(maxsize=64)
def check_padding(family: Recurrent, inputs: int) -> None:
    """Refuses a cell that says that it pads, if a padded network's gradient is not its own."""
    narrow = family.spec({"hidden_size": 4}, inputs, 1)
    wide = family.spec({"hidden_size": 8}, inputs + 1, 1)  # A later layer has padded inputs.
    x = np.sin(np.arange(3 * inputs)).reshape(3, 1, inputs)

    @functools.partial(jax.jit, static_argnums=0)
    def gradient(spec: CellSpec, traced: Traced) -> PyTree:
        def total(params: PyTree) -> Array:
            padded = jnp.pad(x, [(0, 0), (0, 0), (0, spec.input_size - inputs)])
            states = family.unroll(spec, params, traced, padded, None, None, None)
            return family.readout(spec, params, states).sum()

        return jax.grad(total)(family.init(jax.random.key(0), spec, traced))

    [traced] = family.traced(wide, [narrow])
    with jax.default_matmul_precision("highest"):
        alone, padded = jax.device_get([gradient(spec, traced) for spec in (narrow, wide)])
    for own, whole in zip(*map(jax.tree.leaves, (alone, padded)), strict=True):
        extra = [(0, max(0, more - n)) for n, more in zip(own.shape, whole.shape, strict=True)]
        expected = np.pad(own, extra) if extra else own
        if expected.size != whole.size or not np.allclose(whole, expected, 1e-3, 1e-5):
            raise ConfigError(
                f"The cell {family.name!r} has pads=True, but padding it with zeros changes"
                " its training. See docs/cells.md for what padding needs, or leave pads out."
            )
