"""Against PEFT itself."""

import copy
import dataclasses

import jax
import numpy as np
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, lora
from liquidjax.cli.main import main
from liquidjax.lora.peft import config
from liquidjax.lora.peft.layout import is_peft
from tests.lora.common import trained

REASON = "PEFT is the peer: pip install 'liquidjax[peers]'"
torch = pytest.importorskip("torch", reason=REASON)
peft = pytest.importorskip("peft", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
hub = pytest.importorskip("huggingface_hub", reason=REASON)
files = pytest.importorskip("safetensors.torch", reason=REASON)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, **changes)
    return transformers.LlamaForCausalLM(config)


def merged_by_peft(model, folder, saving=None, **options):
    """Saves an adapter whose every trainable value has moved, and returns PEFT's own merge."""
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder, save_embedding_layers=saving or False)
    return wrapped.merge_and_unload()


def assert_same_weights(found, model):
    expected = model.state_dict()
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].dtype == values.dtype
        assert (found[name] - values).abs().max() <= 1e-5, name


def test_distilgpt2_merges_as_in_peft(tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    base = hub.snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    expected = merged_by_peft(
        load(base),
        tmp_path / "adapter",
        target_modules=["c_attn", "c_proj", "wpe"],
        modules_to_save=["ln_f"],
        r=4,
        lora_alpha=8,
        use_rslora=True,
        rank_pattern={r"h\.0\.attn\.c_attn": 2, "c_attn": 6},
        alpha_pattern={"mlp.c_proj": 3},
    )
    report = lora.merge_safetensors(base, tmp_path / "adapter", tmp_path / "out")
    assert len(report.tensors) == 6 * 3 + 1 + 2
    assert_same_weights(load(tmp_path / "out").state_dict(), expected)
    (tmp_path / "out" / "model.safetensors").unlink()  # Pytest keeps the folders of past runs.


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {"target_modules": "all-linear", "lora_alpha": 5, "init_lora_weights": "gaussian"}),
        (
            {},
            {
                "target_modules": ["q_proj", "up_proj", "down_proj", "embed_tokens"],
                "modules_to_save": ["lm_head", "input_layernorm"],
                "use_rslora": True,
                "rank_pattern": {"proj": 7, "^model.layers.1.mlp.up_proj": 3, "(up|q)_proj": 2},
                "alpha_pattern": {"embed_tokens": 2, r"layers\.0\..*": 11},
                "saving": True,
            },
        ),
        ({"attention_bias": True}, {"target_modules": ["v_proj"], "bias": "all"}),
        (
            {},
            {"target_modules": ["o_proj"], "layers_to_transform": [1], "init_lora_weights": "mica"},
        ),
        ({}, {"target_modules": ["lm_head"], "init_lora_weights": "nora", "saving": True}),
        ({"tie_word_embeddings": True}, {"target_modules": ["k_proj"], "saving": True}),
    ],
)
def test_a_sharded_model_of_linear_layers_merges_as_in_peft(tmp_path, model, options):
    llama(**model).save_pretrained(tmp_path / "base", max_shard_size="8KB")
    assert len(list((tmp_path / "base").glob("*.safetensors"))) > 1
    expected = merged_by_peft(llama(**model), tmp_path / "adapter", **options)
    lora.merge_safetensors(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_weights(found.state_dict(), expected)


@pytest.mark.filterwarnings("ignore:.*`tie_word_embeddings=")  # PEFT's own, which `warns` repeats.
@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_changing_one_end_of_a_tied_embedding_is_never_silent(tmp_path, task):
    llama(tie_word_embeddings=True).save_pretrained(base := tmp_path / "base")

    def merge(name, base, **options):
        model = llama(tie_word_embeddings=True)
        expected = merged_by_peft(model, tmp_path / name, task_type=task, **options)
        lora.merge_safetensors(base, tmp_path / name, out := tmp_path / f"{name}-out")
        found = transformers.AutoModelForCausalLM.from_pretrained(out)
        assert_same_weights(found.state_dict(), expected)

    with pytest.warns(LiquidJaxWarning, match="the head changes too"):
        merge("update", base, target_modules=["embed_tokens"], saving=True)
    with pytest.warns(LiquidJaxWarning, match="no lm_head.weight"):
        merge("both", base, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    one = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
    for given in (base, base / "model.safetensors"):
        with pytest.raises(LiquidJaxError, match="not the head that is tied to it"):
            merge("one", given, **one)
    assert not (tmp_path / "one-out").exists()

    untied = llama()
    untied.load_state_dict(llama(tie_word_embeddings=True).state_dict())
    untied.save_pretrained(tmp_path / "untied")
    merge("one", tmp_path / "untied", **one)


def test_a_classifier_on_a_tied_base_gains_its_head_and_no_other_tensor(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "vocab_size": 40, "num_hidden_layers": 1}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**sizes, num_attention_heads=1)
    )
    model.bert.save_pretrained(tmp_path / "base")
    options = {"task_type": "SEQ_CLS", "bias": "all", "modules_to_save": ["word_embeddings"]}
    expected = merged_by_peft(model, tmp_path / "adapter", target_modules=["query"], **options)
    with pytest.warns(LiquidJaxWarning, match="no classifier.bias, classifier.weight, so"):
        lora.merge_safetensors(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    found = files.load_file(tmp_path / "out" / "model.safetensors")
    named = {k if k.startswith("classifier") else f"bert.{k}": v for k, v in found.items()}
    assert_same_weights(named, expected)


def test_bfloat16_stays_bfloat16_and_is_the_nearest_to_pefts_float32_merge(tmp_path):
    model = llama().bfloat16()
    files.save_file(model.state_dict(), tmp_path / "base")
    exact = merged_by_peft(model.float(), tmp_path / "adapter", target_modules="all-linear")
    lora.merge_safetensors(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    for name, found in files.load_file(tmp_path / "out").items():
        assert found.dtype == torch.bfloat16
        torch.testing.assert_close(found.float(), exact.state_dict()[name], rtol=2**-8, atol=1e-8)


def test_a_square_layer_among_both_kinds_of_linear_layer_is_refused(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=8, n_layer=1, n_head=1, tie_word_embeddings=False
    )
    model = transformers.GPT2LMHeadModel(config)
    files.save_file(model.state_dict(), tmp_path / "base")
    merged_by_peft(copy.deepcopy(model), tmp_path / "a", target_modules=["attn.c_proj", "lm_head"])
    with pytest.raises(LiquidJaxError, match="which way round"):
        lora.merge_safetensors(tmp_path / "base", tmp_path / "a", tmp_path / "out")
    expected = merged_by_peft(model, tmp_path / "b", target_modules=["c_attn", "lm_head"])
    lora.merge_safetensors(tmp_path / "base", tmp_path / "b", tmp_path / "out")
    assert_same_weights(files.load_file(tmp_path / "out"), expected)


@pytest.mark.parametrize("rules", [(True, True), (False, False), (True, False)])
def test_peft_reads_what_export_writes(tmp_path, rules):
    nn = torch.nn
    inner = nn.ModuleDict({"mix": nn.Linear(6, 6), "out": nn.Linear(6, 6)})
    layers = {"table": nn.Embedding(9, 6), "mix": nn.Linear(6, 6), "out": nn.Linear(6, 1)}
    model = nn.ModuleDict(layers | {"inner": inner})
    ours = {
        f"{name}.kernel": model.get_submodule(name).weight.detach().numpy().T.copy()
        for name in ("mix", "out", "inner.mix", "inner.out")
    } | {"table.embedding": model.table.weight.detach().numpy().copy()}
    others = ["inner.mix", "table"]
    adapter = trained(ours, 4, alpha=6, rslora=rules[0], targets=others)
    adapter |= trained(ours, 2, alpha=5, rslora=rules[1], targets=lambda p: p[:3] in ("mix", "out"))
    adapter["mix.kernel"] = dataclasses.replace(adapter["mix.kernel"], alpha=1.0)
    adapter["out.kernel"] = jax.tree.map(lambda x: x.astype("bfloat16"), adapter["out.kernel"])
    lora.export_peft(tmp_path, adapter)
    found = peft.PeftModel.from_pretrained(model, tmp_path).merge_and_unload().state_dict()
    for path, expected in lora.merge(ours, adapter)[0].items():
        module, _, leaf = path.rpartition(".")
        weight = found[f"{module}.weight"].numpy()
        np.testing.assert_allclose(weight.T if leaf == "kernel" else weight, expected, atol=1e-6)


def test_an_adapter_on_pytorchs_own_weights_is_exported_the_right_way_round(tmp_path):
    model = llama()
    weights = {name: values.numpy().copy() for name, values in model.state_dict().items()}
    adapter = trained(weights, targets=["q_proj", "up_proj"])
    lora.export_peft(tmp_path, adapter)
    expected = {name: torch.tensor(w) for name, w in lora.merge(weights, adapter)[0].items()}
    assert_same_weights(
        expected, peft.PeftModel.from_pretrained(model, tmp_path).merge_and_unload()
    )


def test_pefts_adapters_can_be_combined_and_handed_back(tmp_path):
    options = {"target_modules": ["embed_tokens", "q_proj"], "rank_pattern": {"q_proj": 3}}
    expected = merged_by_peft(llama(), tmp_path / "in", lora_alpha=5, **options)
    assert is_peft(tmp_path / "in")
    assert not is_peft(tmp_path)
    adapter = lora.read_peft(tmp_path / "in").adapter
    lora.export_peft(tmp_path / "out", lora.combine([adapter, adapter], [1.5, -0.5])[0])
    found = peft.PeftModel.from_pretrained(llama(), tmp_path / "out").merge_and_unload()
    assert_same_weights(found.state_dict(), expected)


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_pefts_auto_classes_load_a_combination(tmp_path, monkeypatch, capsys, task):
    monkeypatch.chdir(tmp_path)
    for name in ("base", "other"):
        llama().save_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        expected = merged_by_peft(model, f"of-{name}", target_modules=["q_proj"], task_type=task)
    combine = "adapter combine --adapter of-base:0.5 --adapter of-other:0.5 --out both"
    assert main(combine.split()) == 0
    assert "different bases: base, other" in capsys.readouterr().err
    auto = peft.AutoPeftModelForCausalLM if task else peft.AutoPeftModel
    assert_same_weights(auto.from_pretrained("both").merge_and_unload().state_dict(), expected)


def test_every_option_of_peft_has_been_judged():
    judged = [*config.HEEDED, *config.HARMLESS, *config.REFUSED]
    defaults = peft.LoraConfig().to_dict()
    assert len(judged) == len(set(judged))
    # An option newer than these lists must be off by default, or every adapter would be refused.
    assert [name for name, value in defaults.items() if value and name not in judged] == []
    assert not any(defaults.get(name) for name in config.REFUSED)


SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 40, "num_key_value_heads": 2}
IMAGE = SIZES | {"image_size": 8, "patch_size": 4}
ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}
RENAMED = {
    "GPTNeoXForCausalLM": (SIZES | {"vocab_size": 40}, ["lm_head"]),
    "Gemma3ForConditionalGeneration": (
        {"text_config": TEXT | {"head_dim": 8}, "vision_config": IMAGE, "mm_tokens_per_image": 4},
        ["multi_modal_projector", "input_layernorm", "post_layernorm"],
    ),
    "Qwen2VLForConditionalGeneration": (
        {
            "text_config": TEXT | ROPE,
            "vision_config": {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2},
        },
        ["lm_head", "ln_q", "input_layernorm"],
    ),
    "ViTForImageClassification": (IMAGE, ["classifier", "layernorm_before"]),
}


