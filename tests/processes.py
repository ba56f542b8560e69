"""Processes that start at once, as forks of one that has done the imports and nothing else.

A fork skips Python's start and its exit handlers, so a test of either needs `subprocess`.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import jax

from tests import compiling

# The `liquidjax` command, with a user's training loop, no charts, and less patience for a host.
COMMAND = """
import sys
from liquidjax.cli import main, process
with process.as_a_command():
    from liquidjax.report import drawing
    from liquidjax import hosts
    from tests import compiling, small
drawing.draw = small.blank_chart
hosts.SILENCE_SECONDS = 5
with compiling.optimized():
    sys.exit(main.main())
"""

_IMPORTS = (
    *(__name__, "liquidjax.cli.commands", "liquidjax.forecast.tuning.searching"),
    *("orbax.checkpoint", "lightgbm", "matplotlib.backends.backend_svg"),
)
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(list(_IMPORTS))


class Fork:
    """Runs `python -c code *arguments`, and is then used as a `subprocess.Popen` is.

    Its JAX is on the CPU, and of JAX's settings in `env` it heeds only switches, as "1" or "0".
    """

    def __init__(self, code, *arguments, env=os.environ):
        self._outputs = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        paths = [output.name for output in self._outputs]
        task = code, arguments, dict(env), paths
        self._process = _FORKS.Process(target=_run, args=task, daemon=True)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=300):
        self._process.join(timeout)
        assert self.returncode is not None, f"The process still runs after {timeout} s."
        return [Path(output.name).read_text() for output in self._outputs]


def finish(process, status=0):
    """Waits for a fork or a subprocess to end with `status`, and returns its two outputs."""
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return out, err


def _run(code, arguments, environment, paths):
    gc.freeze()  # Or its first collection copies every page that it shares.
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    for name, value in jax.config.values.items():  # JAX read these when it was imported.
        if (text := environment.get(name.upper())) and isinstance(value, bool):
            jax.config.update(name, text == "1")
    jax.config.update("jax_platforms", "cpu")
    compiling.share_programs()
    if jax.config.read("jax_disable_most_optimizations"):
        compiling.skip_optimizing()
    sys.argv = ["-c", *map(str, arguments)]
    exec(code, {"__name__": "__main__"})
