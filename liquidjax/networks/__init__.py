"""The families of models that the swarm can train."""

from liquidjax import cells
from liquidjax.networks.family import Family, PaddedNetwork, Spec
from liquidjax.networks.cfc import CfC
from liquidjax.networks.cfc_unpadded import Wired
from liquidjax.networks.recurrent import Recurrent
from liquidjax.networks.stack import Stack

# The families that a name alone stands for.
BUILT_IN: dict[str, Family] = {"cfc": CfC()}
BUILT_IN |= {name: Recurrent(cell) for name, cell in cells.BUILT_IN.items()}
