"""A low-rank adapter for a trained trial, on any sequences."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from liquidjax import lora
from liquidjax.errors import ConfigError
from liquidjax.hyperparameters import Table
from liquidjax.lora.adapter import Adapter
from liquidjax.lora.paths import Targets
from liquidjax.swarm.evaluation import set_up, with_defaults
from liquidjax.networks import Family, Spec
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.trial import Trial


def adapt(
    trial: Trial,
    train: Sequences,
    validation: Sequences,
    *,
    rank: int = 4,
    alpha: float | None = None,
    targets: Targets = None,
    **settings: Any,
) -> Trial:
    """Trains a low-rank update of `trial`'s weights, which themselves stay as they are.

    Args:
        trial: A trial with weights, of any cell.
        train: The sequences to adapt to.
        validation: The sequences that pick the best epoch.
        rank, alpha, targets: As for `lora.init`. By default every matrix is adapted.
        **settings: Keywords of `evaluate`, and hyperparameters such as `learning_rate`. The latter
            default to the trial's own.

    Returns:
        A trial whose `adapter` is the update, and whose `params` have it merged in.
    """
    if not isinstance(trial, Trial) or "init" in settings:
        raise ConfigError("adapt takes a trial, as evaluate returns it, as its first argument.")
    names = Particle.table(trial.family).keys() - {"seed"}
    own = {name: settings.pop(name) for name in list(settings) if name in names}
    parser, swarm, budget = set_up(train, validation, with_defaults(settings) | {"init": trial})
    particle = parser.particle(own)
    swarm.warn_of_slips([particle], budget)
    swarm.check_init([particle])

    weights = jax.tree.map(lambda leaf: leaf.astype(float), jax.device_put(trial.params))
    first = lora.init(jax.random.key(particle["seed"]), weights, rank, alpha=alpha, targets=targets)
    swarm.init = None  # The trial's weights are frozen beside the adapter, and are not its start.
    family = Adapted(particle.family, weights, first)
    found = swarm.evaluate([dataclasses.replace(particle, family=family)], budget)[0]
    merged = found.params and jax.device_get(lora.apply(weights, found.params))
    return dataclasses.replace(found, family=particle.family, params=merged, adapter=found.params)


@dataclasses.dataclass(frozen=True)
class Adapted(Family):
    """`base`'s networks, in which only an adapter is trained.

    The arrays reach a program as traced values, so like networks share one whatever they hold.
    """

    base: Family
    weights: PyTree = dataclasses.field(compare=False)
    first: Adapter = dataclasses.field(compare=False)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.base.name

    @property
    def hyperparameters(self) -> Table:  # type: ignore[override]
        return self.base.hyperparameters

    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int) -> Spec:
        return self.base.spec(values, inputs, outputs)

    def traced(self, envelope: Spec, specs: Sequence[Spec]) -> list[PyTree]:
        return [(self.first, self.weights, own) for own in self.base.traced(envelope, specs)]

    def init(self, key: PRNGKeyArray, spec: Spec, traced: PyTree) -> Adapter:
        return traced[0]

    def unroll(self, spec: Spec, adapter: Adapter, traced: PyTree, *steps: Any) -> Array:
        """It gives the outputs, since the readout is adapted too."""
        _, weights, own = traced
        params = lora.apply(weights, adapter)
        return self.base.readout(spec, params, self.base.unroll(spec, params, own, *steps))

    def readout(self, spec: Spec, params: PyTree, states: Array) -> Array:
        return states

    def from_json(self, record: Mapping[str, Any]) -> Spec:
        return self.base.from_json(record)

    def cost(self, spec: Spec) -> int:
        return self.base.cost(spec)

    def step_floats(self, spec: Spec) -> int:
        return self.base.step_floats(spec)
