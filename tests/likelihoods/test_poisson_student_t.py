"""The Poisson and Student's t likelihoods, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinv as ji


def test_poisson_density_skips_missing_counts():
    counts, rate = np.array([0, 3, np.nan, 1200]), np.array([0.2, 2.5, -1.0, 1100.0])
    expected = np.nansum(stats.poisson.logpmf(counts, rate))
    np.testing.assert_allclose(ji.Poisson(counts).log_prob(rate), expected, rtol=1e-10)
    masked = np.ma.masked_array([0, 3, -1, 1200], [0, 0, 1, 0])
    np.testing.assert_allclose(ji.Poisson(masked).log_prob(rate), expected, rtol=1e-10)


def test_student_density_skips_missing_data():
    data, signal = np.array([0.1, 30, np.nan, 2]), np.array([0.0, 1, np.nan, 5])
    expected = stats.t.logpdf(data[:2], 3.5, signal[:2], [1, 2]).sum()
    np.testing.assert_allclose(ji.StudentT(data, [1, 2, 1, np.inf], 3.5).log_prob(signal), expected)


@pytest.mark.parametrize("likelihood", [ji.Poisson, lambda data: ji.StudentT(data, 0.5, 3)])
def test_gaussian_approximation_matches_gradient(likelihood):
    likelihood, signal = likelihood([0, 3, np.nan, 12]), jnp.array([0.2, 2.5, 1.0, 3.0])
    noise, residual = likelihood.approximate_gaussian(signal)
    np.testing.assert_allclose(
        noise.apply_precision(residual), jax.grad(lambda s: likelihood.log_prob(s))(signal)
    )


def test_sampling_requires_sample_method():
    class Quadratic(ji.Likelihood):
        def log_prob(self, signal):
            return -(signal**2).sum() / 2

    with pytest.raises(NotImplementedError, match="Quadratic does not define sample"):
        Quadratic().amend(lambda s: 2 * s).sample(jax.random.key(0), np.ones(2))


def test_synthetic_data_follow_the_distributions():
    data, key = np.r_[np.nan, np.zeros(20_000)], jax.random.key(0)
    counts = np.asarray(ji.Poisson(data).sample(key, np.full(data.shape, 3.0)))
    noisy = np.asarray(ji.StudentT(data, 2, 3).sample(key, np.ones(data.shape)))
    assert np.isnan(counts[0]) and np.isnan(noisy[0])
    np.testing.assert_allclose(
        np.bincount(counts[1:].astype(int))[:8] / 2e4, stats.poisson.pmf(range(8), 3), atol=0.01
    )
    assert stats.kstest(noisy[1:], stats.t(3, 1, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("likelihood", "signal", "message"),
    [
        (lambda: ji.Poisson([1, -1]), [1, 1], "cannot be negative"),
        (lambda: ji.Poisson([1, 0.5]), [1, 1], "whole numbers"),
        (lambda: ji.Poisson([1, np.inf]), [1, 1], "whole numbers"),
        (lambda: ji.Poisson([1, 0]), [1, 0], "rate must be positive"),
        (lambda: ji.Poisson([1, 0]), [1, 1, 1], "shape"),
        (lambda: ji.StudentT([1, 0], 0, 3), [1, 1], "scale must be positive"),
        (lambda: ji.StudentT([1, 0], 1, -3), [1, 1], "dof must be positive"),
        (lambda: ji.StudentT([1, 0], [1, 1, 1], 3), [1, 1], "does not broadcast"),
    ],
)
def test_invalid_inputs_name_the_cause(likelihood, signal, message):
    with pytest.raises(ValueError, match=message):
        likelihood().log_prob(signal)
