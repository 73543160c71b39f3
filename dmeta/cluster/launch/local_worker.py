"""The Dask preload module of the workers of `local_cluster`, restarted ones included."""

import contextlib
import gc
import os
import signal
from typing import Any

import psutil

from dmeta.evaluation.nested_processes import allow_multiprocessing


def dask_setup(worker: Any) -> None:
    """Keep the terminal's Ctrl-C from the worker and the objective's programs: only the driver handles it."""
    allow_multiprocessing()
    if os.name == "posix":
        os.setsid()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def dask_teardown(worker: Any) -> None:
    """Terminate the programs that an unfinished evaluation started."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.terminate()
    gc.freeze()  # collecting numba's objects would delay the exit by half a second
