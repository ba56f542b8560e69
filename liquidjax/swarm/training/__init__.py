"""Trains groups of any model as vmapped batches, on every core, device and host."""

from liquidjax.swarm.training.history import Budget, History
from liquidjax.swarm.training.monitoring import MonitorOptions
from liquidjax.swarm.training.plan import Plan
from liquidjax.swarm.training.programs import Job
from liquidjax.swarm.training.trainer import Observer, Progress, Trainer
