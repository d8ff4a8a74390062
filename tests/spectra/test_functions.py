"""The normalisation of `PowerSpectrum` and `Amplitude`."""

import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji
from tests.fields.helpers import compute_covariance


@pytest.mark.parametrize("periodic", [True, False])
def test_power_spectrum_integrates_to_variance(periodic):
    spectrum = ji.PowerSpectrum(lambda k: 4 * np.sqrt(2 * np.pi) * 0.3 * jnp.exp(-2 * (np.pi * 0.3 * k) ** 2))
    grid = ji.Grid(50, 0.1, periodic=periodic)
    expected = reference.matern_cov(grid.points, 2, 0.3, np.inf)
    np.testing.assert_allclose(
        compute_covariance(ji.CorrelatedField(grid, spectrum))[25], expected[25], atol=1e-4
    )


def test_amplitude_covariance_is_independent_of_padding():
    def build_field(periodic):
        return ji.CorrelatedField(
            ji.Grid(50, 0.1, periodic=periodic), ji.Amplitude(lambda k: jnp.exp(-(k**2)))
        )

    np.testing.assert_allclose(
        compute_covariance(build_field(False))[25], compute_covariance(build_field(True))[25], atol=1e-5
    )
