"""The Dask preload module of the workers of `slurm_cluster`, which do not inherit its configuration."""

from typing import Any

from dmeta.cluster.dask_compat import stop_http_server
from dmeta.evaluation.nested_processes import allow_multiprocessing


def dask_setup(worker: Any) -> None:
    """Close the HTTP port, which would show the worker's metrics to other users of the node."""
    stop_http_server(worker)
    allow_multiprocessing()
