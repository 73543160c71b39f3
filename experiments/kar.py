"""Kar et al. (2019): five multi-objective algorithms on the enzyme automaton, at seven budgets.

The automaton's update rule is dmeta's own, so rankings can be compared with the paper's, but not values.
Runs are stored as they end: run it again to resume, or to add runs.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import xarray as xr
from common import open_session, require_complete, write_table

import dmeta
import dmeta_automaton
from dmeta import indicators, stats

BUDGETS = (27_000, 51_000, 75_000, 80_000, 85_000, 90_000, 95_000)
INDICATORS = {
    "hypervolume": indicators.hypervolume_jmetal,
    "spread": indicators.spread,
    "IGD": indicators.igd_jmetal,
    "epsilon": indicators.epsilon_additive,
}
#: Table 2: each algorithm's percentage of the significant wins, in the order of `create_algorithms`.
PUBLISHED_SHARES = {
    "hypervolume": (13, 38, 36, 13, 0),
    "spread": (33, 35, 33, 0, 0),
    "IGD": (13, 38, 38, 13, 0),
    "epsilon": (15, 28, 28, 30, 0),
    "all": (17, 35, 34, 14, 0),
}
#: A gain is marginal if it is less than this share of what an indicator has left to gain.
MARGINAL_GAIN = 0.05
#: Labels dmeta's default MOEA/D, which the paper did not run. It has no part in the paper's tables.
EXTRA_LABEL = "extra: normalised {}"


@dataclasses.dataclass(frozen=True)
class Scale:
    lattice: dict[str, Any]
    population: int
    budgets: tuple[int, ...]
    runs: int
    #: The published forms take far longer, so they are compared with the batched ones at this budget.
    short_budget: int
    short_runs: int = 5


FULL = Scale({}, 300, BUDGETS, runs=50, short_budget=6000)
QUICK = Scale({"size": 16, "sweeps": 200}, 32, tuple(b // 50 for b in BUDGETS), 8, 400)


def create_algorithms(population: int, batched: bool) -> dict[str, dmeta.Algorithm]:
    """Return the settings of the paper's Table 1, with jMetal's where it has none."""
    shared: dict[str, Any] = {"population": population, "mutation_probability": 0.03}
    differential = shared | {"de_crossover": 0.95, "de_weight": 0.4}
    sets = {"reference_set_1": population // 2, "reference_set_2": population // 2}
    form = " (batched)" if batched else ""
    return {
        "NSGA-II": dmeta.NSGA2(**shared, tournament="dominance"),
        "NSGA-IIr": dmeta.NSGA2r(**differential),
        "NSGA-IIa": dmeta.NSGA2a(**differential),
        f"MOEA/D{form}": dmeta.MOEAD(**differential, batched=batched, published=True),
        f"AbYSS{form}": dmeta.AbYSS(
            **shared, **sets, crossover_probability=0.9, improvement_rounds=4, batched=batched, published=True
        ),
    }


def get_fronts(study: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return the raw fronts, which the paper used, and the re-evaluated non-dominated ones."""
    return {"raw": study["f_search"], "re-evaluated": study["f"].where(study["dominated"] == 0)}


def compute_indicators(f: xr.DataArray) -> xr.DataArray:
    reference = indicators.reference_front(f)
    values = [indicator(f, reference) for indicator in INDICATORS.values()]
    return xr.concat(values, pd.Index(list(INDICATORS), name="indicator"))


def compute_losses(quality: xr.DataArray) -> xr.DataArray:
    """Make smaller better for every indicator, with 0 the ideal."""
    return quality.where(quality["indicator"] != "hypervolume", 1 - quality)


def compute_win_shares(wins: xr.DataArray) -> pd.DataFrame:
    counts = wins.sum("budget").transpose("indicator", "algorithm").to_pandas()
    counts.loc["all"] = counts.sum()
    measured = (100 * counts.div(counts.sum(axis=1), axis=0)).round().assign(wins=counts.sum(axis=1))
    paper = pd.DataFrame(PUBLISHED_SHARES, counts.columns).T
    return pd.concat({"ours": measured, "paper": paper}).swaplevel().loc[list(PUBLISHED_SHARES)]


