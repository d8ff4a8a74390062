"""Parameters that `laplace` learns, and noise levels that are fields."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxinv as ji

KEY = jax.random.key(0)


def test_laplace_finds_the_mode_of_the_marginal_posterior(rng):
    data, std = 2 * rng.normal(size=50), ji.LogNormal(1, 1)
    posterior = ji.laplace(ji.Normal(np.zeros(50), std), ji.Gaussian(data, std=0.5))

    def compute_energy(theta):
        return theta**2 / 2 - stats.norm(0, np.hypot(std(theta), 0.5)).logpdf(data).sum()

    expected, actual = (
        std(optimize.minimize_scalar(compute_energy, bounds=(-3, 3)).x),
        posterior.parameters["prior.std"],
    )
    np.testing.assert_allclose(actual, expected, rtol=0.03)  # the posterior's σ is 10%
    np.testing.assert_allclose(posterior.mean, data * actual**2 / (actual**2 + 0.25), atol=0.01)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("is_heavy_tailed", [False, True])
def test_noise_field_is_recovered(rng, tmp_path, is_heavy_tailed):
    grid, x = ji.Grid(600, periodic=True), np.arange(600) * 2 * np.pi / 600
    truth, level = np.sin(3 * x), 0.2 * np.exp(np.cos(x))
    data = truth + level * (rng.standard_t(4, 600) if is_heavy_tailed else rng.normal(size=600))
    data[100:110] = np.nan
    field = ji.CorrelatedField(grid, ji.Matern(1, 100, 2.5), mean=-1).map(jnp.exp)
    name = "likelihood.scale" if is_heavy_tailed else "likelihood.std"
    likelihood = ji.StudentT(data, field, 4) if is_heavy_tailed else ji.Gaussian(data, std=field)
    prior = ji.CorrelatedField(grid, ji.Matern(1, 60, 2.5))
    posterior = ji.optimize_kl(prior, likelihood, key=KEY, n_samples=20, method="cg")
    assert np.std(np.log(posterior.parameters[name].mean(0) / level)) < 0.15
    assert 0.5 < np.std((posterior.mean - truth) / posterior.samples.std(0)) < 1.4
    if not is_heavy_tailed:
        checks = ji.residuals(posterior)
        assert checks.p_value > 0.01 and checks.sensors[0].values.shape == (600,)
        ji.save(tmp_path / "posterior.npz", posterior)
        loaded = ji.load(tmp_path / "posterior.npz", prior=prior, likelihood=likelihood)
        np.testing.assert_array_equal(loaded.parameters[name], posterior.parameters[name])
        assert 0.5 < np.std((loaded.mean - truth) / loaded.std) < 1.4
