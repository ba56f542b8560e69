"""Where the hosts of a search meet. Networks are imitated, and only loopback is ever bound."""

import errno
import os
import signal
import socket
from argparse import Namespace
from unittest import mock

import psutil
import pytest

from liquidjax.cli import cluster
from liquidjax.errors import ConfigError
from tests.processes import Fork, finish

NAMES = {
    "localhost": ["127.0.0.1"],
    "first": ["10.0.0.5"],
    "debian": ["127.0.1.1"],
    "both": ["127.0.1.1", "fd00::9", "10.0.0.5"],
    "gateway": ["10.9.9.9"],
}
JOINING = """
import argparse, os, signal, sys, time, psutil
from liquidjax.cli import cluster
cluster.join(argparse.Namespace(coordinator=sys.argv[1], hosts=1, host_id=0))
sockets = psutil.Process().net_connections()
print(*(s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


@pytest.fixture
def join(monkeypatch):
    """Joins from a machine with the addresses `own`, and gives what JAX connects to and binds."""

    def join(name, own=("10.0.0.5",), index=0):
        own = ["127.0.0.1", *own]

        def look_up(name, port, **_):
            if name.isalpha() and name not in NAMES:
                raise socket.gaierror("Name or service not known")
            return [(None, None, None, "", (ip, port)) for ip in NAMES.get(name, [name])]

        def listen(place, family):
            if place[0] not in own and not place[0].startswith("127."):
                raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
            return mock.Mock()

        interface = [Namespace(family=socket.AF_INET, address=ip) for ip in own if ":" not in ip]
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": interface})
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setattr(socket, "create_server", listen)
        monkeypatch.setattr(cluster, "ctypes", mock.Mock())
        monkeypatch.setattr(cluster, "jax", jax := mock.Mock())
        cluster.join(Namespace(coordinator=f"{name}:47000", hosts=2, host_id=index))
        call = jax.distributed.initialize.call_args
        return call.args[0], call.kwargs["coordinator_bind_address"]

    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    return join


@pytest.mark.parametrize(
    ("name", "own", "expected"),
    [
        ("10.0.0.5", ["192.0.2.1", "10.0.0.5"], "10.0.0.5"),
        ("first", ["192.0.2.1", "10.0.0.5"], "10.0.0.5"),
        ("[fd00::5]", ["fd00::5"], "[fd00::5]"),
        ("localhost", ["10.0.0.5"], "127.0.0.1"),
        ("127.0.0.2", ["10.0.0.5"], "127.0.0.2"),
        ("both", ["192.0.2.1", "10.0.0.5"], "10.0.0.5"),
        ("debian", ["10.0.0.5"], "10.0.0.5"),
        ("debian", [], "127.0.1.1"),
    ],
)
def test_host_0_listens_at_the_one_address_that_is_meant(join, name, own, expected):
    assert join(name, own) == (f"{expected}:47000",) * 2


@pytest.mark.parametrize(
    ("name", "expected"), [("gateway", "gateway"), ("unborn", "unborn"), ("debian", "10.0.0.5")]
)
def test_another_host_goes_by_the_name_unless_it_is_its_own_machines(join, name, expected):
    assert join(name, index=1)[0] == f"{expected}:47000"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("debian", "loopback.*10.0.0.5 or 192.0.2.1"),
        ("gateway", "10.9.9.9, which is not its own.*JAX_COORDINATOR_BIND_ADDRESS"),
        ("unborn", "cannot find the address of unborn"),
    ],
)
def test_host_0_refuses_to_guess(join, name, cause):
    with pytest.raises(ConfigError, match=cause):
        join(name, ["10.0.0.5", "192.0.2.1"])


def test_a_forwarded_address_is_settled_by_jaxs_own_variable(join, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "10.0.0.5:48000")
    assert join("gateway")[1] == "10.0.0.5:48000"
    assert join("gateway", index=1)[0] == "gateway:47000"


def test_a_real_host_has_one_port_open_and_still_heeds_sigterm():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    host = Fork(JOINING, address, env=os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": ""})
    assert finish(host, status=-signal.SIGTERM)[0].split() == ["127.0.0.1"]
