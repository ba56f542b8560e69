"""`--config FILE` and `--config.KEY=VALUE`."""

import ast
import re
import runpy
from collections.abc import Sequence
from typing import Any

from liquidjax import config
from liquidjax.errors import ConfigError
from liquidjax.store.paths import local_path

_PREFIX = "--config."


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The other arguments, and the overrides by dotted key."""
    rest, overrides = [], {}
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(_PREFIX):
            rest.append(argument)
            continue
        key, has_value, text = argument.removeprefix(_PREFIX).partition("=")
        text = text if has_value else next(remaining, "--")
        if text.startswith("--"):
            raise ConfigError(f"{_PREFIX}{key} needs a value, as in {_PREFIX}{key}=VALUE.")
        overrides[key] = text if _is_digits_for_text(key, text) else _literal(text)
    return rest, overrides


def stated_config(file: str | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """The keys that the file's `get_config()` or the overrides chose. An override comes last."""
    loaded = None if file is None else _load(file)
    values = config.flatten(config.flatten(loaded) | overrides)
    return {key: values[key] for key in config.stated(loaded) | config.stated(overrides)}


def _load(file: str) -> Any:
    if not (path := local_path(file)).is_file():
        raise ConfigError(f"The config file {file} does not exist, or is not a file.")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        loaded = get_config and get_config()
    except Exception as error:  # The file is the user's own code.
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"The config file {file} failed: {type(error).__name__}: {cause}"
        ) from error
    if loaded is None:
        raise ConfigError(f"The config file {file} must define get_config(), returning a config.")
    return loaded


def _is_digits_for_text(key: str, text: str) -> bool:
    """A date may be 2020, and columns may be named 1,2."""
    row = config.KEYS.get(key)
    takes_text = row is not None and row.choices is None and row.type in (str, tuple[str, ...])
    return takes_text and re.match(r"[-+.]?\d", text) is not None


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return text
