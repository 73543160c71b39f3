"""González et al. (2022): cooperating ant colonies that train logic models of signalling networks.

The paper gives each core a fixed time. Here each gets the evaluations that the paper's code made in that
time, so a colony with t threads gets t times as many. Runs are stored as they end: run it again to resume.
"""

import argparse
import dataclasses
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
import xarray as xr
from common import open_session, require_complete, write_table

import dmeta
import dmeta_logic
from dmeta import plot, stats

PUBLISHED = dmeta.AntColony(local_search=False)
COLONIES = {"published": PUBLISHED, "default": None}
GENETIC = dmeta.Genetic(local_search=False)
#: The optimum of Table 1, rounded up, and one core's evaluations in Figure 9 and in Table 4.
BENCHMARKS = {
    "LiverDREAM": (0.01977875, 65_000, 65_000),
    "ExtLiverPCB": (0.02496209, 60_000, 60_000),
    "ExtLiverBMC2012": (0.02495994, 600_000, 60_000),
}


class Scale(NamedTuple):
    runs: int
    colonies: list[int]
    threads: list[int]
    many_colonies: list[int]
    large_network: tuple[int, int, int]  # species, gates and conditions
    large_budget: int


FULL = Scale(100, [1, 2, 4, 6, 8, 12, 24], [1, 2, 4, 8], [24, 48, 96, 192], (500, 2000, 128), 400_000)
QUICK = Scale(5, [1, 2, 4], [1, 2], [4, 8], (60, 200, 32), 8000)


class Benchmark(NamedTuple):
    name: str
    problem: dmeta.Problem
    optimum: float
    core_budget: int
    scaling_core_budget: int


