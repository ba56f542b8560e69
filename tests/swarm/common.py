"""One small task. All that trains on it has the same shapes, so tests share its programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from liquidjax import cells, machine, swarm
from liquidjax.networks.cfc import CfC
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import programs


@functools.cache
def quick_options():
    """For a program that runs a few times: optimizing it would take far longer than running it."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    return programs.known_options(options)


def quick_jit(function, **keywords):
    return jax.jit(function, compiler_options=quick_options(), **keywords)


needs_kernel = pytest.mark.skipif(
    machine.has_accelerator(), reason="the kernel trains only under JAX_PLATFORMS=cpu"
)
on_both_backends = pytest.mark.parametrize(
    "backend", [pytest.param("native", marks=needs_kernel), "jax"]
)

NETWORK = {"hidden_size": 16, "backbone_depth": 1, "batch_size": 16, "dropout": 0.0}


def _init(key, input_size, hidden_size):
    drive, loop = jax.random.split(key)
    return {
        "input": jax.random.normal(drive, (input_size, hidden_size)),
        "loop": (jax.random.normal(loop, (hidden_size, hidden_size)) / hidden_size,),
        "bias": jnp.zeros(hidden_size),
    }


def _step(params, state, x, dt, speed):
    goal = jnp.tanh(x @ params["input"] + state @ params["loop"][0] + params["bias"])
    return goal + (state - goal) * jnp.exp(-speed * dt)


DECAY = cells.Cell("decay", _init, _step, hyperparameters={"speed": 1.0})


def particle_of(**values):
    return Particle.parse(values, CfC())


def arrays(seed):
    x = np.random.default_rng(seed).normal(size=(64, 8, 2))
    return x, np.tanh(x[..., :1] + 0.5 * x[..., 1:])


def task(target=lambda y: y):
    """Training and validation sequences, with `target` applied to their targets."""
    return [swarm.Sequences(x, target(y)) for x, y in map(arrays, (0, 1))]
