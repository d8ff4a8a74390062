"""Each sampler against quadrature or a closed form."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.signal
import scipy.stats

import jaxinv as ji
from jaxinv.inference.sampling.chains import diagnose_chains
from jaxinv.inference.sampling.metric import MetricRoot

pytestmark = pytest.mark.usefixtures("optimised")
KEY = jax.random.key(0)
MEANS, WEIGHTS = np.array([[-4.0, 0, 1], [4, 2, 0], [0, -5, 3]]), np.array([0.6, 0.3, 0.1])


def denoise_mixture(x, std):
    shares = jax.nn.softmax(np.log(WEIGHTS) - jnp.sum((x - MEANS) ** 2, 1) / (2 + 2 * std**2))
    return (x + std**2 * shares @ MEANS) / (1 + std**2)


def compare_moments(samples, points, log_density, effective_count):
    """Compare with the moments of a density on a uniform grid of `points`, within four standard errors."""
    weights = np.exp(log_density - log_density.max()).ravel()
    points = points.reshape(len(weights), -1)
    mean = np.average(points, 0, weights)
    std = np.sqrt(np.average((points - mean) ** 2, 0, weights))
    assert np.abs((samples.mean(0) - mean) / std).max() < 4 * effective_count**-0.5
    assert np.abs(samples.std(0) / std - 1).max() < 4 * effective_count**-0.5


def build_points(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1)


def test_generative_model_with_a_learnt_parameter_matches_quadrature():
    prior, counts = (
        ji.Normal(0, ji.LogNormal(1, 0.5)).map(lambda s: jnp.exp(s) * np.ones(2)),
        np.array([1, 5]),
    )
    posterior = ji.sample_posterior(prior, ji.Poisson(counts), key=KEY, n_samples=4000)
    points = build_points(np.linspace(-4, 4, 300), np.linspace(0.02, 9, 600))
    s, std = np.moveaxis(points, -1, 0)
    hyperprior = scipy.stats.lognorm(np.log(1.25) ** 0.5, scale=1.25**-0.5)
    log_density = 6 * s - 2 * np.exp(s) + scipy.stats.norm.logpdf(s, 0, std) + hyperprior.logpdf(std)
    assert posterior.info.route == "hmc" and posterior.info.effective_sample_size >= 1000
    compare_moments(
        np.c_[np.log(posterior.samples[:, 0]), posterior.parameters["prior.std"]], points, log_density, 1000
    )


@pytest.mark.parametrize("periodic", [True, False])
def test_large_field_matches_the_wiener_filter(periodic):
    prior = ji.CorrelatedField(ji.Grid(450, periodic=periodic), ji.Matern(1, 20, 1.5))
    likelihood = ji.Gaussian(np.where(np.arange(450) % 90 < 60, prior.sample(KEY), np.nan), std=0.3)
    actual, expected = (
        ji.sample_posterior(prior, likelihood, key=KEY, n_samples=400),
        ji.wiener_filter(prior, likelihood),
    )
    assert np.sqrt(np.mean(((actual.mean - expected.mean) / expected.std) ** 2)) < 0.1
    assert np.sqrt(np.mean((actual.std / expected.std - 1) ** 2)) < 0.08


@pytest.mark.parametrize("dof", [None, 3])
def test_gibbs_with_a_learnt_scale_matches_quadrature(tmp_path, dof):
    prior, data = ji.TotalVariation(2, ji.Uniform(0.2, 2), dof), np.array([0.0, 2])
    posterior = ji.sample_posterior(prior, ji.Gaussian(data, std=0.7), key=KEY, n_samples=8000)
    points = build_points(*[np.linspace(-4, 6, 150)] * 2, np.linspace(0.21, 1.99, 90))
    density = scipy.stats.laplace if dof is None else scipy.stats.t(dof)
    log_density = density.logpdf((points[..., 1] - points[..., 0]) / points[..., 2]) - np.log(points[..., 2])
    log_density -= np.sum((points[..., :2] - data) ** 2, -1) / 0.98
    compare_moments(np.c_[posterior.samples, posterior.parameters["prior.scale"]], points, log_density, 2000)
    ji.save(tmp_path / "file", posterior)
    loaded = ji.load(tmp_path / "file")
    assert loaded.info.r_hat == posterior.info.r_hat and (loaded.samples == posterior.samples).all()


def test_gibbs_with_counts_matches_quadrature():
    prior, counts = ji.SparsityPrior(ji.Wavelet(1), 2, 0.5), np.array([0, 7])
    posterior = ji.sample_posterior(prior, ji.Poisson(counts).amend(jnp.exp), key=KEY, n_samples=4000)
    points = build_points(*[np.linspace(-6, 4, 400)] * 2)
    log_density = (
        np.sum(counts * points - np.exp(points), -1) - np.abs(points @ [[1, 1], [1, -1]]).sum(-1) * 2**0.5
    )
    compare_moments(posterior.samples, points, log_density, 1000)


def test_gibbs_is_calibrated():
    likelihood = ji.Gaussian([0, 0, np.nan, 0, 0, 0, np.nan, np.nan], std=0.3)
    assert ji.calibrate(ji.SparsityPrior(ji.Wavelet(), 8, 1), likelihood, key=KEY).p_value > 0.01


def test_hamiltonian_steps_are_calibrated():
    prior, likelihood = ji.Normal(np.ones(2), 1).map(jnp.exp), ji.Poisson([0, 0])
    assert ji.calibrate(prior, likelihood, key=KEY, estimator=ji.sample_posterior).p_value > 0.01


def test_metric_root_beats_the_diagonal_under_non_uniform_weights():
    field = ji.CorrelatedField(ji.Grid(300), ji.Matern(1, 20, 1.5)).convert_closures().prepare()
    size, gains = field.domain.size, 10 * np.exp(1.5 * np.sin(np.arange(300) / 20))
    jacobian = gains[:, None] * jax.jacfwd(field)(jnp.zeros(size))
    root = jax.jit(
        lambda: MetricRoot.build(
            lambda x: jacobian @ x, jnp.sum(jacobian**2, 0), jnp.ones(size), {0: field.root}
        )
    )()
    matrix = jax.jit(jax.jacfwd(lambda y: root(y)))(jnp.zeros(size))
    metric = np.eye(size) + jacobian.T @ jacobian
    scales = np.diag(metric) ** -0.5
    assert np.linalg.cond(matrix.T @ metric @ matrix) < np.linalg.cond(scales[:, None] * metric * scales) / 30


def test_particles_match_the_exact_mixture_under_vmap():
    row, prior = np.array([0.2, 1, 0.5]), ji.DenoiserPrior(denoise_mixture, 3, 0.02, 60)
    data = np.array([1.5, -1.5])
    posterior = jax.vmap(
        lambda d: ji.sample_posterior(
            prior, ji.Gaussian(d, std=0.5).amend(lambda s: row @ s), key=KEY, n_samples=1000
        )
    )(data)
    assert posterior.info.route == ["twisted-smc"] * 2 and posterior.info.r_hat is None
    points = build_points(*[np.linspace(-10, 10, 70)] * 3)
    log_prior = np.log(np.exp(-np.sum((points[..., None, :] - MEANS) ** 2, -1) / 2) @ WEIGHTS)
    for samples, datum in zip(posterior.samples, data, strict=True):
        compare_moments(samples, points, log_prior - (points @ row - datum) ** 2 / 0.5, 250)


def test_mixture_is_sampled_through_its_denoiser(tmp_path):
    prior = ji.Mixture([0.7, 0.3], [ji.Normal(0, 0.3), ji.Normal(2, 1)], independent=True, shape=(2,))
    likelihood = ji.Gaussian([1.5], std=0.4).amend(ji.Matrix([[1, 0.5]]))
    posterior, points = (
        ji.sample_posterior(prior, likelihood, key=KEY, n_samples=1000),
        build_points(*[np.linspace(-4, 7, 300)] * 2),
    )
    log_prior = np.log(
        0.7 * scipy.stats.norm.pdf(points, 0, 0.3) + 0.3 * scipy.stats.norm.pdf(points, 2)
    ).sum(-1)
    compare_moments(posterior.samples, points, log_prior - (points @ [1, 0.5] - 1.5) ** 2 / 0.32, 250)
    ji.save(tmp_path / "file", posterior)
    np.testing.assert_array_equal(ji.load(tmp_path / "file").samples, posterior.samples)


def test_langevin_matches_dense_algebra_across_a_gap(rng):
    cov = reference.matern_cov(np.arange(60.0)[:, None], 1, 5, 1.5)
    values, vectors = np.linalg.eigh(cov)
    prior = ji.DenoiserPrior(
        lambda x, std: vectors @ (values / (values + std**2) * (x @ vectors)), 60, 0.01, 30
    )
    data = np.where(
        np.abs(np.arange(60) - 30) < 8, np.nan, reference.draw(rng, cov) + 0.2 * rng.normal(size=60)
    )
    posterior = ji.sample_posterior(prior, ji.Gaussian(data, std=0.2), key=KEY, n_samples=2000)
    mean, expected = reference.posterior(cov, np.eye(60), 0.04, data)
    assert posterior.info.route == "langevin" and reference.sigmas_off(posterior.mean, mean, expected) < 0.15
    np.testing.assert_allclose(posterior.std, np.sqrt(np.diag(expected)), rtol=0.1)
    complete = np.nan_to_num(data)
    expected = reference.posterior(cov, np.eye(60), 0.04, complete)[0]
    np.testing.assert_allclose(ji.tweedie(prior, ji.Gaussian(complete, std=0.2)), expected, atol=1e-9)
    unseen = ji.Gaussian(np.nan_to_num(data, nan=-1.6375e30), std=0.2)
    assert np.sqrt(np.mean((ji.tweedie(prior, unseen) - mean) ** 2 / posterior.std**2)) < 0.1


def test_poor_mixing_raises_and_a_checkpoint_resumes(tmp_path):
    prior = ji.TotalVariation(6, 0.01, dof=0.5)
    likelihood = ji.Gaussian([0, np.nan, np.nan, np.nan, np.nan, 3], std=0.1)
    run = functools.partial(
        ji.run, ji.sample_posterior, prior, likelihood, key=KEY, n_samples=16, checkpoint=tmp_path / "file"
    )
    with pytest.raises(ji.InferenceError, match="too correlated"):
        run(max_steps=100)
    resumed = run(max_steps=1000, throw=False)
    assert len(resumed.errors) > 2 and resumed.result.info.status == ji.Status.max_steps_reached
    with pytest.raises(ValueError, match="another model"):
        ji.run(
            ji.sample_posterior,
            eqx.tree_at(lambda p: p.dof, prior, jnp.ones(())),
            likelihood,
            key=KEY,
            n_samples=16,
            checkpoint=tmp_path / "file",
        )


def test_effective_sample_size_of_an_autoregression(rng):
    draws = scipy.signal.lfilter([1], [1, -0.6], rng.normal(size=(4, 4000, 1)), axis=1)
    effective, r_hat = diagnose_chains(draws)
    assert 0.6 < effective / 4000 < 1.05 and r_hat < 1.01
    assert diagnose_chains(draws + 3 * np.arange(4)[:, None, None])[1] > 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: ji.wiener_filter(ji.TotalVariation(4, 1), d), "sample_posterior"),
        (lambda d: ji.TotalVariation(4, 1).sample(KEY), "invertible"),
        (lambda d: ji.estimate_map(ji.TotalVariation(4, ji.LogNormal(1, 1)), d), "is a distribution"),
        (
            lambda d: ji.sample_posterior(ji.TotalVariation(4, -1), d, key=KEY, n_samples=2),
            "must be positive",
        ),
        (
            lambda d: ji.sample_posterior(ji.SparsityPrior(jnp.abs, 4, 1), d, key=KEY, n_samples=2),
            "must be linear",
        ),
        (
            lambda d: ji.sample_posterior(
                ji.DenoiserPrior(lambda x, _: x[0], 4, 1, 2), d, key=KEY, n_samples=2
            ),
            "shape",
        ),
        (
            lambda d: jax.grad(
                lambda x: ji.sample_posterior(ji.TotalVariation(4, x), d, key=KEY, n_samples=2).mean[0]
            )(1.0),
            "no derivative",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ji.Gaussian(np.ones(4), std=1))
