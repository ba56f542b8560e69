"""One member's training, as pure functions that `jax.vmap` turns into a whole group's.

The loop trains any `Trainable`. Every hyperparameter is a traced value, the batch size included:
a member takes a fixed *tile* of sequences an iteration, sums their gradients, and steps its
optimizer when its own batch is complete. So members need not agree on when to step.

A member's weights are kept as one flat vector. The optimizer is then a few kernels and not a few
for each tensor, which is much less to compile and to launch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped, UInt32

from liquidjax.optim import optimizers
from liquidjax.optim.monitoring.monitor import parameter_names
from liquidjax.swarm.data.arrays import Arrays, Batch
from liquidjax.swarm.data.buckets import Buckets

_KEY_KIND = "threefry2x32"


class UpdateRule(NamedTuple):
    """The static choices in a member's step.

    Attributes:
        optimizer: Its name in `optimizers.OPTIMIZERS`, or the entry of one that has none.
        metrics: Which of the monitor's metrics each step records.
        scheduled: Whether each step has its own factor on the learning rate.
        shrinks_inputs: Whether any member has an `input_l1`.
    """

    optimizer: str | optimizers.Recipe = "adamw"
    metrics: tuple[str, ...] = ()
    scheduled: bool = False
    shrinks_inputs: bool = False

    def transformation(
        self, member: Any, shapes: PyTree, sizes: PyTree | None = None
    ) -> optax.GradientTransformation:
        """Clipping and then the optimizer, for a flat vector that `unravel` cuts into `shapes`."""
        build, *_, by_tensor = optimizers.recipe(self.optimizer)
        rule = _on_flat(build(member, sizes), shapes) if by_tensor else build(member)
        return optax.chain(optax.clip_by_global_norm(member.gradient_clip), rule)

    def norm_names(self, shapes: PyTree) -> list[str]:
        names = [name for name in ("gradient_norm", "update_norm") if name in self.metrics]
        return names + (parameter_names(shapes) if "parameter_norms" in self.metrics else [])

    def norms(
        self, shapes: PyTree, gradient: Float[Array, " n"], update: Float[Array, " n"]
    ) -> list[Float[Array, ""]]:
        # The gradient's norm is free: XLA shares it with the clipping.
        vectors = {"gradient_norm": gradient, "update_norm": update}
        if "parameter_norms" in self.metrics:
            tensors = jax.tree.leaves(unravel(shapes, gradient))
            vectors |= dict(zip(parameter_names(shapes), tensors, strict=True))
        return [optax.tree.norm(vectors[name]) for name in self.norm_names(shapes)]


def ravel(tree: PyTree) -> Float[Array, " n"]:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def unravel(shapes: PyTree, vector: Float[Array | np.ndarray, " n"]) -> PyTree:
    """Cuts a flat vector into `shapes`, the abstract form of what `Trainable.init` returns."""
    leaves, tree = jax.tree.flatten(shapes)
    ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])[:-1]
    parts = (np if isinstance(vector, np.ndarray) else jnp).split(vector, ends)
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(tree, [p.reshape(x.shape).astype(x.dtype) for p, x in pairs])


def _on_flat(rule: optax.GradientTransformation, shapes: PyTree) -> optax.GradientTransformation:
    def update(gradient: Array, state: optax.OptState, params: Any = None) -> tuple[Array, Any]:
        weights = None if params is None else unravel(shapes, params)
        updates, state = rule.update(unravel(shapes, gradient), state, weights)
        return ravel(updates), state

    return optax.GradientTransformation(lambda params: rule.init(unravel(shapes, params)), update)


class Trainable(Protocol):
    """What the loop trains. It must be hashable: equal models share a compiled program.

    A model that pads its weights also has `sizes(traced)`: each tensor's true number of elements.
    For `input_l1` it has `input_weights()`: whether each tensor reads the inputs.
    """

    def __hash__(self) -> int: ...

    def init(self, key: PRNGKeyArray, traced: PyTree) -> PyTree:
        """The weights to train."""

    def loss(
        self, params: PyTree, frozen: PyTree, traced: PyTree, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile ..."] | None]:
        """The weighted *sum* of the batch's losses, and any outputs to keep from validation.

        `keys` holds a key for each sequence in training, and is None in validation.
        """


class Portion(NamedTuple):
    """The sequences of one fold."""

    fold: Int[Array, ""]
    first: Int[Array, ""]  # It trains on so many `sequences` from this one on, wrapping around.
    sequences: Int[Array, ""]
    held_out: Int[Array, " n"]  # The validation sequences that it scores, padded with -1.


class Member(NamedTuple):
    """One member's hyperparameters. `traced` goes to the model unread.

    `values` has a scalar for each training row of `HYPERPARAMETERS`. Each is an attribute too, as
    in `member.learning_rate`.
    """

    values: dict[str, Any]
    traced: PyTree
    portion: Portion | None = None  # None takes all the data.

    def __getattr__(self, name: str) -> Shaped[Array, ""]:
        if name not in self.values:
            raise AttributeError(f"{name} is no hyperparameter of training.")
        return self.values[name]


class Shared(NamedTuple):
    """What all members read, unbatched. Without validation data, the last epoch is kept."""

    train: Arrays
    validation: Arrays | None
    frozen: PyTree = None
    train_buckets: Buckets | None = None
    validation_buckets: Buckets | None = None


class EpochOrder(NamedTuple):
    """One member's work in one epoch."""

    salt: UInt32[Array, ""]  # With a sequence's index, it makes that sequence's dropout key.
    sequences: Int[Array, " sequences"]
    taken: Int[Array, ""]  # How many of `sequences` to take: 0 once the member has stopped.
    factors: Float[Array, " sequences"] | None = None  # On the learning rate, for each step.


