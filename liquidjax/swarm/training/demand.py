"""One network as the planner sees it, and whether the CPU kernel can train it."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from liquidjax.errors import ConfigError
from liquidjax.kernel.network import is_implemented
from liquidjax.networks import Family, Spec
from liquidjax.optim.optimizers import Recipe

_WEIGHTS_IN_CACHE, _STEPS_IN_CACHE = 2**16, 128


class Demand(NamedTuple):
    """What the planner needs to know of one network."""

    family: Family
    spec: Spec
    batch_size: int
    optimizer: str | Recipe = "adamw"
    unimplemented: tuple[str, ...] = ()  # The hyperparameters that it sets and the kernel lacks.
    data: int = 0  # Folds that scale their targets differently have different data.

    @property
    def suits_kernel(self) -> bool:
        return is_implemented(self.family) and not self.unimplemented

    def check_backend(self, wanted: str) -> None:
        """Refuses to leave a network of the kernel's to JAX, if the user asked for the kernel."""
        if wanted == "native" and self.unimplemented and is_implemented(self.family):
            raise ConfigError(
                f"The CPU kernel does not implement {' or '.join(self.unimplemented)}. Leave the"
                " backend at auto, and JAX will train this network."
            )

    @property
    def pads(self) -> bool:
        """A user's optimizer may read a tensor's shape, or move a weight that has no gradient."""
        return isinstance(self.optimizer, str)

    @property
    def kind(self) -> Hashable:
        """Networks of one kind can be one batch."""
        family, spec = self.family, self.spec
        shape = family.kind(spec) if self.pads else family.envelope([spec], int)
        return family, shape, self.optimizer, self.data

    def native_tile(self, length: int) -> int:
        """An even share of a batch, in eights, whose `length` steps fit in a core's cache."""
        # Weights that do not fit there are fetched at every step, which more sequences repay.
        least = 32 if self.family.size(self.spec) > _WEIGHTS_IN_CACHE else 8
        tiles = math.ceil(self.batch_size / max(least, _STEPS_IN_CACHE // length))
        return 8 * math.ceil(self.batch_size / tiles / 8)
