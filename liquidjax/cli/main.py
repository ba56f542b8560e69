"""The `liquidjax` command."""

import sys
from collections.abc import Sequence

from liquidjax.cli import process
from liquidjax.cli.overrides import split_overrides
from liquidjax.cli.parser import build_parser
from liquidjax.errors import ConfigError, LiquidJaxError


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a problem that the user can mend, or 130 for Ctrl-C."""
    try:
        with process.as_a_command():
            process.write_result(_dispatch(sys.argv[1:] if arguments is None else arguments))
    except LiquidJaxError as error:
        return process.fail(2, f"error: {error}")
    except OSError as error:  # Even asking whether a path exists can fail, as without permission.
        if error.filename is None:
            raise
        return process.fail(
            2, f"error: Cannot use {error.filename}: {error.strerror}. Check the path."
        )
    except KeyboardInterrupt:
        return process.fail(130, "\nInterrupted. The same command goes on from the last save.")
    return 0


def _dispatch(arguments: Sequence[str]) -> str:
    rest, overrides = split_overrides(arguments)
    flags = build_parser().parse_args(rest)
    if overrides and "config" not in flags:
        raise ConfigError(f"`{flags.command}` takes no --config.KEY flags.")
    for name in ("data", "run", "workdir", "out", "adapter", "base"):
        if getattr(flags, name, None) == "":
            raise ConfigError(f"The {name} path is empty. Is a shell variable unset?")
    flags.overrides = overrides
    from liquidjax.cli.commands import COMMANDS  # Only now, so that --help is instant.

    return COMMANDS[flags.command](flags)
