"""Least squares escapes maxima and saddles, and in float32 it is within 0.1 σ or fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinv as ji

UNITS = np.array([1e-9, 1, 1e7])
# Data for the three squared unknowns, divided by UNITS. In these rows, zero is a maximum, a saddle, a saddle
# with a zero Jacobian, and the minimum.
SQUARES = np.array([[4, 9, 1], [0.1, 0.6, -3], [4, 4, 9], [0.4, -1, 0]])
GAINS = np.array([1, 1, 0, 1])


def apply_response(gain, signal):
    return jnp.concatenate([(signal / UNITS) ** 2, gain * signal / UNITS])


@pytest.mark.parametrize(("method", "use_float64", "std"), [("dense", False, 1e4), ("cg", True, 0.1)])
def test_batch_descends_from_stationary_points(method, use_float64, std):
    def compute_mean(squares, gain):
        likelihood = ji.Gaussian(jnp.append(squares, jnp.zeros(3)), std=std).amend(
            lambda s: apply_response(gain, s)
        )
        return ji.least_squares(likelihood, 3, position=np.zeros(3), method=method).mean

    with jax.enable_x64(use_float64):
        means = np.asarray(jax.jit(jax.vmap(compute_mean))(SQUARES, GAINS))
    assert_allclose(np.abs(means / UNITS), np.sqrt(np.maximum(SQUARES - GAINS[:, None] / 2, 0)), atol=1e-4)


def test_student_t_escapes_stationary_point_with_a_host_callback():
    def call_host(function, x, size):
        return jax.pure_callback(
            function, jax.ShapeDtypeStruct((size,), x.dtype), x, vmap_method="sequential"
        )

    repeat = jax.custom_vjp(lambda s: call_host(lambda s: np.repeat(s, 2), s, 2))
    repeat.defvjp(
        lambda s: (repeat(s), None), lambda _, y: (call_host(lambda y: np.sum(y, keepdims=True), y, 1),)
    )
    result = ji.least_squares(ji.StudentT([-5, 5], scale=1, dof=3).amend(repeat), 1, position=np.zeros(1))
    assert_allclose(np.abs(result.mean), np.sqrt(25 - 3), rtol=1e-5)


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_float32_offsets_are_accurate_or_fail(rng, float32, method):
    matrix = 0.3 * np.eye(2)[np.arange(400) % 2]
    std, accepted_count = np.sqrt(np.diag(np.linalg.inv(matrix.T @ matrix))), 0
    for offset in np.geomspace(1e3, 1e7, 100):
        data = offset + rng.normal(size=400)
        likelihood = ji.Gaussian(data, std=1).amend(ji.Matrix(matrix))
        result = ji.least_squares(likelihood, 2, method=method, throw=False)
        if result.info.converged:
            accepted_count += 1
            assert np.all(np.abs(np.asarray(result.mean) - np.linalg.lstsq(matrix, data)[0]) < 0.1 * std)
    assert accepted_count > 35  # the offsets up to 2.5e4, which is 3.5e5 σ
    with pytest.raises(ji.InferenceError, match="float64"):
        ji.least_squares(likelihood, 2, method=method)
