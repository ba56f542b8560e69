"""Networks of any cell: their families, which say how each trains and scans, and trained ones."""

from liquidjax import cells
from liquidjax.networks.cfc import CfC
from liquidjax.networks.cfc_unpadded import Wired
from liquidjax.networks.family import Family, Spec, Steps
from liquidjax.networks.network import Network
from liquidjax.networks.recurrent import Recurrent
from liquidjax.networks.stack import Stack

# The families that a name alone stands for.
BUILT_IN: dict[str, Family] = {"cfc": CfC()}
BUILT_IN |= {name: Recurrent(cell) for name, cell in cells.BUILT_IN.items()}
