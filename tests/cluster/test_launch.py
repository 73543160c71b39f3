"""Starting clusters, with mocks in place of Slurm and MPI."""

import datetime
import os
import socket
import types

import dask.config
import pytest
from cryptography import x509
from dask_jobqueue.slurm import SLURMJob

import dmeta
from dmeta.cluster.launch import mpi, security
from dmeta.cluster.launch.slurm import build_cluster_options


def build_job_script(cpus=None, **given):
    options = build_cluster_options(cpus, given)
    del options["scheduler_options"], options["shared_temp_directory"]
    return SLURMJob("tcp://127.0.0.1:1", name="worker", **options).job_script()


def test_a_job_has_a_thread_for_each_cpu_and_no_implicit_time_limit():
    script = build_job_script(2)
    assert all(text in script for text in ("--cpus-per-task=2", "--nthreads 2", "--mem=2G", "-J dmeta"))
    assert "--nworkers" not in script
    assert "#SBATCH -t" not in script
    assert "#SBATCH -t 00:30:00" in build_job_script(walltime="00:30:00")


def test_jobqueue_yaml_applies_unless_an_argument_overrides_it(tmp_path, monkeypatch):
    (tmp_path / "jobqueue.yaml").write_text(
        "jobqueue: {slurm: {name: fit, cores: 8, processes: 2, job-mem: 9G, walltime: '00:30:00', queue: gpu,"
        " worker-extra-args: [--lifetime, 1h], job-directives-skip: [-n 1], scheduler-options: {port: 1234}}}"
    )
    monkeypatch.setattr(dask.config, "paths", [str(tmp_path)])
    collect = dask.config.collect
    monkeypatch.setattr(dask.config, "collect", lambda: collect([str(tmp_path)]))
    configured = dask.config.collect()["jobqueue"]["slurm"]
    with dask.config.set({f"jobqueue.slurm.{name}": value for name, value in configured.items()}):
        script, overridden = build_job_script(), build_job_script(3, memory="1GiB", walltime="5")
        assert build_cluster_options(None, {})["scheduler_options"]["port"] == 1234
    header = ["-J fit", "-p gpu", "--cpus-per-task=8", "--mem=9G", "-t 00:30:00"]
    assert [line.removeprefix("#SBATCH ") for line in script.splitlines() if "#SBATCH" in line] == header
    assert all(text in script for text in ("--nthreads 4", "4.50GiB", "--lifetime 1h", "--no-dashboard"))
    assert all(text in overridden for text in ("task=3", "--nthreads 3", "--mem=1G", "-t 5", "-p gpu"))


def test_a_refused_job_raises_the_message_of_sbatch(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 'sbatch: error: invalid partition' >&2; exit 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(security, "get_key_directory", lambda: tmp_path / "keys")
    with (
        pytest.raises(dmeta.ClusterError, match=r"accept the job: sbatch: error: invalid partition$"),
        dmeta.slurm_cluster(2, scheduler_options={"host": "127.0.0.1"}),
    ):
        pass
    assert not list((tmp_path / "keys").iterdir())


@pytest.mark.parametrize(
    ("environment", "quota", "expected"),
    [
        ({}, float("inf"), 4),
        ({}, 8, 2),
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "8"}, float("inf"), 2),  # mpiexec in one task
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "48"}, float("inf"), 8),  # a task for each rank
        ({"SLURM_CPUS_PER_TASK": "2"}, float("inf"), 1),
    ],
)
def test_four_mpi_workers_divide_the_cpus_that_they_share(monkeypatch, environment, quota, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(mpi, "read_cpu_quota", lambda: quota)
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: range(16), raising=False)
    remote = (f"not-{socket.gethostname()}", frozenset(range(16)))
    world = types.SimpleNamespace(allgather=lambda own: [own] * 6 + [remote])
    assert mpi._compute_cpu_share(world) == expected


def test_the_certificate_is_valid_on_a_node_with_a_wrong_clock():
    certificate = x509.load_pem_x509_certificate(security.create_credentials().certificate.encode())
    now, skew = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=2)
    assert certificate.not_valid_before_utc < now - skew < now + skew < certificate.not_valid_after_utc
