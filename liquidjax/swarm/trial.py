"""One particle's result, and its pooling over folds."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from liquidjax.cells import BUILT_IN, Cell
from liquidjax.errors import ConfigError, DataError, RunError
from liquidjax.lora.adapter import Adapter, Factors
from liquidjax.optim.monitoring.flags import FLAGS
from liquidjax.optim.monitoring.reports import Convergence
from liquidjax.optim.monitoring.tracker import Tracking
from liquidjax.store.folder import Record
from liquidjax.swarm import losses, metrics, trial_folder
from liquidjax.swarm.forms import Parser, label
from liquidjax.networks import CfC, Family, Spec
from liquidjax.networks.cfc_unpadded import Wiring
from liquidjax.swarm.optimizers import Factory
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences, as_floats, scored_steps
from liquidjax.swarm.training import History, loop

_STEPS_AT_ONCE = 2**15
_predict = jax.jit(lambda family, *rest: family.predict(*rest), static_argnums=(0, 1))
_WORST_FIRST = ("too_large", "diverged", "pruned", "ok")
_PLAIN = ("status", "val_loss", "train_loss", "epochs", "best_epoch", "seconds", "health")
_CURVES = ("train_losses", "val_losses")
RECORDED = ("hyperparameters", *_PLAIN, *_CURVES, "spec")  # What every trial's record has.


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
        params: The best epoch's weights, at that size.
        health: The monitor's flags that training raised.
        convergence: The monitor's report on the training loss and the gradients, step by step.
        adapter: From `adapt`, the low-rank update that `params` have merged in.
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
    spec: Spec = dataclasses.field(repr=False)
    params: PyTree | None = dataclasses.field(repr=False)
    # The best epoch's validation outputs, where a `Swarm` was asked to keep them.
    outputs: Float[np.ndarray, "n labels outputs"] | None = dataclasses.field(repr=False)
    health: list[str] = dataclasses.field(default_factory=list)
    convergence: Convergence | None = dataclasses.field(default=None, repr=False)
    # Sensitivity during training, where a `MonitorOptions` asked for it.
    sensitivity: Tracking | None = dataclasses.field(default=None, repr=False)
    family: Family = dataclasses.field(default=CfC(), repr=False)
    # Each fold's own trial, where a `Swarm` was given several.
    folds: tuple["Trial", ...] = dataclasses.field(default=(), repr=False)
    adapter: Adapter | None = dataclasses.field(default=None, repr=False)
    # How it was trained.
    optimizer: str | Factory = dataclasses.field(default="adamw", repr=False)
    loss: str | losses.Loss = dataclasses.field(default="mse", repr=False)
    output_weights: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    metric: str | None = dataclasses.field(default=None, repr=False)

    @property
    def particle(self) -> dict[str, Any]:
        """All that makes this network but its seed: its numbers, cell, mode and optimizer."""
        given = {name: value for name, value in self.hyperparameters.items() if name != "seed"}
        return self.family.form | given | {"optimizer": self.optimizer}

    def predict(
        self, x: ArrayLike, dt: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Float[np.ndarray, "n time outputs"]:
        """Runs the network on some sequences, each from a zero state.

        Args:
            x: The inputs, `[n, time, features]`.
            dt: The time since the previous step, `[n, time]`. Default: 1, whatever training had.
            mask: False where a step is hidden, `[n, time]`. Only there may `x` and `dt` be NaN.

        Returns:
            The outputs at every step; for classes, their logits. A hidden step repeats the output
            before it, so `[:, -1]` is the last visible step's.
        """
        self._require_weights()
        x = as_floats("x", x)
        if x.ndim != 3 or not x.size:
            raise DataError(f"x must have shape [n, time, features], none zero; got {x.shape}.")
        if x.shape[2] != self.spec.input_size:
            raise DataError(f"x must have shape [n, time, {self.spec.input_size}]; got {x.shape}.")
        dt, mask = _per_step("dt", dt, x), _per_step("mask", mask, x)
        visible = True if mask is None else mask != 0
        for name, values in {"x": x, "dt": None if dt is None else dt[..., None]}.items():
            if values is not None and (bad := visible & ~np.isfinite(values).all(axis=2)).any():
                sequence, step = np.argwhere(bad)[0]
                raise DataError(
                    f"{name} is not finite at step {step} of sequence {sequence}, which would spoil"
                    " every output from there on. Fill it in, or hide the step with mask=."
                )
        if dt is not None and np.any(dt < 0, where=visible):
            raise DataError("dt is negative at a visible step. It is the time since the last one.")
        given = [x, dt, mask]
        size = max(1, _STEPS_AT_ONCE // x.shape[1])
        chunks = (
            [a if a is None else a[i : i + size] for a in given] for i in range(0, len(x), size)
        )
        return np.concatenate([_predict(self.family, self.spec, self.params, *c) for c in chunks])

    def score(self, test: Sequences, metric: str | metrics.Function | None = None) -> float:
        """Scores the network on other data.

        Args:
            test: Sequences with as many features and outputs as it was trained on.
            metric: As `evaluate` takes it, or "mse" or "cross_entropy". Default: training's loss.

        Returns:
            That figure, over all the targets.
        """
        self._require_weights()
        self._check_sizes(test)
        if metric is None:
            metric = losses.choose(self.loss, test, output_weights=self.output_weights)
        chosen, table = metrics.choose(metric, test, self.loss), test.table

        def outputs(starts: np.ndarray) -> np.ndarray:
            rows = starts[:, None] + table.steps
            given = (a if a is None else a[rows] for a in (table.x, table.dt, table.mask))
            return self.predict(*given)[:, -chosen.y.shape[1] :]  # type: ignore[arg-type]

        size = max(1, _STEPS_AT_ONCE // test.length)
        parts = np.split(np.asarray(table.starts), range(size, len(test), size))
        return chosen(np.concatenate(list(map(outputs, parts))))

    def save(self, path: str | os.PathLike) -> None:
        """Writes the folder `path`, for `swarm.load`. It replaces an earlier trial only."""
        self._require_weights()
        form, adapter = self.family.form, sorted((self.adapter or {}).items())
        cell, wiring = form["cell"], form.get("wiring")
        is_own = isinstance(cell, Cell) and cell not in BUILT_IN.values()
        sample = trial_folder.fingerprint(self.family, self.spec, self.params) if is_own else None
        description = to_record(self) | {
            "form": {name: label(value) for name, value in form.items()},
            "synapses": wiring and [matrix.astype(int).tolist() for matrix in wiring.synapses],
            "own_cell_outputs": None if sample is None else sample.tolist(),
            "optimizer": _stored(self.optimizer),
            "loss": _stored(self.loss),
            "output_weights": self.output_weights,
            "metric": self.metric,
            "adapter": [{"path": target, "alpha": factors.alpha} for target, factors in adapter],
        }
        arrays: dict[str, Any] = {"params": trial_folder.numbered(self.params)}
        arrays |= {f"adapter_{i}": {"a": f.a, "b": f.b} for i, (_, f) in enumerate(adapter)}
        trial_folder.write(path, arrays, description)

    def _require_weights(self) -> None:
        if self.params is None:
            why = "a search keeps only its best's" if self.best_epoch else f"it is {self.status}"
            raise RunError(f"This trial has no weights: {why}.")

    def _check_sizes(self, data: Sequences) -> None:
        if not isinstance(data, Sequences):
            raise DataError(f"The data must be a swarm.Sequences(x, y); got {type(data).__name__}.")
        inputs, outputs = self.spec.input_size, self.spec.output_size
        if (data.input_size, data.output_size) != (inputs, outputs):
            raise DataError(f"This trial has {inputs} features and {outputs} outputs; got {data}.")


def load(path: str | os.PathLike, cell: Cell | None = None) -> Trial:
    """Reads what `Trial.save` wrote.

    Args:
        path: The folder.
        cell: Your own cell, if the trial has one, since its code is not saved.

    Returns:
        The trial, with its weights.
    """
    arrays, record = trial_folder.read(path)
    try:
        name, sample = record["form"]["cell"], record["own_cell_outputs"]
        if sample is not None and getattr(cell, "name", None) != name:
            raise ConfigError(
                f"{path} holds your cell {name!r}, but not its code. Give it as cell=."
            )
        if sample is None and cell is not None and cell is not BUILT_IN.get(name):
            raise ConfigError(f"{path} holds the built-in cell {name!r}. Leave cell= out.")
        live: dict[str, Any] = {} if sample is None else {"cell": cell}
        live |= {"wiring": Wiring(record["synapses"])} if record["synapses"] else {}
        given = record["hyperparameters"] | record["form"] | live | {"optimizer": "adamw"}
        spec = record["spec"]
        inputs = live["wiring"].sizes[0] if "wiring" in live else spec["input_size"]
        family = Parser(inputs).particle(given).family
        adapter = {
            target["path"]: Factors(**arrays[f"adapter_{i}"], alpha=target["alpha"])
            for i, target in enumerate(record["adapter"])
        }
        live |= {"optimizer": record["optimizer"]}
        trial = from_record(
            record,
            family,
            {name: value for name, value in live.items() if name in record["hyperparameters"]},
            adapter=adapter or None,
            output_weights=record["output_weights"] and tuple(record["output_weights"]),
            **{name: record[name] for name in ("optimizer", "loss", "metric")},
        )
        params = trial_folder.shaped(arrays["params"], family.shapes(trial.spec))
    except (KeyError, TypeError) as error:
        raise RunError(f"The trial {path} is damaged: {error!r}.") from error
    if sample is None and params is None:
        raise RunError(f"The trial {path} is damaged: its weights do not fit its description.")
    if sample is not None and (
        params is None
        or not np.allclose(trial_folder.fingerprint(family, trial.spec, params), sample, 1e-3, 1e-3)
    ):
        raise ConfigError(
            f"The cell {name!r} has changed since {path} was saved. Give it as it was."
        )
    return dataclasses.replace(trial, params=params)


def _stored(choice: Any) -> str:
    """A function's stand-in is no valid name, so whatever needs it fails and says why."""
    return f"{label(choice)}, a function that was not saved" if callable(choice) else choice


