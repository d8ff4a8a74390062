"""Each preconditioner is symmetric and positive definite, and clusters the spectrum of `A`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinv as ji
from jaxinv.preconditioners.composite import build_composite, find_grid_components
from jaxinv.preconditioners.field_multigrid import WeightedField
from jaxinv.preconditioners.grid_transfers import fold_modes, get_coarse_shape, restrict_weights, unfold_modes
from jaxinv.preconditioners.normal_form import find_normal_form
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem


def build_multigrid(system):
    return WeightedField(system.source, find_normal_form(system.source, system.terms)).build_multigrid()


def compute_eigenvalues(build, prior, likelihood):
    """Return the condition number of `A`, and the eigenvalues of `M A`."""

    @jax.jit
    def build_matrices(problem):
        system = LinearSystem.from_problem(problem)
        preconditioner, identity = build(system), jnp.eye(system.latent.size)
        return jax.lax.map(lambda e: (preconditioner(e), system.apply_precision(e)), identity)

    preconditioner, precision = map(np.asarray, build_matrices(Problem.build(prior, likelihood)))
    np.testing.assert_allclose(preconditioner, preconditioner.T, atol=1e-10)
    root = np.linalg.cholesky(preconditioner)
    return np.linalg.cond(precision), np.linalg.eigvalsh(root.T @ precision @ root)


def build_likelihood(shape):
    data = np.zeros(shape)
    data[4:14, 6:16] = np.nan
    return ji.Gaussian(data, std=0.02)


@pytest.mark.parametrize("periodic", [True, False])
def test_multigrid_clusters_the_spectrum(periodic):
    field = ji.CorrelatedField(ji.Grid((20, 21), periodic=periodic), ji.Matern(1, 5, 1.5))
    condition, eigenvalues = compute_eigenvalues(build_multigrid, field, build_likelihood((20, 21)))
    assert condition > 1e5 and eigenvalues[-1] / eigenvalues[0] < 20


def test_composite_clusters_the_spectrum():
    field = ji.CorrelatedField(ji.Grid((20, 21), periodic=True), ji.Matern(1, 5, 1.5))
    condition, eigenvalues = compute_eigenvalues(
        lambda system: build_composite(system, find_grid_components(system)),
        {"field": field, "offset": ji.Normal(0, 100)},
        build_likelihood((20, 21)).amend(lambda s: s["field"] + s["offset"]),
    )
    assert condition > 1e9 and eigenvalues[-1] / eigenvalues[0] < 30


@pytest.mark.parametrize("shape", [(8,), (9, 12), (5, 4, 7)])
def test_grid_transfers(shape, rng):
    fine, coarse = rng.normal(size=shape), rng.normal(size=get_coarse_shape(shape))
    np.testing.assert_allclose(np.vdot(fold_modes(fine), coarse), np.vdot(fine, unfold_modes(coarse, shape)))
    np.testing.assert_allclose(restrict_weights(jnp.full(shape, 3.0)), np.full(coarse.shape, 3.0))


MATRIX = np.random.default_rng(1).normal(size=(30, 12)) * np.logspace(0, 2, 12)
DATA = np.random.default_rng(2).normal(size=30)
PRECISION = np.eye(12) + MATRIX.T @ MATRIX


def solve_with(preconditioner, data=DATA, **options):
    likelihood = ji.Gaussian(data, std=1).amend(ji.Matrix(MATRIX))
    return ji.wiener_filter(ji.Normal(np.zeros(12), 1), likelihood, method=ji.CG(preconditioner), **options)


def test_user_preconditioner_changes_steps_and_not_the_result():
    expected = np.linalg.solve(PRECISION, MATRIX.T @ DATA)
    hides_a_mode = np.diag(np.where(np.arange(12) == 0, 1e-7, 1 / np.diag(PRECISION)))
    steps = []
    for matrix in np.linalg.inv(PRECISION), np.eye(12), hides_a_mode:
        posterior = solve_with(lambda r, matrix=matrix: matrix @ r)
        error = posterior.mean - expected
        assert error @ PRECISION @ error < 0.01**2 and posterior.info.route == "user-cg"
        steps.append(posterior.info.steps)
    assert steps[0] <= 2 < 10 < steps[1]


def test_user_preconditioner_works_under_jit_and_grad():
    def compute_total(data, scale):
        return solve_with(lambda r: r / scale, data).mean.sum()

    gradients = jax.jit(jax.grad(compute_total, (0, 1)))(DATA, np.diag(PRECISION))
    np.testing.assert_allclose(gradients[0], MATRIX @ np.linalg.solve(PRECISION, np.ones(12)), atol=1e-6)
    np.testing.assert_array_equal(gradients[1], 0)


def test_user_preconditioner_takes_a_pytree_and_serves_least_squares():
    prior = {"a": ji.Normal(np.zeros(2), 1), "b": ji.Normal(0, 1)}
    likelihood = ji.Gaussian([3, 3], std=1).amend(lambda s: s["a"] + s["b"])
    method = ji.CG(lambda r: {"a": r["a"] / 2, "b": r["b"] / 3})
    np.testing.assert_allclose(ji.wiener_filter(prior, likelihood, method=method).mean["b"], 1.5)

    method = ji.CG(lambda r: np.linalg.inv(MATRIX.T @ MATRIX) @ r)
    estimate = ji.least_squares(ji.Gaussian(DATA, std=1).amend(ji.Matrix(MATRIX)), 12, method=method)
    np.testing.assert_allclose(estimate.mean, np.linalg.lstsq(MATRIX, DATA)[0], atol=1e-8)
    assert estimate.info.steps <= 4


def test_invalid_user_preconditioner_is_refused():
    with pytest.raises(TypeError, match="preconditioner must be a function"):
        ji.CG(np.eye(12))
    with pytest.raises(ValueError, match=r"preconditioner must return the shape \(12,\)"):
        solve_with(lambda r: r[:3])
    with pytest.raises(ji.InferenceError, match="preconditioner"):
        solve_with(lambda r: -np.eye(12) @ r)
