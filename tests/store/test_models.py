"""A model's file under damage, and its folder beside other things."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import liquidjax
from liquidjax import LiquidJaxError
from liquidjax.store import models
from liquidjax.store.arrays import Stored
from liquidjax.store.trials import SearchFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARRAYS = {"network_0/kernel": np.arange(6, dtype=np.float32).reshape(2, 3), "mean": np.ones(2)}
STORED = Stored(ARRAYS, {"threshold": 1.25})


@pytest.fixture
def file(tmp_path):
    models.write(tmp_path / "model", STORED)
    return tmp_path / "model/model.safetensors"


def test_safetensors_alone_reads_the_arrays_and_their_description(file):
    np.testing.assert_equal(safetensors.numpy.load_file(file), ARRAYS)
    with safetensors.safe_open(file, "numpy") as opened:
        description = json.loads(opened.metadata()["liquidjax"])
    assert description.items() >= {"format": 6, "threshold": 1.25}.items()


def test_a_change_to_any_byte_and_a_cut_at_any_byte_are_refused(file):
    whole = file.read_bytes()
    for at, byte in enumerate(whole):
        for damaged in (whole[:at] + bytes([byte ^ 1 << at % 8]) + whole[at + 1 :], whole[:at]):
            file.write_bytes(damaged)
            with pytest.raises(LiquidJaxError, match=r"model\.safetensors is damaged"):
                models.read(file.parent)


def test_a_forecaster_with_a_changed_weight_is_refused(tmp_path):
    models.write(tmp_path, models.read(FIXTURES / "format-2/folds/model"))
    liquidjax.load(tmp_path)
    whole = (tmp_path / models.FILE).read_bytes()
    (tmp_path / models.FILE).write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    with pytest.raises(LiquidJaxError, match="does not match its hash"):
        liquidjax.load(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    models.write(tmp_path, Stored(ARRAYS, {"format": 7}))
    with pytest.raises(LiquidJaxError, match=r"has format 7.*Upgrade"):
        models.read(tmp_path)


def test_a_model_replaces_an_old_one_whole_and_nothing_else(tmp_path):
    folder = shutil.copytree(FIXTURES / "trial-1", tmp_path / "trial")
    models.save(folder, STORED)
    assert [path.name for path in folder.iterdir()] == [models.FILE]
    (folder / "notes.txt").write_text("Mine.")
    for path in (folder, folder / "notes.txt", FIXTURES / "adapter-1"):
        with pytest.raises(LiquidJaxError, match="other than a model"):
            models.save(path, STORED)


def test_a_markets_model_is_not_replaced_by_one_of_arrays(tmp_path):
    models.write(tmp_path, models.read(FIXTURES / "format-2/folds/model"))
    with pytest.raises(LiquidJaxError, match="would destroy"):
        models.save(tmp_path, STORED)
    liquidjax.load(tmp_path).model.save(tmp_path)
    assert liquidjax.load(tmp_path).horizon


def test_a_folder_that_cannot_be_written_takes_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)  # As root, no permission would bind.
    with SearchFolder(tmp_path).locked():
        assert not list(tmp_path.iterdir())
