"""Flax Linen modules. Their `params` collection is exactly what `cfc.init` returns."""

import flax.linen as nn
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from liquidjax.cfc import unrolling
from liquidjax.cfc.parameters import Params, check_params, init
from liquidjax.cfc.spec import Spec
from liquidjax.cfc.unrolling import State
from liquidjax.errors import ConfigError

__all__ = ["CfC", "CfCCell"]


class CfC(nn.Module):
    """A CfC over whole sequences, with any batch axes.

    Attributes:
        spec: The network's description.
    """

    spec: Spec

    @nn.compact
    def __call__(
        self,
        x: Float[ArrayLike, "*batch time features"],
        dt: Float[ArrayLike, "*#batch time"] | None = None,
        mask: Bool[ArrayLike, "*#batch time"] | None = None,
        state: Float[ArrayLike, "*#batch state"] | None = None,
        *,
        deterministic: bool = True,
    ) -> tuple[Float[Array, "*batch time outputs"], State]:
        """Runs `cfc.unroll` and `cfc.readout` on each sequence.

        Args:
            x, dt, mask, state: As for `cfc.unroll`, with batch axes. The last three may lack them.
            deterministic: Whether dropout is off. With dropout on, it needs a "dropout" key.

        Returns:
            Each step's outputs, and the last state, `[*batch, spec.state_size]`.
        """
        params, key = _weights(self, self.spec), _key(self, self.spec, deterministic)
        return unrolling.run(self.spec, params, x, dt, mask, state, key)


class CfCCell(nn.RNNCellBase):
    """One step of a CfC, for `nn.RNN`.

    Attributes:
        spec: The network's description.
        deterministic: Whether dropout is off. With dropout on, it needs a "dropout" key.
    """

    spec: Spec
    deterministic: bool = True

    @nn.compact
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
        params, key = _weights(self, self.spec), _key(self, self.spec, self.deterministic)
        return unrolling.step(self.spec, params, carry, inputs, key)

    @nn.nowrap
    def initialize_carry(self, rng: PRNGKeyArray, input_shape: tuple[int, ...]) -> State:
        """Returns a zero state for an `input_shape` of `(*batch, channels)`. `rng` is not used."""
        return unrolling.first_state(self.spec, input_shape)

    @property
    def num_feature_axes(self) -> int:
        """It is 1. Flax's RNN reads it."""
        return 1


def _weights(module: nn.Module, spec: Spec) -> Params:
    if not module.variables.get("params"):
        if not module.is_mutable_collection("params"):
            raise ConfigError(
                'This module has no weights. Give apply() what init() returned, or {"params":'
                ' params}; for a cell in nn.RNN, {"params": {"cell": params}}.'
            )
        for name, layer in init(module.make_rng("params"), spec).items():
            module.put_variable("params", name, layer)
    params = {name: dict(layer) for name, layer in module.variables["params"].items()}
    check_params(spec, params)
    return params


def _key(module: nn.Module, spec: Spec, deterministic: bool) -> PRNGKeyArray | None:
    return module.make_rng("dropout") if spec.dropout and not deterministic else None
