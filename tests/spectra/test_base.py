"""The `Spectrum` base class, as a user subclasses it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji


class SquaredExponential(ji.Spectrum):
    length: float

    def amplitude(self, grid):
        k = self.compute_wavenumbers(grid)
        peak = (2 * jnp.pi * self.length**2) ** (grid.ndim / 2)
        power = peak * jnp.exp(-2 * (jnp.pi * self.length * k) ** 2)
        return jnp.sqrt(power / math.prod(grid.spacing))


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_minimal_subclass_matches_dense_posterior(rng, method):
    grid = ji.Grid((12, 10), spacing=(0.5, 0.6))
    prior_cov = reference.matern_cov(grid.points, 1, 1.0, np.inf)
    data = reference.draw(rng, prior_cov) + 0.1 * rng.normal(size=grid.size)
    data[rng.random(grid.size) < 0.3] = np.nan
    mean, cov = reference.posterior(prior_cov, np.eye(grid.size), 0.1**2, data)

    prior = ji.CorrelatedField(grid, SquaredExponential(1.0))
    posterior = ji.wiener_filter(prior, ji.Gaussian(data.reshape(grid.shape), std=0.1), method=method)

    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.05
    if method == "dense":
        np.testing.assert_allclose(posterior.std.ravel(), np.sqrt(np.diag(cov)), rtol=0.01)


def test_periodic_field_follows_documented_normalisation(rng):
    grid, spectrum = ji.Grid((6, 5), spacing=(0.5, 2.0), periodic=True), SquaredExponential(0.7)
    expected_wavenumbers = np.hypot(np.fft.fftfreq(6, 0.5)[:, None], np.fft.fftfreq(5, 2.0))
    np.testing.assert_allclose(spectrum.compute_wavenumbers(grid), expected_wavenumbers)

    xi = rng.normal(size=grid.shape)
    expected = ji.hartley(spectrum.amplitude(grid) * xi) / math.sqrt(grid.size)
    np.testing.assert_allclose(ji.CorrelatedField(grid, spectrum)(xi), expected, atol=1e-12)


def test_spectrum_without_kernel_raises_on_dense_grid():
    dense_grid = ji.CorrelatedField(ji.Grid(6, padding=16), ji.Matern(1, 2, np.inf)).grid
    with pytest.raises(TypeError, match=r"SquaredExponential.*Pass a new Grid"):
        ji.CorrelatedField(dense_grid, SquaredExponential(1.0)).sample(jax.random.key(0))