class Experiment:
    def __init__(self, options: argparse.Namespace, client: Any) -> None:
        self.full, self.output_directory, self.client = options.full, options.output, client
        self.scale, self.threads = FULL if options.full else QUICK, options.threads or 1
        self.runs = self.scale.runs if options.runs is None else options.runs
        self.cores = self.scale.colonies[-1]

    def load_benchmark(self, name: str) -> Benchmark:
        """Return one of the paper's problems or, at the quick size, a generated one instead."""
        if self.full:
            return Benchmark(name, dmeta_logic.load(name), *BENCHMARKS[name])
        synthetic = dmeta_logic.generate(20, 50, 32, seed=1)
        problem = dmeta_logic.LogicProblem(synthetic.network, synthetic.experiment)
        return Benchmark("small", problem, dmeta.minimize(problem, seed=1, threads=1).f.item(), 3000, 3000)

    def run_study(self, name: str, problem: dmeta.Problem, algorithms: Any, **settings: Any) -> xr.Dataset:
        shared = {"runs": self.runs, "seed": 2022, "client": self.client, "threads": 1}
        store = self.output_directory / f"{name}.nc"
        return require_complete(dmeta.study(problem, algorithms, store=store, **shared | settings))

    def run_to_optimum(self, name: str, case: Benchmark, algorithms: Any, **settings: Any) -> xr.Dataset:
        """Stop at the optimum, or else after the evaluations of all the cores."""
        limits = {"target": case.optimum, "max_evaluations": case.core_budget * self.cores}
        return self.run_study(f"{case.name}-{name}", case.problem, algorithms, **limits | settings)

    def write_dataset(self, name: str, title: str, table: xr.Dataset) -> None:
        rows = table.reset_coords(drop=True).to_dataframe().dropna(how="all")
        write_table(title, rows, self.output_directory / f"{name}.csv")

    def save_figure(self, name: str, figure: Any) -> None:
        figure.savefig(self.output_directory / f"{name}.png", dpi=130)
        plt.close(figure)

    def run_tuning(self, case: Benchmark) -> None:
        """Figures 4 to 7: restarts and evaporation with six colonies, and one colony against the GA."""
        rates = [0.1, 0.3, 0.5, 0.7, 0.9]
        fixed = {
            str(rate): dataclasses.replace(PUBLISHED, evaporation=rate, adaptive=False) for rate in rates
        }
        studies = {
            "restart": self.run_to_optimum(
                "restart", case, PUBLISHED, islands=6, vary={"restart": [10, 25, 50, 100, 500]}
            ),
            "evaporation": self.run_to_optimum(
                "evaporation", case, fixed | {"adaptive": PUBLISHED}, islands=6
            ),
            "sequential": self.run_to_optimum("sequential", case, COLONIES | {"genetic": GENETIC}),
        }
        studies["evaporation"] = studies["evaporation"].rename(algorithm="evaporation")
        figure, panels = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
        for number, (name, runs), ax in zip((4, 5, 6), studies.items(), panels.flat):
            costs = stats.time_to_target(runs, case.optimum, "evaluations")
            self.write_dataset(f"{case.name}-{name}", f"Evaluations to the optimum (Figure {number})", costs)
            plot.hit_probability(runs, case.optimum, "evaluations", ax).set_title(f"Figure {number}")
        plot.convergence(studies["sequential"], ax=panels[1, 1]).set_title("Figure 7")
        self.save_figure(f"{case.name}-tuning", figure)

    def run_grid(self, case: Benchmark) -> None:
        """Figures 8 to 12 and Tables 2, 3 and 5, derived from runs of equal total effort."""
        name, colonies = case.name, self.scale.colonies
        runs = self.run_to_optimum("colonies", case, COLONIES, vary={"islands": colonies})
        best = compute_best_by_threads(runs, case.core_budget, self.scale.threads, self.cores)
        genetic_runs = [
            self.run_to_optimum(
                f"genetic-{n}", case, GENETIC, islands=n, max_evaluations=n * case.core_budget
            )["best"]
            for n in colonies
        ]
        genetic = xr.concat(genetic_runs, pd.Index(colonies, name="islands")).drop_vars("algorithm")
        cells = summarize_best(best, case.optimum)
        self.write_dataset(
            f"{name}-grid", f"{name}: {case.core_budget:,} evaluations a core (Figure 9)", cells
        )
        self.write_dataset(
            f"{name}-genetic", "The GA, with one thread", summarize_best(genetic, case.optimum)
        )
        self.write_dataset(
            f"{name}-equal",
            f"Equal total effort, of {self.cores} cores",
            summarize_best(runs["best"], case.optimum),
        )

        ants = best.sel(threads=1, drop=True)
        tests = {
            "p against one colony": stats.mann_whitney(ants, ants.sel(islands=1, drop=True))["p"],
            "p against the GA": stats.mann_whitney(ants, genetic)["p"],
        }
        self.write_dataset(f"{name}-p", "Mann-Whitney tests, with one thread (Table 2)", xr.Dataset(tests))
        costs = stats.time_to_target(runs, case.optimum, "evaluations")
        costs = costs.assign(stats.speedup(runs, "islands", case.optimum, "evaluations"))
        self.write_dataset(
            f"{name}-speedup", "Evaluations to the optimum, of all colonies (Figure 10)", costs
        )
        restarts = runs["restarts"].isel(island=0)
        counts = stats.describe(restarts)[["min", "mean", "max"]].assign(none=(restarts == 0).mean("run"))
        self.write_dataset(f"{name}-restarts", "Restarts of the first colony (Table 3)", counts)
        seconds = stats.time_to_target(runs.sel(islands=1))
        self.write_dataset(f"{name}-seconds", "Seconds to the optimum on one core (Table 5)", seconds)

        published = runs.sel(algorithm="published")
        figure, (hits, curves, costs) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
        plot.heat_map(cells["hit_rate"].sel(algorithm="published"), ".0%", hits).set_title("Figure 9")
        plot.convergence(runs.sel(islands=1), ax=curves).set_title("Figure 11, one colony")
        per_colony = published.assign(evaluations=published["island_evaluations"])
        plot.run_times(per_colony, cost="evaluations", ax=costs).set_title("Figure 12, for each colony")
        figure.suptitle(name)
        self.save_figure(name, figure)
        facets = best.sel(algorithm="published", drop=True).plot.line(
            ".", x="run", row="islands", col="threads", size=1.6, aspect=2
        )
        self.save_figure(f"{name}-runs", facets.fig)

    def run_scaling(self, case: Benchmark) -> None:
        """Table 4: the published algorithm on many cores."""
        colonies, core_budget = self.scale.many_colonies, case.scaling_core_budget
        runs = self.run_to_optimum(
            "many", case, PUBLISHED, vary={"islands": colonies}, max_evaluations=colonies[-1] * core_budget
        )
        cells = summarize_best(
            compute_best_by_threads(runs, core_budget, self.scale.threads, colonies[-1]), case.optimum
        )
        self.write_dataset(
            f"{case.name}-many", f"{case.name}: {core_budget:,} evaluations a core (Table 4)", cells
        )

    def run_timed(self, case: Benchmark) -> None:
        """Figure 10 in seconds, for the settings that have a core for each thread of each colony."""
        workers = 1 if self.client is None else len(self.client.nthreads())
        vary = {
            "islands": [n for n in self.scale.colonies if n <= workers],
            "threads": [n for n in self.scale.threads if n <= self.threads],
        }
        runs = self.run_to_optimum("timed", case, COLONIES, vary=vary, threads=None, spread="islands")
        costs = stats.time_to_target(runs).assign(stats.speedup(runs, list(vary)))
        self.write_dataset(f"{case.name}-timed", f"{case.name}: seconds to the optimum (Figure 10)", costs)

    def run_cooperation(self) -> None:
        """Compare eight connected colonies with eight isolated ones, on a large generated network."""
        synthetic = dmeta_logic.generate(*self.scale.large_network, seed=1)
        problem = dmeta_logic.LogicProblem(synthetic.network, synthetic.experiment)
        settings = {"islands": 8, "max_evaluations": self.scale.large_budget}
        runs = self.run_study(
            "cooperation", problem, COLONIES, vary={"topology": ["all", "none"]}, **settings
        )
        comparison = stats.mann_whitney(runs, runs.sel(topology="none", drop=True))
        scores = stats.describe(runs)[["median", "iqr", "min", "max"]].assign(p_against_none=comparison["p"])
        planted = problem.score(synthetic.planted).total
        self.write_dataset("cooperation", f"Scores where the planted model has {planted:.5g}", scores)
        ax = plot.convergence(runs)
        ax.axhline(planted, color="0.6", linestyle=":")
        self.save_figure("cooperation", ax.figure)


