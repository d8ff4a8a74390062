"""The evidence lower bound against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy import special, stats

import jaxinv as ji

KEY = jax.random.key(0)


def test_linear_model_gives_the_evidence(rng, tmp_path):
    grid = ji.Grid(20)
    cov, data = reference.matern_cov(grid.points, 1, 4, 1.5), rng.normal(size=20)
    posterior = ji.optimize_kl(
        ji.Normal(np.ones(20), cov=cov), ji.Gaussian(data, std=0.5), key=KEY, n_samples=4
    )
    value, error = ji.estimate_elbo(posterior)
    assert (
        abs(value - stats.multivariate_normal(np.ones(20), cov + 0.25 * np.eye(20)).logpdf(data))
        < error
        < 0.02
    )
    ji.save(tmp_path / "posterior.npz", posterior)
    with pytest.raises(TypeError, match="loaded from a file"):
        ji.estimate_elbo(ji.load(tmp_path / "posterior.npz"))


def test_bound_is_tight_and_selects_the_true_link(rng):
    counts, x = rng.poisson(5 * np.exp(0.8 * rng.normal(size=60))), np.linspace(-8, 8, 4001)[:, None]
    values = []
    for scale in (0.3, 0.8, 2.0):
        likelihood = ji.Poisson(counts).amend(lambda s: 5 * jnp.exp(s))
        posterior = ji.optimize_kl(ji.Normal(np.zeros(60), scale), likelihood, key=KEY, n_samples=200)
        value, error = ji.estimate_elbo(posterior)
        joint = stats.poisson(5 * np.exp(scale * x)).logpmf(counts) + stats.norm.logpdf(x)
        evidence = np.sum(special.logsumexp(joint, 0) + np.log(0.004))
        assert evidence - 3 < value < evidence + 3 * error and error < 0.5
        values.append(value)
    assert np.argmax(values) == 1


def test_learnt_parameter_is_integrated_out(rng):
    data, std, theta = 2 * rng.normal(size=40), ji.LogNormal(1.5, 1), np.linspace(-6, 6, 1201)
    posterior = ji.optimize_kl(
        ji.Normal(np.zeros(40), 0.5), ji.Gaussian(data, std=std), key=KEY, n_samples=200
    )
    value, error = ji.estimate_elbo(posterior)
    joint = stats.norm(0, np.hypot(std(theta), 0.5)).logpdf(data[:, None]).sum(0) + stats.norm.logpdf(theta)
    evidence = special.logsumexp(joint) + np.log(0.01)
    assert evidence - 0.5 < value < evidence + 3 * error and error < 0.2
