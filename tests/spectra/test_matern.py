"""`Matern` against its closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji
from tests.fields.helpers import compute_covariance


def compute_kriging_error(rng, cov, expected):
    """Return the largest error, in posterior σ, over extrapolation, sparse and dense masks."""
    signal, size, errors = reference.draw(rng, expected), len(cov), []
    for mask in (np.arange(size) < size / 2, rng.random(size) < 0.05, rng.random(size) < 0.7):
        data = np.where(mask, signal + 0.1 * rng.normal(size=size), np.nan)
        (mean, posterior_cov), exact = (
            reference.posterior(c, np.eye(size), 0.01, data) for c in (np.asarray(cov, float), expected)
        )
        errors += [
            reference.sigmas_off(mean, *exact),
            np.abs(np.sqrt(np.diag(posterior_cov) / np.diag(exact[1])) - 1).max(),
        ]
    return max(errors)


@pytest.mark.parametrize("shape", [(97,), (20, 23), (7, 8, 7)])
def test_padded_matern_matches_dense_kriging(rng, shape):
    grid, side = ji.Grid(shape, 0.5), min(shape) * 0.5
    for smoothness, length in [(0.5, 0.5), (1.5, 0.5), (np.inf, 0.5), (0.2, 0.1), (3.7, 0.02), (1.5, 10)]:
        cov = compute_covariance(ji.CorrelatedField(grid, ji.Matern(1, length * side, smoothness)))
        assert (
            compute_kriging_error(rng, cov, reference.matern_cov(grid.points, 1, length * side, smoothness))
            < 0.05
        )


@pytest.mark.parametrize("length", [[10.0, 1.5], [[6.0, -1.0], [5.0, 1.2]], [[0.5, 0.1], [0.0, 0.4]]])
def test_anisotropic_matern_matches_dense_kriging(rng, length):
    grid = ji.Grid((20, 23), (1, 0.9))
    for smoothness in (0.5, 2.5):
        cov = compute_covariance(ji.CorrelatedField(grid, ji.Matern(1, length, smoothness)))
        assert (
            compute_kriging_error(rng, cov, reference.matern_cov(grid.points, 1, length, smoothness)) < 0.05
        )


def test_periodic_matern_sums_images():
    lags = np.arange(30)[:, None] + 30 * np.arange(-20, 21)
    summed = reference.matern(np.abs(lags) / 11, 0.8).sum(1)
    field = ji.CorrelatedField(ji.Grid(30, periodic=True), ji.Matern(3, 11, 0.8))
    np.testing.assert_allclose(compute_covariance(field)[0], 9 * summed / summed[0], rtol=1e-6)


def test_matern_matches_exponential_kernel_on_large_1d_grid():
    field = ji.CorrelatedField(ji.Grid(20_000), ji.Matern(1, 300, 0.5))
    xi = jax.grad(lambda xi: field(xi)[0])(jnp.zeros(field.domain.shape))
    np.testing.assert_allclose(field(xi), np.exp(-np.arange(20_000) / 300), atol=1e-5)
