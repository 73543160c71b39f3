"""The command line, and the components from which applications build their subcommands.

An application registers a `typer.Typer` from `command_group` in the entry-point group `dmeta.commands`.
Nothing here imports NumPy until a command runs, so that `--help` is fast.
"""

from dmeta.cli.output import JsonOption, OutputOption, OverwriteOption, command_group, emit, prepare_output
from dmeta.cli.search import Search, searching

__all__ = [
    "JsonOption",
    "OutputOption",
    "OverwriteOption",
    "Search",
    "command_group",
    "emit",
    "prepare_output",
    "searching",
]
