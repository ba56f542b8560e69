"""Adapters in the layout of Hugging Face's PEFT, read and written without PyTorch.

PEFT stores both factors transposed, as `lora_A [rank, in]` and `lora_B [out, rank]`.
"""

import collections
import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from liquidjax.errors import ConfigError, DataError
from liquidjax.lora.adapter import Adapter, Factors, check_values
from liquidjax.lora.paths import listing
from liquidjax.lora.peft.config import CONFIG_FILE, WEIGHTS_FILE, PeftConfig
from liquidjax.lora.peft.tensor_file import FLOATS, Tensor, TensorFile
from liquidjax.store.atomic import creating
from liquidjax.store.paths import local_path

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.(?P<part>lora_[AB]\.weight|lora_embedding_[AB])")
# With bias="all", PEFT saves a module of `modules_to_save` again under its wrapper's inner names.
_WRAPPED = re.compile(r"\.(original_module|modules_to_save)\.")
_LINEAR = ("lora_A.weight", "lora_B.weight")
_EMBEDDING = ("lora_embedding_A", "lora_embedding_B")


@dataclasses.dataclass(frozen=True, eq=False)
class PeftAdapter:
    """An adapter, as read from PEFT's format.

    Attributes:
        adapter: The factors, under "MODULE.kernel" or "MODULE.embedding". Both are `[in, out]`.
        replacements: Whole tensors that take the place of the base's, by name. Not yet read.
        config: The options.
        path: The folder.
    """

    adapter: Adapter
    replacements: dict[str, Tensor]
    config: PeftConfig
    path: Path


def is_peft(path: str | os.PathLike) -> bool:
    """Whether a folder is meant to be in PEFT's format, whole or not."""
    return any((local_path(path) / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE))


def read_peft(path: str | os.PathLike) -> PeftAdapter:
    """Reads an adapter that PEFT's `save_pretrained` wrote, in safetensors.

    Args:
        path: Its folder.

    Returns:
        What the folder holds. The factors are its `.adapter`.
    """
    path = local_path(path)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (path / name).is_file():
            raise DataError(
                f"{path} is not a whole PEFT adapter: it has no {name}. Give the folder that"
                " save_pretrained wrote, in safetensors, or export the adapter first."
            )
    config = PeftConfig.read(path / CONFIG_FILE)
    modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    replacements = {}
    for key, tensor in TensorFile.open(path / WEIGHTS_FILE).tensors.items():
        name = key.removeprefix(_PREFIX)
        if factor := _FACTOR.fullmatch(name):
            modules[factor["module"]][factor["part"]] = tensor
        elif ".lora_" in name:
            raise DataError(f"{path} holds {key}, which is not plain LoRA. Merge it with PEFT.")
        elif not _WRAPPED.search(name):
            replacements[name.replace(".base_layer.", ".")] = tensor
    if not modules:
        raise DataError(f"{path / WEIGHTS_FILE} holds no LoRA factors. Save the adapter again.")
    adapter = {}
    for module, parts in sorted(modules.items()):
        leaf = "embedding" if _EMBEDDING[0] in parts else "kernel"
        adapter[f"{module}.{leaf}"] = _factors(path, module, parts, config)
    check_values(adapter)
    return PeftAdapter(adapter, replacements, config, path)


def export_peft(
    path: str | os.PathLike,
    adapter: Adapter,
    *,
    base_name: str | None = None,
    fan_in_fan_out: bool = False,
) -> None:
    """Writes a new folder that PEFT's `from_pretrained` reads, whole or not at all.

    Args:
        path: The folder, which must be absent or empty.
        adapter: The target "a.b.kernel" `[in, out]` becomes the linear module "a.b", as does
            "a.b.weight", which is stored as in the PyTorch model. "a.b.embedding" is a table.
        base_name: PEFT's `base_model_name_or_path`.
        fan_in_fan_out: Whether the PyTorch model stores its weights `[in, out]`, as GPT-2 does.
    """
    labels = {"base_model_name_or_path": base_name and str(base_name)}
    write_peft(path, adapter, bool(fan_in_fan_out), labels)


def write_peft(
    path: str | os.PathLike, adapter: Adapter, fan_in_fan_out: bool, labels: dict[str, Any]
) -> None:
    """As `export_peft`. `labels` are the options that say what model the adapter is for."""
    check_values(adapter)
    modules = {_module(target): factors for target, factors in adapter.items()}
    if not adapter or "" in modules or len(modules) < len(adapter):
        raise ConfigError(
            "PEFT needs at least one target, each in a module of its own;"
            f" got {listing(map(repr, adapter)) or 'none'}."
        )
    tensors = {}
    for target, factors in adapter.items():
        if target.endswith(".weight") and not fan_in_fan_out:
            factors = factors.transposed()
        parts = _EMBEDDING if target.endswith(".embedding") else _LINEAR
        for part, values in zip(parts, (factors.a, factors.b), strict=True):
            tensors[f"{_PREFIX}{_module(target)}.{part}"] = np.ascontiguousarray(values.T)
    options = _options(modules) | labels | {"fan_in_fan_out": fan_in_fan_out}
    with creating(local_path(path)) as folder:
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(json.dumps(options, indent=2) + "\n")
        (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))


def _factors(path: Path, module: str, parts: dict[str, Tensor], config: PeftConfig) -> Factors:
    if tuple(sorted(parts)) not in (_LINEAR, _EMBEDDING):
        raise DataError(
            f"{path} is incomplete: {module} has {listing(parts)}, not an A with its B."
            " Save the adapter again."
        )
    a, b = (parts[part] for part in sorted(parts))
    if not all(len(part.shape) == 2 and part.dtype in FLOATS for part in (a, b)):
        raise DataError(
            f"{path}: the factors of {module} are {a.dtype} {a.shape} and {b.dtype} {b.shape}. Only"
            " floating-point linear layers and embeddings are supported, not convolutions."
        )
    if not a.shape[0] == b.shape[1] == config.rank(module):
        raise DataError(
            f"{path}: the config gives {module} rank {config.rank(module)}, but its factors are"
            f" {a.shape} and {b.shape}. Use the config that was saved with them."
        )
    return Factors(
        a.values().reshape(a.shape).T,
        b.values().reshape(b.shape).T,
        config.alpha(module),
        config.options["use_rslora"],
        float(config.options["lora_dropout"]),
    )


def _module(target: str) -> str:
    return re.sub(r"(^|\.)(kernel|weight|embedding)$", "", target)


def _options(modules: Adapter) -> dict[str, Any]:
    # PEFT has one scaling rule and one dropout for all. Where the rules differ, alpha makes up.
    rslora = all(factors.rslora for factors in modules.values())
    ranks = {name: factors.rank for name, factors in modules.items()}
    alphas = {
        name: float(f.alpha) if f.rslora == rslora else f.scale * f.rank
        for name, f in modules.items()
    }
    rank, rank_pattern = _usual_and_others(ranks)
    alpha, alpha_pattern = _usual_and_others(alphas)
    return {
        "peft_type": "LORA",
        # A list would also take every module whose name only ends in one of these.
        "target_modules": "|".join(map(re.escape, sorted(modules))),
        "r": rank,
        "rank_pattern": rank_pattern,
        "lora_alpha": alpha,
        "alpha_pattern": alpha_pattern,
        "use_rslora": rslora,
        "lora_dropout": float(min(factors.dropout for factors in modules.values())),
        "inference_mode": True,
    }


def _usual_and_others(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    return usual, {f"^{re.escape(name)}": value for name, value in values.items() if value != usual}
