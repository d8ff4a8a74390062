"""Fields on the sphere, against direct sums, dense algebra and HEALPix's published values."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import reference
import scipy.linalg
import scipy.special
import scipy.stats
import xarray as xr

import jaxinv as ji
from jaxinv.fields import kernel_field
from jaxinv.solvers import harmonic
from jaxinv.solvers.dense import DenseSolver
from jaxinv.transforms.spherical import load_synthesis

KEY = jax.random.key(0)
GLOBE = ji.LatLonGrid(np.linspace(90, -90, 7), np.arange(150, -210, -30))
CL = 1 / (1 + np.arange(60.0)) ** 2


def compute_directions(points):
    lat, lon = np.deg2rad(np.reshape(points, (-1, 2)).T)
    return np.c_[np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]


def build_cov(points, cl):
    directions = compute_directions(points)
    return np.polynomial.legendre.legval(
        directions @ directions.T, (2 * np.arange(len(cl)) + 1) * cl / (4 * np.pi)
    )


@pytest.mark.parametrize(
    "space", [ji.HealpixGrid(3, 50), ji.HealpixGrid(4, nest=True), GLOBE], ids=["ring", "nested", "globe"]
)
def test_synthesis_matches_a_direct_sum_and_passes_the_dot_test(rng, space):
    lat, lon = np.deg2rad(space.points.reshape(-1, 2).T)
    degrees, orders = np.transpose([(n, m) for n in range(space.lmax + 1) for m in range(-n, n + 1)])
    harmonics = scipy.special.sph_harm_y(
        degrees, np.abs(orders), np.pi / 2 - lat[:, None], lon[:, None] % (2 * np.pi)
    )
    matrix = np.where(orders < 0, harmonics.imag, harmonics.real) * np.where(orders, 2**0.5, 1)
    x, y = rng.normal(size=len(orders)), rng.normal(size=space.size)
    values, pull_back = jax.vjp(jax.jit(lambda x: load_synthesis(space, space.lmax)(x)), x)
    np.testing.assert_allclose(values, matrix @ x, atol=1e-10)
    np.testing.assert_allclose(pull_back(y)[0], y @ matrix, atol=1e-10)


def test_pixel_orders_match_healpix():
    """The values are those in the documentation of healpy's `pix2ang` and `nest2ring`."""
    lat, lon = np.deg2rad(ji.HealpixGrid(16).points[[1440, 427, 1520, 0]].T)
    np.testing.assert_allclose(np.pi / 2 - lat, [1.52911759, 0.78550497, 1.57079633, 0.05103658], atol=1e-8)
    np.testing.assert_allclose(lon, [0, 0.78539816, 1.61988371, 0.78539816], atol=1e-8)
    ring_indices = [13, 5, 4, 0, 15, 7, 6, 1, 17, 9]
    np.testing.assert_allclose(
        ji.HealpixGrid(2, nest=True).points[:10], ji.HealpixGrid(2).points[ring_indices]
    )


