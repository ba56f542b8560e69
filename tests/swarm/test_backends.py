"""Which backend trains, and how the kernel is built and kept."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import liquidjax
from liquidjax import machine, swarm
from liquidjax.errors import ConfigError
from liquidjax.forecast.settings import Settings
from liquidjax.kernel import library
from tests.compatibility.searches import FIXTURES, tune_arrays, tune_market
from tests.processes import Fork, finish
from tests.small import SMALL, trials
from tests.swarm.common import NETWORK, needs_kernel, task

pytestmark = pytest.mark.usefixtures("blank_charts", "remembered_trees")

LOAD = (
    "import numpy, liquidjax.kernel.library as k;"
    " print(k.load(numpy.dtype('float32')).vector_bytes())"
)

# It logs each call. Its first build is real, and later ones are copies of that.
COMPILER = """#!/bin/sh
cd "$(dirname "$0")"
echo "$@" >> log
case "$*" in *-shared*) ;; *) exec c++ "$@" ;; esac
for output; do :; done
if [ -e built ]; then cp built "$output"; else c++ "$@" -O0 && cp "$output" built; fi
"""


def search(folder, generations, **settings):
    space = NETWORK | {"learning_rate": (1e-3, 1e-1)}
    return swarm.tune(
        space, *task(), folder, particles=2, generations=generations, epochs=2, **settings
    )


@needs_kernel
@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "is missing"), ("false", "cannot build")]
)
def test_without_a_compiler_auto_says_so_once_and_native_is_an_error(
    monkeypatch, tmp_path, compiler, cause
):
    search(tmp_path / "begun", 1)
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(liquidjax.LiquidJaxWarning, match=f"{cause}.*JAX trains instead") as said:
        found = search(tmp_path / "new", 2)
    assert len(said) == 1
    assert "\n" not in str(said[0].message)
    assert found.best.val_losses == search(None, 2, backend="jax").best.val_losses
    with pytest.raises(ConfigError, match=cause):
        swarm.evaluate([NETWORK], *task(), backend="native")
    with pytest.warns(liquidjax.LiquidJaxWarning, match="JAX trains instead"):
        assert len(search(tmp_path / "begun", 2).trials) == 4


@needs_kernel
def test_a_finished_search_opens_where_the_kernel_cannot_run(run, bars, tmp_path, monkeypatch):
    best = search(tmp_path / "arrays", 1).best
    folder = shutil.copytree(run.path, tmp_path / "run")
    monkeypatch.setattr(machine, "has_accelerator", lambda: True)
    assert search(tmp_path / "arrays", 1).best.val_losses == best.val_losses
    assert liquidjax.tune(bars, SMALL, folder, progress=False).summary == run.summary
    assert liquidjax.Run(folder).config == run.config


def test_only_a_cell_that_the_kernel_lacks_asks_for_no_compiler():
    assert Settings.parse({"model.cell": "ltc"}).keywords["backend"] == "jax"
    assert Settings.parse({"model.cell": "gru"}).keywords["backend"] == "auto"


def test_a_failed_build_gives_the_compilers_words_and_leaves_no_litter(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-shared*) echo "Kein Platz" >&2; exit 1;; esac\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, cause in ((compiler, "Kein Platz"), ("'c++", "CXX .No closing quotation")):
        monkeypatch.setenv("CXX", str(name))
        with pytest.raises(ConfigError, match=cause):
            library.load(np.dtype("float32"))
    assert {path.name for path in tmp_path.glob("cache/*/*/*")} <= {"lock"}


@pytest.mark.parametrize(
    "flag",
    [
        *("-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations"),
        "-fassociative-math",
    ],
)
@pytest.mark.parametrize(("variable", "value"), [("LIQUIDJAX_CXXFLAGS", "-g"), ("CXX", "c++")])
def test_a_flag_that_would_build_a_wrong_kernel_is_named(monkeypatch, variable, value, flag):
    monkeypatch.setenv(variable, f"{value} {flag}")
    with pytest.raises(ConfigError, match=f"wrong with {flag}, .*{variable}"):
        library.load(np.dtype("float32"))


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_a_script_that_adds_such_a_flag_is_refused_too(tmp_path, monkeypatch, flag):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\nexec c++ "$@" {flag}\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(ConfigError, match="gives up IEEE arithmetic"):
        library.load(np.dtype("float32"))


def test_a_cache_that_cannot_be_written_still_serves(tmp_path):
    copy = shutil.copy(library.load(np.dtype("float32"))._name, tmp_path)
    (tmp_path / "lock").mkdir()
    assert Path(library._cached(("false",), tmp_path)._name) == Path(copy)


def test_native_is_refused_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(machine, "has_accelerator", lambda: True)
    with pytest.raises(ConfigError, match="JAX_PLATFORMS=cpu"):
        swarm.evaluate([NETWORK], *task(), backend="native")


@needs_kernel
@pytest.mark.parametrize(("backend", "other"), [("native", "jax"), ("jax", "native")])
def test_a_search_resumes_exactly_on_its_backend_and_to_rounding_on_the_other(
    tmp_path, backend, other
):
    search(tmp_path / "same", 1, backend=backend)
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    whole = [t.val_losses for t in search(None, 2, backend=backend).trials]
    assert [t.val_losses for t in search(tmp_path / "same", 2, backend=backend).trials] == whole
    moved = [t.val_losses for t in search(tmp_path / "other", 2, backend=other).trials]
    assert moved[:2] == whole[:2]
    np.testing.assert_allclose(moved, whole, rtol=1e-3)


@needs_kernel
@pytest.mark.usefixtures("optimized")
def test_a_run_goes_on_under_another_backend(run, bars, tmp_path, monkeypatch):
    monkeypatch.setattr("liquidjax.swarm.training.programs.NativeLoop", None)
    folder = shutil.copytree(run.path, tmp_path / "run")
    changes = {"swarm.backend": "jax", "search.generations": 4}
    liquidjax.tune(bars, SMALL | changes, folder, progress=False)
    assert (len(trials(folder)), trials(folder)[:9]) == (12, trials(run.path))


@pytest.mark.parametrize("name", ["arrays", "market"])
def test_a_folder_from_before_the_kernel_goes_on(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "unfinished" / name, tmp_path / name)
    begun = len(trials(folder))
    tune_arrays(folder) if name == "arrays" else tune_market(name, folder)
    assert begun < len(trials(folder)) == 12


def test_processes_share_one_build_and_replace_a_damaged_one(tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)

    def builds_after(processes, cache):
        env = os.environ | {"CXX": str(compiler), "XDG_CACHE_HOME": str(cache)}
        started = [Fork(LOAD, env=env) for _ in range(processes)]
        assert all(int(finish(process)[0]) in (16, 32, 64) for process in started)
        return log.read_text().count("-shared")

    assert builds_after(2, tmp_path / "cache") == 1
    [built] = (tmp_path / "cache").rglob("*.so")
    built.write_bytes(built.read_bytes()[:5000])
    assert builds_after(1, tmp_path / "cache") == 2
    assert builds_after(1, log / "cannot be a folder") == 3
