"""The swarm as a pure function: the training loop, with nothing of the host around it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from liquidjax import hyperparameters
from liquidjax.errors import ConfigError, DataError, check_choice, check_number
from liquidjax.networks import Spec
from liquidjax.networks.cfc_unpadded import differentiable
from liquidjax.optim.optimizers import Recipe
from liquidjax.swarm import losses, optimizers
from liquidjax.swarm.data.arrays import Arrays
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.network import PaddedNetwork

Rates = Float[ArrayLike, "#particles"]


def _adam(h: Any, weight_decay: Any) -> optax.GradientTransformation:
    # Where a weight's gradient is zero, the derivative of Adam's root is infinite without this.
    return optax.adamw(
        h.learning_rate, h.momentum, eps=h.epsilon, eps_root=1e-30, weight_decay=weight_decay
    )


_OPTIMIZERS: dict[str, str | Recipe] = {
    "adamw": Recipe(lambda h: _adam(h, h.weight_decay), (), (), ""),
    "adam": Recipe(lambda h: _adam(h, 0.0), (), (), ""),
    "sgd": "sgd",
}


def fit(
    spec: Spec,
    vectors: Float[ArrayLike, "particles n"],
    x: Float[ArrayLike, "sequences time features"],
    y: Float[ArrayLike, "sequences *time outputs"],
    dt: Float[ArrayLike, "sequences time"] | None = None,
    mask: Bool[ArrayLike, "sequences time"] | None = None,
    *,
    key: PRNGKeyArray,
    steps: int = 100,
    batch_size: int | None = None,
    learning_rate: Rates = 1e-3,
    gradient_clip: Rates = 1.0,
    weight_decay: Rates = 1e-4,
    optimizer: str | optimizers.Factory = "adamw",
    loss: str | losses.Loss = "mse",
) -> tuple[Float[Array, "particles n"], Float[Array, "particles steps"]]:
    """Trains each vector of weights. It is pure, so it works under `jit`, `vmap` and `grad`.

    Args:
        spec: A `cfc.Spec` with an `output_size`, or the `spec` of a trial of one layer.
        vectors: Each particle's weights, as `cfc.flatten` gives them.
        x, y, dt, mask: As for `Sequences`, but that no target may be missing.
        key: Draws the batches and the dropout, which all particles share.
        steps: Optimizer steps.
        batch_size: Sequences drawn afresh for each step. Default: all of them.
        learning_rate, gradient_clip, weight_decay: One for all particles, or one for each.
        optimizer: "adamw", "adam", "sgd", or a function from the rate to any of optax's.
        loss: As for `evaluate`.

    Returns:
        The trained vectors, and each particle's training loss just before each step.
    """
    family, arrays = differentiable(spec), jax.tree.map(jnp.asarray, _arrays(spec, x, y, dt, mask))
    vectors, count, weights = jnp.asarray(vectors, float), len(arrays.starts), family.size(spec)
    if vectors.shape[1:] != (weights,):
        raise DataError(f"vectors must have shape [particles, {weights}]; got {vectors.shape}.")
    size = count if batch_size is None else batch_size
    check_number("steps", steps, whole=True, at_least=1)
    check_number("batch_size", size, whole=True, at_least=1, below=count + 1)
    target_loss, rows = loss if callable(loss) else losses.named(loss), arrays.y[None]
    losses.check_reduces(rows.shape, jax.eval_shape(target_loss, rows, rows).shape)
    model = PaddedNetwork(family, spec, target_loss=target_loss)
    rule, shapes = loop.UpdateRule(_optimizer(optimizer)), family.shapes(spec)
    [traced] = family.traced(spec, [spec])
    defaults = {name: row.default for name, row in hyperparameters.of("training").items()}
    defaults["batch_size"] = size
    rates = {
        "learning_rate": _for_each("learning_rate", learning_rate, len(vectors)),
        "gradient_clip": _for_each("gradient_clip", gradient_clip, len(vectors)),
        "weight_decay": _for_each("weight_decay", weight_decay, len(vectors)),
    }

    def draw(key: PRNGKeyArray) -> loop.EpochOrder:
        salt_key, batch_key = jax.random.split(key)
        batch = jnp.arange(count) if size == count else jax.random.permutation(batch_key, count)
        salt = jax.random.bits(salt_key, dtype=jnp.uint32)
        return loop.EpochOrder(salt, batch[:size].astype(jnp.int32), jnp.int32(size))

    def train(vector: Float[Array, " n"], own: dict[str, Any]) -> tuple[Array, Array]:
        member = loop.Member(defaults | own, traced)
        run = functools.partial(loop.run_epoch, model, rule, shapes, size)

        def step(state: loop.State, key: PRNGKeyArray) -> tuple[loop.State, Array]:
            # Each step is an epoch of one tile. A count that is not traced lets `grad` through.
            state, info = run(state, member, draw(key), 1, loop.Shared(arrays, None))
            return state, info.train_loss

        state = loop.start_from(rule, shapes, member, vector)
        state, curve = jax.lax.scan(step, state, jax.random.split(key, steps))
        return state.params, curve

    return jax.vmap(train)(vectors, rates)


def _optimizer(given: str | optimizers.Factory) -> str | Recipe:
    if callable(given):
        return Recipe(lambda h, _: given(h.learning_rate), (), (), "", by_tensor=True)
    check_choice("optimizer", given, _OPTIMIZERS)
    return _OPTIMIZERS[given]


def _for_each(name: str, value: Rates, particles: int) -> Float[Array, " particles"]:
    if (value := jnp.asarray(value, float)).shape not in ((), (particles,)):
        raise ConfigError(f"{name} must be one number, or [{particles}]; got shape {value.shape}.")
    return jnp.broadcast_to(value, (particles,))


def _arrays(spec: Spec, x: Any, y: Any, dt: Any, mask: Any) -> Arrays:
    """Only shapes are checked, since the values may be traced."""
    x, y = jnp.asarray(x, float), jnp.asarray(y, float)
    if x.ndim != 3 or x.shape[2] != spec.input_size or not x.size:
        raise DataError(f"x must have shape [sequences, time, {spec.input_size}]; got {x.shape}.")
    count, length = steps = x.shape[:2]
    if y.shape not in (allowed := [(*steps, spec.output_size), (count, spec.output_size)]):
        raise DataError(f"y must have shape {allowed[0]} or {allowed[1]}; got {y.shape}.")

    def column(name: str, values: Any, dtype: type) -> Array | None:
        if values is not None and jnp.shape(values) != steps:
            raise DataError(f"{name} must have shape {steps}; got {jnp.shape(values)}.")
        return None if values is None else jnp.asarray(values, dtype).ravel()

    return Arrays.dense(
        count,
        length,
        x=x.reshape(-1, spec.input_size),
        dt=column("dt", dt, float),
        mask=column("mask", mask, bool),
        y=y.reshape(-1, spec.output_size),
        has_step_targets=y.ndim == 3,
    )
