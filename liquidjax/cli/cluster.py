"""Joins this process to the other hosts of a search."""

import ctypes
import os
import signal
import socket
import sys
from argparse import Namespace

import jax

from liquidjax.errors import ConfigError, RunError, check_number
from liquidjax.swarm.training.hosts import RESUME

_LAUNCHERS = {
    "hosts": ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"),
    "host_id": ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK"),
}


def join(flags: Namespace) -> None:
    """Waits for every host, if `--coordinator` names one. It must come before JAX's first use."""
    if flags.coordinator is None:
        if flags.hosts is not None or flags.host_id is not None:
            raise ConfigError("--hosts and --host-id need --coordinator HOST:PORT.")
        return
    name, _, port = flags.coordinator.rpartition(":")
    if not (name and port.isdigit() and 0 < int(port) < 2**16):
        raise ConfigError(f"--coordinator must be host 0's HOST:PORT; got {flags.coordinator!r}.")
    count, index = (_setting(flags, key) for key in _LAUNCHERS)
    check_number("--hosts", count, whole=True, at_least=1)
    check_number("--host-id", index, whole=True, at_least=0, below=count)

    is_local = name in ("localhost", "[::1]") or name.startswith("127.")
    jax.config.update("jax_cpu_collectives_implementation", None)  # Unused, and it opens a port.
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    if os.name == "posix":
        ctypes.CDLL(None).signal(signal.SIGABRT, _explain_abort)
    if index == 0:
        _check_port(name.strip("[]") if is_local else "", int(port))
    print(f"Host {index} of {count}: waiting for the others.", file=sys.stderr, flush=True)
    # The wait is in C++, where Python's handler for Ctrl-C would never run.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        jax.distributed.initialize(
            flags.coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=flags.coordinator if is_local else None,
        )
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"The hosts could not meet at {flags.coordinator}: {cause}") from error
    finally:
        signal.signal(signal.SIGINT, handler)


def _check_port(address: str, port: int) -> None:
    """JAX crashes if it cannot listen."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        socket.create_server((address, port), family=family).close()
    except OSError as error:
        raise RunError(f"Cannot listen on port {port}: {error}. Is the port free?") from error


def _setting(flags: Namespace, key: str) -> int:
    given = [getattr(flags, key), *map(os.environ.get, _LAUNCHERS[key])]
    if (value := next((value for value in given if value is not None), None)) is None:
        raise ConfigError("Outside SLURM and Open MPI, --coordinator needs --hosts and --host-id.")
    return int(value)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _explain_abort(_: int) -> None:
    """JAX aborts when it loses the coordinator, before a handler from `signal` could run."""
    os.write(2, f"error: Host 0 died, or a host could not be reached. {RESUME}\n".encode())
    os._exit(2)
