import dataclasses
import json
import resource
import shutil

import numpy as np
import pytest
import xarray

import dmeta

WEIGHTS = np.random.default_rng(0).normal(size=(20, 20))


def make_counting_problem(calls, scale=1.0):
    def compute_energy(x):
        calls.append(1)
        return scale * float(x @ WEIGHTS @ x)

    return dmeta.Problem(compute_energy, dmeta.Binary(20), cache=False)


def test_every_setting_is_a_dimension_and_each_cell_is_that_run():
    problems = {"a": make_counting_problem([]), "b": dmeta.Problem(np.sum, dmeta.Binary(7))}
    vary = {"islands": [1, 2], "ants": [4, 9], "adaptive": [False, True]}
    study = dmeta.study(
        problems, [dmeta.AntColony(), dmeta.Genetic()], runs=2, vary=vary, max_evaluations=300
    )
    assert study.best.sizes == {
        "problem": 2,
        "algorithm": 2,
        "islands": 2,
        "ants": 2,
        "adaptive": 2,
        "run": 2,
    }
    assert len(np.unique(study.seed)) == 64
    cell = study.sel(problem="a", algorithm="AntColony", islands=2, ants=9, adaptive=False, run=1)
    colony = dmeta.AntColony(ants=9, adaptive=False)
    single_run = dmeta.minimize(
        problems["a"], colony, islands=2, max_evaluations=300, seed=cell["seed"].item()
    )
    assert cell.best == single_run.f[0].item() == cell.history_f.min()
    assert cell.x[0].values.tolist() == single_run.x[0].values.tolist()
    assert cell.evaluations == cell.history_evaluations.max() == 300
    assert (cell.history_f.dropna("record").diff("record") <= 0).all()
    assert study.x.sel(problem="b").isel(variable=slice(7, None)).isnull().all()


@pytest.mark.parametrize(
    ("algorithm", "call_count"), [(dmeta.AntColony(), 500), (dmeta.Annealing(), 100 + 250 + 500)]
)
def test_budgets_are_recorded_from_one_run_unless_the_algorithm_plans(algorithm, call_count):
    calls = []
    study = dmeta.study(
        make_counting_problem(calls), algorithm, runs=1, budgets=[250, 100, 500], islands=2
    ).isel(run=0)
    assert len(calls) == call_count
    for budget in (100, 250, 500):
        cell = study.sel(budget=budget)
        single_run = dmeta.minimize(
            make_counting_problem([]), algorithm, islands=2, max_evaluations=budget, seed=cell["seed"].item()
        )
        assert (cell.best, cell.evaluations) == (single_run.f[0].item(), budget)


def test_targets_may_differ_by_problem():
    problems = {
        "easy": dmeta.Problem(np.sum, dmeta.Binary(5)),
        "unreachable": dmeta.Problem(np.sum, dmeta.Binary(5)),
    }
    study = dmeta.study(problems, runs=3, target={"easy": 0, "unreachable": -1}, max_evaluations=2000)
    assert study.hit.mean("run").values.tolist() == [1, 0]


