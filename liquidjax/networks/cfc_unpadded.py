"""The CfCs that are never padded: a wired one, and one whose training can be differentiated."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax import cfc, hyperparameters
from liquidjax.cfc import parameters
from liquidjax.cfc.parameters import Params
from liquidjax.errors import ConfigError
from liquidjax.networks.cfc import CfC, MemberShape
from liquidjax.networks.family import Family, Spec, Steps
from liquidjax.networks.recurrent import CellSpec, Recurrent

Wiring = cfc.Wiring
_TIMES = ("tau_min", "tau_max", "dt_zero", "time_scale")


@dataclasses.dataclass(frozen=True)
class Wired(Family[cfc.Spec]):
    """Networks of one wiring, which fixes their sizes. `dense` is the CfC of the same form."""

    dense: CfC
    wiring: Wiring

    name = "cfc"
    hyperparameters = {n: hyperparameters.of("cfc")[n] for n in _TIMES}  # noqa: RUF012

    def __post_init__(self) -> None:
        cfc.Spec.wired(self.wiring)  # The spec checks that it is one.

    @property
    def cell_form(self) -> dict[str, Any]:
        return self.dense.form | {"wiring": self.wiring}

    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int) -> cfc.Spec:
        return cfc.Spec.wired(self.wiring, outputs, **values, **self.dense.variant)

    def init(self, key: PRNGKeyArray, spec: cfc.Spec, shape: MemberShape) -> Params:
        return cfc.init(key, spec)

    def unroll(self, spec: cfc.Spec, params: Params, *rest: Any) -> Array:
        return self.dense.unroll(spec, parameters.connected(spec, params), *rest)

    def readout(self, spec: cfc.Spec, params: Params, states: Array) -> Array:
        return self.dense.readout(spec, params, states)

    def scan(
        self, spec: cfc.Spec, params: Params, shape: MemberShape, state: Array, steps: Steps
    ) -> tuple[Array, Array]:
        return self.dense.scan(spec, params, shape, state, steps)

    def to_json(self, spec: cfc.Spec) -> dict[str, Any]:
        return {name: getattr(spec, name) for name in (*self.hyperparameters, "output_size")}

    def from_json(self, record: Mapping[str, Any]) -> cfc.Spec:
        values = {name: record[name] for name in self.hyperparameters if name in record}
        return self.spec(values, self.wiring.sizes[0], record["output_size"])

    def kind(self, spec: cfc.Spec) -> Hashable:
        return None

    def envelope(self, specs: Sequence[cfc.Spec], round_up: Callable[[int], int]) -> cfc.Spec:
        return self.spec({}, specs[0].input_size, specs[0].output_size or 0)

    def traced(self, envelope: cfc.Spec, specs: Sequence[cfc.Spec]) -> list[MemberShape]:
        return self.dense.traced(envelope, specs)

    def input_weights(self, spec: cfc.Spec) -> dict[str, dict[str, bool]]:
        return self.dense.input_weights(spec)

    def step_floats(self, spec: cfc.Spec) -> int:
        return self.dense.step_floats(spec)

    def unused(self, values: Mapping[str, Any]) -> Collection[str]:
        return self.dense.unused({})

    def check_dt(self, values: Sequence[Mapping[str, Any]], typical: float) -> None:
        self.dense.check_dt(values, typical)


@dataclasses.dataclass(frozen=True)
class Differentiable(CfC):
    """The CfC under plain autodiff, which unlike the hand-written gradient works twice over."""

    def unroll(
        self,
        spec: cfc.Spec,
        params: Params,
        shape: Any,
        x: Float[Array, "time tile features"],
        dt: Array | None,
        mask: Array | None,
        keys: Array | None,
    ) -> Float[Array, "time tile hidden"]:
        one = functools.partial(cfc.unroll, spec, params)
        return jax.vmap(one, (1, 1, 1, None, 0), (1, 0))(x, dt, mask, None, keys)[0]

    def readout(self, spec: cfc.Spec, params: Params, states: Array) -> Array:
        return cfc.readout(spec, params, states)


def differentiable(spec: Spec) -> Family:
    """The family that trains this one network under plain autodiff."""
    if not isinstance(spec, cfc.Spec | CellSpec) or spec.output_size is None:
        raise ConfigError(
            f"spec must be a cfc.Spec with an output_size, or a one-layer trial's; got {spec!r}."
        )
    return Recurrent(spec.cell) if isinstance(spec, CellSpec) else Differentiable()
