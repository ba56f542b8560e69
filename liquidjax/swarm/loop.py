"""One member's training, as pure functions that `jax.vmap` turns into a whole group's.

The loop trains any pytree, given a `Model`. Every hyperparameter is a traced value, the batch size
included: a member takes a fixed *tile* of sequences an iteration, sums their gradients, and steps
its optimizer when its own batch is complete. So members need not agree on when to step.

A member's weights are kept as one flat vector. The optimizer is then a few kernels and not a few
for each tensor, which is much less to compile and to launch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from liquidjax.swarm.sequences import Batch, Table

_KEY_KIND = "threefry2x32"


class Model(Protocol):
    """What the loop trains. It must be hashable: equal models share a compiled program."""

    def __hash__(self) -> int: ...

    def init(self, key: PRNGKeyArray, settings: PyTree) -> PyTree:
        """The weights to train."""

    def loss(
        self, params: PyTree, frozen: PyTree, settings: PyTree, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile ..."] | None]:
        """The weighted *sum* of the batch's losses, and any outputs to keep from validation.

        `keys` holds a key for each sequence in training, and is None in validation.
        """


class Portion(NamedTuple):
    """The sequences of one fold."""

    fold: Int[Array, ""]
    first: Int[Array, ""]  # It trains on so many `sequences`, from this one on.
    sequences: Int[Array, ""]
    held_out: Int[Array, " n"]  # The validation sequences that it scores, padded with -1.


class Member(NamedTuple):
    """One member's hyperparameters. `settings` goes to the model unread."""

    seed: Int[Array, ""]
    batch_size: Int[Array, ""]
    learning_rate: Float[Array, ""]
    gradient_clip: Float[Array, ""]
    weight_decay: Float[Array, ""]
    momentum: Float[Array, ""]
    epsilon: Float[Array, ""]
    settings: PyTree
    portion: Portion | None = None  # None takes all the data.


class Shared(NamedTuple):
    """What all members read, unbatched. Without validation data, the last epoch is kept."""

    train: Table
    validation: Table | None
    frozen: PyTree = None


class Schedule(NamedTuple):
    """One member's work in one epoch."""

    salt: UInt32[Array, ""]  # With a sequence's index, it makes that sequence's dropout key.
    order: Int[Array, " sequences"]
    taken: Int[Array, ""]  # How much of `order` to take: 0 once the member has stopped.


class State(NamedTuple):
    params: Float[Array, " n"]
    optimizer: optax.OptState
    best_params: Float[Array, " n"]
    best_loss: Float[Array, ""]


class Info(NamedTuple):
    train_loss: Float[Array, ""]
    val_loss: Float[Array, ""]
    improved: Array
    outputs: Float[Array, "sequences ..."] | None


_Loss = Callable[[Array, Batch, Array | None], tuple[Array, Any]]


class _Progress(NamedTuple):
    """What is carried from tile to tile."""

    params: Float[Array, " n"]
    optimizer: optax.OptState
    cursor: Int[Array, ""]
    batch_gradient: Float[Array, " n"]
    batch_weight: Float[Array, ""]
    epoch_loss: Float[Array, ""]
    epoch_weight: Float[Array, ""]


def optimizer(member: Member) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(member.gradient_clip),
        optax.adamw(
            member.learning_rate,
            b1=member.momentum,
            eps=member.epsilon,
            weight_decay=member.weight_decay,
        ),
    )


def start(model: Model, member: Member) -> State:
    tree = model.init(jax.random.key(member.seed, impl=_KEY_KIND), member.settings)
    params = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
    worst = jnp.full_like(member.learning_rate, jnp.inf)
    return State(params, optimizer(member).init(params), params, worst)


def unravel(shapes: PyTree, vector: Float[Array | np.ndarray, " n"]) -> PyTree:
    """Cuts a flat vector into `shapes`, the abstract form of what `Model.init` returns."""
    leaves, tree = jax.tree.flatten(shapes)
    ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])[:-1]
    parts = (np if isinstance(vector, np.ndarray) else jnp).split(vector, ends)
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(tree, [p.reshape(x.shape).astype(x.dtype) for p, x in pairs])


