"""Trains many differently sized CfCs at once, on any arrays."""

from liquidjax.swarm.diagnostics.race import rank_optimizers
from liquidjax.swarm.diagnostics.sweeps import sensitivity
from liquidjax.swarm.evaluation import evaluate
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.trial import Trial
from liquidjax.swarm.tuning import tune

__all__ = ["Sequences", "Trial", "evaluate", "rank_optimizers", "sensitivity", "tune"]
