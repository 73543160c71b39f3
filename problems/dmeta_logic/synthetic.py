"""Synthetic problems of any size: a random network, a model planted in it, and its noisy readouts."""

import itertools
from typing import NamedTuple

import numpy as np

import dmeta
from dmeta_logic.model.experiment import Experiment
from dmeta_logic.model.network import Gate, Literal, Network
from dmeta_logic.simulation.states import compute_steady_states

# The first two are fractions of the inputs after a protein's first.
NEGATED_FRACTION = 0.3
FEEDBACK_FRACTION = 0.15
MEASURED_FRACTION = 0.6
MISSING_FRACTION = 0.02


class Synthetic(NamedTuple):
    """A generated problem and its planted model."""

    prior: Network
    """The edges, as in a SIF file."""
    network: Network
    """The edges and the AND of each pair with one output."""
    experiment: Experiment
    planted: np.ndarray
    """The gates of `network` that generated the data."""


def _draw_in_degrees(
    rng: np.random.Generator, protein_count: int, stimulus_count: int, gate_count: int
) -> np.ndarray:
    """Draw input counts that expand to at most `gate_count` gates: m inputs give m(m + 1)/2."""
    degrees = np.ones(protein_count, int)
    upstream = stimulus_count + np.arange(protein_count)
    remaining_gates = gate_count - protein_count
    while len(candidates := np.flatnonzero((degrees < upstream) & (degrees < remaining_gates))):
        protein = rng.choice(candidates)
        degrees[protein] += 1
        remaining_gates -= degrees[protein]
    return degrees


def _draw_inputs(
    rng: np.random.Generator, degrees: np.ndarray, stimulus_count: int, feedback: bool
) -> list[list[int]]:
    """Draw each protein's inputs. The first is upstream; feedback comes from its descendants."""
    inputs: list[list[int]] = [[] for _ in range(stimulus_count)]
    feedback_counts = [rng.binomial(degree - 1, FEEDBACK_FRACTION) if feedback else 0 for degree in degrees]
    for protein, count in enumerate(degrees - feedback_counts):
        receptor = [protein] if protein < stimulus_count else []
        others = np.setdiff1d(np.arange(stimulus_count + protein), receptor)
        # Favouring recent species produces cascades.
        weights = 1 / (2 * stimulus_count + protein - others) ** 1.5
        drawn = rng.choice(others, count - len(receptor), replace=False, p=weights / weights.sum())
        inputs.append(receptor + drawn.tolist())
    descendants: list[set[int]] = [set() for _ in inputs]
    for species in reversed(range(len(inputs))):
        for source in inputs[species]:
            descendants[source] |= descendants[species] | {species}
    for species, count in enumerate(feedback_counts, stimulus_count):
        upstream = [source for source in range(species) if source not in inputs[species]]
        pool = sorted(descendants[species]) if len(descendants[species]) >= count else upstream
        inputs[species] += rng.choice(pool, count, replace=False).tolist() if count else []
    return inputs


def _expand_inputs(literals: list[Literal], output: str) -> list[Gate]:
    return [Gate(group, output) for size in (1, 2) for group in itertools.combinations(literals, size)]


def _draw_rule(rng: np.random.Generator, literals: list[Literal], output: str) -> list[Gate]:
    """Draw the first input alone, or its AND or its OR with another."""
    kind = rng.choice(["alone", "and", "or"], p=[0.5, 0.2, 0.3]) if len(literals) > 1 else "alone"
    if kind == "alone":
        return [Gate((literals[0],), output)]
    pair = literals[0], literals[rng.integers(1, len(literals))]
    return [Gate(pair, output)] if kind == "and" else [Gate((literal,), output) for literal in pair]


def _draw_conditions(rng: np.random.Generator, conditions: int, probabilities: np.ndarray) -> np.ndarray:
    """Draw distinct combinations of cues: none at first, then each cue in turn, with others at random."""
    drawn = {(False,) * len(probabilities): None}
    attempt = 0
    while len(drawn) < conditions:
        # After the likely combinations are exhausted, sample uniformly so that the loop terminates.
        is_on = rng.random(len(probabilities)) < (probabilities if attempt < 4 * conditions else 0.5)
        is_on[attempt % len(probabilities)] = True
        drawn[tuple(is_on)] = None
        attempt += 1
    return np.array(list(drawn))


