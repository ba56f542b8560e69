"""The readout head, for states from any backbone: pool, normalize, drop out, project."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from liquidjax.cfc.cell import Affine, dense
from liquidjax.cfc.parameters import Layer, Params
from liquidjax.cfc.pooling import POOLINGS, Rows, pool, pool_packed, visible_states, widen
from liquidjax.errors import ConfigError, DataError, check_choice, check_number

_NORM_EPSILON = 1e-5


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
        """Draws the kernel uniformly with variance 1 / fan-in; the norm starts without a gain."""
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
