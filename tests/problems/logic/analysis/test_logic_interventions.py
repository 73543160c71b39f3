import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import slow_simulator as slow
from hypothesis import assume, given
from hypothesis import strategies as st

import dmeta
from dmeta_logic import LogicProblem, SecondTimeProblem, load, predict


def load_edges(edges, **options):
    """Load `edges` with data in which the stimulus S turns on the readout R."""
    graph = nx.DiGraph([(source, target, {"sign": sign}) for source, sign, target in edges])
    return load(graph, pd.DataFrame({"TR:S": [0, 1], "DA:ALL": 10, "DV:R": [0, 1]}), **options)


def predict_readout(problem, conditions):
    return predict(problem, problem.network, conditions).value.values.ravel().tolist()


@pytest.mark.parametrize("signs", list(itertools.product((1, -1), repeat=3)))
def test_interventions_on_a_compressed_chain_equal_those_on_the_original(signs):
    edges = list(zip("Sab", signs, "abR"))
    parts = itertools.product(("", "S"), ("", "a", "ai"), ("", "b", "!b"))
    conditions = ["+".join(filter(None, cues)) for cues in parts]
    compressed, original = load_edges(edges), load_edges(edges, compress=False)
    assert compressed.preprocessed.compressed == ("a", "b")
    assert predict_readout(compressed, conditions) == predict_readout(original, conditions)


def test_a_compressed_gate_is_off_only_if_all_its_paths_are_inhibited():
    problem = load_edges([("S", 1, "a"), ("S", 1, "b"), ("a", 1, "R"), ("b", 1, "R"), ("R", 1, "end")])
    assert predict_readout(problem, ["S+ai", "S+ai+bi", "a", "end", "S+endi", "R"]) == [1, 0, 1, 0, 1, 1]
    assert not predict(problem, [], ["a"]).on.any()
    with pytest.raises(dmeta.InputError, match="both forces 'a' on and inhibits it"):
        predict_readout(problem, ["a+ai"])


@given(seed=st.integers(0, 2**32))
def test_late_predictions_match_the_reference_simulator(seed):
    network, experiment = slow.make_random_inputs(seed, 6, 16, 1)
    first, draws = LogicProblem(network, experiment), np.random.default_rng(seed).random(16)
    early, late = draws < 0.35, draws > 0.7
    assume(not np.isnan(first.simulate(early)).any() and not early.all())
    predicted = predict(SecondTimeProblem(first, early), late, experiment.conditions)
    states = slow.compute_second_states(network.select(early), network.select(late), experiment)
    readouts = [network.species.index(name) for name in experiment.readouts]
    np.testing.assert_array_equal(predicted.value[0], states[:, readouts])
