"""For absl scripts. It imports inside its functions, as the command does."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def as_script(default_config: str | os.PathLike | None = None) -> Iterator[None]:
    """Makes the `app.run(main)` inside it behave as the `liquidjax` command does.

    Bad input, a mistyped config key or a lack of memory ends in one line and status 2, and Ctrl-C
    in status 130. A warning takes one line. Unless JAX is already imported, compiled programs are
    kept for the next run.

    Args:
        default_config: The default of the script's `--config`. Given to `DEFINE_config_file`, it
            would be loaded there, and a mistyped `--config.KEY` would end in a traceback.

    Returns:
        A context manager.
    """
    import logging

    from absl import flags

    from liquidjax.cli import main, process

    for library in ("jax", "matplotlib"):  # Absl turns every library's INFO on.
        logging.getLogger(library).setLevel(logging.WARNING)
    try:
        with process.as_a_command(muted=()):
            if default_config is not None:
                flags.FLAGS.set_default("config", os.fspath(default_config))
            yield
    except KeyboardInterrupt:
        sys.exit(process.fail(130, main.INTERRUPTED))
    except Exception as error:
        message = main.explain(error) or _explain_config(error, flags.FLAGS.is_parsed())
        if message is None:
            raise
        sys.exit(process.fail(2, f"error: {message}"))


def _explain_config(error: Exception, is_parsed: bool) -> str | None:
    # ml-collections tells of a file that it cannot open only when the config is used.
    if isinstance(error, OSError) and str(error).startswith("Configuration is not available"):
        return f"Cannot open the config file. {' '.join(str(error.__cause__ or error).split())}"
    if is_parsed:
        return None
    cause = error.__context__ if isinstance(error, AttributeError) else error
    if isinstance(cause, KeyError):  # Its text suggests the key that was meant.
        return f"Unknown config key {' '.join(str(cause.args[0]).split())}"
    return f"Cannot build the config: {type(error).__name__}: {' '.join(str(error).split())}"
