"""Trains many different networks at once, of any cell, on any arrays."""

from liquidjax.swarm.adapting import adapt
from liquidjax.swarm.diagnostics.race import rank_optimizers
from liquidjax.swarm.diagnostics.sweeps import sensitivity
from liquidjax.swarm.evaluation import evaluate
from liquidjax.swarm.fitting import fit
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.trial import Trial, load
from liquidjax.swarm.tuning import tune

__all__ = [
    "Sequences",
    "Trial",
    "adapt",
    "evaluate",
    "fit",
    "load",
    "rank_optimizers",
    "sensitivity",
    "tune",
]
