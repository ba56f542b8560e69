"""`swarm.tune` on two hosts, both on this machine's CPU."""

import json
import socket

import numpy as np

from liquidjax import swarm
from tests.processes import Fork, finish
from tests.swarm.common import DECAY, arrays, task

HOST = """
import json, sys, jax
address, index, workdir = sys.argv[1:]
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from tests.swarm.test_hosts import found
print(json.dumps(found(workdir)))
jax.distributed.shutdown()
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
    hosts = [Fork(HOST, address, i, tmp_path / f"host-{i}") for i in range(2)]
    try:
        said = [finish(host)[0].splitlines()[-1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["host-0"]
    alone = found(None)
    for result in (*map(json.loads, said), found(tmp_path / "host-0")):
        np.testing.assert_allclose(result, alone, rtol=1e-3, atol=1e-5)
