"""The `dmeta` command."""

import atexit
import gc
import logging
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Annotated

import typer

import dmeta
from dmeta.cli.compile import fill_cache
from dmeta.cli.output import command_group
from dmeta.cli.status import show_status
from dmeta.errors import DmetaError, InputError

COMMANDS: dict[str, Callable[..., None]] = {"compile": fill_cache, "status": show_status}


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dmeta {dmeta.__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Imports create millions of objects and no garbage. Scanning them would take a third of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    app = command_group("Distributed metaheuristics on Dask actors and numba.")
    app.callback()(_parse_global_options)
    for name, command in COMMANDS.items():
        app.command(name)(command)
    applications = entry_points(group="dmeta.commands")
    command_name = sys.argv[1] if len(sys.argv) > 1 else None
    selected = [entry for entry in applications if entry.name == command_name]
    for entry in selected or ([] if command_name in COMMANDS else applications):
        app.add_typer(entry.load(), name=entry.name)
    log = logging.getLogger("dmeta")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="dmeta")
    except (DmetaError, OSError) as error:
        has_filename = isinstance(error, OSError) and error.filename is not None
        message = f"{error.filename}: {error.strerror}." if has_filename else error  # type: ignore[union-attr]
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
