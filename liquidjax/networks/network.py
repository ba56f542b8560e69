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
    # What makes its inputs from raw ones, and restores its outputs. A `Model` applies it.
    encoding: Any = dataclasses.field(default=None, repr=False)

    @property
    def state_size(self) -> int:
        """The length of its state."""
        return self.family.state_size(self.spec)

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
        own, pooled = np.split(state, [spec.state_size], axis=-1)
        vectors = own.reshape(*lead, -1, spec.hidden_size)
        wide = np.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, more)])
        state = np.concatenate([wide.reshape(*lead, -1), pooled], axis=-1)
        outputs, after = _scan(family, padded_spec, params, traced, state, steps)
        own, pooled = np.split(np.asarray(after), [padded_spec.state_size], axis=-1)
        own = own.reshape(wide.shape)[..., :-more].reshape(*lead, -1)
        return outputs, np.concatenate([own, pooled], axis=-1)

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
    one = functools.partial(family.run, spec, params, traced)
    with jax.default_matmul_precision("highest"):  # Else a GPU's answer shifts with the batch.
        return (one if state.ndim == 1 else jax.vmap(one))(state, steps)