def compute_best_by_threads(
    runs: xr.Dataset, core_budget: int, threads: list[int], max_cores: int
) -> xr.DataArray:
    """Return each run's best value once each thread of each colony has made `core_budget` evaluations."""
    cores = runs["islands"] * xr.DataArray(threads, {"threads": threads})
    best_so_far = stats.best_so_far(runs, sorted(set(core_budget * cores.values.ravel())))
    best = best_so_far.sel(islands=cores["islands"], evaluations=core_budget * cores).drop_vars("evaluations")
    return best.where(cores <= max_cores)


def summarize_best(best: xr.DataArray, optimum: float) -> xr.Dataset:
    hit_rate = (best <= optimum).where(best.notnull()).mean("run")
    return stats.describe(best)[["min", "mean", "max"]].assign(hit_rate=hit_rate)


PARTS = ("tuning", "grid", "scaling", "timed", "cooperation")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="by default all")
    parser.add_argument("--only", choices=BENCHMARKS, help="one benchmark, at full size")


def main() -> None:
    with open_session(__doc__, add_options) as (options, client):
        experiment = Experiment(options, client)
        names = [options.only] if options.only else list(BENCHMARKS)
        cases = [experiment.load_benchmark(name) for name in (names if options.full else names[:1])]
        for part in options.parts:
            if part == "cooperation":
                experiment.run_cooperation()
                continue
            for case in cases if part in ("grid", "scaling") else cases[:1]:
                getattr(experiment, f"run_{part}")(case)


if __name__ == "__main__":
    main()
