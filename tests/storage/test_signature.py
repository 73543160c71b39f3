"""Resuming detects a changed problem, and accepts an unchanged one."""

import numpy as np
import pytest

import dmeta

SPACE = dmeta.Real([-1, -1], 1)
UNSEEDED = np.random.default_rng(1)

# Each factory takes 0 for the original problem and 1 for the changed one.
FACTORIES = {
    "active constraint": lambda k: dmeta.Problem(lambda x: (x @ x, k / 2 - x[0]), SPACE, inequalities=1),
    "inactive constraint": lambda k: dmeta.Problem(lambda x: (x @ x, x[0] - 5 - k), SPACE, inequalities=1),
    "constraint at the optimum": lambda k: dmeta.Problem(
        lambda x: (x @ x, k * (x @ x < 0.01)), SPACE, inequalities=1
    ),
    "start box": lambda k: dmeta.Problem(np.sum, dmeta.Real([-9, -9], 9, start=(k, k + 1))),
    "offset below the noise": lambda k: dmeta.Problem(
        lambda x, generator: x @ x + k / 100 + generator.normal(), SPACE, noisy=True
    ),
    "noise scale": lambda k: dmeta.Problem(
        lambda x, generator: generator.normal(x[:, 0], 1 + k), SPACE, noisy=True, batch=True
    ),
    "unseeded noise": lambda k: dmeta.Problem(
        lambda x, generator: 1000 * k + UNSEEDED.normal(), SPACE, noisy=True
    ),
    "first probe fails": lambda k: dmeta.Problem(
        lambda x, generator: np.nan if x[1] < 0 else k + generator.normal(), SPACE, noisy=True
    ),
}


@pytest.mark.parametrize("change", FACTORIES)
def test_a_changed_problem_is_rejected(change, tmp_path):
    make_problem, path = FACTORIES[change], tmp_path / "run.npz"
    for budget in (300, 400):
        result = dmeta.minimize(make_problem(0), seed=1, max_evaluations=budget, checkpoint=path)
    assert result["evaluations"].item() == 400
    content = path.read_bytes()
    with pytest.raises(dmeta.InputError, match="holds a run with a different"):
        dmeta.minimize(make_problem(1), seed=1, max_evaluations=400, checkpoint=path)
    assert path.read_bytes() == content


def test_an_objective_with_undeclared_noise_resumes(tmp_path):
    problem = dmeta.Problem(lambda x: (UNSEEDED.standard_cauchy(), UNSEEDED.normal()), SPACE, inequalities=1)
    for budget in (300, 400):
        result = dmeta.minimize(problem, seed=1, max_evaluations=budget, checkpoint=tmp_path / "run.npz")
    assert result["evaluations"].item() == 400
