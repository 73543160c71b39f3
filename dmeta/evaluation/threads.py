"""Build and evaluate the rows of a batch, on one thread or several. This is dmeta's only `prange`."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from dmeta.evaluation.cpu_quota import read_cpu_quota
from dmeta.jit import kernel
from dmeta.spaces import decode_rows

# Waking the pool takes about 15 microseconds, so the rows of each thread must take much longer.
MIN_SECONDS_PER_THREAD = 60e-6
_pool_lock = threading.Lock()


def count_available_threads() -> int:
    """Return the number of CPUs that Slurm, the CPU affinity and the cgroup allow this process."""
    allocated = int(os.environ.get("SLURM_CPUS_PER_TASK", numba.config.NUMBA_NUM_THREADS))
    return int(min(allocated, numba.config.NUMBA_NUM_THREADS, read_cpu_quota()))


@contextlib.contextmanager
def acquire_threads(limit: int, batch_seconds: float) -> Iterator[int]:
    """Set and yield the numba thread count, at most `limit`, for a batch that takes `batch_seconds`.

    Only one caller at a time gets more than one, because numba's workqueue pool aborts on concurrent use.
    """
    threads = min(limit, numba.config.NUMBA_NUM_THREADS, int(batch_seconds / MIN_SECONDS_PER_THREAD))
    if threads < 2 or not _pool_lock.acquire(blocking=False):
        yield 1
        return
    previous_threads = numba.get_num_threads()
    try:
        numba.set_num_threads(threads)
        yield threads
    finally:
        numba.set_num_threads(previous_threads)
        _pool_lock.release()


@register_jitable(_nrt=False)
def evaluate_rows(
    build: Any, state: Any, batch_kernel: Any, data: Any, batch: Any, start: int, stop: int
) -> None:
    """Build, decode and evaluate rows `start` to `stop`. The first `initial_row_count` are not built."""
    x, initial_row_count, coding, values, out, seed = batch
    if build is not None:
        build(state, x, max(start, initial_row_count), stop)
    if len(coding.log):
        decode_rows(coding, x, values, start, stop)
        x = values
    batch_kernel(data, x, out, start, stop, seed)


@intrinsic
def _store_on_stack(typing_context: Any, value: Any) -> Any:
    """Return a pointer to a stack copy. A `prange` body cannot capture nested tuples or functions."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot = cgutils.alloca_once(builder, context.get_data_type(value))
        context.pack_value(builder, value, arguments[0], slot)
        return slot

    return types.CPointer(value)(value), generate


@intrinsic
def _load_pointer(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.unpack_value(builder, pointer.dtype, arguments[0])

    return pointer.dtype(pointer), generate


@register_jitable(_nrt=False)
def _try_chunk(job: Any, start: int, stop: int) -> int:
    state, build, batch_kernel, data, batch = _load_pointer(job)
    try:
        evaluate_rows(build, state, batch_kernel, data, batch, start, stop)
    except Exception:
        return 1
    return 0


@register_jitable(parallel=True, _nrt=True)
def _count_failed_chunks(
    job: Any, aligned_start: int, start: int, stop: int, chunk_size: int, threads: int
) -> int:
    failures = 0
    for thread in prange(threads):
        chunk_start = aligned_start + np.int64(thread) * chunk_size
        if chunk_start < stop:
            failures += _try_chunk(job, max(chunk_start, start), min(chunk_start + chunk_size, stop))
    return failures


@kernel
def evaluate_rows_in_threads(
    build: Any,
    state: Any,
    batch_kernel: Any,
    data: Any,
    batch: Any,
    start: int,
    stop: int,
    thread_config: tuple[int, int],
) -> None:
    """Run `evaluate_rows` in parallel. `thread_config` is (thread count, row alignment of the chunks)."""
    threads, alignment = thread_config
    aligned_start = start - start % alignment
    chunk_size = -((aligned_start - stop) // (threads * alignment)) * alignment
    job = _store_on_stack((state, build, batch_kernel, data, batch))
    # `prange` discards exceptions, so a failed batch is repeated on this thread.
    if aligned_start + chunk_size >= stop or _count_failed_chunks(
        job, aligned_start, start, stop, chunk_size, threads
    ):
        evaluate_rows(build, state, batch_kernel, data, batch, start, stop)
