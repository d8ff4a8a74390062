"""The optimisers, on problems with known solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from jaxinv.optimize.anderson import AndersonHistory
from jaxinv.optimize.newton import solve_newton
from jaxinv.optimize.trust_region import QuadraticModel, init_trust_region, update_trust_region

TARGET = np.array([3.0, -2.0])


def compute_energy(x):
    return jnp.sum(jnp.cosh(x - TARGET)) + jnp.sum(x**2) / 2


EXPECTED = scipy.optimize.fsolve(lambda x: np.sinh(x - TARGET) + x, np.zeros(2))


def test_newton_finds_the_minimum():
    def evaluate(x):
        return -jax.grad(compute_energy)(x), compute_energy(x)

    options = {"atol": 1e-8, "rtol": 0, "max_steps": 50, "is_minimisation": jnp.asarray(True)}
    np.testing.assert_allclose(
        solve_newton(evaluate, lambda r: (r / 3, jnp.asarray(False)), jnp.zeros(2), **options).x,
        EXPECTED,
        atol=1e-7,
    )


def test_trust_region_needs_no_values():
    def build_model(x):
        curvature = np.diag(np.cosh(x - TARGET))
        return QuadraticModel(
            np.float64(np.nan), -np.sinh(x - TARGET), curvature, np.float64(1e-8), np.int32(0), {}
        )

    state = init_trust_region(build_model(np.zeros(2)))
    while not state.done and state.steps < 30:
        state = update_trust_region(state, build_model(np.asarray(state.trial)))
    np.testing.assert_allclose(state.theta, EXPECTED, atol=1e-7)


def test_anderson_accelerates_a_slow_contraction():
    rates, x, history = np.array([0.9, 0.8]), np.zeros(2), AndersonHistory.make_empty(2)
    for _ in range(15):
        result = TARGET + rates * (x - TARGET)
        offset, history = history.extrapolate(result, result - x)
        x = result + offset
    assert np.abs(x - TARGET).max() < 0.01 * np.abs(TARGET * rates**15).max()
