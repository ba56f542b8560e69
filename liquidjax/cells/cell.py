"""What a cell is, and the checks that its two functions must pass."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.draws import HostKey
from liquidjax.errors import ConfigError, check_number

_PURITY = (
    "It must be a pure JAX function: draw random numbers from init's key, change nothing outside"
    " it, and use jnp.where in place of `if` on a traced value."
)
_COMPLEX = (
    "Keep the real and the imaginary parts as two real arrays, and join them inside step with"
    " jax.lax.complex(real, imag)."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """A recurrent cell. Its state starts at zero, and the swarm adds a linear readout.

    Attributes:
        name: What tables, errors and saved trials call it.
        init: `(key, input_size, hidden_size)` to a pytree of weights, all of which are trained.
        step: `(params, state, x, dt, **hyperparameters)` to the next state, for one step of one
            sequence. `x` is `[input_size]`, and `dt` is the time since the step before.
        hyperparameters: The default of each of `step`'s own numbers. They arrive as traced floats,
            so networks that differ in them share a batch, and they can be searched.
        states: How many vectors of `hidden_size` lie end to end in the state: 2 for an LSTM. The
            first is the output.
        state_size: In place of `states`, a function from `(input_size, hidden_size)` to the state's
            length, as for a matrix memory or a clock. Its first `hidden_size` are the output.
        pads: Whether a narrow network can train inside a wider one, so that different widths share
            a program. docs/cells.md says what that asks of `init` and `step`.
    """

    name: str
    init: Callable[..., PyTree] = dataclasses.field(repr=False)
    step: Callable[..., Float[Array, " state"]] = dataclasses.field(repr=False)
    hyperparameters: Mapping[str, float] = dataclasses.field(default_factory=dict, repr=False)
    _: dataclasses.KW_ONLY
    states: int = dataclasses.field(default=1, repr=False)
    state_size: Callable[[int, int], int] | None = dataclasses.field(default=None, repr=False)
    pads: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ConfigError(f"A cell's first argument is its name; got {self.name!r}.")
        if not (callable(self.init) and callable(self.step)):
            raise ConfigError(f"The cell {self.name!r} needs two functions, init and step.")
        is_mapping = isinstance(self.hyperparameters, Mapping)
        if not is_mapping or not all(isinstance(name, str) for name in self.hyperparameters):
            raise ConfigError(
                f"The hyperparameters of the cell {self.name!r} are a dictionary of defaults, such"
                f' as {{"speed": 1.0}}; got {self.hyperparameters!r}.'
            )
        for name, default in self.hyperparameters.items():
            check_number(f"The default {name} of the cell {self.name!r}", default)
        check_number(f"states of the cell {self.name!r}", self.states, whole=True, at_least=1)
        if self.state_size is not None and (self.states != 1 or not callable(self.state_size)):
            raise ConfigError(
                f"Give the cell {self.name!r} either states, a number of vectors, or state_size, a"
                " function of (input_size, hidden_size)."
            )
        defaults = {name: float(value) for name, value in self.hyperparameters.items()}
        object.__setattr__(self, "hyperparameters", defaults)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A built-in cell is pickled as a call that gives it, or its copy would be a user's own."""
        return _call_that_gives(self) or super().__reduce_ex__(protocol)


def is_built_in(cell: Cell) -> bool:
    """Whether the cell's code is this package's. Every layout of GRU-D is."""
    return isinstance(cell, Cell) and _call_that_gives(cell) is not None


def _call_that_gives(cell: Cell) -> tuple[Callable[..., Any], tuple] | None:
    """For a built-in cell, a function and the arguments for which it returns that very cell."""
    from liquidjax.cells.grud import gru_d, layout_of  # It is made with this module.

    if _built_in(cell.name) is cell:
        return _built_in, (cell.name,)
    layout = layout_of(cell)
    return None if layout is None else (gru_d, (layout.channels, layout.gappy))


def _built_in(name: str) -> Cell | None:
    from liquidjax.cells import BUILT_IN  # They are made with this module.

    return BUILT_IN.get(name)


def uniform(
    key: PRNGKeyArray, shape: tuple[int, ...], low: Any = 0.0, high: Any = 1.0
) -> Float[Array, "*shape"]:
    """Draws uniformly, so that the draws of any smaller shape are the first along each axis.

    A cell that `pads` draws its first weights with this, so that padding does not change them.

    Args:
        key: Seeds the draws.
        shape: The result's.
        low, high: The ends of the range. They may be traced.

    Returns:
        The draws, in JAX's default float.
    """
    if isinstance(key, HostKey):
        for size in shape[:-1]:
            key = key.fold_in(np.arange(size))
        return cast(Array, key.uniform(shape[-1], low, high))
    if len(shape) < 2:
        return jax.random.uniform(key, shape, float, low, high)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(shape[0]))
    return jax.vmap(lambda key: uniform(key, shape[1:], low, high))(keys)


