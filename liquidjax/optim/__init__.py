"""Optimizers as optax transformations, and the training monitor."""

from liquidjax.optim.monitoring.flags import Thresholds
from liquidjax.optim.monitoring.logbook import Logbook
from liquidjax.optim.monitoring.monitor import Monitor
from liquidjax.optim.monitoring.tracker import SensitivityTracker
from liquidjax.optim.optimizers import bge_adam, hn_adam

__all__ = ["Logbook", "Monitor", "SensitivityTracker", "Thresholds", "bge_adam", "hn_adam"]