@pytest.mark.parametrize("name", RENAMED)
def test_a_model_that_transformers_renames_merges_as_in_peft(tmp_path, name):
    kind, (sizes, saved) = getattr(transformers, name), RENAMED[name]
    torch.manual_seed(0)
    kind(kind.config_class(**copy.deepcopy(sizes))).save_pretrained(base := tmp_path / "base")
    model, stored = kind.from_pretrained(base), files.load_file(base / "model.safetensors").keys()
    assert stored - model.state_dict().keys()
    linear = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and "." in n]
    expected = merged_by_peft(model, tmp_path / "a", target_modules=linear, modules_to_save=saved)
    lora.merge_safetensors(base, tmp_path / "a", tmp_path / "out")
    assert files.load_file(tmp_path / "out/model.safetensors").keys() == stored
    assert_same_weights(kind.from_pretrained(tmp_path / "out").state_dict(), expected)


@pytest.mark.parametrize("module", ["lm_head", "input_layernorm", "norm"])
def test_a_saved_module_that_the_base_holds_under_an_unknown_name_is_refused(tmp_path, module):
    renamed = {k.replace(f"{module}.", "other."): v for k, v in llama().state_dict().items()}
    files.save_file(renamed, tmp_path / "base")
    merged_by_peft(llama(), tmp_path / "a", target_modules=["q_proj"], modules_to_save=[module])
    with pytest.raises(LiquidJaxError, match=r"under another name, such as .*other\.weight"):
        lora.merge_safetensors(tmp_path / "base", tmp_path / "a", tmp_path / "out")
    assert not (tmp_path / "out").exists()