def to_record(trial: Trial) -> Record:
    """All but the weights, as JSON."""
    record: Record = {"hyperparameters": {n: label(v) for n, v in trial.hyperparameters.items()}}
    record |= {name: getattr(trial, name) for name in _PLAIN}
    record |= {"val_metric": trial.val_metric} if trial.metric else {}
    for name in (*_CURVES, "val_metrics") if trial.metric else _CURVES:
        record[name] = [value if math.isfinite(value) else None for value in getattr(trial, name)]
    return record | {"spec": trial.family.to_json(trial.spec)}


def from_record(record: Record, family: Family, live: dict[str, Any], **fields: Any) -> Trial:
    """`live` has the hyperparameters of which the record has only a label."""
    fields |= {name: record[name] for name in _PLAIN}
    fields |= {"val_metric": record["val_metric"]} if fields["metric"] else {}
    for name in (*_CURVES, "val_metrics") if fields["metric"] else _CURVES:
        fields[name] = tuple(math.nan if value is None else value for value in record[name])
    fields |= {"hyperparameters": record["hyperparameters"] | live, "params": None, "outputs": None}
    return Trial(**fields, family=family, spec=family.from_json(record["spec"]))


def _per_step(name: str, values: ArrayLike | None, x: np.ndarray) -> np.ndarray | None:
    if values is not None and np.shape(values) != x.shape[:2]:
        raise DataError(f"{name} must have shape {x.shape[:2]}; got {np.shape(values)}.")
    return None if values is None else as_floats(name, values)


