"""`Posterior.map`, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinv as ji

KEY = jax.random.key(0)
RESPONSE, READOUT = np.random.default_rng(0).normal(size=(2, 5, 4))
DATA = np.arange(5.0)
COV = np.linalg.inv(np.eye(4) + RESPONSE.T @ RESPONSE)
MEAN = COV @ RESPONSE.T @ DATA
MAPPED_COV = READOUT @ COV @ READOUT.T


def run_estimator(data=DATA, **options):
    likelihood = ji.Gaussian(data, std=1).amend(ji.Matrix(RESPONSE))
    return ji.wiener_filter(ji.Normal(np.zeros(4), 1), likelihood, **options)


def test_affine_map_is_exact():
    posterior = run_estimator(key=KEY, n_samples=4)
    mapped = posterior.map(lambda s: READOUT @ s + 1)
    np.testing.assert_allclose(mapped.mean, READOUT @ MEAN + 1)
    np.testing.assert_allclose(mapped.std**2, np.diag(MAPPED_COV))
    np.testing.assert_allclose(mapped.samples, posterior.samples @ READOUT.T + 1)
    np.testing.assert_allclose(mapped.apply_cov(DATA), MAPPED_COV @ DATA)
    np.testing.assert_allclose(mapped.summary(jnp.sum).std ** 2, MAPPED_COV.sum())
    np.testing.assert_allclose(mapped.map(lambda y: {"total": y.sum()}).std["total"] ** 2, MAPPED_COV.sum())
    assert mapped.info.std_error == 0


def test_linear_function_with_nonlinear_operations_is_exact():
    mapped = run_estimator(key=KEY, n_samples=4).map(lambda s: jnp.maximum(s, 0) + jnp.minimum(s, 0))
    np.testing.assert_allclose(mapped.std**2, np.diag(COV))


def test_nonlinear_map_uses_the_samples():
    posterior = run_estimator(key=KEY, n_samples=4)
    mapped, expected = posterior.map(jnp.exp), np.exp(posterior.samples)
    np.testing.assert_allclose(mapped.mean, expected.mean(0))
    np.testing.assert_allclose(mapped.std, expected.std(0))
    np.testing.assert_allclose(mapped.apply_cov(MEAN), np.cov(expected.T, bias=True) @ MEAN)
    np.testing.assert_allclose(mapped.summary(lambda y: y[:2]).cov, np.cov(expected.T[:2], bias=True))
    np.testing.assert_allclose(mapped.map(lambda y: 2 * y).std, 2 * expected.std(0))
    assert mapped.info.std_error == 0.5


def test_invalid_function_is_refused():
    with pytest.raises(ji.InferenceError, match="n_samples"):
        run_estimator().map(jnp.exp)
    with pytest.raises(ji.InferenceError, match="out of range"):
        run_estimator().map(lambda s: s[np.array([0, 4])])


def test_map_works_under_transformations():
    gradient = jax.jit(jax.grad(lambda data: run_estimator(data).map(lambda s: READOUT @ s).mean.sum()))(DATA)
    np.testing.assert_allclose(gradient, RESPONSE @ COV @ READOUT.sum(0))
    batch = jax.vmap(run_estimator)(np.stack([DATA, 2 * DATA])).map(lambda s: READOUT @ s)
    np.testing.assert_allclose(batch.mean[1], 2 * READOUT @ MEAN)
    np.testing.assert_allclose(batch.std**2, [np.diag(MAPPED_COV)] * 2)


def test_mapped_posterior_is_saved(tmp_path):
    posterior = run_estimator(key=KEY, n_samples=4)
    originals = posterior.map(ji.Matrix(READOUT)), posterior.map(jnp.exp)
    ji.save(tmp_path / "file", originals)
    for loaded, original in zip(ji.load(tmp_path / "file"), originals, strict=True):
        np.testing.assert_array_equal(loaded.std, original.std)
        np.testing.assert_allclose(loaded.summary(jnp.sum).std, original.summary(jnp.sum).std)