def run_epoch(
    model: Model,
    shapes: PyTree,
    tile: int,
    state: State,
    member: Member,
    schedule: Schedule,
    iterations: Int[Array, ""],
    shared: Shared,
) -> tuple[State, Info]:
    """Trains for `iterations` tiles, validates, and keeps the weights if they are the best yet."""

    def loss(params: Array, batch: Batch, keys: Array | None) -> tuple[Array, Any]:
        return model.loss(unravel(shapes, params), shared.frozen, member.settings, batch, keys)

    def take_tile(_: Array, progress: _Progress) -> _Progress:
        return _take_tile(loss, tile, progress, member, schedule, shared.train)

    zero = jnp.zeros_like(state.best_loss)
    progress = _Progress(
        params=state.params,
        optimizer=state.optimizer,
        cursor=jnp.zeros_like(schedule.taken),
        batch_gradient=jnp.zeros_like(state.params),
        batch_weight=zero,
        epoch_loss=zero,
        epoch_weight=zero,
    )
    progress = jax.lax.fori_loop(0, iterations, take_tile, progress)
    train_loss = progress.epoch_loss / progress.epoch_weight
    if shared.validation is None:
        val_loss, outputs = train_loss, None
        improved = jnp.isfinite(progress.params).all()
    else:
        every = jnp.arange(len(shared.validation.starts))
        held_out = every if member.portion is None else member.portion.held_out
        val_loss, outputs = _validate(loss, tile, progress.params, shared.validation, held_out)
        improved = (val_loss < state.best_loss) & (schedule.taken > 0)
    best = optax.tree.where(
        improved, (progress.params, val_loss), (state.best_params, state.best_loss)
    )
    info = Info(train_loss, val_loss, improved, outputs)
    return State(progress.params, progress.optimizer, *best), info


def _take_tile(
    loss: _Loss, tile: int, p: _Progress, member: Member, schedule: Schedule, train: Table
) -> _Progress:
    batch_end = jnp.minimum((p.cursor // member.batch_size + 1) * member.batch_size, schedule.taken)
    places = p.cursor + jnp.arange(tile)
    index = jnp.take(schedule.order, places, mode="clip")
    batch = train.gather(index, live=places < batch_end)
    own = index if member.portion is None else index - member.portion.first
    key_data = jnp.stack([jnp.full(tile, schedule.salt), own.astype(jnp.uint32)], axis=1)
    keys = jax.random.wrap_key_data(key_data, impl=_KEY_KIND)
    (total, _), gradient = jax.value_and_grad(loss, has_aux=True)(p.params, batch, keys)
    weight = batch.weight.sum()
    p = p._replace(
        cursor=jnp.minimum(p.cursor + tile, batch_end),
        batch_gradient=p.batch_gradient + gradient,
        batch_weight=p.batch_weight + weight,
        epoch_loss=p.epoch_loss + total,
        epoch_weight=p.epoch_weight + weight,
    )

    def step(p: _Progress) -> _Progress:
        mean = p.batch_gradient / p.batch_weight
        updates, moments = optimizer(member).update(mean, p.optimizer, p.params)
        return p._replace(
            params=optax.apply_updates(p.params, updates),
            optimizer=moments,
            batch_gradient=jnp.zeros_like(mean),
            batch_weight=jnp.zeros_like(p.batch_weight),
        )

    return jax.lax.cond((p.cursor == batch_end) & (p.batch_weight > 0), step, lambda p: p, p)


def _validate(
    loss: _Loss, tile: int, params: Float[Array, " n"], table: Table, held_out: Int[Array, " count"]
) -> tuple[Float[Array, ""], Any]:
    count = len(held_out)

    def score(index: Int[Array, " tile"]) -> tuple[Array, Array, Any]:
        batch = table.gather(jnp.maximum(index, 0), live=index >= 0)
        total, outputs = loss(params, batch, None)
        return total, batch.weight.sum(), outputs

    padded = jnp.pad(held_out, (0, -count % tile), constant_values=-1)
    losses, weights, outputs = jax.lax.map(score, padded.reshape(-1, tile))
    outputs = jax.tree.map(lambda tiles: tiles.reshape(-1, *tiles.shape[2:])[:count], outputs)
    return losses.sum() / weights.sum(), outputs
