"""Trains many different networks at once, of any cell, on any arrays."""

from liquidjax.networks import Network
from liquidjax.swarm.adapting import adapt
from liquidjax.swarm.data.scaling import Scaling
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.diagnostics.influence import Sensitivity
from liquidjax.swarm.diagnostics.race import Race, rank_optimizers
from liquidjax.swarm.diagnostics.sweeps import sensitivity
from liquidjax.swarm.evaluation import evaluate
from liquidjax.swarm.folds import Fold
from liquidjax.swarm.forms import hyperparameters_of
from liquidjax.swarm.model import Model
from liquidjax.swarm.objective import Objective
from liquidjax.swarm.quantiles import Quantiles
from liquidjax.swarm.training import MonitorOptions
from liquidjax.swarm.training.fitting import fit
from liquidjax.swarm.trial import Trial, load
from liquidjax.swarm.tuning.defaults import default_space
from liquidjax.swarm.tuning.driver import Search, tune

__all__ = [
    "Fold",
    "Model",
    "MonitorOptions",
    "Network",
    "Objective",
    "Quantiles",
    "Race",
    "Scaling",
    "Search",
    "Sensitivity",
    "Sequences",
    "Trial",
    "adapt",
    "default_space",
    "evaluate",
    "fit",
    "hyperparameters_of",
    "load",
    "rank_optimizers",
    "sensitivity",
    "tune",
]
