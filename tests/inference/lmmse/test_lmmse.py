"""LMMSE against the textbook formulas in NumPy, and by simulation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinv as ji


def compute_reference(mean, cov, a, noise, data):
    gain = cov @ a.conj().T @ np.linalg.inv(a @ cov @ a.conj().T + noise)
    return mean + gain @ (data - a @ mean), gain, cov - gain @ a @ cov


def assert_estimate_matches(result, mean, gain, cov, atol=1e-9):
    for actual, expected in [(result.mean, mean), (result.gain, gain), (result.cov, cov)]:
        assert_allclose(actual, expected, atol=atol)
    assert_allclose(result.std, np.sqrt(np.diag(cov).real), atol=atol)


def build_problem(rng, rows, is_complex=False):
    def draw_normal(*shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0)

    root, noise_root = draw_normal(3, 3), draw_normal(rows, 2 * rows)
    return (
        draw_normal(3),
        root @ root.conj().T,
        draw_normal(rows, 3),
        noise_root @ noise_root.conj().T,
        draw_normal(rows),
    )


@pytest.mark.parametrize(("rows", "is_complex"), [(2, False), (4, True)])
def test_gaussian_prior_and_its_moments(rng, rows, is_complex):
    mean, cov, a, noise, data = parts = build_problem(rng, rows, is_complex)
    assert_estimate_matches(
        ji.lmmse(ji.Normal(mean, cov=cov), ji.Gaussian(data, cov=noise).amend(ji.Matrix(a))),
        *compute_reference(*parts),
    )
    cross = cov @ a.conj().T
    moments = {"signal_cov": cov, "cross_cov": cross, "data_cov": a @ cross + noise}
    assert_estimate_matches(
        ji.lmmse_from_moments(data, signal_mean=mean, data_mean=a @ mean, **moments),
        *compute_reference(*parts),
    )
    with pytest.raises(ji.InferenceError, match="positive semi-definite"):
        ji.lmmse_from_moments(
            data, signal_mean=mean, data_mean=a @ mean, **moments | {"cross_cov": 9 * cross}
        )


def test_real_signal_with_complex_data_has_conjugate_gain():
    result = ji.lmmse(ji.Normal([0.0], 1), ji.Gaussian([1 + 1j], std=1))
    assert_allclose(result.mean, 2 / 3)
    assert_allclose([result.gain, result.conjugate_gain, result.cov], 1 / 3)


def test_non_gaussian_priors_with_missing_data():
    prior = {"a": ji.LogNormal(2, 3), "b": ji.Uniform(1, 7), "c": ji.Density(lambda s: -abs(s - 1))}
    likelihood = ji.Gaussian([4, np.nan, 0], std=1).amend(lambda s: jax.numpy.stack(list(s.values())))
    result = ji.lmmse(prior, likelihood)
    assert_allclose(list(result.mean.values()), [3.8, 4, 1 / 3], atol=1e-7)
    assert_allclose(result.gain, np.diag([0.9, 0, 2 / 3]), atol=1e-7)
    assert_allclose(result.cov, np.diag([0.9, 3, 2 / 3]), atol=1e-7)


def test_rejects_density_with_infinite_variance():
    with pytest.raises(ji.InferenceError, match="no finite variance"):
        ji.lmmse(ji.Density(lambda s: -jax.numpy.log1p(s**2)), ji.Gaussian(1.0, std=1))


def test_field_error_variance():
    prior = ji.CorrelatedField(ji.Grid(100, 0.01, True), ji.Amplitude(lambda k: 2.5 / (5 + k**2)))
    result = ji.lmmse(prior, ji.Gaussian(np.zeros(100), std=0.3))
    assert_allclose(np.diag(result.cov), 0.1328415487**2)


def test_float32_keeps_a_small_variance_under_a_wide_prior(float32):
    prior, likelihood = ji.Normal([300.0, 0], [1e4, 1e-6]), ji.Gaussian([5.0, 2e-6], std=[1, 1e-6])
    result = ji.lmmse(prior, likelihood)
    assert_allclose(np.diag(result.cov), [1, 5e-13], rtol=1e-5)
    assert_allclose(np.diag(result.gain), [1, 0.5], rtol=1e-5)


def test_rejects_oversized_matrices():
    result = ji.lmmse(ji.Normal(np.zeros(10**5), 1), ji.Gaussian(np.ones(10**5), std=1))
    with pytest.raises(ValueError, match=r"80\.0 GB.*apply_cov"):
        _ = result.cov
    with pytest.raises(ValueError, match=r"80\.0 GB.*\.mean"):
        _ = result.gain


def test_paired_samples_give_the_regression(rng):
    signals = rng.exponential(size=(200, 2))
    observations = 5 + signals @ rng.normal(size=(2, 3)) + rng.normal(size=(200, 3))
    result = ji.lmmse_from_samples([4, 6, np.nan], signals=signals, observations=observations)
    design = np.c_[observations[:, :2], np.ones(200)]
    fit = np.linalg.lstsq(design, signals)[0]
    assert_estimate_matches(result, [4, 6, 1] @ fit, fit.T * [1, 1, 0], np.cov((signals - design @ fit).T))


def test_mixture_errors_match_covariance_and_tweedie_has_lower_error(rng):
    count, weights, stds = 20_000, [0.7, 0.3], np.array([0.2, 0.5])
    means, a = np.array([[1.0, 2, 0], [-2, 0, 3]]), rng.normal(size=(2, 3))
    choice = rng.choice(2, count, p=weights)
    truth = means[choice] + stds[choice, None] * rng.normal(size=(count, 3))
    prior = ji.Mixture(weights, [ji.Normal(m, s) for m, s in zip(means, stds, strict=True)])

    def estimate(data):
        likelihood = ji.Gaussian(data, std=0.8).amend(ji.Matrix(a))
        linear = ji.lmmse(prior, likelihood)
        return linear.mean, linear.cov, ji.tweedie(prior, likelihood), ji.tweedie_cov(prior, likelihood)

    linear, cov, mmse, mmse_cov = jax.jit(jax.vmap(estimate))(truth @ a.T + 0.8 * rng.normal(size=(count, 2)))
    for errors, predicted in [(linear - truth, cov[0]), (mmse - truth, mmse_cov.mean(axis=0))]:
        products = np.einsum("ni,nj->nij", errors, errors)
        assert (abs(products.mean(axis=0) - predicted) < 4 * products.std(axis=0) / count**0.5).all()
    assert np.mean((mmse - truth) ** 2) < 0.8 * np.mean((linear - truth) ** 2)
