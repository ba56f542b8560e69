"""The `liquidjax` command. It imports inside its functions, where Ctrl-C is already handled."""

import atexit
import errno
import gc
import sys
from argparse import Namespace
from collections.abc import Sequence

INTERRUPTED = "\nInterrupted. Run the same command again: a search goes on from its last save."
_TRAINING_COMMANDS = (
    *("tune", "train", "refit", "adapt", "walk-forward"),
    *("sensitivity", "optimizers"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a problem that the user can mend, or 130 for Ctrl-C."""
    if arguments is None:  # Python's last collections would spend half a second on the libraries.
        atexit.register(gc.freeze)
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        from liquidjax.cli import process

        return process.fail(130, INTERRUPTED)


def _run(arguments: Sequence[str]) -> int:
    from liquidjax.cli import process

    try:
        with process.as_a_command():
            process.write_result(_dispatch(arguments))
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        return process.fail(2, f"error: {message}")
    return 0


def explain(error: Exception) -> str | None:
    """What to tell the user, or None if the fault is not one that they can mend."""
    from liquidjax.cli import process
    from liquidjax.errors import LiquidJaxError

    if process.is_out_of_memory(error):
        return (
            "Out of memory. Nothing already saved is lost. Free some memory or raise its limit, or"
            " use fewer bars, smaller networks or a lower --config.swarm.memory_mb."
        )
    if isinstance(error, LiquidJaxError | ChildProcessError):
        return str(error)
    if isinstance(error, OSError):
        if error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT):
            where = error.filename or "a file"
            return f"Cannot write {where}: {error.strerror}. Make room, or raise the limit."
        if error.filename is not None:  # Even asking whether a path exists can fail.
            return f"Cannot use {error.filename}: {error.strerror}. Check the path."
    return None


def _dispatch(arguments: Sequence[str]) -> str:
    from liquidjax.cli import process
    from liquidjax.cli.overrides import split_overrides
    from liquidjax.cli.parser import build_parser
    from liquidjax.errors import ConfigError

    rest, overrides = split_overrides(arguments)
    flags = build_parser().parse_args(rest)
    if overrides and "config" not in flags:
        raise ConfigError(f"`{flags.command}` takes no --config.KEY flags.")
    _check_paths(flags)
    flags.overrides = overrides
    if flags.command not in _TRAINING_COMMANDS:
        process.take_gpu_memory_as_needed()
    from liquidjax.cli.commands import COMMANDS  # Only now, so that --help is instant.

    return COMMANDS[flags.command](flags)


def _check_paths(flags: Namespace) -> None:
    """Before any work is done."""
    from liquidjax.errors import ConfigError
    from liquidjax.store.paths import local_path

    for name in ("data", "run", "workdir", "out", "adapter", "base", "forecasts"):
        if (path := getattr(flags, name, None)) == "":
            raise ConfigError(f"The {name} path is empty. Is a shell variable unset?")
        if path is not None:
            local_path(path)
