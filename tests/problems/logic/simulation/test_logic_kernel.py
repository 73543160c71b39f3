import dataclasses
import itertools
import pickle

import numpy as np
import pytest
import slow_simulator as slow
from hypothesis import given
from hypothesis import strategies as st

import dmeta
import dmeta_logic
from dmeta_logic import Experiment, Gate, LogicProblem, Network

seeds = st.integers(0, 2**32)


def parse_bits(text):
    return [int(bit) for bit in text]


def format_states(states):
    return ["".join("?" if np.isnan(value) else str(int(value)) for value in row) for row in states]


def make_cellnoptr_problem(reference, **settings):
    network = Network(tuple(reference["species"]), tuple(map(Gate.parse, reference["gates"])))
    return LogicProblem(network, reference["experiment"], cellnoptr=True, **settings)


def test_scores_match_cellnoptr(reference):
    settings = {"score": {}, "score_alt": {"size_penalty": 0.01, "undefined_penalty": 0.25}}
    if "later_time" in reference:
        settings["score_later"] = {"time": reference["experiment"].times.index(reference["later_time"])}
    for key, chosen in settings.items():
        if cases := [case for case in reference["cases"] if key in case]:
            scores = make_cellnoptr_problem(reference, **chosen).evaluate(
                [parse_bits(case["bits"]) for case in cases]
            )
            assert scores[:, 0] == pytest.approx([case[key] for case in cases], abs=1e-13, rel=0)


def test_states_match_cellnoptr(reference):
    problem = make_cellnoptr_problem(reference)
    for case in reference["cases"]:
        assert problem.score(parse_bits(case["bits"])).undefined_entries == case["undefined"]
    for case in reference.get("simulations", []):
        assert format_states(problem.simulate(parse_bits(case["bits"]))) == case["states"]
        assert format_states([problem.baseline(parse_bits(case["bits"]))]) == [case["baseline_state"]]


@pytest.mark.parametrize("cellnoptr", [False, True])
@given(seed=seeds, species=st.integers(3, 14), conditions=st.integers(1, 5), time=st.integers(1, 2))
def test_scores_match_the_reference_simulator(cellnoptr, seed, species, conditions, time):
    network, experiment = slow.make_random_inputs(seed, species, 3 * species, conditions)
    problem = LogicProblem(
        network, experiment, cellnoptr=cellnoptr, size_penalty=0.02, undefined_penalty=0.3, time=time
    )
    x = np.random.default_rng(seed).random((9, 3 * species)) < np.linspace(0.05, 0.8, 9)[:, None]
    expected = [slow.compute_score(network, experiment, row, cellnoptr, 0.02, 0.3, time) for row in x]
    assert problem.evaluate(x)[:, 0] == pytest.approx(expected, abs=1e-12, rel=0)


@pytest.mark.parametrize("cellnoptr", [False, True])
@pytest.mark.parametrize("conditions", [63, 64, 65, 129, 193, 448, 449, 1000])
def test_any_number_of_conditions(conditions, cellnoptr):
    network, experiment = slow.make_random_inputs(conditions, 5, 12, conditions)
    problem = LogicProblem(network, experiment, cellnoptr=cellnoptr)
    x = np.random.default_rng(1).random((4, 12)) < 0.45
    expected = [slow.compute_score(network, experiment, row, cellnoptr) for row in x]
    assert problem.evaluate(x)[:, 0] == pytest.approx(expected, abs=1e-12, rel=0)
    states = slow.compute_steady_states(network.select(x[0]), experiment, cellnoptr)
    np.testing.assert_array_equal(problem.simulate(x[0]), states)


@pytest.mark.parametrize("cellnoptr", [False, True])
@pytest.mark.parametrize("loop", [0, 3, 11, 25, 36])
@pytest.mark.parametrize("length", [37, 70])
def test_slow_cycles_and_long_transients(length, loop, cellnoptr):
    """A stimulus starts an oscillation in a negative loop, which a self-loop may stop after many steps."""
    names = [f"s{i}" for i in range(length)]
    chain = [f"{source}={target}" for source, target in itertools.pairwise(names[1:])]
    for entry in (
        [f"s0+!s{loop or length - 1}=s1"],
        [f"s0+!s{max(loop, 2)}+!{names[-1]}=s1", f"s0+{names[-1]}={names[-1]}"],
    ):
        model = Network(tuple(names), tuple(map(Gate.parse, chain + entry)))
        on = np.array([[False], [True]])
        experiment = Experiment(("s0",), (), (), (), on, on[:, :0], np.empty(0))
        states = dmeta_logic.simulate(model, {"s0": [0, 1]}, cellnoptr=cellnoptr)
        np.testing.assert_array_equal(states, slow.compute_steady_states(model, experiment, cellnoptr))


