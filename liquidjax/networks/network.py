"""One trained network, and the scan by which it gives its outputs."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from liquidjax.networks.family import Family, Spec, Steps

_WIDTH_STEP = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A trained network, at its true size.

    Attributes:
        spec: Its sizes and constants: for a CfC, a `cfc.Spec`.
        params: Its weights.
        hyperparameters: Those that it was trained under.
        epochs: For how many it was trained.
        trial: Its number in the search that found it, if one did.
    """

    family: Family = dataclasses.field(repr=False)
    spec: Spec
    params: PyTree = dataclasses.field(repr=False)
    hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    epochs: int | None = None
    trial: int | None = None

    @property
    def time_constant(self) -> float:
        """The longest that the network can have, or zero if its form sets no such bound."""
        return self.family.time_constant(self.spec)

    def scan(
        self, state: Float[np.ndarray, "*n state"], steps: Steps
    ) -> tuple[Float[Array, "*n time outputs"], Float[np.ndarray, "*n state"]]:
        """The outputs for one sequence or several, from `state` on, and the state after them.

        The network is padded to a round width, so that those of any search share a few programs.
        """
        spec, family, lead = self.spec, self.family, state.shape[:-1]
        padded_spec, params = self._padded
        params = jax.tree.map(lambda leaf: np.asarray(leaf, state.dtype), params)
        [traced] = family.traced(padded_spec, [spec])
        if not (more := padded_spec.hidden_size - spec.hidden_size):
            outputs, after = _scan(family, padded_spec, params, traced, state, steps)
            return outputs, np.asarray(after)
        vectors = state.reshape(*lead, -1, spec.hidden_size)
        wide = np.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, more)])
        outputs, after = _scan(family, padded_spec, params, traced, wide.reshape(*lead, -1), steps)
        return outputs, np.asarray(after).reshape(wide.shape)[..., :-more].reshape(state.shape)

    @functools.cached_property
    def _padded(self) -> tuple[Spec, PyTree]:
        spec = self.spec
        wide = self.family.envelope([spec], lambda width: width + -width % _WIDTH_STEP)
        # Only a state that is made of vectors of units has a place for more of them.
        vectors, rest = divmod(spec.state_size, spec.hidden_size)
        if rest or wide.state_size != vectors * wide.hidden_size:
            wide = self.family.envelope([spec], int)
        return wide, self.family.padded(self.params, spec, wide)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scan(
    family: Family, spec: Spec, params: PyTree, traced: PyTree, state: Array, steps: Steps
) -> tuple[Array, Array]:
    one = functools.partial(family.scan, spec, params, traced)
    with jax.default_matmul_precision("highest"):  # Else a GPU's answer shifts with the batch.
        return (one if state.ndim == 1 else jax.vmap(one))(state, steps)
