from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta_logic import Experiment, Gate, Literal, Network, preprocess


def preprocess_gates(gates, stimuli, readouts, **options):
    network = Network.of([Gate.parse(name) for name in gates.split()])
    cues = np.ones((1, len(stimuli)), bool)
    experiment = Experiment(
        tuple(stimuli), (), tuple(readouts), (1,), cues, cues[:, :0], np.zeros((1, 1, 1)), False
    )
    return preprocess(network, experiment, **options)


def list_gate_names(network):
    return [gate.name for gate in network.gates]


def test_every_stage_equals_cellnoptrs(reference):
    stages = dict.fromkeys(["cut", "compress", "expand"], False)
    for stage, expected in reference["stages"].items():
        if stage != "read":
            stages[stage] = True
        preprocessed = preprocess(reference["network"], reference["experiment"], cellnoptr=True, **stages)
        assert list(preprocessed.network.species) == expected["species"]
        assert list_gate_names(preprocessed.network) == expected["gates"]
    assert list(preprocessed.cut) == reference["cut_species"]
    assert list(preprocessed.compressed) == reference["compressed_species"]


def test_the_default_keeps_cellnoptrs_gates_once_and_the_networks_own_large_ands(reference):
    gates = preprocess(reference["network"], reference["experiment"]).network.gates
    large_and_gates = [
        gate for gate in map(Gate.parse, reference["stages"]["compress"]["gates"]) if len(gate.literals) > 2
    ]
    assert {gate.meaning for gate in gates} == {
        gate.meaning for gate in [*map(Gate.parse, reference["gates"]), *large_and_gates]
    }
    assert len({gate.meaning for gate in gates}) == len(gates)


def test_larger_ands_have_every_choice_of_different_species():
    network = preprocess_gates("A=Z !A=Z B=Z C=Z D=Z", "ABCD", "Z", max_inputs=3).network
    literals = ["A", "!A", "B", "C", "D"]
    expected = [
        part for size in (1, 2, 3) for part in combinations(literals, size) if part[:2] != ("A", "!A")
    ]
    assert list_gate_names(network) == ["+".join(part) + "=Z" for part in expected]


@pytest.mark.parametrize("gates", ["A=v v=Y A+v=Z", "A=v B+C=v !v=Z"])
def test_a_species_is_kept_where_cellnoptr_would_lose_an_input_or_a_sign(gates):
    assert "v" in preprocess_gates(gates, "ABC", "YZ").network.species


@pytest.mark.parametrize(("inputs", "max_inputs"), [(400, 2), (60, 30), (4000, 10**9)])
def test_too_many_gates_are_rejected_before_they_are_built(inputs, max_inputs):
    stimuli = [f"s{i}" for i in range(inputs)]
    with pytest.raises(dmeta.InputError, match=f"limit of 50,000 gates; 'Z' alone has {inputs} inputs"):
        preprocess_gates(" ".join(f"{name}=Z" for name in stimuli), stimuli, "Z", max_inputs=max_inputs)


@given(st.dictionaries(st.sampled_from(list(combinations("ABpqrsYZ", 2))[1:]), st.booleans(), min_size=4))
def test_an_edge_maps_back_to_the_paths_of_its_sign_through_compressed_species(negated):
    preprocessed = preprocess_gates(
        " ".join(f"{'!' * sign}{a}={b}" for (a, b), sign in negated.items()), "AB", "YZ", expand=False
    )
    graph = nx.DiGraph(list(negated))
    for gate in preprocessed.network.gates:
        ((source, negative),) = gate.literals
        subgraph = graph.subgraph([source, gate.output, *preprocessed.compressed])
        paths = nx.all_simple_edge_paths(subgraph, source, gate.output)
        arcs = {arc for path in paths if sum(negated[arc] for arc in path) % 2 == negative for arc in path}
        assert preprocessed.original_edges([gate]) == {(Literal(a, negated[a, b]), b) for a, b in arcs}


@pytest.mark.parametrize("gates", ["L=R !Phos=Q", "L=R Up=Phos !Phos=Q", "L=R !Phos=v v=Q"])
def test_compression_keeps_the_negation_of_a_species_without_inputs(gates):
    network = preprocess_gates(gates, "L", "RQ", cut=False).network
    assert list_gate_names(network) == ["L=R", "!Phos=Q"]
