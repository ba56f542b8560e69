"""`swarm.tune` on two hosts, both on this machine's CPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from liquidjax import swarm
from tests.swarm.common import DECAY, arrays, task

HOST = """
import json, sys, jax
address, index, workdir = sys.argv[1:]
jax.distributed.initialize(address, 2, int(index), cluster_detection_method="deactivate")
from liquidjax.swarm.training import programs
from tests.swarm.test_hosts import found
programs._cpu_options = dict  # To compile as quickly as the tests do.
print(json.dumps(found(workdir)))
"""


def found(workdir):
    space = {"cell": DECAY, "speed": (0.1, 3), "learning_rate": (1e-3, 3e-2)}
    space |= {"hidden_size": 8, "batch_size": 16}
    result = swarm.tune(space, *task(), workdir, particles=2, generations=2, epochs=3)
    return [*result.table.val_loss, *result.best.predict(arrays(2)[0][:1]).ravel().tolist()]


def test_both_hosts_get_one_hosts_result_and_only_the_first_writes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, address, str(i), tmp_path / f"host-{i}"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(2)
    ]
    try:
        said = [host.communicate(timeout=600)[0].splitlines()[-1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["host-0"]
    alone = found(None)
    for result in (*map(json.loads, said), found(tmp_path / "host-0")):
        np.testing.assert_allclose(result, alone, rtol=1e-3, atol=1e-5)
