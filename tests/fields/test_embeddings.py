"""The choice and the check of a field's embedding, against a dense Gaussian process with the same kernel."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.optimize
import scipy.stats

import jaxinv as ji
from jaxinv.spaces import padding

FIXTURES = Path(__file__).parents[1] / "fixtures"
GRID, GRID_1D, KEY = ji.Grid((16, 12)), ji.Grid(60), jax.random.key(0)
ROTATED_LENGTH = np.array([[np.cos(0.6), -np.sin(0.6)], [np.sin(0.6), np.cos(0.6)]]) @ np.diag([20, 1])
construct_traced = jax.jit(ji.CorrelatedField)


@pytest.fixture
def no_dense_root(monkeypatch):
    """Disable the dense root, so that a small grid is padded like a large one."""
    monkeypatch.setattr(padding, "MAX_DENSE_PIXELS", 0)


def draw_problem(rng, grid, cov, noise):
    """Return a likelihood with a gap, and the dense posterior's mean and covariance."""
    x = np.indices(grid.shape)[0].ravel() / grid.shape[0]
    data = np.where(
        (x < 0.45) | (x > 0.7), reference.draw(rng, cov) + noise * rng.normal(size=grid.size), np.nan
    )
    expected = reference.posterior(cov, np.eye(grid.size), noise**2, data)
    return ji.Gaussian(data.reshape(grid.shape), std=noise), expected


def check_posterior(posterior, expected):
    assert reference.sigmas_off(posterior.mean, *expected) < 0.05
    np.testing.assert_allclose(np.ravel(posterior.std), np.diag(expected[1]) ** 0.5, rtol=0.05)


@jax.jit
def compute_root(field):
    return jax.jacrev(lambda xi: field(xi).ravel())(jnp.zeros(field.domain.shape))


def check_covariance(rng, field, cov, noise):
    """Like `check_posterior`, but in NumPy, which compiles no solver."""
    likelihood, expected = draw_problem(rng, field.grid, cov, noise)
    root = np.asarray(compute_root(field.convert_closures()), float).reshape(len(cov), -1)
    mean, posterior_cov = reference.posterior(root @ root.T, np.eye(len(cov)), noise**2, likelihood.data)
    assert reference.sigmas_off(mean, *expected) < 0.05
    np.testing.assert_allclose(np.diag(posterior_cov) ** 0.5, np.diag(expected[1]) ** 0.5, rtol=0.05)


def parse_recommended_grid(error, grid):
    return ji.Grid(grid.shape, padding=float(re.search(r"padding=([\d.]+)\)", str(error.value))[1]))


@pytest.mark.parametrize(
    ("length", "smoothness", "noise"),
    [
        (ROTATED_LENGTH, np.inf, 0.1),
        (ROTATED_LENGTH, 1.5, 0.1),
        (3 * ROTATED_LENGTH, np.inf, 1e-5),
        (ROTATED_LENGTH @ np.diag([4, 1]), 2.5, 0.01),
    ],
)
def test_elongated_rotated_matern(rng, length, smoothness, noise):
    likelihood, expected = draw_problem(
        rng, GRID, reference.matern_cov(GRID.points, 1, length, smoothness), noise
    )
    check_posterior(
        ji.wiener_filter(ji.CorrelatedField(GRID, ji.Matern(1, length, smoothness)), likelihood), expected
    )


def test_dense_root_in_a_jitted_function_with_cg(rng):
    likelihood, expected = draw_problem(rng, GRID, reference.matern_cov(GRID.points, 1, 4, np.inf), 1e-4)

    def run_estimator(likelihood):
        return ji.wiener_filter(ji.CorrelatedField(GRID, ji.Matern(1, 4, np.inf)), likelihood, method="cg")

    posterior = jax.jit(run_estimator)(likelihood)
    assert posterior.info.steps < 10 and reference.sigmas_off(posterior.mean, *expected) < 0.05


