import dataclasses
import itertools
import sys

import networkx as nx
import numpy as np
import pytest
import slow_simulator as slow
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dmeta
from dmeta_logic import Analysis, Experiment, Gate, LogicProblem, Network, load, prove
from dmeta_logic.analysis import proof


def is_loop_free(model):
    edges = [(source, gate.output) for gate in model.gates for source in gate.inputs]
    return nx.is_directed_acyclic_graph(nx.DiGraph(edges))


@st.composite
def draw_problem(draw):
    sizes = draw(st.integers(3, 7)), draw(st.integers(3, 10)), draw(st.integers(1, 6))
    network, experiment = slow.make_random_inputs(draw(st.integers(0, 10**6)), *sizes)
    assume(np.isfinite(experiment.values).any(axis=(1, 2)).all())
    has_baseline = draw(st.booleans())
    return LogicProblem(
        network,
        dataclasses.replace(experiment, has_baseline=has_baseline),
        cellnoptr=draw(st.booleans()),
        size_penalty=draw(st.sampled_from([0, 1e-4, 0.3])),
        undefined_penalty=draw(st.sampled_from([0, 1])),
        time=draw(st.sampled_from([None, None, 2])),
        forced=draw(st.dictionaries(st.integers(0, sizes[1] - 1), st.booleans(), max_size=2)),
    )


@settings(max_examples=120, deadline=None, derandomize=True)
@given(draw_problem(), st.integers(0, 2**10))
def test_the_optimum_equals_enumeration(problem, start_index):
    assume(is_loop_free(problem.model([])))
    x = np.array(list(itertools.product((0, 1), repeat=problem.space.size)))
    scores, start_index = problem.evaluate(x)[:, 0], start_index % len(x)
    optimum = next(scores[row] for row in np.argsort(scores) if is_loop_free(problem.model(x[row])))
    result = prove(problem, x[start_index])
    assert (result.proof_status, result.proof_gap) == ("optimal", 0)
    assert optimum - 1e-11 <= result.proof_lower_bound <= optimum
    assert result.proof_loop_free_score == pytest.approx(optimum, abs=1e-12)
    assert result.f.item() == pytest.approx(min(optimum, scores[start_index]), abs=1e-12)
    assert result.f.item() == problem.evaluate(result.x.values).item()
    assert result.proof_model_has_feedback != is_loop_free(problem.model(result.x.values[0]))
    assert result.proof_covers_all_models == is_loop_free(problem.model(x[-1]))


def make_latch_problem(**options):
    """B is on only through its own loop, since the pulse A is off at the steady state."""
    network = Network.of([Gate.parse(name) for name in ("L=P", "P=Q", "L+!Q=A", "A=B", "B=B")])
    ligand = np.array([[False], [True]])
    values = np.array([[[0.0, 0.0], [0.0, 1.0]]])
    experiment = Experiment(("L",), (), ("A", "B"), (10,), ligand, ligand[:, :0], values, has_baseline=False)
    return LogicProblem(network, experiment, **options)


def test_a_model_with_feedback_is_kept_and_not_called_optimal(tmp_path):
    problem = make_latch_problem()
    result = prove(problem, problem.network)
    assert result.f.item() == pytest.approx(1e-4)
    assert result.proof_lower_bound == pytest.approx(0.25)
    analysis = Analysis(problem, result)
    analysis.save(tmp_path)
    for text in (str(analysis), (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "no loop-free model scores below 0.25" in text
        assert "has feedback and scores better than every loop-free model" in text
        assert "does not cover models with feedback" in text
    assert Analysis(make_latch_problem(size_penalty=0.1), result).proof is None


def test_the_published_optimum_is_proved_from_a_poor_model(public_data):
    problem = load("ExtLiverPCB")
    result = prove(problem, dmeta.minimize(problem, seed=1, max_evaluations=10, threads=1))
    assert result.proof_status == "optimal"
    assert [result.f.item(), result.proof_lower_bound] == pytest.approx([0.02496208] * 2, abs=1e-8)
    assert "improved the score" in str(Analysis(problem, result))


def test_a_time_limit_gives_a_valid_bound_and_a_gap():
    problem = load("example")
    start = dmeta.minimize(problem, seed=1, max_evaluations=2000, threads=1)
    result = prove(problem, start, max_seconds=0)
    assert (result.proof_status, result.f.item() <= start.f.item()) == ("max_seconds", True)
    assert result.proof_gap == 1 - result.proof_lower_bound / result.proof_loop_free_score > 0
    assert "reached its time limit" in str(Analysis(problem, result))
    assert "Proved" not in str(Analysis(problem, result))


def test_ctrl_c_stops_the_solver(monkeypatch, public_data):
    interrupts = [KeyboardInterrupt()]

    def wait_for_solver(*arguments):
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(proof.concurrent.futures, "wait", wait_for_solver)
    directory = public_data / "logic/public/combiMS"
    result = prove(load(directory / "network.sif", directory / "CH003.csv"), [])
    assert result.proof_status == "interrupted"
    assert 0 <= result.proof_lower_bound <= 0.071639


def test_a_forced_loop_and_a_missing_solver_raise_input_error(monkeypatch):
    with pytest.raises(dmeta.InputError, match="forced gates B=B form a loop"):
        prove(make_latch_problem(forced={4: True}), [])
    monkeypatch.setitem(sys.modules, "ortools.sat.python", None)
    with pytest.raises(dmeta.InputError, match="extra 'prove'"):
        prove(make_latch_problem(), [])
