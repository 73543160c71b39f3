import itertools
import json

import numpy as np
import pytest
import slow_simulator as slow
from hypothesis import assume, given
from hypothesis import strategies as st

import dmeta
import dmeta_logic
from dmeta_logic import LogicProblem, SecondTimeProblem


def parse_bits(text):
    return [int(bit) for bit in text]


def test_second_time_matches_cellnoptr(reference):
    first = LogicProblem(
        dmeta_logic.preprocess(reference["network"], reference["experiment"], cellnoptr=True).network,
        reference["experiment"],
        cellnoptr=True,
    )
    for case in reference.get("two_times", []):
        problem = SecondTimeProblem(first, parse_bits(case["first"]))
        assert problem.score(parse_bits(case["second"])).total == pytest.approx(
            case["score"], abs=1e-13, rel=0
        )
        if "states" in case:
            states = [[np.nan if on == "?" else int(on) for on in row] for row in case["states"]]
            np.testing.assert_array_equal(problem.simulate(parse_bits(case["second"])), states)


@pytest.mark.parametrize("cellnoptr", [False, True])
def test_search_finds_the_late_feedback(public_data, cellnoptr):
    directory = public_data / "logic/data/ToyMMB_T2"
    best = json.loads((public_data / "logic/expected/ToyMMB_T2.json").read_text())["best_second"]
    first = dmeta_logic.load(directory / "network.sif", directory / "data.csv", cellnoptr, time=10)
    problem = SecondTimeProblem(first, parse_bits(best["first"]))
    result = dmeta.minimize(problem, seed=1, threads=1, max_evaluations=2000)
    assert [gate.name for gate in problem.model(result.x[0]).gates] == best["gates"]
    assert result.f.item() == pytest.approx(best["score"], abs=1e-13)


@given(seed=st.integers(0, 2**32), conditions=st.sampled_from([3, 5, 70, 450]))
def test_default_rule_applies_every_late_gate_and_divides_by_its_own_time(seed, conditions):
    network, experiment = slow.make_random_inputs(seed, 6, 16, conditions)
    first, draws = LogicProblem(network, experiment), np.random.default_rng(seed).random(16)
    early, late = draws < 0.35, draws > 0.7
    assume(not np.isnan(first.simulate(early)).any() and not early.all())
    problem = SecondTimeProblem(first, early)
    states = slow.compute_second_states(network.select(early), network.select(late), experiment)
    np.testing.assert_array_equal(problem.simulate(late), states)
    readouts = states[:, [network.species.index(name) for name in experiment.readouts]]
    size = (
        1e-4
        * readouts.size
        * slow.count_literals(network.select(early | late))
        / slow.count_literals(network)
    )
    total = np.nansum((readouts - experiment.values[2]) ** 2) + np.isnan(readouts).sum() + size
    expected = total / np.isfinite(experiment.values[2]).sum()
    assert problem.evaluate(late[~early]).item() == pytest.approx(expected, abs=1e-13)


@pytest.mark.parametrize("seed", range(4))
def test_search_equals_enumeration(seed):
    first = LogicProblem(*slow.make_random_inputs(seed, 7, 20), forced={0: False})
    problem = SecondTimeProblem(first, dmeta.minimize(first, seed=1, threads=1, max_evaluations=9000).x[0])
    best = problem.evaluate(np.array(list(itertools.product((0, 1), repeat=problem.space.size)))).min()
    result = dmeta.minimize(problem, seed=1, threads=1, target=best)
    assert result.f.item() == problem.score(result.x[0]).total == best
    assert 0 not in problem.free_gates


def test_an_oscillating_first_model_and_a_missing_time_raise_input_error():
    network, experiment = slow.make_random_inputs(0)
    name = next(name for name in network.species if name not in experiment.stimuli)
    oscillator = dmeta_logic.Network(
        network.species, (*network.gates, dmeta_logic.Gate.parse(f"!{name}={name}"))
    )
    with pytest.raises(dmeta.InputError, match=f"no steady state: {name} "):
        SecondTimeProblem(LogicProblem(oscillator, experiment), [f"!{name}={name}"])
    with pytest.raises(dmeta.InputError, match="requires data after time 100"):
        SecondTimeProblem(LogicProblem(network, experiment, time=2), [])
