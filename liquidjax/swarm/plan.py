"""Which networks train together, and padded to what.

Each distinct `Shape` costs a compiled program, and each padded unit costs arithmetic, so shapes
come from short ladders. A plan reads shapes and the device, never a clock, so runs repeat.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from liquidjax import cfc
from liquidjax.cfc import parameters
from liquidjax.errors import check_choice
from liquidjax.swarm import machine

LAYOUTS = ("auto", "single", "grouped")

# Below this many multiply-adds a time step, a batch leaves the device waiting on overheads, so
# more members or more padding cost next to nothing.
_IDLE_WORK_CPU = 2**17
_IDLE_WORK_ACCELERATOR = 2**30
_TOLERATED_PADDING = 4


class Demand(NamedTuple):
    """What the plan needs to know of one network."""

    spec: cfc.Spec
    batch_size: int


class Shape(NamedTuple):
    """All that is static in a group's program, but for the number of members."""

    envelope: cfc.Spec
    tile: int

    @property
    def work(self) -> int:
        """Multiply-adds a time step, for one member."""
        return self.tile * parameters.size(self.envelope)


class Group(NamedTuple):
    indices: tuple[int, ...]
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a swarm is cut into vmapped batches. A run stores its plan, and resumes with it.

    Attributes:
        layout: "single", "grouped", or "auto" to choose for each swarm.
        accelerator: Whether shapes are chosen for an accelerator or for a CPU.
    """

    layout: str
    accelerator: bool

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, LAYOUTS)

    @classmethod
    def for_this_machine(cls, layout: str = "auto") -> "Plan":
        return cls(layout, machine.has_accelerator())

    def groups(self, demands: Sequence[Demand]) -> list[Group]:
        """Every network's group, costliest first."""
        whole = Group(tuple(range(len(demands))), self._shape(demands))
        if self.layout == "single" or (self.layout == "auto" and self._suits(whole, demands)):
            return [whole]
        alike = collections.defaultdict(list)
        for index, demand in enumerate(demands):
            alike[self._shape([demand])].append(index)
        groups = [
            Group(indices, shape)
            for shape, members in alike.items()
            for indices in _powers_of_two(members, self._most_members(shape))
        ]
        return sorted(groups, key=lambda g: -len(g.indices) * g.shape.work / g.shape.tile)

    def _suits(self, whole: Group, demands: Sequence[Demand]) -> bool:
        return self.accelerator and (
            len(demands) * whole.shape.work <= _IDLE_WORK_ACCELERATOR
            or padding_factor([whole], demands) <= _TOLERATED_PADDING
        )

    def _most_members(self, shape: Shape) -> int:
        # On a CPU, members that fill a core by themselves run faster in turn than vmapped.
        return 2**20 if self.accelerator else max(1, _IDLE_WORK_CPU // shape.work)

    def _shape(self, demands: Sequence[Demand]) -> Shape:
        first = demands[0].spec
        width = self._width(max(d.spec.hidden_size for d in demands))
        depth = max(d.spec.backbone_depth for d in demands)
        envelope = cfc.Spec(
            first.input_size, width, first.output_size, first.mode, backbone_depth=depth
        )
        return Shape(envelope, self._tile(width, min(d.batch_size for d in demands)))

    def _width(self, width: int) -> int:
        octave = 2 ** math.ceil(math.log2(width))
        step = (
            max(64, octave // 2)
            if self.accelerator
            else 16
            if width <= 64
            else max(32, octave // 8)
        )
        return -(-width // step) * step

    def _tile(self, width: int, batch_size: int) -> int:
        if batch_size <= 8:
            return 8
        if width <= 64:
            return 16
        return min(64, max(16, 2 ** int(math.log2(batch_size / 2))))


def _powers_of_two(members: list[int], most: int) -> list[tuple[int, ...]]:
    """Splits `members` into runs whose lengths are powers of two, at most `most`."""
    runs = []
    while members:
        length = 2 ** int(math.log2(min(len(members), most)))
        runs.append(tuple(members[:length]))
        members = members[length:]
    return runs


def tiles_needed(sequences: int, batch_size: int, tile: int) -> int:
    """The iterations in an epoch: a tile never crosses the end of a batch."""
    batches, rest = divmod(sequences, batch_size)
    return batches * math.ceil(batch_size / tile) + math.ceil(rest / tile)


def padding_factor(groups: Sequence[Group], demands: Sequence[Demand]) -> float:
    """Arithmetic done over arithmetic needed, counting padded units and part-filled tiles."""
    done = 0.0
    for indices, shape in groups:
        sizes = [demands[i].batch_size for i in indices]
        done += len(indices) * shape.work * max(math.ceil(n / shape.tile) / n for n in sizes)
    return done / sum(parameters.size(demand.spec) for demand in demands)
