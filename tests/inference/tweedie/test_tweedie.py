"""Tweedie against closed-form posteriors in NumPy, and against quadrature in SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxinv as ji

WEIGHTS, MEANS, STDS = np.array([0.6, 0.3, 0.1]), np.array([0.0, 1, -2]), np.array([0.0, 0.5, 3])
SPARSE = ji.Mixture(WEIGHTS, [ji.Normal(m, s) for m, s in zip(MEANS, STDS, strict=True)], independent=True)


def compute_reference(weights, means, covs, a, noise, data):
    """Return the closed-form posterior mean, posterior covariance and score."""
    logits, centres, spreads, scores = [], [], [], []
    for weight, mean, cov in zip(weights, means, covs, strict=True):
        marginal, innovation = a @ cov @ a.conj().T + noise, data - a @ mean
        inverse = np.linalg.inv(marginal)
        energy = (innovation.conj() @ inverse @ innovation).real + np.linalg.slogdet(marginal)[1]
        logits.append(np.log(weight) - energy * (1 if np.iscomplexobj(data) else 0.5))
        centres.append(mean + cov @ a.conj().T @ inverse @ innovation)
        spreads.append(cov - cov @ a.conj().T @ inverse @ a @ cov)
        scores.append(-inverse @ innovation)
    shares = special.softmax(logits)
    mean = shares @ centres
    scatter = np.array(centres) - mean
    return mean, np.tensordot(shares, spreads, 1) + scatter.T * shares @ scatter.conj(), shares @ scores


def compute_elementwise_reference(data, std):
    """Return `compute_reference` for the prior `SPARSE`, one datum at a time."""
    parts = WEIGHTS, MEANS[:, None], STDS[:, None, None] ** 2, np.eye(1), std**2 * np.eye(1)
    return np.array([[x.item() for x in compute_reference(*parts, np.array([d]))] for d in data]).T


def assert_moments_match(prior, likelihood, a, expected):
    mean, cov, score = expected

    def compute_all_moments():
        return (
            ji.tweedie(prior, likelihood),
            ji.tweedie_cov(prior, likelihood),
            ji.tweedie_cov(prior, likelihood, "data", diagonal=True),
            ji.score(prior, likelihood),
        )

    for ours, theirs in zip(
        jax.jit(compute_all_moments)(), (mean, cov, np.diag(a @ cov @ a.conj().T), score), strict=True
    ):
        assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize(("rows", "count", "is_complex"), [(2, 3, False), (4, 3, True), (2, 1, True)])
def test_any_response_and_correlated_noise(rng, rows, count, is_complex):
    def draw_normal(*shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0)

    means, root, colour, a, data = (
        draw_normal(count, 3),
        draw_normal(3, 2),
        draw_normal(rows, 9),
        draw_normal(rows, 3),
        draw_normal(rows),
    )
    covs, noise = [root @ root.conj().T, np.zeros((3, 3)), 4 * np.eye(3)][:count], colour @ colour.conj().T
    normals = [ji.Normal(means[0], cov=covs[0]), *map(ji.Normal, means[1:], [0, 2])]
    prior = ji.Mixture(WEIGHTS, normals) if count > 1 else normals[0]
    likelihood = ji.Gaussian(data, cov=noise).amend(ji.Matrix(a))
    assert_moments_match(
        prior, likelihood, a, compute_reference(WEIGHTS[:count], means, covs, a, noise, data)
    )


@pytest.mark.parametrize(("std", "is_diagonal"), [(None, False), (0.3, False), (0.3, True)])
def test_mixture_from_examples(rng, std, is_diagonal):
    examples, data, gains = rng.normal(size=(40, 3)), rng.normal(size=3), np.array([2.0, 0, 1])
    a = np.diag(gains) if is_diagonal else rng.normal(size=(3, 3))
    likelihood = ji.Gaussian(data, std=0.7).amend(ji.Diagonal(gains) if is_diagonal else ji.Matrix(a))
    expected = compute_reference(
        np.ones(40), examples, [(std or 0) ** 2 * np.eye(3)] * 40, a, 0.49 * np.eye(3), data
    )
    assert_moments_match(ji.Mixture.from_examples(examples, std), likelihood, a, expected)


def test_independent_mixture_with_underdetermined_response(rng):
    a, data, choices = (
        rng.normal(size=(2, 3)),
        rng.normal(size=2),
        np.array([*itertools.product(range(3), repeat=3)]),
    )
    parts = WEIGHTS[choices].prod(axis=1), MEANS[choices], STDS[choices, None] ** 2 * np.eye(3)
    prior, likelihood = SPARSE.broadcast_to((3,)), ji.Gaussian(data, std=1).amend(ji.Matrix(a))
    assert_allclose(ji.tweedie(prior, likelihood), compute_reference(*parts, a, np.eye(2), data)[0])


def test_many_independent_elements_allow_only_an_orthogonal_response(rng):
    data, rotation = rng.normal(size=20), stats.ortho_group.rvs(20, random_state=0)
    result = ji.tweedie(SPARSE, ji.Gaussian(data, std=0.5).amend(ji.Matrix(rotation)))
    assert_allclose(result, compute_elementwise_reference(data @ rotation, 0.5)[0], atol=1e-12)
    with pytest.raises(ji.InferenceError, match="couples"):
        ji.tweedie(SPARSE, ji.Gaussian(data, std=0.5).amend(ji.Matrix(rotation + 0.01)))


@pytest.mark.parametrize(("double", "unit", "tolerance"), [(True, 1, 1e-10), (False, 1e-12, 2e-5)])
def test_denoising_with_extreme_and_missing_data(double, unit, tolerance):
    data = np.array([-300, -1, 0.1, 2, 300])
    mean, variance, score = compute_elementwise_reference(data, 0.5)
    with jax.enable_x64(double):
        prior = ji.Mixture(WEIGHTS, list(map(ji.Normal, unit * MEANS, unit * STDS)), independent=True)
        likelihood = ji.Gaussian(unit * np.r_[data, np.nan], std=unit * 0.5)
        results = [f(prior, likelihood) / unit**n for f, n in [(ji.tweedie, 1), (ji.score, -1)]]
        results.append(ji.tweedie_cov(prior, likelihood, diagonal=True) / unit**2)
    prior_variance = WEIGHTS @ (STDS**2 + MEANS**2) - 0.1**2
    assert_allclose(results, [[*mean, 0.1], [*score, 0], [*variance, prior_variance]], tolerance, tolerance)


def test_complex_point_masses(rng):
    points, data = np.exp(2j * np.pi * np.arange(20) / 20), rng.normal(size=(9, 2)) @ [1, 1j]
    prior = ji.Mixture(np.ones(20), [ji.Normal(p, 0) for p in points], independent=True)
    shares = special.softmax(-(abs(data[:, None] - 2j * points) ** 2), axis=1)
    likelihood = ji.Gaussian(data, std=1).amend(lambda s: 2j * s)
    assert_allclose(ji.tweedie(prior, likelihood), shares @ points)
    assert_allclose(ji.tweedie_cov(prior, likelihood, diagonal=True), 1 - abs(shares @ points) ** 2)


def test_two_sensors():
    likelihood = ji.Gaussian([1.0, 3], std=1) + ji.Gaussian([4.0, np.nan], std=2).amend(lambda s: 2 * s)
    mean = np.r_[compute_elementwise_reference([1.5], 0.5**0.5)[0], compute_elementwise_reference([3], 1)[0]]
    assert_allclose(ji.tweedie(SPARSE, likelihood, "data"), [mean, 2 * mean])
    assert_allclose(ji.score(SPARSE, likelihood), [mean - [1, 3], [(2 * mean[0] - 4) / 4, 0]])


def test_transformations():
    def denoise(data, std=0.5, throw=True):
        return ji.tweedie(SPARSE, ji.Gaussian(data, std=std), throw=throw)

    data, step = np.array([-1.0, 0.4, np.nan]), 1e-6
    slopes, change = jax.jit(jax.grad(lambda *args: denoise(*args).sum(), (0, 1)))(data, 0.5)
    assert_allclose(slopes, [*compute_elementwise_reference(data[:2], 0.5)[1] / 0.25, 0])
    difference = (
        compute_elementwise_reference(data[:2], 0.5 + step)[0]
        - compute_elementwise_reference(data[:2], 0.5 - step)[0]
    )
    assert_allclose(change, difference.sum() / (2 * step), rtol=1e-6)
    batch = jax.vmap(lambda std: denoise(data[:2], std, False))(jnp.array([0.5, -1]))
    assert_allclose(batch, [compute_elementwise_reference(data[:2], 0.5)[0], [np.nan, np.nan]])
    with pytest.raises(ji.InferenceError, match="noise std"):
        denoise(data, -1.0)
    with pytest.raises(ji.InferenceError, match="not linear"):
        ji.tweedie(SPARSE, ji.Gaussian(data, std=1).amend(jnp.sin))


@pytest.mark.usefixtures("optimised")
def test_large_field_is_matrix_free(rng):
    size, k = 512, np.hypot(*np.meshgrid(*[np.fft.fftfreq(512, 1 / 512)] * 2))
    prior = ji.CorrelatedField(ji.Grid((size, size), 1 / size, True), ji.Amplitude(lambda k: 1 / (5 + k**2)))
    data = rng.normal(size=(size, size))
    expected = -np.fft.ifft2(np.fft.fft2(data) / ((size / (5 + k**2)) ** 2 + 0.25)).real
    likelihood = ji.Gaussian(data, std=0.5)
    assert_allclose(ji.score(prior, likelihood), expected, atol=1e-8)
    assert_allclose(ji.tweedie(prior, likelihood, "data"), data + 0.25 * expected, atol=1e-8)


@pytest.mark.parametrize(
    ("prior", "log_prob", "low", "high"),
    [
        (ji.Density(lambda s: -3 * jnp.abs(s - 0.3), 4), lambda s: -3 * abs(s - 0.3), -60, 60),
        (ji.Uniform(np.zeros(4), 2), lambda s: 0 * s, 0, 2),
        (ji.LogNormal(np.ones(4), 1), stats.lognorm(np.log(2) ** 0.5, scale=0.5**0.5).logpdf, 1e-9, 60),
    ],
)
def test_scalar_priors_by_quadrature(prior, log_prob, low, high):
    def moments(datum):
        grid = np.linspace(low, high, 600_001)
        logs = log_prob(grid) - 2 * (grid - datum) ** 2
        density = np.exp(logs - logs.max())
        mass, first, second = (integrate.simpson(density * grid**n, x=grid) for n in range(3))
        return first / mass, second / mass - (first / mass) ** 2

    data = np.array([-50, 0.2, 1.5, 50])
    likelihood, (mean, variance) = ji.Gaussian(data, std=0.5), np.transpose([moments(d) for d in data])
    assert_allclose(ji.tweedie(prior, likelihood), mean, atol=2e-8)
    if isinstance(prior, ji.Uniform):  # the others share this code, which is slow to compile
        assert_allclose(ji.score(prior, likelihood), (mean - data) / 0.25, atol=1e-7)
        assert_allclose(ji.tweedie_cov(prior, likelihood, diagonal=True), variance, rtol=1e-5)


def test_quadrature_has_derivatives_and_finds_a_posterior_far_from_prior_and_datum(float32):
    def mean(std):
        return ji.tweedie(ji.Density(lambda s: -((s / std) ** 2) / 2), ji.Gaussian(100.0, std=1))

    value, slope = jax.value_and_grad(mean)(1.0)
    assert_allclose([value, slope], [50, 50], rtol=1e-3)


def test_user_defined_log_marginal(rng):
    a, data, colour = rng.normal(size=(4, 3)), rng.normal(size=4), rng.normal(size=(4, 6))
    means, covs, noise = rng.normal(size=(3, 3)), STDS[:, None, None] ** 2 * np.eye(3), colour @ colour.T

    def log_marginal(d):
        logs = jax.scipy.stats.multivariate_normal.logpdf(d, means @ a.T, a @ covs @ a.T + noise)
        return jax.nn.logsumexp(logs, b=WEIGHTS)

    def run_with_log_marginal(estimator, response=a, **options):
        likelihood = ji.Gaussian(data, cov=noise).amend(ji.Matrix(response))
        return estimator(likelihood=likelihood, log_marginal=log_marginal, **options)

    mean, cov, _ = compute_reference(WEIGHTS, means, covs, a, noise, data)
    assert_allclose(run_with_log_marginal(ji.tweedie, space="data"), a @ mean)
    assert_allclose(run_with_log_marginal(ji.tweedie, domain=(3,)), mean)
    assert_allclose(run_with_log_marginal(ji.tweedie_cov, space="data"), a @ cov @ a.T)
    assert_allclose(run_with_log_marginal(ji.tweedie_cov, domain=(3,), diagonal=True), np.diag(cov))
    with pytest.raises(ji.InferenceError, match='space="data"'):
        run_with_log_marginal(ji.tweedie, a[:, [0, 1, 1]], domain=(3,))


@pytest.mark.parametrize("datum", [2.0, 2 + 4j])
def test_user_defined_score_with_missing_data(datum):
    options = {"likelihood": ji.Gaussian([datum, np.nan], std=1), "space": "data"}
    energy = 4 if np.iscomplexobj(datum) else 8
    for source in ({"score": lambda d: -d / 4}, {"log_marginal": lambda d: -(abs(d) ** 2) / energy}):
        assert_allclose(ji.tweedie(**options, **source), [0.75 * datum, np.nan])
    assert_allclose(ji.tweedie_cov(**options, score=lambda d: -d / 4, diagonal=True), [0.75, np.nan])
    with pytest.raises(ji.InferenceError, match="leave them out"):
        ji.tweedie(**options, score=lambda d: d - d.mean())
