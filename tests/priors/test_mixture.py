"""Mixtures and scalar densities as priors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinv as ji


def test_independent_samples_follow_the_mixture():
    prior = ji.Mixture([1, 3], [ji.Normal(-2, 0.5), ji.Normal(1, 2)], independent=True, shape=(5000,))
    samples = prior.sample(jax.random.key(0))
    result = stats.kstest(
        samples, lambda x: 0.25 * stats.norm.cdf(x, -2, 0.5) + 0.75 * stats.norm.cdf(x, 1, 2)
    )
    assert result.pvalue > 0.01


def test_joint_mixture_draws_one_component_per_sample():
    cov = np.array([[1, 0.8], [0.8, 1]])
    prior = ji.Mixture([0.3, 0.7], [ji.Normal([5, 5], 0), ji.Normal([0, 0], cov=cov)])
    samples = np.asarray(jax.vmap(prior.sample)(jax.random.split(jax.random.key(0), 5000)))
    is_point_mass = samples == 5
    assert (is_point_mass[:, 0] == is_point_mass[:, 1]).all()
    assert is_point_mass.mean() == pytest.approx(0.3, abs=0.02)
    np.testing.assert_allclose(np.cov(samples[~is_point_mass[:, 0]].T), cov, atol=0.07)


def test_samples_follow_a_density():
    samples = ji.Density(lambda s: -jnp.abs(s), 5000).sample(jax.random.key(0))
    assert stats.kstest(samples, "laplace").pvalue > 0.01


def test_wiener_filter_rejects_mixture_with_rare_component():
    prior = ji.Mixture([1, 1e-9], [ji.Normal(0, 1), ji.Normal(5, 1)])
    with pytest.raises(ji.InferenceError, match=r"not linear.*tweedie.*lmmse"):
        ji.wiener_filter(prior, ji.Gaussian(1.0, std=1))


@pytest.mark.parametrize(
    ("weights", "components", "message"),
    [
        ([1], [ji.Normal(0, 1)] * 2, r"\(2,\), not \(1,\)"),
        ([1, 1], [ji.Normal([0, 0], 1), ji.Normal([0, 0, 0], 1)], "one shape"),
        ([1, 1], [ji.Normal([0, 0], cov=np.eye(2))] * 2, "std="),
    ],
)
def test_rejects_invalid_shapes(weights, components, message):
    with pytest.raises(ValueError, match=message):
        ji.Mixture(weights, components, independent=True)


@pytest.mark.parametrize(
    ("weights", "std", "message"),
    [([-1, 2], 1, "weights"), ([0, 0], 1, "weights"), ([1, 1], -1, "prior's std")],
)
@pytest.mark.parametrize("estimator", [ji.tweedie, ji.lmmse])
def test_rejects_invalid_values(estimator, weights, std, message):
    with pytest.raises(ji.InferenceError, match=message):
        estimator(ji.Mixture(weights, [ji.Normal(0, 1), ji.Normal(1, std)]), ji.Gaussian(1.0, std=1))