def test_an_extended_study_computes_only_what_is_new(tmp_path):
    calls, store = [], tmp_path / "study.nc"
    first = dmeta.study(
        make_counting_problem(calls), runs=2, vary={"ants": [8]}, max_evaluations=100, store=store
    )
    calls.clear()
    extended_options = {"runs": 3, "vary": {"ants": [4, 8]}, "max_evaluations": 100}
    study = dmeta.study(make_counting_problem(calls), store=store, **extended_options)
    assert len(calls) == 4 * 100 + 2  # two stored solutions are evaluated again
    expected = dmeta.study(make_counting_problem([]), seed=first.attrs["seed"], **extended_options)
    names = ["best", "x", "seed", "history_f", "restarts", "stop_reason"]
    xarray.testing.assert_equal(study[names], expected[names])
    subset = dmeta.study(
        make_counting_problem([]), runs=1, vary={"ants": [4]}, max_evaluations=100, store=store
    )
    assert subset.best.shape == (1, 1)
    assert xarray.load_dataset(store).finished.sum() == 6
    assert [path.name for path in tmp_path.iterdir()] == ["study.nc"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problems": make_counting_problem([], 2.0)}, "now evaluate differently"),
        ({"max_evaluations": 60}, "max_evaluations = 50"),
        ({"algorithms": dmeta.AntColony(ants=3)}, "ants = 24, not 3"),
        ({"vary": {"islands": [1]}}, "dimensions"),
        ({"seed": 2}, "seed = 1, not 2"),
    ],
)
def test_a_store_of_another_study_is_rejected_and_unchanged(tmp_path, change, message):
    options = {
        "problems": make_counting_problem([]),
        "algorithms": dmeta.AntColony(),
        "runs": 1,
        "max_evaluations": 50,
        "seed": 1,
    }
    dmeta.study(**options, store=tmp_path / "study.nc")
    before = (tmp_path / "study.nc").read_bytes()
    with pytest.raises(dmeta.InputError, match=message):
        dmeta.study(**options | change, store=tmp_path / "study.nc")
    assert (tmp_path / "study.nc").read_bytes() == before


def copy_store_during_fourth_run(directory, options):
    """Return a store and journal as a kill would leave them: three runs, all in the journal."""
    calls = []

    def compute_energy(x):
        calls.append(1)
        if len(calls) == 3 * options["max_evaluations"] + 1:
            shutil.copytree(directory / "running", directory / "killed")
        return float(x @ WEIGHTS @ x)

    problem = dmeta.Problem(compute_energy, dmeta.Binary(20))
    return dmeta.study(problem, store=directory / "running/s.nc", **options), directory / "killed/s.nc"


@pytest.fixture
def killed_study(tmp_path, monkeypatch):
    monkeypatch.setattr("dmeta.storage.study.MIN_WRITE_INTERVAL_SECONDS", np.inf)
    options = {"runs": 5, "max_evaluations": 30, "seed": 1}
    return *copy_store_during_fourth_run(tmp_path, options), options


@pytest.mark.parametrize(
    ("damage", "lost_run_count"),
    [
        (lambda lines: [*lines, b'[{"problem": "co'], 0),
        (lambda lines: [lines[0], b"\0" * 50 + b"\n", *lines[1:]], 0),
        (lambda lines: [lines[0], b"\0" * len(lines[1]), lines[2]], 1),
        (lambda lines: [b"\xff\xfe\n", b"[1, 2]\n", b"[{}, {}]\n", b"null\n", *lines], 0),
        (lambda lines: [lines[0].replace(b'"run": 0', b'"run": 99'), *lines[1:]], 1),
    ],
)
def test_a_killed_study_repeats_only_the_runs_that_its_journal_lacks(killed_study, damage, lost_run_count):
    expected, store, options = killed_study
    journal = store.with_name("s.nc.journal")
    journal.write_bytes(b"".join(damage(journal.read_bytes().splitlines(keepends=True))))
    calls = []
    resumed = dmeta.study(make_counting_problem(calls), store=store, **options)
    assert len(calls) == (2 + lost_run_count) * 30 + 2
    xarray.testing.assert_equal(resumed[["x", "best", "seed"]], expected[["x", "best", "seed"]])


def test_a_changed_objective_is_detected_from_the_journal(killed_study):
    _, store, options = killed_study
    with pytest.raises(dmeta.InputError, match="different objective"):
        dmeta.study(make_counting_problem([], 2.0), store=store, **options)


def test_status_counts_the_runs_in_the_journal(killed_study, capsys):
    from dmeta.cli.status import show_status

    expected, store, _ = killed_study
    show_status(store, json=True)
    status = json.loads(capsys.readouterr().out)
    assert (status["finished"], status["runs"], status["evaluations"]) == (3, 5, 90)
    assert status["best"] == {"compute_energy": expected.best[:3].min().item()}


