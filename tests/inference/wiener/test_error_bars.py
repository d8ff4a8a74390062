"""The stochastic `.std` and its control variate against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji
from jaxinv.fields.block_root import compute_covariance_diagonal
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.grid import GridSolver
from jaxinv.solvers.settings import Settings
from jaxinv.solvers.stochastic_variance import compute_control

pytestmark = pytest.mark.usefixtures("optimised")
SHAPE = (44, 50)


def make_data(shape=SHAPE):
    data = np.ones(shape)
    data[10:26], data[::3, ::4] = np.nan, np.nan
    return data


def assert_accurate(posterior, variance):
    error = np.ravel(posterior.std) / np.sqrt(variance) - 1
    assert np.sqrt(np.mean(error**2)) < min(0.03, 1.5 * posterior.info.std_error)
    assert np.abs(error).max() < 0.12


@pytest.mark.parametrize("length", [3.0, [[9.0, 0.0], [4.0, 20.0]]])
def test_covariance_diagonal_matches_dense_root(length):
    field = ji.CorrelatedField(ji.Grid((9, 12)), ji.Matern(1, length, 1.5)).convert_closures()

    @jax.jit
    def compute_both(field):
        root, shape = field.prepare().root, field.domain.shape
        pixels = jax.vmap(lambda e: ji.hartley(root @ e))(jnp.eye(root.diagonal.size).reshape(-1, *shape))
        return compute_covariance_diagonal(root), jnp.mean(pixels**2, 0)

    np.testing.assert_allclose(*compute_both(field), rtol=1e-8)


def test_control_variate_is_the_diagonal_of_the_preconditioner():
    prior = ji.CorrelatedField(ji.Grid(SHAPE, periodic=True), ji.Matern(1, 8, 1.5))

    @jax.jit
    def compute_both(problem):
        system = LinearSystem.from_problem(problem)
        multigrid = GridSolver.build(system, Settings()).field.build_multigrid()
        rows = (
            jax.vmap(system.linearise_signal())(jnp.eye(system.latent.size)).reshape(system.latent.size, -1).T
        )
        expected = jnp.sqrt(jnp.sum(rows * jax.lax.map(lambda row: multigrid(row), rows), 1))
        return compute_control(system, multigrid, jax.random.key(0)), expected

    actual, expected = compute_both(Problem.build(prior, ji.Gaussian(make_data(), std=0.1)))
    error = actual.std.ravel() / expected - 1
    assert np.sqrt(np.mean(error**2)) < 0.015 and abs(error.mean()) < 0.005


def test_std_is_accurate_for_each_spectrum_and_noise_level():
    grid, data = ji.Grid(SHAPE, padding=1), make_data()
    for length, noise_std in (4.0, 0.03), (12.0, 1.0), (12.0, 0.1):
        prior = ji.CorrelatedField(grid, ji.Matern(1, length, 1.5))
        cov = reference.matern_cov(grid.points, 1, length, 1.5)
        expected = reference.posterior(cov, np.eye(data.size), noise_std**2, data)[1]
        posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=noise_std), method="cg")
        assert_accurate(posterior, np.diag(expected))


def test_std_of_a_field_plus_a_trend_and_of_its_differences():
    data, ramp = make_data(), np.linspace(-1, 1, SHAPE[1]) * np.ones(SHAPE)
    field = ji.CorrelatedField(ji.Grid(SHAPE, periodic=True), ji.Matern(1, 5, 1.5))
    root = np.asarray(jax.vmap(field)(np.eye(data.size).reshape(-1, *SHAPE))).reshape(data.size, -1)

    def add_trend(s):
        return s["field"] + s["slope"] * ramp

    prior = {"field": field, "slope": ji.Normal(0, 5)}
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.1).amend(add_trend), method="cg")
    cov = reference.posterior(root.T @ root + 25 * np.outer(ramp, ramp), np.eye(data.size), 0.01, data)[1]
    assert_accurate(posterior.map(add_trend), np.diag(cov))
    step = SHAPE[1]
    expected = np.diag(cov)[step:] + np.diag(cov)[:-step] - 2 * np.diag(cov, step)
    assert_accurate(posterior.map(lambda s: jnp.diff(add_trend(s), axis=0)), expected)


def test_derivative_matches_dense_solver():
    data, prior = (
        make_data((30, 20)),
        ji.CorrelatedField(ji.Grid((30, 20), periodic=True), ji.Matern(1, 4, 1.5)),
    )

    def compute_mean_std(noise_std, method):
        return ji.wiener_filter(prior, ji.Gaussian(data, std=noise_std), method=method).std.mean()

    actual, expected = (jax.value_and_grad(compute_mean_std)(0.2, method) for method in ("cg", "dense"))
    np.testing.assert_allclose(actual, expected, rtol=0.05)


def test_std_of_differences_of_many_independent_values():
    prior_std = np.linspace(0.5, 2, 6000)
    posterior = ji.wiener_filter(ji.Normal(np.zeros(6000), prior_std), ji.Gaussian(np.ones(6000), std=1))
    variance = 1 / (1 + prior_std**-2)
    assert_accurate(
        posterior.map(lambda s: jnp.cumsum(s)[2:] - jnp.cumsum(s)[:-2]), variance[2:] + variance[1:-1]
    )
