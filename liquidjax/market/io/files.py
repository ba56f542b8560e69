"""From a path to the bytes of each file under it, through folders, zip, gzip and zstd.

Formats are told by their first bytes, since names mislead: files named .dbn are often compressed.
"""

import contextlib
import functools
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from liquidjax.errors import DataError, warn
from liquidjax.market.io.compression import decompress, is_compressed
from liquidjax.market.io.options import Allowance

SYMBOLOGY = ("symbology.json", "symbology.csv")
CONDITION = "condition.json"
_SIDES = (*SYMBOLOGY, CONDITION)
_NOTES = ("manifest.json", "metadata.json")
_REFERENCE = re.compile(r"(.*[._-])?(definitions?|statistics|status|imbalance)\..*", re.IGNORECASE)
_FORMATS = "dbn|csv|tsv|parquet|pq|feather|arrow|xls[xm]|zip"
_DATA = re.compile(rf".*\.({_FORMATS})(\.gz|\.zstd?)?", re.IGNORECASE)
_MAYBE_DATA = re.compile(r"(?!readme|licen[cs]e).*\.(txt|dat|gz|zstd?)", re.IGNORECASE)
_WORKBOOK = re.compile(r".*\.xls[xm]", re.IGNORECASE)
_JSON = re.compile(r".*\.jsonl?(\.gz|\.zstd?)?", re.IGNORECASE)
_RUN_MANIFESTS = ("config.json", "walk.json")
ZIP = b"PK\x03\x04"
_DEEPEST = 4


class File(NamedTuple):
    """A file's bytes, out of any archive."""

    name: str
    content: bytes


class Entry(NamedTuple):
    """A file in a folder or a zip, not yet read. `depth` counts the archives around it."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    depth: int = 0

    @property
    def base(self) -> str:
        return base_name(self.name)


def base_name(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def stem(name: str) -> str:
    """Without its folder and its format's suffixes. A ticker such as BRK.B keeps its point."""
    return re.sub(rf"(?i)(\.({_FORMATS}|jsonl?|txt|dat|gz|zstd?))+$", "", base_name(name))


def entries_at(path: Path, allowance: Allowance) -> list[Entry]:
    """The data files, after any side files that describe them. A zip counts as a folder."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")

    def entry(file: Path | os.DirEntry[str]) -> Entry:
        return Entry(os.fspath(file), file.stat().st_size, lambda: Path(file).open("rb"))

    def entries_in(folder: Path | str) -> Iterator[Entry]:
        for child in sorted(os.scandir(folder), key=lambda child: child.name):
            if child.is_file():
                yield entry(child)
            elif child.is_dir(follow_symlinks=False) and not child.name.startswith("."):
                yield from entries_in(child.path)

    with _explaining_failure(path):
        if path.is_dir():
            return _select(str(path), list(entries_in(path)), allowance)
        beside = [path.with_name(name) for name in _SIDES if name != path.name]
        sides = _sides([entry(file) for file in beside if file.is_file()])
        whole = entry(path)
        if path.is_file() and zipfile.is_zipfile(path):
            content = _read(whole, allowance)
            if content.startswith(ZIP) and (members := _members(whole, content, allowance)):
                return sides + members
        return [*sides, whole]


@contextlib.contextmanager
def _explaining_failure(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _sides(entries: list[Entry]) -> list[Entry]:
    """The two forms of symbology say the same, so one is enough."""
    present = {entry.base for entry in entries}
    wanted = [CONDITION, *[name for name in SYMBOLOGY if name in present][:1]]
    return [entry for entry in entries if entry.base in wanted]


def _select(where: str, entries: list[Entry], allowance: Allowance) -> list[Entry]:
    entries = [entry for entry in entries if not entry.base.startswith((".", "~$"))]
    entries = _outside_runs(where, entries, allowance)
    others = [entry for entry in entries if entry.base not in _SIDES]
    data = [entry for entry in others if _DATA.fullmatch(entry.base)]
    maybe = [e for e in others if not _DATA.fullmatch(e.base) and _MAYBE_DATA.fullmatch(e.base)]
    # A workbook beside other data is most often notes, or a copy.
    if plain := [entry for entry in data if not _WORKBOOK.fullmatch(entry.base)]:
        data, maybe = plain, maybe + [entry for entry in data if _WORKBOOK.fullmatch(entry.base)]
    elif maybe:
        data, maybe = maybe, data
    if maybe:
        warn(f"{maybe[0].name} is not read, beside files that are plainly data. Save it as .csv.")
    # JSON beside other data describes it.
    data = data or [e for e in others if _JSON.fullmatch(e.base) and e.base not in _NOTES]
    if not data:
        raise DataError(f"{where} holds no DBN, CSV, Parquet, Feather, JSON or Excel file.")
    for manifest in (entry for entry in others if entry.base == "manifest.json"):
        _check_sizes(_read(manifest, allowance), data)
    return _sides(entries) + ([e for e in data if not _REFERENCE.fullmatch(e.base)] or data)


def _outside_runs(where: str, entries: list[Entry], allowance: Allowance) -> list[Entry]:
    """A run that is kept among the data has tables too, which are results and no bars."""
    manifests = (entry for entry in entries if entry.base in _RUN_MANIFESTS)
    ours = (entry for entry in manifests if _is_run_manifest(_read(entry, allowance)))
    runs = {Path(entry.name).parent for entry in ours} - {Path(where)}
    return [e for e in entries if runs.isdisjoint(Path(e.name).parents)] if runs else entries


def _is_run_manifest(content: bytes) -> bool:
    try:
        return "liquidjax" in json.loads(content)["versions"]
    except (ValueError, KeyError, TypeError):
        return False


def _check_sizes(manifest: bytes, data: list[Entry]) -> None:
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


def unpack(entry: Entry, allowance: Allowance) -> Iterator[File]:
    """Each file in it, decompressed. A workbook is a zip too, and is left whole."""
    name, depth, content = entry.name, entry.depth, _read(entry, allowance)
    while is_compressed(content):
        content = decompress(name, content, allowance)
        if (depth := depth + 1) > _DEEPEST:
            break
    if depth > _DEEPEST:
        raise DataError(f"{name} has archives nested too deep. Unpack it first.")
    if content.startswith(ZIP) and (
        members := _members(entry._replace(depth=depth), content, allowance)
    ):
        for member in members:
            yield from unpack(member, allowance)
        return
    if not content:
        raise DataError(f"{name} is empty.")
    allowance.spend_bytes(name, len(content))
    yield File(name, content)


def _read(entry: Entry, allowance: Allowance) -> bytes:
    allowance.check_bytes(entry.name, entry.size)
    try:
        with _explaining_failure(entry.name), entry.open() as stream:
            return stream.read(entry.size or 2**30)  # A pipe has no size.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{entry.name} cannot be unzipped: {error}.") from error


def _members(whole: Entry, content: bytes, allowance: Allowance) -> list[Entry]:
    """The files to read in a zip, or none if it is a workbook."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except zipfile.BadZipFile as error:
        raise DataError(f"{whole.name} is cut short or damaged. Download it again.") from error
    infos = sorted((i for i in archive.infolist() if not i.is_dir()), key=lambda i: i.filename)
    if any(info.filename.startswith("xl/workbook.") for info in infos):
        allowance.check_bytes(whole.name, sum(info.file_size for info in infos))
        return []
    name, depth = whole.name, whole.depth + 1
    members = [
        Entry(f"{name}/{i.filename}", i.file_size, functools.partial(archive.open, i), depth)
        for i in infos
    ]
    return _select(whole.name, members, allowance)
