"""What a command does about its cache, its limits and Ctrl-C."""

import errno
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from liquidjax import limits
from liquidjax.cli import commands
from liquidjax.cli.main import main


def python(script, **environment):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment
    )


def test_a_damaged_entry_of_the_cache_is_replaced(tmp_path):
    script = """
import os, pathlib
from liquidjax.cli import process
with process.as_a_command():
    import jax
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    for turn in range(3):
        assert int(jax.jit(lambda x: x + 1)(1)) == 2
        print(events.count("/jax/compilation_cache/cache_hits"))
        jax.clear_caches()
        if turn == 0:
            (entry,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*-cache")
            entry.write_bytes(entry.read_bytes()[:50])
"""
    done = python(script, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    assert done.stdout.split() == ["0", "0", "1"], done.stderr
    assert "warning" not in done.stderr


def test_xla_is_given_no_cache_of_its_own_to_fail_on():
    script = """
from liquidjax.cli import process
with process.as_a_command():
    from jax.extend.backend import get_compile_options
    options = get_compile_options(1, 1).executable_build_options.debug_options
    print(repr(options.xla_gpu_per_fusion_autotune_cache_dir))
"""
    done = python(script, JAX_COMPILATION_CACHE_DIR=os.devnull)
    assert done.stdout.strip() == "''", done.stderr


def raising(error):
    def command(flags):
        raise error

    return command


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (lambda flags: np.ones(2**57), "Out of memory"),
        (raising(jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 bytes")), "Out of memory"),
        (raising(ImportError("x.so: failed to map segment from shared object")), "Out of memory"),
        (raising(OSError(errno.EFBIG, "File too large")), "File too large"),
    ],
)
def test_a_limit_ends_in_one_line(monkeypatch, capsys, command, cause):
    monkeypatch.setitem(commands.COMMANDS, "inspect", command)
    assert main(["inspect", "bars.csv"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_bug_is_not_passed_off_as_a_limit(monkeypatch):
    monkeypatch.setitem(commands.COMMANDS, "inspect", raising(RuntimeError("a bug")))
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(RuntimeError, match="a bug"):
        main(["inspect", "bars.csv"])
    assert signal.getsignal(signal.SIGINT) is handler


INTERRUPTED_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise {error}
sys.meta_path.insert(0, Finder())
sys.argv[1:] = ["inspect", "bars.csv"]
runpy.run_module("liquidjax", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("module", "error"),
    [
        ("liquidjax.errors", ""),
        ("liquidjax.cli.parser", ""),
        ("numpy", "ImportError"),
        ("numpy.exceptions", ""),  # NumPy's extension module imports it as it loads.
    ],
)
def test_ctrl_c_during_start_up_is_no_error(module, error):
    done = python(INTERRUPTED_IMPORT.format(module=module, error=error))
    assert done.returncode == 130, done.stderr
    assert done.stderr.strip().startswith("Interrupted.")


@pytest.mark.parametrize(
    ("command", "given", "expected"),
    [
        ("predict run --data bars.csv --out out.csv", {}, "false"),
        ("backtest run --data bars.csv", {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ("tune --workdir run", {}, None),
    ],
)
def test_only_training_reserves_a_gpus_memory(monkeypatch, command, given, expected):
    monkeypatch.setattr(os, "environ", environment := {"HOME": os.devnull} | given)
    monkeypatch.delitem(sys.modules, "jax")
    monkeypatch.setitem(commands.COMMANDS, command.split()[0], lambda flags: "")
    assert main(command.split()) == 0
    assert environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected


@pytest.mark.parametrize(("given", "xla"), [({}, "3"), ({"PJRT_NPROC": "5"}, "5")])
def test_a_command_holds_other_libraries_to_its_threads(monkeypatch, given, xla):
    environment = {"HOME": os.devnull, "LIQUIDJAX_THREADS": "3"} | given
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(limits, "visible_cores", lambda: 64)
    monkeypatch.setattr(limits, "_cpu_quotas", list)
    monkeypatch.setitem(commands.COMMANDS, "inspect", lambda flags: "")
    assert main(["inspect", "bars.csv"]) == 0
    assert (environment["PJRT_NPROC"], environment["OMP_NUM_THREADS"]) == (xla, "3")


def test_a_bad_number_of_threads_ends_in_one_line(monkeypatch, capsys):
    monkeypatch.setenv("LIQUIDJAX_THREADS", "many")
    assert main(["inspect", "bars.csv"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "LIQUIDJAX_THREADS must be a whole number" in line


# Its one epoch is a program that never ends, so the process does only if it leaves that behind.
ENDLESS_EPOCH = """
import atexit, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
log = open(sys.argv[1], "w")
atexit.register(log.write, "handlers ran")
import jax, numpy as np
from liquidjax import swarm
from liquidjax.cli import commands, main
from liquidjax.swarm.training import group

def train(*_):
    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > -1, abs, x)).lower(1.0).compile()
    os.kill(os.getpid(), signal.SIGINT)
    endless(1.0).block_until_ready()

def search(*_):
    data = swarm.Sequences(np.ones((4, 2, 1)), np.ones(4))
    swarm.evaluate([{}], data, data, backend="jax", scale=False)

group.GroupRun.__init__ = lambda self, *_: None
group.GroupRun.train = train
commands.COMMANDS["inspect"] = search
sys.exit(main.main(["inspect", "bars.csv"])) if sys.argv[2] == "command" else search()
"""


@pytest.mark.parametrize(
    ("caller", "status", "words"),
    [("command", 130, "Interrupted."), ("script", -signal.SIGINT, "KeyboardInterrupt")],
)
def test_ctrl_c_does_not_wait_for_xla(tmp_path, caller, status, words):
    command = [sys.executable, "-c", ENDLESS_EPOCH, tmp_path / "log", caller]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert done.stderr.splitlines()[-1].startswith(words)
    assert caller == "command" or (tmp_path / "log").read_text() == "handlers ran"
