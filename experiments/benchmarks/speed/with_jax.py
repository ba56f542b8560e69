"""The contenders that run on JAX, and the machine's peak."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from liquidjax import cfc, machine, swarm
from liquidjax.networks.cfc import CfC
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.forms import Parser
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training.plan import Plan
from speed.workloads import FEATURES, QUARTERS, Data, Workload, peak_megabytes


def measure_machine() -> dict[str, Any]:
    size = 8192 if machine.has_accelerator() else 2048
    matrix = jax.random.normal(jax.random.key(0), (size, size))
    seconds = []
    for _ in range(12):
        began = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return {
        "device": jax.devices()[0].device_kind,
        "accelerator": machine.has_accelerator(),
        "cores": machine.cores(),
        "jax": jax.__version__,
        "peak_gflops": 2 * size**3 / min(seconds) / 1e9,
    }


def liquidjax(workload: Workload, contender: str) -> dict[str, Any]:
    """`contender` is "native" or "cached" for the CPU kernel, and otherwise a layout for JAX."""
    way, particles = _keywords(contender), workload.particles()
    train, validation = (swarm.Sequences(*data) for data in workload.data())
    compiled = _record_compiling()
    figures = workload.time(_training(workload, contender, train, validation))
    planner = Swarm(train, validation, Plan.for_this_machine(**way)).planner(
        list(map(Parser(FEATURES, "gated").particle, particles))
    )
    return figures | {
        "programs": sum("epoch" in name for name in compiled),
        "padding": planner.padding_factor(planner.groups()),
        "megabytes": _peak_megabytes(),
    }


def quarters(workload: Workload, contender: str) -> dict[str, float]:
    """The best seconds for whole sequences, and for each way of hiding most of their steps."""
    whole = workload.data()
    ways = {way: [workload.quarter_of(data, way) for data in whole] for way in QUARTERS}
    seconds = {}
    for way, parts in {"whole": whole, **ways}.items():
        train_all = _training(workload, contender, *(swarm.Sequences(*part) for part in parts))
        seconds[way] = workload.time(train_all)["seconds"]
    return seconds


def _keywords(contender: str) -> dict[str, Any]:
    is_native = contender in ("native", "cached")
    return {"backend": "native"} if is_native else {"backend": "jax", "layout": contender}


def _training(
    workload: Workload, contender: str, train: swarm.Sequences, validation: swarm.Sequences
) -> Callable[[], list[Any]]:
    """A call that trains the particles, and gives their validation losses."""
    particles = workload.particles()
    settings = {"mode": "gated", "epochs": workload.epochs, "scale": False}  # As in PyTorch.
    settings |= _keywords(contender)
    return lambda: [t.val_loss for t in swarm.evaluate(particles, train, validation, **settings)]


def plain(workload: Workload) -> dict[str, Any]:
    """Each network in turn, at its true size, with a jitted step."""
    particles, (train, validation) = workload.particles(), jax.device_put(workload.data())
    compiled = _record_compiling()

    def train_one(particle: dict[str, Any]) -> float:
        settings = Particle.parse(particle, CfC("gated"))
        spec, size = settings.spec(FEATURES, 1), settings["batch_size"]
        params, state = _plain_start(spec, settings)
        for epoch in range(workload.epochs):
            order = np.random.default_rng(epoch).permutation(workload.sequences)
            # Leaving out the last part batch saves compiling a second shape, in this loop's favour.
            for step, batch in enumerate(order[: len(order) // size * size].reshape(-1, size)):
                params, state = _plain_step(spec, settings, params, state, train, batch, step)
            loss = float(_plain_loss(spec, params, validation, None))
        return loss

    figures = workload.time(lambda: [train_one(particle) for particle in particles])
    programs = sum("_plain_step" in name for name in compiled)
    return figures | {"programs": programs, "padding": 1.0, "megabytes": _peak_megabytes()}


def _optimizer(particle: Particle) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(particle["gradient_clip"])
    return optax.chain(clip, optax.adamw(particle["learning_rate"]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plain_start(spec: cfc.Spec, particle: Particle) -> tuple[Any, Any]:
    params = cfc.init(jax.random.key(0), spec)
    return params, _optimizer(particle).init(params)


@functools.partial(jax.jit, static_argnums=0)
def _plain_loss(spec: cfc.Spec, params: Any, data: Data, keys: jax.Array | None) -> jax.Array:
    hidden, _ = jax.vmap(lambda x, dt, key: cfc.unroll(spec, params, x, dt, key=key))(
        data.x, data.dt, keys
    )
    return jnp.mean((cfc.readout(spec, params, hidden) - data.y) ** 2)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plain_step(
    spec: cfc.Spec, particle: Particle, params: Any, state: Any, data: Data, batch: Any, step: int
) -> tuple[Any, Any]:
    keys = jax.random.split(jax.random.key(step), len(batch))
    gradient = jax.grad(_plain_loss, 1)(spec, params, jax.tree.map(lambda a: a[batch], data), keys)
    updates, state = _optimizer(particle).update(gradient, state, params)
    return optax.apply_updates(params, updates), state


def _record_compiling() -> list[str]:
    """A list that gains the name of each function compiled from now on."""
    names: list[str] = []

    def listen(event: str, _: float, fun_name: str = "", **__: Any) -> None:
        if "backend_compile" in event:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return names


def _peak_megabytes() -> float:
    stats = jax.devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] / 1e6 if stats else peak_megabytes()
