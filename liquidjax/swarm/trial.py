"""One particle's result, and the records and files in which it is kept."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from liquidjax.cells import Cell
from liquidjax.cells.cell import is_built_in
from liquidjax.errors import ConfigError, RunError
from liquidjax.lora.adapter import Adapter, Factors
from liquidjax.networks import Family, Network, Spec
from liquidjax.optim.monitoring.reports import Convergence
from liquidjax.optim.monitoring.tracker import Tracking
from liquidjax.store import models
from liquidjax.store.arrays import Stored
from liquidjax.store.paths import local_path
from liquidjax.store.records import Learning, TrialRecord
from liquidjax.swarm import losses, metrics
from liquidjax.swarm.data.encoding import Encoding
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.forms import has_own_cell, label
from liquidjax.swarm.model import Model, saved_name
from liquidjax.swarm.optimizers import Factory
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import History

_FIGURES = ("val_loss", "train_loss", "epochs", "best_epoch", "health")
_CURVES = {"train_loss": "train_losses", "val_loss": "val_losses", "val_metric": "val_metrics"}


class Tally(NamedTuple):
    """What the loop counted as it trained.

    Attributes:
        steps: Of the optimizer.
        sequences: Those that it took.
        positions: The targets that it scored.
    """

    steps: int = 0
    sequences: int = 0
    positions: int = 0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """One particle's result. What a failed trial lacks is None.

    Attributes:
        hyperparameters: The particle as given, with its numbers' defaults filled in. To train the
            same network again, use `particle`.
        status: "ok"; "pruned" if it was stopped for trailing earlier trials; "diverged" if no
            validation loss was ever finite; "too_large" if it cannot fit in memory even alone.
        val_loss: The best epoch's validation loss.
        val_metric: That epoch's validation metric, if there was a `metric`.
        train_loss: That epoch's mean training loss, dropout included.
        epochs: Epochs trained.
        best_epoch: The epoch whose weights were kept, counted from 1.
        train_losses: Each epoch's training loss.
        val_losses: Each epoch's validation loss.
        val_metrics: Each epoch's validation metric.
        seconds: This trial's share of its group's training time.
        spec: The network, at its true size.
        model: The network with the best epoch's weights, as a `Model`.
        outputs: The best epoch's outputs on the validation sequences, for an `Objective` only.
        health: The monitor's flags that training raised.
        convergence: The monitor's report on the training loss and the gradients, step by step.
        folds: Each fold's own trial, if there were several. The `model` is the last one's.
        adapter: From `adapt`, the low-rank update that the `model` has merged in.
        candidates: From `adapt`, the trial of each rank and rate, this one among them.
    """

    hyperparameters: dict[str, Any]
    status: str
    val_loss: float | None
    val_metric: float | None = None
    train_loss: float | None
    epochs: int
    best_epoch: int | None
    train_losses: tuple[float, ...] = dataclasses.field(repr=False)
    val_losses: tuple[float, ...] = dataclasses.field(repr=False)
    val_metrics: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    seconds: float
    work: Tally = dataclasses.field(default=Tally(), repr=False)
    family: Family = dataclasses.field(repr=False)
    spec: Spec = dataclasses.field(repr=False)
    model: Model | None = dataclasses.field(default=None, repr=False)
    outputs: Float[np.ndarray, "n labels outputs"] | None = dataclasses.field(
        default=None, repr=False
    )
    health: list[str] = dataclasses.field(default_factory=list)
    convergence: Convergence | None = dataclasses.field(default=None, repr=False)
    # Sensitivity during training, where a `MonitorOptions` asked for it.
    sensitivity: Tracking | None = dataclasses.field(default=None, repr=False)
    folds: tuple["Trial", ...] = dataclasses.field(default=(), repr=False)
    adapter: Adapter | None = dataclasses.field(default=None, repr=False)
    candidates: tuple["Trial", ...] = dataclasses.field(default=(), repr=False)
    # How it was trained.
    optimizer: str | Factory = dataclasses.field(default="adamw", repr=False)
    loss: str | losses.Loss = dataclasses.field(default="mse", repr=False)
    output_weights: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    metric: str | None = dataclasses.field(default=None, repr=False)
    encoding: Encoding | None = dataclasses.field(default=None, repr=False)

    @property
    def particle(self) -> dict[str, Any]:
        """All that makes this network but its seed: its numbers, cell, mode and optimizer."""
        given = {name: value for name, value in self.hyperparameters.items() if name != "seed"}
        return self.family.form | given | {"optimizer": self.optimizer}

    @property
    def params(self) -> PyTree | None:
        """The best epoch's weights, at the network's true size."""
        return None if self.model is None else self.model.params

    def predict(
        self, x: Sequences | ArrayLike, dt: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Float[np.ndarray, "n *time outputs"]:
        """Returns what this trial's `Model.predict` does for `x`, `dt` and `mask`."""
        return self.require_model().predict(x, dt, mask)

    def predict_proba(
        self, x: Sequences | ArrayLike, dt: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Float[np.ndarray, "n *time classes"]:
        """Returns what this trial's `Model.predict_proba` does for `x`, `dt` and `mask`."""
        return self.require_model().predict_proba(x, dt, mask)

    def score(self, test: Sequences, metric: str | metrics.Function | None = None) -> float:
        """Returns what this trial's `Model.score` does for `test` and `metric`."""
        return self.require_model().score(test, metric)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the folder `path`, for `swarm.load`. It replaces an earlier model only."""
        arrays, description = self.require_model().stored()
        adapter = sorted((self.adapter or {}).items())
        own = {
            **to_record(self),
            "optimizer": saved_name(self.optimizer),
            "metric": self.metric,
            "adapter": [{"path": target, "alpha": factors.alpha} for target, factors in adapter],
        }
        factors = {
            f"adapter_{number}/{name}": getattr(factors, name)
            for number, (_, factors) in enumerate(adapter)
            for name in "ab"
        }
        models.save(local_path(path), Stored({**arrays, **factors}, description | {"trial": own}))

    def require_model(self) -> Model:
        """The model, or an error that says why there is none."""
        if self.model is None:
            why = "a search keeps only its best's" if self.best_epoch else f"it is {self.status}"
            raise RunError(f"This trial has no weights: {why}.")
        return self.model

    def with_weights(self, params: PyTree, number: int | None = None) -> "Trial":
        """With a model that has these weights. `number` is the trial's in its search."""
        network = Network(
            self.family,
            self.spec,
            params,
            self.hyperparameters,
            self.best_epoch,
            number,
            self.encoding,
        )
        model = Model(networks=(network,), loss=self.loss, output_weights=self.output_weights)
        return dataclasses.replace(self, model=model)


def load(path: str | os.PathLike, cell: Cell | Sequence[Cell] | None = None) -> Trial | Model:
    """Reads what `Trial.save` or `Model.save` wrote.

    Args:
        path: The folder.
        cell: Your own cell, or cells, if it has any, since their code is not saved.

    Returns:
        The trial or the model, whichever was saved.

    Examples:
        >>> swarm.load("models/sums").input_size
        2
    """
    if ((folder := local_path(path)) / "trials.jsonl").exists():
        raise RunError(f"{folder} is a whole search. The call that made it gives its model.")
    cells = cell if isinstance(cell, Sequence) else [cell] if cell else []
    stored = models.read(folder)
    model = Model.from_stored(stored, path, cells)
    if (record := stored.description.get("trial")) is None:
        return model
    first = model.networks[0]
    if not all(map(is_built_in, cells)) and not any(
        has_own_cell(network.family) for network in model.networks
    ):
        raise ConfigError(f"{path} holds the built-in cell {first.family.name!r}. Leave cell= out.")
    adapter = {
        target["path"]: Factors(
            stored.arrays[f"adapter_{number}/a"],
            stored.arrays[f"adapter_{number}/b"],
            target["alpha"],
        )
        for number, target in enumerate(record["adapter"])
    }
    given = dict(first.hyperparameters) if len(model.networks) == 1 else {}
    live: dict[str, Any] = {name: given[name] for name in ("cell", "wiring") if name in given}
    live |= {"optimizer": record["optimizer"]} if "optimizer" in record["hyperparameters"] else {}
    context = {"family": first.family, "spec": first.spec, "loss": model.loss}
    context["encoding"] = first.encoding
    context |= {name: record[name] for name in ("optimizer", "metric")}
    trial = from_record(record, record["hyperparameters"] | live, **context)
    return dataclasses.replace(
        trial, model=model, output_weights=model.output_weights, adapter=adapter or None
    )


def as_trial(particle: Particle, spec: Spec, history: History | None, **context: Any) -> Trial:
    """`history` is None for a particle that could not be trained for want of memory."""
    status = "too_large" if history is None else history.status
    history = history or History()
    best = history.best_epoch

    def at_best(curve: list[float]) -> float | None:
        return curve[best - 1] if best and curve and math.isfinite(curve[best - 1]) else None

    trial = Trial(
        **context,
        hyperparameters=particle.hyperparameters,
        status=status,
        val_loss=at_best(history.val_losses),
        val_metric=at_best(history.val_metrics),
        train_loss=at_best(history.train_losses),
        epochs=len(history.train_losses),
        best_epoch=best or None,
        train_losses=tuple(history.train_losses),
        val_losses=tuple(history.val_losses),
        val_metrics=tuple(history.val_metrics),
        seconds=history.seconds,
        work=Tally(history.steps, history.sequences, history.positions),
        family=particle.family,
        spec=spec,
        outputs=history.outputs,
        health=list(history.convergence.flags) if history.convergence else [],
        convergence=history.convergence,
        sensitivity=history.sensitivity,
    )
    return trial.with_weights(particle.family.trim(history.params, spec)) if best else trial


def to_record(trial: Trial, number: int = 0, generation: int = 0) -> TrialRecord:
    """All but the weights, as JSON. Its search gives it an `objective`."""
    return {
        "trial": number,
        "generation": generation,
        "hyperparameters": {name: label(value) for name, value in trial.hyperparameters.items()},
        "status": trial.status,
        "objective": None,
        "seconds": round(trial.seconds, 4),
        **_learning(trial),
        "convergence": trial.convergence.to_json() if trial.convergence else None,
        "sensitivity": trial.sensitivity.to_json() if trial.sensitivity else None,
        "folds": list(map(_learning, trial.folds)),
    }


def from_record(record: TrialRecord, hyperparameters: dict[str, Any], **context: Any) -> Trial:
    """The inverse of `to_record`, but for the monitor's reports. `context` has the other fields."""

    def trial(learning: Mapping[str, Any], folds: Sequence[Trial] = ()) -> Trial:
        curves: dict[str, Any] = {
            _CURVES[name]: tuple(math.nan if value is None else value for value in curve)
            for name, curve in learning["curves"].items()
        }
        return Trial(
            hyperparameters=hyperparameters,
            status=record["status"],
            seconds=record["seconds"] or 0.0,
            val_metric=learning.get("val_metric"),
            folds=tuple(folds),
            **{name: learning[name] for name in _FIGURES},
            **curves,
            **context,
        )

    return trial(record, list(map(trial, record["folds"])))


def _learning(trial: Trial) -> Learning:
    names = [name for name in _CURVES if trial.metric or name != "val_metric"]
    curves = {
        name: [value if math.isfinite(value) else None for value in getattr(trial, _CURVES[name])]
        for name in names
    }
    figures = {name: getattr(trial, name) for name in (*_FIGURES, *names)}
    return cast(Learning, figures | {"curves": curves})
