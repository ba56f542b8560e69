"""What is watched while members train, and who is told."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from liquidjax.errors import ConfigError, check_number, unknown_name
from liquidjax.optim import Logbook, Monitor, SensitivityTracker, catalog
from liquidjax.optim.monitoring.logbook import to_standard_error
from liquidjax.swarm.training import loop


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorOptions:
    """By default, only what the five flags need. The rest suits one network, not a search.

    Attributes:
        monitor: Its metrics are compiled into the step; with none, nothing is recorded.
        log_frequency: Steps from one summary line to the next. An epoch's lines come at its end.
        write: Takes each line, on the thread that trains the member.
        tensorboard: A folder for each step's metrics.
        sensitivity_every: Steps from one measurement of sensitivity to the next; None for none.
        sensitivity_of: The optimizer's dimensions to measure.
        sensitivity_options: `SensitivityTracker`'s other arguments.
    """

    monitor: Monitor = dataclasses.field(default=Monitor(metrics=("loss", "gradient_norm")))
    log_frequency: int | None = None
    write: Callable[[str], Any] = to_standard_error
    tensorboard: str | os.PathLike | None = None
    sensitivity_every: int | None = None
    sensitivity_of: Collection[str] = catalog.DIMENSIONS
    sensitivity_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, Monitor):
            raise ConfigError(f"monitor must be an optim.Monitor; got {self.monitor!r}.")
        for name in ("log_frequency", "sensitivity_every"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), whole=True, at_least=1)
        for name in self.sensitivity_of:
            if name not in catalog.DIMENSIONS:
                raise unknown_name("dimension of the optimizer", name, catalog.DIMENSIONS)

    def logbook(self, label: str) -> Logbook:
        """For one member. Its `label`, if any, starts its lines and names its curves' folder."""
        return Logbook(
            self.monitor,
            log_frequency=self.log_frequency,
            write=lambda line: self.write(f"{label} | {line}" if label else line),
            tensorboard=None if self.tensorboard is None else Path(self.tensorboard, label),
        )

    def tracker(self, member: loop.Member, optimizer: str) -> SensitivityTracker | None:
        names = [n for n in self.sensitivity_of if n not in catalog.entry(optimizer).ignores]
        if self.sensitivity_every is None or not names:
            return None
        values = {name: float(getattr(member, name)) for name in names}
        return SensitivityTracker(values, every=self.sensitivity_every, **self.sensitivity_options)


DEFAULT_MONITORING = MonitorOptions()
