"""The projection onto a polyhedron, against the optimality conditions and a linear program."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from dmeta.operators.projection import create_projection, project_onto_polyhedron


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 6), st.integers(1, 12), st.integers(0, 2**32))
def test_solution_is_optimal_or_the_polyhedron_is_empty(n, count, seed):
    generator, projection = np.random.default_rng(seed), create_projection(n, count)
    point, normals, offsets = projection[:3]
    for array in (point, normals, offsets):
        array[:] = generator.normal(size=array.shape)
    normals[-1] = 2 * normals[0]  # linearly dependent
    is_feasible = linprog(np.zeros(n), normals, -offsets, bounds=(None, None)).success
    assert project_onto_polyhedron(projection, 1.0) == is_feasible
    if is_feasible:
        z, multipliers = np.split(projection.solution, [n])
        values = normals @ z + offsets
        assert values.max() < 1e-9 > -multipliers.min()
        np.testing.assert_allclose(multipliers * values, 0, atol=1e-6)
        np.testing.assert_allclose(z + multipliers @ normals, point, atol=1e-7)
