"""A scheduler and two workers on three test hosts, each a network namespace."""

import os
import shutil
import subprocess
import sys

import pytest
import xarray
from distributed import Security
from helpers import (
    assert_same_search,
    make_qubo,
    read_evaluation_counts,
    wait_until,
    write_script,
)

import dmeta

HEAD, WORKERS = "10.99.0.1", {"left": "10.99.0.2", "right": "10.99.0.3"}


def get_namespace(name):
    return f"dmeta-{os.getpid()}-{name}"


def run_ip(name, command):
    subprocess.run(["ip", "-n", get_namespace(name), *command.split()], check=True)


@pytest.fixture
def start_process(tmp_path):
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", get_namespace("head")]).returncode:
        pytest.skip("needs iproute2 and permission to create network namespaces")
    for command in (
        "link set lo up",
        "link add net type bridge",
        f"address add {HEAD}/24 dev net",
        "link set net up",
    ):
        run_ip("head", command)
    for name, address in WORKERS.items():
        subprocess.run(["ip", "netns", "add", get_namespace(name)], check=True)
        run_ip("head", f"link add {name} type veth peer name net netns {get_namespace(name)}")
        run_ip("head", f"link set {name} master net up")
        for command in ("link set lo up", f"address add {address}/24 dev net", "link set net up"):
            run_ip(name, command)
    keys = Security.temporary()
    (tmp_path / "cert").write_text(keys.tls_ca_file)
    (tmp_path / "key").write_text(keys.tls_client_key)
    tls = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": "cert"}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        tls |= {f"TLS__{role}__CERT": "cert", f"TLS__{role}__KEY": "key"}
    env = os.environ | {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in tls.items()}
    started = []

    def start_process(name, *command):
        command = ["ip", "netns", "exec", get_namespace(name), sys.executable, *command]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env | {"DASK_DMETA__SILENCE": "3s"}))
        return started[-1]

    yield start_process
    for process in started:
        process.kill()
        process.wait()
    for name in ("head", *WORKERS):
        subprocess.run(["ip", "netns", "delete", get_namespace(name)], check=True)


def test_a_run_over_tls_survives_a_network_partition(start_process, tmp_path):
    dask_options = [
        "--interface",
        "net",
        "--protocol",
        "tls",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    start_process("head", "-m", "dask", "scheduler", "--port", "8786", *dask_options)
    for name in WORKERS:
        start_process(
            name, "-m", "dask", "worker", f"tls://{HEAD}:8786", "--no-nanny", "--nthreads", "1", *dask_options
        )
    options = {"islands": 2, "seed": 1, "synchronous": True, "max_evaluations": 8000}
    script = f"""
        from distributed import Client
        client = Client("tls://{HEAD}:8786", timeout=90)
        client.wait_for_workers(2)
        dmeta.minimize(make_qubo(0.001), client=client, checkpoint="run.npz",
            **{options}).to_netcdf("result.nc")
    """
    process = start_process("head", write_script(tmp_path, script))
    wait_until(lambda: min(read_evaluation_counts(tmp_path / "run.npz")) > 0)
    run_ip("head", "link set right down")
    assert process.wait(120) == 0
    result = xarray.load_dataset(tmp_path / "result.nc")
    assert result.recoveries.sum() >= 1
    assert all(worker.startswith(f"tls://{WORKERS['left']}:") for worker in result.worker.values)
    assert_same_search(result, dmeta.minimize(make_qubo(), **options))