@pytest.mark.usefixtures("optimised")
def test_masked_sky_under_a_beam_matches_dense_algebra(monkeypatch, rng, tmp_path):
    monkeypatch.setattr(kernel_field, "MAX_EXACT_SIZE", 100)
    space = ji.HealpixGrid(5)
    gains = np.exp(-np.arange(15) * np.arange(1, 16) * 0.3**2 / (16 * np.log(2)))
    signal_cov, cross_cov, cov = (build_cov(space.points, CL[:15] * gains**k) for k in range(3))
    is_measured = np.abs(space.points[:, 0]) > 20
    data = np.where(is_measured, reference.draw(rng, cov) + 0.02 * rng.normal(size=300), -1.6375e30).astype(
        np.float32
    )
    prior = ji.CorrelatedField(space, ji.AngularPowerSpectrum(lambda degree: 1 / (1 + degree) ** 2))
    likelihood = ji.Gaussian(data, std=0.02).amend(ji.Beam(space, 0.3))
    posterior = ji.wiener_filter(prior, likelihood, method="cg", key=KEY, n_samples=200)
    data_cov = cov[is_measured][:, is_measured] + 0.02**2 * np.eye(is_measured.sum())
    weights = np.linalg.solve(data_cov, cross_cov[is_measured]).T
    mean, cov = weights @ data[is_measured], signal_cov - weights @ cross_cov[is_measured]
    assert posterior.info.route == "vecchia-cg" and reference.sigmas_off(posterior.mean, mean, cov) < 0.05
    np.testing.assert_allclose(np.mean(posterior.samples.var(0) / np.diag(cov)), 1, atol=0.06)
    expected = scipy.stats.multivariate_normal(cov=data_cov).logpdf(data[is_measured])
    ji.save(tmp_path / "file", (prior.convert_closures(), likelihood))
    np.testing.assert_allclose(ji.log_evidence(*ji.load(tmp_path / "file")), expected, atol=1e-4)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    "space",
    [ji.HealpixGrid(16, 32), ji.LatLonGrid(np.arange(90, -91, -5), np.arange(-180, 180, 5))],
    ids=["nside 16", "5 degrees"],
)
def test_sharply_cut_spectrum_is_solved_exactly(rng, space):
    cl = CL[: space.lmax + 1]
    cov, (latitudes, longitudes) = build_cov(space.points, cl), space.points.reshape(-1, 2).T
    noise, is_measured = (
        rng.uniform(0.002, 0.004, space.size),
        np.abs(latitudes - 20 * np.sin(longitudes / 57)) > 15,
    )
    prior = ji.CorrelatedField(space, ji.AngularPowerSpectrum(cl))
    data = np.where(is_measured, prior.sample(KEY).ravel() + noise * rng.normal(size=space.size), np.nan)
    likelihood = ji.Gaussian(data.reshape(space.shape), std=noise.reshape(space.shape))
    posterior = ji.wiener_filter(prior, likelihood, key=KEY, n_samples=40)
    root = np.linalg.cholesky(cov[is_measured][:, is_measured] + np.diag(noise[is_measured] ** 2))
    rows = scipy.linalg.solve_triangular(root, np.c_[data, cov][is_measured], lower=True)
    mean, std = rows[:, 0] @ rows[:, 1:], np.sqrt(np.diag(cov) - np.sum(rows[:, 1:] ** 2, 0))
    assert posterior.info.route == "harmonic" and posterior.info.steps <= 3
    assert np.abs((posterior.mean.ravel() - mean) / std).max() < 0.01
    np.testing.assert_allclose(posterior.std.ravel(), std, rtol=1e-4)
    np.testing.assert_allclose(np.mean(posterior.samples.var(0).ravel() / std**2), 1, atol=0.05)


@pytest.mark.parametrize(
    "spectrum", [ji.Matern(1, 0.7, 1.5), ji.AngularPowerSpectrum(CL)], ids=["matern", "harmonics"]
)
def test_labelled_globe_predicts_and_plots(rng, spectrum):
    array = xr.DataArray(np.zeros((12, 7)), {"lon": np.arange(-180, 180, 30), "lat": np.linspace(90, -90, 7)})
    space, array = ji.from_xarray(array, sphere=True)
    points = np.r_[space.points.reshape(-1, 2), [[12, 400], [-77, -100]]]
    cov = (
        reference.matern_cov(compute_directions(points), 1, 0.7, 1.5)
        if spectrum.has_covariance
        else build_cov(points, CL[:7])
    )
    array.values = np.where(rng.random(84) < 0.6, reference.draw(rng, cov)[:84], np.nan).reshape(7, 12)
    posterior = ji.wiener_filter(ji.CorrelatedField(space, spectrum), ji.Gaussian(array, std=0.1))
    prediction, (mean, cov) = (
        posterior.predict(points[84:]),
        reference.posterior(cov, np.eye(84, 86), 0.01, array.values),
    )
    assert reference.sigmas_off(np.r_[posterior.mean.ravel(), prediction.mean], mean, cov) < 0.05
    np.testing.assert_allclose(np.r_[posterior.std.ravel(), prediction.std], np.sqrt(np.diag(cov)), rtol=0.01)
    assert [ax.name for ax in ji.plot(posterior)] == ["mollweide"] * 3
    plt.close("all")


