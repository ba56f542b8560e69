"""Trains many differently sized CfCs at once, on any arrays."""

from liquidjax.swarm.evaluation import Trial, evaluate
from liquidjax.swarm.sequences import Sequences

__all__ = ["Sequences", "Trial", "evaluate"]
