"""Nonlinear least squares against NIST's certified values, SciPy and finite differences."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxinv as ji

MODELS = {
    "Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Thurber": lambda b, x: (
        (b[0] + x * (b[1] + x * (b[2] + x * b[3]))) / (1 + x * (b[4] + x * (b[5] + x * b[6])))
    ),
}
TIMES = np.linspace(0, 4, 14)


@pytest.fixture
def data(rng):
    return 3 * np.exp(-0.8 * TIMES) + 0.2 * rng.normal(size=len(TIMES))


def make_decay_likelihood(data, std=0.2):
    return ji.Gaussian(data, std=std).amend(lambda b: b[0] * jnp.exp(-b[1] * TIMES))


def solve_with_scipy(data):
    def compute_residual(b):
        return b[0] * np.exp(-b[1] * TIMES) - data

    def compute_jacobian(b):
        return np.exp(-b[1] * TIMES)[:, None] * np.c_[np.ones_like(TIMES), -b[0] * TIMES]

    approximate = scipy.optimize.least_squares(compute_residual, [3, 1], compute_jacobian).x
    return scipy.optimize.root(lambda b: compute_residual(b) @ compute_jacobian(b), approximate, tol=1e-14).x


@pytest.mark.parametrize("name", MODELS)
def test_nist_to_six_digits(shared_data, name):
    path = shared_data / "nist" / f"{name}.dat"
    text = path.read_text()
    *starts, mean, std = np.array(re.findall(r"b\d = +(\S+) +(\S+) +(\S+) +(\S+)", text), float).T
    sigma = float(re.findall(r"Residual Standard Deviation: +(\S+)", text)[0])
    y, x = np.loadtxt(path, skiprows=60).T
    for start in starts:
        for noise in (1.0, sigma):
            likelihood = ji.Gaussian(y, std=noise).amend(lambda b: MODELS[name](b, x))
            result = ji.least_squares(likelihood, len(mean), position=start)
            assert_allclose(result.mean, mean, rtol=1e-6)
            assert_allclose(result.std * sigma / noise, std, rtol=1e-6)


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_implicit_gradient_uses_the_full_hessian(data, rng, method):
    def estimate_rate(data):
        return ji.least_squares(make_decay_likelihood(data), 2, position=[0, 2], method=method).mean[1]

    value, gradient = jax.jit(jax.value_and_grad(estimate_rate))(data)
    perturbation = 1e-5 * rng.normal(size=len(data))
    assert_allclose(value, solve_with_scipy(data)[1], rtol=1e-7)
    assert_allclose(
        gradient @ perturbation,
        (solve_with_scipy(data + perturbation) - solve_with_scipy(data - perturbation))[1] / 2,
        rtol=1e-5,
    )


def test_batch_in_float32(data, float32):
    compute_estimate = jax.jit(
        jax.vmap(lambda d: ji.least_squares(make_decay_likelihood(d), 2, position=[1, 2], throw=False))
    )
    result = compute_estimate(np.stack([data, 3 * np.exp(-0.8 * TIMES), np.nan * data]))
    assert result.info.converged.tolist() == [True, True, False]
    assert_allclose(result.mean[:2], [solve_with_scipy(data), [3, 0.8]], rtol=1e-5)


def test_failures_raise_with_their_cause(data):
    with pytest.raises(ji.InferenceError, match=r"not linear.*position"):
        ji.least_squares(make_decay_likelihood(data), 2)
    with pytest.raises(ji.InferenceError, match=r"did not converge.*max_steps"):
        ji.least_squares(make_decay_likelihood(data), 2, position=[1, 5], max_steps=2)
    with pytest.raises(ji.InferenceError, match="NaN"):
        ji.least_squares(make_decay_likelihood(data), 2, position=[1, np.nan])
    with pytest.raises(ji.InferenceError, match="std must be positive"):
        ji.least_squares(make_decay_likelihood(data, 0.0), 2, position=[1, 1])
