"""Optimizers as optax transformations, and the training monitor."""

from liquidjax.optim.flags import Thresholds
from liquidjax.optim.logbook import Logbook
from liquidjax.optim.monitor import Monitor
from liquidjax.optim.optimizers import bge_adam, hn_adam
from liquidjax.optim.tracker import SensitivityTracker

__all__ = ["Logbook", "Monitor", "SensitivityTracker", "Thresholds", "bge_adam", "hn_adam"]
