import pytest
import xarray
from helpers import make_qubo

import dmeta

OPTIONS = {"runs": 2, "budgets": [200, 500], "seed": 1}
NAMES = ["x", "best", "evaluations", "history_f"]


def run_study(store, interrupted_call=None, scale=1):
    """Return the study and its number of objective calls."""
    energy, calls = make_qubo().function, []

    def compute_objective(x):
        calls.append(x)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return scale * energy(x)

    problem = dmeta.Problem(compute_objective, make_qubo().space, cache=False, name="energy")
    return dmeta.study(problem, store=store, **OPTIONS), len(calls)


@pytest.mark.parametrize("interrupted_call", [150, 400, 900])
def test_an_interrupted_run_continues(tmp_path, interrupted_call):
    run_study(tmp_path / "study.nc", interrupted_call)
    study, call_count = run_study(tmp_path / "study.nc")
    assert 0 <= call_count - (1001 - interrupted_call) <= 4  # the checks for a changed objective
    xarray.testing.assert_equal(study[NAMES], run_study(None)[0][NAMES])
    assert [path.name for path in tmp_path.iterdir()] == ["study.nc"]


@pytest.mark.parametrize("change", ["objective", "damage", "deleted store"])
def test_a_run_restarts_if_its_checkpoint_does_not_apply(tmp_path, change):
    run_study(tmp_path / "study.nc", 150, scale=2 if change == "objective" else 1)
    (checkpoint,) = (tmp_path / "study.nc.runs").iterdir()
    if change == "damage":
        checkpoint.write_bytes(checkpoint.read_bytes()[:100])
    elif change == "deleted store":
        (tmp_path / "study.nc").unlink()
    study, call_count = run_study(tmp_path / "study.nc")
    assert call_count >= 1000
    xarray.testing.assert_equal(study[NAMES], run_study(None)[0][NAMES])
