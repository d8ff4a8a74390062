"""`Covariance` against dense covariance matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji
from tests.fields.helpers import compute_covariance


def test_sum_of_covariance_and_matern_matches_dense():
    grid = ji.Grid((12, 14))
    spectrum = ji.Covariance(lambda dx: 4 * jnp.exp(-jnp.linalg.norm(dx, axis=-1) / 6)) + ji.Matern(1, 2, 1.5)
    expected = reference.matern_cov(grid.points, 2, 6, 0.5) + reference.matern_cov(grid.points, 1, 2, 1.5)
    np.testing.assert_allclose(compute_covariance(ji.CorrelatedField(grid, spectrum)), expected, atol=5e-3)


def test_indefinite_covariance_raises():
    box = ji.Covariance(lambda dx: 1.0 * (jnp.abs(dx[..., 0]) < 5))
    with pytest.raises(ji.InferenceError, match="positive definite"):
        ji.CorrelatedField(ji.Grid(40), box).sample(jax.random.key(0))
