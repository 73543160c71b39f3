"""A cluster of MPI ranks, through dask-mpi."""

import contextlib
import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from dmeta.cluster.launch.local import REDUCED_MONITORING
from dmeta.cluster.launch.security import LOOPBACK_ADDRESS, NO_HTTP_ROUTES, create_credentials
from dmeta.errors import ClusterError
from dmeta.evaluation.cpu_quota import read_cpu_quota

SCHEDULER_RANK, CLIENT_RANK, FIRST_WORKER_RANK = 0, 1, 2
SIGTERM_GRACE_SECONDS = 8
# The environment variables in which launchers state the number of ranks.
RANK_COUNT_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


@contextlib.contextmanager
def mpi_cluster(
    interface: str | None = None, threads: int | None = None, timeout: float = 120
) -> Iterator[Any]:
    """Turn the ranks of `mpiexec` into a Dask cluster, and yield its `Client` once all workers have joined.

    Rank 0 becomes the scheduler and ranks from 2 the workers; they exit when the block ends. Only rank 1
    runs the block and what follows. Ranks connect over TLS, on loopback if they share one machine and else on
    `interface`. Unless `threads` is given, a machine's CPUs are divided among its workers.
    """
    world = _initialize_mpi()
    import dask.config
    from distributed import Client

    hosts = world.allgather(socket.gethostname())
    if interface is None and len(set(hosts)) == 1:
        interface = _find_loopback_interface()
    logging.getLogger("distributed").setLevel(logging.WARNING)
    # The key reaches the other ranks through MPI, so it needs no shared file system.
    credentials = world.bcast(create_credentials() if world.rank == SCHEDULER_RANK else None, SCHEDULER_RANK)
    with dask.config.set(REDUCED_MONITORING | NO_HTTP_ROUTES | credentials.to_dask_config()):
        if not _run_rank(world, interface, threads or _compute_cpu_share(world)):
            sys.exit(0)
        try:
            client = Client(timeout=timeout, direct_to_workers=True)
            client.wait_for_workers(world.size - FIRST_WORKER_RANK, timeout=timeout)
        except OSError as error:
            _abort_job(
                world, f"The ranks cannot reach each other ({error}). Pass their network as interface=."
            )
        try:
            yield client
        finally:
            _shut_down_cluster(client)


def _initialize_mpi() -> Any:
    # MPI only starts the cluster, so it needs no shared memory. MPICH's outlives a killed job, and then
    # hangs the same job when Slurm queues it again.
    os.environ.setdefault("MPIR_CVAR_NOLOCAL", "1")
    try:
        import dask_mpi  # noqa: F401
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ClusterError(
            f"MPI cannot be loaded ({str(error).splitlines()[0]}). Load your site's MPI, and install "
            'dmeta with its mpi extra: pip install ".[mpi]" in a clone.'
        ) from None
    world = MPI.COMM_WORLD
    launched_count = next(
        (int(os.environ[name]) for name in RANK_COUNT_VARIABLES if name in os.environ), world.size
    )
    if launched_count > world.size:
        raise ClusterError(
            f"{launched_count} ranks were launched, but each sees only {world.size}: the launcher and "
            "mpi4py use different MPIs. Launch with the mpiexec of mpi4py's MPI, or with srun --mpi=pmi2."
        )
    if world.size <= FIRST_WORKER_RANK:
        if world.rank:
            sys.exit(0)  # one message is enough, and a failing rank could truncate it
        raise ClusterError(
            f"MPI needs at least 3 ranks (scheduler, client and a worker), but has {world.size}. "
            "Launch with, for example, mpiexec -n 4."
        )
    return world


def _find_loopback_interface() -> str:
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if any(a.address == "127.0.0.1" for a in addresses))


def _compute_cpu_share(world: Any) -> int:
    """Divide this rank's CPUs, or its Slurm task's, among the workers that may run on them."""
    import psutil

    process = psutil.Process()
    cpus = frozenset(
        process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count())
    )
    affinities = world.allgather((socket.gethostname(), cpus))[FIRST_WORKER_RANK:]
    local = [other for host, other in affinities if host == socket.gethostname()]
    limits = [read_cpu_quota() // max(len(local), 1)] if read_cpu_quota() < math.inf else []
    if task_cpu_count := os.environ.get("SLURM_CPUS_PER_TASK"):
        # srun makes each rank a task, but mpiexec starts several ranks inside one.
        node_cpu_count = os.environ.get("SLURM_CPUS_ON_NODE", task_cpu_count)
        limits += [int(task_cpu_count), int(node_cpu_count) // max(len(local), 1)]
    else:
        limits += [len(cpus) // max(sum(bool(cpus & other) for other in local), 1)]
    return max(int(min(limits)), 1)


def _run_rank(world: Any, interface: str | None, threads: int) -> bool:
    """Run the scheduler or a worker until the cluster closes. The client's rank returns True at once."""
    import dask_mpi

    if world.rank != CLIENT_RANK:
        # Launchers signal every rank, and kill all when one exits. The client needs time to save.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(SIGTERM_GRACE_SECONDS))
    try:
        return dask_mpi.initialize(
            interface=interface,
            nthreads=threads,
            protocol="tls",
            memory_limit=0,
            dashboard=False,
            dashboard_address=LOOPBACK_ADDRESS,
            worker_options={"dashboard_address": LOOPBACK_ADDRESS},
            exit=False,
        )
    except Exception as error:
        _abort_job(world, f"Rank {world.rank} cannot join the cluster: {error.__cause__ or error}")


def _abort_job(world: Any, message: str) -> NoReturn:
    # The other ranks would wait for this one indefinitely.
    print(f"Error: {message}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # lets the launcher forward the message
    world.Abort(1)
    os._exit(1)  # some MPIs return from Abort before the launcher acts


def _shut_down_cluster(client: Any) -> None:
    """Stop all ranks. Logging is disabled first, since each would log the exit of the others as an error."""
    with contextlib.suppress(OSError):
        client.run(_disable_logging)
        client.run_on_scheduler(_disable_logging)
        _disable_logging()
        client.shutdown()


def _disable_logging() -> None:
    for name in ("distributed", "tornado", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