def make_constrained_problem(lower_limit):
    return dmeta.Problem(lambda x: (x @ x, lower_limit - x[0]), dmeta.Real([-1, -1], 1), inequalities=1)


def make_noisy_problem(offset):
    return dmeta.Problem(lambda x, rng: offset + x @ x + rng.normal(), dmeta.Real([-1, -1], 1), noisy=True)


def make_unbounded_problem(start):
    return dmeta.Problem(lambda x: x @ x, dmeta.Real([-np.inf] * 2, np.inf, start=(start, start + 1)))


@pytest.mark.parametrize(
    "make_problem", [make_constrained_problem, make_noisy_problem, make_unbounded_problem]
)
def test_a_changed_problem_is_rejected_and_an_unchanged_one_extends(tmp_path, make_problem):
    options = {"max_evaluations": 60, "seed": 1, "store": tmp_path / "study.nc"}
    dmeta.study(make_problem(0), runs=1, **options)
    with pytest.raises(dmeta.InputError, match="holds a study with a different"):
        dmeta.study(make_problem(0.01), runs=2, **options)
    assert dmeta.study(make_problem(0), runs=2, **options).finished.values.tolist() == [True, True]


def test_a_noisy_hit_requires_the_confirmed_mean_to_reach_the_target():
    targets = {"target": [-1.5, 5.0]}  # no mean is below 0, but 7% of the draws at the optimum are below -1.5
    study = dmeta.study(make_noisy_problem(0), runs=3, vary=targets, max_evaluations=2000, seed=1)
    assert (study.stop_reason == "target").all()
    assert dmeta.stats.hit_rate(study).values.tolist() == [0, 1]
    fixed = dmeta.study(make_noisy_problem(0), runs=3, target=-1.5, max_evaluations=2000, seed=1)
    assert dmeta.stats.time_to_target(fixed).expected == np.inf


def test_extension_keeps_variables_named_like_a_varied_setting(tmp_path):
    options = {"vary": {"temperature": [1.0, 2.0]}, "max_evaluations": 100, "store": tmp_path / "study.nc"}
    first = dmeta.study(make_counting_problem([]), dmeta.Annealing(), runs=1, **options)
    extended = dmeta.study(make_counting_problem([]), dmeta.Annealing(), runs=2, **options)
    xarray.testing.assert_equal(extended.temperature_found.sel(run=[0]), first.temperature_found)
    assert extended.temperature_found.notnull().all()


def test_a_study_resumes_if_its_largest_problem_has_no_finished_run(tmp_path):
    def run_study(function):
        problems = {
            "small": dmeta.Problem(np.sum, dmeta.Binary(2)),
            "large": dmeta.Problem(function, dmeta.Binary(5), name="large"),
        }
        return dmeta.study(problems, runs=1, max_evaluations=30, store=tmp_path / "study.nc")

    assert run_study(lambda x: 1 / 0).finished.values.tolist() == [[True], [False]]
    assert run_study(np.sum).finished.values.tolist() == [[True], [True]]


def test_a_setting_added_by_a_migration_keeps_stored_runs_and_seeds(tmp_path):
    migration = dmeta.Migration(added_settings={"added": 0})
    namespace = {"migrations": (*dmeta.AntColony.migrations, migration)}
    later_class = dataclasses.make_dataclass(
        "AntColony", [("added", int, 0)], bases=(dmeta.AntColony,), namespace=namespace, frozen=True
    )
    problem, options = make_counting_problem([]), {"max_evaluations": 30, "store": tmp_path / "study.nc"}
    first = dmeta.study(problem, dmeta.AntColony(), runs=1, **options)
    with pytest.raises(dmeta.InputError, match="added = 0, not 1"):
        dmeta.study(problem, later_class(added=1), runs=2, **options)
    extended = dmeta.study(problem, later_class(), runs=2, **options)
    assert extended.seconds[0] == first.seconds[0]
    expected = dmeta.study(problem, dmeta.AntColony(), runs=2, max_evaluations=30, seed=first.attrs["seed"])
    xarray.testing.assert_equal(extended[["seed", "x"]], expected[["seed", "x"]])


