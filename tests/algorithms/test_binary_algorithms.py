"""The ant colony and the genetic algorithm, against their definitions in González et al. (2022)."""

import numpy as np
import pytest
from scipy import stats

import dmeta
from dmeta import Solutions


def create_state(algorithm, size):
    problem = dmeta.Problem(np.sum, dmeta.Binary(size))
    return algorithm.start(problem, 1, 0, 1), np.zeros((algorithm.batch_size(problem), size), np.uint8)


def generate_batch(algorithm, state, x):
    count = algorithm.ask(state, x, np.nan)
    algorithm.build(state, x, 0, count)
    return x[:count].copy()


def make_solutions(x, f):
    return Solutions(np.array(x, np.uint8), np.array(f, float).reshape(-1, 1), np.zeros(len(x)))


class ReferenceColony:
    """Algorithm 2 in the article's own units, with section 6.1's evaporation held at 0.1 or more."""

    def __init__(self, size, settings, first_score):
        self.size, self.settings = size, settings
        self.best, self.best_f = None, np.inf
        self.iteration = self.stall_count = self.restarts = 0
        self.update_gb = 10
        self.trails = np.full((2, size), 1 / (settings.evaporation * first_score))

    def update_best(self, x, f):
        if f >= self.best_f:
            return False
        self.best, self.best_f, self.stall_count = x, f, 0
        return True

    def update_trails(self, ants, scores):
        settings, best_index = self.settings, scores.argmin()
        self.iteration += 1
        if not self.update_best(ants[best_index], scores[best_index]):
            self.stall_count += 1
        rho = settings.evaporation
        if settings.adaptive:
            rho = max(rho - 0.1 * int(5 * self.stall_count / settings.restart), 0.1)
        trail_max = 1 / (rho * self.best_f)
        path, f = (
            (ants[best_index], scores[best_index])
            if self.iteration % self.update_gb
            else (self.best, self.best_f)
        )
        self.trails *= 1 - rho
        self.trails[path, range(self.size)] += 1 / f
        self.trails = self.trails.clip(trail_max / (2 * self.size), trail_max)
        if self.stall_count < settings.restart * 0.25:
            self.update_gb = 10
        elif self.stall_count < settings.restart * 0.5:
            self.update_gb = 5
        else:
            self.update_gb = 2
        if self.stall_count > settings.restart:
            self.trails[:] = 1 / (settings.evaporation * self.best_f)
            self.stall_count, self.update_gb = 0, 10
            self.restarts += 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"adaptive": False}, {"restart": 13, "evaporation": 0.8}, {"ants": 1, "evaporation": 0.25}],
)
def test_trails_follow_algorithm_2(settings):
    algorithm, size = dmeta.AntColony(**settings), 17
    state, x = create_state(algorithm, size)
    random, reference = np.random.default_rng(1), None
    for iteration in range(400):
        ants = generate_batch(algorithm, state, x)
        scores = 1 + 3 * random.random(len(ants))
        reference = reference or ReferenceColony(size, algorithm, scores.min())
        if iteration in (120, 140, 260):  # the second is no better, and changes nothing
            migrant, f = random.integers(0, 2, size), reference.best_f * (1 if iteration == 140 else 0.7)
            algorithm.absorb(state, make_solutions([migrant], [f]))
            reference.update_best(migrant, f)
        algorithm.tell(state, make_solutions(ants, scores), np.nan)
        reference.update_trails(ants, scores)
        np.testing.assert_allclose(state.trails / reference.best_f, reference.trails, rtol=1e-9)
        np.testing.assert_array_equal(state.best.x[0], reference.best)
    assert algorithm.report(state)["restarts"] == reference.restarts > 1


def test_ants_choose_each_bit_independently_in_proportion_to_the_trails():
    algorithm = dmeta.AntColony(ants=20_000)
    state, x = create_state(algorithm, 4)
    for path, f in (([1, 1, 0, 0], 2.0), ([1, 0, 1, 0], 3.0)):
        algorithm.tell(state, make_solutions([path], [f]), np.nan)
    ants = generate_batch(algorithm, state, x)
    probabilities = state.trails[1] / state.trails.sum(axis=0)
    assert len(set(probabilities)) == 4
    patterns = np.arange(16)[:, None] >> np.arange(4) & 1
    expected = np.where(patterns, probabilities, 1 - probabilities).prod(axis=1)
    codes = ants @ (1 << np.arange(4))
    assert stats.chisquare(np.bincount(codes, minlength=16), expected * len(ants)).pvalue > 1e-3
    assert stats.pearsonr(codes[1:], codes[:-1]).pvalue > 1e-3


