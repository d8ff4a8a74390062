"""Dense matrices and factors against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.linalg.dense import DenseFactor, build_matrix, check_dense_size, map_basis, sketch_rows


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_factor_gives_inverse_root_and_log_determinant(rng, shape):
    @jax.jit
    def evaluate(matrix):
        factor, identity = DenseFactor(matrix), np.eye(shape[1])
        return jax.vmap(factor)(identity), factor.multiply_by_root(identity), factor.log_determinant

    matrix = rng.normal(size=shape)
    inverse, root, log_determinant = jax.device_get(evaluate(matrix))
    precision = np.eye(shape[1]) + matrix.T @ matrix
    assert_allclose([inverse, root @ root.T], [np.linalg.inv(precision)] * 2, atol=1e-14)
    assert_allclose(log_determinant, np.linalg.slogdet(precision)[1])


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_build_matrix_recovers_the_matrix(rng, shape):
    matrix = rng.normal(size=shape)
    assert_allclose(jax.jit(lambda a: build_matrix(lambda x: a @ x, shape[1]))(matrix), matrix)


def test_map_basis_with_a_partial_last_batch(rng, monkeypatch):
    monkeypatch.setattr("jaxinv.linalg.dense.MAX_BATCH_ENTRIES", 21)
    matrix = rng.normal(size=(4, 7))
    assert_allclose(jax.jit(lambda a: map_basis(lambda x: a @ x, 7, 4))(matrix), matrix.T)


def test_sketch_preserves_the_normal_matrix_at_sufficient_rank(rng):
    matrix = rng.normal(size=(9, 2)) @ rng.normal(size=(2, 12))
    sketch = np.asarray(jax.jit(lambda a: sketch_rows(lambda x: a @ x, 12, 4))(matrix))
    assert sketch.shape == (4, 12)
    assert_allclose(sketch.T @ sketch, matrix.T @ matrix, atol=1e-12)


def test_size_error_names_the_shape_and_the_remedy():
    check_dense_size("cov", "Use std.", (10, 10), limit=100)
    with pytest.raises(ValueError, match=r"cov needs a 100000 × 100000 matrix of 80\.0 GB.*Use std"):
        check_dense_size("cov", "Use std.", (1, 1), (10**5, 10**5))
