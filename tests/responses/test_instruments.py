"""Responses, noise models, sensor fusion and composite priors, tested through the Wiener filter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.linalg
import scipy.ndimage
import scipy.sparse
import scipy.stats

import jaxinv as ji
from jaxinv.likelihoods import gaussian

SHAPE = (18, 20)


def compute_amplitude(k):
    return 1.2 / (5 + k**2)


GRID = ji.Grid(SHAPE, 1 / 18, periodic=True)
COV = reference.periodic_cov(SHAPE, 1 / 18, compute_amplitude)


def build_prior():
    return ji.CorrelatedField(GRID, ji.Amplitude(compute_amplitude))


def split_complex_system(matrix, data, variance):
    """Return the real system that is equivalent to a complex one."""
    if not np.iscomplexobj(matrix):
        return matrix, variance, data
    return np.vstack([matrix.real, matrix.imag]), variance / 2, np.r_[data.real, data.imag]


RESPONSES = {
    "blur": lambda rng: ji.Convolution(rng.random((3, 4)), mode="valid"),
    "bin": lambda rng: ji.Bin(2),
    "points": lambda rng: ji.Interpolate(GRID, rng.random((70, 2)), order=3),
    "visibilities": lambda rng: ji.chain(lambda s: 0.1 * s, ji.Fourier(GRID, rng.normal(0, 3, (90, 2)))),
    "tomography": lambda rng: ji.Radon(GRID, np.arange(5) * np.pi / 5),
    "rays": lambda rng: ji.LineOfSight(GRID, rng.random((40, 2)), rng.random((40, 2))),
    "sparse": lambda rng: ji.Matrix(scipy.sparse.random_array((50, 360), density=0.03, rng=rng)),
    "differences": lambda rng: lambda s: jnp.diff(s, axis=0).T,
}


@pytest.mark.parametrize("name", RESPONSES)
def test_cg_reaches_tolerance_for_every_response(rng, name):
    response = RESPONSES[name](rng)
    matrix = np.asarray(jax.vmap(lambda e: response(e).ravel())(np.eye(360).reshape(-1, *SHAPE))).T
    truth = reference.draw(rng, COV).reshape(SHAPE)
    for noise in (0.1, 1e-3):
        data = np.asarray(response(truth)) + noise * rng.normal(size=response(truth).shape)
        data.ravel()[3] = np.nan * (1 + 1j) if np.iscomplexobj(data) else np.nan
        mean, cov = reference.posterior(COV, *split_complex_system(matrix, data.ravel(), noise**2))
        error = (
            ji.wiener_filter(
                build_prior(), ji.Gaussian(data, std=noise).amend(response), method="cg"
            ).mean.ravel()
            - mean
        )
        assert np.sqrt(error @ np.linalg.solve(cov, error)) < 0.01


def test_fourier_mask_converges_in_few_steps(rng):
    mask = rng.random(SHAPE) < 0.3
    matrix = np.fft.fft2(np.eye(360).reshape(-1, *SHAPE))[:, mask].T
    data = matrix @ reference.draw(rng, COV)
    likelihood = ji.Gaussian(data, std=0.01).amend(lambda s: jnp.fft.fft2(s)[mask])
    posterior = ji.wiener_filter(build_prior(), likelihood, method="cg")
    mean, cov = reference.posterior(COV, *split_complex_system(matrix, data, 0.01**2))
    assert posterior.info.steps <= 4
    assert np.max(np.abs(posterior.mean.ravel() - mean) / np.sqrt(np.diag(cov))) < 0.01


def test_duplicate_points_are_averaged():
    grid = ji.Grid(9)
    likelihood = ji.Gaussian([1, 3], std=1e-4).amend(ji.Interpolate(grid, [4.0, 4.0]))
    assert float(
        ji.wiener_filter(ji.CorrelatedField(grid, ji.Matern(1, 2, 1.5)), likelihood).mean[4]
    ) == pytest.approx(2)


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_complex_signal_with_correlated_complex_noise(rng, method):
    a, root, noise, data, v = (
        rng.normal(size=s) + 1j * rng.normal(size=s) for s in [(7, 4), (4, 4), (7, 9), 7, 4]
    )
    prior_cov, noise_cov = root @ root.conj().T, noise @ noise.conj().T
    mean, cov = reference.posterior(prior_cov, a, noise_cov, data, v)
    likelihood = ji.Gaussian(data, cov=noise_cov).amend(ji.Matrix(a))
    posterior = ji.wiener_filter(ji.Normal(v, cov=prior_cov), likelihood, method=method, tol=1e-6)
    np.testing.assert_allclose(posterior.mean, mean, atol=1e-6)
    np.testing.assert_allclose(
        posterior.std, np.sqrt(np.diag(cov).real), rtol=4 * posterior.info.std_error + 1e-8
    )
    np.testing.assert_allclose(posterior.apply_cov(v), cov @ v, atol=1e-6)
    np.testing.assert_allclose(
        posterior.summary(lambda s: a[:2] @ s).cov, a[:2] @ cov @ a[:2].conj().T, atol=1e-6
    )


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("form", ["field", "function"])
def test_coloured_noise_with_missing_values(rng, monkeypatch, form, dense):
    monkeypatch.setattr(gaussian, "MAX_DENSE_NOISE_SIZE", 100 if dense else 10)
    grid = ji.Grid(40 + dense)
    noise = reference.matern_cov(grid.points, 0.3, 3, 0.5)
    signal = reference.matern_cov(grid.points, 1, 8, 1.5) + 1e-6 * np.eye(grid.size)
    data = np.where(rng.random(grid.size) < 0.8, reference.draw(rng, signal + noise), np.nan)
    noise_cov_argument = (
        ji.CorrelatedField(grid, ji.Matern(0.3, 3, 0.5)) if form == "field" else lambda y: noise @ y
    )
    likelihood, mask = ji.Gaussian(data, cov=noise_cov_argument), ~np.isnan(data)
    mean, cov = reference.posterior(signal, np.eye(grid.size), noise, data)
    posterior = ji.wiener_filter(ji.Normal(np.zeros(grid.size), cov=signal), likelihood)
    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.01
    np.testing.assert_allclose(posterior.std, np.sqrt(np.diag(cov)), rtol=1e-4)
    density = scipy.stats.multivariate_normal(mean[mask], noise[np.ix_(mask, mask)]).logpdf(data[mask])
    assert float(likelihood.log_prob(mean)) == pytest.approx(density, abs=1e-3 if dense else 2)


@pytest.mark.parametrize("form", ["field", "function"])
def test_matrix_free_coloured_noise_has_two_derivatives(monkeypatch, form):
    monkeypatch.setattr(gaussian, "MAX_DENSE_NOISE_SIZE", 10)
    grid = ji.Grid(200, periodic=True)
    lags = np.abs(np.arange(200) - np.arange(200)[:, None])
    lags = np.minimum(lags, 200 - lags)

    def compute_expected(length):
        return -np.linalg.slogdet(np.exp(-lags / length))[1] / 2

    def compute_log_prob(length):
        field = ji.CorrelatedField(grid, ji.Matern(1, length, 0.5))
        cov = field if form == "field" else lambda y: jnp.exp(-lags / length) @ y
        return ji.Gaussian(np.zeros(200), cov=cov).log_prob(np.zeros(200))

    gradient, curvature = jax.jit(lambda x: jax.jvp(jax.grad(compute_log_prob), (x,), (1.0,)))(2.0)
    assert gradient == pytest.approx((compute_expected(2.01) - compute_expected(1.99)) / 0.02, rel=0.05)
    assert curvature == pytest.approx(
        (compute_expected(2.01) - 2 * compute_expected(2) + compute_expected(1.99)) / 1e-4, rel=0.05
    )


def test_synthetic_data_have_the_noise_covariance(rng):
    cov = np.array([[2, 1, 0], [1, 3, 1], [0, 1, 1.0]])
    likelihood = ji.Gaussian([0, 0, np.nan], cov=cov).amend(lambda s: 2 * s)
    data = jax.vmap(lambda key: likelihood.sample(key, jnp.ones(3)))(
        jax.random.split(jax.random.key(0), 40_000)
    )
    assert np.isnan(data[:, 2]).all()
    np.testing.assert_allclose(data[:, :2].mean(0), 2, atol=0.03)
    np.testing.assert_allclose(np.cov(data[:, :2].T), cov[:2, :2], atol=0.06)


def test_scalar_sensors_are_weighted_by_precision():
    readings, variances = np.array([10, 12, 9.0]), np.array([1, 4, 0.25])
    likelihood = sum(ji.Gaussian(d, std=v**0.5) for d, v in zip(readings, variances, strict=True))
    posterior, precision = ji.wiener_filter(ji.Normal(0, std=3), likelihood), 1 / 9 + np.sum(1 / variances)
    np.testing.assert_allclose(
        [posterior.mean, posterior.std], [np.sum(readings / variances) / precision, precision**-0.5]
    )
    assert float(likelihood.log_prob(11)) == pytest.approx(
        scipy.stats.norm(11, variances**0.5).logpdf(readings).sum()
    )


def test_heterogeneous_sensors_and_summary_match_dense(rng):
    truth, points = reference.draw(rng, COV), rng.uniform(0, 0.9, (3, 2))
    binning = reference.matrix_of(lambda s: s.reshape(9, 2, 10, 2).mean((1, 3)), SHAPE)
    coarse, fine = binning @ truth, np.where(np.arange(360) < 150, truth, np.nan)
    variances = np.r_[np.full(90, 0.09), np.full(360, 0.0025)]
    mean, cov = reference.posterior(COV, np.vstack([binning, np.eye(360)]), variances, np.r_[coarse, fine])
    likelihood = ji.Gaussian(coarse.reshape(9, 10), std=0.3).amend(ji.Bin(2)) + ji.Gaussian(
        fine.reshape(SHAPE), std=0.05
    )
    posterior = ji.wiener_filter(build_prior(), likelihood, method="cg")
    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.01

    summary = posterior.summary(lambda s: jnp.append(ji.Interpolate(GRID, points)(s), s[10:].sum()))
    rows = reference.matrix_of(
        lambda s: np.append(scipy.ndimage.map_coordinates(s, 18 * points.T, order=1), s[10:].sum()), SHAPE
    )
    expected = rows @ cov @ rows.T
    assert reference.sigmas_off(summary.mean, rows @ mean, expected) < 0.01
    assert np.abs((summary.cov - expected) / np.outer(summary.std, summary.std)).max() < 0.01
    np.testing.assert_allclose(summary.std, np.sqrt(np.diag(expected)), rtol=0.01)


def test_nonlinear_summary_raises():
    posterior = ji.wiener_filter(ji.Normal([0, 0], std=1), ji.Gaussian([1, 2], std=1))
    with pytest.raises(ValueError, match="linear"):
        posterior.summary(jnp.max)


@pytest.mark.parametrize("periodic", [True, False])
def test_sum_of_two_fields_and_trend_matches_dense(rng, periodic):
    grid = ji.Grid(SHAPE, 1 / 18, periodic=periodic)
    if periodic:
        spectra = [ji.Amplitude(compute_amplitude), ji.Amplitude(lambda k: 0.05 / (1 + k))]
        covs = [COV, reference.periodic_cov(SHAPE, 1 / 18, lambda k: 0.05 / (1 + k))]
    else:
        spectra = [ji.Matern(1, 0.4, 1.5), ji.Matern(0.2, 0.1, 0.5)]
        covs = [
            reference.matern_cov(grid.points, 1, 0.4, 1.5),
            reference.matern_cov(grid.points, 0.2, 0.1, 0.5),
        ]
    design = np.c_[np.ones(360), grid.points.reshape(-1, 2)]
    cov, matrix = (
        scipy.linalg.block_diag(*covs, 100 * np.eye(3)),
        np.hstack([np.eye(360), 3 * np.eye(360), design]),
    )
    data = np.where(
        np.arange(360) < 230, matrix @ reference.draw(rng, cov) + 0.01 * rng.normal(size=360), np.nan
    )
    mean, cov = reference.posterior(cov, matrix, 1e-4, data)
    parts = {
        "a": ji.CorrelatedField(grid, spectra[0]),
        "b": ji.CorrelatedField(grid, spectra[1]).map(lambda s: 3 * s),
        "c": ji.Normal(np.zeros(3), std=10),
    }
    likelihood = ji.Gaussian(data.reshape(SHAPE), std=0.01).amend(
        lambda s: s["a"] + s["b"] + (design @ s["c"]).reshape(SHAPE)
    )
    posterior = ji.wiener_filter(parts, likelihood, method="cg")
    actual = np.r_[posterior.mean["a"].ravel(), posterior.mean["b"].ravel() / 3, posterior.mean["c"]]
    assert reference.sigmas_off(actual, mean, cov) < (0.01 if periodic else 0.05)
    assert posterior.info.steps < 50


def test_gradients_with_respect_to_psf_and_points(rng):
    data = rng.normal(size=30)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(parameters):
        response = ji.chain(
            ji.Convolution(parameters[:6].reshape(2, 3), mode="wrap"),
            ji.Interpolate(GRID, parameters[6:].reshape(30, 2)),
        )
        return jnp.sum(
            ji.wiener_filter(
                build_prior(), ji.Gaussian(data, std=0.5).amend(response), method="cg", tol=1e-7
            ).mean
            ** 2
        )

    parameters = rng.random(66)
    for direction in (np.r_[rng.normal(size=6), np.zeros(60)], np.r_[np.zeros(6), rng.normal(size=60)]):
        difference = (
            compute_loss(parameters + 1e-6 * direction)[0] - compute_loss(parameters - 1e-6 * direction)[0]
        ) / 2e-6
        np.testing.assert_allclose(compute_loss(parameters)[1] @ direction, difference, rtol=1e-4)


def test_sparse_angle_radon_converges_on_large_nonperiodic_grid(float32, optimised, rng):
    grid = ji.Grid((128, 128), 1 / 128)
    prior, radon = (
        ji.CorrelatedField(grid, ji.Matern(0.25, 0.1, 0.5)),
        ji.Radon(grid, np.arange(24) * np.pi / 24),
    )
    data = radon(np.sin(9 * grid.points.sum(-1)) / 4) + 0.002 * rng.normal(size=(24, len(radon.detectors)))
    mean = ji.wiener_filter(prior, ji.Gaussian(data, std=0.002).amend(radon), max_steps=500).mean
    assert np.std(radon(mean) - data) < 0.002