def find_sufficient_budget(quality: xr.DataArray) -> xr.DataArray:
    """Return the first budget from which no larger one improves the median more than marginally."""
    median = compute_losses(quality).median("run")
    best_later = median.isel(budget=slice(None, None, -1)).cumulative("budget").min()
    return (best_later.sortby("budget") >= (1 - MARGINAL_GAIN) * median).idxmax("budget")


def write_tables(kind: str, quality: xr.DataArray, output_directory: Path) -> None:
    summary = stats.describe(quality)[["mean", "std", "median", "iqr"]]
    table = summary.to_dataframe(["budget", "indicator", "algorithm"])[list(summary)]
    table.to_csv(output_directory / f"{kind}-indicators.csv")
    last = int(quality["budget"][-1])
    print(f"\nIndicators of {kind} fronts at {last:,} evaluations\n{table.loc[last].round(4).to_string()}")
    wins = stats.wins(compute_losses(quality))
    counts = wins.to_series().unstack("algorithm", sort=False)
    write_table(f"Significant wins on {kind} fronts (Table 2)", counts, output_directory / f"{kind}-wins.csv")
    write_table("Percentage of the wins", compute_win_shares(wins), output_directory / f"{kind}-shares.csv")
    unadjusted = compute_win_shares(stats.wins(compute_losses(quality), holm=False))
    write_table(
        "The same without Holm's adjustment", unadjusted, output_directory / f"{kind}-shares-unadjusted.csv"
    )
    sufficient_budgets = find_sufficient_budget(quality).to_pandas()
    write_table(
        f"Budget past which gains are under {MARGINAL_GAIN:.0%}",
        sufficient_budgets,
        output_directory / f"{kind}-enough.csv",
    )


def plot_results(kind: str, f: xr.DataArray, quality: xr.DataArray, output_directory: Path) -> None:
    reference = indicators.reference_front(f)
    reference.to_pandas().to_csv(output_directory / f"{kind}-reference-front.csv", index=False)
    volume = quality.sel(indicator="hypervolume", drop=True)
    median_fronts = f.sel(run=abs(volume - volume.median("run")).idxmin("run")).drop_vars("run")
    figure, panels = plt.subplots(2, 4, figsize=(14, 7), sharex=True, sharey=True, layout="constrained")
    for budget, ax in zip(f["budget"].values, panels.flat):
        dmeta.plot.front(median_fronts.sel(budget=budget), reference, ax=ax).set_title(
            f"{budget:,} evaluations"
        )
        ax.get_legend().set_visible(ax is panels[0, 0])
    panels[-1, -1].remove()
    panels[0, -1].tick_params(labelbottom=True)
    colours = [marks.get_color() for marks in panels[0, 0].lines[1:]]
    figure.suptitle(f"Each algorithm's {kind} front of median hypervolume (Figure 5)")
    figure.savefig(output_directory / f"{kind}-fronts.png", dpi=130)

    figure, panels = plt.subplots(2, len(INDICATORS), figsize=(20, 7), layout="constrained")
    for name, (trend, ranks) in zip(INDICATORS, panels.T):
        values = quality.sel(indicator=name, drop=True)
        trend.set_prop_cycle(color=colours)
        values.median("run").plot.line(x="budget", marker="o", ax=trend, add_legend=name == "hypervolume")
        trend.set(title=name, xlabel="evaluations", ylabel="median")
        dmeta.plot.ranks(values.isel(budget=-1), larger_is_better=name == "hypervolume", ax=ranks)
    figure.suptitle(f"Indicators of {kind} fronts, and ranks at the last budget")
    figure.savefig(output_directory / f"{kind}-indicators.png", dpi=130)