@pytest.mark.usefixtures("no_dense_root")
@pytest.mark.parametrize(
    ("length", "smoothness"), [(4, np.inf), (200, 2.5), (ROTATED_LENGTH, np.inf), ([[3, -0.4], [2, 0.6]], 6)]
)
def test_padded_matern_at_low_noise(rng, length, smoothness):
    field = ji.CorrelatedField(GRID, ji.Matern(1, length, smoothness))
    check_covariance(rng, field, reference.matern_cov(GRID.points, 1, length, smoothness), 1e-5)


@pytest.mark.usefixtures("float32")
def test_rotated_matern_in_float32(rng):
    length = ROTATED_LENGTH @ np.diag([1, 3])
    field = ji.CorrelatedField(GRID, ji.Matern(1, length, np.inf))
    check_covariance(rng, field, reference.matern_cov(GRID.points, 1, length, np.inf), 3e-3)


@pytest.mark.parametrize(
    "grid", [ji.Grid((12, 12), padding=15), ji.Grid((150, 150))], ids=["padded", "large"]
)
def test_std_of_few_precise_data(rng, grid):
    pixels = rng.choice(grid.size, 100, replace=False)
    likelihood = ji.Gaussian(np.zeros(100), std=1e-4).amend(lambda s: s.ravel()[pixels])
    prior = ji.CorrelatedField(grid, ji.Matern(1, grid.shape[0] / 4, 1.5))
    cov = reference.matern_cov(grid.points.reshape(-1, 2)[pixels], 1, grid.shape[0] / 4, 1.5)
    expected = np.diag(reference.posterior(cov, np.eye(100), 1e-8, np.zeros(100))[1]) ** 0.5
    std = ji.wiener_filter(prior, likelihood, method="dense").std
    np.testing.assert_allclose(std.ravel()[pixels], expected, rtol=0.01)


def evaluate_kernel(parameters, dx, xp=jnp):
    """Return a weighted sum of three kernels, so that all cases share one compiled program."""
    *weights, length = parameters
    x = dx[..., 0]
    terms = (1 + (x / length) ** 2) ** -0.2, xp.exp(-((x / length) ** 2) - xp.sin(x / 3) ** 2), xp.cos(x / 3)
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


def build_covariance(*parameters):
    parameters = np.array(parameters, float)
    cov = evaluate_kernel(parameters, GRID_1D.points[:, None] - GRID_1D.points, np)
    return ji.Covariance(jax.tree_util.Partial(evaluate_kernel, parameters)), cov


@pytest.mark.usefixtures("no_dense_root")
@pytest.mark.parametrize("parameters", [(1, 0, 0, 300), (0, 1, 0, 100)])
def test_padded_covariance_of_long_range(rng, parameters):
    spectrum, cov = build_covariance(*parameters)
    check_covariance(rng, ji.CorrelatedField(GRID_1D, spectrum), cov, 1e-4)


def test_nondecaying_covariance(rng):
    spectrum, cov = build_covariance(0.5, 0, 0.5, 30)
    check_covariance(rng, ji.CorrelatedField(GRID_1D, spectrum), cov, 1e-4)
    with pytest.raises(ji.InferenceError, match="padding=") as error:
        construct_traced(GRID_1D, spectrum).sample(KEY)
    check_covariance(rng, construct_traced(parse_recommended_grid(error, GRID_1D), spectrum), cov, 1e-4)


