import gc
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from liquidjax import LiquidJaxError, lora
from liquidjax.store import checkpoint
from tests.lora.common import bits, contents, network, trained, write_peft

SETTINGS = {"rank": 2, "alpha": 3, "rslora": True, "dropout": 0.1, "targets": ["input", "readout"]}
NOTES = {"last_trained": "2026-01-02T00:00:00Z", "report": {"r2": [0.1, 1.0, None], "bars": 2**60}}


def record(**changes):
    base = lora.fingerprint(network(), "spy")
    return lora.capture(trained(network(), **SETTINGS | changes), network(), base, NOTES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "adapter"
    lora.save(path, record())
    return path


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def test_a_record_restores_bit_for_bit_and_holds_only_factors(saved):
    on_device = jax.tree.map(jnp.asarray, network())
    restored = lora.restore(saved, on_device, name="spy", like=trained(network(), **SETTINGS))
    assert bits(restored.adapter) == bits(record().adapter)
    assert (restored.base, restored.metadata) == (record().base, NOTES)
    assert sum(x.size for x in jax.tree.leaves(checkpoint.load(saved)[0])) == 2 * (3 + 6 + 6 + 1)


def test_bfloat16_survives_the_disk(tmp_path):
    lora.save(tmp_path, record(dtype=jnp.bfloat16))
    assert bits(lora.load(tmp_path).adapter) == bits(record(dtype=jnp.bfloat16).adapter)


def test_format_1_is_still_read():
    weights = {"out": {"kernel": np.float32([[1, 2], [3, 4]]), "bias": np.float32([5, 6])}}
    restored = lora.restore(Path(__file__).parents[1] / "fixtures/adapter-1", weights, name="tiny")
    assert restored.metadata == {"note": "A is [1, 2], B is [3, 4] and s is 0.5"}
    merged, _ = lora.merge(weights, restored.adapter)
    assert merged["out"]["kernel"].tolist() == [[2.5, 4], [6, 8]]


def nudged():
    params = network()
    params["heads"]["bias"][0] = np.nextafter(params["heads"]["bias"][0], np.float32(9))
    return params


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (network(seed=1), "input.kernel has other values"),
        (nudged(), r"'spy' \(\w{12}\): heads.bias has other values\. "),
        (network(dtype=np.float16), "is float16, not float32"),
        (network() | {"readout": {"kernel": np.ones((6, 2))}}, r"shape \(6, 2\), not \(6, 1\)"),
        (network() | {"readout": {}}, "readout.kernel is missing"),
        (network() | {"noise": jax.random.PRNGKey}, "noise is a function"),
        (network() | {"norm": np.ones(6)}, "norm is extra"),
    ],
)
def test_a_wrong_base_is_refused_with_what_differs(saved, weights, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        lora.restore(saved, weights)


def test_a_wrong_name_or_other_settings_are_refused(saved):
    with pytest.raises(LiquidJaxError, match="named 'qqq'"):
        lora.restore(saved, network(), name="qqq")
    changes = {"rank": 3, "alpha": 4, "rslora": False, "dropout": 0, "dtype": np.float16}
    like = trained(network(), **SETTINGS | changes | {"targets": "input"})
    cause = "readout.kernel is extra.*dtype float32.*rank 2, not 3.*alpha 3.*rslora.*dropout 0.1"
    with pytest.raises(LiquidJaxError, match=cause):
        lora.restore(saved, network(), like=like)
    with pytest.raises(LiquidJaxError, match=r"heads\.kernel is missing"):
        lora.restore(saved, network(), like=trained(network()))


def test_capturing_refuses_what_a_record_would_lose():
    base, adapter = lora.fingerprint(network(), "spy"), trained(network())
    for arguments, cause in [
        ((adapter, nudged(), base), "heads.bias has other values.*full checkpoint"),
        ((adapter | {"norm.scale": np.ones(6)}, network(), base), "full checkpoint"),
        ((trained({"other": np.ones((2, 2))}), network(), base), "no such matrix"),
        ((jax.tree.map(lambda x: x * np.nan, adapter), network(), base), "NaN"),
        (({}, network(), base), "no targets"),
        ((adapter, network(), "spy"), "lora.fingerprint"),
        ((adapter, network(), base, {"r2": np.nan}), "strict JSON"),
    ]:
        with pytest.raises(LiquidJaxError, match=cause):
            lora.capture(*arguments)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda arrays, text: arrays["0"].update(a=arrays["0"]["a"] + 1e-3), "digest"),
        (lambda arrays, text: arrays.pop("1"), "digest"),
        (lambda arrays, text: text["targets"][0].update(alpha=30.0), "digest"),
        (lambda arrays, text: text.pop("sha256"), "digest"),
        (lambda arrays, text: text.update(format=2), "format 2.*Upgrade"),
        (lambda arrays, text: text.pop("kind"), "not an adapter"),
    ],
)
def test_an_altered_record_is_refused(copy, damage, cause):
    content = checkpoint.load(copy)
    damage(*content)
    checkpoint.save(copy, *content)
    with pytest.raises(LiquidJaxError, match=cause):
        lora.load(copy)


@pytest.fixture(scope="module")
def quick_collections():
    """The whole heap is slow to search for garbage, so it is searched once."""
    gc.collect()
    gc.freeze()


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize("pattern", ["_CHECKPOINT_METADATA", "*/_METADATA", "**/d/*", "*/*.ocdbt"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"{")])
def test_a_partial_record_is_refused_with_one_message(copy, pattern, damage, caplog):
    for file in copy.glob(pattern):
        damage(file)
    with pytest.raises(LiquidJaxError, match=r"damaged|not an adapter"):
        lora.load(copy)
    gc.collect()  # Asyncio logs an abandoned read when it is collected.
    assert not caplog.records


def test_other_folders_are_told_from_adapters(tmp_path):
    with pytest.raises(LiquidJaxError, match="no adapter at"):
        lora.load(tmp_path / "absent")
    with pytest.raises(LiquidJaxError, match="PEFT's format"):
        lora.load(write_peft(tmp_path, {}))


def test_saving_replaces_an_adapter_and_nothing_else(copy, tmp_path):
    lora.save(copy, record(rank=1))
    assert lora.load(copy).adapter["input.kernel"].rank == 1
    checkpoint.save(tmp_path / "model", network(), {"format": 1})
    (copy / "notes.json").write_text(json.dumps(NOTES))
    before = contents(tmp_path)
    for path in (tmp_path, tmp_path / "model", copy, copy / "notes.json"):
        with pytest.raises(LiquidJaxError, match="something other than an adapter"):
            lora.save(path, record())
    assert contents(tmp_path) == before


def test_a_flipped_byte_is_refused_by_the_files_name(copy):
    file = copy / "_CHECKPOINT_METADATA"
    file.write_bytes(file.read_bytes().replace(b'"spy"', b'"spx"'))
    with pytest.raises(LiquidJaxError, match="damaged: _CHECKPOINT_METADATA"):
        lora.load(copy)
