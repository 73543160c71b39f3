"""`dmeta compile`: fill the kernel cache ahead of the first run."""

import contextlib
import itertools
import os
from importlib.metadata import entry_points
from typing import Annotated

import typer

import dmeta
from dmeta.cli.output import JsonOption, emit
from dmeta.errors import InputError, suggest


def fill_cache(
    targets: Annotated[
        list[str] | None,
        typer.Argument(help="'algorithms' or the name of an application, such as 'logic'. By default all."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Compile kernels into the cache, for a container image or before a cluster job."""
    available = entry_points(group="dmeta.kernels")
    names = targets or sorted(available.names)
    for name in names:
        if name not in available.names:
            choices = ", ".join(sorted(available.names))
            raise InputError(
                f"Unknown target {name!r}; expected one of {choices}.{suggest(name, available.names)}"
            )
    from dmeta.jit.cache import CACHE_DIRECTORY

    with contextlib.suppress(OSError):
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    if not (CACHE_DIRECTORY.is_dir() and os.access(CACHE_DIRECTORY, os.W_OK)):
        raise InputError(f"Cannot write to {CACHE_DIRECTORY}. Set NUMBA_CACHE_DIR to a writable directory.")
    for name in names:
        dmeta.jit.compile_once(available[name].load())
    summary = {"targets": names, "cache_directory": str(CACHE_DIRECTORY)}
    emit(summary, f"The kernels of {', '.join(names)} are in {CACHE_DIRECTORY}.", json)


def compile_algorithms() -> None:
    """Compile every algorithm for Python objectives, and the default ones for jitted objectives too."""
    import numba

    from dmeta.algorithms import ALGORITHM_NAMES

    jitted_objectives = {
        1: numba.njit(lambda x: 0.0),
        2: numba.njit(lambda x: (0.0, 0.0)),
        3: numba.njit(lambda x: (0.0, 0.0, 0.0)),
    }
    real, categorical = dmeta.Real([0, 0], [1, 1]), dmeta.Categorical(["a", "b"])
    mixed = dmeta.Mixed({"real": real, "categorical": categorical})
    spaces = (real, dmeta.Binary(2), dmeta.Permutation(2), categorical, mixed)
    for space, objectives in itertools.product(spaces, jitted_objectives):
        dmeta.compile_kernels(dmeta.Problem(jitted_objectives[objectives], space, objectives))
        problem = dmeta.Problem(sum, space, objectives)
        for name in ALGORITHM_NAMES.values():
            algorithm = getattr(dmeta, name)()
            with contextlib.suppress(InputError):  # the algorithm does not support this problem
                dmeta.compile_kernels(problem, algorithm)
