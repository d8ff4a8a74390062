"""Products of fields and of spectra, and complex fields, against dense algebra."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.stats
from jax.tree_util import Partial

import jaxinv as ji
from jaxinv.fields import kernel_field, product_field

OUTPUT_COV = np.array([[1, 0.8], [0.8, 2]])
LINE = ji.Grid(14, spacing=0.5)


def build_line_cov(length, points=LINE.axes[0]):
    return reference.matern_cov(np.reshape(points, (-1, 1)), 1, length, 1.5)


def compare_posterior(posterior, cov, data, noise, std_tolerance):
    mean, cov = reference.posterior(cov, np.eye(len(cov)), noise**2, data)
    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.05
    assert np.sqrt(np.mean((posterior.std.ravel() / np.sqrt(np.diag(cov)) - 1) ** 2)) < std_tolerance


@pytest.mark.usefixtures("optimised")
def test_three_factors_are_exact_for_complete_data_and_fast_with_gaps(monkeypatch, rng):
    monkeypatch.setattr(kernel_field, "MAX_EXACT_SIZE", 100)
    stations = rng.random((20, 2))
    prior = ji.ProductField(
        ji.CorrelatedField(ji.PointSet(stations), ji.Matern(2, 0.4, 0.5)),
        ji.CorrelatedField(LINE, ji.Matern(1, 2, 1.5)),
        ji.Normal(np.zeros(2), cov=OUTPUT_COV),
    )
    cov = functools.reduce(
        np.kron, [reference.matern_cov(stations, 2, 0.4, 0.5), build_line_cov(2), OUTPUT_COV]
    )
    data = reference.draw(rng, cov).reshape(20, 14, 2) + 0.1 * rng.normal(size=(20, 14, 2))
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.1), method="cg")
    assert posterior.info.route == "kronecker" and posterior.info.std_error == 0
    compare_posterior(posterior, cov, data, 0.1, 1e-8)
    expected = scipy.stats.multivariate_normal(cov=cov + 0.01 * np.eye(560)).logpdf(data.ravel())
    np.testing.assert_allclose(
        ji.log_evidence(prior, ji.Gaussian(data, std=0.1), method="cg"), expected, atol=1e-6
    )
    data[rng.random(data.shape) < 0.4] = np.nan
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.1), method="cg")
    assert posterior.info.route == "vecchia-cg" and posterior.info.steps < 15
    compare_posterior(posterior, cov, data, 0.1, 0.04)


def test_outputs_on_a_large_grid_get_a_multigrid_each(monkeypatch, rng):
    monkeypatch.setattr(product_field, "MAX_DENSE_FACTOR_PIXELS", 0)
    field = ji.CorrelatedField(ji.Grid(120), ji.Matern(1, 8, 1.5))
    cov = np.kron(OUTPUT_COV, build_line_cov(8, np.arange(120)))
    data = np.where(np.arange(120) % 50 < 30, reference.draw(rng, cov).reshape(2, 120), np.nan)
    prior = ji.ProductField(ji.Normal(np.zeros(2), cov=OUTPUT_COV), field)
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.1), method=ji.CG())
    assert posterior.info.route == "kronecker-cg" and posterior.info.steps < 15
    assert reference.sigmas_off(posterior.mean, *reference.posterior(cov, np.eye(240), 0.01, data)) < 0.05


def test_periodic_factors_form_one_stationary_field(rng):
    amplitudes = {8: lambda k: 8 / (1 + 9 * k**2), 6: lambda k: 3 / (1 + k)}
    prior = ji.ProductField(
        *(ji.CorrelatedField(ji.Grid(n, periodic=True), ji.Amplitude(f)) for n, f in amplitudes.items())
    )
    data = rng.normal(size=(8, 6))
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.3))
    compare_posterior(
        posterior,
        np.kron(*(reference.periodic_cov((n,), 1, f) for n, f in amplitudes.items())),
        data,
        0.3,
        1e-8,
    )


def test_output_covariance_is_learnt_and_predicts_new_points(rng, tmp_path):
    cov, times = np.kron(build_line_cov(1), OUTPUT_COV), np.r_[LINE.axes[0], 1.2, 3.7]
    data, root = 5 + reference.draw(rng, cov).reshape(14, 2), ji.Normal(np.eye(2), 1)
    outputs = ji.Normal(np.zeros(2), cov=root.map(lambda x: x @ x.T))
    prior = ji.ProductField(ji.CorrelatedField(LINE, ji.Matern(1, 1, 1.5)), outputs, mean=[5, 5])
    fit, dense = (
        ji.fit(prior, ji.Gaussian(data, std=0.1), key=jax.random.key(0), method=m) for m in ("auto", "dense")
    )
    learnt = fit.parameters["prior.factors[1].cov"]
    np.testing.assert_allclose(learnt, dense.parameters["prior.factors[1].cov"], atol=0.02)
    ji.save(tmp_path / "file", ji.wiener_filter(fit.prior, fit.likelihood))
    actual = ji.load(tmp_path / "file").predict((times[14:], None))
    mean, cov = reference.posterior(
        np.kron(build_line_cov(1, times), learnt), np.eye(28, 32), 0.01, data, 5.0
    )
    np.testing.assert_allclose(actual.mean.ravel(), mean[28:], atol=1e-3)
    np.testing.assert_allclose(actual.std.ravel(), np.sqrt(np.diag(cov))[28:], rtol=1e-3)


@pytest.mark.parametrize(
    "space", [ji.Grid(40, spacing=0.25), ji.PointSet(np.arange(40) / 4)], ids=["grid", "points"]
)
def test_product_of_spectra_has_the_product_of_their_covariances(rng, tmp_path, space):
    x = np.arange(40) / 4
    cov = (
        build_line_cov(3, x) * np.exp(-2 * np.sin(np.pi * (x - x[:, None]) / 2.3) ** 2 / 1.2**2)
        + build_line_cov(1, x) / 100
    )
    ji.save(tmp_path / "file", ji.Matern(1, 3, 1.5) * ji.Periodic(2.3, 1.2) + ji.Matern(0.1, 1, 1.5))
    data = np.where(x < 7, reference.draw(rng, cov), np.nan)
    posterior = ji.wiener_filter(
        ji.CorrelatedField(space, ji.load(tmp_path / "file")), ji.Gaussian(data, std=0.1)
    )
    compare_posterior(posterior, cov, data, 0.1, 0.01)


def test_parameters_of_a_covariance_function_are_learnt():
    def compute_covariance(length, offsets):
        return jnp.exp(-jnp.linalg.norm(offsets / length, axis=-1))  # its derivative is NaN at zero

    length, likelihood = ji.LogNormal(5, 5), ji.Gaussian(np.sin(np.arange(40) / 4), std=0.1)
    custom, built_in = ji.Covariance(Partial(compute_covariance, length)), ji.Matern(1, length, 0.5)
    points = ji.PointSet(np.arange(40))
    (expected,), *actual = (
        ji.fit(ji.CorrelatedField(space, spectrum), likelihood, key=jax.random.key(0)).parameters.values()
        for space, spectrum in [(points, built_in), (points, custom), (ji.Grid(40), custom)]
    )
    np.testing.assert_allclose([x for (x,) in actual], expected, rtol=0.02)


def test_flexible_anisotropy_scales_the_power_by_direction():
    grid, isotropic = ji.Grid((16, 16), periodic=True), ji.Flexible(1, -3, [0])
    ratio = (
        ji.Flexible(1, -3, [0], anisotropy=[[0.3, -0.5]]).amplitude(grid) / isotropic.amplitude(grid)
    ) ** 2
    angles = np.arctan2(np.fft.fftfreq(16), np.fft.fftfreq(16)[:, None])
    expected = np.exp(0.3 * np.cos(2 * angles) - 0.5 * np.sin(2 * angles))
    np.testing.assert_allclose((ratio / ratio[0, 0])[1:8, 9:], expected[1:8, 9:], rtol=1e-10)


def test_complex_field_is_circular(rng, tmp_path):
    prior, cov = (
        ji.CorrelatedField(LINE, ji.Matern(1, 2, 1.5), mean=1 + 2j),
        build_line_cov(2, np.r_[LINE.axes[0], 2.2]),
    )
    data = rng.normal(size=14) + 1j * rng.normal(size=14)
    ji.save(tmp_path / "file", ji.wiener_filter(prior, ji.Gaussian(data, std=0.3)))
    posterior = ji.load(tmp_path / "file")
    prediction, (mean, cov) = (
        posterior.predict([2.2]),
        reference.posterior(cov, np.eye(14, 15), 0.09, data, 1 + 2j),
    )
    assert reference.sigmas_off(np.r_[posterior.mean, prediction.mean], mean, cov) < 0.05
    np.testing.assert_allclose(np.r_[posterior.std, prediction.std], np.sqrt(np.diag(cov)), rtol=0.01)
    np.testing.assert_allclose(prior(posterior.latent), posterior.mean, atol=1e-10)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda field: ji.ProductField(field, ji.Normal(np.ones(2), 1)), "zero mean"),
        (lambda field: ji.ProductField(field, ji.LogNormal(1, 1)), "LogNormal"),
        (lambda field: ji.ProductField(field, mean=np.zeros(3)), "must broadcast"),
        (lambda field: field.spectrum * ji.Flexible(1), "needs a covariance function"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(ji.CorrelatedField(LINE, ji.Matern(1, 2, 1.5)))
