"""What `liquidjax walk-forward` does with its flags."""

import shlex
from argparse import Namespace

import liquidjax
from liquidjax.cli import data
from liquidjax.cli.overrides import stated_config
from liquidjax.config import own_columns


def run(flags: Namespace) -> str:
    config = stated_config(flags.config, flags.overrides)
    bars = data.read(flags, flags.start, own_columns(config))
    walk = liquidjax.walk_forward(
        bars, config, flags.workdir, first=flags.first, every=flags.every, update=flags.update
    )
    model, adapter = walk.latest
    latest = shlex.join([str(model), *(("--adapter", str(adapter)) if adapter else ())])
    return (
        f"\n{walk}\nSaved in {walk.path}. Its report.html has the charts."
        f"\nThe model now in force, for `predict`: {latest}"
    )


def report(flags: Namespace) -> str:
    from liquidjax.forecast.walk_forward.result import Walk  # It imports JAX.

    return f"Wrote {Walk(flags.run).write_report()}."
