"""Stored files under damage, limits and other systems' rules."""

import errno
import logging
import os
import re
import shutil
import stat
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from liquidjax import LiquidJaxError
from liquidjax.store import atomic, checkpoint, orbax_io

ARRAYS = {"large": np.random.default_rng(0).normal(size=4000), "small": np.arange(3.0)}
DESCRIPTION = {"format": 1, "threshold": 1.25}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    checkpoint.save(path, ARRAYS, DESCRIPTION)
    return path


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def files(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


def test_a_moved_checkpoint_is_whole_and_holds_no_path(saved, copy):
    (copy / ".DS_Store").write_bytes(b"A file manager's own.")
    np.testing.assert_equal(checkpoint.load(copy), (ARRAYS, DESCRIPTION))
    assert not any(saved.parent.name.encode() in file.read_bytes() for file in files(copy))


def test_a_host_of_a_cluster_saves_and_loads_in_a_helper(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)  # This process may not use it.
    monkeypatch.chdir(tmp_path)
    checkpoint.save(Path("model"), ARRAYS, DESCRIPTION)
    np.testing.assert_equal(checkpoint.load(tmp_path / "model"), (ARRAYS, DESCRIPTION))
    with pytest.raises(RuntimeError, match="absent"):
        orbax_io.read(Path("absent"))

    monkeypatch.setenv("PYTHONHASHSEED", "none")  # Python refuses to start.
    with pytest.raises(ChildProcessError, match="handles checkpoints ended"):
        checkpoint.load(tmp_path / "model")


def test_a_flipped_bit_or_a_cut_in_any_file_is_refused_by_its_name(copy):
    rng = np.random.default_rng(0)
    for file in files(copy):
        whole = file.read_bytes()
        damaged = [whole[: len(whole) // 2], b""] if whole else [b"x"]
        for at in rng.permutation(len(whole))[:40]:
            damaged.append(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        for content in damaged:
            file.write_bytes(content)
            with pytest.raises(LiquidJaxError, match=f"damaged.*{re.escape(file.name)}"):
                checkpoint.load(copy)
        file.write_bytes(whole)


def test_a_missing_file_is_named(copy):
    (copy / "state/_METADATA").unlink()
    with pytest.raises(LiquidJaxError, match=r"state/_METADATA.*is missing"):
        checkpoint.load(copy)
    with pytest.raises(LiquidJaxError, match="absent is missing"):
        checkpoint.load(copy.with_name("absent"))


def test_lost_checksums_do_not_pass_for_a_checkpoint_from_before_them(copy):
    (copy / "checksums.json").unlink()
    with pytest.raises(LiquidJaxError, match=r"damaged: checksums\.json is missing"):
        checkpoint.load(copy)


def test_stored_checksums_of_format_1_still_hold(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures/checksums-1", tmp_path / "a")
    np.testing.assert_equal(checkpoint.load(stored), ({"small": ARRAYS["small"]}, DESCRIPTION))
    (stored / "_CHECKPOINT_METADATA").write_text("{}")
    with pytest.raises(LiquidJaxError, match="does not match its checksum"):
        checkpoint.load(stored)


def test_orbax_logs_nothing_and_other_lines_pass(copy, caplog):
    with caplog.at_level(logging.INFO, logger="absl"):
        checkpoint.save(copy, *checkpoint.load(copy))
        logging.getLogger("absl").info("The user's own.")
    assert caplog.messages == ["The user's own."]


def test_a_checkpoint_from_before_checksums_is_judged_by_reading_it(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/search-1/leader-2", tmp_path / "a")
    assert checkpoint.load(old)[0]
    shutil.rmtree(old / "state/d")
    with pytest.raises(LiquidJaxError, match="is damaged"):
        checkpoint.load(old)


def test_a_limit_on_file_size_gives_one_error_and_keeps_the_old_checkpoint(copy, caplog):
    resource = pytest.importorskip("resource", reason="This system has no limits on file size")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        with pytest.raises(LiquidJaxError, match=f"model: {os.strerror(errno.EFBIG)}"):
            checkpoint.save(copy, ARRAYS, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not caplog.records
    assert checkpoint.load(copy)[1] == DESCRIPTION


@pytest.mark.parametrize(
    ("code", "is_refused", "is_written"),
    [
        (errno.EINVAL, stat.S_ISDIR, True),
        (errno.EINVAL, bool, False),
        (errno.EIO, stat.S_ISDIR, False),
    ],
)
def test_only_a_folder_that_cannot_be_flushed_is_passed_over(
    tmp_path, monkeypatch, code, is_refused, is_written
):
    def fsync(descriptor):
        if is_refused(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    if is_written:
        atomic.write_atomically(tmp_path / "file", [b"text"])
        assert (tmp_path / "file").read_bytes() == b"text"
    else:
        with pytest.raises(LiquidJaxError, match=os.strerror(code)):
            atomic.write_atomically(tmp_path / "file", [b"text"])


def test_an_empty_folder_is_filled_where_a_folder_cannot_be_replaced(tmp_path, monkeypatch, copy):
    replace = Path.replace

    def as_on_windows(source, target):
        if target.is_dir():
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    for name in ("created", "saved"):
        (tmp_path / name).mkdir()
    with atomic.creating(tmp_path / "created") as fresh:
        shutil.copytree(copy, fresh)
    checkpoint.save(tmp_path / "saved", ARRAYS, DESCRIPTION)
    for name in ("created", "saved"):
        np.testing.assert_equal(checkpoint.load(tmp_path / name), (ARRAYS, DESCRIPTION))


def test_two_writers_of_a_file_each_publish_their_own(tmp_path):
    path = tmp_path / "file"

    def interrupted():
        yield b"a" * 100_000
        atomic.write_atomically(path, [b"b" * 50_000])
        assert path.read_bytes() == b"b" * 50_000
        yield b"a"

    atomic.write_atomically(path, interrupted())
    assert path.read_bytes() == b"a" * 100_001
    assert list(tmp_path.iterdir()) == [path]


def test_two_writers_of_a_checkpoint_each_publish_their_own(tmp_path, monkeypatch):
    path, write = tmp_path / "model", orbax_io.write

    def interrupted(*arguments):
        write(*arguments)
        monkeypatch.undo()
        checkpoint.save(path, {"other": np.ones(2)}, {})
        np.testing.assert_equal(checkpoint.load(path)[0], {"other": np.ones(2)})

    monkeypatch.setattr(orbax_io, "write", interrupted)
    checkpoint.save(path, ARRAYS, DESCRIPTION)
    np.testing.assert_equal(checkpoint.load(path), (ARRAYS, DESCRIPTION))
    assert list(tmp_path.iterdir()) == [path]


def test_a_writer_that_gives_up_leaves_another_its_work(tmp_path):
    with atomic.creating(tmp_path / "folder") as fresh:
        atomic.write_atomically(fresh / "first", [b"1"])
        with pytest.raises(KeyboardInterrupt), atomic.creating(tmp_path / "folder"):
            raise KeyboardInterrupt
        atomic.write_atomically(fresh / "second", [b"2"])
    assert [file.name for file in files(tmp_path)] == ["first", "second"]


def test_a_writer_stopped_as_it_clears_up_leaves_nothing_for_good(tmp_path, monkeypatch):
    def stopped_halfway(folder, **_):
        (folder / "liquidjax").rmdir()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(atomic.shutil, "rmtree", stopped_halfway)
        with pytest.raises(KeyboardInterrupt):
            atomic.write_atomically(tmp_path / "file", [b"first"])
    assert len(list(tmp_path.iterdir())) == 2
    atomic.write_atomically(tmp_path / "file", [b"second"])
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]
