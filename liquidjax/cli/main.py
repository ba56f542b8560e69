"""The `liquidjax` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from liquidjax.cli.overrides import split_overrides
from liquidjax.cli.parser import build_parser
from liquidjax.errors import ConfigError, LiquidJaxError, LiquidJaxWarning


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a problem that the user can mend, or 130 for Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", LiquidJaxWarning)
            warnings.showwarning = _show_warning
            text = _dispatch(sys.argv[1:] if arguments is None else arguments)
        if text:
            print(text, flush=True)
    except LiquidJaxError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from the last save.", file=sys.stderr)
        return 130
    return 0


def _dispatch(arguments: Sequence[str]) -> str:
    rest, overrides = split_overrides(arguments)
    flags = build_parser().parse_args(rest)
    if overrides and "config" not in flags:
        raise ConfigError(f"`{flags.command}` takes no --config.KEY flags.")
    flags.overrides = overrides
    _keep_compiled_programs()
    from liquidjax.cli.commands import COMMANDS  # Only now, so that --help is instant.

    return COMMANDS[flags.command](flags)


def _keep_compiled_programs() -> None:
    """Turns JAX's persistent cache on, unless the user, or a program that calls us, has its say."""
    if "jax" not in sys.modules:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "liquidjax"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # A cache that cannot be used costs time and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
