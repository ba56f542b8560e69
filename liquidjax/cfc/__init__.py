"""The closed-form continuous-time (CfC) network, as pure functions."""

from liquidjax.cfc.cell import readout, unroll
from liquidjax.cfc.parameters import flatten, init, unflatten
from liquidjax.cfc.spec import Spec

__all__ = ["Spec", "flatten", "init", "readout", "unflatten", "unroll"]
