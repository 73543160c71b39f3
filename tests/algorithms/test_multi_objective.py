import dataclasses
import json
from pathlib import Path

import moocore
import numpy as np
import pytest

import dmeta
from dmeta_functions import DTLZ, ZDT

TARGETS = json.loads((Path(__file__).parents[1] / "support" / "moea_expected.json").read_text())["quality"]
PROBLEMS = {"ZDT1": ZDT(1), "ZDT4": ZDT(4), "DTLZ2": DTLZ(2)}
CLASSES = {
    "NSGA-II": dmeta.NSGA2,
    "NSGA-IIr": dmeta.NSGA2r,
    "NSGA-IIa": dmeta.NSGA2a,
    "NSGA-III": dmeta.NSGA3,
    "MOEA/D": dmeta.MOEAD,
    "AbYSS": dmeta.AbYSS,
}
SMALL = {name: algorithm_class(population=31) for name, algorithm_class in CLASSES.items()}
SMALL |= {f"batched {name}": CLASSES[name](population=31, batched=True) for name in ("MOEA/D", "AbYSS")}
SMALL["AbYSS, 3 rounds"] = dmeta.AbYSS(population=31, improvement_rounds=3)
SMALL["published MOEA/D"] = dmeta.MOEAD(population=31, published=True)
SMALL["published NSGA-III"] = dmeta.NSGA3(population=31, published=True)
each_algorithm = pytest.mark.parametrize("algorithm", SMALL.values(), ids=SMALL.keys())
SQUARE = dmeta.Real([0, 0], [1, 1])


def run_search(problem, algorithm, evaluations=3000, seed=1, **options):
    return dmeta.minimize(problem, algorithm, max_evaluations=evaluations, seed=seed, threads=1, **options)


def compute_median_hypervolume(problem, algorithm, evaluations):
    fronts = (run_search(problem, algorithm, evaluations, seed)["f"].values for seed in range(15))
    return np.median([moocore.hypervolume(f, [1.1] * problem.objectives) for f in fronts])


def record_batch_sizes(algorithm):
    sizes = []
    run_search(dmeta.Problem(lambda x: sizes.append(len(x)) or x, SQUARE, 2, batch=True), algorithm, 400)
    return sizes


@pytest.mark.parametrize("row", TARGETS, ids=lambda row: "{algorithm}-{problem}-{population}".format(**row))
def test_quality_matches_jmetal(row):
    algorithm = CLASSES[row["algorithm"]](population=row["population"])
    if hasattr(algorithm, "published"):
        algorithm = dataclasses.replace(algorithm, published=True)
    median = compute_median_hypervolume(PROBLEMS[row["problem"]], algorithm, row["evaluations"])
    assert median >= row["min"] - 0.001 * (row["runs"] == 3)


@pytest.mark.parametrize(
    ("algorithm", "min_hypervolume"),
    [
        (dmeta.NSGA2(tournament="dominance"), 0.86862),
        (dmeta.MOEAD(100), 0.8246),
        (dmeta.MOEAD(100, batched=True), 0.8246),
        (dmeta.AbYSS(batched=True), 0.86),
    ],
)
def test_quality_of_variants(algorithm, min_hypervolume):
    assert compute_median_hypervolume(PROBLEMS["ZDT1"], algorithm, 25_000) >= min_hypervolume


@each_algorithm
def test_front_has_at_most_population_solutions(algorithm):
    problem = dmeta.Problem(lambda x: (x[0], 1 - x[0]), SQUARE, 2)  # every point is non-dominated
    assert 15 < run_search(problem, algorithm, 1013).sizes["solution"] <= 31


@each_algorithm
def test_finds_the_edge_of_a_small_feasible_disc_among_failures(algorithm):
    def evaluate_disc(x):
        return (x[0], x[1], np.hypot(*(x - 0.6)) - 0.05) if x[0] > 0.3 else (np.nan, 0, 0)

    result = run_search(dmeta.Problem(evaluate_disc, SQUARE, 2, inequalities=1), algorithm)
    x = result["x"].values
    radii = np.hypot(*(x - 0.6).T)
    assert radii.max() <= 0.05
    assert np.median(radii) > 0.048
    assert np.ptp(x, axis=0).min() > 0.025


@each_algorithm
def test_leaves_the_start_box_and_keeps_fixed_variables(algorithm):
    space = dmeta.Real([-np.inf, 0, 2], [np.inf, np.inf, 2], start=([0, 0, 2], [1, 1, 2]))
    problem = dmeta.Problem(
        lambda x: ((x[0] + 1) ** 2 + (x[1] - 2) ** 2, (x[0] + 2) ** 2 + (x[1] - 2) ** 2), space, 2
    )
    x = run_search(problem, algorithm, 5000)["x"].values
    assert np.median(x, axis=0) == pytest.approx([-1.5, 2, 2], abs=0.4)
    assert (x[:, 2] == 2).all()


