"""The cases of the contract tests: every algorithm on every space that it supports.

To put a new algorithm or space under the contract, add one entry to ALGORITHMS or SPACES.
"""

import dataclasses

import numpy as np
import pytest
from own_algorithm import Evolution

import dmeta
from dmeta.spaces import Space

ALGORITHMS = {
    "ant-colony": dmeta.AntColony(),
    "genetic": dmeta.Genetic(),
    "iterated-local-search": dmeta.IteratedLocalSearch(),
    "mixed-evolution": dmeta.MixedEvolution(),
    "annealing": dmeta.Annealing(),
    "annealing-fixed": dmeta.Annealing(temperature=0.1, cooling=3e-3),
    "differential-evolution": dmeta.DifferentialEvolution(),
    "cma-es": dmeta.CMAES(),
    "portfolio": dmeta.Portfolio(),
    "user-defined": Evolution(),
    "nsga2": dmeta.NSGA2(population=12),
    "nsga2r": dmeta.NSGA2r(population=12),
    "nsga2a": dmeta.NSGA2a(population=12),
    "nsga3": dmeta.NSGA3(population=12),
    "nsga3-published": dmeta.NSGA3(population=12, published=True),
    "moead": dmeta.MOEAD(population=12),
    "moead-batched": dmeta.MOEAD(population=12, batched=True),
    "abyss": dmeta.AbYSS(population=12),
    "abyss-batched": dmeta.AbYSS(population=12, batched=True),
}
SPACES = {
    "binary": {
        "space": dmeta.Binary(12),
        "optimum": np.arange(12) % 2,
        "target": 2,
        "max_constrained_f": 1.01,
        "feasible_sum": 3,
    },
    "real": {
        "space": dmeta.Real([-1, 0, 0], [1, 1, 3]),
        "optimum": np.array([0.0, 0.25, 2.0]),
        "target": 0.1,
        "max_constrained_f": 0.35,
        "feasible_sum": 1.5,
    },
    "categorical": {
        "space": dmeta.Categorical({"first": ["a", "b"]} | {f"x{j}": ["c", "b", "a"] for j in range(8)}),
        "optimum": np.arange(9) % 3,
        "target": 2,
        "max_constrained_f": 1.01,
        "feasible_sum": 5,
    },
    "mixed": {
        "space": dmeta.Mixed({"x": dmeta.Real([-1, 0], [1, 1]), "kind": dmeta.Categorical([*"abcd"])}),
        "optimum": np.array([0.0, 0.25, 2.0]),
        "target": 0.1,
        "max_constrained_f": 0.35,
        "feasible_sum": 1.5,
    },
    "permutation": {
        "space": dmeta.Permutation(8),
        "optimum": np.arange(8),
        "target": 4,
        "max_constrained_f": 2.01,
        "feasible_sum": 28,
    },
}


class RecordingObjective:
    """An objective that records the argument and the result of each call."""

    def __init__(self, function):
        self.function, self.x, self.values = function, [], []

    def __call__(self, x):
        self.x.append(x)
        self.values.append(self.function(x))
        return self.values[-1]


@dataclasses.dataclass
class Case:
    algorithm: dmeta.Algorithm
    space: Space
    optimum: np.ndarray  # its first variable must be 0
    target: float  # reachable with x[0] >= 0.1
    max_constrained_f: float  # reachable with x[0] >= 0.5
    feasible_sum: float  # a reachable value of x.sum()

    @property
    def objectives(self):
        return 2 if self.algorithm.multi_objective else 1

    @property
    def other_solution(self):
        """A solution that is not the optimum, with the greatest possible first variable."""
        return self.optimum[::-1] if isinstance(self.space, dmeta.Permutation) else np.ones(self.space.size)

    def evaluate_sphere(self, x):
        """Return the squared distance from `optimum`. A second objective also rewards a large x[0]."""
        distance = float(((x - self.optimum) ** 2).sum())
        return (distance, distance + 2.0 * (1 - x[0]))[: self.objectives]

    def make_problem(self, function=None, space=None, **options):
        objective = RecordingObjective(function or self.evaluate_sphere)
        return dmeta.Problem(objective, space or self.space, self.objectives, **{"cache": False} | options)

    def minimize(self, problem=None, **options):
        options = {"seed": 1, "max_evaluations": 2000, **options}
        return dmeta.minimize(problem or self.make_problem(), self.algorithm, **options)


CASES = {
    f"{algorithm_name}-{space_name}": Case(algorithm, **fields)
    for algorithm_name, algorithm in ALGORITHMS.items()
    for space_name, fields in SPACES.items()
    if isinstance(fields["space"], algorithm.spaces)
    # NSGA3 shares NSGA2's operators for the other spaces, and each case takes seconds to compile.
    and (space_name in ("binary", "real") or not isinstance(algorithm, dmeta.NSGA3))
}


def parametrize_cases(predicate=lambda case: True):
    selected = {name: case for name, case in CASES.items() if predicate(case)}
    return pytest.mark.parametrize("case", selected.values(), ids=selected)


all_cases = parametrize_cases()
real_cases = parametrize_cases(lambda case: isinstance(case.space, dmeta.Real))
single_objective_cases = parametrize_cases(lambda case: case.objectives == 1)


def assert_equal_results(a, b):
    assert set(a.data_vars) == set(b.data_vars)
    for name in set(a.data_vars) - {"history_seconds", "search_seconds", "threads"}:
        np.testing.assert_array_equal(a[name], b[name], err_msg=name)


def assert_valid_result(result, function):
    """Assert that the rows are distinct, that `f` equals `function(x)`, and that a front is non-dominated."""
    x, f = result["x"].values, result["f"].values
    np.testing.assert_array_equal(f, [function(row)[: f.shape[1]] for row in x])
    assert len(np.unique(x, axis=0)) == len(x) > 0
    if f.shape[1] > 1:
        assert not ((f[:, None] <= f).all(axis=2) & (f[:, None] < f).any(axis=2)).any()
