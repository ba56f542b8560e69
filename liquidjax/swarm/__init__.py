"""Trains many differently sized CfCs at once, on any arrays."""

from liquidjax.swarm.evaluation import evaluate
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.trial import Trial

__all__ = ["Sequences", "Trial", "evaluate"]
