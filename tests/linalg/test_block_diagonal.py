"""Block-diagonal operators against their dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from numpy.testing import assert_allclose

from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.frames import Frame, split_by_parity, split_trivially


@jax.jit
def compute_matrix(operator):
    return jax.vmap(lambda x: operator @ x, out_axes=1)(jnp.eye(operator.diagonal.size))


def test_product_transpose_and_row_scaling(rng):
    index, blocks = np.array([[4, 1], [0, 5]]), rng.normal(size=(2, 2, 2))
    diagonal, factors = rng.normal(size=(2, 6))
    frame = Frame(jnp.asarray(index), (2,), split_trivially)
    operator = BlockDiagonal(jnp.asarray(diagonal), (frame,), (frame,), (jnp.asarray(blocks),))
    expected = np.diag(diagonal)
    expected[np.ix_(index.ravel(), index.ravel())] = scipy.linalg.block_diag(*blocks)
    assert_allclose(compute_matrix(operator), expected)
    assert_allclose(compute_matrix(operator.T), expected.T)
    assert_allclose(compute_matrix(operator.scale_rows(factors)), factors[:, None] * expected)


def test_blocks_act_on_even_and_odd_coordinates(rng):
    blocks, frame = rng.normal(size=(2, 2, 2)), Frame(jnp.arange(3)[None], (3,), split_by_parity)
    operator = BlockDiagonal(jnp.ones(3), (frame,), (frame,), (jnp.asarray(blocks),))
    # The modes are -1, 0 and 1. Mode 0 has no odd part, so that row is padding.
    basis = np.array([[0, np.sqrt(2), 0], [1, 0, 1], [0, 0, 0], [-1, 0, 1]]) / np.sqrt(2)
    assert_allclose(compute_matrix(operator), basis.T @ scipy.linalg.block_diag(*blocks) @ basis, atol=1e-14)
