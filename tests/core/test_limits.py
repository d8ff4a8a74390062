"""Requests that exceed the memory, and JAX's strict promotion flags."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinv as ji

KEY = jax.random.key(0)
DATA = np.sin(np.arange(24) / 3)


def build_field(length=4.0):
    return ji.CorrelatedField(ji.Grid(24, periodic=True), ji.Matern(1, length, 1.5))


@pytest.mark.parametrize("estimator", [ji.wiener_filter, ji.optimize_kl, ji.laplace])
def test_excessive_sample_count_is_refused(estimator):
    with pytest.raises(ValueError, match=r"n_samples=1000000000000 needs at least"):
        estimator(build_field(), ji.Gaussian(DATA, std=0.1), key=KEY, n_samples=10**12)


def test_excessive_probe_count_is_refused():
    options = {"key": KEY, "n_probes": 10**13, "method": "cg"}
    with pytest.raises(ValueError, match="n_probes="):
        ji.log_evidence(build_field(), ji.Gaussian(DATA, std=0.1), **options)
    with pytest.raises(ValueError, match="n_probes="):
        ji.fit(build_field(ji.LogNormal(4, 2)), ji.Gaussian(DATA, std=0.1), **options)


def test_excessive_grid_is_refused():
    with pytest.raises(ValueError, match=r"grid of shape \(250000, 250000\)"):
        ji.CorrelatedField(ji.Grid((250_000, 250_000)), ji.Matern(1, 4, 1.5))


def run_wiener(data):
    posterior = ji.wiener_filter(build_field(), ji.Gaussian(data, std=0.1), key=KEY, n_samples=2)
    return posterior.mean[0] + posterior.std[0] + posterior.summary(jnp.sum).mean


def run_fit(data):
    result = ji.fit(ji.Normal(np.zeros(24), 0.1), ji.Gaussian(data, std=ji.LogNormal(1, 1)), key=KEY)
    return result.parameters["likelihood.std"] + result.log_evidence


def run_laplace(data):
    likelihood = ji.Gaussian(jax.lax.stop_gradient(data), std=0.1).amend(jnp.sinh)
    return ji.laplace(ji.Normal(np.zeros(24), 1), likelihood).mean[1]


def run_variational(data):
    likelihood = ji.Gaussian(jax.lax.stop_gradient(data), std=ji.LogNormal(1, 0.1))
    return ji.optimize_kl(ji.Normal(np.zeros(24), 1), likelihood, key=KEY, n_samples=2).std[1]


def run_kalman(data):
    return ji.kalman_smoother(ji.StateSpace(ji.Normal([0], std=1), 1, 1, 1, 1), data).mean.sum()


def run_ridge(data):
    return ji.ridge(ji.Gaussian(data, std=0.1).amend(ji.Matrix(np.vander(DATA, 3))), 3, 2.0).mean.sum()


@pytest.mark.parametrize(
    "function", [run_wiener, run_fit, run_laplace, run_variational, run_kalman, run_ridge]
)
def test_strict_promotion_changes_no_result(function):
    expected = function(DATA)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        eager, (value, gradient) = function(DATA), jax.jit(jax.value_and_grad(function))(DATA)
    np.testing.assert_allclose([eager, value], expected, rtol=1e-6)
    assert np.isfinite(gradient).all()


def test_laplace_leaves_a_maximum_at_zero():
    likelihood = ji.Gaussian([4.0], std=0.1).amend(lambda s: s**2)
    posterior = ji.laplace(ji.Normal([0], 1), likelihood, position=np.zeros(1))
    np.testing.assert_allclose(posterior.mean**2, 4 - 0.1**2 / 2, atol=2e-3)
