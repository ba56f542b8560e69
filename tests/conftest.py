import os
from pathlib import Path

import jax
import pytest

import liquidjax
from liquidjax import market
from tests.small import SMALL

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Most of the tests' time is compiling what runs once. The training loop sets its own level.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # XLA stops at a flag that it does not know.
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.getenv('XLA_FLAGS', '')}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("LIQUIDJAX_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped here. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Commands run by the tests share a cache with each other, and not with the user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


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
