"""The log evidence and its gradient against the dense Gaussian density."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.ndimage
import scipy.stats

import jaxinv as ji


def amplitude(k):
    return 1.2 / (5 + k**2)


def compute_evidence(parameters, data, **options):
    grid = ji.Grid(data.shape, 1 / len(data), periodic=True)
    prior = ji.CorrelatedField(grid, ji.Amplitude(lambda k: parameters[0] * amplitude(k)))
    return ji.log_evidence(prior, ji.Gaussian(data, std=parameters[1]), **options)


def make_masked_problem(rng, n):
    """Return masked data, and the dense log evidence and its gradient at `parameters = (1, 0.1)`."""
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(n, 1 / n)] * 2))
    signal, mask_field = (np.fft.fft2(amplitude(k) * rng.normal(size=(n, n))).real * 2**0.5 for _ in range(2))
    is_measured = mask_field < np.quantile(mask_field, 0.7)
    data = np.where(is_measured, signal + 0.1 * rng.normal(size=(n, n)), np.nan)
    cov = reference.periodic_cov((n, n), 1 / n, amplitude)[np.ix_(is_measured.ravel(), is_measured.ravel())]
    data_cov, d = cov + 0.01 * np.eye(len(cov)), data[is_measured]
    inverse = np.linalg.inv(data_cov)
    value = -(d @ inverse @ d + np.linalg.slogdet(2 * np.pi * data_cov)[1]) / 2
    cov_gradient = np.outer(inverse @ d, inverse @ d) - inverse
    return data, value, np.array([np.sum(cov_gradient * cov), 0.1 * np.trace(cov_gradient)])


@pytest.mark.parametrize("method", ["auto", "dense"])
def test_missing_value(method):
    value = ji.log_evidence(ji.Normal([0, 0], std=1), ji.Gaussian([2, np.nan], std=1), method=method)
    assert float(value) == pytest.approx(-2.26551, abs=1e-5)


def test_complex_data_with_correlated_noise(rng):
    a, data, noise = (
        rng.normal(size=(3, 5)) + 1j * rng.normal(size=(3, 5)),
        np.array([1j, 2, 1 - 1j]),
        1 + np.eye(3),
    )
    stacked = np.vstack([a.real, a.imag])
    expected = scipy.stats.multivariate_normal(
        stacked.sum(1), 4 * stacked @ stacked.T + np.kron(np.eye(2), noise) / 2
    )
    value = ji.log_evidence(ji.Normal(np.ones(5), std=2), ji.Gaussian(data, cov=noise).amend(ji.Matrix(a)))
    assert float(value) == pytest.approx(expected.logpdf(np.r_[data.real, data.imag]))


def test_dense_value_and_gradient(rng):
    data, value, gradient = make_masked_problem(rng, 16)
    actual = jax.value_and_grad(compute_evidence)(np.array([1, 0.1]), data)
    np.testing.assert_allclose(np.r_[actual[0], actual[1]], np.r_[value, gradient], rtol=1e-8)


def test_large_fourier_problem_is_exact(rng):
    data, k = rng.normal(size=(80, 80)), np.hypot(*np.meshgrid(*[np.fft.fftfreq(80, 1 / 80)] * 2))
    power = 6400 * amplitude(k) ** 2 + 0.25
    expected = -np.sum(np.abs(np.fft.fft2(data)) ** 2 / 6400 / power + np.log(2 * np.pi * power)) / 2
    np.testing.assert_allclose(compute_evidence([1, 0.5], data, return_error=True), [expected, 0], rtol=1e-10)


@pytest.mark.usefixtures("optimised")
def test_stochastic_estimate_is_within_one_nat(rng):
    data, value, _ = make_masked_problem(rng, 64)
    actual, error = compute_evidence([1, 0.1], data, method="cg", return_error=True)
    assert abs(actual - value) < min(1, 4 * error)


@pytest.mark.usefixtures("optimised")
def test_few_probes_give_unbiased_gradient_and_calibrated_error(rng):
    data, value, gradient = make_masked_problem(rng, 24)

    def estimate_with_key(key):
        function = jax.value_and_grad(compute_evidence, has_aux=True)
        return function(jnp.array([1, 0.1]), data, key=key, method="cg", n_probes=4, return_error=True)

    (values, errors), gradients = jax.lax.map(estimate_with_key, jax.random.split(jax.random.key(0), 100))
    assert abs(values.mean() - value) < 0.35 * values.std()
    assert np.all(np.abs(gradients.mean(0) - gradient) < 0.35 * gradients.std(0))
    assert 0.75 < np.sqrt(np.mean(errors**2)) / values.std() < 1.3


def test_gradient_with_matrix_free_correlated_noise(rng, monkeypatch):
    monkeypatch.setattr("jaxinv.likelihoods.gaussian.MAX_DENSE_NOISE_SIZE", 0)
    grid, is_measured = ji.Grid(200, periodic=True), rng.random(200) < 0.8
    lags = np.abs(np.subtract.outer(*[np.arange(200.0)] * 2))[np.ix_(is_measured, is_measured)]
    data = np.where(is_measured, rng.normal(size=200), np.nan)

    def compute_log_prob(length):
        noise = ji.CorrelatedField(grid, ji.Matern(1, length, 0.5))
        return ji.Gaussian(data, cov=noise).log_prob(np.zeros(200))

    def compute_dense_log_prob(length):
        cov = jnp.exp(-np.minimum(lags, 200 - lags) / length)
        return jax.scipy.stats.multivariate_normal.logpdf(data[is_measured], 0 * data[is_measured], cov)

    np.testing.assert_allclose(
        *(jax.value_and_grad(f)(2.0) for f in (compute_log_prob, compute_dense_log_prob)), rtol=0.02
    )


@pytest.mark.parametrize("n_probes", [4, None])
def test_failed_solve_of_the_gradient_raises(n_probes):
    data = np.where(np.arange(400) < 150, np.nan, 0)  # the mean is zero, so its own solve converges at once

    def compute_evidence(std):
        prior = ji.CorrelatedField(ji.Grid(400, periodic=True), ji.Matern(std, 20, 1.5))
        return ji.log_evidence(
            prior, ji.Gaussian(data, std=0.01), method="cg", max_steps=1, n_probes=n_probes
        )

    with pytest.raises((ji.InferenceError, RuntimeError), match="max_steps"):
        jax.block_until_ready(jax.value_and_grad(compute_evidence)(1.0))
