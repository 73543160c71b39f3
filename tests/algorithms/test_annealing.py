import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import dmeta
import dmeta_functions as functions
from dmeta import Annealing
from dmeta.algorithms.annealing import resampling
from dmeta.jit import kernel, record

SPHERE = functions.sphere(6, shifted=True)
NEGLIGIBLE_COOLING = 1e-15  # a cooling rate that leaves the temperature constant


def run_search(problem, algorithm, seed=1, **options):
    return dmeta.minimize(problem, algorithm, seed=seed, threads=1, **options)


def run_step(algorithm, state, problem):
    """Call ask and tell once. Return the evaluated rows, or None if ask returns PAUSE."""
    x = np.zeros_like(state.current.x)
    count = algorithm.ask(state, x, np.nan)
    if count == dmeta.PAUSE:
        return None
    algorithm.build(state, x, 0, count)
    algorithm.tell(state, dmeta.Solutions(x[:count], problem.evaluate(x[:count]), np.zeros(count)), np.nan)
    return x[:count]


def create_state_after_steps(algorithm, problem, steps):
    state = algorithm.start(problem, 1, 0, 1)
    for _ in range(steps):
        run_step(algorithm, state, problem)
    return state


def run_to_round(algorithm, states, problem):
    for state in states:
        while run_step(algorithm, state, problem) is not None:
            pass


def test_real_chains_reach_the_boltzmann_distribution():
    algorithm = Annealing(chains=2000, temperature=0.5, cooling=NEGLIGIBLE_COOLING, resample_every=10**9)
    state = create_state_after_steps(algorithm, functions.sphere(2), 400)
    assert scipy.stats.kstest(state.current.x.ravel(), scipy.stats.norm(0, 0.5).cdf).pvalue > 0.01
    assert state.scalars["acceptance"] == pytest.approx(0.44, abs=0.01)


def test_binary_chains_reach_the_boltzmann_distribution():
    algorithm = Annealing(chains=4000, temperature=1, cooling=NEGLIGIBLE_COOLING, resample_every=10**9)
    state = create_state_after_steps(algorithm, functions.one_max(4), 100)
    counts = np.bincount(state.current.f[:, 0].astype(int), minlength=5)
    assert (
        scipy.stats.chisquare(counts, 4000 * scipy.stats.binom.pmf(range(5), 4, 1 / (1 + np.e))).pvalue > 0.01
    )


def test_moves_are_laplace_distributed_and_cycle_through_variables():
    space = dmeta.Real(-np.inf, np.inf, start=(0, [4, 40]))
    problem, algorithm = dmeta.Problem(lambda x: x[:, 0], space, batch=True), Annealing(chains=2000)
    state = create_state_after_steps(algorithm, problem, 1)
    for j, size in ((0, 1), (1, 10), (0, 1)):
        before = state.current.x.copy()
        moves = run_step(algorithm, state, problem) - before
        assert not moves[:, 1 - j].any()
        assert scipy.stats.kstest(moves[:, j], scipy.stats.laplace(0, size).cdf).pvalue > 0.01


@pytest.mark.parametrize(("chains", "islands"), [(1, 1), (6, 1), (2, 3)])
def test_p_chains_cool_p_times_as_fast(chains, islands):
    algorithm = Annealing(
        chains=chains, temperature=7, cooling=2e-4, warm_up=0, pool_every=1, resample_every=50
    )
    result = run_search(SPHERE, algorithm, islands=islands, max_evaluations=3000)
    steps = result.iterations.values - 1
    np.testing.assert_allclose(result.temperature, 7 * (1 - chains * islands * 2e-4) ** steps)


def test_move_control_pools_the_islands_acceptance():
    algorithm = Annealing(
        temperature=1, cooling=NEGLIGIBLE_COOLING, warm_up=0, pool_every=1, resample_every=10**9
    )
    states = [algorithm.start(SPHERE, seed, seed, 3) for seed in range(3)]
    run_to_round(algorithm, states, SPHERE)
    algorithm.pool(states)
    run_to_round(algorithm, states, SPHERE)
    accepted = sum(state.variables["accepted"] for state in states)
    expected = states[0].variables["move_size"] * np.exp(3 * (accepted / (3 * 8 * 10) - 0.44))
    algorithm.pool(states)
    for state in states:
        np.testing.assert_allclose(state.variables["move_size"], expected)


