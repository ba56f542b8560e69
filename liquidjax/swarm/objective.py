"""A judge of trials, for a search that is to go by something other than its loss or metric."""

import abc
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from liquidjax.hyperparameters import Catalogue
from liquidjax.store.records import TrialRecord
from liquidjax.swarm.trial import Trial


class Objective(abc.ABC):
    """Judges each trial by its outputs on the validation sequences, as a backtest would.

    Attributes:
        name: What its figure is called.
        hyperparameters: Those that it reads itself. They are searched, but no network has them.
    """

    name: str
    hyperparameters: Catalogue = MappingProxyType({})

    @abc.abstractmethod
    def judge(self, trial: Trial, point: Mapping[str, Any]) -> Mapping[str, Any]:
        """Scores one trial.

        Args:
            trial: Its `outputs` are those of each fold's validation sequences in turn, or None if
                it failed.
            point: The values that were searched.

        Returns:
            JSON for the trial's record, with its `objective`: lower is better; None or NaN fails.
        """

    def members(self, leaders: Sequence[TrialRecord]) -> Sequence[TrialRecord]:
        """Returns those of the `leaders`, the best trials in order, that the model averages."""
        return leaders
