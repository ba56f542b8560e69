"""From a path to the bytes of each file under it, through folders, zip, gzip and zstd.

Formats are told by their first bytes, since names mislead: files named .dbn are often compressed.
"""

import functools
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from liquidjax.errors import DataError, warn
from liquidjax.market.io.compression import decompress, is_compressed
from liquidjax.market.io.options import Allowance

SYMBOLOGY = ("symbology.json", "symbology.csv")
_DATA = re.compile(r".*\.(dbn|csv|tsv|parquet|pq|zip)(\.gz|\.zstd?)?", re.IGNORECASE)
_MAYBE_DATA = re.compile(r"(?!readme|licen[cs]e).*\.(txt|dat|gz|zstd?)", re.IGNORECASE)
_ZIP = b"PK\x03\x04"
_DEEPEST = 4


class File(NamedTuple):
    name: str
    content: bytes


class _Entry(NamedTuple):
    """A file in a folder or a zip."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]

    @property
    def base(self) -> str:
        return PurePosixPath(self.name.replace("\\", "/")).name


def files_at(path: Path, allowance: Allowance) -> Iterator[File]:
    """Each data file, decompressed. A folder's or a zip's symbology file comes before its data."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")

    def entry(path: Path) -> _Entry:
        return _Entry(str(path), path.stat().st_size, lambda: path.open("rb"))

    try:
        if not path.is_dir():
            beside = [entry(path.with_name(n)) for n in SYMBOLOGY if path.with_name(n).is_file()]
            entries = [*beside[:1], entry(path)]
        else:
            hidden = [part for part in path.glob(".*") if part.is_dir()]
            found = [
                f
                for f in sorted(path.rglob("*"))
                if f.is_file() and not set(hidden) & set(f.parents)
            ]
            entries = _select(str(path), [entry(file) for file in found], allowance)
        for each in entries:
            yield from _unpack(each, allowance, depth=0)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _select(where: str, entries: list[_Entry], allowance: Allowance) -> list[_Entry]:
    entries = [entry for entry in entries if not entry.base.startswith((".", "~$"))]
    sides = [entry for name in SYMBOLOGY for entry in entries if entry.base == name]
    others = [entry for entry in entries if entry.base not in SYMBOLOGY]
    data = [entry for entry in others if _DATA.fullmatch(entry.base)]
    maybe = [e for e in others if _MAYBE_DATA.fullmatch(e.base) and not _DATA.fullmatch(e.base)]
    if data and maybe:
        warn(f"{maybe[0].name} is not read, beside files that are plainly data. Rename it to .csv.")
    data = data or maybe
    if not data:
        is_workbook = any(entry.base == "[Content_Types].xml" for entry in entries)
        hint = " Save a workbook's sheet as CSV." if is_workbook else ""
        raise DataError(f"{where} holds no DBN, CSV or Parquet file.{hint}")
    for manifest in (entry for entry in others if entry.base == "manifest.json"):
        _check_sizes(_read(manifest, allowance), data)
    return [side for side in sides if side.base == sides[0].base] + data


def _check_sizes(manifest: bytes, data: list[_Entry]) -> None:
    """A batch download lists its files' sizes, which shows a cut even between two records."""
    try:
        sizes = {file["filename"]: int(file["size"]) for file in json.loads(manifest)["files"]}
    except (ValueError, KeyError, TypeError):
        return
    here = {entry.base for entry in data}
    absent = [name for name in sizes if _DATA.fullmatch(name) and name not in (*here, *SYMBOLOGY)]
    if absent and not any(name.removesuffix(".zst") in here for name in absent):
        warn(f"{len(absent)} files that manifest.json lists are missing, first {absent[0]}.")
    for entry in data:
        if entry.size < sizes.get(entry.base, 0):
            raise DataError(
                f"{entry.name} is cut short: it has {entry.size:,} of the {sizes[entry.base]:,}"
                " bytes that manifest.json lists. Download it again."
            )


def _unpack(entry: _Entry, allowance: Allowance, depth: int) -> Iterator[File]:
    name, content = entry.name, _read(entry, allowance)
    while is_compressed(content):
        content = decompress(name, content, allowance)
        if (depth := depth + 1) > _DEEPEST:
            break
    if depth > _DEEPEST:
        raise DataError(f"{name} has archives nested too deep. Unpack it first.")
    if content.startswith(_ZIP):
        for member in _select(name, _members(name, content), allowance):
            yield from _unpack(member, allowance, depth + 1)
        return
    if not content:
        raise DataError(f"{name} is empty.")
    allowance.spend_bytes(name, len(content))
    yield File(name, content)


def _read(entry: _Entry, allowance: Allowance) -> bytes:
    allowance.check_bytes(entry.name, entry.size)
    try:
        with entry.open() as stream:
            return stream.read(entry.size or 2**30)  # A pipe has no size.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{entry.name} cannot be unzipped: {error}.") from error


def _members(name: str, content: bytes) -> list[_Entry]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except zipfile.BadZipFile as error:
        raise DataError(f"{name} is cut short or damaged. Download it again.") from error
    return [
        _Entry(f"{name}/{info.filename}", info.file_size, functools.partial(archive.open, info))
        for info in sorted(archive.infolist(), key=lambda info: info.filename)
        if not info.is_dir()
    ]
