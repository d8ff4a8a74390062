"""Class labels, and the quantile residuals of every likelihood, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxinv as ji

KEY = jax.random.key(0)


def test_bernoulli_density_and_gradient():
    labels, logits = np.array([0, 1, np.nan, 1, 0]), np.array([0.3, -2, np.nan, 200, 200])
    likelihood = ji.Bernoulli(labels)
    np.testing.assert_allclose(likelihood.log_prob(logits), special.log_expit([-0.3, -2, 200, -200]).sum())
    noise, residual = likelihood.approximate_gaussian(jnp.asarray(logits))
    np.testing.assert_allclose(
        noise.apply_precision(residual), np.nan_to_num(labels - special.expit(logits)), atol=1e-12
    )
    assert ji.Bernoulli([True, False]).log_prob([0, 0]) == pytest.approx(-np.log(4))


def test_categorical_regression_matches_scipy(rng):
    design = rng.normal(size=(30, 2))
    labels = np.argmax(design @ rng.normal(size=(2, 3)) + rng.gumbel(size=(30, 3)), 1)
    likelihood = ji.Categorical(np.r_[labels[:-1], np.nan]).amend(lambda w: design @ w)
    posterior = ji.laplace(ji.Normal(np.zeros((2, 3)), 1), likelihood, tol=1e-4)

    def compute_energy(w):
        log_probabilities = special.log_softmax(design @ w.reshape(2, 3), 1)
        return w @ w / 2 - log_probabilities[np.arange(29), labels[:-1]].sum()

    mode = optimize.minimize(compute_energy, np.zeros(6)).x
    p = special.softmax(design @ mode.reshape(2, 3), 1)[:-1]
    weights = p[:, :, None] * (np.eye(3) - p[:, None])
    hessian = np.eye(6) + np.einsum("ni,nj,nab->iajb", design[:-1], design[:-1], weights).reshape(6, 6)
    np.testing.assert_allclose(posterior.mean.ravel(), mode, atol=1e-3)
    np.testing.assert_allclose(posterior.std.ravel(), np.sqrt(np.diag(np.linalg.inv(hessian))), rtol=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "signal", "message"),
    [
        (ji.Bernoulli([-1, 1]), np.zeros(2), "must be 0 or 1"),
        (ji.Categorical([1, 3]), np.zeros((2, 3)), "from 0 to 2"),
        (ji.Categorical([0.5, 1]), np.zeros((2, 3)), "from 0 to 2"),
        (ji.Categorical([0, 1]), np.zeros((3, 2)), "last axis of classes"),
    ],
)
def test_invalid_labels_are_named(likelihood, signal, message):
    with pytest.raises(ValueError, match=message):
        likelihood.log_prob(signal)


@pytest.mark.parametrize(
    ("build", "shape", "link"),
    [
        (ji.Bernoulli, (2000,), np.asarray),
        (ji.Categorical, (2000, 3), np.asarray),
        (ji.Poisson, (2000,), np.exp),
        (lambda data: ji.StudentT(data, 0.3, 1.5), (2000,), np.asarray),
    ],
)
def test_residuals_of_simulated_data_are_standard_normal(rng, build, shape, link):
    signal = link(2 * rng.normal(size=shape))
    likelihood = build(build(np.zeros(2000)).sample(KEY, signal))
    residuals = likelihood.standardise_residuals(jax.random.key(1), jnp.asarray(signal))
    assert stats.kstest(residuals, "norm").pvalue > 0.01
