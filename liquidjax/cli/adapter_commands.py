"""What each `liquidjax adapter ACTION` does with its flags."""

import json
from argparse import Namespace
from collections.abc import Callable, Sequence

from liquidjax.errors import ConfigError
from liquidjax.forecast.adapters import files
from liquidjax.report import adapters as text
from liquidjax.store.paths import local_path


def inspect(flags: Namespace) -> str:
    found = files.inspect(flags.adapter)
    return (
        json.dumps(found, indent=2, allow_nan=False) if flags.json else text.inspection_text(found)
    )


def merge(flags: Namespace) -> str:
    report = files.merge(flags.base, *_scaled(flags.adapters), flags.out, flags.scale)
    return f"{text.merge_text(report)}\nSaved in {flags.out}."


def combine(flags: Namespace) -> str:
    targets = files.combine(*_scaled(flags.adapters), flags.out, flags.rank)
    return f"{text.combination_text(targets)}\nSaved in {flags.out}."


def export(flags: Namespace) -> str:
    files.export(flags.adapter, flags.out, flags.fan_in_fan_out)
    return f"Saved in {flags.out}, in PEFT's format."


ACTIONS: dict[str, Callable[[Namespace], str]] = {
    "inspect": inspect,
    "merge": merge,
    "combine": combine,
    "export": export,
}


def _scaled(arguments: Sequence[str]) -> tuple[list[str], list[float]]:
    pairs = list(map(_split_scale, arguments))
    if not all(path for path, _ in pairs):
        raise ConfigError("An adapter's path is empty. Is a shell variable unset?")
    return [path for path, _ in pairs], [scale for _, scale in pairs]


def _split_scale(argument: str) -> tuple[str, float]:
    """`DIR[:SCALE]`. A folder's own name may hold a colon, as a time does."""
    path, colon, scale = argument.rpartition(":")
    if not colon or local_path(argument).exists():
        return argument, 1.0
    try:
        return path, float(scale)
    except ValueError:
        if local_path(path).exists():
            raise ConfigError(f"The scale in {argument} must be a number, as in DIR:0.5.") from None
        return argument, 1.0
