"""Statistics over many fits of one circuit."""

from typing import TYPE_CHECKING

import numpy as np

import dmeta
from dmeta_circuit.problem import CircuitProblem

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from numpy.typing import ArrayLike

# The parameters whose sign distinguishes activation from repression.
INTERACTIONS = ("T[", "E[", "m[")
# Fractions of the baseline energy: a successful fit is below the first, and a fit below the second is exact.
MAX_UNEXPLAINED_FRACTION = 0.25
NEGLIGIBLE_FRACTION = 1e-4
# Without a valley, a successful fit has at most this multiple of the best energy.
MAX_ENERGY_RATIO = 2.0


def _compute_baseline_energy(problem: CircuitProblem) -> float:
    """Return the chi-square of the model that predicts the (weighted) mean of each gene everywhere."""
    facts, weights = problem.data.model.facts, problem.data.model.weights.astype(float) ** 2
    means = np.sum(weights * facts, axis=(0, 2)) / np.maximum(weights.sum(axis=(0, 2)), np.finfo(float).tiny)
    return float(np.sum(weights * (facts - means[:, None]) ** 2))


def _select_threshold(problem: CircuitProblem, energies: xr.DataArray) -> tuple[float, str]:
    """Return the default threshold of `tabulate_fits`, and the name of the rule that set it."""
    baseline = _compute_baseline_energy(problem)
    valley = dmeta.stats.success_rate(energies)
    if valley["has_threshold"]:
        threshold, rule = valley["threshold"].item(), "valley"
    else:
        best = energies.values.min(initial=np.inf)
        threshold, rule = float(max(MAX_ENERGY_RATIO * best, NEGLIGIBLE_FRACTION * baseline)), "best"
    return min((threshold, rule), (MAX_UNEXPLAINED_FRACTION * baseline, "baseline"))


def tabulate_fits(
    problem: CircuitProblem, study: "xr.Dataset", threshold: float | None = None
) -> "pd.DataFrame":
    """List the finished runs of a study, best first: `energy`, `rms`, `successful` and the free parameters.

    A fit is successful if its energy is at most `threshold`. The default is the valley in the energies'
    histogram or, if there is none, twice the best energy; and it is at most a quarter of the energy of
    predicting each gene's mean. `attrs` holds the `threshold`, and its `threshold_rule`: "given", "valley",
    "best" or "baseline".
    """
    if study["finished"].size != study.sizes["run"]:
        raise dmeta.InputError("The study has several configurations. Select one with .sel(...).")
    study = study.squeeze([name for name in study["finished"].dims if name != "run"])
    study = study.isel(run=np.isfinite(study["best"].values))
    rule = "given"
    if threshold is None:
        threshold, rule = _select_threshold(problem, study["best"])
    x, energy = study["x"].isel(solution=0).transpose("run", "variable"), study["best"].values
    columns = {
        "energy": energy,
        "rms": [problem.score(row).rms for row in x.values],
        "successful": energy <= threshold,
    }
    table: pd.DataFrame = (
        x.to_pandas().assign(**columns)[[*columns, *problem.space.names]].sort_values("energy")
    )
    table.attrs.update(threshold=threshold, threshold_rule=rule)
    return table


def summarise(problem: CircuitProblem, fits: "ArrayLike") -> "pd.DataFrame":
    """Describe each free parameter over `fits`, an array (fit, variable) of the successful solutions.

    The columns are `median`, `mean`, `std`, `min` and `max`; then, for interactions only, the numbers of
    fits `activating` and `repressing`, the majority's `sign` (0 in a tie), and its fraction, `agreement`.
    """
    import pandas as pd

    rows = problem.space.validate_rows(fits)
    if not len(rows) or not np.isfinite(rows).all():
        raise dmeta.InputError("A summary needs at least one fit, and no NaN. Exclude the failed runs.")
    values = pd.DataFrame(rows, columns=pd.Index(problem.space.names, name="parameter"))
    table = values.agg(["median", "mean", "std", "min", "max"]).T
    interactions = values.loc[:, values.columns.str.startswith(INTERACTIONS)]
    activating, repressing = (
        (interactions > 0).sum().astype("Int64"),
        (interactions < 0).sum().astype("Int64"),
    )
    return table.assign(
        activating=activating,
        repressing=repressing,
        sign=np.sign(activating - repressing),
        agreement=np.maximum(activating, repressing).astype(float) / len(rows),
    )