def test_dense_root_has_first_and_second_derivatives():
    grid, weights = ji.Grid(6, padding=16), np.arange(6.0)

    def compute_variance(length):
        field = ji.CorrelatedField(grid, ji.Matern(1, length, np.inf))
        return jnp.sum(jax.grad(lambda xi: weights @ field(xi))(jnp.zeros(field.domain.shape)) ** 2)

    below, middle, above = (
        weights @ reference.matern_cov(grid.points, 1, 2 + h, np.inf) @ weights for h in (-1e-3, 0, 1e-3)
    )
    actual = jax.jit(lambda length: jax.jvp(jax.grad(compute_variance), (length,), (1.0,)))(2.0)
    np.testing.assert_allclose(
        actual, [(above - below) / 2e-3, (above - 2 * middle + below) / 1e-6], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("shape", "length", "smoothness", "expected"),
    [
        ((256, 256), 500, 1.5, (384, 384)),
        ((256, 256), 60, 2.5, (384, 384)),
        ((256, 256), 10, np.inf, (384, 384)),
        ((256, 256), ROTATED_LENGTH, 1.5, (512, 512)),
        ((32, 32, 32), 8, 2.5, (64, 64, 64)),
    ],
)
def test_typical_kernels_use_default_embedding(shape, length, smoothness, expected):
    assert ji.CorrelatedField(ji.Grid(shape), ji.Matern(1, length, smoothness)).domain.shape == expected


def test_traced_aligned_matern_raises_only_at_low_noise(rng):
    for length, smoothness, noise in [
        (4, np.inf, 0.01),
        (14, np.inf, 0.01),
        (300, 1.5, 1e-5),
        (14, 2.5, 1e-4),
    ]:
        likelihood, expected = draw_problem(
            rng, GRID, reference.matern_cov(GRID.points, 1, length, smoothness), noise
        )
        check_posterior(
            ji.wiener_filter(construct_traced(GRID, ji.Matern(1, length, smoothness)), likelihood), expected
        )
    spectrum, cov = ji.Matern(1, 6, np.inf), reference.matern_cov(GRID.points, 1, 6, np.inf)
    with pytest.raises(ji.InferenceError, match="padding=") as error:
        ji.wiener_filter(construct_traced(GRID, spectrum), draw_problem(rng, GRID, cov, 1e-5)[0])
    check_covariance(rng, construct_traced(parse_recommended_grid(error, GRID), spectrum), cov, 1e-5)


def test_traced_rotated_matern_error_reports_sufficient_padding(rng):
    def sample(length, grid):
        return ji.CorrelatedField(grid, ji.Matern(1, length, 1.5)).sample(KEY)

    with pytest.raises(RuntimeError, match="padding=") as error:
        jax.jit(sample, static_argnums=1)(ROTATED_LENGTH, GRID).block_until_ready()
    field = construct_traced(parse_recommended_grid(error, GRID), ji.Matern(1, ROTATED_LENGTH, 1.5))
    check_covariance(rng, field, reference.matern_cov(GRID.points, 1, ROTATED_LENGTH, 1.5), 0.3)


@pytest.fixture
def smooth_problem(rng):
    """Return a learnt squared exponential that needs a larger embedding, and its optimal length."""
    likelihood, _ = draw_problem(rng, GRID_1D, reference.matern_cov(GRID_1D.points, 1, 11, np.inf), 2e-6)
    measured = np.isfinite(likelihood.data)

    def compute_loss(length):
        cov = reference.matern_cov(GRID_1D.points[measured], 1, length, np.inf) + 4e-12 * np.eye(
            measured.sum()
        )
        cov = scipy.stats.Covariance.from_cholesky(np.linalg.cholesky(cov))
        return -scipy.stats.multivariate_normal(None, cov).logpdf(likelihood.data[measured])

    length = scipy.optimize.minimize_scalar(compute_loss, bounds=(9, 13)).x
    return ji.CorrelatedField(GRID_1D, ji.Matern(1, ji.LogNormal(11, 3), np.inf)), likelihood, length


def test_fit_enlarges_the_embedding(smooth_problem):
    prior, likelihood, length = smooth_problem
    model = ji.fit(prior, likelihood, key=KEY)
    assert model.prior.domain.shape != prior.domain.shape
    assert model.parameters["prior.spectrum.length"] == pytest.approx(length, rel=0.005)
    assert ji.fit_result(prior, likelihood, model.state).prior.grid == model.prior.grid


