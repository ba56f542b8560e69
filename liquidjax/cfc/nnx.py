"""Flax NNX modules."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from liquidjax.cfc import batches
from liquidjax.cfc.batches import State
from liquidjax.cfc.layers import shapes
from liquidjax.cfc.parameters import Layer, Params, init
from liquidjax.cfc.spec import Spec
from liquidjax.errors import ConfigError

__all__ = ["CfC", "CfCCell"]


class _Layer(nnx.Module):
    def __init__(self, layer: Layer) -> None:
        for part, array in layer.items():
            setattr(self, part, nnx.Param(jnp.asarray(array)))


class _Network(nnx.Module):
    def __init__(
        self, spec: Spec, params: Params | None = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        """Takes the weights `params`, or draws them from `rngs`. Dropout is on until `eval()`."""
        if rngs is None and (params is None or spec.dropout):
            need = "its weights" if params is None else "dropout"
            raise ConfigError(f"This module needs rngs=nnx.Rngs(seed), for {need}.")
        if params is None and rngs is not None:
            params = init(rngs.params(), spec)
        if params is None or jax.tree.map(jnp.shape, params) != shapes(spec):
            raise ConfigError(f"params must have this spec's shapes: {shapes(spec)}.")
        self.spec, self.deterministic = spec, False
        self.rngs = rngs.dropout.fork() if rngs is not None and spec.dropout else None
        for name, layer in params.items():
            setattr(self, name, _Layer(layer))

    @property
    def params(self) -> Params:
        """The weights as they are now, for the functions of `cfc`."""
        return {
            name: {part: getattr(getattr(self, name), part)[...] for part in parts}
            for name, parts in shapes(self.spec).items()
        }

    def set_view(self, deterministic: bool | None = None, **others: Any) -> dict[str, Any]:
        """What `nnx.view` calls. It returns the settings that are not for this module."""
        self.deterministic = self.deterministic if deterministic is None else deterministic
        return others

    def _key(self) -> PRNGKeyArray | None:
        return None if self.deterministic or self.rngs is None else self.rngs()


class CfC(_Network):
    """Whole sequences, with any batch axes."""

    def __call__(
        self,
        x: Float[ArrayLike, "*batch time features"],
        dt: Float[ArrayLike, "*#batch time"] | None = None,
        mask: Bool[ArrayLike, "*#batch time"] | None = None,
        state: Float[ArrayLike, "*#batch state"] | None = None,
    ) -> tuple[Float[Array, "*batch time outputs"], State]:
        """Each step's outputs, and the last state."""
        return batches.run(self.spec, self.params, x, dt, mask, state, self._key())


class CfCCell(_Network, nnx.RNNCellBase):
    """One step, for `nnx.RNN`. An input channel beyond the spec's `input_size` is `dt`."""

    def __call__(
        self, carry: State, inputs: Float[ArrayLike, "*batch channels"]
    ) -> tuple[State, Float[Array, "*batch outputs"]]:
        return batches.step(self.spec, self.params, carry, inputs, self._key())

    def initialize_carry(
        self, input_shape: tuple[int, ...], rngs: Any = None, carry_init: Any = None
    ) -> State:
        """Zeros, whatever `rngs` and `carry_init` are."""
        return batches.first_state(self.spec, input_shape)

    @property
    def num_feature_axes(self) -> int:
        return 1
