"""Variational inference against NUTS, quadrature and closed forms."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxinv as ji

KEY = jax.random.key(0)
GRID = ji.Grid(64, periodic=True)
FIELD = ji.CorrelatedField(GRID, ji.Matern(1, 8, 1.5))
EXPOSURE = np.geomspace(0.5, 20, 64)
PAIR = ji.Normal(np.zeros(2), 1)


def compute_rms(x):
    return np.sqrt(np.mean(np.square(x)))


def sample_with_nuts(prior, likelihood, steps):
    density = ji.log_density(prior, likelihood)
    (state, sampler_parameters), _ = blackjax.window_adaptation(blackjax.nuts, density.log_prob).run(
        KEY, density.start, 500
    )
    sampler = blackjax.nuts(density.log_prob, **sampler_parameters)
    _, latents = blackjax.util.run_inference_algorithm(
        KEY, sampler, steps, initial_state=state, transform=lambda state, _: state.position
    )
    return jax.jit(jax.vmap(lambda xi: (density.signal(xi), density.parameters(xi))))(latents)


def assert_moments_close(samples, reference, mean=0.2, std=0.15):
    assert compute_rms((samples.mean(0) - reference.mean(0)) / reference.std(0)) < mean
    assert compute_rms(samples.std(0) / reference.std(0) - 1) < std


def make_photon_problem(counts=None):
    if counts is None:
        counts = np.random.default_rng(0).poisson(EXPOSURE * np.exp(FIELD.sample(KEY))).astype(float)
        counts[20:26] = np.nan
    return FIELD.map(jnp.exp), ji.Poisson(counts).amend(ji.Diagonal(EXPOSURE))


@pytest.mark.usefixtures("optimised")
def test_photon_counts_agree_with_nuts():
    posterior = ji.optimize_kl(*make_photon_problem(), key=KEY, n_samples=600)
    assert posterior.info.converged and posterior.samples.shape == (600, 64)
    assert_moments_close(posterior.samples, sample_with_nuts(*make_photon_problem(), 4000)[0])
    np.testing.assert_allclose(posterior.mean, posterior.samples.mean(0))
    np.testing.assert_allclose(posterior.std, posterior.samples.std(0))


@pytest.mark.parametrize(("n_samples", "method"), [(2, "auto"), (4, "cg")])
def test_std_of_a_linear_model_needs_few_samples(n_samples, method):
    data, offsets = np.where(np.arange(40) // 10 == 1, np.nan, np.sin(np.arange(40) / 5)), np.arange(40)
    cov, is_measured = np.exp(-np.abs(offsets[:, None] - offsets) / 6), ~np.isnan(data)
    expected = np.sqrt(np.diag(np.linalg.inv(np.linalg.inv(cov) + np.diag(is_measured / 0.3**2))))
    model = ji.Normal(np.zeros(40), cov=cov), ji.Gaussian(data, std=0.3)
    posterior = ji.optimize_kl(*model, key=KEY, n_samples=n_samples, method=method)
    np.testing.assert_allclose(posterior.std, expected, rtol=0.01)


def test_failures_name_their_cause():
    for counts, message in [(-1, "cannot be negative"), (0.5, "whole numbers")]:
        with pytest.raises(ji.InferenceError, match=message):
            ji.optimize_kl(*make_photon_problem(np.full(64, counts)), key=KEY, n_samples=600)
    with pytest.raises(ji.InferenceError, match="did not converge"):
        ji.optimize_kl(*make_photon_problem(), key=KEY, n_samples=600, max_steps=3)
    for exposure, message in [(-1, "rate must be positive"), (np.nan, "gives NaN")]:
        likelihood = ji.Poisson(np.ones(64)).amend(ji.Diagonal(np.full(64, exposure)))
        with pytest.raises(ji.InferenceError, match=f"{message}|Diagonal"):
            ji.optimize_kl(make_photon_problem()[0], likelihood, key=KEY, n_samples=600)
    for options in ({"n_samples": 0}, {"n_samples": 3}, {"n_samples": 2, "variant": "advi"}):
        with pytest.raises(ValueError, match=r"n_samples|variant"):
            ji.optimize_kl(*make_photon_problem(), key=KEY, **options)


@pytest.mark.usefixtures("optimised")
def test_inferred_spectrum_agrees_with_nuts(rng):
    data = FIELD.sample(KEY) + 0.3 * rng.normal(size=64)
    prior = ji.CorrelatedField(GRID, ji.Flexible(ji.LogNormal(1, 0.5), ji.Normal(-3, 0.7), np.zeros(1)))
    likelihood = ji.Gaussian(data.at[20:26].set(np.nan), std=ji.LogNormal(0.3, 0.15))
    posterior = ji.optimize_kl(prior, likelihood, key=KEY, n_samples=600)
    signals, parameters = sample_with_nuts(prior, likelihood, 3000)
    assert_moments_close(posterior.samples, signals)
    assert set(posterior.parameters) == {"prior.spectrum.std", "prior.spectrum.slope", "likelihood.std"}
    for name, reference in parameters.items():
        assert_moments_close(posterior.parameters[name], reference, mean=0.4, std=0.25)


@pytest.mark.usefixtures("optimised")
def test_linear_model_with_multigrid_matches_wiener_posterior(rng):
    grid, is_measured = ji.Grid((24, 24), periodic=True), (np.arange(576) < 400).reshape(24, 24)
    amplitude = 100 / (1 + 50 * np.add.outer(*[np.fft.fftfreq(24) ** 2] * 2))
    prior = ji.CorrelatedField(grid, ji.Amplitude(lambda k: 100 / (1 + 50 * k**2)))
    prior_cov = np.fft.ifft2(amplitude**2 / 576 * np.fft.fft2(np.eye(576).reshape(-1, 24, 24))).real.reshape(
        576, 576
    )
    data = np.where(is_measured, rng.multivariate_normal(np.zeros(576), prior_cov).reshape(24, 24), np.nan)
    cov = np.linalg.inv(np.linalg.inv(prior_cov) + np.diag(is_measured.ravel()) / 0.1**2)
    mean, std = cov @ np.nan_to_num(data).ravel() / 0.1**2, np.sqrt(np.diag(cov))
    likelihood = ji.Gaussian(data, std=0.1)
    posterior = ji.optimize_kl(prior, likelihood, key=KEY, n_samples=200, variant="mgvi", method="cg")
    assert posterior.info.route == "multigrid-cg"
    assert np.max(np.abs(posterior.mean.ravel() - mean) / std) < 0.01
    assert compute_rms(posterior.std.ravel() / std - 1) < 0.09  # 100 pairs give 0.071


def apply_curved_response(x):
    return x[:1] + x[1:] ** 2 / 2 + x[1:]


def test_geovi_is_more_accurate_than_mgvi_on_a_curved_posterior():
    a, b = np.meshgrid(*[np.linspace(-6, 6, 801)] * 2)
    weight = np.exp(-(a**2 + b**2 + ((a + b**2 / 2 + b + 0.5) / 0.1) ** 2) / 2).ravel()
    points = np.random.default_rng(0).choice(np.c_[a.ravel(), b.ravel()], 4000, p=weight / weight.sum())
    likelihood, distance = ji.Gaussian([-0.5], std=0.1).amend(apply_curved_response), {}
    for variant in ("geovi", "mgvi"):
        samples = ji.optimize_kl(PAIR, likelihood, key=KEY, n_samples=400, variant=variant).samples
        projections = (lambda x: x[:, 0], lambda x: x[:, 1], lambda x: apply_curved_response(x.T)[0])
        distance[variant] = sum(
            stats.wasserstein_distance(f(samples), f(points)) / f(points).std() for f in projections
        )
    assert distance["geovi"] < distance["mgvi"] / 3


def make_student_t_likelihood(data):
    return ji.StudentT(data, 0.2, 3).amend(lambda s: jnp.repeat(s, 10))


def test_manual_loop_resumes_and_is_robust_to_outliers(rng):
    data = np.repeat([1.0, -0.5], 10) + 0.2 * rng.normal(size=20)
    data[3] = 50
    loop = ji.Variational(PAIR, make_student_t_likelihood(data), n_samples=200)
    state = loop.step(loop.init(KEY))
    assert not loop.posterior(state).info.converged
    while state.error > 0.1:
        state = loop.step(jax.tree.map(np.asarray, state))
    posterior, x = loop.posterior(state), np.linspace(-3, 3, 2001)[:, None]
    weight = np.exp(stats.t.logpdf(data.reshape(2, 10), 3, x[..., None], 0.2).sum(-1) - x**2 / 2)
    mean = np.sum(weight * x, 0) / weight.sum(0)
    std = np.sqrt(np.sum(weight * (x - mean) ** 2, 0) / weight.sum(0))
    assert posterior.info.converged and compute_rms((posterior.mean - mean) / std) < 0.2
    assert compute_rms(posterior.std / std - 1) < 0.2
    np.testing.assert_allclose(posterior.summary(lambda s: s).std, std, rtol=0.2)


def test_jit_and_vmap_flag_each_member_in_float32(float32):
    def run_estimator(counts):
        return ji.optimize_kl(PAIR.map(jnp.exp), ji.Poisson(counts), key=KEY, n_samples=8, throw=False)

    posterior = jax.jit(jax.vmap(run_estimator))(jnp.array([[400.0, 900], [-1, 3], [2500, 100]]))
    assert posterior.info.converged.tolist() == [True, False, True]
    assert posterior.mean.dtype == jnp.float32 and posterior.std.shape == (3, 2)
    np.testing.assert_allclose(posterior.mean[::2], [[394, 893], [2492, 95.5]], rtol=0.01)


class Logistic(ji.Likelihood):
    labels: jax.Array

    def log_prob(self, s):
        return jnp.sum(jax.nn.log_sigmoid(self.labels * s))


def test_laplace_with_custom_likelihood(rng):
    design = 3 * rng.normal(size=(40, 2))
    labels = np.sign(design @ [1, -1] + rng.logistic(size=40))
    posterior = ji.laplace(PAIR, Logistic(labels).amend(ji.Matrix(design)))
    mode = optimize.minimize(lambda x: np.logaddexp(0, -labels * (design @ x)).sum() + x @ x / 2, [0, 0]).x
    weight = stats.logistic.pdf(design @ mode)
    std = np.sqrt(np.diag(np.linalg.inv(np.eye(2) + design.T * weight @ design)))
    assert posterior.info.converged and np.max(np.abs(posterior.mean - mode) / std) < 0.01
    np.testing.assert_allclose(posterior.std, std, rtol=0.15)
