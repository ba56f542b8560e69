"""A trained network's forecasts on the kernel, which has nothing to compile."""

import concurrent.futures
import ctypes
import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from liquidjax import machine
from liquidjax.kernel import library, structs
from liquidjax.kernel.network import FusedNetwork, flattened, is_implemented
from liquidjax.networks import Network, Steps
from liquidjax.networks.family import running_mean

State = Float[np.ndarray, "*n state"]
Scan = Callable[[State, Steps], tuple[Float[Any, "*n time outputs"], State]]

_TILE, _STRETCH = 8, 16
_BRIEF_WORK = 2**27  # So few multiply-adds are over before threads would pay, or a user would wait.


def scan_for(network: Network, dtype: np.dtype) -> Scan:
    """The network's `scan`, on the kernel if that can run it and is built already.

    Building the kernel takes longer than compiling one scan, so only training does that.
    """
    family, spec = network.family, network.spec
    if machine.has_accelerator() or not is_implemented(family) or spec.output_size is None:
        return network.scan
    fits = jax.tree.map(np.shape, network.params) == jax.tree.map(np.shape, family.shapes(spec))
    return _KernelScan(network, dtype) if fits and library.is_built(dtype) else network.scan


class _KernelScan:
    """It takes every step by the same arithmetic, whatever steps follow it."""

    def __init__(self, network: Network, dtype: np.dtype) -> None:
        self._spec, self._is_pooled = network.spec, network.family.is_pooled
        unpooled = dataclasses.replace(network.family, pooling="last")
        self._network = FusedNetwork(unpooled, network.spec, dtype)
        self._params = flattened(network.params, dtype)

    def __call__(
        self, state: State, steps: Steps
    ) -> tuple[Float[np.ndarray, "*n time outputs"], State]:
        own, pooled = np.split(state, [self._spec.state_size], axis=-1)
        own = np.array(own, self._params.dtype, order="C")
        outputs = self._run(own.reshape(-1, own.shape[-1]), steps)
        if self._is_pooled:
            visible = np.ones(outputs.shape[:-1], bool) if steps.mask is None else steps.mask
            outputs, pooled = running_mean(outputs.astype(float), np.asarray(visible), pooled)
        return outputs, np.concatenate([own, pooled], axis=-1, dtype=own.dtype)

    def _run(
        self, states: Float[np.ndarray, "n state"], steps: Steps
    ) -> Float[np.ndarray, "*n time outputs"]:
        """Changes `states` in place."""
        shape = np.shape(steps.x)[:-1]
        outputs = np.empty((*shape, self._spec.output_size or 0), states.dtype)
        visible = math.prod(shape) if steps.mask is None else np.count_nonzero(steps.mask)
        is_brief = visible * len(self._params) < _BRIEF_WORK
        threads = ctypes.c_int64(1 if is_brief else machine.cores())
        arguments = self._work(len(states), steps, threads), self._params, outputs, states
        if is_brief or not _can_be_interrupted():
            self._network.infer(*arguments)
            return outputs
        # This thread stays in Python, where Ctrl-C can reach it.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(self._network.infer, *arguments).result()
            finally:
                threads.value = 0
        return outputs

    def _work(self, count: int, steps: Steps, threads: ctypes.c_int64) -> structs.Work:
        dtype, (length, features) = self._params.dtype, np.shape(steps.x)[-2:]
        index = np.arange(count, dtype=np.int32)
        arrays = structs.Arrays(
            longest=length,
            has_step_targets=True,
            features=features,
            outputs=self._spec.output_size,
            x=np.ascontiguousarray(steps.x, dtype),
            dt=None if steps.dt is None else np.ascontiguousarray(steps.dt, dtype),
            mask=None if steps.mask is None else np.ascontiguousarray(steps.mask, bool),
            starts=index * length,
            unscored=np.full_like(index, length),
        )
        return structs.Work(
            arrays=arrays,
            index=index,
            count=count,
            tile=_TILE,
            stretch=_STRETCH,
            threads=ctypes.pointer(threads),
        )


def _can_be_interrupted() -> bool:
    """Ctrl-C reaches only the main thread. Once that has returned, no pool takes any work."""
    main = threading.main_thread()
    return threading.current_thread() is main and main.is_alive()
