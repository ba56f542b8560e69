"""Several devices and several hosts, all on this machine's CPU and in float64."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from liquidjax import Run, market
from tests.compatibility.promises import leaders
from tests.compatibility.searches import FIXTURES, MARKETS
from tests.processes import COMMAND, Fork, finish
from tests.small import SMALL, flags, trials

ROOT = Path(__file__).parents[2]
CONFIG = SMALL | {"search.particles": 4, "train.epochs": 3}
ONE_BATCH = "--config.swarm.layout=single"  # JAX trains it. Without it, the CPU kernel does.
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
# Before the command: this host is killed as it starts on its second generation.
DYING = """
import os, signal
from liquidjax.swarm.training.trainer import Trainer
def run_once(*arguments, run=Trainer.run, **keywords):
    Trainer.run = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    return run(*arguments, **keywords)
Trainer.run = run_once
"""


@pytest.fixture(scope="module")
def start(bars, tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "bars.dbn"
    market.write_dbn(bars, data)
    with contextlib.ExitStack() as stack:

        def start(folder, *more, launch=Fork, **environment):
            arguments = ["tune", "--data", data, "--workdir", folder, *flags(CONFIG), *more]
            process = launch(COMMAND, *arguments, env=os.environ | ENVIRONMENT | environment)
            stack.callback(process.kill)
            return process

        yield start


def afresh(*arguments, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, "-c", *arguments], env=env, cwd=ROOT, text=True, **pipes
    )


def dying(code, *arguments, env):
    return Fork(DYING + code, *arguments, env=env)


def start_two(start, folder, *more, for_second=(), launch=(Fork, Fork)):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    first = start(folder, address, *more, "--hosts=2", "--host-id=0", launch=launch[0])
    unused, slurm = folder.with_name("not-shared"), {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
    return first, start(unused, address, *more, *for_second, launch=launch[1], **slurm)


@pytest.fixture(scope="module")
def alone(start, tmp_path_factory):
    """One host's search on the kernel, which a search on JAX must match too."""
    finish(start(folder := tmp_path_factory.mktemp("alone")))
    assert "pruned" in {trial["status"] for trial in trials(folder)}, "Halving is at work."
    assert len(Run(folder).summary["ensemble"]) > 1
    return folder


def assert_same_search(folder, expected):
    assert Run(folder).summary["ensemble"] == Run(expected).summary["ensemble"]
    for ours, theirs in zip(trials(folder), trials(expected), strict=True):
        assert ours["hyperparameters"] == pytest.approx(theirs["hyperparameters"], rel=1e-7)
        np.testing.assert_allclose(ours["curves"]["val_loss"], theirs["curves"]["val_loss"], 1e-9)
    forecasts = [
        np.loadtxt(path / "holdout.csv", delimiter=",", skiprows=1, usecols=1)
        for path in (folder, expected)
    ]
    np.testing.assert_allclose(*forecasts, atol=1e-7)


def test_two_devices_give_one_devices_trials(start, alone, tmp_path):
    two = f"--xla_force_host_platform_device_count=2 {os.getenv('XLA_FLAGS', '')}"
    _, log = finish(start(tmp_path, ONE_BATCH, XLA_FLAGS=two, JAX_LOG_COMPILES="1"))
    assert log.count("Finished XLA compilation of jit(epoch)") == 2, (
        "One half of the batch for each device."
    )
    assert_same_search(tmp_path, alone)


def test_two_hosts_give_one_hosts_trials_and_only_the_first_writes(start, alone, tmp_path):
    # Hosts that end well take leave of each other in an exit handler, which a fork would skip.
    hosts = start_two(start, tmp_path / "run", ONE_BATCH, launch=(afresh, afresh))
    outputs = [finish(host)[0] for host in hosts]
    assert "Skill and an edge" in outputs[0]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert_same_search(tmp_path / "run", alone)


@pytest.mark.parametrize(("victim", "way"), [(0, [ONE_BATCH]), (1, [])], ids=["jax", "native"])
def test_when_a_host_dies_the_other_says_so_and_one_host_resumes(
    start, alone, tmp_path, victim, way
):
    launch = [dying if host == victim else Fork for host in range(2)]
    hosts = start_two(start, tmp_path / "run", *way, launch=launch)
    finish(hosts[victim], status=-signal.SIGKILL)
    last_line = finish(hosts[1 - victim], status=2)[1].splitlines()[-1]
    assert last_line.startswith(f"error: Host {victim} ")
    assert "to resume" in last_line
    assert len(trials(tmp_path / "run")) == 4
    assert "Resuming" in finish(start(tmp_path / "run", *way))[1]
    assert_same_search(tmp_path / "run", alone)


def test_two_hosts_take_up_the_leaders_that_an_earlier_release_left(tmp_path):
    """Those are orbax checkpoints, which host 0 must read by itself."""
    folder = shutil.copytree(FIXTURES / "unfinished/market", tmp_path / "run")
    given = MARKETS["market"] | {"search.generations": 1}

    def start(folder, *more, launch, **environment):
        places = "--data", FIXTURES / "format-1/bars.dbn.zst", "--workdir", folder
        env = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
        return launch(COMMAND, "tune", *places, *flags(given), *more, env=env)

    for host in start_two(start, folder, launch=(afresh, afresh)):
        assert "trained again" not in finish(host)[1]
    assert set(Run(folder).summary["ensemble"]) == leaders(FIXTURES / "unfinished/market")


def test_hosts_with_different_settings_are_refused(start, tmp_path):
    for host in start_two(start, tmp_path / "run", for_second=["--config.seed=1"]):
        assert "other bars or settings" in finish(host, status=2)[1]
    assert not list(tmp_path.iterdir())


def test_a_port_that_is_taken_is_named(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"--coordinator=127.0.0.1:{taken.getsockname()[1]}"
        _, log = finish(start(tmp_path, address, "--hosts=2", "--host-id=0"), status=2)
    assert log.splitlines()[-1].endswith("Is the port free?")
