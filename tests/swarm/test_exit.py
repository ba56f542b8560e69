"""A script ends as it should, whatever its other threads are doing with the swarm."""

import os
import subprocess
import sys

SCRIPT = """
import atexit, threading
import numpy as np
from liquidjax import swarm

x = np.random.default_rng(0).normal(size=(256, 20, 3))
data = swarm.Sequences(x, x[..., :1])
[trial] = swarm.evaluate([{"cell": "gru", "hidden_size": 128}], data, data, epochs=1)

def serve():
    threading.main_thread().join()
    print("served", trial.predict(data).shape)

training = threading.Event()
particles = [{"hidden_size": 8 + i % 17} for i in range(400)]
def train():
    swarm.evaluate(particles, data, data, observe=lambda _: training.set())

threading.Thread(target=train, daemon=True).start()
training.wait()
threading.Thread(target=serve).start()
atexit.register(lambda: print("at exit", trial.predict(data).shape))
"""


def test_threads_may_forecast_and_train_while_a_script_ends():
    environment = os.environ | {"LIQUIDJAX_THREADS": "2"}
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == ["served (256, 20, 1)", "at exit (256, 20, 1)"], done.stderr
    assert done.returncode == 0
