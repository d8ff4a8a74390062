"""The `Response` base class, as a user subclasses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji


class CumulativeSum(ji.Response):
    gain: jax.Array

    def __call__(self, signal):
        return self.gain * jnp.cumsum(signal)


class ValidatedCumulativeSum(CumulativeSum):
    def faults(self):
        return {"gain must be positive.": self.gain <= 0}


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_minimal_subclass_matches_dense_posterior(rng, method):
    prior_cov = reference.matern_cov(ji.Grid(12).points, 1, 3, 0.5)
    matrix = 2 * np.tril(np.ones((12, 12)))
    data = matrix @ reference.draw(rng, prior_cov) + 0.3 * rng.normal(size=12)
    mean, cov = reference.posterior(prior_cov, matrix, 0.3**2, data)

    likelihood = ji.Gaussian(data, std=0.3).amend(CumulativeSum(jnp.asarray(2.0)))
    posterior = ji.wiener_filter(ji.Normal(np.zeros(12), cov=prior_cov), likelihood, method=method, tol=1e-6)

    np.testing.assert_allclose(posterior.mean, mean, atol=1e-6)
    np.testing.assert_allclose(posterior.apply_cov(np.ones(12)), cov @ np.ones(12), atol=1e-6)


def test_subclass_fault_raises_with_its_message():
    likelihood = ji.Gaussian(np.zeros(3), std=1).amend(ValidatedCumulativeSum(jnp.asarray(-1.0)))
    with pytest.raises(ji.InferenceError, match="gain must be positive"):
        ji.wiener_filter(ji.Normal(np.zeros(3), 1), likelihood)