@each_algorithm
@pytest.mark.parametrize("batches", [0, 1, 9])
def test_a_migrant_that_arrives_between_ask_and_tell_is_kept(algorithm, batches):
    problem = PROBLEMS["ZDT1"]
    state, x = algorithm.start(problem, 1, 0, 1), np.zeros((algorithm.batch_size(problem), 30))
    migrant = dmeta.Solutions(np.full((1, 30), 0.5), np.full((1, 2), -1.0), np.zeros(1))
    for batch in range(12):
        rows = x[: algorithm.ask(state, x, np.nan)]
        if batch == batches:
            algorithm.absorb(state, migrant)
        algorithm.tell(
            state, dmeta.Solutions(rows, problem.evaluate(rows).copy(), np.zeros(len(rows))), np.nan
        )
    front = algorithm.front(state).non_dominated()
    assert (front.x.tolist(), front.f.tolist()) == (migrant.x.tolist(), migrant.f.tolist())


@pytest.mark.parametrize("algorithm_class", CLASSES.values())
def test_five_objective_front_converges(algorithm_class):
    radii = np.linalg.norm(
        run_search(DTLZ(2, objectives=5), algorithm_class(population=200), 30_000)["f"], axis=1
    )
    # The front is at radius 1 and a random point at 1.83. Dominance gives little selection pressure here, in
    # pygmo's NSGA-II too.
    assert np.median(radii) < (1.1 if algorithm_class in (dmeta.MOEAD, dmeta.NSGA3) else 1.7)


@pytest.mark.parametrize("algorithm_class", [dmeta.MOEAD, dmeta.AbYSS])
def test_sequential_unless_batched(algorithm_class):
    assert set(record_batch_sizes(algorithm_class(population=20))[1:]) == {1}
    assert set(record_batch_sizes(algorithm_class(population=25, batched=True))) == {25}


@pytest.mark.parametrize("batched", [False, True])
def test_abyss_without_improvement_still_restarts_and_advances(batched):
    algorithm = dmeta.AbYSS(20, improvement_rounds=0, batched=batched)
    first, result = (run_search(PROBLEMS["ZDT1"], algorithm, budget) for budget in (20, 5000))
    assert result["restarts"] > 0
    assert result["f"][:, 1].min() < first["f"][:, 1].min() - 0.5


@each_algorithm
def test_resumed_synchronous_islands_match_an_uninterrupted_run(algorithm, tmp_path):
    options = {"islands": 2, "synchronous": True, "exchange_every": 200}
    uninterrupted = run_search(PROBLEMS["ZDT1"], algorithm, 3000, **options)
    for budget in (1234, 3000):
        resumed = run_search(PROBLEMS["ZDT1"], algorithm, budget, checkpoint=tmp_path / "run", **options)
    assert (uninterrupted["received"] > 0).all()
    assert resumed["x"].equals(uninterrupted["x"])


def test_nsga2_finds_a_whole_binary_front():
    def evaluate_lotz(x):
        return -np.cumprod(x).sum(), -np.cumprod(1 - x[::-1]).sum()

    result = run_search(dmeta.Problem(evaluate_lotz, dmeta.Binary(12), 2), dmeta.NSGA2(41), 6000)
    assert result["f"].values.tolist() == [[-ones, ones - 12] for ones in range(12, -1, -1)]


def test_nsga2a_favours_the_operator_whose_children_survive():
    # With these settings, crossover and the differential step only make copies.
    algorithm = dmeta.NSGA2a(crossover_probability=0, de_weight=0, mutation_probability=1)
    problem = PROBLEMS["ZDT1"]
    state, x = algorithm.start(problem, 1, 0, 1), np.zeros((100, 30))
    algorithm.ask(state, x, np.nan)
    algorithm.tell(state, dmeta.Solutions(x, np.zeros((100, 2)), np.zeros(100)), np.nan)
    first = x.copy()
    algorithm.ask(state, x, np.nan)
    mutated = ~np.isin(x[:, 0], first[:, 0])
    f = np.outer(np.where(mutated, -1.0, 1.0), [1, 1])
    algorithm.tell(state, dmeta.Solutions(x, f, np.zeros(100)), np.nan)
    assert 15 < mutated.sum() < 50
    assert algorithm.report(state)["share_mutation"] == mutated.sum() / (mutated.sum() + 2 + 2)


