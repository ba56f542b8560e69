"""Flax NNX modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from liquidjax.cfc import unrolling
from liquidjax.cfc.layers import shapes
from liquidjax.cfc.parameters import Layer, Params, check_params, init
from liquidjax.cfc.spec import Spec
from liquidjax.cfc.unrolling import State
from liquidjax.errors import ConfigError

__all__ = ["CfC", "CfCCell"]


class _Layer(nnx.Module):
    def __init__(self, layer: Layer) -> None:
        for part, array in layer.items():
            setattr(self, part, nnx.Param(jnp.asarray(array)))


class _SetView:
    """Makes a module's `set_view` take any setting, and yet show Flax only its own.

    Flax 0.12.4 passes every setting, and wants the unused ones back. Later releases read the
    signature, and a `**others` in it tells them that no setting can be mistyped.
    """

    def __init__(self, method: Callable[..., dict[str, Any]]) -> None:
        self._method = method

    def __get__(self, module: nnx.Module | None, owner: type) -> Callable[..., dict[str, Any]]:
        if module is None:
            return self._method
        bound: Any = functools.partial(self._method, module)
        *named, _ = inspect.signature(bound).parameters.values()
        bound.__signature__ = inspect.Signature(named)
        return bound


class _Network(nnx.Module):
    def __init__(
        self, spec: Spec, params: Params | None = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        """Dropout is on until `eval()`.

        Args:
            spec: The network's description.
            params: Its weights, as `cfc.init` returns them. Default: drawn from `rngs`.
            rngs: Needed if the weights are to be drawn, or if the spec has dropout.
        """
        if not isinstance(spec, Spec):
            raise ConfigError(f"This module takes a cfc.Spec(inputs, units); got {spec!r}.")
        if params is None:
            params = init(_needed(rngs, "its weights").params(), spec)
        check_params(spec, params)
        self.spec, self.deterministic = spec, False
        self.rngs = _needed(rngs, "dropout").dropout.fork() if spec.dropout else None
        for name, layer in params.items():
            setattr(self, name, _Layer(layer))

    @property
    def params(self) -> Params:
        """The weights as they are now, for the functions of `cfc`."""
        return {
            name: {part: getattr(getattr(self, name), part)[...] for part in parts}
            for name, parts in shapes(self.spec).items()
        }

    @_SetView
    def set_view(self, deterministic: bool | None = None, **others: Any) -> dict[str, Any]:
        """Is what `nnx.view` calls. It sets `deterministic`, if given, and returns the `others`."""
        self.deterministic = self.deterministic if deterministic is None else deterministic
        return others

    def _key(self) -> PRNGKeyArray | None:
        return None if self.deterministic or self.rngs is None else self.rngs()


class CfC(_Network):
    """A CfC over whole sequences, with any batch axes."""

    def __call__(
        self,
        x: Float[ArrayLike, "*batch time features"],
        dt: Float[ArrayLike, "*#batch time"] | None = None,
        mask: Bool[ArrayLike, "*#batch time"] | None = None,
        state: Float[ArrayLike, "*#batch state"] | None = None,
    ) -> tuple[Float[Array, "*batch time outputs"], State]:
        """Runs `cfc.unroll` and `cfc.readout` on each sequence.

        Args:
            x, dt, mask, state: As for `cfc.unroll`, with batch axes. The last three may lack them.

        Returns:
            Each step's outputs, and the last state, `[*batch, spec.state_size]`.
        """
        return unrolling.run(self.spec, self.params, x, dt, mask, state, self._key())


class CfCCell(_Network, nnx.RNNCellBase):
    """One step of a CfC, for `nnx.RNN`."""

    def __call__(
        self, carry: State, inputs: Float[ArrayLike, "*batch channels"]
    ) -> tuple[State, Float[Array, "*batch outputs"]]:
        """Takes one step.

        Args:
            carry: The state, `[*batch, spec.state_size]`.
            inputs: The features. One channel beyond the spec's `input_size` is `dt`.

        Returns:
            The next state, and the step's outputs.
        """
        return unrolling.step(self.spec, self.params, carry, inputs, self._key())

    def initialize_carry(
        self, input_shape: tuple[int, ...], rngs: Any = None, carry_init: Any = None
    ) -> State:
        """Returns a zero state for an `input_shape` of `(*batch, channels)`.

        `rngs` and `carry_init` are not used.
        """
        return unrolling.first_state(self.spec, input_shape)

    @property
    def num_feature_axes(self) -> int:
        """It is 1. Flax's RNN reads it."""
        return 1


def _needed(rngs: nnx.Rngs | None, purpose: str) -> nnx.Rngs:
    if rngs is None:
        raise ConfigError(f"This module needs rngs=nnx.Rngs(seed), for {purpose}.")
    return rngs