def generate(
    species: int = 31,
    gates: int = 100,
    conditions: int = 64,
    *,
    feedback: bool = True,
    noise: float = 0.1,
    seed: int = 0,
) -> Synthetic:
    """Generate a signalling network and measurements of a model planted in it.

    The network expands to at most `gates` gates. With `feedback` it has loops, and so may the planted model
    if they reach a steady state. `noise` is the standard deviation of the measurement error. Equal arguments
    give equal results.

    >>> synthetic = generate(species=20, gates=50, conditions=16)
    >>> len(synthetic.network.species), synthetic.experiment.values.shape
    (20, (2, 16, 9))
    """
    species = dmeta.require_count("species", species, 4)
    stimulus_count = max(2, round(1.2 * species**0.5) - (species < 16))
    protein_count = species - stimulus_count
    gates = dmeta.require_count("gates", gates, protein_count)
    conditions = dmeta.require_count("conditions", conditions, 2)
    noise = dmeta.require_between("noise", noise, 0, 1)
    rng = np.random.default_rng(dmeta.require_count("seed", seed, 0))

    names = tuple([f"L{i + 1}" for i in range(stimulus_count)] + [f"P{i + 1}" for i in range(protein_count)])
    sources = _draw_inputs(
        rng, _draw_in_degrees(rng, protein_count, stimulus_count, gates), stimulus_count, feedback
    )
    inputs = {
        name: [
            Literal(names[i], k > 0 and rng.random() < NEGATED_FRACTION) for k, i in enumerate(source_indices)
        ]
        for name, source_indices in zip(names[stimulus_count:], sources[stimulus_count:])
    }
    network = Network(names, tuple(gate for name in inputs for gate in _expand_inputs(inputs[name], name)))

    def draw_proteins(count: int) -> tuple[str, ...]:
        return tuple(
            names[stimulus_count + i] for i in sorted(rng.choice(protein_count, count, replace=False))
        )

    inhibitors, readouts = (
        draw_proteins(min(stimulus_count, protein_count // 2)),
        draw_proteins(round(MEASURED_FRACTION * protein_count)),
    )
    probabilities = np.repeat([0.3, 1 / max(len(inhibitors), 4)], [stimulus_count, len(inhibitors)])
    if conditions > 2 ** len(probabilities):
        raise dmeta.InputError(
            f"{species} species allow at most {2 ** len(probabilities)} distinct conditions."
        )
    stimulated, inhibited = np.hsplit(_draw_conditions(rng, conditions, probabilities), [stimulus_count])
    cues = dict(zip(names, stimulated.T)), dict(zip(inhibitors, inhibited.T))

    rules = {name: _draw_rule(rng, inputs[name], name) for name in inputs}
    indices = {name: i for i, name in enumerate(names)}
    feedback_rules = {
        name: rules.pop(name)
        for name in inputs
        if any(indices[source] > indices[name] for gate in rules[name] for source in gate.inputs)
    }
    rules |= {name: [Gate((inputs[name][0],), name)] for name in feedback_rules}

    def simulate_rules(selected_rules: dict[str, list[Gate]]) -> np.ndarray:
        model = Network(names, tuple(itertools.chain(*selected_rules.values())))
        return compute_steady_states(model, *cues, conditions, cellnoptr=False)

    for name, rule in feedback_rules.items():
        if not np.isnan(simulate_rules(rules | {name: rule})).any():
            rules[name] = rule

    states = simulate_rules(rules)[:, [indices[name] for name in readouts]]
    truth = np.stack([np.broadcast_to(states[0], states[1:].shape), states[1:]])
    values = np.abs(truth - np.abs(rng.normal(0, noise, truth.shape)).clip(0, 1)).round(4)
    values[0] = values[0, 0]
    values[1, rng.random(values[1].shape) < MISSING_FRACTION] = np.nan
    planted = set(itertools.chain(*rules.values()))
    return Synthetic(
        Network(names, tuple(gate for gate in network.gates if len(gate.literals) == 1)),
        network,
        Experiment(names[:stimulus_count], inhibitors, readouts, (0.0, 30.0), stimulated, inhibited, values),
        np.array([gate in planted for gate in network.gates]),
    )
