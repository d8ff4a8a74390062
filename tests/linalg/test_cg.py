"""Conjugate gradients against dense solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from jaxinv.linalg.cg import bound_quadratic_form, solve_cg

SIZE = 30


@pytest.fixture
def system(rng):
    basis = scipy.stats.ortho_group.rvs(SIZE, random_state=rng)
    return basis * np.geomspace(1, 1e3, SIZE) @ basis.T, rng.normal(size=SIZE)


@jax.jit
def solve_system(matrix, b, preconditioner, atol=np.inf, rtol=1e-8, max_steps=500):
    return solve_cg(
        lambda x: matrix @ x, b, lambda r: preconditioner @ r, atol=atol, rtol=rtol, max_steps=max_steps
    )[:2]


@pytest.mark.parametrize(("atol", "rtol"), [(1e-2, 1.0), (1e-8, 1.0), (np.inf, 1e-5)])
def test_energy_norm_error_is_within_tolerance(system, atol, rtol):
    matrix, b = system
    x, report = solve_system(matrix, b, np.eye(SIZE), atol, rtol)
    expected = np.linalg.solve(matrix, b)
    error, solution_norm = x - expected, np.sqrt(b @ expected)
    assert report.converged
    assert np.sqrt(error @ matrix @ error) <= min(atol, rtol * solution_norm)
    assert_allclose(report.size, solution_norm, rtol=0.01)


def test_exact_preconditioner_converges_in_few_steps(system):
    matrix, b = system
    x, report = solve_system(matrix, b, np.linalg.inv(matrix))
    assert report.converged and report.steps <= 4
    assert_allclose(x, np.linalg.solve(matrix, b), atol=1e-12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_result_does_not_depend_on_units(system, scale):
    matrix, b = system
    assert_allclose(
        solve_system(matrix, scale * b, np.eye(SIZE))[0] / scale, np.linalg.solve(matrix, b), atol=1e-7
    )


def test_stops_at_max_steps(system):
    _, report = solve_system(*system, np.eye(SIZE), max_steps=3)
    assert report.steps == 3 and not report.converged and not report.stalled


def test_preconditioner_that_rounds_to_zero_does_not_report_convergence():
    options = {"atol": 0.01, "rtol": 1e-4, "max_steps": 10, "min_eigenvalue": 1}
    assert not solve_cg(lambda x: 2 * x, jnp.ones(3), jnp.zeros_like, **options)[1].converged
    assert solve_cg(lambda x: 2 * x, jnp.zeros(3), jnp.zeros_like, **options)[1].converged


def test_quadratic_form_bound_increases_to_the_exact_value(system):
    matrix, b = system
    compute_bound = jax.jit(
        lambda target: bound_quadratic_form(lambda x: matrix @ x, b, lambda r: r, target, 100)
    )
    expected = b @ np.linalg.solve(matrix, b)
    assert expected / 2 <= compute_bound(expected / 2) < expected
    assert_allclose(compute_bound(np.inf), expected, rtol=1e-9)
