"""Search algorithms. They do not import Dask or xarray, and do no file I/O."""

from typing import TYPE_CHECKING

import dmeta

if TYPE_CHECKING:
    from dmeta.algorithms.base import Algorithm
    from dmeta.problem import Problem

#: Command-line name -> public name.
ALGORITHM_NAMES = {
    "annealing": "Annealing",
    "ant-colony": "AntColony",
    "genetic": "Genetic",
    "iterated-local-search": "IteratedLocalSearch",
    "mixed-evolution": "MixedEvolution",
    "differential-evolution": "DifferentialEvolution",
    "cma-es": "CMAES",
    "portfolio": "Portfolio",
    "nsga2": "NSGA2",
    "nsga2r": "NSGA2r",
    "nsga2a": "NSGA2a",
    "nsga3": "NSGA3",
    "moead": "MOEAD",
    "abyss": "AbYSS",
}


def select_default_algorithm(problem: Problem) -> Algorithm:
    """Return `problem.default_algorithm()`, or else the default for its space and objective count."""
    if (algorithm := problem.default_algorithm()) is not None:
        return algorithm
    if problem.objectives > 1:
        return dmeta.NSGA2() if problem.objectives == 2 else dmeta.NSGA3()
    if not isinstance(problem.space, dmeta.Real):
        return select_discrete_algorithm(problem)
    return dmeta.Portfolio()


def select_discrete_algorithm(problem: Problem) -> Algorithm:
    """Return the default for one objective on a space that is not `Real`."""
    space, has_local_search = problem.space, problem.improve is not None
    if isinstance(space, dmeta.Mixed):
        return dmeta.MixedEvolution()
    if isinstance(space, dmeta.Permutation) and (has_local_search or space.heuristic is not None):
        return dmeta.AntColony(evaporation=0.2, restart=100, adaptive=False)
    if isinstance(space, dmeta.Binary) and has_local_search:
        return dmeta.AntColony()
    if isinstance(space, dmeta.Binary) and problem.noisy:
        return dmeta.AntColony(evaporation=0.1, restart=200)  # slow trails average the noise
    return dmeta.IteratedLocalSearch()
