"""The simulation and scoring rules in plain Python, and random problems to test them on."""

import math

import numpy as np

from dmeta_logic import Experiment, Gate, Literal, Network


def evaluate_gate(model, gate, state, cellnoptr):
    ordered = sorted(gate.literals, key=lambda literal: model.species.index(literal.species))
    values = [None if state[name] is None else state[name] ^ negated for name, negated in ordered]
    if cellnoptr and len(values) > 1 and values[0] is None:
        values = values[1:]
    return None if None in values else all(values)


def step_model(model, state, clamped, cellnoptr):
    gate_values = {name: [] for name in model.species}
    for gate in model.gates:
        gate_values[gate.output].append(evaluate_gate(model, gate, state, cellnoptr))
    for name in () if cellnoptr else model.species:
        if all(Gate((Literal(name, negated),), name) in model.gates for negated in (False, True)):
            gate_values[name].append(True)
    return {
        name: any(values) if set(values) - {None} else None for name, values in gate_values.items()
    } | clamped


def to_array(model, states):
    return np.array([[bool(state[name]) for name in model.species] for state in states], float)


def simulate(model, states, clamps, cellnoptr):
    def count_undefined():
        return sum(value is None for state in states for value in state.values())

    n = len(model.species)
    history, undefined_before = [to_array(model, states)], count_undefined()
    for _ in range(math.ceil(6 * n / 5) if cellnoptr else 2 * n):
        states = [step_model(model, state, clamped, cellnoptr) for state, clamped in zip(states, clamps)]
        history.append(to_array(model, states))
        if cellnoptr and (history[-1] == history[-2]).all() and count_undefined() == undefined_before:
            break
        states, undefined_before = [{name: bool(on) for name, on in state.items()} for state in states], 0
    if not cellnoptr:
        return np.where(np.ptp(history[n:], axis=0), np.nan, history[-1])
    undefined = history[-1] != history[-2]
    if len(history) > n + 1:
        window, mean = max(3, n // 10), history[n]
        for table in history[n + 1 :]:
            mean = mean * (window - 1) / window + table / window
        undefined |= (mean > 0.05) & (mean < 0.95)
    return np.where(undefined, np.nan, history[-1])


def get_clamps(experiment):
    return [
        dict(zip(experiment.stimuli, map(bool, stimulated)))
        | {name: False for name, on in zip(experiment.inhibitors, inhibited) if on}
        for stimulated, inhibited in zip(experiment.stimulated, experiment.inhibited)
    ]


def compute_steady_states(model, experiment, cellnoptr):
    clamps = get_clamps(experiment)
    starts = [dict.fromkeys(model.species) | clamped for clamped in clamps]
    for start, inhibited in zip(starts, experiment.inhibited):
        start |= {name: False if on else None for name, on in zip(experiment.inhibitors, inhibited)}
    return simulate(model, starts, clamps, cellnoptr)


def compute_baseline_state(model, experiment, cellnoptr):
    start = dict.fromkeys(model.species) | dict.fromkeys(experiment.stimuli + experiment.inhibitors, False)
    return simulate(model, [start], [dict.fromkeys(experiment.stimuli, False)], cellnoptr)[0]


def count_literals(network):
    return sum(len(gate.literals) for gate in network.gates)


def compute_score(network, experiment, bits, cellnoptr, alpha=1e-4, beta=1.0, time=1):
    model = network.select(bits)
    readouts = [network.species.index(name) for name in experiment.readouts]
    states, measured = compute_steady_states(model, experiment, cellnoptr), experiment.values[time]
    errors, undefined = np.nansum((states[:, readouts] - measured) ** 2), np.isnan(states).sum()
    if experiment.has_baseline and time == 1:
        baseline = compute_baseline_state(model, experiment, cellnoptr)
        errors = (errors + np.nansum((baseline[readouts] - experiment.values[0]) ** 2)) / 2
        undefined += 0 if cellnoptr else np.isnan(baseline).sum() * len(states)
    penalties = beta * undefined + alpha * measured.size * count_literals(model) / count_literals(network)
    return (errors + penalties) / np.isfinite(measured).sum()


def compute_second_states(first, late, experiment):
    """Simulate the second time point by the default rule."""
    first_states = [
        dict(zip(first.species, row == 1)) for row in compute_steady_states(first, experiment, False)
    ]
    outputs = {gate.output for gate in late.gates}
    clamps = [
        {name: bool(on) for name, on in step_model(late, state, {}, False).items() if name in outputs}
        | clamped
        for state, clamped in zip(first_states, get_clamps(experiment))
    ]
    return simulate(first, [state | clamped for state, clamped in zip(first_states, clamps)], clamps, False)


def make_random_inputs(seed, species=8, gates=20, conditions=6):
    """Return a network with many loops and ANDs of up to four literals, and uniformly random data."""
    generator = np.random.default_rng(seed)
    names = [f"s{i}" for i in range(species)]

    def draw_names(count, candidates=names):
        return tuple(map(str, generator.choice(candidates, min(count, len(candidates)), replace=False)))

    stimuli = draw_names(2)
    others = [name for name in names if name not in stimuli]
    random_gates = [
        Gate(
            tuple(
                Literal(name, bool(generator.random() < 0.35))
                for name in draw_names(generator.choice([1, 1, 1, 2, 2, 3, 4]))
            ),
            draw_names(1, others)[0],
        )
        for _ in range(gates)
    ]
    inhibitors, readouts = draw_names(2), draw_names(max(2, species // 2))
    values = generator.random((3, conditions, len(readouts)))
    values[:, 1:][generator.random(values[:, 1:].shape) < 0.1] = np.nan
    stimulated, inhibited = generator.random((conditions, 2)) < 0.5, generator.random((conditions, 2)) < 0.25
    experiment = Experiment(stimuli, inhibitors, readouts, (0, 10, 100), stimulated, inhibited, values)
    return Network(tuple(names), tuple(random_gates)), experiment
