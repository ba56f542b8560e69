import json
import subprocess
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from liquidjax import LiquidJaxError, LiquidJaxWarning, lora
from liquidjax.lora.peft import config, tensor_file
from tests.lora.common import bits, contents, network, trained, write_peft


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


BASE = {
    "net.up.weight": draw(7, 5),
    "net.up.bias": draw(7),
    "net.mix.weight": draw(7, 7),
    "net.ids": np.arange(3, dtype=np.int8),
    "net.step": np.array(5),
    "net.none": np.zeros((0, 2), np.float16),
}
FACTORS = {
    "net.up.lora_A.weight": draw(2, 5),
    "net.up.lora_B.weight": draw(7, 2),
    "net.mix.lora_A.weight": draw(2, 7),
    "net.mix.lora_B.weight": draw(7, 2, seed=1),
}


def delta(module):
    return 3 * FACTORS[f"{module}.lora_B.weight"].astype(float) @ FACTORS[f"{module}.lora_A.weight"]


def check(merged, scale=1.0, base=BASE):
    assert merged.keys() == base.keys()
    for name, values in base.items():
        if name.endswith(".weight") and name.startswith("net."):
            expected = values + scale * delta(name.removesuffix(".weight"))
            np.testing.assert_allclose(merged[name], expected, atol=1e-5)
        else:
            assert bits(merged[name]) == bits(values)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that even these tensors take several pieces, the last of them short."""
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", 64)


@pytest.fixture
def base(tmp_path):
    save_file(BASE, tmp_path / "base.safetensors", {"format": "pt", "note": "é"})
    return tmp_path / "base.safetensors"


@pytest.fixture
def adapter(tmp_path):
    return write_peft(tmp_path / "adapter", FACTORS)


@pytest.fixture
def sharded(tmp_path):
    (folder := tmp_path / "model").mkdir()
    homes = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(BASE)}
    for file in set(homes.values()):
        save_file({name: BASE[name] for name in BASE if homes[name] == file}, folder / file)
    index = {"metadata": {"total_size": 375}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the weights again")
    return folder


def refused(tmp_path, cause, base, adapters, out=None):
    before = contents(tmp_path)
    with pytest.raises(LiquidJaxError, match=cause):
        lora.merge_safetensors(base, adapters, out or tmp_path / "out")
    assert contents(tmp_path) == before


def test_a_file_merges_with_scales_and_keeps_all_else(base, adapter, tmp_path):
    out = tmp_path / "new" / "out.safetensors"
    report = lora.merge_safetensors(str(base), [adapter, adapter], out, [1.5, -0.5], scale=0.25)
    check(load_file(out), 0.25)
    with safetensors.safe_open(out, "numpy") as file:
        assert file.metadata() == {"format": "pt", "note": "é"}
    assert report.tensors == ("net.mix.weight", "net.up.weight")
    assert (report.parameters, report.parameters_changed) == (95, 84)
    assert (report.bytes_before, report.bytes_after) == (375 + 2 * 4 * 52, 375)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("entry", ["", "model.safetensors.index.json"])
def test_shards_merge_into_a_folder_with_a_new_head(sharded, tmp_path, entry):
    head, out = {"score.weight": draw(2, 7)}, tmp_path / "out"
    adapter = write_peft(tmp_path / "adapter", FACTORS | head, modules_to_save=["score"])
    with pytest.warns(LiquidJaxWarning, match=r"no score\.weight, so the merge adds"):
        lora.merge_safetensors(sharded / entry, adapter, out)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    merged = {name: load_file(out / file)[name] for name, file in index["weight_map"].items()}
    check(merged, base=BASE | head)
    assert index["metadata"]["total_size"] == sum(values.nbytes for values in merged.values())
    assert {f.name for f in sharded.iterdir()} ^ {f.name for f in out.iterdir()} == {
        "pytorch_model.bin"
    }


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_each_dtype_is_kept_and_rounded_once(base, adapter, tmp_path, dtype):
    weights = {name: BASE[name].astype(dtype) for name in ("net.up.weight", "net.mix.weight")}
    save_file(weights, base)
    lora.merge_safetensors(base, adapter, tmp_path / "out")
    for name, merged in load_file(tmp_path / "out").items():
        exact = weights[name].astype(float) + delta(name.removesuffix(".weight"))
        assert merged.dtype == dtype
        half_a_step = float(jnp.finfo(dtype).eps) / 2
        np.testing.assert_allclose(merged.astype(float), exact, rtol=half_a_step, atol=1e-14)


@pytest.mark.parametrize("rename", [lambda name: name[4:], lambda name: f"model.{name}"])
def test_either_side_may_lack_the_models_prefix(base, adapter, tmp_path, rename):
    save_file({rename(name): values for name, values in BASE.items()}, base)
    lora.merge_safetensors(base, adapter, tmp_path / "out")
    check({name: load_file(tmp_path / "out")[rename(name)] for name in BASE})


def test_an_export_merges_into_a_file_of_kernels_as_it_does_in_memory(base, tmp_path):
    weights = {f"{name}.kernel": layer["kernel"] for name, layer in network().items()}
    adapter = trained(weights, 2, alpha=5) | trained(weights, 3, rslora=True, targets="recurrent")
    save_file(weights, base)
    lora.export_peft(tmp_path / "adapter", adapter)
    lora.merge_safetensors(base, tmp_path / "adapter", tmp_path / "out")
    merged = load_file(tmp_path / "out")
    for name, expected in lora.merge(weights, adapter)[0].items():
        np.testing.assert_allclose(merged[name], expected, atol=1e-7)
    with pytest.raises(LiquidJaxError, match="already exists"):
        lora.export_peft(tmp_path / "adapter", adapter)
    with pytest.raises(LiquidJaxError, match="a module of its own"):
        lora.export_peft(tmp_path / "bare", {"kernel": adapter["input.kernel"]})


def test_whole_tensors_are_replaced_unscaled_by_one_adapter_only(base, tmp_path):
    whole = {"net.up.bias": draw(7, seed=1), "net.step": np.array(6)}
    first = write_peft(tmp_path / "first", FACTORS | whole)
    with pytest.warns(LiquidJaxWarning, match="scale does not apply"):
        lora.merge_safetensors(base, first, tmp_path / "merged", [2])
    check(load_file(tmp_path / "merged"), 2, BASE | whole)
    second = write_peft(tmp_path / "second", FACTORS | {"net.up.base_layer.bias": draw(7, seed=2)})
    refused(tmp_path, "net.up.bias with different values", base, [first, second])


@pytest.mark.parametrize("option", [*config.REFUSED, "use_something_new"])
def test_an_unsupported_option_is_refused_by_name_unless_it_is_off(base, tmp_path, option):
    adapter = write_peft(tmp_path / "adapter", FACTORS, **{option: True})
    refused(tmp_path, f"{option} is not supported", base, adapter)
    assert len(lora.read_peft(write_peft(adapter, FACTORS, **{option: None})).adapter) == 2


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        ({}, {"r": 0}, r"r \(the rank\) must be a whole number, at least 1; got 0"),
        ({}, {"rank_pattern": {"up": 0}}, r"rank_pattern\['up'\]"),
        ({}, {"rank_pattern": {"up": 3}}, "gives net.up rank 3"),
        ({}, {"alpha_pattern": {"(": 3}}, "not a regular expression"),
        ({}, {"use_rslora": "false"}, "use_rslora must be a bool"),
        ({}, {"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({}, {"fan_in_fan_out": True}, "which way round the square net.mix.weight"),
        ({"net.up.lora_A.weight": draw(2, 6)}, {}, r"\(7, 6\), but the base has \(7, 5\)"),
        ({"net.up.lora_A.weight": draw(2, 5) * np.nan}, {}, "NaN"),
        ({"net.up.lora_A.weight": draw(2, 5, 1, 1)}, {}, "not convolutions"),
        ({"net.down.lora_A.weight": draw(2, 5)}, {}, "incomplete: net.down"),
        ({"net.up.lora_magnitude_vector": draw(7)}, {}, "not plain LoRA"),
        ({"net.up.bias": draw(8)}, {}, r"replaces net.up.bias with F32 \(8,\)"),
        ({"net.up.bias": draw(7) * np.nan}, {}, "NaN for net.up.bias"),
        ({"net.mix.bias": draw(7)}, {}, "net.mix.bias, which the base lacks"),
    ],
)
def test_a_bad_adapter_is_refused(base, tmp_path, tensors, options, cause):
    refused(tmp_path, cause, base, write_peft(tmp_path / "adapter", FACTORS | tensors, **options))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"other.weight": draw(7, 7)}, "net.mix.weight, which the base lacks"),
        (BASE | {"net.up.weight": np.ones((7, 5), np.int8)}, "unquantized"),
        ({f"{side}.{name}": BASE[name] for name in BASE for side in "ab"}, "could be any of"),
    ],
)
def test_a_wrong_base_is_refused(base, adapter, tmp_path, tensors, cause):
    save_file(tensors, base)
    refused(tmp_path, cause, base, adapter)


def test_an_overflow_found_while_writing_leaves_nothing(base, tmp_path):
    save_file(BASE | {"net.up.weight": draw(7, 5).astype(np.float16)}, base)
    adapter = write_peft(tmp_path / "adapter", FACTORS, lora_alpha=1e6)
    refused(tmp_path, "what float16 can hold", base, adapter)


@pytest.mark.parametrize(
    "name",
    [
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors",
        "model/model-1.safetensors",
        "model/model.safetensors.index.json",
    ],
)
def test_a_cut_or_missing_file_is_refused(sharded, adapter, tmp_path, name):
    file = tmp_path / name
    file.write_bytes(file.read_bytes()[:-1])
    refused(tmp_path, f"{file.name} is (damaged|not a whole)", sharded, adapter)
    file.unlink()
    refused(tmp_path, f"no .*{file.name}|restore their index", sharded, adapter)


def test_an_index_must_describe_its_own_shards(sharded, base, adapter, tmp_path):
    save_file({"net.up.bias": draw(7)}, sharded / "model-1.safetensors")
    refused(tmp_path, "disagree about net.ids", sharded, adapter)
    index = {"weight_map": dict.fromkeys(BASE, f"../{base.name}")}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path, "in its own folder", sharded, adapter)


def test_no_output_overwrites_anything(base, sharded, adapter, tmp_path):
    (tmp_path / "link").symlink_to(base)
    for out in (base, tmp_path / "link", adapter, adapter / "out", tmp_path, adapter / ".."):
        refused(tmp_path, "would overwrite or lie in the input", base, adapter, out)
    refused(tmp_path, "lie in the input", sharded, adapter, sharded / "merged")
    refused(tmp_path, "already exists", sharded, adapter, base)
    refused(tmp_path, "is a folder", base, adapter, sharded)


def test_memory_stays_below_the_largest_tensor(base, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", 2**16)
    tensor = draw(1024, 512)
    save_file({"a.weight": tensor, "b.weight": tensor, "c.weight": tensor}, base)
    factors = {"a.lora_A.weight": draw(2, 512), "a.lora_B.weight": draw(1024, 2)}
    adapter = write_peft(tmp_path / "adapter", factors)
    tracemalloc.start()
    try:
        report = lora.merge_safetensors(base, adapter, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.parameters_changed > 0.99 * tensor.size
    assert peak < tensor.nbytes / 2


STALLING_MERGE = """
import sys
import jax._src.xla_bridge
from liquidjax import lora
from liquidjax.lora.peft import file_merge

def stall(*_):
    print("writing", "torch" in sys.modules, bool(jax._src.xla_bridge._backends), flush=True)
    sys.stdin.read()

file_merge.check_range = stall
lora.merge_safetensors(*sys.argv[1:])
"""


@pytest.mark.parametrize("layout", ["base", "sharded"])
def test_a_killed_merge_leaves_no_output_and_the_next_one_tidies(
    adapter, tmp_path, request, layout
):
    model, out = request.getfixturevalue(layout), tmp_path / "results" / "out"
    command = [sys.executable, "-c", STALLING_MERGE, model, adapter, out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        process.kill()
    assert line.split() == [b"writing", b"False", b"False"]  # Without PyTorch or a JAX backend.
    assert any(path.is_file() for path in out.parent.rglob("*"))
    assert not out.exists()
    lora.merge_safetensors(model, adapter, out)
    assert list(out.parent.iterdir()) == [out]
    files = out.glob("*.safetensors") if out.is_dir() else [out]
    check({name: values for file in files for name, values in load_file(file).items()})