@pytest.mark.parametrize(("population", "objectives"), [(5, 2), (105, 3), (100, 3), (5, 5), (300, 8)])
def test_moead_weights_are_distinct_and_include_the_corners(population, objectives):
    weights = dmeta.MOEAD(population).weights(objectives)
    assert np.unique(weights, axis=0).shape == (population, objectives)
    assert weights.sum(axis=1) == pytest.approx(1)
    assert (weights.max(axis=0) == 1).all()


@pytest.mark.parametrize("algorithm_class", CLASSES.values())
def test_every_setting_is_checked_and_has_an_effect(algorithm_class):
    default = algorithm_class(population=30)
    f = run_search(PROBLEMS["ZDT4"], default, 1500)["f"]
    alternatives = {
        "tournament": "dominance",
        "batched": True,
        "published": True,
        "pool_size": 30,
        "replacements": 5,
    }
    for field in dataclasses.fields(algorithm_class):
        if field.name == "published" and algorithm_class is dmeta.AbYSS:
            continue  # it affects only integer variables and large populations
        value = alternatives.get(field.name, 0.3 if "float" in str(field.type) else 3)
        changed = dataclasses.replace(default, **{field.name: value})
        assert not run_search(PROBLEMS["ZDT4"], changed, 1500)["f"].equals(f), field.name
        if field.name != "batched":
            with pytest.raises(dmeta.InputError, match=field.name):
                algorithm_class(**{field.name: -1})


@pytest.mark.parametrize("objectives", [2, 3])
@pytest.mark.parametrize(
    "algorithm",
    [*(cls(population=64) for cls in CLASSES.values()), dmeta.NSGA3(64, published=True)],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_a_front_that_fits_in_the_population_loses_no_point(algorithm, objectives):
    evaluated = []

    def evaluate(x):
        f = np.column_stack([x[:, 0] ** 2, (60 - x[:, 0]) ** 3, x[:, 0]])[:, :objectives] + x[:, 1:]
        evaluated.extend(f)
        return f

    problem = dmeta.Problem(evaluate, dmeta.Integer([0, 0], [60, 1000]), objectives, batch=True)
    result = run_search(problem, algorithm, 2011)
    expected = np.unique(moocore.filter_dominated(np.array(evaluated, float)), axis=0)
    assert len(expected) > 40
    np.testing.assert_array_equal(np.unique(result["f"], axis=0), expected)


@pytest.mark.parametrize("algorithm", [dmeta.MOEAD(31), dmeta.NSGA3(31), dmeta.NSGA3(31, published=True)])
def test_search_does_not_depend_on_the_scales_of_the_objectives(algorithm):
    base = PROBLEMS["DTLZ2"]
    plain, scaled = (
        run_search(
            dmeta.Problem(lambda x, s=s: base.evaluate(x) * s, base.space, 3, batch=True), algorithm, 900
        )
        for s in ([1, 1, 1], [2.0**-20, 1, 2.0**20])
    )
    if isinstance(algorithm, dmeta.NSGA3) and algorithm.published:  # its first extreme points use raw values
        assert np.median(np.linalg.norm(base.evaluate(scaled["x"].values), axis=1)) < 1.2
    else:
        assert scaled["x"].equals(plain["x"])


def test_moead_reaches_the_feasible_region_of_mw1():
    def evaluate_mw1(x):
        g = 15 - np.exp(-10 * (x[:, 1:] ** 13 - 0.5 - np.arange(1, 15) / 30) ** 2).sum(axis=1)
        f0, f1 = x[:, 0], g - 0.85 * x[:, 0]
        return np.column_stack([f0, f1, f0 + f1 - 1 - 0.5 * np.sin(2 * np.pi * 2**0.5 * (f1 - f0)) ** 8])

    problem = dmeta.Problem(evaluate_mw1, dmeta.Real([0] * 15, 1), 2, inequalities=1, batch=True)
    results = [run_search(problem, dmeta.MOEAD(batched=True), 15_000, seed) for seed in range(5)]
    assert sum(result.attrs["feasible"] for result in results) >= 4


@pytest.mark.parametrize("algorithm_class", [dmeta.MOEAD, dmeta.AbYSS])
def test_large_population_converges_and_is_filled(algorithm_class):
    f = run_search(DTLZ(2), algorithm_class(population=2100), 60_000)["f"].values
    assert 1200 < len(f) <= 2100
    assert np.median(np.linalg.norm(f, axis=1)) < 1.05


def test_nsga2_keeps_a_discrete_front_of_real_variables():
    problem = dmeta.Problem(
        lambda x: np.hstack([x // 1, (60 - x // 1) ** 2]), dmeta.Real(0, 60.9), 2, batch=True
    )
    assert np.unique(run_search(problem, dmeta.NSGA2(), 10_000)["f"][:, 0]).tolist() == list(range(61))
