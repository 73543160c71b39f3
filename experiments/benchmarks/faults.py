"""Count the runs that stay correct under faults, and time the start of a cluster and a child process.

With `--slurm` it only runs a search for three times its jobs' time limit: `.ci/with-slurm python faults.py
--slurm` does so on the Slurm of the tests.
"""

import argparse
import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

import dmeta

SPACE = dmeta.Real([-5] * 10, [5] * 10)
FAULT_STATUSES = {"hang": "timeout", "segfault": "lost", "os._exit": "lost", "sys.exit": "failed"}
FAULT_PROBABILITY = 0.05
WORKER_COUNT = 3


def print_row(measure, result):
    print(f"| {measure} | {result} |", flush=True)


def select_fault(x):
    """Return the fault of a solution, or None. It depends only on `x`, so the log can be checked."""
    index = int(zlib.crc32(x.tobytes()) / 2**32 / FAULT_PROBABILITY * len(FAULT_STATUSES))
    return list(FAULT_STATUSES)[index] if index < len(FAULT_STATUSES) else None


def simulate_with_faults(x):
    time.sleep(0.02)
    match select_fault(x):
        case "hang":
            subprocess.run(["sleep", "3600"])
        case "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "os._exit":
            os._exit(1)
        case "sys.exit":
            sys.exit(1)
    return float(x @ x)


def check_faulty_run(client, seed, budget):
    """Return whether a run that loses a worker has the correct counts, and its number of failures."""
    client.wait_for_workers(WORKER_COUNT)
    target_pids = [sorted(client.run(os.getpid).values())[seed % WORKER_COUNT]]

    def kill_worker(status):
        if target_pids and status.evaluations >= budget // 3:
            os.kill(target_pids.pop(), signal.SIGKILL)

    problem = dmeta.Problem(simulate_with_faults, SPACE, timeout=1, on_error="rank_last")
    with tempfile.TemporaryDirectory() as directory:
        options = {"evaluation_log": Path(directory, "log.csv"), "callback": kill_worker, "progress": False}
        result = dmeta.minimize(problem, client=client, seed=seed, max_evaluations=budget, **options)
        log = dmeta.load_evaluations(options["evaluation_log"])
    statuses = np.array([FAULT_STATUSES.get(select_fault(x), "ok") for x in log.x.values])
    is_correct = (
        not target_pids
        and result.evaluations.sum() == budget
        and sorted(log["index"].values) == list(range(budget))
        and np.array_equal(log.status, statuses)
        and result.failures.sum() == (statuses != "ok").sum()
        and result.f.item() == min(x @ x for x in log.x.values[statuses == "ok"])
    )
    return bool(is_correct), int((statuses != "ok").sum())


def measure_faults(run_count, budget):
    with dmeta.local_cluster(WORKER_COUNT, 1) as client:
        outcomes = [check_faulty_run(client, seed, budget) for seed in range(run_count)]
    correct_count, failure_count = np.sum(outcomes, axis=0)
    print_row(
        f"Runs of {budget} evaluations with correct counts, with 5% faults and a killed worker",
        f"{correct_count} of {run_count} ({failure_count} faults)",
    )


def measure_timeout_overhead(row_count):
    problem, x = dmeta.Problem(lambda x: 0.0, SPACE, timeout=60), np.zeros((row_count, SPACE.size))
    seconds = []
    for rows in (x[:1], x):
        start_time = time.perf_counter()
        problem.evaluate(rows)
        seconds.append(time.perf_counter() - start_time)
    print_row("Cost of `timeout=`", f"{seconds[0]:.2f} s once, {seconds[1] / row_count * 1e6:.0f} µs a call")


def measure_cluster_start(repeat_count):
    code = "import dmeta\nwith dmeta.local_cluster(2): pass"
    seconds = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True)
        seconds.append(time.perf_counter() - start_time)
    print_row("A process that starts and stops a local cluster of 2", f"{statistics.median(seconds):.2f} s")


def measure_wall_time(interface):
    problem = dmeta.Problem(lambda x: time.sleep(1) or float(x @ x), SPACE)
    with (
        tempfile.TemporaryDirectory(dir=".") as directory,
        dmeta.slurm_cluster(2, walltime="1", interface=interface, log_directory=directory) as client,
    ):
        path = Path(directory, "log.csv")
        result = dmeta.minimize(problem, client=client, max_seconds=180, evaluation_log=path, progress=False)
        log = dmeta.load_evaluations(path)
    print_row(
        "A search of 180 s on 2 Slurm jobs with a time limit of 60 s",
        f"stopped by {result.stop_reason}, {result.evaluations.sum().item()} evaluations of 1 s on "
        f"{len(set(log.worker.values))} workers, {result.failures.sum().item()} failures",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--interface", default="lo", help="the network of the Slurm jobs")
    arguments = parser.parse_args()
    logging.getLogger("dmeta").setLevel(logging.ERROR)
    print("| Measure | Result |\n|---|---|")
    if arguments.slurm:
        measure_wall_time(arguments.interface)
    else:
        measure_cluster_start(1 if arguments.quick else 5)
        measure_timeout_overhead(10_000)
        measure_faults(1 if arguments.quick else 20, 120)
