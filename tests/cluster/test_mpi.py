import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xarray
from helpers import assert_same_search, make_qubo, write_script

import dmeta

BIN = Path(sys.executable).parent
MPIEXEC = shutil.which("mpiexec", path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec, which the test extra installs")


def run_mpiexec(ranks, *command, cwd):
    command = [MPIEXEC, "-n", str(ranks), *command]
    # Keeps MPI's own traffic in shared memory.
    env = os.environ | {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo"}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


def test_a_script_runs_over_tls_and_keeps_its_exit_code(tmp_path):
    script = """
        with dmeta.mpi_cluster(threads=2) as client:
            options = {"islands": 3, "seed": 1, "synchronous": True, "max_evaluations": 3000}
            result = dmeta.minimize(make_qubo(), client=client, **options)
            result.to_netcdf("result.nc")
            list_hosts = lambda node: [s.getsockname()[0] for s in node.http_server._sockets.values()]
            worker_hosts = client.run(lambda dask_worker: list_hosts(dask_worker)).values()
            scheduler_hosts = client.run_on_scheduler(lambda dask_scheduler: list_hosts(dask_scheduler))
            print(json.dumps(sum(worker_hosts, scheduler_hosts)))
            sys.exit(3)
    """
    process = run_mpiexec(4, sys.executable, write_script(tmp_path, script), cwd=tmp_path)
    assert process.returncode == 3
    assert "Traceback" not in process.stderr
    assert json.loads(process.stdout) == ["127.0.0.1"] * 3
    result = xarray.load_dataset(tmp_path / "result.nc")
    assert_same_search(result, dmeta.minimize(make_qubo(), islands=3, seed=1, max_evaluations=3000))
    assert len(set(result.worker.values)) == 2
    assert all(worker.startswith("tls://127.0.0.1:") for worker in result.worker.values)
    assert (result.threads == 2).all()


def test_a_script_may_start_dask_mpi_itself(tmp_path):
    script = """
        import dask_mpi, distributed
        dask_mpi.initialize(interface="lo", dashboard=False, dashboard_address="127.0.0.1:0")
        result = dmeta.minimize(make_qubo(), client=distributed.Client(), islands=2, max_evaluations=2000)
        print(result.evaluations.sum().item())
    """
    process = run_mpiexec(4, sys.executable, write_script(tmp_path, script), cwd=tmp_path)
    assert (process.returncode, process.stdout) == (0, "2000\n")


def test_the_command_line_prints_one_answer(tmp_path):
    arguments = ["logic", "train", "example", "--mpi", "--json", "--threads", "1"]
    process = run_mpiexec(4, sys.executable, "-m", "dmeta", *arguments, cwd=tmp_path)
    assert process.returncode == 0
    assert "Traceback" not in process.stderr
    assert json.loads(process.stdout)["islands"] == 2


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (2, ["example"], "at least 3 ranks"),
        (3, ["example", "--interface", "nowhere0"], "nowhere0"),
        (3, ["missing.sif", "missing.csv"], "missing.sif"),
    ],
)
def test_invalid_arguments_end_all_ranks_with_a_message(tmp_path, ranks, arguments, message):
    process = run_mpiexec(
        ranks, sys.executable, "-m", "dmeta", "logic", "train", "--mpi", *arguments, cwd=tmp_path
    )
    assert process.returncode != 0
    assert message in process.stderr
    assert "Traceback" not in process.stderr
