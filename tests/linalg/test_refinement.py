"""Iterative refinement against a dense solve, and its stopping conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.linalg.refinement import Correction, refine_solution


def test_float32_inverse_is_refined_to_float64_accuracy(rng):
    matrix, b = 10 * np.eye(6) + rng.normal(size=(6, 6)), rng.normal(size=6)
    inverse = np.linalg.inv(matrix).astype(np.float32)

    def correct(x, previous, is_first):
        step = inverse @ (b - matrix @ x)
        return Correction(x + step, jnp.linalg.norm(step), jnp.linalg.norm(x), 1e-12, previous.steps + 1)

    x, report = refine_solution(correct, jnp.zeros(6), float)
    assert report.converged and not report.stalled and report.steps == 3
    assert_allclose(x, np.linalg.solve(matrix, b), atol=1e-15)


@jax.jit
def refine_geometric_error(ratio, max_steps):
    def correct(error, previous, is_first):
        steps = previous.steps + 1
        return Correction(ratio * error, ratio * error, jnp.ones(()), 2e-4, steps, steps >= max_steps)

    return refine_solution(correct, jnp.ones(()), float)[1]


@pytest.mark.parametrize(
    ("ratio", "max_steps", "expected"),
    [
        (0.1, 9, (4, True, False)),
        (0.9, 9, (2, False, True)),
        (0.9, 2, (2, False, False)),
        (np.nan, 9, (1, False, False)),
    ],
    ids=["converged", "stalled", "exhausted", "not finite"],
)
def test_stopping_conditions(ratio, max_steps, expected):
    report = refine_geometric_error(ratio, max_steps)
    assert (report.steps, report.converged, report.stalled) == expected
