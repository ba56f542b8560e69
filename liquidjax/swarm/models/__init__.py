"""The families of models that the swarm can train."""

from liquidjax.swarm.models.base import Family, PaddedNetwork, Spec
from liquidjax.swarm.models.cfc import CfC
from liquidjax.swarm.models.cfc_unpadded import Wired
from liquidjax.swarm.models.recurrent import Recurrent
from liquidjax.swarm.models.stack import Stack

__all__ = ["CfC", "Family", "PaddedNetwork", "Recurrent", "Spec", "Stack", "Wired"]
