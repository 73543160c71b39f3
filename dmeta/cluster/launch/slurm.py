"""A cluster of Slurm jobs."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dmeta.cluster.launch.local import ALWAYS_RESTART
from dmeta.cluster.launch.security import (
    LOOPBACK_ADDRESS,
    NO_HTTP_ROUTES,
    create_credentials,
    create_key_directory,
    store_scheduler_file,
)
from dmeta.cluster.launch.termination import call_on_termination
from dmeta.errors import require_count

DEFAULT_MEMORY = "2GB"


@contextlib.contextmanager
def slurm_cluster(
    jobs: int,
    cpus: int | None = None,
    memory: str | None = None,
    interface: str | None = None,
    **options: Any,
) -> Iterator[Any]:
    """Submit `jobs` Slurm jobs of one worker with `cpus` CPUs each, and yield their `Client` immediately.

    `options` go to `dask_jobqueue.SLURMCluster`: `queue`, `account`, `walltime` and so on. What is not given
    comes from `jobqueue.yaml`, and else is 1 CPU, 2 GB and the partition's default time limit. Jobs that end
    during a search are replaced. If sbatch accepts no job, a `ClusterError` has its message.

    All connections use TLS with a temporary key. The jobs read it from a private directory in the user's
    cache directory, or in `shared_temp_directory`, which the compute nodes must mount.
    """
    import dask.config
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob
    from distributed import Client

    from dmeta.cluster.launch.slurm_jobs import JobMonitor, ReplaceableJob

    job_count, credentials = require_count("jobs", jobs), create_credentials()
    options = build_cluster_options(cpus, {"memory": memory, "interface": interface, **options})
    has_own_key = "security" not in options
    with contextlib.ExitStack() as stack:
        parent = os.path.expandvars(options.get("shared_temp_directory") or create_key_directory())
        key_directory = tempfile.TemporaryDirectory(dir=Path(parent).expanduser().absolute())
        options["shared_temp_directory"] = stack.enter_context(key_directory)
        stack.enter_context(call_on_termination(key_directory.cleanup))
        stack.enter_context(dask.config.set(ALWAYS_RESTART))
        options.setdefault("security", credentials.to_security())
        options["job_cls"] = type("SlurmJob", (ReplaceableJob, options.get("job_cls", SLURMJob)), {})
        # A dashboard that the caller enables keeps Dask's routes.
        with dask.config.set({} if options["scheduler_options"]["dashboard"] else NO_HTTP_ROUTES):
            cluster = stack.enter_context(SLURMCluster(**options))
        if has_own_key:
            stack.enter_context(store_scheduler_file(cluster.scheduler_address, credentials))
        client = stack.enter_context(Client(cluster))
        cluster.job_monitor = monitor = stack.enter_context(JobMonitor(cluster))
        stack.enter_context(call_on_termination(monitor.cancel_jobs))
        monitor.submit_jobs(job_count)
        yield client


def build_cluster_options(cpus: int | None, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `SLURMCluster`: `given`, else the user's settings, else dmeta's defaults."""
    from dask.utils import parse_bytes
    from dask_jobqueue.slurm import slurm_format_bytes_ceil

    options = {name: value for name, value in given.items() if value is not None or name == "security"}
    if cpus is not None:
        cpus = require_count("cpus", cpus)
        options = {"cores": cpus, "processes": 1, "job_cpu": cpus} | options
    if "memory" in options:  # a configured `job-mem` would override it
        options.setdefault("job_mem", slurm_format_bytes_ceil(parse_bytes(options["memory"])))
    settings = _read_user_settings(options.get("config_name", "slurm")) | options
    processes, job_memory = settings.get("processes", 1), str(settings.get("job_mem", ""))
    has_memory_unit = job_memory[-1:].isalpha()
    defaults = {
        "cores": settings.get("job_cpu", processes),
        "processes": processes,
        "memory": f"{job_memory.removesuffix('B')}iB" if has_memory_unit else DEFAULT_MEMORY,
        "job_name": "dmeta",
        "shared_temp_directory": None,
    }
    worker_arguments = ["--no-dashboard", "--dashboard-address", LOOPBACK_ADDRESS]
    worker_arguments += ["--preload", f"{__name__}_worker"]
    scheduler_options = {"dashboard_address": LOOPBACK_ADDRESS, "dashboard": False}
    # dask-jobqueue would request 30 minutes.
    skipped_directives = [] if "walltime" in settings else ["#SBATCH -t "]
    return {
        **{name: settings.get(name, default) for name, default in defaults.items()},
        **options,
        "scheduler_options": scheduler_options | settings.get("scheduler_options", {}),
        "worker_extra_args": [*worker_arguments, *settings.get("worker_extra_args", ())],
        "job_directives_skip": [*skipped_directives, *settings.get("job_directives_skip", ())],
    }


def _read_user_settings(config_name: str) -> dict[str, Any]:
    """Return the settings that are not just dask-jobqueue's defaults, by their parameter names."""
    import dask.config

    key = f"jobqueue.{config_name}"
    defaults = dask.config.merge(*dask.config.defaults)["jobqueue"]["slurm"]
    in_files = dask.config.get(key, None, dask.config.collect()) or {}
    return {
        "job_name" if name == "name" else name.replace("-", "_"): value
        for name, value in dask.config.get(key).items()
        if value is not None and (name in in_files or value != defaults.get(name))
    }