def write_extra_table(kind: str, f: xr.DataArray, extra_label: str, output_directory: Path) -> None:
    """Compare the extra with the paper's algorithms at the last budget, on a common reference front."""
    quality = compute_indicators(f.isel(budget=-1, drop=True))
    extra = quality.sel(algorithm=extra_label, drop=True).broadcast_like(quality)
    p = stats.mann_whitney(quality, extra)["p"].where(quality["algorithm"] != extra_label)
    table = xr.Dataset({"median": quality.median("run"), "p against the extra": p})
    write_table(
        f"Not in the paper: normalised MOEA/D, on {kind} fronts at the last budget",
        table.to_dataframe(["indicator", "algorithm"])[list(table)],
        output_directory / f"{kind}-extra.csv",
    )


def compare_forms(problem: dmeta.Problem, scale: Scale, output_directory: Path, **shared: Any) -> None:
    """Run MOEA/D and AbYSS both as published and batched, for the same evaluations."""
    names = ["MOEA/D", "AbYSS"]
    labels = [*names, *(f"{name} (batched)" for name in names)]
    forms = create_algorithms(scale.population, batched=False) | create_algorithms(
        scale.population, batched=True
    )
    study = dmeta.study(
        problem,
        {label: forms[label] for label in labels},
        runs=scale.short_runs,
        max_evaluations=scale.short_budget,
        store=output_directory / "forms.nc",
        **shared,
    )
    values = compute_indicators(get_fronts(require_complete(study))["re-evaluated"]).to_dataset("indicator")
    values["ms an evaluation"] = 1000 * study["seconds"] / study["evaluations"]
    both = values.to_dataarray("measure")
    published, batched = (
        both.sel(algorithm=names),
        both.drop_sel(algorithm=names).assign_coords(algorithm=names),
    )
    medians = {"published": published.median("run"), "batched": batched.median("run")}
    table = xr.Dataset(medians | {"p": stats.mann_whitney(published, batched)["p"]})
    title = f"Medians of {scale.short_runs} runs of {scale.short_budget:,} evaluations, re-evaluated fronts"
    write_table(
        title, table.to_dataframe(["algorithm", "measure"])[list(table)], output_directory / "forms.csv"
    )


def run_experiment(options: argparse.Namespace, client: Any) -> None:
    scale, published = FULL if options.full else QUICK, options.published
    output_directory = options.output / "published" if published else options.output
    problem = dmeta_automaton.enzyme_kinetics(**scale.lattice)
    shared = {"seed": 2019, "client": client, "threads": options.threads}
    algorithms = create_algorithms(scale.population, batched=not published)
    moead_label, moead = next(item for item in algorithms.items() if isinstance(item[1], dmeta.MOEAD))
    extra_label = EXTRA_LABEL.format(moead_label)
    study = dmeta.study(
        problem,
        algorithms | {extra_label: dataclasses.replace(moead, published=False)},
        runs=scale.runs if options.runs is None else options.runs,
        budgets=scale.budgets,
        store=output_directory / "study.nc",
        **shared,
    )
    print(f"{study.sizes['run']} runs, population {scale.population}.")
    for kind, all_fronts in get_fronts(require_complete(study)).items():
        f = all_fronts.drop_sel(algorithm=extra_label)
        quality = compute_indicators(f)
        write_tables(kind, quality, output_directory)
        plot_results(kind, f, quality, output_directory)
        write_extra_table(kind, all_fronts, extra_label, output_directory)
    last = study.isel(budget=-1)
    rate = last[["f", "f_search"]].sel(objective="initial_rate")
    costs = {
        "ms an evaluation": (1000 * last["seconds"] / last["evaluations"]).mean("run").to_series(),
        "fresh over raw rate": (rate["f"] / rate["f_search"]).median(["run", "solution"]).to_series(),
    }
    write_table(
        "Cost, and the selection bias of raw fronts", pd.DataFrame(costs), output_directory / "costs.csv"
    )
    if not published:
        compare_forms(problem, scale, output_directory, **shared)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--published", action="store_true", help="sequential MOEA/D and AbYSS: far slower")


def main() -> None:
    with open_session(__doc__, add_options) as (options, client):
        run_experiment(options, client)


if __name__ == "__main__":
    main()
