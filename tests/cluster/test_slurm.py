import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import xarray
from helpers import assert_same_search, assert_valid_result, make_qubo, start_script, wait_until, write_script

import dmeta

SCRIPTS = Path(__file__).parents[2] / "experiments" / "cluster"
pytestmark = pytest.mark.skipif(
    "DMETA_TEST_SLURM" not in os.environ, reason="needs the test Slurm: run .ci/with-slurm pytest as root"
)


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


def test_the_sbatch_script_resumes_across_a_real_time_limit(tmp_path):
    script = """
        with dmeta.mpi_cluster() as client:
            options = {"islands": 2, "seed": 1, "synchronous": True, "max_evaluations": 3200}
            result = dmeta.minimize(make_qubo(0.02), client=client, checkpoint="run.npz", **options)
            result.to_netcdf("result.nc")
    """  # at least 64 s on its one worker
    limits = ["--ntasks=3", "--time=1", "--signal=B:USR1@10", "--output=log"]
    command = [SCRIPTS / "resume.sbatch", sys.executable, write_script(tmp_path, script)]
    job = run_command("sbatch", "--parsable", *limits, *command, cwd=tmp_path)
    wait_until(lambda: not run_command("squeue", "--noheader", "--job", job), 300)
    log = (tmp_path / "log").read_text()
    assert "queueing again" in log
    assert "JobState=COMPLETED" in run_command("scontrol", "show", "job", job), log
    result = xarray.load_dataset(tmp_path / "result.nc")
    assert_same_search(result, dmeta.minimize(make_qubo(), islands=2, seed=1, max_evaluations=3200))


def test_a_run_waits_for_queued_jobs_and_replaces_a_cancelled_one(tmp_path, monkeypatch):
    import concurrent.futures

    import dask.config

    monkeypatch.chdir(tmp_path)
    energy = make_qubo(0.001).function

    def count_started_islands(dask_worker):
        actors = dask_worker.state.actors.values()
        return sum(getattr(actor, "_version", None) is not None for actor in actors)

    def count_listening_ports():
        return sum(connection.status == "LISTEN" for connection in psutil.Process().net_connections())

    def record_job(x):
        (tmp_path / f"job-{os.environ.get('SLURM_JOB_ID')}").touch()
        return energy(x) - 1000 * (tmp_path / "stop").exists()

    with (
        dask.config.set({"dmeta.worker-timeout": "1s"}),
        dmeta.slurm_cluster(2, cpus=2, interface="lo", job_extra_directives=["--hold"]) as client,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        problem = dmeta.Problem(record_job, make_qubo().space)
        run = pool.submit(dmeta.minimize, problem, client=client, islands=2, target=-500, max_seconds=200)
        wait_until(lambda: len(client.cluster.workers) == 2)
        jobs = [wait_until(lambda job=job: job.job_id) for job in client.cluster.workers.values()]
        assert not concurrent.futures.wait([run], 3).done
        for job in jobs:
            run_command("scontrol", "release", job)
            wait_until((tmp_path / f"job-{job}").exists)
        run_command("scancel", jobs[0])
        wait_until(lambda: len(client.nthreads()) == 1)
        wait_until(lambda: list(client.run(count_started_islands).values()) == [2])
        assert client.run(count_listening_ports).popitem()[1] == 1  # TLS only, no HTTP
        jobs += wait_until(lambda: {job.job_id for job in client.cluster.workers.values()} - {None, *jobs})
        run_command("scontrol", "release", jobs[2])
        wait_until((tmp_path / f"job-{jobs[2]}").exists)
        (tmp_path / "stop").touch()
        result = run.result()
    assert_valid_result(result.isel(solution=[0]).assign(f=result.f[:1] + 1000))
    assert result.recoveries.sum() == 1
    assert (result.threads == 2).all()
    assert all(worker.startswith("tls://") for worker in result.worker.values)
    wait_until(lambda: not run_command("squeue", "--noheader", "--jobs", ",".join(jobs)))


def test_jobs_that_die_at_once_are_bounded_and_their_log_is_shown(tmp_path):
    prologue = [f"echo started >> {tmp_path}/starts", "echo 'module: not found' >&2", "exit 1"]
    with (
        dmeta.slurm_cluster(
            1, interface="lo", job_script_prologue=prologue, log_directory=tmp_path
        ) as client,
        pytest.raises(dmeta.ClusterError, match=r"(?s)before its worker connected.*\.err.*module: not found"),
    ):
        dmeta.minimize(make_qubo(), client=client)
    assert (tmp_path / "starts").read_text().count("started") == 3


def test_sigterm_cancels_queued_jobs_and_deletes_the_key(tmp_path):
    script = """
        with dmeta.slurm_cluster(2, interface="lo", job_name="terminated", job_extra_directives=["--hold"]):
            print(flush=True)
            time.sleep(300)
    """
    list_jobs = functools.partial(run_command, "squeue", "--noheader", "--name=terminated")
    with start_script(tmp_path, script, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}) as process:
        process.stdout.readline()
        jobs, key_paths = list_jobs().splitlines(), list((tmp_path / "dmeta/keys").iterdir())
        process.terminate()
    assert (len(jobs), len(key_paths), process.returncode) == (2, 2, -signal.SIGTERM)
    assert not list_jobs()
    assert not list((tmp_path / "dmeta/keys").iterdir())


def test_the_slurm_cluster_script(tmp_path):
    options = ["--jobs", "2", "--seconds", "1", "--interface", "lo"]
    assert "Best score 0.00" in run_command(
        sys.executable, SCRIPTS / "slurm_cluster.py", *options, cwd=tmp_path
    )
    assert not [path for path in tmp_path.iterdir() if "key" in path.name]


def test_ranks_that_do_not_see_each_other_report_the_cause():
    command = [
        "srun",
        "--mpi=none",
        "-n3",
        sys.executable,
        "-m",
        "dmeta",
        "logic",
        "train",
        "example",
        "--mpi",
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode != 0
    assert "3 ranks were launched, but each sees only 1" in process.stderr
