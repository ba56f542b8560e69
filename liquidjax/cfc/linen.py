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
    """Whole sequences, with any batch axes. Unless `deterministic`, it needs a "dropout" key."""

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
        """Each step's outputs, and the last state."""
        params, key = _weights(self, self.spec), _key(self, self.spec, deterministic)
        return unrolling.run(self.spec, params, x, dt, mask, state, key)


class CfCCell(nn.RNNCellBase):
    """One step, for `nn.RNN`. An input channel beyond the spec's `input_size` is `dt`."""

    spec: Spec
    deterministic: bool = True

    @nn.compact
    def __call__(
        self, carry: State, inputs: Float[ArrayLike, "*batch channels"]
    ) -> tuple[State, Float[Array, "*batch outputs"]]:
        params, key = _weights(self, self.spec), _key(self, self.spec, self.deterministic)
        return unrolling.step(self.spec, params, carry, inputs, key)

    @nn.nowrap
    def initialize_carry(self, rng: PRNGKeyArray, input_shape: tuple[int, ...]) -> State:
        return unrolling.first_state(self.spec, input_shape)

    @property
    def num_feature_axes(self) -> int:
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
