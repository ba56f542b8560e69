"""The families of models that the swarm can train."""

from liquidjax.swarm.models.base import Family, PaddedNetwork, Spec
from liquidjax.swarm.models.cfc import CfC

__all__ = ["CfC", "Family", "PaddedNetwork", "Spec"]