def test_optimize_kl_enlarges_the_embedding(rng):
    grid = ji.Grid(60, padding=0.03)
    cov = reference.matern_cov(grid.points, 1, 8, 2.5)
    likelihood, expected = draw_problem(rng, grid, cov, 0.1)
    prior = {"field": ji.CorrelatedField(grid, ji.Matern(1, 8, 2.5))}
    posterior = ji.optimize_kl(
        prior, likelihood.amend(lambda s: s["field"]), key=KEY, n_samples=2, tol=0.01, variant="mgvi"
    )
    assert reference.sigmas_off(posterior.mean["field"], *expected) < 0.05
    assert posterior.latent["field"].shape != prior["field"].domain.shape
    np.testing.assert_allclose(prior["field"](posterior.latent["field"]), posterior.mean["field"], atol=1e-6)


def test_latents_select_their_embedding(rng):
    spectrum = ji.Matern(1, 4, np.inf)
    likelihood, _ = draw_problem(rng, GRID, reference.matern_cov(GRID.points, 1, 4, np.inf), 0.1)
    posterior, prior = (
        ji.wiener_filter(construct_traced(GRID, spectrum), likelihood),
        ji.CorrelatedField(GRID, spectrum),
    )
    assert posterior.latent.shape != prior.domain.shape
    np.testing.assert_allclose(prior(posterior.latent), posterior.mean, atol=1e-6)
    assert (
        ji.wiener_filter(prior, likelihood, position=posterior.latent).latent.shape == posterior.latent.shape
    )
    with pytest.raises(ValueError, match="position has shape"):
        ji.wiener_filter(prior, likelihood, position=posterior.mean)


def test_saved_latents_reproduce_the_mean(rng, tmp_path):
    likelihood = ji.Gaussian(rng.normal(size=GRID.shape), std=0.1)
    posterior = ji.wiener_filter(ji.CorrelatedField(GRID, ji.Matern(1, ROTATED_LENGTH, 1.5)), likelihood)
    refined = ji.CorrelatedField(ji.Grid(12, padding=3), ji.Matern(1, 4, np.inf))
    ji.save(tmp_path / "file", (posterior, refined))
    loaded, loaded_field = ji.load(tmp_path / "file")
    assert loaded_field.grid == refined.grid
    for saved in (loaded, *ji.load(FIXTURES / "version-1-fields.npz").values()):
        np.testing.assert_allclose(saved.problem.prior(saved.latent), saved.mean, atol=1e-6)


def test_version_1_file_loads_with_mapped_prior():
    prior = ji.CorrelatedField(ji.Grid(12, padding=3), ji.Matern(1, ji.LogNormal(4, 1), np.inf))
    likelihood = ji.Gaussian(np.sin(np.arange(12) / 3), std=0.1)
    path = FIXTURES / "version-1-mapped.npz"
    loaded = ji.load(path, prior=prior.map(lambda s: 2 * s), likelihood=likelihood)
    assert list(loaded.parameters) == ["prior.spectrum.length"]
    assert loaded.problem.prior.inner.grid == ji.Grid(12, padding=3) != prior.grid


def test_fields_on_the_same_pixels_share_an_embedding(rng):
    grid, spectra = ji.Grid(400), {"smooth": (1, 80, np.inf), "rough": (0.5, 4, 1.5)}
    prior = {name: ji.CorrelatedField(grid, ji.Matern(*values)) for name, values in spectra.items()}
    cov = sum(reference.matern_cov(grid.points, *values) for values in spectra.values())
    likelihood, expected = draw_problem(rng, grid, cov, 0.1)
    posterior = ji.wiener_filter(prior, likelihood.amend(lambda s: s["smooth"] + s["rough"]), method="cg")
    assert prior["smooth"].domain.shape != prior["rough"].domain.shape and posterior.info.steps < 30
    assert reference.sigmas_off(sum(prior[name](posterior.latent[name]) for name in prior), *expected) < 0.05
