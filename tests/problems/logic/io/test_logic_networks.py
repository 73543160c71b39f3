"""SIF, SBML-qual and BoolNet files, and networkx graphs."""

import re
from itertools import product

import networkx as nx
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta_logic import (
    Gate,
    Literal,
    Network,
    format_boolnet,
    format_sbml,
    format_sif,
    load,
    read_network,
    read_sbml,
    read_sif,
    rules,
)
from dmeta_logic.io.boolnet import make_identifiers, parse_boolnet
from dmeta_logic.io.sif import convert_graph, parse_sif

libsbml = pytest.importorskip("libsbml")

SIF = "EGF 1 Raf\nTNF 1 p38\nRaf 1 Erk\np38 -1 Erk\n"
NAMES = ("IRS-1", "IRS_1", "14-3-3", "Ca2+", "true", "p38 MAPK", "NF-κB", "<b>&amp;\\N$x$")


@st.composite
def draw_model(draw):
    gates = {}
    for _ in range(draw(st.integers(0, 8))):
        output, *inputs = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=4, unique=True))
        gate = Gate(tuple(Literal(name, draw(st.booleans())) for name in inputs), output)
        gates[gate.meaning] = gate
    return Network(NAMES, tuple(gates.values()))


def list_gate_names(network):
    return [gate.name for gate in network.gates]


def get_unordered_content(model):
    return set(model.species), {gate.meaning for gate in model.gates}


def is_on(model, name, state):
    gates = [gate for gate in model.gates if gate.output == name]
    return any(all(state[species] != negated for species, negated in gate.literals) for gate in gates)


def test_sif_forms(tmp_path):
    text = '\ufeff# prior\r\n"A"\t1\tB C  # two targets\r\n\r\nA 1 B\r\n'
    text += "Ca2+ -1 AND7\r\nB +1 AND7\r\nAND7 1 C\r\nalone\r\n"
    (tmp_path / "prior.sif").write_bytes(text.encode())
    network = read_sif(tmp_path / "prior.sif")
    assert network.species == ("A", "Ca2+", "B", "C", "alone")
    assert list_gate_names(network) == ["A=B", "A=C", "!Ca2++B=C"]
    assert [type(gate).parse(gate.name) for gate in network.gates] == list(network.gates)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Raf activates Erk", "the sign must be 1 .* not 'activates'"),
        ("Raf 1", "expected 'source sign target'"),
        ("Raf,1,Erk", "separated by spaces or tabs"),
        ("Raf 1 Erk Erk 1 p38", "expected 'source sign target'"),
        ("Raf", "followed by no sign"),
        ("Raf+p38 1 Erk", "cannot name a species"),
        ("and1 -1 Erk", "must lead to a species, with the sign 1"),
        ("Raf 1 and1", "needs both inputs and an output"),
    ],
)
def test_an_invalid_network_is_rejected_with_its_line(line, message):
    with pytest.raises(dmeta.InputError, match=f"prior.sif, line 5: .*{message}"):
        parse_sif(SIF + line, "prior.sif")


def test_a_graph_is_a_network():
    graph = nx.MultiDiGraph([("A", "B", {"sign": 1}), ("A", "B", {"sign": -1.0})])
    assert list_gate_names(convert_graph(graph)) == ["A=B", "!A=B"]
    graph.add_edge("B", "C")
    with pytest.raises(dmeta.InputError, match="from 'B' to 'C' has no 'sign'"):
        convert_graph(graph)
    with pytest.raises(dmeta.InputError, match="must be directed"):
        convert_graph(nx.Graph(graph))


@pytest.mark.parametrize(
    ("text", "expected", "note"),
    [
        ("TNFa\t1\tp38 MAPK\nTNFa\t1\tErk", ["TNFa=p38 MAPK", "TNFa=Erk"], "one species"),
        ('L 1 "p38 MAPK"\np38 MAPK\t-1\tErk', ["L=p38 MAPK", "!p38 MAPK=Erk"], None),
        ("L\t1\tA\t0.83\nA\t1\tB\tNA\nB\t1\tC\t1", ["L=A", "A=B", "B=C"], "lines 1, 2, 3"),
        ("L 1 A 0,83\nA -1 B KEGG 12", ["L=A", "!A=B"], "weights"),
        ("L\t1\tA 0.5", ["L=A"], "weights"),
        ("207 1 208 209", ["207=208", "207=209"], None),
        ("source interaction target\nL 1 A", ["L=A"], "header on line 1"),
        ("Source node\tSign\tTarget node\tDatabase\nL\t1\tA\tKEGG", ["L=A"], "attributes"),
    ],
)
def test_sif_extensions_create_no_species(text, expected, note):
    network = parse_sif(text)
    assert list_gate_names(network) == expected
    assert note in " ".join(network.notes) if note else not network.notes


