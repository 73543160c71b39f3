"""Time whole commands with an empty kernel cache and again with a full one, and print a Markdown table."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

SCRIPT = """
import dmeta
problem = dmeta.Problem(lambda x: float(x @ x), dmeta.Real([-5] * 4, [5] * 4))
print(dmeta.minimize(problem, max_evaluations=5000, seed=1).f.item())
"""
COMMANDS = (
    "logic train example",
    "logic family example --tolerance 0",
    "logic trade-off example --max-evaluations 20000",
    "circuit fit example --max-evaluations 3000",
    "automaton optimize --max-evaluations 600",
)


def measure_seconds(arguments: list[str], directory: str, environment: dict[str, str]) -> float:
    start_time = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, env=environment, cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the script and `logic train`")
    options = parser.parse_args()
    cases = {"A script that minimises a Python function": ["-c", SCRIPT]}
    for line in COMMANDS[:1] if options.quick else COMMANDS:
        cases[f"`dmeta {line}`"] = ["-m", "dmeta", *line.split(), "--seed", "1"]
    print("| Whole command | Empty cache | Full cache |\n|---|---|---|")
    for label, arguments in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": directory}
            first, second = (measure_seconds(arguments, directory, environment) for _ in range(2))
        print(f"| {label} | {first:.1f} s | {second:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