def test_colony_is_invariant_to_objective_scale():
    weights = np.arange(1, 31)

    def compute_history(scale):
        problem = dmeta.Problem(lambda x: scale * (1 + x @ weights), dmeta.Binary(30))
        return dmeta.minimize(problem, dmeta.AntColony(), max_evaluations=2000, seed=1)["history_f"] / scale

    np.testing.assert_array_equal(compute_history(2.0**-300), compute_history(2.0**300))


@pytest.mark.parametrize("algorithm", [dmeta.AntColony(), dmeta.Genetic()])
def test_build_is_independent_of_row_partition(algorithm):
    state, x = create_state(algorithm, 70)
    for _ in range(3):
        batch = generate_batch(algorithm, state, x)
        x[:] = 0
        for rows in ((11, len(batch)), (10, 11), (0, 10)):
            algorithm.build(state, x, *rows)
        np.testing.assert_array_equal(x[: len(batch)], batch)
        assert len(np.unique(batch, axis=0)) == len(batch)
        algorithm.tell(state, make_solutions(batch, 1 + batch.sum(axis=1)), np.nan)


def create_ranked_state(algorithm, members):
    """Make a population whose members' ranks are their rows in `members`, though not in the state."""
    state, x = create_state(algorithm, members.shape[1])
    order = np.random.default_rng(1).permutation(len(members))
    algorithm.tell(state, make_solutions(members[order], order), np.nan)
    return state, x


@pytest.mark.parametrize("pressure", [1, 1.2, 2])
def test_parents_follow_linear_ranking_with_minimum_spread(pressure):
    algorithm = dmeta.Genetic(population=10, elite=0, pressure=pressure, mutations=0)
    state, x = create_ranked_state(algorithm, np.eye(10))
    weights, inherited, generations = np.linspace(pressure, 2 - pressure, 10), np.zeros(10), 4000
    for _ in range(generations):
        inherited += generate_batch(algorithm, state, x).sum(axis=0)
        copies = state.members.x[state.mating_pool].sum(axis=0)
        assert (abs(copies - weights) < 1).all()  # stochastic universal sampling
    np.testing.assert_allclose(inherited / generations, weights, atol=0.06)


def test_crossover_is_uniform():
    algorithm = dmeta.Genetic(population=2, elite=0, pressure=1, mutations=0)
    state, x = create_ranked_state(algorithm, np.array([[0] * 4, [1] * 4]))
    children = np.concatenate([generate_batch(algorithm, state, x) for _ in range(4000)])
    expected = np.full(16, 1 / 32)
    expected[[0, 15]] += 1 / 4  # half the children have the same member as both parents
    counts = np.bincount(children @ (1 << np.arange(4)), minlength=16)
    assert stats.chisquare(counts, expected * len(children)).pvalue > 1e-3


def test_mutation_flips_bits_independently():
    algorithm = dmeta.Genetic()
    state, x = create_ranked_state(algorithm, np.zeros((50, 20)))
    children = np.concatenate([generate_batch(algorithm, state, x) for _ in range(300)])
    distribution = stats.binom(20, 0.5 / 20)
    expected = np.append(distribution.pmf(range(3)), distribution.sf(2)) * len(children)
    assert stats.chisquare(np.bincount(children.sum(axis=1).clip(max=3).astype(int)), expected).pvalue > 1e-3
    assert stats.chisquare(children.sum(axis=0)).pvalue > 1e-3


def test_initial_population_has_an_all_ones_member_and_only_the_elite_survive():
    algorithm = dmeta.Genetic()
    state, x = create_state(algorithm, 40)
    first = generate_batch(algorithm, state, x)
    assert first.all(axis=1).tolist() == [True] + [False] * 49
    algorithm.tell(state, make_solutions(first, np.arange(50)[::-1]), np.nan)
    children = generate_batch(algorithm, state, x)
    algorithm.tell(state, make_solutions(children, 100 + np.arange(45)), np.nan)
    assert sorted(state.members.f[:, 0]) == [*range(5), *range(100, 145)]


@pytest.mark.parametrize(
    ("algorithm_class", "setting"),
    [
        (dmeta.AntColony, {"ants": 0}),
        (dmeta.AntColony, {"restart": 2.5}),
        (dmeta.AntColony, {"evaporation": 0}),
        (dmeta.Genetic, {"elite": 50}),
        (dmeta.Genetic, {"pressure": 3}),
        (dmeta.Genetic, {"mutations": -1}),
    ],
)
def test_invalid_settings_raise_input_error(algorithm_class, setting):
    with pytest.raises(dmeta.InputError, match=next(iter(setting))):
        algorithm_class(**setting)