def test_a_disk_that_fills_raises_an_error_with_every_run(tmp_path, caplog):
    limits, store = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / "study.nc"
    expected = dmeta.study(make_counting_problem([]), runs=3, max_evaluations=30, seed=1)

    def compute_energy(x):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        return float(x @ WEIGHTS @ x)

    problem = dmeta.Problem(compute_energy, dmeta.Binary(20))
    try:
        with pytest.raises(dmeta.DmetaError, match=r"Cannot write .*study\.nc") as raised:
            dmeta.study(problem, runs=3, max_evaluations=30, seed=1, store=store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    xarray.testing.assert_equal(raised.value.result.best, expected.best)
    assert caplog.text.count("study.nc.journal") == 1
    resumed = dmeta.study(make_counting_problem([]), runs=3, max_evaluations=30, store=store)
    xarray.testing.assert_equal(resumed.best, expected.best)


@pytest.mark.parametrize("reason", ["workers_lost", "scheduler_lost"])
def test_a_lost_cluster_raises_an_error_with_the_finished_runs(monkeypatch, reason):
    from dmeta.runtime.run import Run

    execute, calls = Run.execute, []

    def lose_cluster_in_second_run(*arguments, **options):
        calls.append(1)
        result = execute(*arguments, **options)
        return (
            result._replace(attributes=result.attributes | {"stop_reason": reason}) if calls[1:] else result
        )

    monkeypatch.setattr(Run, "execute", lose_cluster_in_second_run)
    with pytest.raises(dmeta.ClusterError, match=reason.replace("_", " ")) as raised:
        dmeta.study(make_counting_problem([]), runs=3, max_evaluations=30, spread="islands")
    assert raised.value.result.finished.values.tolist() == [True, False, False]
    assert not raised.value.result.failed.any()


def test_a_failed_run_is_recorded_and_retried_on_resume(tmp_path):
    calls = []

    def fail_once(x):
        calls.append(1)
        return 1 / (len(calls) - 60) * 0.0 + x.sum()

    options = {"runs": 3, "max_evaluations": 50, "store": tmp_path / "study.nc"}
    study = dmeta.study(dmeta.Problem(fail_once, dmeta.Binary(5), cache=False), **options)
    assert study.failed.values.tolist() == [False, True, False]
    assert "ZeroDivisionError" in study.error[1].item()
    assert np.isnan(study.best[1])
    assert dmeta.study(dmeta.Problem(fail_once, dmeta.Binary(5), cache=False), **options).finished.all()


def test_ctrl_c_returns_the_runs_that_ended():
    calls = []

    def interrupt_once(x):
        calls.append(1)
        if len(calls) == 120:
            raise KeyboardInterrupt
        return x.sum()

    study = dmeta.study(
        dmeta.Problem(interrupt_once, dmeta.Binary(5), cache=False), runs=4, max_evaluations=50
    )
    assert study.finished.values.tolist() == [True, True, False, False]
    assert not study.failed.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"populaton": [1]}}, "Did you mean 'population'"),
        ({"max_evals": 5}, "Did you mean 'max_evaluations'"),
        ({"vary": {"ants": [4, 0]}}, "ants must be"),
        ({"vary": {"ants": 4}}, "list of values"),
        ({"vary": {"ants": [4, 4]}}, "distinct"),
        ({"vary": {"islands": [1]}, "islands": 2}, "both fixed and varied"),
        ({"algorithms": [dmeta.AntColony(), dmeta.AntColony(ants=3)]}, "same name"),
        ({"budgets": [5], "max_evaluations": 5}, "not both"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(options, message):
    calls = []
    with pytest.raises(dmeta.InputError, match=message):
        dmeta.study(make_counting_problem(calls), **options)
    assert not calls
