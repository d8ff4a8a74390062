"""Sequential updates against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from scipy import stats

import jaxinv as ji

GRID = ji.Grid(16)
COV = reference.matern_cov(GRID.points, 1, 4, 1.5)
PRIOR = ji.Normal(np.zeros(16), cov=COV)
MATRICES, DATA = (
    np.random.default_rng(0).normal(size=(3, 5, 16)),
    np.random.default_rng(1).normal(size=(3, 5)),
)
SENSORS = [ji.Gaussian(data, std=0.5).amend(ji.Matrix(a)) for a, data in zip(MATRICES, DATA, strict=True)]


def compute_expected(count):
    return reference.posterior(COV, MATRICES[:count].reshape(-1, 16), 0.25, DATA[:count].ravel())


def test_updates_equal_the_joint_posterior_and_can_be_saved(tmp_path):
    prior = PRIOR
    for sensor in SENSORS:
        ji.save(tmp_path / "prior.npz", prior)
        posterior = ji.wiener_filter(ji.load(tmp_path / "prior.npz"), sensor)
        prior = posterior.as_prior()
    mean, cov = compute_expected(3)
    np.testing.assert_allclose(posterior.mean, mean, atol=1e-6)
    np.testing.assert_allclose(posterior.std, np.sqrt(np.diag(cov)), rtol=1e-6)


def test_generative_map_and_evidence_have_the_posterior_moments():
    prior, (mean, cov) = ji.wiener_filter(PRIOR, SENSORS[0]).as_prior(), compute_expected(1)
    zeros = jax.tree.map(jnp.zeros_like, prior.domain)
    root = np.hstack(jax.tree.leaves(jax.jit(jax.jacfwd(lambda xi: prior(xi)))(zeros)))
    np.testing.assert_allclose(root @ root.T, cov, atol=1e-6)
    predictive = stats.multivariate_normal(
        MATRICES[1] @ mean, MATRICES[1] @ cov @ MATRICES[1].T + 0.25 * np.eye(5)
    )
    np.testing.assert_allclose(ji.log_evidence(prior, SENSORS[1]), predictive.logpdf(DATA[1]), rtol=1e-6)
    within_dict = ji.wiener_filter({"s": prior}, SENSORS[1].amend(lambda s: s["s"]))
    np.testing.assert_allclose(within_dict.mean["s"], compute_expected(2)[0], atol=1e-4)


def test_mapped_prior_takes_counts():
    counts, (mean, cov) = ji.Poisson(np.arange(16) % 4), compute_expected(1)
    actual = ji.laplace(ji.wiener_filter(PRIOR, SENSORS[0]).as_prior().map(jnp.exp), counts)
    expected = ji.laplace(ji.Normal(mean, cov=cov).map(jnp.exp), counts)
    np.testing.assert_allclose(actual.mean, expected.mean, rtol=0.01)
    np.testing.assert_allclose(actual.std, expected.std, rtol=0.01)


def test_repeated_response_keeps_one_sensor(rng):
    frames, stds = np.where(rng.random((3, 16)) < 0.5, np.nan, rng.normal(size=(3, 16))), [0.3, 0.5, 2.0]
    posterior = ji.wiener_filter(PRIOR, ji.Gaussian(frames[0], std=stds[0]))
    for frame, std in zip(frames[1:], stds[1:], strict=True):
        posterior = ji.wiener_filter(posterior.as_prior(), ji.Gaussian(frame, std=std))
    weights = ~np.isnan(frames) / np.square(stds)[:, None]
    expected = np.linalg.solve(np.linalg.inv(COV) + np.diag(weights.sum(0)), np.nansum(weights * frames, 0))
    assert len(posterior.problem.likelihood.parts) == 1
    np.testing.assert_allclose(posterior.mean, expected, atol=1e-6)
    with pytest.raises(ji.InferenceError, match="must be positive"):
        ji.wiener_filter(posterior.as_prior(), ji.Gaussian(frames[0], std=-1))


def test_later_data_with_labels_in_another_order_are_rejected():
    data = pd.Series(np.arange(16.0), list("abcdefghijklmnop"))
    prior = ji.wiener_filter(PRIOR, ji.Gaussian(data, std=1)).as_prior()
    expected = np.linalg.solve(np.linalg.inv(COV) + 2 * np.eye(16), 2 * data)
    np.testing.assert_allclose(ji.wiener_filter(prior, ji.Gaussian(data, std=1)).mean, expected, atol=1e-6)
    with pytest.raises(ValueError, match="order"):
        ji.wiener_filter(prior, ji.Gaussian(data[::-1], std=1))