class State(NamedTuple):
    """What one member carries from an epoch to the next."""

    params: Float[Array, " n"]
    optimizer: optax.OptState
    best_params: Float[Array, " n"]
    best_loss: Float[Array, ""]


class Counts(NamedTuple):
    """The work that one member did in one epoch."""

    steps: Int[Array, ""]
    sequences: Int[Array, ""]
    positions: Int[Array, ""]  # Targets with a weight above zero.


class Info(NamedTuple):
    """What one member's epoch reports to the host."""

    train_loss: Float[Array, ""]
    val_loss: Float[Array, ""]
    improved: Array
    outputs: Float[Array, "targets outputs"] | None  # Of each sequence in turn, and then padding.
    counts: Counts
    # For each tile: its batch's weight (0 if it took no step) and loss, then the rule's norms.
    trace: Float[Array, "sequences columns"] | None


_Loss = Callable[[Array, Batch, Array | None], tuple[Array, Any]]


class _Progress(NamedTuple):
    """What is carried from tile to tile."""

    params: Float[Array, " n"]
    optimizer: optax.OptState
    cursor: Int[Array, ""]
    batch_gradient: Float[Array, " n"]
    batch_loss: Float[Array, ""]
    batch_weight: Float[Array, ""]
    epoch_loss: Float[Array, ""]
    epoch_weight: Float[Array, ""]
    steps: Int[Array, ""]
    positions: Int[Array, ""]


class _Sums(NamedTuple):
    """Over some sequences' targets."""

    gradient: Float[Array, " n"]
    loss: Float[Array, ""]
    weight: Float[Array, ""]
    positions: Int[Array, ""]


def tiles_needed(sequences: int, batch_size: int, tile: int) -> int:
    """The iterations in an epoch: a tile never crosses the end of a batch."""
    batches, rest = divmod(sequences, batch_size)
    return batches * math.ceil(batch_size / tile) + math.ceil(rest / tile)


def start(model: Trainable, rule: UpdateRule, member: Member) -> State:
    tree = model.init(jax.random.key(member.seed, impl=_KEY_KIND), member.traced)
    return start_from(rule, tree, member, ravel(tree))


def start_from(
    rule: UpdateRule, shapes: PyTree, member: Member, params: Float[Array, " n"]
) -> State:
    worst = jnp.full_like(member.learning_rate, jnp.inf)
    return State(params, rule.transformation(member, shapes).init(params), params, worst)


