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

# The `liquidjax` command, but for the report's charts, which take as long as a small search.
COMMAND = """
import sys
from liquidjax.cli.main import main
from liquidjax.report import charts
charts.draw = lambda title, *_, **__: charts.Chart(title, "", False)
sys.exit(main())
"""

_IMPORTS = (
    *(__name__, "liquidjax.cli.commands", "liquidjax.workflows.tuning.searching"),
    *("orbax.checkpoint.v1", "lightgbm", "matplotlib.backends.backend_svg"),
)
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(list(_IMPORTS))


class Fork:
    """Runs `python -c code *arguments`, and is then used as a `subprocess.Popen` is."""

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
