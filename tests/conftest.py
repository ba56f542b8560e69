import contextlib
import gc
import hashlib
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

import liquidjax
from liquidjax import machine, market
from liquidjax.kernel import library
from liquidjax.market.baselines import trees
from liquidjax.report import drawing
from tests import compiling
from tests.small import SMALL, blank_chart

# These go first, and the short files of `market` last, so that the workers end together.
_LONGEST_FILES = (
    *("forecast/test_hosts.py", "swarm/test_cells.py", "forecast/test_resuming.py"),
    *("swarm/test_invariant.py", "forecast/test_adapting.py", "swarm/test_hosts.py"),
)
_TREES = {}

gc.set_threshold(100_000, 20, 20)  # Tracing makes many objects, and most of them stay.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption("--optimize", action="store_true", help="compile as for a user, not quickly")


def pytest_configure(config):
    """Most of the tests' time is tracing and compiling what runs once, so make that cheap.

    The workers, and the commands that they start, share one cache of JAX's programs and of the
    kernel. It is not the user's, and `--cache-clear` empties it.
    """
    if hasattr(config, "cache"):
        os.environ["XDG_CACHE_HOME"] = str(config.cache.mkdir("compiled"))
    else:  # Under `-p no:cacheprovider`.
        config.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
        os.environ["XDG_CACHE_HOME"] = folder.name
    compiling.share_programs()
    if not config.getoption("--optimize"):
        compiling.skip_optimizing()


def pytest_collection_modifyitems(items):
    first = {Path(__file__).parent / name: i for i, name in enumerate(_LONGEST_FILES)}
    items.sort(key=lambda item: (first.get(item.path, len(first)), "/market/" in item.nodeid))


def pytest_collection_finish():
    """What is imported by now lives to the end, so the garbage collector need not look at it."""
    gc.freeze()


def pytest_sessionfinish():
    """Pytest and JAX each collect garbage several times as they exit, and once is enough."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("LIQUIDJAX_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped here. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def built_kernel():
    """A model forecasts on the kernel once that is built, which must not happen in mid-test."""
    if not machine.has_accelerator():
        with contextlib.suppress(liquidjax.ConfigError):
            library.load(np.dtype("float32"))


@pytest.fixture
def optimized():
    with compiling.optimized():
        yield


@pytest.fixture
def blank_charts(request, monkeypatch):
    """For files about other things than the report, whose charts take as long as a small search."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr(drawing, "draw", blank_chart)


@pytest.fixture
def remembered_trees(monkeypatch):
    """Fits the baseline's trees once for any given data, since many searches have the same."""

    def remembering(train, validation, seed, fit=trees.fit):
        key = seed, *(hashlib.sha256(part.tobytes()).digest() for part in (*train, *validation))
        if key not in _TREES:
            _TREES[key] = fit(train, validation, seed)
        return _TREES[key]

    monkeypatch.setattr(trees, "fit", remembering)


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("LIQUIDJAX_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("LIQUIDJAX_TEST_DATA does not name the folder of real market files")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def bars():
    return market.simulate(10_000, strength=0.3, seed=1).bars


@pytest.fixture(scope="session")
def run(bars, tmp_path_factory):
    """A small finished search. Tests must leave its folder as it is."""
    return liquidjax.tune(bars, SMALL, tmp_path_factory.mktemp("run"), progress=False)
