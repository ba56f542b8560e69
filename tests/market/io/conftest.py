import pytest

from liquidjax import market


@pytest.fixture
def read(tmp_path):
    """Reads a table, given as bytes or as lines."""

    def read(content, **options):
        content = content if isinstance(content, bytes) else "\n".join([*content, ""]).encode()
        (tmp_path / "bars.csv").write_bytes(content)
        return market.read_bars(tmp_path / "bars.csv", **options)

    return read