def test_resampling_draws_by_boltzmann_weight_across_islands():
    algorithm = Annealing(chains=3000, temperature=2, cooling=NEGLIGIBLE_COOLING, warm_up=0, pool_every=1)
    states = [algorithm.start(SPHERE, seed, seed, 3) for seed in range(3)]
    run_to_round(algorithm, states, SPHERE)
    algorithm.pool(states)
    run_to_round(algorithm, states, SPHERE)
    for island, state in enumerate(states):
        state.current.x[:], state.current.f[:] = island, 1e6 + 2 * island
    algorithm.pool(states)
    x, f, _ = dmeta.Solutions.join(state.current for state in states)
    np.testing.assert_array_equal(f[:, 0], 1e6 + 2 * x[:, 0])
    weights = np.exp(-np.arange(3))
    assert (
        scipy.stats.chisquare(np.bincount(x[:, 0].astype(int)), 9000 * weights / weights.sum()).pvalue > 0.01
    )


@given(st.lists(st.tuples(st.floats(-1e300, 1e300), st.sampled_from([0, 1, 2])), min_size=2, max_size=20))
def test_resampling_copies_whole_states_of_least_violation(chains):
    state = Annealing(chains=len(chains), temperature=1).start(SPHERE, 1, 0, 1)
    x, f, violation = state.current
    x[:, 0], f[:, 0], violation[:] = range(len(chains)), *zip(*chains)
    distinct = resampling.resample_chains(state)
    assert [chains[int(source)] for source in x[:, 0]] == list(zip(f[:, 0], violation))
    assert set(violation) == {min(chain[1] for chain in chains)}
    assert distinct == len(set(x[:, 0]))


@pytest.mark.parametrize("chains", [2, 64])
def test_resampling_interval_grows_and_shrinks(chains):
    state = Annealing(chains=chains, temperature=1).start(SPHERE, 1, 0, 1)
    for spacing, is_expected in ((0, lambda interval: interval > 50), (100, lambda interval: interval == 1)):
        for _ in range(150):
            state.current.f[:, 0] = spacing * np.arange(chains)
            resampling.adapt_interval(state, resampling.resample_chains(state))
        assert is_expected(state.scalars["interval"])


@pytest.mark.parametrize("islands", [1, 3])
def test_run_without_budget_freezes(islands):
    result = run_search(SPHERE, Annealing(), islands=islands)
    assert result.stop_reason == "converged"
    assert result.f[0] <= result.final_f.min() < 1e-9
    np.testing.assert_allclose(SPHERE.evaluate(result.final_x)[:, 0], result.final_f)
    assert (result.move_size == result.move_size[0]).all()
    loose = run_search(SPHERE, Annealing(tolerance=1e-2), islands=islands)
    assert loose.evaluations.sum() < result.evaluations.sum() / 2


def test_best_state_is_stored_separately_from_final_state():
    result = run_search(
        SPHERE, Annealing(chains=1, temperature=50, cooling=NEGLIGIBLE_COOLING), max_evaluations=5000
    )
    assert result.f[0] < result.final_f / 3


@pytest.mark.parametrize("budget", [4000, 400_000])
def test_the_schedule_fits_the_budget(budget):
    result = run_search(SPHERE, Annealing(), max_evaluations=budget)
    assert result.f[0] < 1e-2
    assert result.stop_reason == "max_evaluations"


def test_the_schedule_fits_the_objectives_scale():
    def run_scaled(factor):
        problem = dmeta.Problem(lambda x: factor * SPHERE.evaluate(x), SPHERE.space, batch=True)
        return run_search(problem, Annealing(), max_evaluations=2000)

    small, large = run_scaled(2.0**-40), run_scaled(2.0**40)
    assert large.start_temperature / small.start_temperature == 2.0**80
    np.testing.assert_allclose(small.x, large.x)


def test_slow_cooling_beats_a_quench():
    problem = functions.rastrigin(20, shifted=True)
    annealed = run_search(problem, Annealing(chains=1), max_evaluations=300_000)
    quenched = run_search(
        problem, Annealing(chains=1, temperature=1e-6, cooling=NEGLIGIBLE_COOLING), max_evaluations=300_000
    )
    assert annealed.f.item() < quenched.f.item() / 3


def test_an_early_freeze_leaves_budget_for_more_anneals():
    result = run_search(functions.trap(24), Annealing(), target=0, max_evaluations=10**6)
    assert result.stop_reason == "target"
    assert run_search(functions.one_max(50), Annealing(), max_evaluations=10**5).anneals > 1


