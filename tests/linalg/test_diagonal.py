"""The stochastic diagonal of a normal matrix against column norms."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxinv.linalg.diagonal import estimate_diagonal

PROBE_COUNT = 1000


@jax.jit
def estimate_from_matrix(matrix):
    return estimate_diagonal(lambda x: matrix @ x, jax.ShapeDtypeStruct((4,), float), PROBE_COUNT)


def test_estimate_is_within_four_standard_errors(rng):
    matrix = rng.normal(size=(6, 4)) * [1e-6, 1, 1e6, 0]
    assert_allclose(
        estimate_from_matrix(matrix), np.sum(matrix**2, axis=0), rtol=4 * np.sqrt(2 / PROBE_COUNT)
    )


def test_estimate_is_exact_for_a_diagonal_matrix(rng):
    weights = rng.normal(size=4)
    assert_allclose(estimate_from_matrix(np.eye(6, 4) * weights), weights**2, rtol=1e-12)
