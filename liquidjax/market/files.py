"""From a path to the bytes of each data file under it."""

from collections.abc import Iterator
from pathlib import Path

import zstandard

from liquidjax.errors import DataError

_ZSTD = b"\x28\xb5\x2f\xfd"
_STEP = 2**16


def data_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """The name and decompressed content of the file at `path`, or of each one in that folder."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    files = [path]
    if path.is_dir():
        files = sorted(f for f in path.iterdir() if f.name.endswith((".dbn", ".dbn.zst")))
        if not files:
            raise DataError(f"The folder {path} holds no .dbn or .dbn.zst file.")
    for file in files:
        try:
            content = file.read_bytes()
        except OSError as error:
            raise DataError(f"Cannot read {file}: {error.strerror}.") from error
        if content.startswith(_ZSTD):  # Files named .dbn are often compressed too.
            content = _decompress(str(file), content)
        if not content:
            raise DataError(f"{file} is empty.")
        yield str(file), content


def _decompress(name: str, content: bytes) -> bytes:
    """Frame by frame, because zstandard's readers stop silently where a file was cut."""
    parts, frame = [], None
    try:
        for start in range(0, len(content), _STEP):
            pending = content[start : start + _STEP]
            while pending:
                frame = frame or zstandard.ZstdDecompressor().decompressobj()
                parts.append(frame.decompress(pending))
                pending, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    except zstandard.ZstdError as error:
        raise DataError(f"{name} is damaged ({error}). Download it again.") from error
    if frame is not None:
        raise DataError(f"{name} is cut short, inside its compressed data. Download it again.")
    return b"".join(parts)
