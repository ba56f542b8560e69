"""The families of models that the swarm can train."""

from liquidjax import cells
from liquidjax.swarm.models.base import Family, PaddedNetwork, Spec
from liquidjax.swarm.models.cfc import CfC
from liquidjax.swarm.models.cfc_unpadded import Wired
from liquidjax.swarm.models.recurrent import Recurrent
from liquidjax.swarm.models.stack import Stack

# The families that a name alone stands for.
BUILT_IN: dict[str, Family] = {"cfc": CfC()}
BUILT_IN |= {name: Recurrent(cell) for name, cell in cells.BUILT_IN.items()}
