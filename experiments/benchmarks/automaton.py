"""Time the enzyme automaton as searches call it, and print a Markdown table."""

import argparse
import statistics

import dmeta
import dmeta_automaton

POPULATION = 300
PROBLEM = dmeta_automaton.enzyme_kinetics(replicates=2)


def measure_milliseconds(algorithm: dmeta.Algorithm, evaluations: int, threads: int = 1) -> float:
    """Return the wall time of an evaluation in a whole search, the algorithm's own work included."""
    result = dmeta.minimize(
        PROBLEM, algorithm, max_evaluations=evaluations, threads=threads, seed=1, progress=False
    )
    return 1000 * result.attrs["seconds"] / int(result["evaluations"].sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, and less precise figures")
    repeats, generations = (1, 3) if parser.parse_args().quick else (15, 10)
    evaluations = generations * POPULATION

    nsga2 = dmeta.NSGA2(population=POPULATION)
    for threads in (1, 2):
        measure_milliseconds(nsga2, POPULATION, threads)
    pairs = [
        [measure_milliseconds(nsga2, evaluations, threads) for threads in (1, 2)] for _ in range(repeats)
    ]
    batch = statistics.median(one for one, _ in pairs)
    speed_up = statistics.median(one / two for one, two in pairs)
    # A small first batch, so that nearly every evaluation is a batch of one.
    initial_count, child_count = 4, 20 * generations
    sequential = measure_milliseconds(
        dmeta.MOEAD(population=initial_count, neighbours=initial_count), initial_count + child_count
    )
    others = {
        "NSGA-IIr": dmeta.NSGA2r(population=POPULATION),
        "NSGA-IIa": dmeta.NSGA2a(population=POPULATION),
        "batched MOEA/D": dmeta.MOEAD(population=POPULATION, batched=True),
        "batched AbYSS": dmeta.AbYSS(population=POPULATION, batched=True),
    }

    print("| Measure | Result |\n|---|---|")
    print(f"| An evaluation in NSGA-II, population {POPULATION} | {batch:.2f} ms |")
    print(f"| An evaluation alone, in sequential MOEA/D | {sequential:.1f} ms |")
    print(f"| Evaluations a second in NSGA-II, 2 threads against 1 | {speed_up:.2f}x |")
    for name, algorithm in others.items():
        print(f"| An evaluation in {name} | {measure_milliseconds(algorithm, evaluations):.2f} ms |")


if __name__ == "__main__":
    main()
