"""The disk cache of compiled kernels: one file for each cache key."""

import contextlib
import logging
import os
import pickle
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import serialize
from numba.core.compiler import CompileResult

CACHE_DIRECTORY = Path(numba.config.CACHE_DIR or platformdirs.user_cache_path("dmeta") / "kernels")

log = logging.getLogger("dmeta")


def load_kernel(name: str, target_context: Any) -> Any:
    """Return the cached CompileResult `name`, or None if its file is missing or damaged."""
    try:
        payload = zlib.decompress((CACHE_DIRECTORY / name).read_bytes())  # verifies a checksum
    except OSError, zlib.error:
        return None
    return CompileResult._rebuild(target_context, *pickle.loads(payload))


def save_kernel(name: str, result: Any) -> None:
    """Cache a CompileResult, unless it holds addresses of this process or the directory is not writable."""
    if result.lifted or result.library.has_dynamic_globals:
        return
    partial_path = CACHE_DIRECTORY / f"{name}.{uuid.uuid4().hex}.partial"
    try:
        partial_path.write_bytes(zlib.compress(serialize.dumps(result._reduce()), level=0))
        partial_path.replace(CACHE_DIRECTORY / name)
    except OSError as error:
        log.debug("Cannot cache %s in %s: %s", name, CACHE_DIRECTORY, error)
        with contextlib.suppress(OSError):
            partial_path.unlink()


def is_cached(name: str) -> bool:
    return os.access(CACHE_DIRECTORY / name, os.R_OK)


@contextlib.contextmanager
def lock_kernel(name: str, blocking: bool = True) -> Iterator[bool]:
    """Keep other processes from compiling `name`, and yield whether the lock is held.

    The lock only saves work, so a directory without write permission or `flock` is no error.
    """
    with contextlib.ExitStack() as stack:
        is_locked = False
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context((CACHE_DIRECTORY / f"{name}.lock").open("ab"))
            fcntl.flock(lock_file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
