"""Time every feature through Python, the command line, a local cluster and MPI, with peak memory.

Each case runs in a new process, with kernels cached, on generated inputs that nothing was tuned on. A Python
case is timed on its second call. Large is about ten times small, so their ratio shows how a path grows.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dmeta
import dmeta_automaton
import dmeta_circuit
import dmeta_functions
import dmeta_logic

SEED = 4242
EVALUATIONS = 100_000
NETWORKS = {"small": (125, 500, 64), "large": (1250, 5000, 640)}  # species, gates, conditions
BIN = Path(sys.executable).parent
# A child's peak memory starts at its parent's, so a small process starts each command.
LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def load_logic(size):
    return dmeta_logic.load(f"{size}.sif", f"{size}.csv")


def prepare_search(problem, algorithm, evaluations=EVALUATIONS, **options):
    fixed = {"seed": SEED, "threads": 1, "progress": False, "max_evaluations": evaluations}
    return functools.partial(dmeta.minimize, problem, algorithm, **fixed, **options)


def prepare_resume(islands):
    def run():
        with tempfile.TemporaryDirectory() as directory:
            for evaluations in (24 * islands, 48 * islands):
                prepare_search(
                    problem, None, evaluations, islands=islands, checkpoint=Path(directory, "run.npz")
                )()

    problem = dmeta_functions.trap(400, shifted=True)
    return run


def prepare_indicators(points):
    front = dmeta_functions.DTLZ(2).evaluate(np.random.default_rng(SEED).uniform(0.49, 0.51, (points, 12)))
    names = ("hypervolume_jmetal", "igd", "epsilon_additive", "generalised_spread")
    return lambda: [getattr(dmeta.indicators, name)(front, front[::2]) for name in names]


def generate_cases():
    """Return each Python case's label and a function of the size, and of 1 or 10, that sets it up."""
    yield (
        "Read and preprocess a network: 500 gates x 64 conditions; 5,000 x 640",
        lambda s, k: lambda: load_logic(s),
    )
    for algorithm in (
        dmeta.AntColony(),
        dmeta.AntColony(local_search=False),
        dmeta.Genetic(local_search=False),
    ):
        label = f"{type(algorithm).__name__}{'' if algorithm.local_search else ' as published'}"
        yield (
            f"{label} on them, 10,000 evaluations",
            lambda s, k, a=algorithm: prepare_search(load_logic(s), a, 10_000),
        )
    for algorithm in (dmeta.Annealing(), dmeta.DifferentialEvolution()):
        yield (
            f"{type(algorithm).__name__} on Ackley: 100 variables; 1,000",
            lambda s, k, a=algorithm: prepare_search(dmeta_functions.ackley(100 * k, shifted=True), a),
        )
    for name in ("NSGA2", "NSGA2r", "NSGA2a", "MOEAD", "AbYSS"):
        for objectives in (2, 5):
            yield (
                f"{name} on DTLZ2, {objectives} objectives: 30,000 evaluations, population 300; 3,000",
                lambda s, k, n=name, m=objectives: prepare_search(
                    dmeta_functions.DTLZ(2, m), getattr(dmeta, n)(population=300 * k), 30_000
                ),
            )
    yield (
        "A plain Python objective that does nothing: 10 variables; 100",
        lambda s, k: prepare_search(dmeta.Problem(lambda x: 1.0, dmeta.Real([0] * 10 * k, 1)), None),
    )
    yield (
        "Automaton, 256 evaluations: 25 x 25 cells; 79 x 79",
        lambda s, k: prepare_search(
            dmeta_automaton.enzyme_kinetics(size=round(25 * k**0.5), replicates=2), dmeta.NSGA2(256), 256
        ),
    )
    yield (
        "Circuit fit: 3,000 evaluations; 30,000",
        lambda s, k: prepare_search(dmeta_circuit.load("example"), None, 3000 * k),
    )
    yield "Four indicators, 3 objectives: 300 points; 3,000", lambda s, k: prepare_indicators(300 * k)
    yield "Save and resume a checkpoint: 20 islands; 200", lambda s, k: prepare_resume(20 * k)
    yield (
        "A study of tiny runs: 100; 1,000",
        lambda s, k: functools.partial(
            dmeta.study,
            dmeta_functions.one_max(),
            runs=100 * k,
            max_evaluations=240,
            threads=1,
            progress=False,
        ),
    )


def measure_process(command, **environment):
    """Return a command's output, seconds and the peak memory of its largest process."""
    launch = [sys.executable, "-S", "-c", LAUNCHER, *command]
    completed = subprocess.run(launch, capture_output=True, text=True, env=os.environ | environment)
    if completed.returncode:
        raise SystemExit(f"Failed: {command}\n{completed.stderr}")
    *out, seconds, kilobytes = completed.stdout.split()
    return out, float(seconds), int(kilobytes) / 1e3


def measure_command(command, repeats=2, **environment):
    """Return the best of the repeats, since the first may compile."""
    seconds, megabytes = min(measure_process(command, **environment)[1:] for _ in range(repeats))
    return f"{seconds:.2f} s, {megabytes:.0f} MB"


def measure_commands():
    dmeta_command = [BIN / "dmeta"]
    print("\n| Whole command | In-process | `--workers 2` | `mpiexec -n 4` |\n|---|---|---|---|")
    print(f"| `import dmeta` | {measure_command([sys.executable, '-c', 'import dmeta'])} | | |")
    print(f"| `dmeta --help` | {measure_command([*dmeta_command, '--help'])} | | |")
    first = measure_command(
        [*dmeta_command, "logic", "train", "example"], repeats=1, NUMBA_CACHE_DIR="empty-cache"
    )
    print(f"| `dmeta logic train example`, compiling | {first} | | |")
    for line in (
        "logic train example",
        "logic train large.sif large.csv --max-evaluations 100000",
        "logic family example --tolerance 0",
        "circuit fit example --max-evaluations 30000 --output fit --overwrite",
        "automaton optimize --max-evaluations 1200",
    ):
        command = [*dmeta_command, *line.split(), "--seed", str(SEED), "--threads", "1"]
        cells = [measure_command(command), measure_command([*command, "--workers", "2"])]
        cells.append(measure_command([BIN / "mpiexec", "-n", "4", *command, "--mpi"]))
        print(f"| `dmeta {line}` | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the small Python cases")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        number, size = options.case
        run = list(generate_cases())[int(number)][1](size, 10 if size == "large" else 1)
        run()
        start_time = time.perf_counter()
        run()
        print(time.perf_counter() - start_time)
        return
    script = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for size, shape in NETWORKS.items():
            synthetic = dmeta_logic.generate(*shape, seed=SEED)
            Path(f"{size}.sif").write_text(dmeta_logic.format_sif(synthetic.prior))
            Path(f"{size}.csv").write_text(dmeta_logic.format_midas(synthetic.experiment))
        print(f"| In Python, {EVALUATIONS:,} evaluations unless stated | Small | Large |\n|---|---|---|")
        for number, (label, _) in enumerate(generate_cases()):
            sizes = ["small"] if options.quick else ["small", *NETWORKS]  # the first may compile
            runs = [measure_process([sys.executable, script, "--case", str(number), size]) for size in sizes][
                -2:
            ]
            cells = [f"{float(out[0]):.3f} s, {megabytes:.0f} MB" for out, _, megabytes in runs]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)
        if not options.quick:
            measure_commands()


if __name__ == "__main__":
    main()