def test_rules_are_ordered_from_upstream_to_downstream():
    model = Network.of([Gate.parse(name) for name in ("B=C", "A+!B=C", "!A+D=B", "E=F", "F=E")])
    assert rules(model) == ["B = NOT A AND D", "C = B OR (A AND NOT B)", "E = F", "F = E"]


@pytest.mark.parametrize(
    ("suffix", "format_model"), [("sif", format_sif), ("bnet", format_boolnet), ("xml", format_sbml)]
)
@given(model=draw_model())
def test_every_format_round_trips(tmp_path_factory, suffix, format_model, model):
    path = tmp_path_factory.getbasetemp() / f"model.{suffix}"
    path.write_text(format_model(model), encoding="utf-8")
    assert get_unordered_content(read_network(path)) == get_unordered_content(model)


@given(draw_model())
def test_written_sbml_is_valid(model):
    stimuli = set(NAMES[:2]) - {gate.output for gate in model.gates}
    document = libsbml.readSBMLFromString(format_sbml(model, stimuli))
    document.checkConsistency()
    assert document.getNumErrors(libsbml.LIBSBML_SEV_ERROR) == 0


@given(draw_model(), st.tuples(*[st.booleans()] * len(NAMES)))
def test_written_boolnet_rules_have_the_truth_table_of_the_model(model, values):
    ids = make_identifiers(NAMES)
    assert len(set(ids.values())) == len(NAMES)
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_]*", id_) for id_ in ids.values())
    header, *lines = format_boolnet(model).splitlines()
    assert header == "targets, factors"
    formulas = dict(line.split(", ") for line in lines if not line.startswith("#"))
    for name in NAMES:
        python = formulas[ids[name]].replace("!", "not ").replace("&", "and").replace("|", "or")
        assert eval(python, dict(zip(ids.values(), values))) == is_on(model, name, dict(zip(NAMES, values)))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("A | B & !C", lambda a, b, c: a or (b and not c)),
        ("!(A | !(B && C)) | 0", lambda a, b, c: not a and b and c),
        ("!A & (B | TRUE), 1.0  # comment", lambda a, b, c: not a),
    ],
)
def test_boolnet_formulas_are_read(formula, expected):
    model = parse_boolnet(f"Targets,Factors\nA, A\n\nZ, {formula}\n")
    assert {gate.output for gate in model.gates} == {"Z"}
    for values in product([False, True], repeat=3):
        assert is_on(model, "Z", dict(zip("ABC", values))) == expected(*values)


@pytest.mark.parametrize(
    "rule",
    ["maj(A, B, C)", "A B", "(A", "A(B)", "()", "A[-1]", "!" * 9999 + "A", "A\nZ, B"],
    ids=lambda rule: rule[:12],
)
def test_an_invalid_boolnet_rule_is_rejected_with_its_species(rule):
    with pytest.raises(dmeta.InputError, match=r"line \d: the rule for 'Z'"):
        parse_boolnet(f"Z, {rule}")


def write_sbml(directory, formula, *edits, default_level=0):
    """Write a model of Z in terms of A, B and C. Each edit is a regular expression and its replacement."""
    document = libsbml.readSBMLFromString(format_sbml(Network.of([Gate.parse("A+!B+C=Z")]), "ABC"))
    transition = document.getModel().getPlugin("qual").getTransition(0)
    transition.getInput(0).setId("theta")
    transition.getInput(0).setThresholdLevel(1)
    transition.getDefaultTerm().setResultLevel(default_level)
    transition.getFunctionTerm(0).setResultLevel(1 - default_level)
    transition.getFunctionTerm(0).setMath(libsbml.parseL3Formula(formula))
    text = libsbml.writeSBMLToString(document)
    for edit in edits:
        text, count = re.subn(*edit, text, flags=re.DOTALL)
        assert count
    (directory / "model.xml").write_text(text)
    return directory / "model.xml"