def run_epoch(
    model: Trainable,
    rule: UpdateRule,
    shapes: PyTree,
    tile: int,
    state: State,
    member: Member,
    order: EpochOrder,
    iterations: Int[Array, ""] | int,
    shared: Shared,
    validation_tile: int | None = None,
) -> tuple[State, Info]:
    """Trains for `iterations` tiles, validates, and keeps the weights if they are the best yet."""

    def loss(params: Array, batch: Batch, keys: Array | None) -> tuple[Array, Any]:
        return model.loss(unravel(shapes, params), shared.frozen, member.traced, batch, keys)

    sizes = model.sizes(member.traced) if hasattr(model, "sizes") else None
    optimizer = rule.transformation(member, shapes, sizes)
    zero, none = jnp.zeros_like(state.best_loss), jnp.zeros_like(order.taken)
    columns = len(rule.norm_names(shapes))

    def step(p: _Progress) -> tuple[_Progress, list[Array]]:
        mean = p.batch_gradient / p.batch_weight
        updates, moments = optimizer.update(mean, p.optimizer, p.params)
        factor = 1 if order.factors is None else jnp.take(order.factors, p.steps, mode="clip")
        updates *= factor  # Each optimizer's update is in proportion to its rate.
        params = optax.apply_updates(p.params, updates)
        if rule.shrinks_inputs:
            most = member.learning_rate * factor * member.input_l1 * _input_weights(model, shapes)
            params -= jnp.clip(params, -most, most)
        p = p._replace(
            params=params,
            optimizer=moments,
            batch_gradient=jnp.zeros_like(mean),
            batch_loss=zero,
            batch_weight=zero,
            steps=p.steps + 1,
        )
        return p, [norm.astype(zero.dtype) for norm in rule.norms(shapes, mean, updates)]

    def take_tile(i: Array, carry: tuple[_Progress, Any]) -> tuple[_Progress, Any]:
        p, trace = carry
        p, is_due = _add_tile(loss, tile, p, member, order, shared)
        batch = [jnp.where(is_due, p.batch_weight, 0), p.batch_loss]
        p, norms = jax.lax.cond(is_due, step, lambda p: (p, [zero] * columns), p)
        # Written by tile, a row's place is the same for every member, so `vmap` needs no scatter.
        if trace is not None:
            trace = jax.lax.dynamic_update_index_in_dim(trace, jnp.stack(batch + norms), i, axis=0)
        return p, trace

    sums = jnp.zeros_like(state.params), zero, zero, zero, zero
    progress = _Progress(state.params, state.optimizer, none, *sums, steps=none, positions=none)
    # Every tile takes at least one sequence, so there is a row for each.
    trace = jnp.zeros((len(order.sequences), 2 + columns), zero.dtype) if rule.metrics else None
    progress, trace = jax.lax.fori_loop(0, iterations, take_tile, (progress, trace))
    train_loss = progress.epoch_loss / progress.epoch_weight
    if shared.validation is None:
        val_loss, outputs = train_loss, None
        improved = jnp.isfinite(progress.params).all()
    else:
        every = jnp.arange(len(shared.validation.starts))
        held_out = every if member.portion is None else member.portion.held_out
        val_loss, outputs = _validate(
            functools.partial(loss, progress.params, keys=None),
            validation_tile or tile,
            shared.validation,
            shared.validation_buckets,
            held_out,
        )
        improved = (val_loss < state.best_loss) & (order.taken > 0)
    best = optax.tree.where(
        improved, (progress.params, val_loss), (state.best_params, state.best_loss)
    )
    counts = Counts(progress.steps, progress.cursor, progress.positions)
    info = Info(train_loss, val_loss, improved, outputs, counts, trace)
    return State(progress.params, progress.optimizer, *best), info


def _input_weights(model: Any, shapes: PyTree) -> Bool[Array, " n"]:
    return ravel(
        jax.tree.map(lambda x, reads: jnp.full(x.shape, reads), shapes, model.input_weights())
    )


