"""Implicit derivatives of `laplace` and `optimize_kl` against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinv as ji

KEY = jax.random.key(0)
LAGS = np.abs(np.arange(8)[:, None] - np.arange(8))
DATA = np.array([0.4, 1.1, 2.5, np.nan, np.nan, 0.2, 0.9, 3.0])
INPUTS, DIRECTION = np.array([0.4, 2.0, 0.0, 1.0]), np.array([0.3, 2.0, 0.5, -1.0])


def build_model(inputs, is_learnt=False):
    std, length, offset, gain = inputs
    prior = ji.Normal(np.zeros(8), cov=jnp.exp(-LAGS / length)).map(jnp.exp)
    likelihood = ji.Gaussian(DATA + offset, std=ji.LogNormal(std, 0.1) if is_learnt else std)
    return prior, likelihood.amend(lambda s: gain * s)


def compute_difference(function):
    function = jax.jit(function)
    return (function(INPUTS + 1e-3 * DIRECTION) - function(INPUTS - 1e-3 * DIRECTION)) / 2e-3


def test_batched_gradients_of_laplace():
    def summarise(inputs):
        posterior = ji.laplace(*build_model(inputs), tol=1e-7)
        return posterior.mean.sum() + posterior.std.sum()

    gradients = jax.jit(jax.vmap(jax.grad(summarise)))(np.stack([INPUTS + 0.1, INPUTS]))
    np.testing.assert_allclose(gradients[1] @ DIRECTION, compute_difference(summarise), rtol=1e-3)


@pytest.mark.parametrize(("variant", "is_learnt"), [("mgvi", False), ("geovi", True)])
def test_derivatives_of_optimize_kl(variant, is_learnt):
    def summarise(inputs):
        options = {"key": KEY, "n_samples": 4, "variant": variant, "tol": 1e-6}
        posterior = ji.optimize_kl(*build_model(inputs, is_learnt), **options)
        extra = posterior.parameters["likelihood.std"][0] if is_learnt else posterior.std.sum()
        return jnp.stack([posterior.mean.sum(), posterior.samples[0, 3], extra])

    actual = jax.jit(jax.jacrev(summarise) if is_learnt else jax.jacfwd(summarise))(INPUTS) @ DIRECTION
    np.testing.assert_allclose(actual, compute_difference(summarise), rtol=2e-3)
