"""The log evidence's standard error against its true error, from dense algebra."""

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxinv as ji

SIZE = 120
LAGS = np.abs(np.subtract.outer(np.arange(SIZE), np.arange(SIZE)))
DESIGN = np.c_[np.ones(SIZE), np.arange(SIZE) / SIZE]
KEY_COUNT = 200


@pytest.fixture(autouse=True)
def iterative_noise(monkeypatch):
    monkeypatch.setattr("jaxinv.likelihoods.gaussian.MAX_DENSE_NOISE_SIZE", 0)


def estimate_evidence(cov, data, design=DESIGN, **options):
    likelihood = ji.Gaussian(data, cov=cov).amend(ji.Matrix(design))
    return ji.log_evidence(ji.Normal(np.zeros(2), std=1), likelihood, return_error=True, **options)


def assert_calibrated(values, errors, expected):
    deviations = np.asarray(values) - expected
    assert np.mean(np.abs(deviations) < 2 * errors) > 0.9
    assert np.sqrt(np.mean(errors**2) / np.mean(deviations**2)) < 1.5


@pytest.mark.parametrize(("form", "probe_count"), [("field", 2), ("function", 8)])
def test_error_covers_the_noise_determinant(rng, form, probe_count):
    noise, is_measured = np.exp(-LAGS / 10), rng.random(SIZE) < 0.8
    cov = ji.CorrelatedField(ji.Grid(SIZE), ji.Matern(1, 10, 0.5)) if form == "field" else lambda y: noise @ y
    density = scipy.stats.multivariate_normal(
        cov=(noise + DESIGN @ DESIGN.T)[np.ix_(is_measured, is_measured)], seed=rng
    )
    data = np.full(SIZE, np.nan)
    data[is_measured] = density.rvs()
    keys = jax.random.split(jax.random.key(0), KEY_COUNT)
    values, errors = jax.vmap(lambda key: estimate_evidence(cov, data, key=key, n_probes=probe_count))(keys)
    assert_calibrated(values, errors, density.logpdf(data[is_measured]))


def test_error_covers_the_iterative_solver_with_two_probes(rng):
    def estimate(matrix, data, key):
        likelihood = ji.Gaussian(data, std=1).amend(ji.Matrix(matrix))
        prior = ji.Normal(np.zeros(30), std=1)
        return ji.log_evidence(prior, likelihood, key=key, n_probes=2, method="cg", return_error=True)

    keys = jax.random.split(jax.random.key(0), KEY_COUNT)
    estimate_all = jax.jit(lambda matrix, data: jax.lax.map(lambda key: estimate(matrix, data, key), keys))
    matrix, data = rng.normal(size=(30, 30)), rng.normal(size=30)
    expected = scipy.stats.multivariate_normal(cov=np.eye(30) + matrix @ matrix.T).logpdf(data)
    assert_calibrated(*estimate_all(matrix, data), expected)
    # Probes of a diagonal matrix have no variance, which leaves the bias of the quadrature.
    gains = np.r_[1e4, np.full(29, 10)]
    values, errors = estimate_all(np.diag(gains), data)
    assert np.all(np.abs(values - scipy.stats.norm(0, np.hypot(1, gains)).logpdf(data).sum()) < 2 * errors)
    assert errors.max() < 0.2


def test_periodic_noise_without_gaps_is_exact(rng):
    power, data = 1 / (1 + (20 * np.fft.fftfreq(SIZE)) ** 2), rng.normal(size=SIZE)
    spectrum = ji.PowerSpectrum(lambda k: 1 / (1 + (20 * k) ** 2))
    cov = ji.CorrelatedField(ji.Grid(SIZE, periodic=True), spectrum)
    noise = np.fft.ifft(power).real[LAGS]
    expected = scipy.stats.multivariate_normal(cov=noise + DESIGN @ DESIGN.T).logpdf(data)
    assert_allclose(estimate_evidence(cov, data), [expected, 0], rtol=1e-9)


def test_complex_noise_function_with_a_condition_number_of_1e12(rng):
    variances = np.where(np.arange(SIZE) % 2, 1, 1e-12)
    design = DESIGN * np.sqrt(variances)[:, None]
    white_noise = rng.normal(size=SIZE) + 1j * rng.normal(size=SIZE)
    value, error = estimate_evidence(lambda y: variances * y, white_noise * np.sqrt(variances), design)
    real = scipy.stats.multivariate_normal(cov=np.eye(SIZE) / 2 + DESIGN @ DESIGN.T).logpdf(white_noise.real)
    expected = real + scipy.stats.norm(0, 0.5**0.5).logpdf(white_noise.imag).sum() - np.log(variances).sum()
    assert abs(value - expected) < 2 * error < 0.05
