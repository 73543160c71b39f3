"""Declare kernels and compile them."""

import contextlib
import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from dmeta.jit import cache, status
from dmeta.jit.dispatcher import EntryPoint, Kernel


def kernel(function: Any = None, *, allocates: bool = False, variant: str = "", **options: Any) -> Any:
    """Compile a function with numba, without the GIL and cached on disk.

    Unless it `allocates`, it counts no references, which makes passing tuples of arrays free;
    it must then neither create nor return an array. A `variant` gets a cache of its own.
    Other options are those of `numba.njit`.
    """
    if function is None:
        return functools.partial(kernel, allocates=allocates, variant=variant, **options)
    if numba.config.DISABLE_JIT:
        return function
    # Without a value, `fastmath` would be inherited from whichever caller is compiled first.
    defaults = {"nopython": True, "nogil": True, "error_model": "numpy", "fastmath": False, "_nrt": allocates}
    dispatcher = Kernel(function, options.pop("locals", None), defaults | options)
    dispatcher.variant = variant
    return dispatcher


@functools.cache
def specialise(generic: Any, arguments: tuple[Any, ...]) -> Any:
    """Compile a kernel for argument types that include functions, and return a dispatcher for just those."""
    special = Kernel(generic.py_func, generic.locals, generic.targetoptions)
    special.compile(arguments)
    return special


def function_type(function: Any, *arguments: Any) -> Any:
    """Compile `function` for these argument types, and return the type that passes it by address."""
    function.compile(arguments)
    return numba.types.FunctionType(function.overloads[arguments].signature)


def is_compiled(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Return whether this process or the cache has the kernel `function` for these argument types."""
    return EntryPoint(function, arguments).is_available


def compile_once[T](load: Callable[[], T]) -> T:
    """Call `load`, and name each kernel that it has to compile.

    Processes that share the cache compile each kernel only once between them.
    """
    token = status.is_reporting.set(True)
    try:
        return load()
    finally:
        status.is_reporting.reset(token)


@global_compiler_lock
def compile_concurrently(signatures: Iterable[tuple[Any, tuple[Any, ...]]]) -> None:
    """Fill the cache for pairs of a kernel and its argument types, in parallel processes.

    This only saves time: a kernel that it skips is compiled on first use. Other functions are ignored.
    """
    entry_points = [
        EntryPoint(function, arguments)
        for function, arguments in signatures
        if isinstance(function, Kernel) and arguments not in function.overloads
    ]
    missing = [entry_point for entry_point in entry_points if not entry_point.is_available]
    missing.sort(key=lambda entry_point: -entry_point.size_estimate)
    # A fork is safe only with one thread. Dask workers share the list through the locks instead.
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    # One more process than CPUs keeps all busy when a few kernels take most of the time.
    cpu_count = os.process_cpu_count() or 1
    process_count = min(len(missing), cpu_count + 1) if can_fork and cpu_count > 1 else 1
    child_ids = []
    with contextlib.suppress(OSError):  # a limit on memory or processes
        for _ in range(process_count - 1):
            child_ids.append(_fork_compiler(missing))
    _compile_unlocked(missing)
    for child_id in child_ids:
        with contextlib.suppress(ChildProcessError):  # the program may ignore SIGCHLD
            os.waitpid(child_id, 0)


def _compile_unlocked(entry_points: Sequence[EntryPoint]) -> None:
    """Compile the entry points that no other process has taken."""
    for index, entry_point in enumerate(entry_points, 1):
        with cache.lock_kernel(entry_point.cache_name, blocking=False) as is_locked:
            status.report_compilation(f"{index}/{len(entry_points)} {entry_point.label}")
            if is_locked and not entry_point.is_available:
                entry_point.compile_result()


def _fork_compiler(entry_points: Sequence[EntryPoint]) -> int:
    """Start a process that compiles into the cache. The parent repeats a compilation that fails."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about idle BLAS threads
        child_id = os.fork()
    if child_id == 0:
        try:
            logging.disable()
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # do not hold the parent's file locks
            _compile_unlocked(entry_points)
        finally:
            os._exit(0)
    return child_id
