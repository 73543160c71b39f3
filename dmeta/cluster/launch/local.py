"""A cluster of processes on this machine."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from dmeta.cluster.launch.security import (
    LOOPBACK_ADDRESS,
    NO_HTTP_ROUTES,
    create_credentials,
    store_scheduler_file,
)
from dmeta.errors import ClusterError, require_count

# By default, Dask's profiler and monitors wake each process over 100 times per second.
REDUCED_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
# By default, Dask closes a worker that is restarting 15 s after an earlier crash.
ALWAYS_RESTART = {"distributed.deploy.lost-worker-timeout": "365 days"}


@contextlib.contextmanager
def local_cluster(workers: int | None = None, threads: int | None = None) -> Iterator[Any]:
    """Start worker processes on this machine, and yield their `Client`.

    There is one worker per `threads` CPUs unless `workers` is given, and the CPUs are divided evenly unless
    `threads` is. The cluster listens on loopback, with a temporary TLS key that `dmeta.connect` finds.
    In a script, call it under `if __name__ == "__main__":`.
    """
    import dask.config
    from dask.system import CPU_COUNT
    from distributed import Client, LocalCluster

    threads = None if threads is None else require_count("threads", threads)
    workers = max(CPU_COUNT // (threads or 1), 1) if workers is None else require_count("workers", workers)
    credentials = create_credentials()
    with dask.config.set(REDUCED_MONITORING | ALWAYS_RESTART | NO_HTTP_ROUTES):
        try:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=threads or max(CPU_COUNT // workers, 1),
                host="127.0.0.1",
                protocol="tls://",
                security=credentials.to_security(),
                dashboard_address=LOOPBACK_ADDRESS,
                scheduler_kwargs={"dashboard": False},
                preload=[*dask.config.get("distributed.worker.preload"), f"{__name__}_worker"],
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
        except RuntimeError as error:
            hint = 'In a script, start the cluster under `if __name__ == "__main__":`.'
            raise ClusterError(f"The local cluster did not start: {error} {hint}") from error
        with (
            cluster,
            store_scheduler_file(cluster.scheduler_address, credentials),
            Client(cluster, direct_to_workers=True) as client,
        ):
            yield client