def time_passed(dt: Float[Array, ""], time_scale: Any, dt_zero: Any) -> Float[Array, ""]:
    """For a cell that reads its input only as time passes, so that a `dt` of zero would lose it."""
    return jnp.where(dt < dt_zero / 1000, dt_zero, dt) / time_scale


def state_size(cell: Cell, input_size: int, hidden_size: int) -> int:
    """The length of the state, checked."""
    if cell.state_size is None:
        return cell.states * hidden_size
    with blaming(cell.name, "state_size(input_size, hidden_size)"):
        size = cell.state_size(input_size, hidden_size)
    check_number(f"state_size of the cell {cell.name!r}", size, whole=True, at_least=hidden_size)
    return size


def first_weights(
    cell: Cell, key: PRNGKeyArray, input_size: int, hidden_size: int, units: Any = None
) -> PyTree:
    """`cell.init`, checked, in JAX's default float. `units` is the true width, if it is padded."""
    true_width = {"units": hidden_size if units is None else units} if cell.pads else {}
    with blaming(cell.name, "init(key, input_size, hidden_size)"):
        params = jax.tree.map(jnp.asarray, cell.init(key, input_size, hidden_size, **true_width))
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            advice = _COMPLEX if jnp.iscomplexobj(leaf) else "Keep constants in step."
            raise ConfigError(
                f"Every weight of the cell {cell.name!r} is trained, so it must be floating point,"
                f" but params{jax.tree_util.keystr(path)} is {leaf.dtype}. {advice}"
            )
    return jax.tree.map(lambda leaf: leaf.astype(float), params)


def next_state(
    cell: Cell,
    params: PyTree,
    hyperparameters: Mapping[str, Any],
    state: Float[Array, " state"],
    x: Float[Array, " features"],
    dt: Float[Array, ""],
) -> Float[Array, " state"]:
    """`cell.step`, checked. The checks run as it is traced, so they cost training nothing."""
    given = jax.tree.map(lambda leaf: leaf, params)
    with blaming(cell.name, f"step({', '.join(['params, state, x, dt', *hyperparameters])})"):
        after = cell.step(given, state, x, dt, **hyperparameters)
    if list(map(id, jax.tree.leaves(given))) != list(map(id, jax.tree.leaves(params))):
        raise ConfigError(f"The step of the cell {cell.name!r} changes its params. {_PURITY}")
    if not isinstance(after, jax.Array) or after.shape != state.shape:
        found = f"shape {after.shape}" if isinstance(after, jax.Array) else type(after).__name__
        raise ConfigError(
            f"The step of the cell {cell.name!r} must return the next state, one JAX array of shape"
            f" {state.shape}; got {found}. For a state of several vectors, concatenate them and"
            " give the cell states=."
        )
    if jnp.iscomplexobj(after):
        raise ConfigError(
            f"The step of the cell {cell.name!r} returns a complex state, but a state is real and"
            f" would lose its imaginary part. {_COMPLEX} Return jnp.concatenate([z.real, z.imag])"
            " and give the cell states=2; or in a Flax cell, carry the pair (z.real, z.imag)."
        )
    return after.astype(state.dtype)


def digest(cell: Cell, input_size: int, hidden_size: int) -> str:
    """Tells what the cell computes now, which changes with any outside value that it reads.

    A cell that gives two answers in a row is refused.
    """

    def traced() -> str:
        def run(key: PRNGKeyArray, values: dict[str, float], *step: Array) -> Array:
            params = first_weights(cell, key, input_size, hidden_size)
            return next_state(cell, params, values, *step)

        shapes = (state_size(cell, input_size, hidden_size),), (input_size,), ()
        step = (jax.ShapeDtypeStruct(s, jax.dtypes.canonicalize_dtype(float)) for s in shapes)
        key = jax.eval_shape(jax.random.key, 0)
        program = jax.jit(run).lower(key, dict(cell.hyperparameters), *step)
        return hashlib.sha256(program.as_text().encode()).hexdigest()

    if (first := traced()) != traced():
        raise ConfigError(f"The cell {cell.name!r} differs from one call to the next. {_PURITY}")
    return first


@contextlib.contextmanager
def blaming(name: str, call: str) -> Iterator[None]:
    """Names the cell, and the call, in whatever its code raises."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # It is the user's code, and may raise anything.
        is_impure = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}."
        raise ConfigError(
            f"In the cell {name!r}, {call} raised {cause}{f' {_PURITY}' * is_impure}"
        ) from error
