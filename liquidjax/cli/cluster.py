"""Joins this process to the other hosts of a search."""

import ctypes
import errno
import ipaddress
import os
import signal
import socket
import sys
from argparse import Namespace

import jax
import psutil

from liquidjax.errors import ConfigError, RunError, check_number
from liquidjax.hosts import RESUME

_LAUNCHERS = {
    "hosts": ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"),
    "host_id": ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK"),
}
_BIND = "JAX_COORDINATOR_BIND_ADDRESS"


def join(flags: Namespace) -> None:
    """Waits for every host, if `--coordinator` names one. It must come before JAX's first use."""
    if flags.coordinator is None:
        if flags.hosts is not None or flags.host_id is not None:
            raise ConfigError("--hosts and --host-id need --coordinator HOST:PORT.")
        return
    coordinator = _host_and_port("--coordinator", flags.coordinator)
    count, index = (_setting(flags, key) for key in _LAUNCHERS)
    check_number("--hosts", count, whole=True, at_least=1)
    check_number("--host-id", index, whole=True, at_least=0, below=count)

    if index == 0 and os.environ.get(_BIND):
        coordinator = _host_and_port(_BIND, os.environ[_BIND])
    meeting = _meeting_place(*coordinator, listens=index == 0)
    jax.config.update("jax_cpu_collectives_implementation", None)  # Unused, and it opens a port.
    if os.name == "posix":
        ctypes.CDLL(None).signal(signal.SIGABRT, _explain_abort)
    print(f"Host {index} of {count}: waiting for the others.", file=sys.stderr, flush=True)
    # The wait is in C++, where Python's handler for Ctrl-C would never run.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            meeting,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=meeting,
        )
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"The hosts could not meet at {meeting}: {cause}") from error
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
        signal.signal(signal.SIGTERM, on_terminate)  # JAX's preemption service would swallow it.


def _host_and_port(setting: str, text: str) -> tuple[str, int]:
    name, _, port = text.rpartition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 2**16):
        raise ConfigError(f"{setting} must be host 0's HOST:PORT; got {text!r}.")
    return name, int(port)


def _meeting_place(name: str, port: int, listens: bool) -> str:
    """Where this host finds the coordinator. Host 0 `listens` there, and nowhere else."""
    try:
        found = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        if listens:
            raise ConfigError(f"Host 0 cannot find the address of {name}: {error}.") from error
        return f"{name}:{port}"  # Some clusters name a host only once it is up, and JAX waits.
    addresses = [str(entry[4][0]) for entry in found]
    reachable = [address for address in addresses if not _is_loopback(address)]
    wants_loopback = name.startswith(("localhost", "127.", "["))
    # Debian gives a machine's own name the address 127.0.1.1, which no other host can reach.
    if not (reachable or wants_loopback) and (reachable := _own_addresses()):
        if len(reachable) > 1:
            raise ConfigError(
                f"Here {name} is a loopback address, which other hosts cannot reach. Give"
                f" --coordinator the one that they can: {' or '.join(reachable)}."
            )
        [name] = reachable
    return _first_free(reachable or addresses, port) if listens else f"{name}:{port}"


def _first_free(addresses: list[str], port: int) -> str:
    """The first of them that is this machine's. JAX crashes if it cannot listen."""
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            socket.create_server((address, port), family=family).close()
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
            raise RunError(f"Cannot listen on port {port}: {error}. Is the port free?") from error
        return f"[{address}]:{port}" if family == socket.AF_INET6 else f"{address}:{port}"
    raise ConfigError(
        f"Host 0 cannot listen at {addresses[0]}, which is not its own address. If that is"
        f" forwarded to it, set {_BIND} to the HOST:PORT at which to listen."
    )


def _own_addresses() -> list[str]:
    """This machine's IPv4 addresses, but for loopback."""
    entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    addresses = [entry.address for entry in entries if entry.family == socket.AF_INET]
    return [address for address in addresses if not _is_loopback(address)]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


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
