"""Every solver route against dense NumPy algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.ndimage

import jaxinv as ji


def amplitude(k):
    return 1.2 / (5 + k**2)


def make_periodic_prior(shape, mean=0.0):
    prior = ji.CorrelatedField(ji.Grid(shape, 1 / shape[0], periodic=True), ji.Amplitude(amplitude), mean)
    return prior, reference.periodic_cov(shape, 1 / shape[0], amplitude)


def make_noise_std(name, shape, rng):
    x = np.indices(shape)[0] / shape[0]
    masks = {
        "scatter": rng.random(shape) < 0.9,
        "band": (x < 0.25) | (x > 0.8),
        "sparse": rng.random(shape) < 0.03,
    }
    level = {"nonuniform": 10 ** (-2 * x), "scatter": 0.3}.get(name, 0.1)
    return np.where(masks.get(name, x < 1), level, np.inf)


def simulate_problem(rng, cov, std, response=None, mean=0.0):
    response = np.eye(len(cov)) if response is None else response
    noiseless = response @ (np.ravel(mean) + reference.draw(rng, cov))
    data = np.where(
        np.isinf(std), np.nan, noiseless.reshape(std.shape) + np.minimum(std, 9) * rng.normal(size=std.shape)
    )
    return data, *reference.posterior(cov, response, std**2, data, mean)


@pytest.mark.parametrize(
    ("shape", "mask", "route"),
    [
        ((33, 35), "full", "fourier"),
        ((33, 35), "scatter", "fourier-cg"),
        ((33, 35), "band", "multigrid-cg"),
        ((33, 35), "sparse", "multigrid-cg"),
        ((33, 35), "nonuniform", "multigrid-cg"),
        ((1009,), "band", "multigrid-cg"),
        ((10, 11, 9), "band", "multigrid-cg"),
        ((17, 19), "band", "dense-signal"),
    ],
)
def test_selected_route_matches_dense_reference(rng, shape, mask, route):
    prior, cov = make_periodic_prior(shape, mean=3.0)
    std = make_noise_std(mask, shape, rng)
    data, mean, cov = simulate_problem(rng, cov, std, mean=3.0)
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=std))
    error = np.ravel(posterior.mean) - mean
    assert posterior.info.route == route
    assert posterior.mean.shape == shape
    assert np.sqrt(error @ np.linalg.solve(cov, error)) <= 0.01
    assert posterior.info.steps < 30


@pytest.mark.parametrize(("shape", "shear"), [((26, 33), 0), ((26, 33), 3), ((8, 9, 7), 0)])
def test_multigrid_on_padded_grid_matches_dense_kriging(rng, shape, shear):
    grid, lengths = ji.Grid(shape), np.array([[5, shear], [0, 4]]) if shear else 4
    std = make_noise_std("band", shape, rng)
    data, mean, cov = simulate_problem(rng, reference.matern_cov(grid.points, 1, lengths, 0.5), std)
    prior = ji.CorrelatedField(grid, ji.Matern(1, lengths, 0.5))
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=std), method="cg")
    assert posterior.info.route == "multigrid-cg"
    assert posterior.info.steps < 30
    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.05


def test_isotropic_and_sheared_fields_on_padded_grid(rng):
    grid, sheared_length = ji.Grid((14, 17)), np.array([[3, 2], [0, 2]])

    def covariance(dx):
        return jnp.exp(-jnp.linalg.norm(dx @ np.linalg.inv(sheared_length).T, axis=-1))

    spectra = {"a": ji.Matern(1, 5, 1.5), "b": ji.Covariance(covariance)}
    cov = reference.matern_cov(grid.points, 1, 5, 1.5) + reference.matern_cov(
        grid.points, 1, sheared_length, 0.5
    )
    std = make_noise_std("band", grid.shape, rng)
    data, mean, cov = simulate_problem(rng, cov, std)
    posterior = ji.wiener_filter(
        {name: ji.CorrelatedField(grid, spectrum) for name, spectrum in spectra.items()},
        ji.Gaussian(data, std=std).amend(lambda s: s["a"] + s["b"]),
        method="cg",
    )
    assert posterior.info.steps < 30
    assert reference.sigmas_off(posterior.mean["a"] + posterior.mean["b"], mean, cov) < 0.05


@pytest.mark.parametrize("seed", range(6))
def test_tol_bounds_the_error_on_random_problems(seed):
    rng = np.random.default_rng(seed)
    prior, cov = make_periodic_prior((33, 35), mean=3.0)
    std = make_noise_std(
        rng.choice(["band", "sparse", "scatter", "nonuniform"]), (33, 35), rng
    ) * 10 ** rng.uniform(-2, 1)
    data, mean, cov = simulate_problem(rng, cov, std, mean=3.0)
    for tol in (0.3, 1e-2, 1e-4):
        error = np.ravel(ji.wiener_filter(prior, ji.Gaussian(data, std=std), tol=tol).mean) - mean
        assert np.sqrt(error @ np.linalg.solve(cov, error)) <= tol


@pytest.mark.parametrize(("mask", "route"), [("full", "fourier"), ("band", "multigrid-cg")])
def test_asymmetric_periodic_convolution(rng, mask, route):
    shape, psf = (33, 35), rng.random((4, 5)) / 10
    offset = rng.normal(size=shape)
    prior, cov = make_periodic_prior(shape, offset)
    matrix = reference.matrix_of(lambda s: scipy.ndimage.convolve(s, psf, mode="wrap"), shape)
    std = make_noise_std(mask, shape, rng)
    data, mean, cov = simulate_problem(rng, cov, std, matrix, offset)
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=std).amend(ji.Convolution(psf, mode="wrap")))
    assert posterior.info.route == route
    assert posterior.info.steps < 30
    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.01


def test_function_with_traced_mask_selects_same_route_as_diagonal(rng):
    prior, cov = make_periodic_prior((33, 35))
    weights = 1.0 * np.isfinite(make_noise_std("band", (33, 35), rng))
    data, mean, cov = simulate_problem(rng, cov, np.full((33, 35), 0.1), np.diag(weights.ravel()))
    likelihood = ji.Gaussian(data, std=0.1)
    from_function = jax.jit(lambda w: ji.wiener_filter(prior, likelihood.amend(lambda s: w * s)))(weights)
    from_diagonal = ji.wiener_filter(prior, likelihood.amend(ji.Diagonal(weights)))
    assert (from_function.info.route, from_function.info.steps) == ("multigrid-cg", from_diagonal.info.steps)
    assert reference.sigmas_off(from_function.mean, mean, cov) < 0.01
    np.testing.assert_allclose(from_function.std.ravel(), np.sqrt(np.diag(cov)), rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "method", "route"),
    [(5, "auto", "dense-data"), (30, "auto", "dense-signal"), (30, "cg", "jacobi-cg")],
)
def test_matrix_with_singular_prior_and_correlated_noise(rng, rows, method, route):
    a, root, noise = rng.normal(size=(rows, 12)), rng.normal(size=(12, 7)), rng.normal(size=(rows, 2 * rows))
    data, offset = rng.normal(size=rows), rng.normal(size=12)
    data[1] = np.nan
    mean, cov = reference.posterior(root @ root.T, a, noise @ noise.T, data, offset)
    likelihood = ji.Gaussian(data, cov=noise @ noise.T).amend(ji.Matrix(a))
    posterior = ji.wiener_filter(ji.Normal(offset, cov=root @ root.T), likelihood, method=method)
    assert posterior.info.route == route
    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.01
    np.testing.assert_allclose(posterior.std, np.sqrt(np.diag(cov)), rtol=4 * posterior.info.std_error + 1e-8)
    np.testing.assert_allclose(
        posterior.apply_cov(offset), cov @ offset, atol=1e-4 * np.abs(cov @ offset).max()
    )


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_samples_are_antithetic_and_have_dense_covariance(rng, method):
    prior, cov = make_periodic_prior((24,), mean=1.0)
    std = make_noise_std("band", (24,), rng)
    data, mean, cov = simulate_problem(rng, cov, std, mean=1.0)
    posterior = ji.wiener_filter(
        prior, ji.Gaussian(data, std=std), key=jax.random.key(0), n_samples=8000, method=method
    )
    assert posterior.samples.shape == (8000, 24)
    np.testing.assert_allclose(
        (posterior.samples[::2] + posterior.samples[1::2]) / 2 - posterior.mean, 0, atol=1e-12
    )
    whitened = np.linalg.solve(np.linalg.cholesky(cov), (posterior.samples[::2] - mean).T)
    np.testing.assert_allclose(whitened @ whitened.T / 4000, np.eye(24), atol=0.09)


@pytest.mark.parametrize("mask", ["band", "sparse"])
def test_estimated_std_is_within_reported_error(rng, mask):
    prior, cov = make_periodic_prior((33, 35), mean=3.0)
    std = make_noise_std(mask, (33, 35), rng)
    data, _, cov = simulate_problem(rng, cov, std, mean=3.0)
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=std), method="cg")
    error = posterior.std.ravel() / np.sqrt(np.diag(cov)) - 1
    assert np.sqrt(np.mean(error**2)) < 1.25 * posterior.info.std_error < 0.035
    assert np.abs(error).max() < 0.12


def test_std_of_large_fourier_problem_matches_closed_form():
    n, psf = 80, np.array([[0.1, 0.5, 0.4]])
    prior = ji.CorrelatedField(ji.Grid((n, n), 1 / n, periodic=True), ji.Amplitude(amplitude))
    posterior = ji.wiener_filter(
        prior, ji.Gaussian(np.zeros((n, n)), std=0.1).amend(ji.Convolution(psf, mode="wrap"))
    )
    power = n**2 * amplitude(np.hypot(*np.meshgrid(*[np.fft.fftfreq(n, 1 / n)] * 2))) ** 2
    variance = np.mean(1 / (1 / power + np.abs(np.fft.fft2(psf, (n, n))) ** 2 / 0.1**2))
    np.testing.assert_allclose(posterior.std, np.full((n, n), variance**0.5), rtol=1e-9)
    assert posterior.info.std_error == 0


def test_std_for_few_points_on_large_grid(rng):
    grid, rows, columns = ji.Grid((120, 120)), rng.integers(120, size=40), rng.integers(120, size=40)
    prior = ji.CorrelatedField(grid, ji.Matern(2.0, 25.0, 1.5))
    posterior = ji.wiener_filter(prior, ji.Gaussian(np.ones(40), std=0.1).amend(lambda s: s[rows, columns]))
    points = np.vstack([np.c_[rows, columns], grid.points[::17, ::17].reshape(-1, 2)])
    cov = reference.matern_cov(points, 2.0, 25.0, 1.5)
    mean, cov = reference.posterior(cov, np.eye(40, len(cov)), 0.01, np.ones(40))
    assert reference.sigmas_off(posterior.mean[::17, ::17], mean[40:], cov[40:, 40:]) < 0.05
    np.testing.assert_allclose(posterior.std[::17, ::17].ravel(), np.sqrt(np.diag(cov))[40:], rtol=0.005)


class LinearTrendModel(ji.Model):
    x: jax.Array

    @property
    def domain(self):
        return {
            "slope": jax.ShapeDtypeStruct((), float),
            "increments": jax.ShapeDtypeStruct(self.x.shape, float),
        }

    def __call__(self, xi):
        return 1 + 2 * xi["slope"] * self.x + 0.3 * jnp.cumsum(xi["increments"])


@pytest.mark.parametrize("method", ["auto", "cg"])
def test_custom_model_with_dict_domain(rng, method):
    x, data, random_walk_root = np.linspace(0, 1, 9), rng.normal(size=9), 0.3 * np.tri(9)
    mean, cov = reference.posterior(
        4 * np.outer(x, x) + random_walk_root @ random_walk_root.T, np.eye(9), 0.04, data, 1.0
    )
    posterior = ji.wiener_filter(LinearTrendModel(jnp.asarray(x)), ji.Gaussian(data, std=0.2), method=method)
    assert reference.sigmas_off(posterior.mean, mean, cov) < 0.01
    assert set(posterior.latent) == {"slope", "increments"}


def test_position_linearises_a_nonlinear_model(rng):
    point, data = rng.normal(size=6), rng.uniform(1, 2, 6)
    prior = ji.Normal(np.zeros(6), std=0.5).map(jnp.exp)
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.1).amend(jnp.cumsum), position=point)
    signal = np.exp(0.5 * point)
    jacobian = np.tri(6) * 0.5 * signal
    latent, cov = reference.posterior(np.eye(6), jacobian, 0.01, data - np.cumsum(signal) + jacobian @ point)
    np.testing.assert_allclose(posterior.latent, latent, rtol=1e-8)
    np.testing.assert_allclose(posterior.mean, np.exp(0.5 * latent), rtol=1e-8)
    np.testing.assert_allclose(posterior.std, 0.5 * signal * np.sqrt(np.diag(cov)), rtol=1e-8)


@pytest.mark.usefixtures("optimised")
def test_kriging_on_modis_data(shared_data):
    file = np.load(shared_data / "modis_simulated.npz")
    observed, truth = file["observed"], file["truth"]
    spectrum = ji.Matern(16.40771**0.5, 1 / 0.75, 0.5)
    prior = ji.CorrelatedField(ji.Grid(observed.shape, 0.009274), spectrum, mean=44.49105)
    with jax.enable_x64(False):
        prior = jax.tree.map(jnp.float32, prior)
        error = (ji.wiener_filter(prior, ji.Gaussian(observed, std=0.05**0.5)).mean - truth)[
            np.isnan(observed)
        ]
    assert np.sqrt(np.nanmean(error**2)) == pytest.approx(0.8247, abs=0.005)
