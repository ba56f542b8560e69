"""The command line: flags in, one library call, text out."""

from liquidjax.cli.script import as_script

__all__ = ["as_script"]
