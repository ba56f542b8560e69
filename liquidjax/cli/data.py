"""From the flags that name and describe data to bars."""

import contextlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from liquidjax import market
from liquidjax.errors import ConfigError, DataError
from liquidjax.market.io.options import OF_EVERY_FILE
from liquidjax.market.targets import Column
from liquidjax.market.universe.reading import ALL, read_data
from liquidjax.store.paths import local_path


def options(flags: Namespace) -> dict[str, Any]:
    """The reading flags that were given, but for --start and --end."""
    names = ("symbol", "universe", "interval", "columns", *OF_EVERY_FILE)
    return {name: value for name in names if (value := getattr(flags, name)) is not None}


def read(
    flags: Namespace, start: str | None = None, extra: Sequence[str] | None = (), **more: Any
) -> market.Bars | market.Universe:
    """--data, with the own columns `extra` and any other markets."""
    more |= {"start": start, "end": flags.end, "extra": extra, "also": other_markets(flags)}
    return read_data(flags.data, **more | options(flags))


def read_for_model(
    flags: Namespace, start: str | None = None, target: bool = True
) -> market.Bars | market.Universe:
    """With the own columns that the run's model takes, and any that it forecasts.

    Unless `target`, that one may be absent. Where it is there, it must still be named, or `vol`
    would be read as the volume. For a pooled model, the data is a universe.
    """
    from liquidjax.forecast.forecasting.forecaster import load_model  # It imports JAX.

    model = load_model(flags.run)
    needs_all = model.inputs.market_wide or (model.is_pooled and flags.symbol is None)
    columns, more = model.inputs.columns, {"universe": ALL} if needs_all else {}
    if isinstance(model.target, Column):
        with contextlib.nullcontext() if target else contextlib.suppress(DataError):
            return read(flags, start, [*columns, model.target.name], **more)
    return read(flags, start, columns, **more)


def paths(flags: Namespace) -> list[Path]:
    """The files and folders that bars are read from."""
    others = [_split_symbol(argument)[0] for argument in getattr(flags, "also", None) or ()]
    return [local_path(path) for path in (flags.data, *others)]


def other_markets(flags: Namespace) -> list[market.Bars]:
    """Each is read whole, and at its own interval."""
    shared = {name: value for name, value in options(flags).items() if name in OF_EVERY_FILE}
    others = []
    for argument in getattr(flags, "also", None) or ():
        try:
            others.append(market.read_bars(*_split_symbol(argument), extra=(), **shared))
        except DataError as error:
            raise DataError(
                f"--also {argument}: {error} Its symbol follows a colon, as in PATH:SYMBOL; for"
                " other flags of its own, save it with `liquidjax convert` first."
            ) from error
    return others


def _split_symbol(argument: str) -> tuple[str, str | None]:
    """`PATH[:SYMBOL]`. Either may hold a colon, so the path is the longest start that exists."""
    if not argument.partition(":")[0]:
        raise ConfigError("The --also path is empty. Is a shell variable unset?")
    ends = (end for end in range(len(argument), 0, -1) if argument[end : end + 1] in ("", ":"))
    end = next((end for end in ends if local_path(argument[:end]).exists()), len(argument))
    return argument[:end], argument[end + 1 :] or None