@given(seed=seeds, conditions=st.sampled_from([5, 64, 100, 500]))
def test_a_score_has_the_same_bits_alone_and_in_any_batch(seed, conditions):
    problem = LogicProblem(*slow.make_random_inputs(seed, 25, 70, conditions))
    x = np.random.default_rng(seed).random((17, 70)) < 0.4
    scores = problem.evaluate(x)[:, 0].tolist()
    assert scores == problem.evaluate(x[::-1])[::-1, 0].tolist() == [problem.score(row).total for row in x]


def test_terms_of_a_score_match_a_manual_calculation():
    network = Network.of([Gate.parse(name) for name in ("A=B", "A+!C=C")])
    on = np.array([[False], [True]])
    values = np.array([[[0.1], [0.1]], [[0.2], [0.7]]])
    problem = LogicProblem(network, Experiment(("A",), (), ("B",), (0, 1), on, on[:, :0], values))
    score = problem.score(["A=B", "!C+A=C"])
    assert score[1:] == pytest.approx(((0.01 + 0.01 + 0.04 + 0.09) / 4, 1 / 2, 1e-4, 1))
    assert score.total == problem.evaluate([1, 1]).item()
    # The baseline is constant, and the mean at time 1 is 0.45.
    assert problem.null_error == pytest.approx(2 * 0.25**2 / 4)


def test_data_without_a_baseline():
    network, experiment = slow.make_random_inputs(3)
    single = dataclasses.replace(experiment, times=(10,), values=experiment.values[1:2], has_baseline=False)
    x = np.arange(20) % 3 == 0
    expected = slow.compute_score(network, single, x, False, time=0)
    assert LogicProblem(network, single).score(x).total == pytest.approx(expected, abs=1e-13)


@given(seed=seeds)
def test_forced_gates_are_scored_but_are_not_variables(seed):
    network, experiment = slow.make_random_inputs(seed)
    forced = {2: True, 5: False, 11: True}
    problem = LogicProblem(network, experiment, forced=forced)
    x = np.random.default_rng(seed).random(17) < 0.4
    all_bits = problem.bits(x)
    assert {i: all_bits[i] for i in forced} == forced
    assert np.delete(all_bits, list(forced)).tolist() == x.tolist()
    assert problem.evaluate(x).item() == LogicProblem(network, experiment).evaluate(all_bits).item()


def test_new_cue_combinations():
    network, experiment = slow.make_random_inputs(5)
    _, other = slow.make_random_inputs(5, conditions=11)
    x = np.arange(20) % 2
    states = LogicProblem(network, experiment).simulate(x, other.stimulated, other.inhibited)
    np.testing.assert_array_equal(states, slow.compute_steady_states(network.select(x), other, False))


def test_identity_depends_on_settings_and_data_and_survives_pickling():
    network, experiment = slow.make_random_inputs(1)
    problem = LogicProblem(network, experiment)
    unpickled = pickle.loads(pickle.dumps(problem))
    assert (unpickled.identity, unpickled.score(np.ones(20))) == (
        problem.identity,
        problem.score(np.ones(20)),
    )
    changes = [{}, {"cellnoptr": True}, {"size_penalty": 0}, {"time": 2}, {"forced": {0: True}}]
    others = [LogicProblem(network, experiment, **change) for change in changes]
    others.append(problem.with_experiment(dataclasses.replace(experiment, values=experiment.values / 2)))
    assert len({other.identity for other in others}) == len(others)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda problem: problem.score([1, 0]), "20 bits, got 2"),
        (lambda problem: problem.score([2] * 20), "only 0 and 1"),
        (lambda problem: problem.score(["s0=nothing"]), "no gate 's0=nothing'"),
        (lambda problem: problem.simulate([], [[1, 0, 1]]), "a column for each"),
        (lambda problem: dmeta_logic.simulate(problem.network, {"S1": [1]}), "Did you mean 's1'"),
        (lambda problem: dmeta_logic.simulate(problem.network, {"s1": [1], "s2": [0, 1]}), "each condition"),
        (lambda problem: LogicProblem(problem.network, problem.experiment, time=3), "time=3 is not an index"),
        (lambda problem: LogicProblem(problem.network, problem.experiment, size_penalty=-1), "size_penalty"),
        (
            lambda problem: LogicProblem(Network(problem.network.species, ()), problem.experiment),
            "no gate to select",
        ),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(dmeta.InputError, match=message):
        call(LogicProblem(*slow.make_random_inputs(1)))
