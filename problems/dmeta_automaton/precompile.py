"""The `automaton` target of `dmeta compile`."""

import dmeta
from dmeta_automaton import enzyme_kinetics, simulate


def compile_application() -> None:
    """Compile what the `dmeta automaton` commands use."""
    problem = enzyme_kinetics(size=10, sweeps=10)
    dmeta.compile_kernels(problem)
    result = dmeta.minimize(problem, max_evaluations=200, seed=0, progress=False)
    simulate(result["x"].values[0], problem, seed=0)
