"""The loop-free models of a problem, as a CP-SAT model whose objective never exceeds their score.

A loop-free model has one steady state, which satisfies its rules. So there is a Boolean for each gate and for
each species in each condition, and a rank for each species, which increases along every selected gate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from dmeta_logic.model.network import Gate
from dmeta_logic.training.problem import LogicProblem

#: A literal of the solver, or a constant.
type Boolean = Any

# The integer coefficients sum to at most 2**OBJECTIVE_BITS, so that every objective value is an exact float.
OBJECTIVE_BITS = 48
# In units of the integer objective. It covers the floating-point error of the coefficients and of a score.
ROUNDING_MARGIN = 4


class _Condition(NamedTuple):
    clamped: dict[str, bool]
    initial: dict[str, bool]
    """The species that are defined before the first step."""
    values: np.ndarray
    """(replicate, readout): the measurements."""


def build_dependency_graph(problem: LogicProblem, gates: Iterable[Gate]) -> nx.DiGraph:
    """Return the graph of `gates`. A stimulus is clamped in every condition, so it depends on nothing."""
    graph, stimuli = nx.DiGraph(), set(problem.experiment.stimuli)
    graph.add_nodes_from(problem.network.species)
    graph.add_edges_from(
        (source, gate.output) for gate in gates if gate.output not in stimuli for source in gate.inputs
    )
    return graph


def find_loop_gates(problem: LogicProblem, bits: np.ndarray) -> list[int]:
    """Return the indices of the gates in `bits` that are part of a feedback loop."""
    gates = {index: problem.network.gates[index] for index in np.flatnonzero(bits).tolist()}
    graph = build_dependency_graph(problem, gates.values())
    component_of = nx.condensation(graph).graph["mapping"]
    return [
        index
        for index, gate in gates.items()
        if any(
            graph.has_edge(source, gate.output) and component_of[source] == component_of[gate.output]
            for source in gate.inputs
        )
    ]


def _negate_literal(value: Boolean) -> Boolean:
    return not value if isinstance(value, bool) else ~value


class LoopFreeEncoding:
    """Add the loop-free models of `problem` to the empty `CpModel` `model`, and set its objective."""

    def __init__(self, problem: LogicProblem, model: Any) -> None:
        self.problem, self.model = problem, model
        #: The variable of each gate that is not forced, by gate index.
        self.variables = {index: model.new_bool_var("") for index in problem.free_gates.tolist()}
        self._gates_by_output: dict[str, list[tuple[Gate, Boolean]]] = defaultdict(list)
        self._conjunctions: dict[frozenset[int], Boolean] = {}
        self._states: dict[Any, Boolean] = {}
        self._costs: list[tuple[float, Boolean]] = []
        literal_weight = problem.data.targets.literal_weight
        for index, gate in enumerate(problem.network.gates):
            if (is_selected := self.variables.get(index, problem.forced.get(index))) is not False:
                self._gates_by_output[gate.output].append((gate, is_selected))
                self._costs.append((literal_weight * len(gate.literals), is_selected))
        graph = build_dependency_graph(
            problem, (gate for gates in self._gates_by_output.values() for gate, _ in gates)
        )
        self._ancestors = {name: nx.ancestors(graph, name) for name in graph}
        self._forbid_loops(graph)
        for conditions in self._list_conditions():
            self._add_errors(conditions)
        self._set_objective()

    def convert_bound(self, objective_bound: float) -> float:
        """Return the lower bound on the score that a lower bound on the integer objective implies."""
        return max((self._offset + objective_bound - ROUNDING_MARGIN) / self._scale, 0.0)

    def _list_conditions(self) -> list[list[_Condition]]:
        """Return the conditions of the fitted time and, if it is scored, the baseline as another list."""
        experiment = self.problem.experiment
        conditions = []
        for stimulated, inhibited, values in zip(
            experiment.stimulated.tolist(), experiment.inhibited, experiment.values[self.problem.time]
        ):
            stimuli = dict(zip(experiment.stimuli, map(bool, stimulated)))
            inhibitors = {name: False for name, is_on in zip(experiment.inhibitors, inhibited) if is_on}
            initial = {name: is_on for name, is_on in stimuli.items() if name not in experiment.inhibitors}
            conditions.append(_Condition(stimuli | inhibitors, initial | inhibitors, values[None]))
        if not self.problem.uses_baseline:
            return [conditions]
        initial = dict.fromkeys(experiment.stimuli + experiment.inhibitors, False)
        baseline = _Condition(dict.fromkeys(experiment.stimuli, False), initial, experiment.values[0])
        return [conditions, [baseline]]

    def _build_and(self, values: Iterable[Boolean]) -> Boolean:
        values = [value for value in values if value is not True]
        if any(value is False for value in values):
            return False
        if len(values) < 2:
            return values[0] if values else True
        key = frozenset(value.index for value in values)
        if key not in self._conjunctions:
            result = self._conjunctions[key] = self.model.new_bool_var("")
            self.model.add_bool_and(values).only_enforce_if(result)
            self.model.add_bool_or([result, *map(_negate_literal, values)])
        return self._conjunctions[key]

    def _build_or(self, values: Iterable[Boolean]) -> Boolean:
        return _negate_literal(self._build_and(map(_negate_literal, values)))

    def _forbid_loops(self, graph: nx.DiGraph) -> None:
        for component in nx.strongly_connected_components(graph):
            ranks = {name: self.model.new_int_var(0, len(component) - 1, "") for name in sorted(component)}
            for source, output in sorted(graph.subgraph(component).edges):
                gates = self._gates_by_output[output]
                is_used = self._build_or(selected for gate, selected in gates if source in gate.inputs)
                self.model.add(ranks[source] < ranks[output]).only_enforce_if(is_used)

    def _build_states(self, clamped: dict[str, bool]) -> dict[str, Boolean]:
        """Return each species' steady state. Conditions that agree upstream of it share the variable."""
        states: dict[str, Boolean] = dict(clamped)
        unconstrained = []
        for name, ancestors in self._ancestors.items():
            if name not in clamped:
                key = name, frozenset(item for item in clamped.items() if item[0] in ancestors)
                if key not in self._states:
                    self._states[key] = self.model.new_bool_var("")
                    unconstrained.append(name)
                states[name] = self._states[key]
        for name in unconstrained:
            values = [
                self._build_and(
                    [
                        is_selected,
                        *(
                            _negate_literal(states[s]) if negated else states[s]
                            for s, negated in gate.literals
                        ),
                    ]
                )
                for gate, is_selected in self._gates_by_output[name]
            ]
            self.model.add_bool_or([~states[name], *values])
            for value in values:
                self.model.add_bool_or([states[name], _negate_literal(value)])
        return states

    def _build_early_stop(self, conditions: Sequence[_Condition]) -> Boolean:
        """Return whether CellNOptR stops after step 1: no species turned on, and as many are undefined."""
        species_order = {name: index for index, name in enumerate(self.problem.network.species)}
        turned_on, defined, initial_count = [], [], 0
        for clamped, initial, _ in conditions:
            initial_count += len(initial) - len(clamped)
            turned_on += [is_on and name not in initial for name, is_on in clamped.items()]
            for name in (name for name in self.problem.network.species if name not in clamped):
                defined_gates = []
                for gate, is_selected in self._gates_by_output[name]:
                    first, *others = sorted(gate.literals, key=lambda each: species_order[each.species])
                    literals = others if others and first.species not in initial else gate.literals
                    if all(species in initial for species, _ in literals):
                        defined_gates.append(is_selected)
                        if all(initial[species] != negated for species, negated in literals):
                            turned_on.append(is_selected)
                defined.append(self._build_or(defined_gates))
        is_count_equal = self.model.new_bool_var("")
        self.model.add(sum(defined) == initial_count).only_enforce_if(is_count_equal)
        self.model.add(sum(defined) != initial_count).only_enforce_if(~is_count_equal)
        return self._build_and([is_count_equal, *map(_negate_literal, turned_on)])

    def _add_errors(self, conditions: Sequence[_Condition]) -> None:
        problem = self.problem
        weight = 1 / (1 + problem.uses_baseline) / problem.count_measurements(problem.time)
        stops_early = self._build_early_stop(conditions) if problem.cellnoptr else False
        for clamped, _, values in conditions:
            states = self._build_states(clamped)
            for name, column in zip(problem.experiment.readouts, values.T):
                is_on = clamped.get(name, self._build_and([states[name], _negate_literal(stops_early)]))
                measured = column[np.isfinite(column)]
                self._costs.append((weight * math.fsum(measured**2), _negate_literal(is_on)))
                self._costs.append((weight * math.fsum((1 - measured) ** 2), is_on))

    def _set_objective(self) -> None:
        """Round every cost down, so that a bound on the objective is one on the score."""
        total = math.fsum(cost for cost, _ in self._costs)
        self._scale = 2.0 ** (OBJECTIVE_BITS - math.frexp(total)[1])
        terms = [(math.floor(cost * self._scale), value) for cost, value in self._costs]
        self._offset = sum(cost for cost, value in terms if value is True)
        self.model.minimize(sum(cost * value for cost, value in terms if not isinstance(value, bool)))
