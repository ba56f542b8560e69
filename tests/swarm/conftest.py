import pytest

from liquidjax.swarm.training import programs
from tests.swarm.common import quick_options


@pytest.fixture(scope="module")
def quick_training():
    """For a file that compiles the training loop for many models, and runs each only briefly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_cpu_options", quick_options)
        yield
