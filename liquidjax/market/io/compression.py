"""Decompresses zstd and gzip. A cut file is refused, and so is a bomb, before memory fills."""

import gzip
import io
import zlib
from collections.abc import Iterator

import zstandard

from liquidjax.errors import DataError
from liquidjax.market.io.options import Allowance

_ZSTD, _ZSTD_SKIPPABLE, _GZIP = b"\x28\xb5\x2f\xfd", b"\x2a\x4d\x18", b"\x1f\x8b"
_ALWAYS_KEPT = 2**28
_PLAUSIBLE_RATIO = 30  # Bars shrink some 3 to 10 times, and a bomb by thousands.

# Some output, and how much of the input has been used so far.
_Chunk = tuple[bytes, int]


def is_compressed(content: bytes) -> bool:
    return content.startswith((_ZSTD, _GZIP)) or content[1:4] == _ZSTD_SKIPPABLE


def decompress(name: str, content: bytes, allowance: Allowance) -> bytes:
    """Large output is kept as it comes only while it is on course to fit the limit.

    Otherwise it is only counted, and is decompressed again if it turns out to fit.
    """
    chunks = _gzip_chunks if content.startswith(_GZIP) else _zstd_chunks
    kept, size, is_whole = io.BytesIO(), 0, True
    try:
        for chunk, used in chunks(content):
            allowance.check_bytes(name, size := size + len(chunk))
            if is_whole and size > _ALWAYS_KEPT:
                ratio = size / used
                is_whole = ratio <= _PLAUSIBLE_RATIO and allowance.has_room(ratio * len(content))
            if is_whole:
                kept.write(chunk)
        if not is_whole:
            kept.seek(0)
            kept.writelines(chunk for chunk, _ in chunks(content))
    except EOFError as error:
        raise DataError(
            f"{name} is cut short, inside a compressed frame. Download it again."
        ) from error
    except (zstandard.ZstdError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{name} is damaged ({error}). Download it again.") from error
    return kept.getvalue()  # This makes no copy, where joining the chunks would.


def _gzip_chunks(content: bytes) -> Iterator[_Chunk]:
    with gzip.open(packed := io.BytesIO(content)) as stream:
        while chunk := stream.read(2**20):
            yield chunk, packed.tell()


def _zstd_chunks(content: bytes) -> Iterator[_Chunk]:
    """Frame by frame, because zstandard's own readers stop silently where a file was cut."""
    used, step, frame = 0, 2**12, None  # This much input can give 128 MB.
    while pending := content[used : used + step]:
        used += len(pending)
        while pending:
            frame = frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            yield (chunk := frame.decompress(pending)), used
            pending, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        # Small chunks reuse their memory, so a bomb is counted sooner.
        step = 2**5 if len(chunk) > 2**18 else min(2 * step, 2**12)
    if frame is not None:
        raise EOFError
