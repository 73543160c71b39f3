import itertools

import networkx
import numpy as np
import pytest
import slow_simulator as slow
from hypothesis import given, settings
from hypothesis import strategies as st

import dmeta
import dmeta_logic
from dmeta_logic import LogicProblem, generate
from dmeta_logic.io.benchmarks import fetch_files

OPTIMA = {
    "LiverDREAM": 0.0197787493386034,
    "ExtLiverPCB": 0.0249620846900215,
    "ExtLiverBMC2012": 0.0249599375118624,
}


def run_local_searches(problem, seed, allowances, count):
    """Return every report of `count` runs: the evaluations so far, the selection and its score."""
    memory, rng, reports, evaluations = problem.improve_memory(), dmeta.rng.stream(seed), [], 0
    for x in (np.random.default_rng(seed).random((count, problem.space.size)) < 0.5).astype(np.uint8):
        f, fresh, finished = problem.evaluate(x)[0], True, False
        while not finished:
            allowance, previous = next(allowances), f[0]
            used, finished = problem.improve(problem.data, memory, x, f, rng, fresh, allowance)
            assert (not finished) <= used <= allowance
            assert f[0] <= previous
            evaluations, fresh = evaluations + used, False
            if f[0] < previous or finished:
                reports.append((evaluations, x.tolist(), f[0]))
    return reports


@settings(max_examples=16)
@given(
    seed=st.integers(0, 2**32),
    cellnoptr=st.booleans(),
    conditions=st.sampled_from([7, 130, 600]),
    beta=st.sampled_from([1, 0]),
    forced=st.sampled_from([{}, {0: True, 1: False, 7: True}]),
)
def test_reported_scores_are_exact_for_any_split_of_the_allowance(seed, cellnoptr, conditions, beta, forced):
    problem = LogicProblem(
        *slow.make_random_inputs(seed, 9, 24, conditions),
        cellnoptr=cellnoptr,
        undefined_penalty=beta,
        forced=forced,
    )
    reports = run_local_searches(problem, seed, itertools.repeat(10**9), 4)
    assert reports == run_local_searches(problem, seed, itertools.cycle([1, 64, 7, 300]), 4)
    _, x, f = zip(*reports)
    assert problem.evaluate(x)[:, 0].tolist() == list(f)


@pytest.mark.parametrize(("species", "conditions"), [(20, 30), (140, 600)])
def test_propagation_matches_the_full_simulation(species, conditions):
    """Mid-sweep, the running total comes from propagation alone."""
    synthetic = generate(species, 4 * species, conditions, feedback=False, seed=2)
    problem = LogicProblem(synthetic.network, synthetic.experiment)
    state, rng, gates = problem.improve_memory(), dmeta.rng.stream(1), problem.data.gates
    for call in range(20):
        problem.improve(
            problem.data, state, np.ones(len(gates.sizes), np.uint8), np.zeros(1), rng, not call, 53
        )
        selected = np.zeros(len(gates.sizes), bool)
        selected[gates.variables] = state.gate_slots < state.selected_ends[problem.data.adjacency.outputs]
        assert (
            state.scalars[0]["error_sum"] * problem.data.targets.error_weight == problem.score(selected).fit
        )


@pytest.mark.parametrize("cellnoptr", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_default_search_equals_enumeration(seed, cellnoptr):
    problem = LogicProblem(*slow.make_random_inputs(seed, 7, 14), cellnoptr=cellnoptr)
    best = problem.evaluate(list(itertools.product((0, 1), repeat=14))).min()
    assert dmeta.minimize(problem, seed=seed, threads=1, target=best).f.item() == best


@pytest.mark.parametrize("cellnoptr", [False, True])
@pytest.mark.parametrize("name", OPTIMA)
def test_published_optima(public_data, name, cellnoptr):
    problem = dmeta_logic.load(name, cellnoptr=cellnoptr)
    for seed in range(10):
        result = dmeta.minimize(problem, seed=seed, threads=1, target=OPTIMA[name] + 1e-12)
        assert result.f.item() == pytest.approx(OPTIMA[name], abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_planted_score_is_reached_despite_feedback(seed):
    synthetic = generate(150, 600, seed=seed)
    problem = LogicProblem(synthetic.network, synthetic.experiment)
    planted = problem.score(synthetic.planted).total
    assert dmeta.minimize(problem, seed=seed, threads=1, target=planted).f.item() <= planted


def test_a_better_migrant_is_rebuilt_only_for_the_local_search():
    synthetic = generate()
    problem = LogicProblem(synthetic.network, synthetic.experiment)
    migrant = dmeta.Solutions(
        synthetic.planted[None].astype(np.uint8), problem.evaluate(synthetic.planted), np.zeros(1)
    )
    for local_search in (True, False):
        colony, ants = (
            dmeta.AntColony(local_search=local_search),
            np.zeros((24, problem.space.size), np.uint8),
        )
        state = colony.start(problem, 1, 0, 1)
        colony.absorb(state, migrant)
        for expected in (local_search, False):
            colony.build(state, ants, 0, colony.ask(state, ants, 0.0))
            assert (ants[0] == synthetic.planted).all() == expected


@given(species=st.integers(8, 60), density=st.integers(1, 5), feedback=st.booleans(), seed=st.integers(0, 99))
def test_generated_data_are_the_planted_models(species, density, feedback, seed):
    synthetic = generate(species, density * species, 12, feedback=feedback, noise=0, seed=seed)
    score = LogicProblem(synthetic.network, synthetic.experiment).score(synthetic.planted)
    assert (score.fit, score.undefined) == (0, 0)
    assert len(synthetic.network.species) == species
    assert (
        len({gate.meaning for gate in synthetic.network.gates})
        == len(synthetic.network.gates)
        <= density * species
    )
    assert (
        len(np.unique(np.hstack([synthetic.experiment.stimulated, synthetic.experiment.inhibited]), axis=0))
        == 12
    )


@pytest.mark.parametrize("feedback", [False, True])
def test_feedback_creates_loops(feedback):
    synthetic = generate(150, 600, feedback=feedback)
    graph = networkx.DiGraph([(gate.inputs[0], gate.output) for gate in synthetic.prior.gates])
    assert networkx.is_directed_acyclic_graph(graph) != feedback
    assert len(synthetic.network.gates) >= 598


def test_the_bundled_example_is_generated():
    synthetic = generate(36, 112, 64, seed=1)
    network, data = fetch_files("example")
    assert network.read_text() == dmeta_logic.format_sif(synthetic.prior)
    assert data.read_text() == dmeta_logic.format_midas(synthetic.experiment)
