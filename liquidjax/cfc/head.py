"""The readout head, for states from any backbone: pool, normalize, drop out, project."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from liquidjax.cfc.cell import Affine, dense
from liquidjax.cfc.parameters import Layer, Params
from liquidjax.errors import ConfigError, DataError, check_choice, check_number

POOLINGS = ("mean", "max", "first", "last")
_NORM_EPSILON = 1e-5


class Rows(NamedTuple):
    """Vectors, each made from the visible steps of one sequence, or from one step.

    Attributes:
        values: The vectors. One that no step made is zeros.
        valid_rows: Whether any step made each.
        counts: How many steps made each.
    """

    values: Float[Array, "*rows width"]
    valid_rows: Bool[Array, "*rows"]
    counts: Int[Array, "*rows"]

    @classmethod
    def of(cls, values: Float[Array, "*rows width"], counts: Int[Array, "*rows"]) -> "Rows":
        valid = counts > 0
        return cls(jnp.where(valid[..., None], values, 0), valid, counts)


def pool(
    hidden: Float[ArrayLike, "*batch time width"],
    mask: Bool[ArrayLike, "*batch time"] | None = None,
    *,
    pooling: str = "last",
) -> Rows:
    """Reduces each sequence's states to one vector.

    Args:
        hidden: The states.
        mask: False at padding, which may be on either side or in between, and may hold NaN.
        pooling: Takes the "mean", "max", "first" or "last" of the visible steps.

    Returns:
        A row for each sequence, with `values` of shape `[*batch, width]`.
    """
    check_choice("pooling", pooling, POOLINGS)
    if jnp.ndim(hidden) < 2:
        raise DataError(f"hidden must have shape [..., time, width]; got {jnp.shape(hidden)}.")
    values, visible = visible_states(hidden, mask)
    counts, time = visible.sum(axis=-1), visible.shape[-1]
    if pooling == "mean" or time == 0:
        pooled = _mean(widen(values).sum(axis=-2), counts)
    elif pooling == "max":
        pooled = jnp.where(visible[..., None], values, -jnp.inf).max(axis=-2)
    else:
        step = (
            visible.argmax(-1) if pooling == "first" else time - 1 - visible[..., ::-1].argmax(-1)
        )
        pooled = jnp.take_along_axis(values, step[..., None, None], axis=-2)[..., 0, :]
    return Rows.of(pooled.astype(values.dtype), counts)


def pool_packed(
    hidden: Float[ArrayLike, "steps width"],
    boundaries: Int[ArrayLike, " documents+1"],
    mask: Bool[ArrayLike, " steps"] | None = None,
    *,
    pooling: str = "last",
) -> Rows:
    """Reduces each of several documents, which are laid end to end, to one vector.

    Args:
        hidden: The states. Document `i` is `hidden[boundaries[i]:boundaries[i + 1]]`.
        boundaries: It goes from 0 to the number of steps and never falls. Its values cannot be
            checked while it is traced.
        mask, pooling: As for `pool`.

    Returns:
        A row for each document, with `values` of shape `[documents, width]`.
    """
    check_choice("pooling", pooling, POOLINGS)
    if jnp.ndim(hidden) != 2:
        raise DataError(f"Packed states must have shape [steps, width]; got {jnp.shape(hidden)}.")
    values, visible = visible_states(hidden, mask)
    steps = jnp.arange(len(values))
    ends = _checked(boundaries, len(steps))[1:]
    # Hidden steps go to a document past the last, which the reductions drop.
    owner = jnp.where(visible, jnp.searchsorted(ends, steps, side="right"), len(ends))
    counts = jax.ops.segment_sum(jnp.ones_like(steps), owner, len(ends))
    if pooling == "mean" or len(steps) == 0:
        pooled = _mean(jax.ops.segment_sum(widen(values), owner, len(ends)), counts)
    elif pooling == "max":
        pooled = jax.ops.segment_max(values, owner, len(ends))
    else:
        extreme = jax.ops.segment_min if pooling == "first" else jax.ops.segment_max
        pooled = jnp.take(values, extreme(steps, owner, len(ends)), axis=0, mode="clip")
    return Rows.of(pooled.astype(values.dtype), counts)


def visible_states(
    hidden: Float[ArrayLike, "*steps width"], mask: Bool[ArrayLike, "*steps"] | None
) -> tuple[Float[Array, "*steps width"], Bool[Array, "*steps"]]:
    """Zeros hidden steps before any use: a NaN that is only discarded poisons gradients."""
    values = jnp.asarray(hidden)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise DataError(f"States must be floating point; got {values.dtype}. Cast them first.")
    visible = jnp.ones(values.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    if visible.shape != values.shape[:-1]:
        raise DataError(f"mask must have shape {values.shape[:-1]}; got {visible.shape}.")
    return jnp.where(visible[..., None], values, 0), visible


def widen(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """At least float32: a sum in bfloat16 stops growing at 256 times its terms."""
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def _mean(totals: Float[Array, "*rows width"], counts: Int[Array, "*rows"]) -> Array:
    return totals / jnp.maximum(counts, 1)[..., None]


def _checked(boundaries: ArrayLike, steps: int) -> Int[Array, " documents+1"]:
    edges = boundaries if isinstance(boundaries, jax.core.Tracer) else np.asarray(boundaries)
    is_valid = edges.ndim == 1 and edges.size > 0 and jnp.issubdtype(edges.dtype, jnp.integer)
    if is_valid and isinstance(edges, np.ndarray):
        is_valid = edges[0] == 0 and edges[-1] == steps and bool((edges[:-1] <= edges[1:]).all())
    if not is_valid:
        raise DataError(
            f"boundaries must be whole numbers that go from 0 to the {steps} steps and never fall;"
            f" got {edges}."
        )
    return jnp.asarray(edges)


@dataclasses.dataclass(frozen=True)
class Head:
    """A head's sizes and steps. Hashable, so it can be a static argument of `jax.jit`.

    Its weights are the layers `readout` and, if it normalizes, `norm`. A head without a norm
    therefore runs on a CfC's own weights.

    Attributes:
        hidden_size: Width of the states.
        output_size: Outputs for each row.
        pooling: "mean", "max", "first" or "last" for one output a sequence. None for one a step,
            or for states that are pooled already.
        norm: Whether a layer norm comes before the projection.
        dropout: Share of the projection's inputs dropped, where `apply` is given a key.
    """

    hidden_size: int
    output_size: int
    _: dataclasses.KW_ONLY
    pooling: str | None = None
    norm: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("hidden_size", "output_size"):
            check_number(name, getattr(self, name), whole=True, at_least=1)
        if self.pooling is not None:
            check_choice("pooling", self.pooling, POOLINGS)
        check_number("dropout", self.dropout, at_least=0, below=1)

    def init(self, key: PRNGKeyArray) -> Params:
        """Returns the head's first weights, drawn from `key`.

        The kernel `[hidden_size, output_size]` is uniform with variance 1 / fan-in, the bias is
        zero, and a norm starts without a gain.
        """
        width, limit = self.hidden_size, (3 / self.hidden_size) ** 0.5
        kernel = jax.random.uniform(key, (width, self.output_size), minval=-limit, maxval=limit)
        params = {"readout": {"kernel": kernel, "bias": jnp.zeros(self.output_size)}}
        if self.norm:
            params["norm"] = {"scale": jnp.ones(width), "bias": jnp.zeros(width)}
        return params

    def apply(
        self,
        params: Params,
        hidden: Float[ArrayLike, "*steps hidden"],
        mask: Bool[ArrayLike, "*steps"] | None = None,
        key: PRNGKeyArray | None = None,
        *,
        boundaries: Int[ArrayLike, " documents+1"] | None = None,
        affine: Affine = dense,
    ) -> Rows:
        """Maps states to outputs.

        Args:
            params: The head's weights. Other layers in it are ignored.
            hidden: The states. With `pooling`, time is the last axis but one.
            mask: False where a step is hidden, or where a row pooled earlier is not valid.
            key: Turns dropout on.
            boundaries: Where documents start and end, if `hidden` is packed; see `pool_packed`.
            affine: Computes the projection, as `affine("readout", layer, inputs)`.

        Returns:
            The outputs as `values`, zero where `valid_rows` is false. Weigh a loss by the latter.
        """
        self._check(params, hidden, boundaries)
        if self.pooling is None:
            z, visible = visible_states(hidden, mask)
            counts = visible.astype(int)
        elif boundaries is None:
            z, _, counts = pool(hidden, mask, pooling=self.pooling)
        else:
            z, _, counts = pool_packed(hidden, boundaries, mask, pooling=self.pooling)
        if self.norm:
            z = _normalize(params["norm"], z)
        if key is not None and self.dropout:
            kept = jax.random.bernoulli(key, 1 - self.dropout, z.shape)
            z = jnp.where(kept, z / (1 - self.dropout), 0)
        return Rows.of(affine("readout", params["readout"], z), counts)

    def _check(self, params: Params, hidden: ArrayLike, boundaries: ArrayLike | None) -> None:
        if boundaries is not None and self.pooling is None:
            raise ConfigError(
                "boundaries only tell a head what to pool. Give the head a pooling, or leave them"
                " out for an output at each step."
            )
        if jnp.shape(hidden)[-1:] != (self.hidden_size,):
            raise DataError(
                f"hidden must have shape [..., {self.hidden_size}]; got {jnp.shape(hidden)}."
            )
        for layer in ("readout", "norm") if self.norm else ("readout",):
            if layer not in params:
                raise DataError(f"The weights have no layer {layer!r}. Head.init makes it.")
        found, wanted = jnp.shape(params["readout"]["kernel"]), (self.hidden_size, self.output_size)
        if found != wanted:
            raise DataError(f"This head needs a readout kernel of shape {wanted}; got {found}.")


def _normalize(layer: Layer, z: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
    wide = widen(z)
    spread = jnp.sqrt(wide.var(axis=-1, keepdims=True) + _NORM_EPSILON)
    scale, bias = (jnp.broadcast_to(layer[part], z.shape) for part in ("scale", "bias"))
    return ((wide - wide.mean(axis=-1, keepdims=True)) / spread * scale + bias).astype(z.dtype)
