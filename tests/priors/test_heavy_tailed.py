"""Laplace and inverse-gamma priors, and dicts of priors, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxinv as ji

PAIRS = [(ji.Laplace(1, 2), stats.laplace(1, 2)), (ji.InverseGamma(3.5, 2), stats.invgamma(3.5, scale=2))]


@pytest.mark.parametrize(("prior", "peer"), PAIRS)
def test_map_and_its_derivatives_match_the_quantile_function(prior, peer):
    xi = np.linspace(-6, 6, 13)
    expected = np.where(xi < 0, peer.ppf(stats.norm.cdf(xi)), peer.isf(stats.norm.sf(xi)))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda x: prior(x))))(xi)
    np.testing.assert_allclose(values, expected, rtol=1e-8)
    np.testing.assert_allclose(slopes, stats.norm.pdf(xi) / peer.pdf(expected), rtol=1e-7)


@pytest.mark.parametrize(("prior", "peer"), PAIRS)
def test_posterior_means_match_quadrature(prior, peer, tmp_path):
    ji.save(tmp_path / "prior.npz", prior)
    prior, likelihood, s = (
        ji.load(tmp_path / "prior.npz"),
        ji.Gaussian(1.5, std=0.4),
        np.linspace(-3, 6, 9001),
    )
    expected = np.average(s, weights=peer.pdf(s) * stats.norm(1.5, 0.4).pdf(s))
    np.testing.assert_allclose(ji.tweedie(prior, likelihood), expected, atol=1e-3)
    linear = peer.mean() + peer.var() / (peer.var() + 0.16) * (1.5 - peer.mean())
    np.testing.assert_allclose(ji.lmmse(prior, likelihood).mean, linear, rtol=1e-6)


def test_joined_priors_can_be_mapped():
    parts = {"level": ji.Normal(1.0, 2.0), "wiggle": {"fine": ji.Normal(np.zeros(3), ji.LogNormal(1, 1))}}
    prior = ji.join_priors(parts).map(lambda s: s["level"] + s["wiggle"]["fine"])
    density = ji.log_density(prior, ji.Gaussian(np.ones(3), std=1))
    assert list(density.parameters(density.start)) == ["prior['wiggle']['fine'].std"]
    known = ji.join_priors({"a": ji.Normal(1.0, 2.0), "b": ji.Normal(0.0, 1.0)}).map(
        lambda s: s["a"] + s["b"]
    )
    np.testing.assert_allclose(ji.wiener_filter(known, ji.Gaussian(jnp.asarray(7.0), std=1)).mean, 6)
