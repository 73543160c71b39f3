"""Atomic file writes and exclusive locks."""

import contextlib
import errno
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dmeta.errors import InputError

if TYPE_CHECKING:
    import filelock
    import xarray

# 524 is the kernel's ENOTSUPP, which has no name in `errno`.
_FLOCK_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
_LEASE_SECONDS = 15.0


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_netcdf(dataset: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Write `dataset` to `path` atomically. A full disk raises OSError and leaves `path` unchanged."""
    from xarray.backends import H5NetCDFStore

    # In memory, since HDF5 crashes after a failed write. With a Dask client, xarray's lock needs a path.
    buffer = io.BytesIO()
    with H5NetCDFStore.open(buffer, mode="w", lock=threading.Lock()) as store:
        dataset.dump_to_store(store)
    with replacing(Path(path)) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


@contextlib.contextmanager
def claiming(path: Path) -> Iterator[None]:
    """Create `path.parent` and hold an exclusive lock on `path`. Raise InputError if it is already locked.

    On a file system without `flock` the lock is a lease, which expires 15 s after its process is killed.
    """
    import filelock

    lock_path = path.with_name(f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = _acquire_lock(lock_path)
    except filelock.Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it, or use a different path.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock_path.unlink()  # before the release, so that it is never another process's lock
        lock.release()


def _acquire_lock(lock_path: Path) -> filelock.BaseFileLock:
    import filelock

    lock: filelock.BaseFileLock = filelock.FileLock(lock_path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        # The library's own fallback never expires the lock of a process that was killed on another node.
        lock = filelock.SoftFileLease(lock_path.with_suffix(".lease"), lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=_LEASE_SECONDS + 5)
    return lock
