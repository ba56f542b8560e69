"""How the tests compile. Most of their programs run once, so optimizing would not pay."""

import contextlib
import functools
import os
from unittest import mock

import jax

from liquidjax.networks import network
from liquidjax.store.atomic import cache_folder
from liquidjax.swarm.training import programs

_QUICKLY = ["--xla_cpu_parallel_codegen_split_count=1"]
_FULLY = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": False}
if jax.__version_info__ < (0, 11):  # XLA stops at a flag that it does not know.
    _QUICKLY.append("--xla_cpu_use_fusion_emitters=false")
    _FULLY["xla_cpu_use_fusion_emitters"] = True

# Optimized programs round in their own way, so they are remembered apart.
_OPTIMIZED = {
    "_cpu_options": programs._cpu_options,
    "_lower": functools.cache(programs._lower.__wrapped__),
    "_lower_start": functools.cache(programs._lower_start.__wrapped__),
}

_EVENTS = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: _EVENTS.append(name))


def optimized():
    """A context for training on JAX for long enough to repay optimizing the loop."""
    return mock.patch.multiple(programs, **_OPTIMIZED)


@contextlib.contextmanager
def compilations():
    """Gives a list that, after the block, has each time that JAX traced or compiled within it."""
    first, found = len(_EVENTS), []
    yield found
    found += [name for name in _EVENTS[first:] if name.startswith("/jax/core/compile/")]


def share_programs():
    jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)


def skip_optimizing():
    """In this process and those that it starts. It must come before JAX's first use."""
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    flags = dict.fromkeys(_QUICKLY + os.getenv("XLA_FLAGS", "").split())
    os.environ["XLA_FLAGS"] = " ".join(flags)
    os.environ["PJRT_NPROC"] = "1"  # Each worker has a core, and XLA's threads would wait for more.
    programs._cpu_options = dict  # Or the training loop sets a level of its own.
    # A few programs make all the forecasts, over millions of bars.
    network._scan = jax.jit(
        network._scan.__wrapped__, static_argnums=(0, 1), compiler_options=_FULLY
    )