def as_trial(particle: Particle, spec: Spec, history: History | None, **context: Any) -> Trial:
    """`history` is None for a particle that could not be trained for want of memory."""
    status = "too_large" if history is None else history.status
    history = history or History()
    best = history.best_epoch

    def at_best(curve: list[float]) -> float | None:
        return curve[best - 1] if best and curve and math.isfinite(curve[best - 1]) else None

    return Trial(
        **context,
        hyperparameters=particle.hyperparameters,
        status=status,
        val_loss=at_best(history.val_losses),
        val_metric=at_best(history.val_metrics),
        train_loss=at_best(history.train_losses),
        epochs=len(history.val_losses),
        best_epoch=best or None,
        train_losses=tuple(history.train_losses),
        val_losses=tuple(history.val_losses),
        val_metrics=tuple(history.val_metrics),
        seconds=history.seconds,
        family=particle.family,
        spec=spec,
        params=particle.family.trim(history.params, spec) if best else None,
        outputs=None if context["metric"] else history.outputs,
        health=list(history.convergence.flags) if history.convergence else [],
        convergence=history.convergence,
        sensitivity=history.sensitivity,
    )


class Fold(NamedTuple):
    """Which of the training windows, and which of the validation windows, a fold takes."""

    train: range
    validation: range


def portions(folds: Sequence[Fold]) -> list[loop.Portion | None]:
    """The folds as the loop takes them, all of one shape. A lone fold has all the data."""
    if len(folds) < 2:
        return [None]
    most = max(len(fold.validation) for fold in folds)

    def portion(number: int, fold: Fold) -> loop.Portion:
        held_out = np.full(most, -1, np.int32)
        held_out[: len(fold.validation)] = fold.validation
        return loop.Portion._make(
            [*np.array([number, fold.train.start, len(fold.train)], np.int32), held_out]
        )

    return [portion(number, fold) for number, fold in enumerate(folds)]


def pool(trials: Sequence[Trial], folds: Sequence[Fold], validation: Sequences) -> Trial:
    """One trial from a particle's folds: their joint loss, and the last one's weights."""
    whole = dataclasses.replace(
        trials[-1],
        status=min((trial.status for trial in trials), key=_WORST_FIRST.index),
        seconds=sum(trial.seconds for trial in trials),
        health=[name for name in FLAGS if any(name in trial.health for trial in trials)],
        folds=tuple(trials),
    )
    val_losses = [trial.val_loss for trial in trials if trial.val_loss is not None]
    if len(val_losses) < len(trials):
        lacking = ("val_loss", "train_loss", "best_epoch", "params", "outputs")
        return dataclasses.replace(whole, **dict.fromkeys(lacking))  # type: ignore[arg-type]
    targets = [scored_steps(validation)[fold.validation].sum() for fold in folds]
    outputs = [
        trial.outputs[: len(fold.validation)]
        for trial, fold in zip(trials, folds, strict=True)
        if trial.outputs is not None
    ]
    return dataclasses.replace(
        whole,
        val_loss=float(np.average(val_losses, weights=targets)),
        outputs=np.concatenate(outputs) if outputs else None,
    )
