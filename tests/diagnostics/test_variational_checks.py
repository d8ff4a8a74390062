"""Residuals and cross-validation of models that are not linear and Gaussian."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import jaxinv as ji

KEY = jax.random.key(0)
PRIOR = ji.Normal(np.zeros(20), 1).map(jnp.exp)
pytestmark = pytest.mark.usefixtures("optimised")


def repeat_rates(rates):
    return jnp.broadcast_to(3 * rates, (15, 20))


def simulate_counts(rng, dispersion=0.0):
    rates = repeat_rates(np.exp(rng.normal(size=20))) * np.exp(dispersion * rng.normal(size=(15, 20)))
    return ji.Poisson(np.where(rng.random((15, 20)) < 0.1, np.nan, rng.poisson(rates))).amend(repeat_rates)


def test_residuals_accept_the_true_model_and_reject_overdispersed_counts(rng):
    results = [ji.residuals(PRIOR, simulate_counts(rng)) for _ in range(12)]
    assert 0.9 < np.mean([result.sensors[0].reduced for result in results]) < 1.1
    assert 0.75 < np.mean([result.prior.reduced for result in results]) < 1.25
    assert min(result.p_value for result in results) > 0.002
    posterior = ji.optimize_kl(PRIOR, simulate_counts(rng, 0.5), key=KEY, n_samples=32)
    assert ji.residuals(posterior).p_value < 1e-6
    assert "rms 1." in ji.plot_residuals(posterior).get_legend().get_texts()[0].get_text()
    plt.close("all")


def test_cross_validation_of_counts_matches_quadrature(rng):
    likelihood, x = simulate_counts(rng), np.linspace(-6, 6, 1201)[:, None]
    folds = (np.arange(15) % 2 == np.arange(2)[:, None])[:, :, None] & np.ones(20, bool)
    result = ji.cross_validate(PRIOR, likelihood, key=KEY, folds=folds, n_draws=32)
    training, rates = np.asarray(likelihood.data[1::2, None]), 3 * np.exp(x)
    weights = stats.norm.pdf(x) * np.exp(np.nansum(stats.poisson.logpmf(training, rates), 0))
    mean, square = (np.sum(weights * rates**power, 0) / weights.sum(0) for power in (1, 2))
    is_measured, std = ~np.isnan(likelihood.data[0]), np.sqrt(mean + square - mean**2)
    assert np.abs((result.error[0] - (likelihood.data[0] - mean)) / std)[is_measured].max() < 0.1
    np.testing.assert_allclose(result.std[0][is_measured], std[is_measured], rtol=0.1)
    assert (
        0.9 < result.coverage < 0.99 and 0.75 < result.reduced < 1.3 and 0.6 < result.crps / result.mae < 0.8
    )
