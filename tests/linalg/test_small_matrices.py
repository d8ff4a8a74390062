"""The small-matrix kernels against LAPACK."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.linalg.small_matrices import solve_small, triangularize_matrix

jitted_triangularize = jax.jit(triangularize_matrix)


@pytest.mark.parametrize(
    ("shape", "unit"), [((7, 3), 1), ((6, 3), 1j), ((2, 3), 1), ((12, 10), 1j), ((4, 9), 1)]
)
def test_factor_at_any_rank_and_in_any_units(rng, shape, unit):
    full = rng.normal(size=shape) + unit * rng.normal(size=shape)
    deficient = full.copy()
    deficient[:, 0], deficient[:, 2] = 0, full[:, 1]
    units = np.logspace(-200, 200, shape[1])
    for matrix in full, deficient:
        upper = np.asarray(jitted_triangularize(matrix * units)) / units
        assert_allclose(upper.conj().T @ upper, matrix.conj().T @ matrix, atol=1e-13)
        assert np.all(np.tril(upper, -1) == 0) and np.all(upper.diagonal().real >= 0)


def test_batch_of_ill_conditioned_least_squares_problems(rng):
    matrices = rng.uniform(9, 10, size=(5, 20, 1)) ** np.arange(5)
    augmented = np.concatenate([matrices, matrices.sum(axis=2, keepdims=True)], axis=2)
    for upper in np.asarray(jax.vmap(jitted_triangularize)(augmented)):
        assert_allclose(np.linalg.solve(upper[:5, :5], upper[:5, 5]), 1, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 2, 5, 10])
def test_solve_exchanges_rows_for_a_zero_pivot(rng, size):
    matrix, columns = rng.normal(size=(size, size)), rng.normal(size=(size, 3))
    matrix[:-1, 0] = 0
    assert_allclose(jax.jit(solve_small)(matrix, columns), np.linalg.solve(matrix, columns), rtol=1e-10)
