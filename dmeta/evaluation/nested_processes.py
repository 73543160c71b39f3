"""Let an objective use `multiprocessing` in a process that received it by pickling."""

import multiprocessing
import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


def allow_multiprocessing() -> None:
    """Allow child processes in this process, and let them receive the functions of a script or notebook."""
    multiprocessing.current_process().daemon = False  # Dask's workers are daemons, which may have no children
    ForkingPickler.reducer_override = _reduce_main_definition  # type: ignore[method-assign]


def _reduce_main_definition(pickler: Any, value: Any) -> Any:
    """Pickle by value what the caller's `__main__` defined, since this process has another `__main__`."""
    if isinstance(value, types.FunctionType | type) and value.__module__ == "__main__":
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented
