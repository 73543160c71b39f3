"""The one function that dmeta submits as a task, and the boundary around user code on a worker.

The scheduler unpickles every task, so this module must not import numba, which would block it.
"""

import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

from dmeta.errors import ClusterError, DmetaError


class WorkerInterrupt(DmetaError):
    """User code on a worker raised KeyboardInterrupt. The driver raises KeyboardInterrupt in its place."""


def submit_task(
    client: Any, function: Any, *arguments: bytes | int, key: str, worker: str, actor: bool = False
) -> Any:
    """Submit `function` pinned to `worker`. Pass strings as bytes, since Dask can mistake them for keys."""
    name = f"{function.__module__}:{function.__name__}".encode()
    return client.submit(run_task, name, *arguments, key=key, workers=[worker], actor=actor)


def run_task(name: bytes, *arguments: Any) -> Any:
    """Import the function or class `name` and call it."""
    return call_guarded(lambda: pkgutil.resolve_name(name.decode())(*arguments))


def call_guarded[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, and raise only DmetaError: SystemExit or KeyboardInterrupt would stop the worker."""
    try:
        return function(*arguments)
    except BaseException as error:
        raise make_portable_error(error) from None


def make_portable_error(error: BaseException) -> DmetaError:
    """Return an exception that any process can unpickle, with the traceback of `error` as a note."""
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, KeyboardInterrupt):
        error = WorkerInterrupt()
    elif not isinstance(error, DmetaError):
        error = ClusterError(f"A worker failed with {type(error).__name__}: {error}")
    if "\nOn the worker:" not in trace:
        error.add_note(f"\nOn the worker:\n{trace}")
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
