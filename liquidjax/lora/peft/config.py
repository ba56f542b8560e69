"""PEFT's `adapter_config.json`: each option is heeded, known to be harmless, or refused by name."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from liquidjax.errors import ConfigError, check_number
from liquidjax.lora.peft.tensor_file import read_json

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# With the value that PEFT assumes where one is left out.
HEEDED: dict[str, Any] = {
    "peft_type": "LORA",
    "r": 8,
    "lora_alpha": 8,
    "lora_dropout": 0.0,
    "use_rslora": False,
    "fan_in_fan_out": False,
    "rank_pattern": {},
    "alpha_pattern": {},
    "modules_to_save": [],
    "init_lora_weights": True,
    "base_model_name_or_path": "",
    "task_type": "",
    "auto_mapping": {},
}
HARMLESS = {
    # Labels.
    *("inference_mode", "peft_version", "revision", "runtime_config"),
    # They chose what to train, and the saved tensors show the outcome.
    *("bias", "exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"),
    # Details of an option that is judged by itself.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
}
REFUSED = {
    "alora_invocation_tokens": "the update applies to some tokens only",
    "arrow_config": "it routes each token among several adapters",
    "ensure_weight_tying": "it shares one update among tied tensors",
    "kasa_config": "it truncates the base and learns singular values",
    "layer_replication": "it changes the model's layers",
    "lora_bias": "it adds a bias to the update",
    "megatron_config": "its layers are split among devices",
    "monteclora_config": "it samples its factors",
    "target_parameters": "it adapts bare parameters, not modules",
    "trainable_token_indices": "it trains single rows of an embedding",
    "use_bdlora": "its factors are block-diagonal",
    "use_dora": "it rescales the updated weights",
    "use_qalora": "it pools the inputs of a quantized layer",
    "velora_config": "its layers hold more than two factors",
}
# The others (PiSSA, OLoRA, LoftQ and so on) rewrite the base, which then is not the published one.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclasses.dataclass(frozen=True)
class PeftConfig:
    """The content of an `adapter_config.json`."""

    options: dict[str, Any]  # Every name in `HEEDED`, checked.

    @classmethod
    def read(cls, path: Path) -> "PeftConfig":
        given = read_json(path)
        options = {k: HEEDED[k] if given.get(k) is None else given[k] for k in HEEDED}
        try:
            _check_supported(given | options)
            _check_values(options)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        return cls(options)

    @property
    def predicts_tokens(self) -> bool:
        """Whether the adapted model ends in a language head. PEFT names its task or its class."""
        model = self.options["task_type"] or self.options["auto_mapping"].get("base_model_class")
        return str(model).endswith(("LM", "LMHeadModel", "Generation"))

    def is_saved_whole(self, name: str) -> bool:
        """Whether a tensor is in one of `modules_to_save`, which PEFT trains as copies."""
        return any(f"{module}." in name for module in self.options["modules_to_save"])

    def rank(self, module: str) -> int:
        return _look_up(self.options["rank_pattern"], module, self.options["r"])

    def alpha(self, module: str) -> float:
        return float(_look_up(self.options["alpha_pattern"], module, self.options["lora_alpha"]))


def _look_up(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """The value of the first pattern that matches the whole name or a dotted suffix of it."""
    return next(
        (value for key, value in patterns.items() if _regex(key).fullmatch(module)), default
    )


def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")


def _check_supported(options: dict[str, Any]) -> None:
    if options["peft_type"] != "LORA":
        raise ConfigError(f"peft_type is {options['peft_type']!r}, and only 'LORA' is supported.")
    # PEFT writes every option, and a new one is off (null, false or empty) unless it was asked for.
    active = [name for name, on in options.items() if on and name not in {*HEEDED, *HARMLESS}]
    unknown = "it is unknown here, and may change the update"
    reasons = [f"{name} is not supported: {REFUSED.get(name, unknown)}" for name in active]
    if (start := options["init_lora_weights"]) not in _PLAIN_STARTS:
        reasons.append(f"init_lora_weights={start!r} is not supported: it may rewrite the base")
    if reasons:
        raise ConfigError(f"{'; '.join(reasons)}. Merge this adapter with PEFT itself.")


def _check_values(options: dict[str, Any]) -> None:
    for name, default in HEEDED.items():
        kind = type(default)
        is_checked_by_type = kind in (bool, dict, list) and name != "init_lora_weights"
        if is_checked_by_type and not isinstance(options[name], kind):
            raise ConfigError(f"{name} must be a {kind.__name__}; got {options[name]!r}.")
    check_number("r (the rank)", options["r"], whole=True, at_least=1)
    check_number("lora_alpha", options["lora_alpha"])
    check_number("lora_dropout", options["lora_dropout"], at_least=0, below=1)
    for pattern, rank in options["rank_pattern"].items():
        check_number(f"rank_pattern[{pattern!r}]", rank, whole=True, at_least=1)
    for pattern, alpha in options["alpha_pattern"].items():
        check_number(f"alpha_pattern[{pattern!r}]", alpha)
    for pattern in (*options["rank_pattern"], *options["alpha_pattern"]):
        try:
            _regex(pattern)
        except re.error as error:
            raise ConfigError(f"{pattern!r} is not a regular expression: {error}.") from error