@pytest.mark.parametrize(
    "space",
    [ji.HealpixGrid(8, nest=True), ji.LatLonGrid(np.arange(87, -90, -6), np.arange(0, 360, 6))],
    ids=["healpix", "globe"],
)
def test_beam_and_interpolation_of_a_dipole(rng, space):
    def evaluate_dipole(points):
        return (compute_directions(points) @ [0.3, -0.5, 0.8]).reshape(np.shape(points)[:-1])

    signal, points = (
        evaluate_dipole(space.points),
        np.r_[rng.uniform(-1, 1, (200, 2)) * [90, 500], [[90, 0], [-90, 7]]],
    )
    np.testing.assert_allclose(ji.Beam(space, 0.6)(signal), np.exp(-0.36 / 8 / np.log(2)) * signal, atol=1e-3)
    np.testing.assert_allclose(ji.Interpolate(space, points)(signal), evaluate_dipole(points), atol=0.02)


@pytest.mark.usefixtures("float32")
def test_flexible_sky_times_frequency_is_learnt_in_float32():
    space, bands = ji.HealpixGrid(2), ji.Normal(np.zeros(2), cov=[[1, 0.5], [0.5, 1]])

    def build_prior(std):
        return ji.ProductField(ji.CorrelatedField(space, ji.Flexible(std, -2, [0])), bands)

    likelihood = ji.Gaussian(build_prior(3).sample(KEY), std=0.3)
    fit = ji.fit(build_prior(ji.LogNormal(2, 2)), likelihood, key=KEY)
    cl = 1 / (1 + np.arange(6) ** 2)
    cov = np.kron(build_cov(space.points, cl), bands.cov) * 4 * np.pi / np.sum((2 * np.arange(6) + 1) * cl)
    stds = np.linspace(1, 6, 200)
    densities = [
        scipy.stats.multivariate_normal(cov=x**2 * cov + 0.09 * np.eye(96)).logpdf(likelihood.data.ravel())
        for x in stds
    ]
    expected = stds[np.argmax(densities - np.log(stds / 2**0.5) ** 2 / np.log(4))]
    np.testing.assert_allclose(fit.prior.factors[0].spectrum.std, expected, rtol=0.02)


def test_variational_spectrum_has_a_band():
    prior = ji.CorrelatedField(ji.HealpixGrid(1), ji.Flexible(ji.LogNormal(1, 1), -2, [0])).map(jnp.exp)
    ax = ji.plot_spectrum(ji.optimize_kl(prior, ji.Poisson(np.arange(12) % 4), key=KEY, n_samples=8))
    assert ax.get_xlabel() == "ℓ" and len(ax.collections) == 1
    plt.close("all")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ji.HealpixGrid.from_map(np.zeros(50)), "this has 50"),
        (lambda: ji.HealpixGrid(3, nest=True), "power of two"),
        (lambda: ji.AngularPowerSpectrum([1, -1]), "negative at ℓ = 1"),
        (lambda: ji.CorrelatedField(GLOBE, ji.AngularPowerSpectrum([1, 1])), "lmax is 6"),
        (lambda: ji.CorrelatedField(GLOBE, ji.Amplitude(jnp.exp)), "got Amplitude"),
        (lambda: ji.LatLonGrid([0, 100], [0, 180]), "got 100"),
        (lambda: ji.LatLonGrid([0, 10], [0, 180, 360]), "repeated last"),
        (lambda: ji.Interpolate(GLOBE, [[95, 0]]), "95 in row 0"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_noise_level_selects_the_factor(monkeypatch, rng):
    monkeypatch.setattr(harmonic, "SET_UP_COST", 1)
    space, data = ji.HealpixGrid(2, 3), np.r_[rng.normal(size=40), [np.nan] * 8]
    prior = ji.CorrelatedField(space, ji.AngularPowerSpectrum(CL))
    monkeypatch.setattr(DenseSolver, "estimate_cost", lambda *_: np.inf)
    for noise, route in (1, "vecchia-cg"), (0.005, "harmonic"):
        posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=np.full(48, noise, float)))
        expected = reference.posterior(build_cov(space.points, CL[:4]), np.eye(48), noise**2, data)
        assert posterior.info.route == route and reference.sigmas_off(posterior.mean, *expected) < 0.01
