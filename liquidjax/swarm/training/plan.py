"""Which networks train together, and padded to what.

Each distinct shape costs a compiled program, and each padded unit costs arithmetic, so shapes come
from short lists. A plan reads shapes and the device, never a clock, so runs repeat.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from liquidjax import machine
from liquidjax.errors import ConfigError, check_choice, check_number, warn
from liquidjax.kernel import library
from liquidjax.networks import Family, Spec
from liquidjax.swarm.training.blending import common_form
from liquidjax.swarm.training.demand import Demand

BACKENDS = ("auto", "native", "jax")
LAYOUTS = ("auto", "single", "grouped")
PRECISIONS = ("default", "high", "highest")
_TILES: tuple[int, ...] = (8, 16, 32, 64)
_VALIDATION_TILES = (4096, 2048, 1024, 512, 256, 128)  # On an accelerator.

# Below this many multiply-adds a time step, a batch leaves the device waiting on overheads, so
# more members or more padding cost next to nothing.
_IDLE_WORK_CPU = 2**18
_IDLE_WORK_ACCELERATOR = 2**30
_TOLERATED_PADDING = 6
# Weights, best weights, two moments and the batch's gradient, then the loop's working copies.
_COPIES_OF_WEIGHTS = 12


@dataclasses.dataclass(frozen=True)
class Plan:
    """All about the machine that decides a swarm's batches.

    Attributes:
        layout: "single", "grouped", or "auto" to choose for each swarm.
        accelerator: Whether shapes are chosen for an accelerator or for a CPU.
        memory_mb: What training may use on one device, its data included.
        precision: Of matrix products; "default" leaves it to JAX.
        backend: "native" if the CPU kernel trains the networks that it can, and otherwise "jax".
    """

    layout: str
    accelerator: bool
    memory_mb: float
    precision: str = "default"
    backend: str = "jax"

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, LAYOUTS)
        check_number("memory_mb", self.memory_mb, above=0)
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("backend", self.backend, BACKENDS[1:])

    @classmethod
    def for_this_machine(
        cls,
        layout: str = "auto",
        memory_mb: float | None = None,
        precision: str = "default",
        backend: str = "auto",
    ) -> "Plan":
        memory_mb = machine.usual_budget() if memory_mb is None else memory_mb
        plan = cls(layout, machine.has_accelerator(), memory_mb, precision)
        return dataclasses.replace(plan, backend=_backend(backend, layout))


def _backend(wanted: str, layout: str) -> str:
    check_choice("backend", wanted, BACKENDS)
    if wanted == "jax" or (wanted == "auto" and (machine.has_accelerator() or layout == "single")):
        return "jax"
    if machine.has_accelerator():
        raise ConfigError("The native backend runs on a CPU alone. Set JAX_PLATFORMS=cpu.")
    try:
        library.load(jax.dtypes.canonicalize_dtype(float))
    except ConfigError as error:
        if wanted == "native":
            raise
        warn(f"{error} JAX trains instead, which is slower.")
        return "jax"
    return "native"


class Group(NamedTuple):
    """Networks that train as one vmapped batch, and all that is static in its program.

    Attributes:
        native: Whether it is one network at its true size, for the CPU kernel.
        bounds: The extremes of a search's space, if it is shaped to hold any generation of that.
        idle: Places in the batch that no network takes.
        validation_tile: The sequences that it validates at once, if they are more than a `tile`.
    """

    indices: tuple[int, ...]
    family: Family
    envelope: Spec
    tile: int
    native: bool = False
    bounds: tuple[Demand, ...] = ()
    idle: int = 0
    validation_tile: int | None = None

    @property
    def places(self) -> int:
        return len(self.indices) + self.idle

    @property
    def multiply_adds(self) -> int:
        """For one step of one sequence."""
        return self.places * self.family.size(self.envelope)


@dataclasses.dataclass(frozen=True)
class Planner:
    """Cuts one swarm into groups.

    Attributes:
        length: Steps a sequence, or those that a tile pads ragged ones to.
        room: Bytes on a device for members, beside the shared data.
        output_bytes: What each member keeps of its validation outputs.
        longest: The longest sequence's steps, which runs alone if it is longer than that.
        validation_length: As `length`, for the validation sequences. Zero if there are none.
        bounds: In a search, the least and the greatest network of each form in its space.
    """

    plan: Plan
    demands: Sequence[Demand]
    length: int
    room: float
    output_bytes: int = 0
    longest: int = 0
    validation_length: int = 0
    bounds: Sequence[Demand] = ()

    def groups(self) -> list[Group]:
        """Costliest first. A network that cannot fit even alone is in no group."""
        alone = [g for i in range(len(self.demands)) if self.fits(g := self.group([i]))]
        native = sorted(
            (group for group in alone if group.native), key=lambda group: -group.multiply_adds
        )
        fitting = [group.indices[0] for group in alone if not group.native]
        kinds = _by(fitting, lambda i: self._kind(self.demands[i]))
        batches = [group for members in kinds for group in self._groups(members)]
        return [*map(self._with_validation_tile, batches), *native]

    def _kind(self, demand: Demand) -> Hashable:
        if self.plan.accelerator:
            demand = demand._replace(family=common_form(demand.family))
        return demand.kind

    def _groups(self, members: list[int]) -> list[Group]:
        def shape(i: int) -> Hashable:
            _, family, envelope, tile, *_ = self.group([i])
            # An accelerator compiles slowly and pads cheaply, so there only the widths must match.
            return family.widths(envelope) if self.plan.accelerator else (envelope, tile)

        if (planned := self._for_every_generation(members)) is not None:
            return [planned]
        if self.plan.layout == "single" or self._suits_one_batch(self.group(members)):
            return self._split_for_memory(members)
        groups = [group for alike in _by(members, shape) for group in self._powers_of_two(alike)]
        return sorted(groups, key=lambda group: -group.multiply_adds)

    def _for_every_generation(self, members: list[int]) -> Group | None:
        """A batch that any generation fits, so that a search compiles it once.

        None if its padding would take time, as it does on a CPU and in a space of wide networks.
        """
        first = self.demands[members[0]]
        bounds = tuple(bound for bound in self.bounds if self._kind(bound) == self._kind(first))
        if not (bounds and self.plan.accelerator) or self.plan.layout == "grouped":
            return None
        places = sum(demand.data == first.data for demand in self.demands)
        whole = self.group(members, bounds, idle=places - len(members))
        return whole if _leaves_idle(whole) and self.fits(whole) else None

    def group(
        self, indices: Sequence[int], bounds: tuple[Demand, ...] = (), idle: int = 0
    ) -> Group:
        held = [*bounds, *(self.demands[i] for i in indices)]
        first, specs = held[0], [demand.spec for demand in held]
        family, round_up = first.family, self._width if first.pads else int
        native = self.plan.backend == "native" and len(specs) == 1 and first.suits_kernel
        envelope = specs[0] if native else family.envelope(specs, round_up)
        group = Group(tuple(sorted(indices)), family, envelope, _TILES[0], native, bounds, idle)
        group = group._replace(tile=self._tile(group))
        while len(indices) == 1 and group.tile > _TILES[0] and not self.fits(group):
            group = group._replace(tile=group.tile // 2)
        return group

    def smaller(self, group: Group) -> list[Group]:
        """What to try when `group` runs out of memory: its halves, or half a lone member's tile."""
        if middle := len(group.indices) // 2:
            return [self.group(group.indices[:middle]), self.group(group.indices[middle:])]
        alone = self.group(group.indices)._replace(tile=max(_TILES[0], group.tile // 2))
        return [] if alone == group else [alone]

    def bytes(self, group: Group) -> int:
        """An upper estimate, beside the data that all share."""
        alone = self.longest * (self.longest > self.length)
        validating = (group.validation_tile or 0) * self.validation_length
        steps = max(group.tile * self.length + alone, validating)
        floats = group.places * steps * group.family.step_floats(group.envelope)
        floats += _COPIES_OF_WEIGHTS * group.multiply_adds
        return floats * float_bytes() + group.places * self.output_bytes

    def fits(self, group: Group) -> bool:
        return self.bytes(group) <= self.room

    def padding_factor(self, groups: Sequence[Group]) -> float:
        """Arithmetic done over arithmetic needed, counting padded units and part-filled tiles."""
        done = sum(
            g.multiply_adds * (1 if g.native else g.tile * self._tiles_a_sequence(g))
            for g in groups
        )
        return done / sum(g.family.size(self.demands[i].spec) for g in groups for i in g.indices)

    def _suits_one_batch(self, whole: Group) -> bool:
        is_cheap = _leaves_idle(whole) or self.padding_factor([whole]) <= _TOLERATED_PADDING
        return (
            self.plan.layout == "auto" and self.plan.accelerator and is_cheap and self.fits(whole)
        )

    def _with_validation_tile(self, group: Group) -> Group:
        """An accelerator takes about as long over a large tile as over a small one."""
        tiles = _VALIDATION_TILES if self.plan.accelerator and self.validation_length else ()
        larger = (group._replace(validation_tile=tile) for tile in tiles)
        return next(filter(self.fits, larger), group)

    def _split_for_memory(self, indices: list[int]) -> list[Group]:
        """As few batches as fit, the largest networks together."""
        rest = sorted(indices, key=lambda i: -self.group([i]).multiply_adds)
        groups = []
        while rest:
            counts = [len(rest), *_descending_powers_of_two(len(rest))]
            groups.append(next(g for n in counts if self.fits(g := self.group(rest[:n]))))
            rest = rest[len(groups[-1].indices) :]
        return groups

    def _powers_of_two(self, rest: list[int]) -> list[Group]:
        def is_worthwhile(group: Group) -> bool:
            # On a CPU, members that fill a core by themselves run faster in turn than vmapped.
            is_small = group.multiply_adds * group.tile * self.length <= _IDLE_WORK_CPU
            return self.fits(group) and (
                self.plan.accelerator or is_small or len(group.indices) == 1
            )

        groups = []
        while rest:
            counts = _descending_powers_of_two(len(rest))
            groups.append(next(g for n in counts if is_worthwhile(g := self.group(rest[:n]))))
            rest = rest[len(groups[-1].indices) :]
        return groups

    def _width(self, width: int) -> int:
        octave = 2 ** math.ceil(math.log2(width))
        if self.plan.accelerator:
            step = max(64, octave // 4 if width > 256 else octave)
        else:
            step = 16 if 32 < width <= 64 else max(32, octave // 8)
        return -(-width // step) * step

    def _tile(self, group: Group) -> int:
        """The cheapest for an epoch. A small tile wastes less; a large one iterates less often."""
        if group.native:
            return self.demands[group.indices[0]].native_tile(self.length)
        # Each iteration has a fixed cost, counted here in sequences: mostly reading the weights.
        if self.plan.accelerator:
            tiles, fixed = _TILES[1:], 16 + _IDLE_WORK_ACCELERATOR / group.multiply_adds
        elif max(group.family.widths(group.envelope)) <= 64:
            # More tiles would train these about 5% faster, and double the programs to compile.
            return 16 if any(self.demands[i].batch_size > 8 for i in group.indices) else 8
        else:
            tiles, fixed = _TILES, 12
        return min(
            tiles, key=lambda t: (t + fixed) * self._tiles_a_sequence(group._replace(tile=t))
        )

    def _tiles_a_sequence(self, group: Group) -> float:
        sizes = [self.demands[i].batch_size for i in group.indices]
        if ends := [bound.batch_size for bound in group.bounds]:
            # Of all the sizes between, the one that wastes the most is within a tile of the least.
            sizes += range(min(ends), min(max(ends), min(ends) + group.tile) + 1)
        return max(math.ceil(size / group.tile) / size for size in sizes)


def _leaves_idle(group: Group) -> bool:
    """Whether an accelerator would mostly wait on overheads."""
    return group.multiply_adds * group.tile <= _IDLE_WORK_ACCELERATOR


def distribute(groups: Sequence[Group], hosts: int, devices: int) -> list[list[Group]]:
    """Shares groups out evenly, after cutting up any that is more than one device's share.

    A part keeps its group's envelope and tile, so each member does the arithmetic that it would
    have done on one device.
    """
    share = sum(group.multiply_adds for group in groups) / devices
    parts = []
    for group in groups:
        count = min(len(group.indices), math.ceil(group.multiply_adds / share - 1e-9))
        for k in range(count):
            indices, places = group.indices[k::count], len(range(k, group.places, count))
            parts.append(group._replace(indices=indices, idle=places - len(indices)))
    by_host: list[list[Group]] = [[] for _ in range(hosts)]
    loads = [0] * hosts
    for part in sorted(parts, key=lambda part: -part.multiply_adds):
        by_host[idlest := loads.index(min(loads))].append(part)
        loads[idlest] += part.multiply_adds
    return by_host


def _by(indices: Sequence[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    alike = collections.defaultdict(list)
    for i in indices:
        alike[key(i)].append(i)
    return list(alike.values())


def _descending_powers_of_two(most: int) -> list[int]:
    return [2**power for power in reversed(range(most.bit_length()))]


def tree_bytes(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree)) * float_bytes()


def is_exhausted(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, jax.errors.JaxRuntimeError)
        and ("RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower())
    )


def float_bytes() -> int:
    return jax.dtypes.canonicalize_dtype(float).itemsize
