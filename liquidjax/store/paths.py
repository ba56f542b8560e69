"""The paths that a user gives."""

import os
import re
from pathlib import Path

from liquidjax.errors import ConfigError

# A Path has already made one slash of an address's two. A single letter is a drive.
_ADDRESS = re.compile(r"([A-Za-z][A-Za-z0-9+]+):[/\\]")


def local_path(given: str | os.PathLike) -> Path:
    """With `~` expanded. An address such as gs://bucket/run is refused, not taken for a folder."""
    if address := _ADDRESS.match(os.fspath(given)):
        raise ConfigError(
            f"{given} is a {address[1]}:// address, and liquidjax reads and writes only local"
            " paths. Mount it as a folder, or work on a local copy."
        )
    return Path(given).expanduser()