def test_mixed_variables_stay_in_bounds_and_leave_the_start_box():
    lower, upper = [-np.inf, 1e-6, 0, 3, 0], [np.inf, 1, 20, 3, 1]
    flags = np.eye(5)
    space = dmeta.Real(
        lower, upper, start=([0, 1e-6, 0, 3, 0], [1, 1, 20, 3, 1]), log=flags[1], integer=flags[2]
    )

    def compute_distance(x):
        assert ((lower <= x) & (x <= upper)).all()
        return (x[:, 0] - 300) ** 2 + np.log(x[:, 1] / 1e-4) ** 2 + (x[:, 2] - 7.2) ** 2 + x[:, 4]

    result = run_search(
        dmeta.Problem(compute_distance, space, batch=True), Annealing(), max_evaluations=20_000
    )
    for x in (result.x[0], result.final_x[0]):
        np.testing.assert_allclose(x, [300, 1e-4, 7, 3, 0], rtol=1e-2, atol=1e-5)


def test_constraints_hold_despite_failed_evaluations():
    def start_lower(x):
        return (x[0] + x[1] if x[0] > 4 else np.nan), 4.5 - x[0], 3 - x[1]

    problem = dmeta.Problem(start_lower, dmeta.Real([-5, -5], 5), inequalities=2)
    result = run_search(problem, Annealing(chains=2), max_evaluations=4000)
    assert result.violation[0] == 0
    assert result.f[0] == pytest.approx(7.5, abs=1e-3)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_constant_objective_converges(value):
    problem = dmeta.Problem(lambda x: value, dmeta.Real(-np.inf, np.inf, start=(0, [1])))
    result = run_search(problem, Annealing(chains=2))
    assert result.stop_reason == "converged"
    assert np.isfinite(result.final_x).all()


def test_islands_pool_about_40_times_by_default(monkeypatch):
    rounds = []
    monkeypatch.setattr(
        Annealing, "pool", staticmethod(lambda states: rounds.append(resampling.pool(states)))
    )
    run_search(functions.rosenbrock(6), Annealing(), islands=2, max_evaluations=400_000)
    assert 20 < len(rounds) < 50


def test_better_migrant_joins_the_chains():
    algorithm = Annealing(temperature=1e-6, cooling=1e-2)
    states = [algorithm.start(SPHERE, seed, seed, 3) for seed in range(2)]
    algorithm.absorb(states[1], dmeta.Solutions(SPHERE.optimum[None], np.zeros((1, 1)), np.zeros(1)))
    for _ in range(2):
        run_to_round(algorithm, states, SPHERE)
        algorithm.pool(states)
    assert all((state.current.x == SPHERE.optimum).all() for state in states)


def test_annealing_receives_migrants_from_other_algorithms():
    algorithms = [Annealing(), dmeta.DifferentialEvolution(), Annealing(), Annealing(chains=3)]
    result = run_search(SPHERE, algorithms, max_evaluations=20_000)
    assert result.evaluations.values.tolist() == [5000] * 4
    assert result.received[0] > 0
    assert result.final_f[0] < 1e-3


@kernel
def round_to_integers(data, memory, x, f, rng, fresh, allowance):
    """Move to the nearest integer point, as a local search for Rastrigin's function."""
    memory[0][0].call_count += 1
    squared_norm = 0.0
    for value in x:
        squared_norm += np.rint(value) ** 2
    if squared_norm < f[0]:
        f[0] = squared_norm
        for j in range(len(x)):
            x[j] = np.rint(x[j])
    return 1, True


@pytest.fixture
def rounding_problem():
    problem = functions.rastrigin(8)
    problem.improve, problem.call_count = round_to_integers, record(call_count=0)
    problem.improve_memory = lambda: (problem.call_count,)
    return problem


def test_each_short_anneal_is_refined(rounding_problem):
    result = run_search(rounding_problem, Annealing(sweeps=5))
    assert result.stop_reason == "stalled"
    assert result.f[0] == 0
    assert result.anneals == pytest.approx(result.iterations.item() / (5 * 8 + 2), abs=2)
    assert rounding_problem.call_count["call_count"] - result.anneals.item() in (0, 1)
    rounding_problem.call_count["call_count"] = 0
    run_search(rounding_problem, Annealing(local_search=False), max_evaluations=5000)
    assert rounding_problem.call_count["call_count"] == 0


def test_revisits_start_from_the_best_state():
    problem = functions.sphere(20)
    fresh, revisited = (
        run_search(problem, Annealing(sweeps=2, revisit=fraction), max_evaluations=30_000)
        for fraction in (0, 1)
    )
    assert revisited.f[0] < fresh.f[0] / 10


@pytest.mark.parametrize(
    "setting", [{"chains": 0}, {"cooling": 0.99}, {"temperature": -1}, {"adoption": 0.7}]
)
def test_invalid_settings_raise_input_error(setting):
    with pytest.raises(dmeta.InputError, match=next(iter(setting))):
        Annealing(**setting)
