"""Fit against size, as two objectives."""

from typing import TYPE_CHECKING, Any

import numpy as np

import dmeta
from dmeta_logic.simulation.scoring import score_rows_with_size
from dmeta_logic.training.problem import GateProblem, LogicProblem

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure


class TradeOffProblem(GateProblem):
    """Minimise a logic problem's `misfit`, its score without the size term, and its gates' `inputs`."""

    kernel = staticmethod(score_rows_with_size)

    def __init__(self, problem: LogicProblem) -> None:
        if not isinstance(problem, LogicProblem):
            raise dmeta.InputError(f"problem must be a LogicProblem from dmeta_logic.load, got {problem!r}.")
        self.problem, self.experiment = problem, problem.experiment
        data = problem.data._replace(targets=problem.data.targets._replace(literal_weight=0.0))
        name = f"{problem.name}, fit against size"
        super().__init__(problem.network, problem.forced, data, name, ("misfit", "inputs"))
        self.lanes = self.alignment = problem.lanes
        self.patience = problem.patience

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem,)

    @property
    def identity(self) -> str:
        return self.problem.identity

    def default_algorithm(self) -> Any:
        return dmeta.NSGA2()

    def starts(self, most: int = 50, **options: Any) -> np.ndarray:
        """Return at most `most` solutions: a trained model, and its submodels by greedy removal of gates.

        NSGA-II alone seldom reaches the best fit of a large network. `options` are those of `dmeta.minimize`.
        """
        most = dmeta.require_count("most", most)
        options.setdefault("max_evaluations", self.patience)
        result = dmeta.minimize(self.problem, **options)
        if result.attrs["stop_reason"] == "interrupted":
            raise KeyboardInterrupt
        rows = [result.x.values[0].astype(np.uint8)]
        while rows[-1].any():
            selected = np.flatnonzero(rows[-1])
            submodels = np.tile(rows[-1], (len(selected), 1))
            submodels[np.arange(len(selected)), selected] = 0
            rows.append(submodels[self.problem.evaluate(submodels).argmin()])
        return np.array(rows)[np.unique(np.linspace(0, len(rows) - 1, most).round().astype(int))]

    def table(self, result: "xr.Dataset") -> "pd.DataFrame":
        """List one model of each size on a result's front, with its ordinary `score` and its `gates`."""
        import pandas as pd

        misfit, inputs = result.f.values.T
        sizes, rows = np.unique(inputs, return_index=True)
        x = result.x.values[rows]
        return pd.DataFrame(
            {
                "inputs": sizes.astype(int),
                "misfit": misfit[rows],
                "score": self.problem.evaluate(x)[:, 0],
                "gates": [[gate.name for gate in self.model(row).gates] for row in x],
            }
        )

    def plot(self, result: "xr.Dataset") -> "Figure":
        """Plot the lowest misfit found for each size."""
        from matplotlib.figure import Figure

        table, figure = self.table(result), Figure((6, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="gate inputs in the model", ylabel="misfit")
        axes.step(table["inputs"], table["misfit"], "o-", where="post", markersize=4)
        axes.set_ylim(bottom=0)
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        return figure