def _add_tile(
    loss: _Loss, tile: int, p: _Progress, member: Member, order: EpochOrder, shared: Shared
) -> tuple[_Progress, Bool[Array, ""]]:
    """Adds the next tile to the batch, and says whether the batch is now ready for a step."""
    batch_end = jnp.minimum((p.cursor // member.batch_size + 1) * member.batch_size, order.taken)
    places = p.cursor + jnp.arange(tile)
    index, live = jnp.take(order.sequences, places, mode="clip"), places < batch_end

    def measure(index: Int[Array, " some"], batch: Batch) -> _Sums:
        own = index if member.portion is None else index - member.portion.first
        key_data = jnp.stack([jnp.full(len(own), order.salt), own.astype(jnp.uint32)], axis=1)
        keys = jax.random.wrap_key_data(key_data, impl=_KEY_KIND)
        (total, _), gradient = jax.value_and_grad(loss, has_aux=True)(p.params, batch, keys)
        positions = (batch.weight > 0).sum(dtype=p.positions.dtype)
        return _Sums(gradient, total, batch.weight.sum(), positions)

    def add(sums: _Sums, index: Int[Array, " 1"], batch: Batch) -> _Sums:
        return jax.tree.map(jnp.add, sums, measure(index, batch))

    train, buckets = shared.train, shared.train_buckets
    sums = _in_bucket(functools.partial(measure, index), train, buckets, index, live)
    sums = _add_long(add, sums, train, index, live)
    p = p._replace(
        cursor=jnp.minimum(p.cursor + tile, batch_end),
        batch_gradient=p.batch_gradient + sums.gradient,
        batch_loss=p.batch_loss + sums.loss,
        batch_weight=p.batch_weight + sums.weight,
        epoch_loss=p.epoch_loss + sums.loss,
        epoch_weight=p.epoch_weight + sums.weight,
        positions=p.positions + sums.positions,
    )
    return p, (p.cursor == batch_end) & (p.batch_weight > 0)


def _in_bucket(
    function: Callable[[Batch], Any],
    arrays: Arrays,
    buckets: Buckets | None,
    index: Int[Array, " tile"],
    live: Bool[Array, " tile"],
) -> Any:
    """Applies `function` to a tile of these sequences, as short as holds their visible steps."""
    if buckets is None:
        return function(arrays.gather(index, live))

    def cut_to(length: int) -> Any:
        return function(arrays.gather(index, live, length))

    branches = [functools.partial(cut_to, length) for length in buckets.lengths]
    return jax.lax.switch(buckets.holding(index, live), branches)


def _add_long(
    add: Callable[[Any, Array, Batch], Any],
    sums: Any,
    arrays: Arrays,
    index: Int[Array, " n"],
    live: Bool[Array, " n"],
) -> Any:
    """Adds each of these sequences that is too long for a tile, alone, so that it pads no other."""
    if arrays.lengths is None or arrays.longest == len(arrays.steps):
        return sums
    is_long = live & (arrays.lengths[index] > len(arrays.steps))
    longs = index[jnp.argsort(~is_long)]

    def add_one(k: Array, sums: Any) -> Any:
        return add(
            sums, longs[k][None], arrays.gather(longs[k][None], is_long.any()[None], arrays.longest)
        )

    return jax.lax.fori_loop(0, is_long.sum(), add_one, sums)


def _validate(
    loss: Callable[[Batch], tuple[Array, Any]],
    tile: int,
    arrays: Arrays,
    buckets: Buckets | None,
    held_out: Int[Array, " count"],
) -> tuple[Float[Array, ""], Float[Array, "targets outputs"] | None]:
    """The sequences that are `held_out` are neighbours."""
    tile = min(tile, len(held_out))
    padded = jnp.pad(held_out, (0, -len(held_out) % tile), constant_values=-1)
    index, live = jnp.maximum(padded, 0), padded >= 0

    def score(batch: Batch) -> tuple[Array, Array, Any]:
        total, outputs = loss(batch)
        return total, batch.weight.sum(), outputs

    def score_tile(batch: Batch) -> tuple[Array, Array, Any]:
        total, weight, outputs = score(batch)
        if outputs is not None and arrays.has_step_targets:
            # The steps that a bucket cuts off are hidden, and would only repeat the last output.
            cut = len(arrays.steps) - len(batch.x)
            outputs = jnp.pad(outputs, [(0, 0), (0, cut), (0, 0)], "edge") if cut else outputs
        return total, weight, outputs

    def placed(kept: Array, index: Array, live: Array, outputs: Array) -> Array:
        """With the outputs of these ragged sequences in their places. The padding is dropped."""
        if not arrays.has_step_targets:
            return kept.at[jnp.where(live, index - held_out[0], len(kept))].set(
                outputs[:, 0], mode="drop"
            )
        steps = jnp.arange(outputs.shape[1])[None, :]
        rows = (arrays.starts[index] - arrays.starts[held_out[0]])[:, None] + steps
        is_step = live[:, None] & (steps < arrays.lengths[index][:, None])  # type: ignore[index]
        return kept.at[jnp.where(is_step, rows, len(kept))].set(outputs, mode="drop")

    def add(sums: tuple, index: Int[Array, " 1"], batch: Batch) -> tuple:
        total, weight, outputs = score(batch)
        kept = None if outputs is None else placed(sums[2], index, index >= 0, outputs)
        return sums[0] + total, sums[1] + weight, kept

    is_sorted = buckets is not None and len(buckets.lengths) > 1
    order = jnp.argsort(buckets.extents[index]) if buckets and is_sorted else slice(None)
    tiles = index[order].reshape(-1, tile), live[order].reshape(-1, tile)
    totals, weights, outputs = jax.lax.map(
        lambda own: _in_bucket(score_tile, arrays, buckets, *own), tiles
    )
    if outputs is not None:
        outputs = jax.lax.collapse(outputs, 0, 2)
        outputs = outputs.at[order].set(outputs) if is_sorted else outputs
        if arrays.lengths is None:
            outputs = jax.lax.collapse(outputs[: len(held_out)], 0, 2)
        else:
            kept = jnp.zeros((len(arrays.y), outputs.shape[-1]), outputs.dtype)
            outputs = placed(kept, index, live, outputs)
    sums = totals.sum(), weights.sum(), outputs
    total, weight, outputs = _add_long(add, sums, arrays, index, live)
    return total / weight, outputs