NO_RULE = ("<qual:listOfFunctionTerms>.*</qual:listOfFunctionTerms>", "")
NO_INPUTS = ("<qual:listOfInputs>.*</qual:listOfInputs>", "")
NO_MAX_LEVEL = ('qual:maxLevel="1"', "")
THRESHOLD_2 = ('thresholdLevel="1"', 'thresholdLevel="2"')
EMPTY_APPLY = ("<ci> A </ci>", "<apply></apply>")


@pytest.mark.parametrize("default_level", [0, 1])
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("(A >= theta || B < 1) && !(C == 1)", lambda a, b, c: (a or not b) and not c),
        ("xor(A == 1, B != 0, 0 < C)", lambda a, b, c: (a + b + c) % 2),
        ("A > B && true", lambda a, b, c: a and not b),
        ("A || false", lambda a, b, c: a),
    ],
)
def test_any_boolean_sbml_formula_is_read(tmp_path, formula, expected, default_level):
    model = read_sbml(write_sbml(tmp_path, formula, NO_MAX_LEVEL, default_level=default_level))
    for values in product([False, True], repeat=3):
        assert is_on(model, "Z", dict(zip("ABC", values))) == (expected(*values) != default_level)


def test_a_transition_without_a_rule_gives_its_signed_edges(tmp_path):
    assert list_gate_names(read_sbml(write_sbml(tmp_path, "A", NO_RULE))) == ["A=Z", "!B=Z", "C=Z"]


def test_an_empty_apply_without_inputs_is_a_stimulus(tmp_path):
    assert read_sbml(write_sbml(tmp_path, "A", EMPTY_APPLY, NO_INPUTS)).gates == ()


def test_an_always_on_rule_is_the_constant_1(tmp_path):
    model = read_sbml(write_sbml(tmp_path, "true"))
    assert rules(model) == ["Z = 1"]
    assert model.gates == parse_boolnet("Z, 1").gates
    assert "Z, 1\n" in format_boolnet(model)


def test_a_constant_species_at_level_1_is_on_unless_it_is_a_stimulus(tmp_path):
    path = write_sbml(tmp_path, "A && B", ('qual:constant="true"', r'\g<0> qual:initialLevel="1"'))
    data = pd.DataFrame({"TR:A": [0, 1], "DA:ALL": 10, "DV:Z": [0, 1], "DV:C": 1})
    problem = load(path, data, expand=False)
    assert problem.score(problem.network.gates).total == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("formula", "edits", "message"),
    [
        ("A + B >= 1", [], r"line \d+: the transition to 'Z' uses 'A \+ B'"),
        ("Q == 1", [], "names 'Q'"),
        ("A", [('maxLevel="1"', 'maxLevel="2"')], "'A' has more than two levels"),
        ("A", [('maxLevel="1"', 'initialLevel="2"')], "'A' has more than two levels"),
        ("A >= 2", [NO_MAX_LEVEL], "threshold 2 on 'A'"),
        ("1 < A", [NO_MAX_LEVEL], "threshold 1 on 'A'"),
        ("A >= theta", [NO_MAX_LEVEL, THRESHOLD_2], "threshold 2 on 'A'"),
        ("A", [NO_RULE, THRESHOLD_2], "threshold 2 on 'A'"),
        ("A", [('"none"', '"consumption"')], "'consumption' on 'A'"),
        ("A", [('"assignmentLevel"', '"production"')], "'production' on 'Z'"),
        ("A", [EMPTY_APPLY], "to 'Z' has a function term without a formula"),
        ("A", [("</sbml>", "")], r"model.xml, line \d+"),
        ("A", [("<ci> A </ci>", "<apply><not/>" * 300 + "</apply>" * 300)], "nested elements"),
    ],
)
def test_sbml_that_is_not_boolean_is_rejected_by_name(tmp_path, formula, edits, message):
    with pytest.raises(dmeta.InputError, match=message):
        read_sbml(write_sbml(tmp_path, formula, *edits))
