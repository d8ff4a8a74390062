"""`Matrix` with the sparse formats of SciPy and JAX."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.sparse
from jax.experimental import sparse
from numpy.testing import assert_array_equal

import jaxinv as ji


@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csc_matrix,
        scipy.sparse.lil_array,
        lambda a: sparse.BCOO.fromdense(a, nse=7),
        lambda a: sparse.BCOO((a, np.tile(np.arange(4)[:, None], (3, 1, 1))), shape=a.shape),
        *(
            partial(sparse_type.fromdense, nse=4)
            for sparse_type in (sparse.BCSR, sparse.COO, sparse.CSR, sparse.CSC)
        ),
    ],
)
def test_sparse_formats(convert):
    a, s = np.array([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 0, 4]]), np.array([[1, 2], [3, 5]])
    assert_array_equal(jax.jit(lambda: ji.Matrix(convert(a))(s))(), a @ s.ravel())


def test_sparse_gradient_with_duplicate_entries():
    def compute_total(values):
        return ji.Matrix(sparse.BCOO((values, np.array([[0, 1], [0, 1], [1, 0]])), shape=(2, 2)))(
            [3, 5]
        ).sum()

    value, gradient = jax.jit(jax.value_and_grad(compute_total))(np.ones(3))
    assert value == 13
    assert_array_equal(gradient, [5, 5, 3])
