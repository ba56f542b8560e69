"""From a user's dictionary to a particle: which cell, in what form, under which optimizer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from liquidjax import cells, hyperparameters
from liquidjax.cells.cell import digest, is_built_in
from liquidjax.cells.grud import gru_d
from liquidjax.errors import ConfigError, check_choice, check_number, unknown_name
from liquidjax.networks import CfC, Family, Recurrent, Stack, Wired
from liquidjax.networks.cfc_unpadded import Wiring
from liquidjax.networks.family import POOLINGS
from liquidjax.networks.recurrent import check_padding
from liquidjax.optim.optimizers import Recipe
from liquidjax.swarm import optimizers
from liquidjax.swarm.data.gaps import Filling
from liquidjax.swarm.particle import Particle, as_mapping, plain

_OF_CFC = ("mode", "activation", "mixed_memory", "wiring")
# What a particle may set beside its numbers. Networks that differ in these train apart.
FORM = ("cell", "layers", *_OF_CFC, "pooling", "optimizer")
MOST_LAYERS = 64


class Parser:
    """A reader of particles, for data of so many `inputs`.

    `base` is what each particle starts from, and the other arguments are `evaluate`'s keywords.
    `times` are the defaults that the data sets, and `filling` is what made its features.
    A user's cell or optimizer is checked once a parser, so make a new one for each call.
    """

    def __init__(
        self,
        inputs: int,
        mode: str = "tau",
        activation: str = "lecun_tanh",
        mixed_memory: bool = False,
        optimizer: Any = "adamw",
        seed: int = 0,
        base: Mapping[str, Any] | None = None,
        times: Mapping[str, float] | None = None,
        filling: Filling | None = None,
    ) -> None:
        self.base, self._times, self._filling = dict(base or {}), dict(times or {}), filling
        self._inputs, self._cfc, self._seed = inputs, CfC(mode, activation, mixed_memory), seed
        self._digest, self._optimizers = functools.cache(digest), dict[int, str | Recipe]()
        self.optimizer = self._optimizer(optimizer)

    def particle(self, given: Mapping[str, Any]) -> Particle:
        """Any name may be left out."""
        given = {**self.base, **as_mapping(given)}
        form = {name: plain(name, given[name]) for name in given if name in FORM}
        family, known = self.family(form), self.names(form)
        for name in given:
            if name in (*FORM, *CfC.hyperparameters) and name not in known:
                whose = "A wired CfC" if isinstance(family, Wired) else f"The cell {family.name!r}"
                raise ConfigError(f"{whose} has no {name}. It takes: {', '.join(known)}.")
        numbers = {name: given[name] for name in given if name not in FORM}
        numbers = self._timed(family, numbers)
        particle = Particle.parse(numbers, family, self._seed, FORM)
        family = self._checked(family, particle.values)
        layers = form.get("layers", 1)
        check_number("layers", layers, whole=True, at_least=1, below=MOST_LAYERS + 1)
        if layers > 1 and _is_gru_d(family.form["cell"]) and self._gru_d() is not cells.GRUD:
            raise ConfigError("On data with gaps, GRU-D has one layer. Leave layers out.")
        check_choice("pooling", pooling := form.get("pooling", "last"), POOLINGS)
        family = Stack(family, layers) if layers > 1 else family
        return dataclasses.replace(
            particle,
            family=dataclasses.replace(family, pooling=pooling),
            optimizer=self._optimizer(form["optimizer"]) if "optimizer" in form else self.optimizer,
            form=form,
        )

    def catalogue(self, form: Mapping[str, Any]) -> hyperparameters.Catalogue:
        rows = Particle.catalogue(family := self.family(form))
        times = self._timed(family, {}).items()
        return {**rows, **{name: dataclasses.replace(rows[name], default=t) for name, t in times}}

    def names(self, form: Mapping[str, Any]) -> list[str]:
        """All that a particle of this form may set."""
        family = self.family(form)
        lacks = {CfC: (), Wired: ("layers",)}.get(type(family), _OF_CFC)
        return [*(name for name in FORM if name not in lacks), *Particle.catalogue(family)]

    def family(self, form: Mapping[str, Any]) -> Family:
        form = {**self.base, **form}
        cell = form.get("cell", "cfc")
        if isinstance(cell, str) and cell == "cfc":
            dense = dataclasses.replace(self._cfc, **{n: form[n] for n in _OF_CFC[:3] if n in form})
            return dense if form.get("wiring") is None else Wired(dense, form["wiring"])
        if isinstance(cell, str):
            if cell not in cells.BUILT_IN:
                raise unknown_name("cell", cell, ["cfc", *cells.BUILT_IN])
            cell = cells.BUILT_IN[cell]
        if _is_gru_d(cell):
            return Recurrent(self._gru_d())
        if not isinstance(cell, cells.Cell):
            raise ConfigError(
                f"cell is one of cfc, {', '.join(cells.BUILT_IN)}, or a cells.Cell; got {cell!r}."
                " For a Flax module, use cells.from_flax."
            )
        taken = {*FORM, *hyperparameters.of("training"), "hidden_size", "dropout"}
        if clashes := sorted(taken & cell.hyperparameters.keys()):
            raise ConfigError(f"Rename {clashes[0]} in the cell {cell.name!r}: the swarm has one.")
        return Recurrent(cell)

    def _timed(self, family: Family, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """With the data's times for those left out. A user's cell reads `dt` in its own way."""
        if has_own_cell(family):
            return dict(numbers)
        used = family.hyperparameters.keys() - family.unused({})
        times = {name: time for name, time in self._times.items() if name in used}
        for name, other, bounded in (("tau_min", "tau_max", min), ("tau_max", "tau_min", max)):
            if name in times and isinstance(numbers.get(other), float | int):
                times[name] = bounded(times[name], numbers[other])
        return times | dict(numbers)

    def _gru_d(self) -> cells.Cell:
        filling = self._filling
        if filling is None or filling.feature_count == len(filling.order):
            return cells.GRUD
        return gru_d(len(filling.order), len(filling.fading))

    def _checked(self, family: Family, values: Mapping[str, Any]) -> Family:
        if isinstance(family, Wired) and family.wiring.sizes[0] != self._inputs:
            raise ConfigError(f"{family.wiring} does not fit data of {self._inputs} features.")
        if not isinstance(family, Recurrent) or is_built_in(family.cell):
            return family
        cell = family.cell
        # A cell that pads must have one digest for all its widths.
        width = 8 if cell.pads else values["hidden_size"]
        family = Recurrent(cell, self._digest(cell, self._inputs, width))
        if cell.pads:
            check_padding(family, self._inputs)
        return family

    def _optimizer(self, given: Any) -> str | Recipe:
        if not callable(given):
            return optimizers.choose(given)
        if id(given) not in self._optimizers:
            self._optimizers[id(given)] = optimizers.choose(given)
        return self._optimizers[id(given)]


def has_own_cell(family: Family) -> bool:
    cell = family.form["cell"]
    return isinstance(cell, cells.Cell) and not is_built_in(cell)


def _is_gru_d(cell: Any) -> bool:
    return is_built_in(cell) and cell.name == cells.GRUD.name


def hyperparameters_of(particle: Mapping[str, Any]) -> list[str]:
    """Returns the names of the numbers that have an effect on `particle`'s cell, in its mode."""
    family = Parser(inputs=1).family(particle)
    return [name for name in Particle.catalogue(family) if name not in family.unused({})]


def label(value: Any) -> Any:
    """What a table or a file shows for a value, which may be a cell, a wiring or a function."""
    if isinstance(value, cells.Cell):
        return value.name
    if callable(value):
        named = value.func if isinstance(value, functools.partial) else value
        return getattr(named, "__name__", type(named).__name__)
    return repr(value) if isinstance(value, Wiring) else value
